"""Code generators for the C-like languages: CUDA C, HIP C++ and OpenCL C."""
