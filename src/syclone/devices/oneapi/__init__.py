"""Bindings to Intel's SYCL and OpenCL runtimes, shared by the backend, compiler and BLAS."""
