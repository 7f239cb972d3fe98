"""One package per model family, listed in `registry`.

A family's `model` module builds layers from GGUF keys and tensors, its `convert` module maps a
Hugging Face checkpoint to those keys and tensors, and its `__init__` pairs the two.
"""
