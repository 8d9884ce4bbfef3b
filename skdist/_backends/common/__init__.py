"""What the CPU and CUDA engines share."""
