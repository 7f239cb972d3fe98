"""Attention kernels: causal attention over a paged KV cache, and bidirectional attention."""
