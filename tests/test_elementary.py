"""The polynomial logarithm, exponential, power and arctangent, over the whole range."""

import numpy as np
import pytest

from skdist_kernels.cpu.row_loop import row_loop
from skdist_kernels.expression import X, apply, scalar, with_rough_ends

SPECIAL = [0, 1, -1, np.inf, -np.inf, np.nan]


def every_binade(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp).repeat(8)
    sizes = np.r_[np.ldexp(rng.uniform(1, 1.99, len(exponents)), exponents), rng.random(4000) * 4]
    return np.r_[sizes, -sizes, SPECIAL].astype(dtype)


def evaluate(root, values, **scalars):
    loop = row_loop(root, values.dtype)
    return loop(values[None, None], loop.parameters.table(scalars, values.dtype)).ravel()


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
