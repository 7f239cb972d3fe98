"""Hugging Face checkpoints: a directory of safetensors and JSON files, and its mapping to GGUF."""
