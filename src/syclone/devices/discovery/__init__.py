"""Listing, probing and selecting devices, and diagnosing those that fail."""
