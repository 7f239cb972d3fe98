"""Tokenizers built from GGUF vocabularies."""
