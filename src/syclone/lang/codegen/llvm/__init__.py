"""The LLVM IR code generator of the CPU backend."""
