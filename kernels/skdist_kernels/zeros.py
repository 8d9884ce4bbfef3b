"""Tell whether expressions can ignore the features at which the rows are zero."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from skdist_kernels.expression import REDUCTIONS, Expr, walk
from skdist_kernels.formula import Values

_NUMPY_NAMES = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "neg": "negative",
    "pow": "power",
    "lt": "less",
    "le": "less_equal",
    "eq": "equal",
    "ne": "not_equal",
    "round": "rint",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "not": "invert",
    "atan": "arctan",
    "popcount": "sign",  # They agree at zero, and nowhere else is either zero.
}
_ANY_TOTAL = 0.7
"""Stands for what a term reads of its whole row, such as a norm or a mean."""


def _at_zero(terms: list[Expr], values: Values, dtype: np.dtype) -> list[Any]:
    known: dict[Expr, Any] = {}
    for node in walk(terms, lambda node: node.op in REDUCTIONS):
        if node.op in REDUCTIONS:
            known[node] = dtype.type(_ANY_TOTAL)
        elif node.op in ("x", "y"):
            known[node] = np.zeros((), np.int32 if node.kind == "word" else dtype)
        elif node.args:
            function = getattr(np, _NUMPY_NAMES.get(node.op, node.op))
            known[node] = function(*(known[arg] for arg in node.args))
        else:
            label = node.label
            known[node] = np.asarray(values[label] if isinstance(label, str) else label, dtype)
    return [known[term] for term in terms]


def vanishes_at_zero(roots: Iterable[Expr], values: Values, dtype: np.dtype) -> bool:
    """Whether each term, and each root with a value for each feature, is 0 where the rows are.

    An infinite or zero total may still make NaN of one, so a kernel visits one such feature.
    """
    roots = list(roots)
    terms = [node.args[0] for node in walk(roots) if node.op in REDUCTIONS]
    terms += [root for root in roots if root.per_feature]
    with np.errstate(all="ignore"):
        return not any(value.any() for value in _at_zero(terms, values, dtype))
