"""The logarithm, exponential, power, arctangent, fmod and square root, over the whole range."""

import numpy as np
import pytest

from helpers import assert_same_bits
from skdist_kernels.cpu.dense.row_loop import row_loop
from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import build_kernel
from skdist_kernels.cpu.llvm.elementary import exp, power
from skdist_kernels.cpu.llvm.square_root import is_nearest_root, square_root
from skdist_kernels.expression import X, apply, scalar, with_rough_ends

SPECIAL = [0, 1, -1, np.inf, -np.inf, np.nan]


def every_binade(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp).repeat(8)
    sizes = np.r_[np.ldexp(rng.uniform(1, 1.99, len(exponents)), exponents), rng.random(4000) * 4]
    return np.r_[sizes, -sizes, SPECIAL].astype(dtype)


def evaluate(root, values, **scalars):
    loop = row_loop(root, values.dtype)
    return loop(values[None, None], loop.parameters.to_buffer(scalars, values.dtype)).ravel()


def assert_close(result, function, values, ulps):
    info = np.finfo(values.dtype)
    with np.errstate(all="ignore"):
        exact = function(values.astype(np.longdouble)).astype(values.dtype)
    np.testing.assert_allclose(result, exact, ulps * info.eps, 2 * info.smallest_subnormal)


@pytest.mark.parametrize("op", ["log", "log1p", "exp", "expm1", "atan"])
def test_a_function_of_one_number(op, dtype):
    values = np.r_[every_binade(dtype), np.linspace(-760, 720, 3000, dtype=dtype)]
    function = getattr(np, "arctan" if op == "atan" else op)
    assert_close(evaluate(apply(op, X), values), function, values, 4)


@pytest.mark.parametrize("p", [0.01, 0.3, 1.0001, 2.7, 200])
def test_power(p, dtype):
    values, exponent = abs(every_binade(dtype)), np.longdouble(np.dtype(dtype).type(p))
    result = evaluate(apply("pow", X, scalar("p")), values, p=p)
    assert_close(result, lambda base: base**exponent, values, 4 + p)


@pytest.mark.parametrize("divisor", [2, -0.125, 2.0**-126, 3, -0.1, 360, 1e-40, 0, np.inf, np.nan])
def test_fmod_is_exact(divisor, dtype):
    with np.errstate(all="ignore"):
        # One hard lane sends its whole vector to the C library, so these each fill several.
        multiples = np.arange(-5, 6, dtype=dtype).repeat(130) * np.dtype(dtype).type(divisor)
        near = [np.nextafter(multiples, towards * multiples) for towards in (0, 1, 2)]
        values = np.concatenate([every_binade(dtype), *near])
        expected = np.fmod(values, np.dtype(dtype).type(divisor))
    found = evaluate(apply("fmod", X, scalar("b")), values, b=divisor)
    is_number = ~np.isnan(expected)
    assert_same_bits(found[is_number], expected[is_number])
    assert np.isnan(found[~is_number]).all()


@pytest.mark.parametrize("p", [1.0001, 2.7, 1000])
def test_power_with_rough_ends_errs_only_at_the_ends(p, dtype):
    values, exponent = abs(every_binade(dtype)), np.longdouble(np.dtype(dtype).type(p))
    result = evaluate(with_rough_ends(apply("pow", X, scalar("p"))), values, p=p)
    with np.errstate(all="ignore"):
        exact, info = values.astype(np.longdouble) ** exponent, np.finfo(dtype)
    small, ordinary = exact < 2 * info.tiny, (exact >= 2 * info.tiny) & (exact < info.max / 2)
    assert_close(result[ordinary], lambda base: base**exponent, values[ordinary], 4 + p)
    assert (result[small] <= 4 * info.tiny).all()
    assert (result[values == 0] == 0).all()
    assert not (result[~small & ~ordinary] < info.max / 4).any()


def test_exp_with_rough_ends_errs_only_at_the_ends(dtype):
    values = np.r_[every_binade(dtype), np.linspace(-760, 720, 3000, dtype=dtype)]
    result = evaluate(with_rough_ends(apply("exp", X)), values)
    full, info = evaluate(apply("exp", X), values), np.finfo(dtype)
    is_small, is_large = full < info.tiny, full > info.max / 2
    assert_same_bits(result[~is_small & ~is_large], full[~is_small & ~is_large])
    assert (result[full < info.tiny / 2] == 0).all()
    assert (result[is_small] < info.tiny).all()
    assert (result[is_large] > info.max / 2).all()


def in_vectors(function, *operands, lanes=16):
    """``function`` on some lanes at a time. 16 are a row of a float64 tile under AVX-512."""

    def write(code, out, *arrays):
        with code.loop(0, out.shape[0], lanes) as first:
            out.data[first] = function(*(each.data.load(first, lanes) for each in arrays))

    count = len(operands[0])
    padded = [np.resize(each, count + -count % lanes) for each in (operands[0], *operands)]
    types = [ArrayType(operands[0].dtype, 1)] * len(padded)
    build_kernel(write, types, "test", function.__name__, lanes)(tuple(padded))
    return padded[0][:count]


def test_the_width_of_a_vector_changes_no_bit_of_exp_or_power(dtype):
    """Only vectors that fill an AVX-512 register are scaled by its own instruction."""
    values = np.r_[every_binade(dtype), np.linspace(-760, 720, 30_000, dtype=dtype)]
    bases = np.repeat(abs(every_binade(dtype)), 4)
    exponents = np.resize(np.array([0.3, 2.7, -1.5, 200], dtype), len(bases))
    for function, operands in [(exp, [values]), (power, [bases, exponents])]:
        assert_same_bits(*[in_vectors(function, *operands, lanes=lanes) for lanes in (32, 1)])


def squares_near_ties():
    """The roots of those beside a power of 4 are the closest of all to halfway between floats."""
    steps = np.arange(-400, 400)
    beside_powers = (np.array([[1.0], [2.0], [4.0]]).view(np.int64) + steps).view(np.float64)
    roots = np.random.default_rng(0).uniform(1, 2, 20_000)
    return np.r_[beside_powers.ravel(), roots * np.nextafter(roots, 2), np.arange(1.0, 2000) ** 2]


def test_the_square_root_is_correctly_rounded():
    scaled = [squares_near_ties() * 2.0**power for power in (0, -1040, -1000, -960, 1000)]
    values = np.r_[*scaled, every_binade(np.float64), -0.0, np.finfo(np.float64).max]
    with np.errstate(invalid="ignore"):
        expected = np.sqrt(values)
    result, is_number = in_vectors(square_root, values), ~np.isnan(expected)
    assert_same_bits(result[is_number], expected[is_number])
    assert np.isnan(result[~is_number]).all()


def test_only_the_nearest_root_passes_the_test():
    def passes(root, square):
        return is_nearest_root(root, square).select(root.like(1), 0)

    ordinary = np.random.default_rng(0).uniform(1, 4, 10_000)
    assert in_vectors(passes, np.sqrt(ordinary), ordinary).all()
    squares = np.r_[squares_near_ties(), abs(every_binade(np.float64))]
    for side in (0, np.inf):
        neighbours = np.nextafter(np.sqrt(squares), side)
        assert not in_vectors(passes, neighbours, squares).any()
