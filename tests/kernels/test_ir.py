"""The IR's conversions and arithmetic against NumPy, for every type, at the ends of its range."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from helpers import assert_same_bits, rejected
from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import build_kernel
from skdist_kernels.cpu.llvm.ir import I8, Value, type_of
from skdist_kernels.cpu.llvm.stored import Number, convert_loop

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype(np.float32), np.dtype(np.float64)]
WIDTHS = 1, 8
"""Scalars and vectors take different instructions."""


def ends_of(dtype):
    """Values at and beside every edge of the dtype's range, and of every narrower range."""
    powers = [2**bits for bits in (0, 1, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)]
    whole = {sign * power + step for power in powers for sign in (1, -1) for step in (-1, 0, 1)}
    # These round differently if they go to float32 by way of float64.
    whole |= {2**62 + 2**38 + 1, 2**63 + 2**39 + 1}
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return np.array(sorted(each for each in whole if info.min <= each <= info.max), dtype)
    sizes = [0.0, 0.5, 0.999, 1.5, 2.5, 255.9, np.inf, np.nan]
    for info in map(np.finfo, FLOATS):
        sizes += [info.max, info.tiny, info.smallest_subnormal, 1 + info.eps]
    with np.errstate(over="ignore"):
        return np.array([*map(float, whole), *sizes, *np.negative(sizes)]).astype(dtype)


def run_lanes(name, functions, operands):
    """Apply each ``(function, dtype)`` in one kernel, and return its results for each width."""
    count = len(operands[0])
    inputs = [np.resize(each, count + -count % max(WIDTHS)) for each in operands]
    outputs = [np.empty((len(WIDTHS), len(inputs[0])), dtype) for _, dtype in functions]

    def write(code, *arrays):
        sources = arrays[: len(inputs)]
        targets = arrays[len(inputs) :]
        for row, width in enumerate(WIDTHS):
            with code.loop(0, sources[0].shape[0], width) as first:
                values = [source.data.load(first, width) for source in sources]
                for (function, _), target in zip(functions, targets):
                    target.row(row)[first] = function(*values)

    arrays = [*inputs, *outputs]
    types = [ArrayType(each.dtype, each.ndim) for each in arrays]
    build_kernel(write, types, "test", name)(tuple(arrays))
    return [each[:, :count] for each in outputs]


def assert_same_numbers(found, expected, message):
    """Zeros must have the same sign. NaN may have any bits."""
    for row in found:
        assert_array_equal(row, expected, message, strict=True)
        is_zero = expected == 0
        assert_array_equal(np.signbit(row[is_zero]), np.signbit(expected[is_zero]), message)


def is_defined(values, target):
    """Neither LLVM nor NumPy defines a float's conversion to an integer that cannot hold it."""
    if values.dtype.kind != "f" or target.kind == "f":
        return np.ones(len(values), bool)
    info = np.iinfo(target)
    return np.array([np.isfinite(each) and info.min <= int(each) <= info.max for each in values])


@pytest.mark.parametrize("source", INTEGERS + FLOATS, ids=str)
def test_a_cast_to_every_type(source):
    def cast_to(target):
        integer_side = target if source.kind == "f" else source
        return lambda value: value.cast(type_of(target), signed=integer_side.kind != "u")

    values = ends_of(source)
    targets = INTEGERS + FLOATS
    results = run_lanes("cast", [(cast_to(target), target) for target in targets], [values])
    for target, found in zip(targets, results):
        kept = is_defined(values, target)
        with np.errstate(over="ignore"):
            assert_same_numbers(found[:, kept], values[kept].astype(target), f"to {target}")


def test_a_condition_casts_to_zero_or_one():
    def cast_to(target):
        return lambda value: (value < 0).cast(type_of(target))

    values = ends_of(np.dtype(np.int8))
    targets = INTEGERS + FLOATS
    results = run_lanes("condition", [(cast_to(target), target) for target in targets], [values])
    for target, found in zip(targets, results):
        assert_same_numbers(found, (values < 0).astype(target), f"to {target}")


def as_unsigned(function):
    def on_unsigned(a, b):
        unsigned = f"u{a.itemsize}"
        return function(a.view(unsigned), b.view(unsigned)).view(a.dtype)

    return on_unsigned


def by_a_shift(function):
    """A shift by the number of bits, or more, is not defined."""

    def shifted(a, b):
        n_bits = a.element.width if isinstance(a, Value) else 8 * a.itemsize
        return function(a, b & (n_bits - 1))

    return shifted


def by_an_odd_number(function):
    return lambda a, b: function(a, b | 1)


def alike(function):
    return function, function


