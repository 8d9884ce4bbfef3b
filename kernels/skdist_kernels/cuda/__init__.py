"""The CUDA kernels: their source, and the code that renders, compiles and launches it."""
