"""A thin layer over llvmlite, so that the code that writes a kernel reads like the kernel.

Nothing here sets a fast-math flag: the only fused operation is the explicit :meth:`Value.fma`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from skdist_kernels.cpu.llvm.target import current_target

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
CACHE_LINE = 64
GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
"""A product with it mixes all the bits of an integer into the high ones."""


def type_of(dtype: Any) -> ir.Type:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return F32 if dtype.itemsize == 4 else F64
    return ir.IntType(8 * dtype.itemsize)


def size_of(element: ir.Type) -> int:
    if isinstance(element, ir.IntType):
        return element.width // 8
    return 4 if element == F32 else 8


def _shaped(element: ir.Type, width: int) -> ir.Type:
    return element if width == 1 else ir.VectorType(element, width)


def _arithmetic(on_floats: str, on_integers: str, swap: bool = False) -> Any:
    def operation(self: Value, other: Operand) -> Value:
        a, b = self.code.align(self, other)
        emit = getattr(self.code.builder, on_floats if self.is_float else on_integers)
        return Value(self.code, emit(b.raw, a.raw) if swap else emit(a.raw, b.raw))

    return operation


def _comparison(symbol: str) -> Any:
    def operation(self: Value, other: Operand) -> Value:
        a, b = self.code.align(self, other)
        builder = self.code.builder
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = on_floats if self.is_float else builder.icmp_signed
        return Value(self.code, compare(symbol, a.raw, b.raw))

    return operation


class Value:
    """A scalar or a vector. Python numbers and scalars are broadcast to meet a vector.

    Integers are signed, but for ``>>``, and ``//`` and ``%``, which take them as non-negative.
    """

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code, self.raw = code, raw
        is_vector = isinstance(raw.type, ir.VectorType)
        self.width: int = raw.type.count if is_vector else 1
        self.element: ir.Type = raw.type.element if is_vector else raw.type
        self.is_float = self.element in (F32, F64)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__, __mod__ = _arithmetic("", "udiv"), _arithmetic("frem", "urem")
    __and__, __or__, __xor__ = (_arithmetic("", name) for name in ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    eq, ne = _comparison("=="), _comparison("!=")
    signed_shift = _arithmetic("", "ashr")

    def __bool__(self) -> bool:
        raise TypeError("A value is known only when the kernel runs; use Code.when.")

    def __neg__(self) -> Value:
        return Value(self.code, self.code.builder.fneg(self.raw)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def like(self, number: float) -> Value:
        return self.code.constant(number, self.element, self.width)

    def intrinsic(self, name: str, *others: Operand, flags: Sequence[bool] = ()) -> Value:
        """Call an LLVM intrinsic whose operands and result have one type."""
        operands = self.code.align(self, *others)
        result = operands[0]
        lanes = f"v{result.width}" if result.width > 1 else ""
        suffix = f"{lanes}{'f' if self.is_float else 'i'}{8 * size_of(self.element)}"
        args = [value.raw for value in operands] + [BOOL(flag) for flag in flags]
        return Value(self.code, self.code.external(f"llvm.{name}.{suffix}", result.raw.type, args))

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """``self * factor + addend``, rounded once where the CPU can."""
        return self.intrinsic("fmuladd", factor, addend)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Choose by this condition. Two Python numbers give a 64-bit integer."""
        a, b = self.code.align(if_true, if_false)
        a, b = a.spread(max(a.width, self.width)), b.spread(max(a.width, self.width))
        return Value(self.code, self.code.builder.select(self.raw, a.raw, b.raw))

    def as_flags(self) -> Value:
        """This condition as an integer with a bit for each lane."""
        return self.view(ir.IntType(self.width))

    def any(self) -> Value:
        """Whether this condition holds in some lane."""
        return self.as_flags().ne(0)

    def at_most(self, ceiling: Operand) -> Value:
        return (self > ceiling).select(ceiling, self)

    def at_least(self, floor: Operand) -> Value:
        return (self < floor).select(floor, self)

    def spread(self, width: int) -> Value:
        """Broadcast a scalar; a vector of that width stays as it is."""
        if self.width == width:
            return self
        empty = Value(self.code, ir.Constant(ir.VectorType(self.element, width), ir.Undefined))
        return empty.with_lane(0, self).shuffle([0] * width)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes; those of ``other`` are numbered after this vector's."""
        builder = self.code.builder
        if self.width == 1:
            return self
        if len(lanes) == 1:
            return Value(self.code, builder.extract_element(self.raw, I32(lanes[0])))
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        second = self if other is None else other
        return Value(self.code, builder.shuffle_vector(self.raw, second.raw, mask))

    def halves(self) -> tuple[Value, Value]:
        half = self.width // 2
        return self.shuffle(range(half)), self.shuffle(range(half, self.width))

    def folded(self, merge: Callable[[Value, Value], Value]) -> Value:
        """Merge the two halves until one lane is left."""
        lanes = self
        while lanes.width > 1:
            lanes = merge(*lanes.halves())
        return lanes

    def with_lane(self, lane: int, value: Value) -> Value:
        return Value(self.code, self.code.builder.insert_element(self.raw, value.raw, I32(lane)))

    def view(self, element: ir.Type) -> Value:
        """The same bits as lanes of another type."""
        bits = self.width * (1 if self.element == BOOL else 8 * size_of(self.element))
        width = bits // (element.width if isinstance(element, ir.IntType) else 8 * size_of(element))
        return Value(self.code, self.code.builder.bitcast(self.raw, _shaped(element, width)))

    def bits(self) -> Value:
        return self.view(ir.IntType(8 * size_of(self.element)))

    def cast(self, element: ir.Type, signed: bool = True) -> Value:
        """Convert each lane's value."""
        if element == self.element:
            return self
        wider, to_float = size_of(element) > size_of(self.element), element in (F32, F64)
        if self.is_float:
            name = ("fpext" if wider else "fptrunc") if to_float else "fptosi"
        elif to_float:
            name = "sitofp" if signed and self.element != BOOL else "uitofp"
        else:
            name = ("sext" if signed and self.element != BOOL else "zext") if wider else "trunc"
        convert = getattr(self.code.builder, name)
        return Value(self.code, convert(self.raw, _shaped(element, self.width)))


