"""A GPU in software. It stands in for CuPy, and runs the product's kernels under sanitizers."""

from emulator.gpu import ORDERS, EmulatedGpu, KernelFaultError
from emulator.streams import RaceError

__all__ = ["ORDERS", "EmulatedGpu", "KernelFaultError", "RaceError"]
