"""PyTorch tensors as arrays, and back, without a copy. This module never imports PyTorch first.

On a GPU skdist is PyTorch's guest. It runs on PyTorch's current stream and allocates from
PyTorch's pool, so that results obey ``record_stream`` and no memory is cached twice.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

import numpy as np

from skdist._core.results import map_arrays
from skdist._inputs.devices import as_cupy, gpu_index, require_gpu
from skdist._inputs.types import Array, ArrayInput, DeviceArray
from skdist._ops.pytorch import compat
from skdist._ops.pytorch.compat import untraced
from skdist._utils.compare import widened
from skdist._utils.options import BFLOAT16_BITS

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Returned = TypeVar("Returned")

Input: TypeAlias = "Tensor | ArrayInput | None"
"""An input of a call on tensors, where host arrays may stand beside the tensors."""

ResultConverter: TypeAlias = Callable[[Any], Any]
"""A function that makes a tensor of an array, and lets any other result pass unchanged."""


def is_tensor(value: object) -> TypeGuard[Tensor]:
    # PyTorch's own instance check is slow to say no, so the usual other values come first.
    if value is None or type(value) is np.ndarray:
        return False
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())
    return isinstance(value, tensor_class)


def needs_derivative(tensor: Tensor) -> bool:
    """Whether PyTorch would follow a tensor in reverse mode or in forward mode."""
    torch = sys.modules["torch"]
    has_tangent = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    return has_tangent or (tensor.requires_grad and torch.is_grad_enabled())


def is_placeholder(tensor: Tensor) -> bool:
    """Whether the tensor only stands for an input of a graph that is being recorded."""
    return tensor.is_meta or sys.modules["torch"].jit.is_tracing() or compat.is_making_graph()


def _are_readable(tensors: list[Tensor]) -> bool:
    """Whether the values of the tensors may be read as arrays.

    PyTorch cannot see what is done with an array, so a recording would keep a stale result.
    """
    is_recording = sys.modules["torch"].jit.is_tracing() or compat.is_making_graph()
    return not (is_recording or compat.any_is_wrapped(tensors))


def to_array(tensor: Tensor, name: str) -> Array:
    """Return a NumPy or CuPy view of a tensor, which errors call ``name``.

    A floating-point dtype that NumPy lacks is copied to float32, except for bfloat16 on the CPU.
    """
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(
            f"{name} must be a plain dense tensor, not a sparse, nested or quantized one. "
            "Make it dense, or pass a SciPy sparse array."
        )
    if tensor.is_cpu and tensor.itemsize > 2:
        return tensor.numpy(force=True)  # The usual case needs none of the tests below.
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(
            f"{name} is on the device {tensor.device}. Move it to the CPU or to a CUDA GPU."
        )
    is_short_float = tensor.itemsize <= 2 and tensor.is_floating_point()
    if is_short_float and tensor.dtype != torch.float16:
        if tensor.is_cpu and tensor.dtype == torch.bfloat16:
            bits = tensor.detach().resolve_neg().view(torch.uint16)
            return bits.numpy().view(BFLOAT16_BITS)
        tensor = tensor.float()
    if tensor.is_cpu:
        return tensor.numpy(force=True)
    return _to_device_array(tensor)


def _to_device_array(tensor: Tensor) -> DeviceArray:
    """View the memory of a CUDA tensor by its address.

    DLPack's synchronisation is not needed on PyTorch's own stream, and DLPack refuses a tensor
    that is not on the current device.
    """
    tensor = tensor.detach().resolve_conj().resolve_neg()
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    n_bytes = 0
    if tensor.numel():
        n_bytes = tensor.untyped_storage().nbytes() - tensor.storage_offset() * dtype.itemsize
    gpu = require_gpu(tensor.get_device())
    return gpu.wrap(tensor.data_ptr(), n_bytes, tensor, tuple(tensor.shape), dtype, strides)


class _TorchLender:
    """PyTorch's current stream and its allocator on one GPU, as a ``Lender`` for the kernels."""

    def __init__(self, device: torch.device) -> None:
        self._torch = sys.modules["torch"]
        self._device = device
        self._owner_by_address: weakref.WeakValueDictionary[int, Tensor]
        self._owner_by_address = weakref.WeakValueDictionary()

    def __cuda_stream__(self) -> tuple[int, int]:
        protocol_version = 0
        return protocol_version, self._torch.cuda.current_stream(self._device).cuda_stream

    def allocate(self, n_bytes: int) -> tuple[int, object]:
        try:
            owner = self._torch.empty(n_bytes, dtype=self._torch.uint8, device=self._device)
        except self._torch.cuda.OutOfMemoryError:
            raise MemoryError from None
        self._owner_by_address[owner.data_ptr()] = owner
        return owner.data_ptr(), owner

    def cached_bytes(self) -> int:
        cuda = self._torch.cuda
        return cuda.memory_reserved(self._device) - cuda.memory_allocated(self._device)

    def to_tensor(self, result: object) -> object:
        """Turn a GPU array from this allocator into a tensor. Other results pass unchanged."""
        if gpu_index(result) is None:
            return result
        return self._on_own_storage(result)

    def _on_own_storage(self, array: DeviceArray) -> Tensor:
        """Return a tensor on the array's storage. Autograd sees it as new, and not as a view."""
        dtype = getattr(self._torch, array.dtype.name)
        if not array.size:
            return self._torch.empty(array.shape, dtype=dtype, device=self._device)
        owner = self._owner_by_address[array.data.mem.ptr]
        offset = (array.data.ptr - owner.data_ptr()) // array.itemsize
        strides = [step // array.itemsize for step in array.strides]
        tensor = self._torch.empty(0, dtype=dtype, device=self._device)
        return tensor.set_(owner.untyped_storage(), offset, array.shape, strides)


def check_partners(*values: object) -> list[Tensor]:
    """Return the tensors among the values, and raise unless all the values can meet in one call.

    The tensors must be on one device, and the other arrays must be on the host.
    """
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())
    tensors: list[Tensor] = []
    others = []
    for value in values:
        if isinstance(value, tensor_class):
            tensors.append(value)
        elif value is not None:
            others.append(value)
    if not tensors:
        return tensors
    device = tensors[0].device
    for tensor in tensors[1:]:
        if tensor.device != device:
            names = " and ".join(sorted({str(each.device) for each in tensors}))
            raise ValueError(f"The tensors must be on one device, got {names}.")
    for value in others:
        package = type(value).__module__.partition(".")[0]
        if package in ("cupy", "dask") or gpu_index(value) is not None:
            raise TypeError(
                f"A PyTorch tensor cannot be mixed with a {package} array. Convert one of them."
            )
    return tensors


