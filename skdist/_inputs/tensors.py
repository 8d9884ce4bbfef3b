"""PyTorch tensors as arrays, and back, without a copy. Nothing here imports PyTorch first."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from skdist._inputs.devices import as_cupy, device_context, gpu_index
from skdist._inputs.operand import DenseOperand
from skdist._utils.chunking import Items
from skdist._utils.compare import widened
from skdist._utils.options import BFLOAT16_BITS, FLOAT32


def is_tensor(value: object) -> bool:
    if value is None or type(value) is np.ndarray:  # PyTorch's own test is slow to say no.
        return False
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_array(tensor: Any, name: str) -> Any:
    """A NumPy or CuPy view. Other dtypes that NumPy lacks, such as float8, become float32."""
    import torch

    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(
            f"{name} must be a plain dense tensor, not a sparse, nested or quantized one. "
            "Make it dense, or pass a SciPy sparse array."
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(
            f"{name} is on the device {tensor.device}. Move it to the CPU or to a CUDA GPU."
        )
    if tensor.is_cpu and tensor.dtype == torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.uint16).numpy().view(BFLOAT16_BITS)
    if tensor.is_floating_point() and tensor.itemsize <= 2 and tensor.dtype != torch.float16:
        tensor = tensor.float()
    if tensor.is_cpu:
        return tensor.numpy(force=True)
    return as_cupy(tensor.detach().resolve_conj().resolve_neg())


def widened_array(tensor: Any, name: str) -> Any:
    """As :func:`to_array`, but always with a dtype that NumPy can compute with."""
    return widened(to_array(tensor, name))


def to_tensor(array: Any) -> Any:
    import torch

    if isinstance(array, np.ndarray):
        return torch.from_numpy(array)
    with device_context(array):
        return torch.from_dlpack(array)


def as_kind_of(result: Any, *inputs: Any) -> Any:
    """``result`` as a tensor if any of the inputs is one."""
    return to_tensor(result) if any(map(is_tensor, inputs)) else result


def as_constant(value: Any, name: str) -> Any:
    """A metric's parameter, on the host if it is a tensor or on a GPU."""
    if not is_tensor(value):
        return value if gpu_index(value) is None else as_cupy(value).get()
    if value.requires_grad:
        raise ValueError(
            f"{name} requires a gradient, but a metric's parameters are constants. "
            f"Pass {name}.detach(), or apply it to the rows yourself."
        )
    return widened_array(value.cpu(), name)


def check_partners(*values: Any) -> None:
    """Tensors go with each other on one device, and with whatever gives a NumPy result."""
    devices = {str(value.device) for value in values if is_tensor(value)}
    if not devices:
        return
    if len(devices) > 1:
        raise ValueError(f"The tensors must be on one device, got {' and '.join(sorted(devices))}.")
    for value in values:
        if (package := type(value).__module__.partition(".")[0]) in ("cupy", "dask"):
            raise TypeError(
                f"A PyTorch tensor cannot be mixed with a {package} array. Convert one of them."
            )


class BFloat16Operand(DenseOperand):
    """The bits of a bfloat16 tensor, widened a block at a time."""

    def __init__(self, data: np.ndarray, name: str) -> None:
        super().__init__(data, name)
        self.dtype = FLOAT32

    def read(self, items: Items, rows: slice) -> np.ndarray:
        return widened(super().read(items, rows))
