"""Resolves a model name to a local GGUF file, downloading and converting it as needed."""
