"""The public Python API for language models."""
