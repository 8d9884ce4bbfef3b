"""The guarded product form: |x|² + |y|² − 2x·y where that does not cancel, and direct elsewhere.

Both rows are first moved to a centre among the references, so that an offset costs nothing. The
choice is made pair by pair, and the route once a call, so no bit depends on how work is divided.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from skdist._metrics.minkowski import HIGH, LOW
from skdist._metrics.record import SQUARES, Euclidean
from skdist_kernels.expression import X, Y, square, substitute, total, vector
from skdist_kernels.formula import Formula


@lru_cache(maxsize=32)
def product_formula(direct: Formula, euclidean: Euclidean) -> Formula:
    """It reads the vector ``centre`` beside the recipe's own values."""
    x, y = X - vector("centre"), Y - vector("centre")
    norms = total(square(x)) + total(square(y))
    squares = norms - 2 * total(x * y)
    # The dot product's rounding error is magnified at most 3 times, or twice with no root to
    # halve it again. Constant rows, whose errors all point one way, then stay within tolerance.
    share = 1 / 4 if euclidean.rooted else 1 / 3
    trusted = (squares > norms * share + LOW) & (norms <= HIGH)
    value = substitute(euclidean.finish, {SQUARES: squares})
    return Formula(value, (trusted,), direct, any_order=True)


def centre_of(sample: np.ndarray) -> np.ndarray:
    """A centre for each item of a host sample (items, rows, features) of prepared references."""
    finite = np.where(np.isfinite(sample), sample, 0).astype(np.float64, order="C")
    mean = (finite / sample.shape[1]).sum(axis=1)
    # A whole centre keeps integer data exact.
    return np.where((finite == np.rint(finite)).all(axis=1), np.rint(mean), mean)
