"""Decode attention: each batch row is the single new token of its sequence."""
