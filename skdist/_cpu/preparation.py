"""Run a recipe's row preparations on blocks."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from skdist._metrics.record import Recipe
from skdist._metrics.steps import INNER_PRODUCT, Binarize, RowMap, Step, ToSphere, Whiten
from skdist._operands import clean
from skdist._options import FLOAT64
from skdist_kernels.cpu.pair_loop import row_dtype
from skdist_kernels.cpu.row_loop import row_loop
from skdist_kernels.cpu.sinks import Layout
from skdist_kernels.cpu.tile_loop import tile_loop
from skdist_kernels.derivative import pullback
from skdist_kernels.expression import cost

BlockMap = Callable[[np.ndarray], np.ndarray]


def _multiply(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """``rows @ matrix.T`` in float64."""
    out = np.empty(rows.shape)
    no_parameters = np.empty((1, 0))
    loop = tile_loop(INNER_PRODUCT, FLOAT64)
    loop(rows, matrix[None], no_parameters, (0, 0, out, Layout.FULL, 0))
    return out


def _whiten(step: Whiten, block: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return _multiply(np.subtract(block, step.centre, order="C"), step.matrix)


def _to_sphere(block: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return ToSphere.apply(np, block)


def block_map(step: Step, recipe: Recipe, dtype: np.dtype) -> BlockMap:
    match step:
        case RowMap(expression):
            loop = row_loop(expression, dtype)
            table = loop.parameters.table(recipe.values, dtype)
            return lambda block: loop(clean(block, dtype), table)
        case Whiten():
            return lambda block: _whiten(step, clean(block, dtype))
        case ToSphere():
            return lambda block: _to_sphere(clean(block, dtype))
        case Binarize():
            return step.apply


def pull_back(
    recipe: Recipe, dtype: np.dtype, block: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    """The gradient by a raw ``block``, from ``gradient`` by its prepared rows."""
    blocks = [block]
    for step in recipe.steps[:-1]:
        blocks.append(block_map(step, recipe, dtype)(blocks[-1]))
    for step in reversed(recipe.steps):
        rows = clean(blocks.pop(), dtype)
        match step:
            case RowMap(expression):
                loop, out = row_loop(pullback(expression), dtype), np.empty(gradient.shape, dtype)
                table = loop.parameters.table(recipe.values, dtype)
                gradient = loop(rows, table, clean(gradient, dtype), out)
            case Whiten():
                gradient = _multiply(clean(gradient, FLOAT64), np.ascontiguousarray(step.matrix.T))
            case ToSphere():
                gradient = ToSphere.pull_back(np, rows, gradient)
    return gradient


class Preparation:
    """From raw blocks to those that the formula reads.

    Attributes
    ----------
    width : the features, or words, in a prepared row.
    row_ns, row_bytes : the rough time, and the most scratch, for one row.
    """

    def __init__(self, recipe: Recipe, dtype: np.dtype, n_features: int) -> None:
        self.dtype = row_dtype(recipe.formula, dtype)
        self._maps = [block_map(step, recipe, dtype) for step in recipe.steps]
        self.width, self.row_ns, self.row_bytes = n_features, 0.0, 0
        for step in recipe.steps:
            self._account_for(step, dtype.itemsize)

    def _account_for(self, step: Step, itemsize: int) -> None:
        match step:
            case RowMap(expression):
                self.row_ns += 10 + self.width * itemsize * cost([expression]) / 400
                self.row_bytes += self.width * itemsize
            case Whiten():
                self.row_ns += self.width * (2 + self.width / 16)
                self.row_bytes += 32 * self.width
            case ToSphere():
                self.width, self.row_ns, self.row_bytes = 3, 100, 128
            case Binarize(n_bits, to_words):
                n_truths = self.width if n_bits is None else n_bits
                self.row_ns += self.width / 4
                self.width = (n_truths + 31) // 32 if to_words else n_truths
                self.row_bytes += n_truths + self.width * itemsize

    def __call__(self, block: np.ndarray) -> np.ndarray:
        for step in self._maps:
            block = step(block)
        return clean(block, self.dtype)
