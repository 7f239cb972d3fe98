"""Quantized GEMM on MMA units."""
