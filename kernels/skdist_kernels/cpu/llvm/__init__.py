"""The tools for writing a kernel as LLVM IR, and for compiling it with numba."""
