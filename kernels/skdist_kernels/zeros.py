"""Tell whether expressions can ignore the features at which the rows are zero."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from skdist_kernels.expression import REDUCTIONS, Expr, walk
from skdist_kernels.formula import Values
from skdist_kernels.on_numpy import evaluate_on_numpy

_ANY_TOTAL = 0.7
"""Stands for what a term reads of its whole row, such as a norm or a mean."""


def _leaves_at_zero(terms: list[Expr], values: Values, dtype: np.dtype) -> dict[Expr, np.ndarray]:
    """Return the value of each leaf and each reduction in some terms, where both rows are zero."""
    leaves = {}
    for node in walk(terms, lambda node: node.op in REDUCTIONS):
        if node.op in REDUCTIONS:
            leaves[node] = np.asarray(_ANY_TOTAL, dtype)
        elif node.op in ("x", "y"):
            leaves[node] = np.zeros((), np.int32 if node.kind == "word" else dtype)
        elif not node.args:
            is_parameter = isinstance(node.label, str)
            leaves[node] = np.asarray(
                values[str(node.label)] if is_parameter else node.label, dtype
            )
    return leaves


def vanishes_at_zero(roots: Iterable[Expr], values: Values, dtype: np.dtype) -> bool:
    """Say whether each term, and each root with a value for each feature, is 0 where the rows are.

    An infinite or zero total may still make NaN of one, so a kernel visits one such feature.
    """
    roots = list(roots)
    terms = [node.args[0] for node in walk(roots) if node.op in REDUCTIONS]
    terms += [root for root in roots if root.per_feature]
    with np.errstate(all="ignore"):
        leaves = _leaves_at_zero(terms, values, dtype)
    return not any(value.any() for value in evaluate_on_numpy(terms, leaves))
