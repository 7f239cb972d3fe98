"""Quantized weights and activations: formats, device layout, repacking and dequantization."""
