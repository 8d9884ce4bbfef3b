"""The arguments of a kernel, and how a Python tuple becomes them.

numba's own arrays each allocate a record to count references, which is most of a small call's
time. These borrow the memory, as the caller's tuple keeps it alive until the kernel returns.

One loop copies the tuple into 64-bit *slots* on the stack, while the GIL is still held. An integer
takes one slot. An array takes one for its address, and then a length and a stride for each axis.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import NativeValue, models, register_model, unbox
from numpy.typing import DTypeLike

from skdist_kernels.cpu.llvm.ir import (
    ADDRESS,
    I8,
    I32,
    I64,
    Array,
    Code,
    Pointer,
    Value,
    type_of,
)

# These 64-bit fields follow an array's object header. They are part of NumPy's stable ABI.
_DATA_FIELD = 0
_NDIM_FIELD = 1
_SHAPE_FIELD = 2
_STRIDES_FIELD = 3

_NOT_AN_ARRAY = -1
"""Stands for an integer, in a table of the arguments' numbers of axes."""

Argument: TypeAlias = Any
"""A field in a record of a kernel's arguments.

One record serves three times, so that the three cannot disagree: it holds each argument's
``ArgumentType``, the array or integer of a call, and the ``Array`` or ``Value`` inside the kernel.
"""

new_record = tuple.__new__
"""Makes a named tuple from a tuple of all its fields, in half the time of its own constructor."""


class ArgumentType:
    """The type of one argument of a kernel. Two types are equal if they have the same name."""

    ndim: int

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArgumentType) and self._name == other._name

    @property
    def n_slots(self) -> int:
        return 1 + 2 * max(self.ndim, 0)

    def fits(self, value: object) -> bool:
        """Return whether a kernel would read this value correctly."""
        raise NotImplementedError

    def read(self, slots: Pointer) -> Array | Value:
        """Return the argument that starts at these slots, as the body of a kernel sees it."""
        raise NotImplementedError


class _IntegerType(ArgumentType):
    ndim = _NOT_AN_ARRAY

    def fits(self, value: object) -> bool:
        return isinstance(value, int | np.integer)

    def read(self, slots: Pointer) -> Value:
        return slots[0]


INTEGER = _IntegerType("int64")


class ArrayType(ArgumentType):
    """An array whose last axis is contiguous, unless it is declared ``strided``.

    An array with fewer axes than ``ndim`` gets leading axes of length 1. An array of bools may
    stand for one of uint8.
    """

    def __init__(self, dtype: DTypeLike, ndim: int, strided: bool = False) -> None:
        self.dtype = np.dtype(dtype)
        self.ndim = ndim
        self.strided = strided
        name = f"{self.dtype.name}[{ndim}]"
        super().__init__(f"strided {name}" if strided else name)

    def fits(self, value: object) -> bool:
        if not isinstance(value, np.ndarray) or value.ndim > self.ndim:
            return False
        are_bools_as_bytes = value.dtype == bool and self.dtype == np.uint8
        if value.dtype != self.dtype and not are_bools_as_bytes:
            return False
        if self.strided or not value.size:
            return True
        has_contiguous_rows = value.shape[-1] == 1 or value.strides[-1] == value.itemsize
        return value.flags.aligned and has_contiguous_rows

    def read(self, slots: Pointer) -> Array:
        data = slots[0].as_address(type_of(self.dtype))
        shape = [slots[1 + 2 * axis] for axis in range(self.ndim)]
        strides = [slots[2 + 2 * axis] for axis in range(self.ndim)]
        return Array(data, shape, strides)


def checked(kernel: Callable[..., int], kinds: Sequence[ArgumentType]) -> Callable[..., int]:
    """Make a kernel raise TypeError for the arguments that it would misread."""

    def call(arguments: tuple[object, ...]) -> int:
        if len(arguments) != len(kinds):
            raise TypeError(f"The kernel takes {len(kinds)} arguments, got {len(arguments)}.")
        for index, (kind, value) in enumerate(zip(kinds, arguments)):
            if not kind.fits(value):
                layout = [getattr(value, name, None) for name in ("dtype", "shape", "strides")]
                raise TypeError(
                    f"Argument {index} of the kernel must be {kind}, got a "
                    f"{type(value).__name__} with the dtype, shape and strides {layout}."
                )
        return kernel(arguments)

    return call


class ArgumentTuple(types.Type):
    """numba's type for the tuple of one kernel's arguments. Its value is the slots' address."""

    def __init__(self, kernel_name: str, kinds: Sequence[ArgumentType]) -> None:
        self.kinds = tuple(kinds)
        super().__init__(f"arguments_{kernel_name}")


register_model(ArgumentTuple)(models.OpaqueModel)


class _UnboxContext(Protocol):
    """The part of numba's context for unboxing that is used here."""

    builder: ir.IRBuilder


@unbox(ArgumentTuple)
def _copy_to_slots(kind: ArgumentTuple, arguments: ir.Value, context: _UnboxContext) -> NativeValue:
    """Write a loop that copies a tuple into slots. Code for each item would compile slowly."""
    code = Code(context.builder)
    slots = code.stack(I64, sum(each.n_slots for each in kind.kinds))
    declared_ndims = code.table(I8, [each.ndim for each in kind.kinds])
    n_filled = code.variable(0)

    def fill(value: Value) -> None:
        slots[n_filled.value] = value
        n_filled.value += 1

    def item(index: Value) -> ir.Value:
        return code.external("PyTuple_GetItem", ADDRESS, [arguments, index.raw])

    # PyTuple_GetItem raises, and gives a null address, if the tuple is too short.
    last_item = item(code.constant(len(kind.kinds) - 1))
    is_long_enough = Pointer(code, last_item, I8).address().ne(0)
    with code.when(is_long_enough, likely=True), code.loop(0, len(kind.kinds)) as index:
        argument = item(index)
        ndim = declared_ndims[index].cast(I64)
        with code.branch(ndim.eq(_NOT_AN_ARRAY)) as (is_integer, is_array):
            with is_integer:
                fill(Value(code, code.external("PyLong_AsLongLong", I64, [argument])))
            with is_array:
                _copy_array(Pointer(code, argument, I64), ndim, fill)
    error = Pointer(code, code.external("PyErr_Occurred", ADDRESS, []), I8)
    return NativeValue(slots.raw, is_error=error.address().ne(0).raw)


def _copy_array(array: Pointer, ndim: Value, fill: Callable[[Value], None]) -> None:
    """Fill the slots of a NumPy array that is declared to have ``ndim`` axes."""
    code = array.code
    fields = array.advance(object.__basicsize__)
    fill(fields[_DATA_FIELD])
    own_ndim = (fields + _NDIM_FIELD).view(I32)[0].cast(I64)
    with code.loop(own_ndim, ndim):
        fill(code.constant(1))
        fill(code.constant(0))
    shape = fields[_SHAPE_FIELD].as_address(I64)
    strides = fields[_STRIDES_FIELD].as_address(I64)
    with code.loop((own_ndim - ndim).at_least(0), own_ndim) as axis:
        fill(shape[axis])
        fill(strides[axis])


def received(code: Code, kinds: Sequence[ArgumentType], raw: ir.Value) -> list[Array | Value]:
    """Return the arguments in the slots at ``raw``, as the body of a kernel sees them."""
    slots = Pointer(code, raw, I64)
    arguments = []
    for kind in kinds:
        arguments.append(kind.read(slots))
        slots += kind.n_slots
    return arguments
