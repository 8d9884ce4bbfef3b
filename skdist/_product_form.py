"""The guarded product form: |x|² + |y|² − 2x·y where that does not cancel, and direct elsewhere.

Both rows are first moved to a centre among the references, so that an offset costs nothing. The
choice is made pair by pair, and the route once a call, so no bit depends on how work is divided.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from skdist._metrics.minkowski import HIGH, LOW
from skdist._metrics.record import SQUARES, Euclidean, Recipe
from skdist._operands import Operand, sample_rows
from skdist._options import MIB
from skdist._problem import Problem
from skdist_kernels.expression import X, Y, square, substitute, total, vector
from skdist_kernels.formula import Formula

# Below these the product form does not repay its norms and its trial on a sample.
_PRODUCT_FEATURES, _PRODUCT_ROWS, _PRODUCT_TERMS = 24, 128, 2**25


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


def candidate_formula(problem: Problem, recipe: Recipe, width: int) -> Formula | None:
    """The product form, if it is worth a trial on prepared rows of that width."""
    n, m = problem.n_rows, problem.n_columns
    if recipe.euclidean is None or problem.options.method == "direct":
        return None
    if width < _PRODUCT_FEATURES or min(n, m) < _PRODUCT_ROWS:
        return None
    if math.prod(problem.batch) * n * m * width < _PRODUCT_TERMS:
        return None
    return product_formula(recipe.formula, recipe.euclidean)


def trial_rows(operand: Operand, shift: float = 0) -> slice:
    """The sample. It must not depend on ``working_memory``, so wide rows make it smaller."""
    return sample_rows(operand.n_rows, min(max(MIB // (8 * operand.n_features), 4), 32), shift)


def centre_of(sample: np.ndarray) -> np.ndarray:
    """A centre for each item of a host sample (items, rows, features) of prepared references."""
    finite = np.where(np.isfinite(sample), sample, 0).astype(np.float64, order="C")
    mean = (finite / sample.shape[1]).sum(axis=1)
    # A whole centre keeps integer data exact.
    return np.where((finite == np.rint(finite)).all(axis=1), np.rint(mean), mean)