def _unchanged(result: object) -> object:
    return result


def _from_numpy(result: object) -> object:
    if isinstance(result, np.ndarray):
        return sys.modules["torch"].from_numpy(result)
    return result


def _refuse_cuda_graph_capture() -> None:
    """Raise during the capture of a CUDA graph, which allows no wait and no copy to the host."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized() and cuda.is_current_stream_capturing():
        raise RuntimeError(
            "skdist cannot run while a CUDA graph is being captured, because it copies data "
            "between the host and the GPU. Call it outside torch.cuda.graph, or compile with a "
            "mode that uses no CUDA graphs, such as 'default' or 'max-autotune-no-cudagraphs'."
        )


@contextmanager
def _on_gpu_of(tensor: Tensor) -> Iterator[ResultConverter]:
    _refuse_cuda_graph_capture()
    lender = _TorchLender(tensor.device)
    with require_gpu(tensor.get_device()).borrowing(lender):
        yield lender.to_tensor


def as_guest(*values: object) -> AbstractContextManager[ResultConverter]:
    """Return the context in which to compute on these values, some of which may be tensors.

    For CUDA tensors it selects PyTorch's stream and allocator. Entering it gives the function that
    converts a result to the kind of the values.
    """
    tensors = check_partners(*values)
    if not tensors:
        return nullcontext(_unchanged)
    if not _are_readable(tensors):
        raise RuntimeError(
            "This call needs the values of its tensors, and cannot run under torch.func, vmap, "
            "tracing or export. Call it outside them, or use skdist.torch with a built-in metric."
        )
    if tensors[0].is_cuda:
        return _on_gpu_of(tensors[0])
    return nullcontext(_from_numpy)


def to_arrays(inputs: Mapping[str, object]) -> list[Any]:
    """Return the named values in their order, with an array in place of each tensor.

    A tensor that is given twice gives the same array twice, so that its distances to itself are
    recognised as such.
    """
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())
    array_by_id: dict[int, Array] = {}
    converted = []
    for name, value in inputs.items():
        if isinstance(value, tensor_class):
            key = id(value)
            if key not in array_by_id:
                array_by_id[key] = to_array(value, name)
            value = array_by_id[key]
        converted.append(value)
    return converted


def on_plain_tensors(
    function: Callable[..., Returned], inputs: Mapping[str, object]
) -> Tensor | tuple[Tensor, ...] | Returned:
    """Call a function of arrays on tensors that no transform has wrapped, and return tensors."""
    if sys.modules["torch"].jit.is_tracing():
        # The tracer has recorded the node that calls this, and need not look inside.
        with compat.tracer_paused():
            return on_plain_tensors(function, inputs)
    tensors = check_partners(*inputs.values())
    is_plain = not (compat.any_is_wrapped(tensors) or compat.is_making_graph())
    if tensors and tensors[0].is_cpu and is_plain:
        # This is what `as_guest` comes to on the CPU, and saves a small training step its context.
        return map_arrays(_from_numpy, function(*to_arrays(inputs)))
    with as_guest(*inputs.values()) as to_tensor:
        result = function(*to_arrays(inputs))
        return map_arrays(to_tensor, result)


def on_arrays(function: Callable[..., object], /, **inputs: object) -> Any:
    """Call a function of arrays on the inputs in their order, without recording a gradient.

    If an input is a tensor, the arrays in the function's result become tensors.
    """
    if not any(map(is_tensor, inputs.values())):
        return function(*inputs.values())
    from skdist._ops.pytorch.nodes import run_detached

    def call_on_tensors(*values: object) -> object:
        return on_plain_tensors(function, dict(zip(inputs, values)))

    return untraced(run_detached, call_on_tensors, *inputs.values())


def call_on_array(function: Callable[[Any], Returned], X: object) -> Returned:
    """Call a function with ``X``, or with its array if it is a tensor.

    Unlike ``on_arrays``, this leaves the result as it is.
    """
    if type(X) is np.ndarray:
        return untraced(function, X)

    def call() -> Returned:
        with as_guest(X):
            (array,) = to_arrays({"X": X})
            return function(array)

    return untraced(call)


def as_constant(value: object, name: str) -> Any:
    """Return a tensor or a GPU array as a NumPy array, and any other parameter unchanged."""
    if not is_tensor(value):
        if gpu_index(value) is None:
            return value
        return as_cupy(value).get()
    if value.requires_grad:
        raise ValueError(
            f"{name} requires a gradient, but a metric's parameters are constants. "
            f"Pass {name}.detach(), or apply it to the rows yourself."
        )
    if not _are_readable([value]):
        raise RuntimeError(
            f"{name} is a constant, so as a tensor it cannot run under torch.func, vmap, tracing "
            "or export. Pass a NumPy array, or apply it to the rows yourself."
        )
    if value.is_cuda:
        _refuse_cuda_graph_capture()
    with compat.func_transforms_paused():
        return widened(to_array(value.cpu(), name))