Operand = Value | float


class Pointer:
    """An address and the type stored there. Offsets count elements."""

    def __init__(self, code: Code, raw: ir.Value, element: ir.Type) -> None:
        self.code, self.element = code, element
        self.raw = code.builder.bitcast(raw, I8.as_pointer())

    def __add__(self, offset: Operand) -> Pointer:
        return self.advance(offset * size_of(self.element))

    def advance(self, n_bytes: Operand) -> Pointer:
        [step] = self.code.align(n_bytes)
        return Pointer(self.code, self.code.builder.gep(self.raw, [step.raw]), self.element)

    def view(self, element: ir.Type) -> Pointer:
        return Pointer(self.code, self.raw, element)

    def aligned(self) -> Pointer:
        """The next address that starts a cache line."""
        address = Value(self.code, self.code.builder.ptrtoint(self.raw, I64))
        return self.advance(-address & (CACHE_LINE - 1))

    def _typed(self, offset: Operand, width: int) -> ir.Value:
        pointer_type = _shaped(self.element, width).as_pointer()
        return self.code.builder.bitcast((self + offset).raw, pointer_type)

    def load(self, offset: Operand, width: int) -> Value:
        address = self._typed(offset, width)
        return Value(self.code, self.code.builder.load(address, align=size_of(self.element)))

    def load_first(self, offset: Operand, width: int, count: Value) -> Value:
        """Load up to ``count`` lanes, and touch no memory for the others, which are 0."""
        code = self.code
        if current_target().vector_bytes > 16:
            return self._load_masked(offset, width, count)
        # NEON and SSE2 have no masked load, so LLVM would branch on every lane of every vector.
        lanes = code.variable(code.constant(0, self.element, width))
        with code.branch(count >= width) as (whole, last):
            with whole:
                lanes.value = self.load(offset, width)
            with last:
                lanes.value = self._load_masked(offset, width, count)
        return lanes.value

    def _load_masked(self, offset: Operand, width: int, count: Value) -> Value:
        code = self.code
        mask = code.first_lanes(width, count)
        zeros = code.constant(0, self.element, width)
        args = [self._typed(offset, width), I32(size_of(self.element)), mask.raw, zeros.raw]
        name = f"llvm.masked.load.v{width}f{8 * size_of(self.element)}.p0"
        return Value(code, code.external(name, zeros.raw.type, args))

    def __getitem__(self, offset: Operand) -> Value:
        return self.load(offset, 1)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        """Store a scalar, or all the lanes of a vector from ``offset`` on."""
        if not isinstance(value, Value):
            value = self.code.constant(value, self.element)
        address = self._typed(offset, value.width)
        self.code.builder.store(value.raw, address, align=size_of(self.element))

    def copy_from(self, source: Pointer, count: Value) -> None:
        size = size_of(self.element)
        cgutils.raw_memcpy(self.code.builder, self.raw, source.raw, count.raw, size)

    def prefetch(self) -> None:
        """Ask for this cache line; a bad address is harmless."""
        args = [self.raw, I32(0), I32(3), I32(1)]
        self.code.external("llvm.prefetch.p0", ir.VoidType(), args)


class Array:
    """A NumPy array argument, whose last axis must be contiguous."""

    def __init__(self, data: Pointer, shape: list[Value], strides: list[Value]) -> None:
        self.data, self.shape, self.strides = data, shape, strides

    def item(self, index: Value) -> Array:
        """Index the first axis, which is broadcast if its length is 1."""
        step = self.shape[0].eq(1).select(0, self.strides[0])
        return Array(self.data.advance(index * step), self.shape[1:], self.strides[1:])

    def row(self, index: Operand) -> Pointer:
        return self.data.advance(self.strides[0] * index)


