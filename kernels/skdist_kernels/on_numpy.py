"""Expressions evaluated by NumPy, for the few numbers that are not worth compiling a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from skdist_kernels.expression import Expr, walk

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
    "xor": "bitwise_xor",
    "not": "invert",
    "atan": "arctan",
}
"""NumPy's name for each operation that it does not know by ours."""


def _count_bits(words: np.ndarray) -> np.ndarray:
    """Count the set bits of 32-bit words. NumPy has this function only from version 2 on."""
    places = np.arange(32, dtype=np.int32)
    return ((words[..., None] >> places) & 1).sum(axis=-1, dtype=np.int32)


def evaluate_on_numpy(roots: Sequence[Expr], leaves: Mapping[Expr, np.ndarray]) -> list[np.ndarray]:
    """Evaluate element-wise expressions, given an array for each leaf that is not a constant."""
    known: dict[Expr, Any] = dict(leaves)
    with np.errstate(all="ignore"):
        for node in walk(roots, leaves.__contains__):
            if node in leaves:
                continue
            if node.op == "popcount":
                known[node] = _count_bits(np.asarray(known[node.args[0]]))
            elif node.args:
                function = getattr(np, _NUMPY_NAMES.get(node.op, node.op))
                known[node] = function(*(known[arg] for arg in node.args))
            else:
                known[node] = np.float64(node.label)
    return [known[root] for root in roots]
