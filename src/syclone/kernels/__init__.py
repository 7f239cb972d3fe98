"""Kernels, each written once for all backends, and the functions that build their launches."""
