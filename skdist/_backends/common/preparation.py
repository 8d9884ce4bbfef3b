"""A metric's row preparations and their VJPs, written once for both devices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from skdist._inputs.devices import on_host
from skdist._inputs.operand import Operand, as_contiguous
from skdist._metrics.spec import BoundMetric
from skdist._metrics.steps import Binarize, Rank, RowMap, Step, ToSphere, Whiten
from skdist._utils.chunking import UNBATCHED, Items, sample_rows
from skdist._utils.options import FLOAT64
from skdist_kernels.cpu.block_loops import bits_loop
from skdist_kernels.cpu.dense.pair_loop import row_dtype
from skdist_kernels.derivative import row_vjp
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Formula

BlockMap = Callable[[Any], Any]
_WORD = np.dtype(np.int32)


def binarize(step: Binarize, block: np.ndarray) -> np.ndarray:
    """Run the step on a host block."""
    if not step.to_words:
        return block != 0 if step.n_bits is None else np.unpackbits(block, -1, step.n_bits)
    shape = block.shape
    if step.n_bits is None:
        if block.strides[-1] != 1 or block.dtype.char not in "?B":
            block = np.not_equal(block, 0, order="C")
        words = np.empty(shape[:-1] + ((shape[-1] + 31) // 32,), _WORD)
        bits_loop()((block, words))
        return words
    *rows, width = shape
    spare_bits = -step.n_bits % 8
    if spare_bits or width % 4 or not (block.flags.c_contiguous and block.ctypes.data % 4 == 0):
        block, packed = np.zeros((*rows, width + -width % 4), np.uint8), block
        block[..., :width] = packed
        if spare_bits:
            block[..., width - 1] &= 0xFF << spare_bits & 0xFF
    return block.view(_WORD)


def _median_row(references: Operand) -> np.ndarray:
    """The median of each column of a sample, with 0 for what is not finite."""
    # NumPy's own median would take most of a small call.
    sample = references.read(UNBATCHED, sample_rows(references.n_rows))[0].astype(np.float64)
    sample[~np.isfinite(sample)] = 0
    sample.sort(axis=0)
    return sample[(len(sample) - 1) // 2] / 2 + sample[len(sample) // 2] / 2


class Preparation:
    """Turns an operand's rows into the blocks that the formula reads.

    A device's subclass gives ``xp``, its module of ``derivative_loops``, and the methods that
    are not implemented here.

    Attributes
    ----------
    dtype, width : the dtype of a prepared row, and its number of features or words.
    binarize, steps : the first step if it is a ``Binarize``, and the other steps.
    """

    xp: Any = np
    derivative_loops: Any

    def __init__(self, metric: BoundMetric, dtype: np.dtype, n_features: int) -> None:
        self.metric, self.dtype, self.width = metric, row_dtype(metric.formula, dtype), n_features
        self.steps = [step for step in metric.steps if not isinstance(step, Binarize)]
        self.binarize = next((step for step in metric.steps if isinstance(step, Binarize)), None)
        if self.binarize is not None:
            n_truths = n_features if self.binarize.n_bits is None else self.binarize.n_bits
            self.width = (n_truths + 31) // 32 if self.binarize.to_words else n_truths
        elif ToSphere() in self.steps:
            self.width = 3
        self._maps = [self._block_map(step, 0.0) for step in self.steps]
        self._row_vjps: dict[Expr, Callable[..., Any]] = {}

    def load(self, operand: Operand, items: Items, rows: slice) -> Any:
        """A block (items, rows, features) on the device, binarized and in ``dtype``."""
        raise NotImplementedError

    def load_on_host(self, block: np.ndarray) -> np.ndarray:
        return as_contiguous(binarize(self.binarize, block) if self.binarize else block, self.dtype)

    def convert(self, block: Any, dtype: np.dtype) -> Any:
        """The block in a form that the device's kernels read as ``dtype``."""
        raise NotImplementedError

    def _upload(self, array: np.ndarray) -> Any:
        return array

    def _row_map(self, expression: Expr) -> Callable[..., Any]:
        """A function of one block, or of two, that evaluates the expression along their rows."""
        raise NotImplementedError

    def bind(self, build: Callable[..., Any], formula: Formula, *how: str) -> Callable[..., Any]:
        """One of the ``derivative_loops``, as a function of its arguments but the parameters."""
        raise NotImplementedError

    def product_with(self, matrix: np.ndarray) -> BlockMap:
        """A function that maps each float64 row to ``matrix @ row``."""
        raise NotImplementedError

    def _in_float64(self, function: BlockMap) -> BlockMap:
        def mapped(block: Any) -> Any:
            with np.errstate(all="ignore"):
                wide = function(self.convert(block, FLOAT64))
            return self.convert(wide, self.dtype)

        return mapped

    def _block_map(self, step: RowMap | Whiten | ToSphere | Rank, centre: Any) -> BlockMap:
        if isinstance(step, RowMap):
            return self._row_map(step.expression)
        if isinstance(step, ToSphere):
            return self._in_float64(partial(step.apply, self.xp))
        if isinstance(step, Rank):
            return lambda block: self._upload(step.apply(on_host(block)))
        multiply = self.product_with(step.matrix)
        return self._in_float64(lambda block: multiply(block - centre))

    def centred_on(self, references: Operand) -> Self:
        """The preparation that whitens around these rows, so that an offset costs no accuracy."""
        if not (references.n_rows and any(isinstance(step, Whiten) for step in self.steps)):
            return self
        centred, centre = object.__new__(type(self)), self._upload(_median_row(references))
        vars(centred).update(vars(self), _maps=[self._block_map(s, centre) for s in self.steps])
        return centred

    def stages(self, block: Any) -> list[Any]:
        """A loaded block, and what each step makes of it."""
        blocks = [block]
        for apply in self._maps:
            blocks.append(apply(blocks[-1]))
        return blocks

    def __call__(self, operand: Operand, items: Items, rows: slice) -> Any:
        return self.stages(self.load(operand, items, rows))[-1]

    def vjp(self, stages: list[Any], gradient: Any) -> Any:
        """Pass the gradient with respect to the last of ``stages`` back to the first."""
        for step, rows in reversed(list(zip(self.steps, stages))):
            gradient = self.step_vjp(step, rows, gradient)
        return gradient

    def step_vjp(self, step: Step, rows: Any, gradient: Any) -> Any:
        """A row that the loss does not read gets 0, even if it holds NaN."""
        if isinstance(step, RowMap):
            if step.expression not in self._row_vjps:
                self._row_vjps[step.expression] = self._row_map(row_vjp(step.expression))
            return self._row_vjps[step.expression](rows, self.convert(gradient, self.dtype))
        if isinstance(step, Whiten):
            return self.product_with(step.matrix.T)(gradient)
        angles, gradient = (self.convert(each, FLOAT64) for each in (rows, gradient))
        is_read = (gradient != 0).max(axis=-1, keepdims=True)
        return self.xp.where(is_read, ToSphere.vjp(self.xp, angles, gradient), 0.0)
