"""Model file formats: GGUF, Hugging Face checkpoints and lc0 networks."""
