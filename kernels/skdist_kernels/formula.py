"""What a kernel computes, and the buffer that carries its parameters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from skdist_kernels.expression import (
    X_WORD,
    Y_WORD,
    Expr,
    X,
    Y,
    cost,
    digest_of,
    outermost,
    reductions,
    substitute,
    walk,
)
from skdist_kernels.lazy import cached_property

Values = Mapping[str, Any]
"""A number for each scalar and an array for each vector, by their names."""


class Parameters:
    """The parameters that some expressions read, and their places in a parameter buffer.

    The buffer has a row for each batch item, or one row for all. A row holds the scalars and then
    each vector in turn, both in the order of their names.
    """

    def __init__(self, roots: Iterable[Expr]) -> None:
        leaves = sorted((node for node in walk(roots) if not node.args), key=repr)
        self.scalars = [node for node in leaves if node.op == "scalar"]
        self.vectors = [node for node in leaves if node.op == "vector"]

    def to_buffer(self, values: Values, dtype: np.dtype) -> np.ndarray:
        """Lay out ``values``, whose vectors have shape (features,) or (items, features)."""
        scalars = [values[str(node.label)] for node in self.scalars]
        vectors = [values[str(node.label)] for node in self.vectors]
        n_items = max((len(vector) for vector in vectors if vector.ndim == 2), default=1)
        n_scalars = len(scalars)
        width = vectors[0].shape[-1] if vectors else 0
        param_buffer = np.empty((n_items, n_scalars + len(vectors) * width), dtype)
        with np.errstate(over="ignore", under="ignore"):
            param_buffer[:, :n_scalars] = scalars
            for index, vector in enumerate(vectors):
                start = n_scalars + index * width
                param_buffer[:, start : start + width] = vector
        return param_buffer


@dataclass(frozen=True)
class Formula:
    """A number for each pair of rows.

    Attributes
    ----------
    value : an expression over reductions. Only in a fallback may one hold another.
    guards : ``value`` is accurate where any of these holds; the cheapest test comes first.
    fallback : gives the other pairs, one at a time.
    any_order : the terms need not be added in the order that all direct routes share.
    """

    value: Expr
    guards: tuple[Expr, ...] = ()
    fallback: Formula | None = None
    any_order: bool = False

    @cached_property
    def roots(self) -> tuple[Expr, ...]:
        """Every expression, the fallback's included."""
        fallback_roots = () if self.fallback is None else self.fallback.roots
        return (self.value, *self.guards, *fallback_roots)

    @property
    def first_pass_roots(self) -> list[Expr]:
        """The expressions that every pair needs: the value, and the first guard if there is one."""
        return [self.value, *self.guards[:1]]

    @cached_property
    def digest(self) -> str:
        own = [node.digest for node in (self.value, *self.guards)]
        return digest_of(own, self.fallback and self.fallback.digest, self.any_order)

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.roots)

    @cached_property
    def reads_words(self) -> bool:
        return any(node.kind == "word" for node in walk([self.value]))

    @cached_property
    def contraction(self) -> Contraction:
        return Contraction([self.value, *self.guards])

    @cached_property
    def exchanged(self) -> Formula:
        """The formula with its two rows the other way round."""
        return self.substituted({X: Y, Y: X, X_WORD: Y_WORD, Y_WORD: X_WORD})

    def substituted(self, replacements: dict[Expr, Expr]) -> Formula:
        """Return the formula with these nodes replaced, in its guards and its fallback too."""
        value, *guards = (substitute(root, replacements) for root in (self.value, *self.guards))
        fallback = self.fallback and self.fallback.substituted(replacements)
        return Formula(value, tuple(guards), fallback, self.any_order)

    def __hash__(self) -> int:
        return hash(self.digest)


class Contraction:
    """Expressions split by how often each part must be computed.

    Attributes
    ----------
    joint : the reductions that need both rows.
    totals : for each side, the reductions that need that row alone.
    channels : for each side, the per-feature values of that row that the joint terms read.
        A logarithm of ``x`` is a channel, so it is taken once a row and not once a pair.
    term_cost, epilogue_cost : instructions for each feature of a pair, and for each pair.
    """

    def __init__(self, roots: list[Expr]) -> None:
        found = reductions(roots)
        self.joint = [node for node in found if len(node.sides) == 2]
        self.totals = {
            "x": [node for node in found if "y" not in node.sides],
            "y": [node for node in found if node.sides == {"y"}],
        }
        self.channels = {side: self._channels(side) for side in "xy"}
        self.term_cost = cost(self.joint, [*self.channels["x"], *self.channels["y"]])
        self.epilogue_cost = cost(roots, found)

    def _channels(self, side: str) -> list[Expr]:
        """Choose the values of one side that are worth storing for each feature."""

        def is_one_sided(node: Expr) -> bool:
            return node.sides == {side} and node.kind != "bool"

        terms = [node.args[0] for node in self.joint]
        candidates = outermost(terms, is_one_sided)
        channels = []
        for node in candidates:
            # Loading a channel is no cheaper than one instruction on a channel that is there.
            others = [other for other in candidates if other != node]
            reads_channel = any(arg in candidates for arg in node.args)
            if not reads_channel or cost([node], given=others) > 1:
                channels.append(node)
        return channels


BOUND = Expr("bound")
"""Stands for the largest distance that a search can still take."""
