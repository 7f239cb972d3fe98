"""The `sycl` backend."""
