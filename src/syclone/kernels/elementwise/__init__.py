"""Elementwise and per-row operations, standalone or fused into neighboring kernels."""
