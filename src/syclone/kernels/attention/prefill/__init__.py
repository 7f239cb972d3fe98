"""Prefill attention: a sequence has many new tokens, which are processed in query tiles."""
