"""PyTorch tensors as arrays, and back, without a copy. Nothing here imports PyTorch first.

On a GPU skdist is PyTorch's guest. It runs on PyTorch's current stream and allocates from
PyTorch's pool, so that results obey ``record_stream`` and no memory is cached twice.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from skdist._core.results import map_arrays
from skdist._inputs.devices import as_cupy, gpu_index, require_gpu
from skdist._utils.compare import widened
from skdist._utils.options import BFLOAT16_BITS


def is_tensor(value: object) -> bool:
    if value is None or type(value) is np.ndarray:  # PyTorch's own test is slow to say no.
        return False
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_making_graph() -> bool:
    native = sys.modules["torch"]._C
    keys = native._TorchDispatchModeKey.PROXY, native._TorchDispatchModeKey.FAKE
    has_modes = native._len_torch_dispatch_stack() > 0
    return has_modes and any(native._get_dispatch_mode(key) is not None for key in keys)


def is_capturing(tensor: Any) -> bool:
    """Whether this tensor only stands for the inputs of a graph that is being recorded."""
    return tensor.is_meta or sys.modules["torch"]._C._is_tracing() or _is_making_graph()


def _are_readable(tensors: list[Any]) -> bool:
    """PyTorch cannot see what is done with an array, so a recording would keep a stale result."""
    native = sys.modules["torch"]._C
    wrappers = (
        native._functorch.is_functorch_wrapped_tensor,
        native._functorch.is_legacy_batchedtensor,
    )
    is_wrapped = any(map(wrappers[0], tensors)) or any(map(wrappers[1], tensors))
    return not (is_wrapped or native._is_tracing() or _is_making_graph())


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
    if tensor.itemsize <= 2 and tensor.is_floating_point() and tensor.dtype != torch.float16:
        if tensor.is_cpu and tensor.dtype == torch.bfloat16:
            return tensor.detach().resolve_neg().view(torch.uint16).numpy().view(BFLOAT16_BITS)
        tensor = tensor.float()
    if tensor.is_cpu:
        return tensor.numpy(force=True)
    # DLPack is not needed on PyTorch's own stream, and refuses all but the current device.
    tensor = tensor.detach().resolve_conj().resolve_neg()
    dtype, shape = np.dtype(str(tensor.dtype).removeprefix("torch.")), tuple(tensor.shape)
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * dtype.itemsize
    gpu = require_gpu(tensor.get_device())
    return gpu.wrap(tensor.data_ptr(), size * bool(tensor.numel()), tensor, shape, dtype, strides)


class _TorchLender:
    """PyTorch's current stream and its allocator, on one GPU."""

    def __init__(self, device: Any) -> None:
        self._torch, self._device = sys.modules["torch"], device
        self._empty = partial(self._torch.empty, device=device)
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._torch.cuda.current_stream(self._device).cuda_stream

    def allocate(self, n_bytes: int) -> tuple[int, object]:
        try:
            owner = self._empty(n_bytes, dtype=self._torch.uint8)
        except self._torch.cuda.OutOfMemoryError:
            raise MemoryError from None
        self._owners[owner.data_ptr()] = owner
        return owner.data_ptr(), owner

    def cached_bytes(self) -> int:
        cuda, device = self._torch.cuda, self._device
        return cuda.memory_reserved(device) - cuda.memory_allocated(device)

    def to_tensor(self, array: Any) -> Any:
        """A tensor on the storage that was allocated for the array, which autograd sees as new."""
        dtype, size = getattr(self._torch, array.dtype.name), array.itemsize
        if not array.size:
            return self._empty(array.shape, dtype=dtype)
        owner, strides = self._owners[array.data.mem.ptr], [step // size for step in array.strides]
        layout = (array.data.ptr - owner.data_ptr()) // size, array.shape, strides
        return self._empty(0, dtype=dtype).set_(owner.untyped_storage(), *layout)


def check_partners(*values: Any) -> list[Any]:
    """Return the tensors, which go with each other on one device, and with host arrays."""
    tensors = list(filter(is_tensor, values))
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"The tensors must be on one device, got {names}.")
    for value in values if 0 < len(tensors) < len(values) else ():
        if value is not None and not is_tensor(value):
            package = type(value).__module__.partition(".")[0]
            if package in ("cupy", "dask") or gpu_index(value) is not None:
                raise TypeError(
                    f"A PyTorch tensor cannot be mixed with a {package} array. Convert one of them."
                )
    return tensors


def _from_numpy(result: Any) -> Any:
    return sys.modules["torch"].from_numpy(result) if isinstance(result, np.ndarray) else result


@contextmanager
def _on_gpu_of(tensor: Any) -> Iterator[Callable[[Any], Any]]:
    lender = _TorchLender(tensor.device)
    with require_gpu(tensor.get_device()).borrowing(lender):
        yield lambda result: lender.to_tensor(result) if gpu_index(result) is not None else result


def as_guest(*values: Any) -> AbstractContextManager[Callable[[Any], Any]]:
    """Work as these values' owner would, and give the function that makes a result their kind."""
    tensors = check_partners(*values)
    if not tensors:
        return nullcontext(lambda result: result)
    if not _are_readable(tensors):
        raise RuntimeError(
            "This call needs the values of its tensors, and cannot run under torch.func, vmap, "
            "tracing or export. Call it outside them, or use skdist.torch with a built-in metric. "
            "For a vectorised Jacobian, use torch.func.jacrev."
        )
    return _on_gpu_of(tensors[0]) if tensors[0].is_cuda else nullcontext(_from_numpy)


def to_arrays(inputs: Mapping[str, Any]) -> list[Any]:
    """The named values, with an array for each tensor. A tensor given twice gives one array."""
    arrays = {id(each): to_array(each, name) for name, each in inputs.items() if is_tensor(each)}
    return [arrays.get(id(each), each) for each in inputs.values()]


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


_untraced_call: list[Callable[..., Any]] = []  # The compiler would warn of a functools.cache.


def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that ``torch.compile`` must not look into."""
    # The compiler takes seconds to import, and cannot be at work unless it has been.
    if "torch._dynamo" not in sys.modules:
        return function(*arguments)
    if not _untraced_call:
        _untraced_call.append(sys.modules["torch"].compiler.disable(_call))
    return _untraced_call[0](function, *arguments)


def on_plain_tensors(function: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    """Call a function of arrays on tensors that no transform has wrapped, and return tensors."""
    native = sys.modules["torch"]._C
    if not native._is_tracing():
        with as_guest(*inputs.values()) as to_tensor:
            return map_arrays(to_tensor, function(*to_arrays(inputs)))
    # The tracer has recorded the node that calls this, and need not look inside.
    trace = native._get_tracing_state()
    native._set_tracing_state(None)
    try:
        return on_plain_tensors(function, inputs)
    finally:
        native._set_tracing_state(trace)


def on_arrays(function: Callable[..., Any], /, **inputs: Any) -> Any:
    """Call a function of arrays, and return tensors if an input is one. Autograd sees nothing."""
    if not any(map(is_tensor, inputs.values())):
        return function(*inputs.values())
    from skdist._ops.pytorch.nodes import run_detached

    def call(*values: Any) -> Any:
        return on_plain_tensors(function, dict(zip(inputs, values)))

    return untraced(run_detached, call, *inputs.values())


def as_constant(value: Any, name: str) -> Any:
    """A metric's parameter, on the host if it is a tensor or on a GPU."""
    if not is_tensor(value):
        return value if gpu_index(value) is None else as_cupy(value).get()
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
    with sys.modules["torch"]._C._DisableFuncTorch():
        return widened(to_array(value.cpu(), name))
