"""Every use of PyTorch's private names, so that a new release can break only this file.

Each function here does something for which PyTorch 2.5, the oldest that skdist supports, has no
public name. Importing this module does not import PyTorch. All functions but
``is_compiler_loaded`` and ``untraced`` are called only after the user has imported it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd import Function

Returned = TypeVar("Returned")


def is_compiler_loaded() -> bool:
    """Whether ``torch.compile`` has been imported, without which it cannot be at work."""
    return "torch._dynamo" in sys.modules


def untraced(function: Callable[..., Returned], *arguments: object) -> Returned:
    """Call a function that ``torch.compile`` must not look into."""
    if not is_compiler_loaded():
        return function(*arguments)
    import skdist._ops.pytorch.uncompiled as uncompiled

    return uncompiled.call_uncompiled(function, *arguments)


def is_func_transform_active() -> bool:
    """Whether ``torch.vmap`` or another transform of ``torch.func`` is under way."""
    return sys.modules["torch"]._C._are_functorch_transforms_active()


def is_forward_mode_active() -> bool:
    """Whether the caller is inside ``torch.autograd.forward_ad.dual_level``."""
    return sys.modules["torch"].autograd.forward_ad._current_level >= 0


def is_making_graph() -> bool:
    """Whether ``make_fx``, ``torch.export`` or the compiler is running the caller's code."""
    native = sys.modules["torch"]._C
    if not native._len_torch_dispatch_stack():
        return False
    keys = native._TorchDispatchModeKey
    return any(native._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def any_is_wrapped(values: Iterable[object]) -> bool:
    """Whether a value is a tensor that a transform has wrapped, which has no memory of its own."""
    torch = sys.modules["torch"]
    tensor_class = torch.Tensor  # A wrapper is never of a subclass.
    is_func_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
    is_legacy_wrapper = torch._C._functorch.is_legacy_batchedtensor
    for value in values:
        if type(value) is tensor_class and (is_func_wrapper(value) or is_legacy_wrapper(value)):
            return True
    return False


def apply_directly(node: type[Function], arguments: tuple[object, ...]) -> Any:
    """Record and run a node by the native ``apply``, which ``Function.apply`` ends by calling."""
    return super(sys.modules["torch"].autograd.Function, node).apply(*arguments)


def func_transforms_paused() -> AbstractContextManager[None]:
    """Return a context in which ``torch.func`` does not wrap the results of operations."""
    return sys.modules["torch"]._C._DisableFuncTorch()


@contextmanager
def tracer_paused() -> Iterator[None]:
    """Hide the operations inside this context from ``torch.jit.trace``."""
    native = sys.modules["torch"]._C
    state = native._get_tracing_state()
    native._set_tracing_state(None)
    try:
        yield
    finally:
        native._set_tracing_state(state)


def native_library_path() -> str:
    """Return the file of PyTorch's extension module, which is linked to its OpenMP runtime."""
    return sys.modules["torch"]._C.__file__


# PyTorch has an older vmap beside ``torch.vmap``. It serves ``vectorize=True`` in
# ``torch.autograd.functional`` and ``is_grads_batched=True`` in ``torch.autograd.grad``. It hides
# an axis of a tensor under a level, which counts nested calls from 1, and it ignores the ``vmap``
# rule of a node.


def legacy_vmap_level(values: Iterable[object]) -> int:
    """Return the innermost level of the older vmap among the values, or 0 if it maps none."""
    torch = sys.modules["torch"]
    innermost = 0
    for value in values:
        level = 0
        # A tensor does not tell its levels, so they are taken off until none is left.
        while type(value) is torch.Tensor and torch._C._functorch.is_legacy_batchedtensor(value):
            level += 1
            value = reveal_legacy_axis(value, level)
            innermost = max(innermost, level)
    return innermost


def reveal_legacy_axis(tensor: Tensor, level: int) -> Tensor:
    """Put the axis that a level hides in front. It has length 1 if the tensor lacks that level."""
    return sys.modules["torch"]._remove_batch_dim(tensor, level, batch_size=1, out_dim=0)


def hide_legacy_axis(tensor: Tensor, level: int) -> Tensor:
    """Hide the first axis of a tensor under a level of the older vmap."""
    return sys.modules["torch"]._add_batch_dim(tensor, batch_dim=0, level=level)
