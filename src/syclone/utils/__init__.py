"""Helpers that depend on no other syclone package."""