class Variable:
    """A value that changes as the kernel runs. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.code = initial.code
        self._slot = cgutils.alloca_once(self.code.builder, initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.code, self.code.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self.code.builder.store(value.raw, self._slot)


class Code:
    """The body of one function, being written."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        # Without this, LLVM splits 512-bit vectors on the CPUs that prefer narrower ones.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    def constant(self, number: float, element: ir.Type = I64, width: int = 1) -> Value:
        if element == F32:
            with np.errstate(over="ignore"):
                number = float(np.float32(number))
        lane = ir.Constant(element, float(number) if element in (F32, F64) else int(number))
        vector_type = _shaped(element, width)
        return Value(self, lane if width == 1 else ir.Constant(vector_type, [lane] * width))

    def lane_numbers(self, width: int) -> Value:
        return Value(self, ir.Constant(ir.VectorType(I32, width), list(range(width))))

    def first_lanes(self, width: int, count: Value) -> Value:
        return self.lane_numbers(width) < count.at_most(width).cast(I32)

    def align(self, *operands: Operand) -> list[Value]:
        """Give the operands one type and width."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        element = values[0].element if values else I64
        width = max((value.width for value in values), default=1)
        return [
            each.spread(width) if isinstance(each, Value) else self.constant(each, element, width)
            for each in operands
        ]

    def variable(self, initial: Operand) -> Variable:
        return Variable(self.align(initial)[0])

    def stack(self, element: ir.Type, count: int) -> Pointer:
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(ir.ArrayType(element, max(count, 1)))
            slot.align = CACHE_LINE
            return Pointer(self, slot, element)

    def external(self, name: str, result: ir.Type, args: Sequence[ir.Value]) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, args)

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.raw, likely):
            yield

    def branch(self, condition: Value, likely: bool | None = None) -> Any:
        """Use as ``with code.branch(c) as (then, otherwise):``, with a block for each."""
        return self.builder.if_else(condition.raw, likely)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        builder = self.builder
        head, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        builder.cbranch(condition().raw, body, end)
        builder.position_at_end(body)
        yield
        builder.branch(head).set_metadata("llvm.loop", self._as_written())
        builder.position_at_end(end)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.repeat_while(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    @contextmanager
    def each_bit(self, flags: Value) -> Iterator[Value]:
        """Loop over the places of the bits that are set, lowest first."""
        pending = self.variable(flags.cast(I64, signed=False))
        with self.repeat_while(lambda: pending.value.ne(0)):
            place = pending.value.intrinsic("cttz", flags=[True])
            pending.value = pending.value & (pending.value - 1)
            yield place

    @contextmanager
    def without_gil(self, condition: Value) -> Iterator[None]:
        """In a kernel that holds the GIL, release it for a block if the condition holds."""
        state = self.variable(0)
        with self.when(condition):
            thread = self.external("PyEval_SaveThread", cgutils.voidptr_t, [])
            state.value = Value(self, self.builder.ptrtoint(thread, I64))
        yield
        with self.when(condition):
            thread = self.builder.inttoptr(state.value.raw, cgutils.voidptr_t)
            self.external("PyEval_RestoreThread", ir.VoidType(), [thread])

    def forget_memory(self) -> None:
        """Make LLVM load again what it has stored before. It costs no instruction."""
        self.builder.fence("acquire", "singlethread")

    def _as_written(self) -> ir.MDValue:
        """Loop metadata against unrolling and vectorising, which would only slow compilation."""
        module = self.builder.module
        hints = [
            module.add_metadata(["llvm.loop.unroll.disable"]),
            module.add_metadata(["llvm.loop.isvectorized", I32(1)]),
        ]
        node = ir.MDValue(module, hints, name=str(len(module.metadata)))
        node.operands = (node, *hints)
        return node

    def function(self, body: Callable[..., Value | None]) -> Callable[..., Any]:
        """Give a way to call ``body(code, *args)``, which the first call writes as a function.

        That keeps rare or bulky work from competing for the caller's registers.
        """
        written: list[tuple[ir.Function, Any]] = []

        def call(*args: Value | Pointer) -> Any:
            # The result's type is known only once the body is written, so it returns in memory.
            slot = self.stack(I64, 1)
            if not written:
                written.append(_write_function(self.builder.module, body, [slot, *args]))
            function, element = written[0]
            self.builder.call(function, [arg.raw for arg in (slot, *args)])
            return None if element is None else slot.view(element)[0]

        return call


def _write_function(
    module: ir.Module, body: Callable[..., Value | None], passed: list[Value | Pointer]
) -> tuple[ir.Function, Any]:
    """The function, and the type of the result that it stores through its first argument."""
    signature = ir.FunctionType(ir.VoidType(), [arg.raw.type for arg in passed])
    function = ir.Function(module, signature, module.get_unique_name("outlined"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    code = Code(ir.IRBuilder(function.append_basic_block()))
    received = [
        Pointer(code, raw, arg.element) if isinstance(arg, Pointer) else Value(code, raw)
        for raw, arg in zip(function.args[1:], passed[1:], strict=True)
    ]
    result = body(code, *received)
    if result is not None:
        Pointer(code, function.args[0], result.element)[0] = result
    code.builder.ret_void()
    return function, None if result is None else result.element
