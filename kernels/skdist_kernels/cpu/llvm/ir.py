"""A thin layer over llvmlite, so that the code that writes a kernel reads like the kernel.

A ``Value`` is a scalar or a vector that is known when the kernel runs, and its operators write
instructions. A ``Code`` is the function that is being written, and has its loops and branches.
Nothing here sets a fast-math flag: the only fused operation is the explicit :meth:`Value.fma`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from skdist_kernels.cpu.llvm.target import current_target, tuned_cpu_name
from skdist_kernels.lazy import bounded_cache

BOOL = ir.IntType(1)
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
F64 = ir.DoubleType()
ADDRESS = I8.as_pointer()

Element: TypeAlias = ir.Type
"""The type of one lane, such as ``F32``."""

CACHE_LINE = 64
"""The bytes in a cache line."""
GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
"""2⁶⁴ over the golden ratio. A product with it mixes all the bits into the high ones."""


def type_of(dtype: DTypeLike) -> ir.Type:
    """Return LLVM's type for a dtype. LLVM's integers have no sign: see :meth:`Value.cast`."""
    dtype = np.dtype(dtype)
    if dtype.kind != "f":
        return ir.IntType(8 * dtype.itemsize)
    return {4: F32, 8: F64}[dtype.itemsize]


def _bits_in(element: ir.Type) -> int:
    if isinstance(element, ir.IntType):
        return element.width
    return 32 if element == F32 else 64


def size_of(element: ir.Type) -> int:
    """Return the bytes in a number of this type."""
    return _bits_in(element) // 8


def _shaped(element: ir.Type, width: int) -> ir.Type:
    """Return the type of ``width`` lanes. One lane is a scalar."""
    return element if width == 1 else ir.VectorType(element, width)


# llvmlite is slow to build a vector of constants and to print it, so kernels share these.


@bounded_cache
def _lane_list(lanes: tuple[int, ...]) -> ir.Constant:
    """Return a constant vector of 32-bit integers."""
    return ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))


@bounded_cache
def _constant(number: float, sign: float, element: ir.Type, width: int) -> ir.Constant:
    """Return a number in every lane. The ``sign`` keeps 0.0 and −0.0 apart in the cache."""
    if element == F32:
        with np.errstate(over="ignore"):
            lane = ir.Constant(element, float(np.float32(number)))
    elif element == F64:
        lane = ir.Constant(element, float(number))
    else:
        lane = ir.Constant(element, int(number))
    if width == 1:
        return lane
    return ir.Constant(ir.VectorType(element, width), [lane] * width)


_Operator = Callable[["Value", "Operand"], "Value"]


def _arithmetic(on_floats: str | None, on_integers: str | None, swap: bool = False) -> _Operator:
    """Make an operator from the names of its instructions. ``swap`` gives the reflected one."""

    def operation(self: Value, other: Operand) -> Value:
        instruction = on_floats if self.is_float else on_integers
        if instruction is None:
            raise TypeError(f"{on_floats or on_integers} does not apply to {self.element}.")
        left, right = self.code.align(self, other)
        emit = getattr(self.code.builder, instruction)
        raw = emit(right.raw, left.raw) if swap else emit(left.raw, right.raw)
        return Value(self.code, raw)

    return operation


def _comparison(symbol: str) -> _Operator:
    """Make a comparison. As in NumPy, only ``!=`` holds for NaN."""

    def operation(self: Value, other: Operand) -> Value:
        left, right = self.code.align(self, other)
        builder = self.code.builder
        if not self.is_float:
            compare = builder.icmp_signed
        elif symbol == "!=":
            compare = builder.fcmp_unordered
        else:
            compare = builder.fcmp_ordered
        return Value(self.code, compare(symbol, left.raw, right.raw))

    return operation


class Value:
    """A scalar or a vector. Python numbers and scalars are broadcast to meet a vector.

    Integers are signed, except that ``>>``, ``//`` and ``%`` take them as unsigned.

    Attributes
    ----------
    raw : llvmlite.ir.Value
        The value as llvmlite has it.
    width : int
        The number of lanes, which is 1 for a scalar.
    element : llvmlite.ir.Type
        The type of a lane.
    """

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code = code
        self.raw = raw
        is_vector = isinstance(raw.type, ir.VectorType)
        self.width: int = raw.type.count if is_vector else 1
        self.element: ir.Type = raw.type.element if is_vector else raw.type
        self.is_float = self.element in (F32, F64)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", swap=True)
    __truediv__ = _arithmetic("fdiv", None)
    __rtruediv__ = _arithmetic("fdiv", None, swap=True)
    __floordiv__ = _arithmetic(None, "udiv")
    __mod__ = _arithmetic("frem", "urem")
    __and__ = _arithmetic(None, "and_")
    __or__ = _arithmetic(None, "or_")
    __xor__ = _arithmetic(None, "xor")
    __lshift__ = _arithmetic(None, "shl")
    __rshift__ = _arithmetic(None, "lshr")
    signed_shift = _arithmetic(None, "ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    eq = _comparison("==")
    ne = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("A value is known only when the kernel runs; use Code.when.")

    def __neg__(self) -> Value:
        if self.is_float:
            return Value(self.code, self.code.builder.fneg(self.raw))
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def like(self, number: float) -> Value:
        """Return a constant of this value's type and width."""
        return self.code.constant(number, self.element, self.width)

    def intrinsic(self, name: str, *others: Operand, flags: Sequence[bool] = ()) -> Value:
        """Call an LLVM intrinsic whose operands and result have one type."""
        operands = self.code.align(self, *others)
        first = operands[0]
        lanes = f"v{first.width}" if first.width > 1 else ""
        letter = "f" if self.is_float else "i"
        full_name = f"llvm.{name}.{lanes}{letter}{_bits_in(self.element)}"
        arguments = [operand.raw for operand in operands] + [BOOL(flag) for flag in flags]
        return Value(self.code, self.code.external(full_name, first.raw.type, arguments))

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """Return ``self * factor + addend``, rounded once where the CPU can."""
        return self.intrinsic("fmuladd", factor, addend)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Choose by this condition. Two Python numbers give a 64-bit integer."""
        first, second = self.code.align(if_true, if_false)
        width = max(first.width, self.width)
        chosen = self.code.builder.select(
            self.raw, first.spread(width).raw, second.spread(width).raw
        )
        return Value(self.code, chosen)

    def as_flags(self) -> Value:
        """Return this condition as an integer with a bit for each lane."""
        return self.view(ir.IntType(self.width))

    def any(self) -> Value:
        """Return whether this condition holds in some lane."""
        return self.as_flags().ne(0)

    def at_most(self, ceiling: Operand) -> Value:
        """Return the smaller of the two. If either is NaN, this value is kept."""
        return (self > ceiling).select(ceiling, self)

    def at_least(self, floor: Operand) -> Value:
        """Return the larger of the two. If either is NaN, this value is kept."""
        return (self < floor).select(floor, self)

    def spread(self, width: int) -> Value:
        """Broadcast a scalar. A vector of that width stays as it is."""
        if self.width == width:
            return self
        empty = Value(self.code, ir.Constant(ir.VectorType(self.element, width), ir.Undefined))
        return empty.with_lane(0, self).shuffle([0] * width)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes. Those of ``other`` are numbered after this vector's."""
        builder = self.code.builder
        if self.width == 1:
            return self
        if len(lanes) == 1:
            return Value(self.code, builder.extract_element(self.raw, I32(lanes[0])))
        mask = _lane_list(tuple(lanes))
        second = self if other is None else other
        return Value(self.code, builder.shuffle_vector(self.raw, second.raw, mask))

    def halves(self) -> tuple[Value, Value]:
        """Return the lower and the upper half of the lanes."""
        half = self.width // 2
        return self.shuffle(range(half)), self.shuffle(range(half, self.width))

    def folded(self, merge: Callable[[Value, Value], Value]) -> Value:
        """Merge the two halves until one lane is left."""
        lanes = self
        while lanes.width > 1:
            lanes = merge(*lanes.halves())
        return lanes

    def with_lane(self, lane: int, value: Value) -> Value:
        """Return this vector with one lane replaced."""
        return Value(self.code, self.code.builder.insert_element(self.raw, value.raw, I32(lane)))

    def view(self, element: ir.Type) -> Value:
        """Return the same bits as lanes of another type."""
        width = self.width * _bits_in(self.element) // _bits_in(element)
        return Value(self.code, self.code.builder.bitcast(self.raw, _shaped(element, width)))

    def bits(self) -> Value:
        """Return the bits of each lane as an integer."""
        return self.view(ir.IntType(_bits_in(self.element)))

    def cast(self, element: ir.Type, signed: bool = True) -> Value:
        """Convert each lane to another type, as NumPy's ``astype`` does.

        ``signed`` is about the integer side of the conversion, or the source if both are integers.
        A condition converts to 0 or 1. A float that the integer cannot hold has no defined result.
        """
        if element == self.element:
            return self
        is_signed = signed and self.element != BOOL
        is_to_float = element in (F32, F64)
        is_widening = _bits_in(element) > _bits_in(self.element)
        builder = self.code.builder
        if self.is_float and is_to_float:
            convert = builder.fpext if is_widening else builder.fptrunc
        elif self.is_float:
            convert = builder.fptosi if is_signed else builder.fptoui
        elif is_to_float:
            convert = builder.sitofp if is_signed else builder.uitofp
        elif is_widening:
            convert = builder.sext if is_signed else builder.zext
        else:
            convert = builder.trunc
        return Value(self.code, convert(self.raw, _shaped(element, self.width)))

    def as_address(self, element: ir.Type) -> Pointer:
        """Take this integer as the address of numbers of a type."""
        return Pointer(self.code, self.code.builder.inttoptr(self.raw, ADDRESS), element)


