"""The inference engine: request scheduling, KV cache management and batch execution."""
