"""A GPU in software: the product's kernels, built for the host and run under sanitizers."""

from emulator.gpu import ORDERS, EmulatedGpu, KernelFaultError

__all__ = ["ORDERS", "EmulatedGpu", "KernelFaultError"]
