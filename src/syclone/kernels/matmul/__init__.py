"""Matrix multiplication: quantized GEMV and GEMM, dense GEMM, and sub-group tiles."""
