"""Batched PUCT search."""