Operand = Value | float


class Pointer:
    """An address and the type that is stored there. Offsets count elements."""

    def __init__(self, code: Code, raw: ir.Value, element: ir.Type) -> None:
        self.code = code
        self.element = element
        self._raw = raw

    @property
    def raw(self) -> ir.Value:
        """The address as llvmlite has it, with the type ``ADDRESS``."""
        return self._typed(I8)

    def _typed(self, pointee: ir.Type) -> ir.Value:
        """Return the address as a pointer to a type. That takes no instruction if it is one."""
        return self.code.builder.bitcast(self._raw, pointee.as_pointer())

    def _moved(self, count: Operand, unit: ir.Type) -> Pointer:
        """Return the address so many numbers of the type ``unit`` further on."""
        if not isinstance(count, Value) and count == 0:
            return self
        [step] = self.code.align(count)
        moved = self.code.builder.gep(self._typed(unit), [step.raw])
        return Pointer(self.code, moved, self.element)

    def __add__(self, offset: Operand) -> Pointer:
        return self._moved(offset, self.element)

    def advance(self, n_bytes: Operand) -> Pointer:
        """Return the address so many bytes further on."""
        return self._moved(n_bytes, I8)

    def view(self, element: ir.Type) -> Pointer:
        """Return the same address, for numbers of another type."""
        return Pointer(self.code, self._raw, element)

    def address(self) -> Value:
        """Return the address as an integer."""
        return Value(self.code, self.code.builder.ptrtoint(self._raw, I64))

    def aligned(self) -> Pointer:
        """Return the next address that starts a cache line."""
        return self.advance(-self.address() & (CACHE_LINE - 1))

    def _lanes_at(self, offset: Operand, width: int) -> ir.Value:
        """Return LLVM's pointer to ``width`` lanes at an offset."""
        return (self + offset)._typed(_shaped(self.element, width))

    def load(self, offset: Operand, width: int) -> Value:
        """Load ``width`` adjacent numbers."""
        address = self._lanes_at(offset, width)
        return Value(self.code, self.code.builder.load(address, align=size_of(self.element)))

    def load_first(self, offset: Operand, width: int, count: Value) -> Value:
        """Load up to ``count`` lanes, and touch no memory for the others, which are 0."""
        code = self.code
        if current_target().vector_bytes > 16:
            return self._load_masked(offset, width, count)
        # NEON and SSE2 have no masked load, so LLVM would branch on every lane of every vector.
        lanes = code.variable(code.constant(0, self.element, width))
        with code.branch(count >= width) as (is_whole, is_last):
            with is_whole:
                lanes.value = self.load(offset, width)
            with is_last:
                lanes.value = self._load_masked(offset, width, count)
        return lanes.value

    def _load_masked(self, offset: Operand, width: int, count: Value) -> Value:
        code = self.code
        mask = code.first_lanes(width, count)
        zeros = code.constant(0, self.element, width)
        alignment = I32(size_of(self.element))
        arguments = [self._lanes_at(offset, width), alignment, mask.raw, zeros.raw]
        letter = "f" if zeros.is_float else "i"
        name = f"llvm.masked.load.v{width}{letter}{_bits_in(self.element)}.p0"
        return Value(code, code.external(name, zeros.raw.type, arguments))

    def __getitem__(self, offset: Operand) -> Value:
        return self.load(offset, 1)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        """Store a scalar, or all the lanes of a vector from ``offset`` on."""
        if not isinstance(value, Value):
            value = self.code.constant(value, self.element)
        address = self._lanes_at(offset, value.width)
        self.code.builder.store(value.raw, address, align=size_of(self.element))

    def copy_from(self, source: Pointer, count: Value) -> None:
        """Copy ``count`` numbers from memory that does not overlap this."""
        n_bytes = count * size_of(self.element)
        is_volatile = BOOL(False)
        arguments = [self.raw, source.raw, n_bytes.raw, is_volatile]
        self.code.external("llvm.memcpy.p0.p0.i64", ir.VoidType(), arguments)

    def prefetch(self) -> None:
        """Ask for this cache line. A bad address is harmless."""
        for_reading = I32(0)
        into_every_cache = I32(3)
        as_data = I32(1)
        arguments = [self.raw, for_reading, into_every_cache, as_data]
        self.code.external("llvm.prefetch.p0", ir.VoidType(), arguments)