# Each operation as the IR writes it, and as NumPy does.
ON_ALL_NUMBERS = {
    "add": alike(operator.add),
    "subtract": alike(operator.sub),
    "multiply": alike(operator.mul),
    "negate": alike(lambda a, b: -a),
    "subtract from a number": alike(lambda a, b: 3 - a),
    "at_most": (Value.at_most, lambda a, b: np.where(a > b, b, a)),
    "at_least": (Value.at_least, lambda a, b: np.where(a < b, b, a)),
}
ON_INTEGERS = {
    "and": alike(operator.and_),
    "or": alike(operator.or_),
    "xor": alike(operator.xor),
    "invert": alike(lambda a, b: ~a),
    "shift left": alike(by_a_shift(operator.lshift)),
    "shift right": (by_a_shift(operator.rshift), as_unsigned(by_a_shift(operator.rshift))),
    "signed shift": (by_a_shift(Value.signed_shift), by_a_shift(operator.rshift)),
    "quotient": (
        by_an_odd_number(operator.floordiv),
        as_unsigned(by_an_odd_number(operator.floordiv)),
    ),
    "remainder": (by_an_odd_number(operator.mod), as_unsigned(by_an_odd_number(operator.mod))),
}
ON_FLOATS = {
    "divide": alike(operator.truediv),
    "divide a number": alike(lambda a, b: 3 / a),
    "absolute": alike(lambda a, b: abs(a)),
    "remainder": (operator.mod, np.fmod),
}
COMPARISONS = {
    "<": alike(operator.lt),
    "<=": alike(operator.le),
    ">": alike(operator.gt),
    ">=": alike(operator.ge),
    "==": (Value.eq, operator.eq),
    "!=": (Value.ne, operator.ne),
}
SIGNED_AND_FLOATS = [dtype for dtype in INTEGERS + FLOATS if dtype.kind != "u"]


def every_pair_of_ends(dtype):
    return list(map(np.ravel, np.meshgrid(ends_of(dtype), ends_of(dtype))))


@pytest.mark.parametrize("dtype", SIGNED_AND_FLOATS, ids=str)
def test_arithmetic(dtype):
    operations = ON_ALL_NUMBERS | (ON_FLOATS if dtype.kind == "f" else ON_INTEGERS)
    operands = every_pair_of_ends(dtype)
    results = run_lanes("arithmetic", [(ours, dtype) for ours, _ in operations.values()], operands)
    for (name, (_, numpys)), found in zip(operations.items(), results):
        with np.errstate(all="ignore"):
            assert_same_numbers(found, numpys(*operands), name)


@pytest.mark.parametrize("dtype", SIGNED_AND_FLOATS, ids=str)
def test_comparisons(dtype):
    def as_byte(compare):
        return lambda a, b: compare(a, b).cast(I8)

    operands = every_pair_of_ends(dtype)
    functions = [(as_byte(ours), np.int8) for ours, _ in COMPARISONS.values()]
    results = run_lanes("comparisons", functions, operands)
    for (name, (_, numpys)), found in zip(COMPARISONS.items(), results):
        assert_same_numbers(found, numpys(*operands).astype(np.int8), name)


@pytest.mark.parametrize(
    ("dtype", "operation"), [(np.int32, operator.truediv), (np.float32, operator.and_)]
)
def test_an_operator_of_the_other_kind_of_number_is_refused(dtype, operation):
    with rejected("does not apply", error=RuntimeError):
        run_lanes("refused", [(operation, dtype)], [np.ones(8, dtype)] * 2)


def test_operands_of_two_types_are_refused():
    for first, second in itertools.permutations(SIGNED_AND_FLOATS, 2):
        with rejected("same type", error=ValueError):
            run_lanes("mixed", [(operator.add, first)], [np.ones(8, first), np.ones(8, second)])


STORED = [np.dtype(bool), *INTEGERS, np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), *FLOATS]


@pytest.mark.parametrize("target", FLOATS, ids=str)
@pytest.mark.parametrize("source", STORED, ids=str)
def test_stored_numbers_convert_as_in_numpy(source, target):
    if source.itemsize <= 2:
        values = np.arange(256**source.itemsize).astype(f"u{source.itemsize}").view(source)
    else:
        values = ends_of(source)
    # One more than whole vectors reaches the loop for the last few too.
    values = np.resize(values, len(values) + -len(values) % 16 + 1)
    with np.errstate(all="ignore"):
        expected = (values.view(np.uint8) != 0 if source.kind == "b" else values).astype(target)
    kind = "E" if source.name == "bfloat16" else source.kind
    for is_swapped in {False, source.itemsize > 1}:
        number = Number(kind, source.itemsize, is_swapped)
        stored = values.view(number.storage)
        found = np.empty(len(values), target)
        convert_loop(number, target)((stored.byteswap() if is_swapped else stored, found))
        is_nan = np.isnan(expected)
        assert_array_equal(np.isnan(found), is_nan)
        assert_same_bits(found[~is_nan], expected[~is_nan])


@pytest.mark.parametrize("dtype", FLOATS)
def test_constants_that_compare_equal_keep_their_own_bits(dtype):
    numbers = [0.0, -0.0, 0, np.float32(0.1), 0.1, np.nan]

    def write(code, out):
        for place, number in enumerate(numbers):
            out.data[place] = number

    out = np.empty(len(numbers), dtype)
    build_kernel(write, [ArrayType(dtype, 1)], "test constants")((out,))
    assert_same_bits(out, np.array(numbers, dtype))
