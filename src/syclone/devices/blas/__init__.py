"""Vendor BLAS libraries, the choice among them, and the fallback GEMM kernel."""