class Array:
    """A NumPy array as a kernel sees it. Its strides count bytes."""

    def __init__(self, data: Pointer, shape: list[Value], strides: list[Value]) -> None:
        self.data = data
        self.shape = shape
        self.strides = strides

    def item(self, index: Value) -> Array:
        """Index the first axis, which is broadcast if its length is 1."""
        step = self.shape[0].eq(1).select(0, self.strides[0])
        return Array(self.data.advance(index * step), self.shape[1:], self.strides[1:])

    def row(self, index: Operand) -> Pointer:
        """Return the start of an entry along the first axis, which is never broadcast."""
        return self.data.advance(self.strides[0] * index)


class Variable:
    """A value that changes as the kernel runs. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.code = initial.code
        builder = self.code.builder
        with builder.goto_entry_block():
            self._slot = builder.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.code, self.code.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self.code.builder.store(value.raw, self._slot)


Branches = tuple[AbstractContextManager[object], AbstractContextManager[object]]
"""The two blocks of an ``if`` with an ``else``."""


class Code:
    """The body of one function, while it is being written."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        # llvmlite's own `add` refuses the attributes that it does not know.
        attributes = builder.function.attributes
        set.add(attributes, f'"tune-cpu"="{tuned_cpu_name()}"')
        # Without this, LLVM splits 512-bit vectors on the CPUs that prefer narrower ones.
        set.add(attributes, '"prefer-vector-width"="512"')

    def constant(self, number: float, element: ir.Type = I64, width: int = 1) -> Value:
        """Return a scalar, or a vector with this number in every lane."""
        return Value(self, _constant(number, math.copysign(1, number), element, width))

    def table(self, element: ir.Type, numbers: Sequence[int]) -> Pointer:
        """Return the address of constant integers."""
        module = self.builder.module
        content = ir.Constant(ir.ArrayType(element, len(numbers)), list(numbers))
        table = ir.GlobalVariable(module, content.type, module.get_unique_name("table"))
        table.initializer = content
        table.global_constant = True
        table.linkage = "internal"
        return Pointer(self, table, element)

    def lane_numbers(self, width: int) -> Value:
        """Return the vector 0, 1, 2, ... of 32-bit integers."""
        return Value(self, _lane_list(tuple(range(width))))

    def first_lanes(self, width: int, count: Value) -> Value:
        """Return the condition that holds in the first ``count`` lanes."""
        return self.lane_numbers(width) < count.at_most(width).cast(I32)

    def align(self, *operands: Operand) -> list[Value]:
        """Give the operands one width, and Python numbers the type of the first ``Value``."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        element = values[0].element if values else I64
        width = max((value.width for value in values), default=1)
        return [
            each.spread(width) if isinstance(each, Value) else self.constant(each, element, width)
            for each in operands
        ]

    def variable(self, initial: Operand) -> Variable:
        """Return a new variable. A Python number makes it a 64-bit integer."""
        [value] = self.align(initial)
        return Variable(value)

    def stack(self, element: ir.Type, count: int) -> Pointer:
        """Return room for ``count`` numbers on the stack, at the start of a cache line."""
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(ir.ArrayType(element, max(count, 1)))
            slot.align = CACHE_LINE
            return Pointer(self, slot, element)

    def external(self, name: str, result: ir.Type, args: Sequence[ir.Value]) -> ir.Value:
        """Call an LLVM intrinsic, or a function of the C library or of Python, by its name."""
        module = self.builder.module
        function = module.globals.get(name)
        if function is None:
            signature = ir.FunctionType(result, [arg.type for arg in args])
            function = ir.Function(module, signature, name)
        return self.builder.call(function, args)

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        """Write an ``if``. ``likely`` tells LLVM which way it mostly goes."""
        with self.builder.if_then(condition.raw, likely):
            yield

    def branch(
        self, condition: Value, likely: bool | None = None
    ) -> AbstractContextManager[Branches]:
        """Write an ``if`` with an ``else``: ``with code.branch(c) as (then, otherwise):``."""
        return self.builder.if_else(condition.raw, likely)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Write a ``while`` loop. ``condition`` writes the test at its head."""
        builder = self.builder
        head = builder.append_basic_block()
        body = builder.append_basic_block()
        end = builder.append_basic_block()
        builder.branch(head)
        builder.position_at_end(head)
        builder.cbranch(condition().raw, body, end)
        builder.position_at_end(body)
        yield
        builder.branch(head).set_metadata("llvm.loop", self._keep_loop_as_written())
        builder.position_at_end(end)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Write a loop over ``range(start, stop, step)``, for a positive step."""
        counter = self.variable(start)
        with self.repeat_while(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def vector_loop(self, start: Operand, stop: Value, width: int) -> Iterator[tuple[Value, int]]:
        """Write a loop over whole vectors, and then one over the single elements that are left.

        The body of the Python loop runs once for each, and gets the index and the number of lanes.
        ``width`` is a power of two, and ``stop`` is no less than ``start``.
        """
        first_single = ((stop - start) & -width) + start
        with self.loop(start, first_single, width) as index:
            yield index, width
        with self.loop(first_single, stop) as index:
            yield index, 1

    @contextmanager
    def each_bit(self, flags: Value) -> Iterator[Value]:
        """Write a loop over the places of the bits that are set, lowest first."""
        pending = self.variable(flags.cast(I64, signed=False))
        with self.repeat_while(lambda: pending.value.ne(0)):
            # The flag promises that the operand is not 0.
            place = pending.value.intrinsic("cttz", flags=[True])
            pending.value = pending.value & (pending.value - 1)
            yield place

    @contextmanager
    def without_gil(self, condition: Value) -> Iterator[None]:
        """In a kernel that holds the GIL, release it for a block if the condition holds."""
        thread_state = self.variable(0)
        with self.when(condition):
            saved = self.external("PyEval_SaveThread", ADDRESS, [])
            thread_state.value = Pointer(self, saved, I8).address()
        yield
        with self.when(condition):
            saved = thread_state.value.as_address(I8).raw
            self.external("PyEval_RestoreThread", ir.VoidType(), [saved])

    def forget_memory(self) -> None:
        """Make LLVM load again what it has stored before. This costs no instruction."""
        self.builder.fence("acquire", "singlethread")

    def _keep_loop_as_written(self) -> ir.MDValue:
        """Return loop metadata against unrolling and vectorising, which would slow compilation."""
        module = self.builder.module
        hints = [
            module.add_metadata(["llvm.loop.unroll.disable"]),
            module.add_metadata(["llvm.loop.isvectorized", I32(1)]),
        ]
        node = ir.MDValue(module, hints, name=str(len(module.metadata)))
        # LLVM requires that a loop's metadata begins with a reference to itself.
        node.operands = (node, *hints)
        return node

    def function(self, body: Callable[..., Value | None]) -> Callable[..., Any]:
        """Return a way to call ``body(code, *arguments)`` as a function of its own.

        That keeps rare or bulky work from competing for the caller's registers. The first call
        writes the function. Each call gives a ``Value`` if the body does, and otherwise None.
        """
        outlined: _Outlined | None = None

        def call(*arguments: Value | Pointer) -> Value | None:
            nonlocal outlined
            # The result's type is known only once the body is written, so it returns in memory.
            result = self.stack(I64, 1)
            passed = [result, *arguments]
            if outlined is None:
                outlined = _write_function(self.builder.module, body, passed)
            self.builder.call(outlined.function, [each.raw for each in passed])
            if outlined.result_type is None:
                return None
            return result.view(outlined.result_type)[0]

        return call


class _Outlined(NamedTuple):
    """A function, and the type of the result that it stores through its first argument, if any."""

    function: ir.Function
    result_type: ir.Type | None


def _write_function(
    module: ir.Module, body: Callable[..., Value | None], passed: list[Value | Pointer]
) -> _Outlined:
    """Write ``body`` as a function that takes a place for its result, and then its arguments."""
    signature = ir.FunctionType(ir.VoidType(), [each.raw.type for each in passed])
    function = ir.Function(module, signature, module.get_unique_name("outlined"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    code = Code(ir.IRBuilder(function.append_basic_block()))
    received = [
        Pointer(code, raw, given.element) if isinstance(given, Pointer) else Value(code, raw)
        for raw, given in zip(function.args[1:], passed[1:], strict=True)
    ]
    result = body(code, *received)
    if result is not None:
        Pointer(code, function.args[0], result.element)[0] = result
    code.builder.ret_void()
    return _Outlined(function, None if result is None else result.element)
