"""Rows that fill the whole range of the dtype in which they are stored.

The rows form clusters, and hold zeros, copies and near copies. So every metric sees equal entries,
ties and close pairs, as well as both ends of the range.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from reference import MISSING_DATA_METRICS
from skdist._metrics import find_spec

STORED_DTYPES = {
    "float64": np.dtype(np.float64),
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "longdouble": np.dtype(np.longdouble),
    "object": np.dtype(object),
    "bool": np.dtype(bool),
    **{name: np.dtype(name) for name in ("int8", "int16", "int32", "int64")},
    **{name: np.dtype(name) for name in ("uint8", "uint16", "uint32", "uint64")},
}

_QUADRATIC_METRICS = ("sqeuclidean", "neg_inner_product")
_POSITIVE_METRICS = ("aitchison", "kl_divergence")
_ORDINARY_SIZE = 100
_N_CLUSTERS = 4


@dataclass(frozen=True)
class Domain:
    """The values for which the contract promises a finite distance.

    Attributes
    ----------
    largest, smallest : the greatest size of a value, and the least size of a normal one.
    is_signed, has_zeros, has_nan : whether values may be negative, 0 and missing.
    mixes_scales : whether one row may hold both ends of the range.
    """

    largest: float
    smallest: float
    is_signed: bool = True
    has_zeros: bool = True
    has_nan: bool = False
    mixes_scales: bool = True


def domain_of(metric, arithmetic, n_features):
    """Return the domain of a metric that is computed in the dtype ``arithmetic``."""
    limits = np.finfo(arithmetic)
    # A distance adds a gap of up to twice the largest value for each feature, with weights up to 3.
    largest = float(limits.max) / (8 * n_features)
    if metric in _QUADRATIC_METRICS:
        largest = (largest / 2) ** 0.5
    if metric == "haversine":
        largest = 1.5  # A latitude is at most pi / 2.
    needs_positive = metric in _POSITIVE_METRICS
    return Domain(
        largest=largest,
        smallest=float(limits.tiny),
        is_signed=not (needs_positive or find_spec(metric).non_negative_input),
        has_zeros=not needs_positive,
        has_nan=metric in MISSING_DATA_METRICS,
        # A share of such a row underflows, which is a fault that the cross test pins as known.
        mixes_scales=metric != "kl_divergence",
    )


def default_arithmetic(dtype):
    """Return the dtype of the result for input of this dtype, as the contract gives it."""
    is_narrow = np.dtype(dtype).name in ("float32", "float16", "bfloat16")
    return np.dtype(np.float32 if is_narrow else np.float64)


def _clustered(draw, shape, has_zeros, rng):
    """Return values from ``draw(shape)``, of which each row shares half with its cluster."""
    n_rows, n_features = shape
    centres = draw((_N_CLUSTERS, n_features))[rng.integers(_N_CLUSTERS, size=n_rows)]
    rows = np.where(rng.random(shape) < 0.5, centres, draw(shape))
    if has_zeros:
        rows[rng.random(shape) < 0.2] = 0
    return rows


def _some_rows(n_rows, rng, share=1 / 4):
    """Return the indices of a share of the rows."""
    return rng.permutation(n_rows)[: int(n_rows * share)]


def _integer_rows(dtype, shape, domain, rng):
    """Return the rows, and the lowest and highest value. Some rows use only the low bits."""
    limits = np.iinfo(dtype)
    high = min(limits.max, int(domain.largest))
    low = max(limits.min, -int(domain.largest)) if domain.is_signed else 0

    def draw(shape):
        return rng.integers(low, high, shape, dtype, endpoint=True)

    rows = _clustered(draw, shape, domain.has_zeros, rng)
    small = _some_rows(len(rows), rng)
    rows[small] >>= rng.integers(high.bit_length(), size=(len(small), 1)).astype(dtype)
    if not domain.has_zeros:
        low = 1
        rows = np.maximum(rows, dtype.type(1))
    return rows, low, high


def _float_rows(dtype, shape, domain, rng, typical_size, rescaled_share):
    """Return the rows, and the lowest and highest value. Some rows have a scale of their own."""
    limits = ml_dtypes.finfo(dtype if dtype.itemsize <= 8 else np.float64)
    high = min(float(limits.max), domain.largest)
    tiny = max(float(limits.tiny), domain.smallest)

    def draw(shape):
        # The quotient fills the digits of a longdouble.
        values = rng.uniform(3 / 64, 3, shape) / np.longdouble(3)
        return values * rng.choice([-1, 1], shape) if domain.is_signed else values

    rows = _clustered(draw, shape, domain.has_zeros, rng)
    scales = np.full(len(rows), np.clip(typical_size, tiny, high), np.longdouble)
    rescaled = _some_rows(len(rows), rng, rescaled_share)
    exponents = np.linspace(np.log2(tiny), np.log2(high), len(rescaled))
    scales[rescaled] = np.minimum(2 ** exponents.astype(np.longdouble), high)
    rows *= scales[:, None]
    if dtype != np.longdouble:
        rows = rows.astype(np.float64).astype(dtype)
    return rows, -high if domain.is_signed else tiny, high


def _next_to(value):
    """Return a value that differs from this one in its last bit, and is 0 only if this is."""
    one = value.dtype.type(1)
    if value.dtype.kind in "biu":
        return value - one if value > 1 else value
    return np.nextafter(value, one) if value != 0 else value


def whole_range_rows(dtype, shape, domain, rng, typical_size=_ORDINARY_SIZE, rescaled_share=1 / 4):
    """Return rows of ``dtype`` that fill as much of its range as lies in the domain.

    Most integer rows span the range by themselves. Most float rows have values of up to
    ``typical_size``, and the rest have every scale from subnormal to the largest.
    """
    if dtype == np.dtype(object):
        rows = whole_range_rows(
            np.dtype(np.float64), shape, domain, rng, typical_size, rescaled_share
        )
        return rows.astype(object)

    is_float = dtype.kind not in "biu"
    if is_float:
        rows, low, high = _float_rows(dtype, shape, domain, rng, typical_size, rescaled_share)
    elif dtype.kind == "b":
        rows = _clustered(lambda shape: rng.random(shape) < 0.6, shape, domain.has_zeros, rng)
        low, high = False, True
    else:
        rows, low, high = _integer_rows(dtype, shape, domain, rng)

    n_rows, n_features = shape
    # The first and the last rows hold the ends, so that both sides of a split have them.
    for row in (0, n_rows - 1):
        rows[row, 0] = high
        rows[row, -1] = low
        if is_float and not domain.mixes_scales:
            rows[row, 1:] = high / 2
    # A constant row is an edge case of several metrics.
    rows[(rows == rows[:, :1]).all(axis=1)] = rows[0]
    if is_float and domain.has_nan:
        rows[1:-1, 2:][rng.random((n_rows - 2, max(n_features - 2, 0))) < 0.15] = np.nan

    for turn, target in enumerate(range(1, n_rows - 1, 5)):
        rows[target] = rows[rng.integers(n_rows)]
        if turn % 2 and n_features > 2:
            rows[target, 1] = _next_to(rows[target, 1])
    return rows
