"""The arguments of a kernel, and how a NumPy array becomes one.

numba's own arrays each allocate a record to count references, which is most of a small call's
time. These borrow the memory, as the caller's tuple keeps it alive until the kernel returns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from skdist_kernels.cpu.llvm.ir import I32, I64, Array, Code, Pointer, Value, type_of

INTEGER = types.int64
# These fields follow an array's object header. They are part of NumPy's stable ABI.
_DATA, _NDIM, _SHAPE, _STRIDES = range(4)


class ArrayType(types.Type):
    """An array whose last axis is contiguous, unless it is declared ``strided``.

    An array with fewer axes than ``ndim`` gets leading axes of length 1.
    """

    def __init__(self, dtype: Any, ndim: int, strided: bool = False) -> None:
        self.element, self.ndim, self.strided = np.dtype(dtype), ndim, strided
        super().__init__(f"{'strided ' * strided}{self.element.name}[{ndim}]")


def _fits(kind: types.Type, value: Any) -> bool:
    if not isinstance(kind, ArrayType):
        return isinstance(value, int | np.integer)
    if not isinstance(value, np.ndarray) or value.ndim > kind.ndim:
        return False
    if (np.uint8 if value.dtype == bool else value.dtype) != kind.element != value.dtype:
        return False
    if kind.strided or not value.size:
        return True
    return value.flags.aligned and (value.shape[-1] == 1 or value.strides[-1] == value.itemsize)


def checked(kernel: Callable[..., int], kinds: Sequence[types.Type]) -> Callable[..., int]:
    """Make a kernel raise TypeError for the arguments that it would misread."""

    def call(arguments: tuple[Any, ...]) -> int:
        if len(arguments) != len(kinds):
            raise TypeError(f"The kernel takes {len(kinds)} arguments, got {len(arguments)}.")
        for index, (kind, value) in enumerate(zip(kinds, arguments)):
            if not _fits(kind, value):
                layout = [getattr(value, name, None) for name in ("dtype", "shape", "strides")]
                raise TypeError(
                    f"Argument {index} of the kernel must be {kind}, got a "
                    f"{type(value).__name__} with the dtype, shape and strides {layout}."
                )
        return kernel(arguments)

    return call


@register_model(ArrayType)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: ArrayType) -> None:
        axes = types.UniTuple(INTEGER, kind.ndim)
        super().__init__(manager, kind, [("data", types.voidptr), ("shape", axes), ("steps", axes)])


@unbox(ArrayType)
def _borrow(kind: ArrayType, array: Any, context: Any) -> NativeValue:
    code, builder = Code(context.builder), context.builder
    fields = Pointer(code, array, I64).advance(object.__basicsize__)
    n_missing = kind.ndim - (fields + _NDIM).view(I32)[0].cast(I64)

    def along_axes(field: int, default: int) -> Any:
        given = Pointer(code, builder.inttoptr(fields[field].raw, cgutils.voidptr_t), I64)
        spare = code.stack(I64, 1)
        spare[0] = default
        places = [
            builder.select((n_missing > axis).raw, spare.raw, (given + (axis - n_missing)).raw)
            for axis in range(kind.ndim)
        ]
        return cgutils.pack_array(builder, [Pointer(code, at, I64)[0].raw for at in places], I64)

    data = builder.inttoptr(fields[_DATA].raw, cgutils.voidptr_t)
    parts = [data, along_axes(_SHAPE, 1), along_axes(_STRIDES, 0)]
    return NativeValue(cgutils.make_anonymous_struct(builder, parts))


def received(code: Code, kind: types.Type, raw: Any) -> Array | Value:
    """An argument as the body of a kernel sees it."""
    if not isinstance(kind, ArrayType):
        return Value(code, raw)
    data, *axes = cgutils.unpack_tuple(code.builder, raw)
    shape, strides = (
        [Value(code, each) for each in cgutils.unpack_tuple(code.builder, part)] for part in axes
    )
    return Array(Pointer(code, data, type_of(kind.element)), shape, strides)
