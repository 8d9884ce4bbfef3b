"""A metric's row preparations and their VJPs, written once for both devices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Self

import numpy as np

from skdist._inputs.devices import on_host
from skdist._inputs.operand import Operand, as_contiguous
from skdist._inputs.types import Array
from skdist._metrics.spec import BoundMetric
from skdist._metrics.steps import Binarize, Rank, RowMap, Step, ToSphere, Whiten
from skdist._utils.chunking import UNBATCHED, Items, sample_rows
from skdist._utils.options import FLOAT64
from skdist_kernels.cpu.block_loops import bits_loop
from skdist_kernels.cpu.dense.pair_loop import row_dtype
from skdist_kernels.derivative import row_vjp
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Formula

BlockMap = Callable[[Array], Array]
"""Maps a block of shape (items, rows, features) to another, row by row."""
DerivativeLoop = Callable[..., object]
"""Takes x, its tangent, y and its tangent, and then arguments that depend on the loop."""

_WORD = np.dtype(np.int32)
_WORD_BYTES = 4
_WORD_BITS = 32
_SPHERE_WIDTH = 3


def binarize(step: Binarize, block: np.ndarray) -> np.ndarray:
    """Run a ``Binarize`` step on a host block."""
    if step.n_bits is not None:
        if step.to_words:
            return _bytes_as_words(block, step.n_bits)
        return np.unpackbits(block, axis=-1, count=step.n_bits)
    if not step.to_words:
        return block != 0

    # The kernel reads contiguous rows of bool or uint8.
    if block.strides[-1] != 1 or block.dtype.char not in "?B":
        block = np.not_equal(block, 0, order="C")
    shape = block.shape
    n_words = (shape[-1] + _WORD_BITS - 1) // _WORD_BITS
    words = np.empty(shape[:-1] + (n_words,), _WORD)
    bits_loop()((block, words))
    return words


def _bytes_as_words(packed: np.ndarray, n_bits: int) -> np.ndarray:
    """Return rows from ``np.packbits`` as words, in which all bits past ``n_bits`` are 0."""
    n_bytes = packed.shape[-1]
    n_spare_bits = -n_bits % 8
    n_missing_bytes = -n_bytes % _WORD_BYTES
    fills_words = n_spare_bits == 0 and n_missing_bytes == 0
    if fills_words and packed.flags.c_contiguous and packed.ctypes.data % _WORD_BYTES == 0:
        return packed.view(_WORD)

    padded = np.zeros(packed.shape[:-1] + (n_bytes + n_missing_bytes,), np.uint8)
    padded[..., :n_bytes] = packed
    if n_spare_bits:  # They are the low bits of the last byte.
        padded[..., n_bytes - 1] &= (0xFF << n_spare_bits) & 0xFF
    return padded.view(_WORD)


def _median_row(references: Operand, dtype: np.dtype) -> np.ndarray:
    """Return the median of each column of a sample, with 0 in place of what is not finite."""
    # NumPy's own median would take most of a small call.
    stored = references.read(UNBATCHED, sample_rows(references.n_rows))[0]
    # The sample is rounded as the rows are, so that their stored dtype cannot change a distance.
    sample = as_contiguous(stored, dtype).astype(np.float64)
    sample[~np.isfinite(sample)] = 0
    sample.sort(axis=0)
    lower = sample[(len(sample) - 1) // 2]
    upper = sample[len(sample) // 2]
    return lower / 2 + upper / 2  # Their sum could overflow.


class Preparation:
    """The steps that turn an operand's rows into the blocks that a metric's formula reads.

    Rows are first *loaded*: read, binarized if the metric asks for that, and converted to
    ``dtype``. The other steps then follow in turn, and they alone are differentiated.

    A device's subclass sets ``xp`` and ``derivative_loops``, and implements the first methods.

    Attributes
    ----------
    dtype : np.dtype
        The dtype of a prepared row.
    n_features, width : int
        The length of an operand's row, and that of a prepared row in features or words.
    binarize : Binarize or None
        The step that is part of loading.
    steps : list
        The other steps.
    """

    xp: ModuleType = np
    """NumPy or CuPy."""
    derivative_loops: ModuleType
    """The device's module with ``paired_rows_loop``, ``summed_rows_loop``, ``pair_values_loop``."""

    def __init__(self, metric: BoundMetric, dtype: np.dtype, n_features: int) -> None:
        self.metric = metric
        self.dtype = row_dtype(metric.formula, dtype)
        self.n_features = n_features
        self.steps = [step for step in metric.steps if not isinstance(step, Binarize)]
        self.binarize = next((step for step in metric.steps if isinstance(step, Binarize)), None)
        self.width = self._prepared_width()
        self._maps = [self._block_map(step, centre=0.0) for step in self.steps]
        self._row_vjps: dict[Expr, Callable[..., Array]] = {}

    # What a device implements.

    def load(self, operand: Operand, items: Items, rows: slice) -> Array:
        """Return a loaded block of shape (items, rows, features), on the device."""
        raise NotImplementedError

    def convert(self, block: Array, dtype: np.dtype) -> Array:
        """Return the block in a form that the device's kernels read as ``dtype``."""
        raise NotImplementedError

    def bind(self, build: Callable[..., Callable], formula: Formula, *how: str) -> DerivativeLoop:
        """Build one of the ``derivative_loops``, and bind the metric's parameters to it.

        ``how`` holds the arguments that ``build`` takes after the formula and the dtype.
        """
        raise NotImplementedError

    def product_with(self, matrix: np.ndarray) -> BlockMap:
        """Return a function that maps each row to ``matrix @ row``, in float64."""
        raise NotImplementedError

    def _row_map(self, expression: Expr) -> Callable[..., Array]:
        """Return a function that evaluates the expression along the rows of one block, or two."""
        raise NotImplementedError

    def _upload(self, array: np.ndarray) -> Array:
        """Move a host array to the device."""
        return array

    # The forward pass.

    def __call__(self, operand: Operand, items: Items, rows: slice) -> Array:
        """Return a prepared block of an operand."""
        return self.stages(self.load(operand, items, rows))[-1]

    def load_on_host(self, block: np.ndarray) -> np.ndarray:
        """Binarize and convert rows that have been read."""
        if self.binarize is not None:
            block = binarize(self.binarize, block)
        return as_contiguous(block, self.dtype)

    def stages(self, block: Array) -> list[Array]:
        """Return a loaded block, and what each step makes of it."""
        blocks = [block]
        for apply in self._maps:
            blocks.append(apply(blocks[-1]))
        return blocks

    def centred_on(self, references: Operand) -> Self:
        """Return a preparation that whitens about these rows, so that no offset costs accuracy."""
        whitens = any(isinstance(step, Whiten) for step in self.steps)
        if not (whitens and references.n_rows):
            return self
        centre = self._upload(_median_row(references, self.dtype))
        # This is `copy.copy`, which would take a tenth of a small call.
        centred = object.__new__(type(self))
        centred.__dict__.update(self.__dict__)
        centred._maps = [self._block_map(step, centre) for step in self.steps]
        return centred

    def _prepared_width(self) -> int:
        if self.binarize is None:
            return _SPHERE_WIDTH if ToSphere() in self.steps else self.n_features
        n_bits = self.n_features if self.binarize.n_bits is None else self.binarize.n_bits
        if self.binarize.to_words:
            return (n_bits + _WORD_BITS - 1) // _WORD_BITS
        return n_bits

    def _block_map(
        self, step: RowMap | Whiten | ToSphere | Rank, centre: Array | float
    ) -> BlockMap:
        """Return the function that runs a step. Only ``Whiten`` uses the ``centre``."""
        if isinstance(step, RowMap):
            return self._row_map(step.expression)
        if isinstance(step, ToSphere):
            return self._in_float64(partial(step.apply, self.xp))
        if isinstance(step, Rank):
            return lambda block: self._upload(step.apply(on_host(block)))
        multiply = self.product_with(step.matrix)
        return self._in_float64(lambda block: multiply(block - centre))

    def _in_float64(self, function: BlockMap) -> BlockMap:
        """Wrap a function of float64 blocks, so that it takes and gives blocks of ``dtype``."""

        def mapped(block: Array) -> Array:
            with np.errstate(all="ignore"):
                wide = function(self.convert(block, FLOAT64))
            return self.convert(wide, self.dtype)

        return mapped

    # The backward pass.

    def vjp(self, stages: list[Array], gradient: Array) -> Array:
        """Pass the gradient with respect to the last of ``stages`` back to the first."""
        for step, rows in reversed(list(zip(self.steps, stages))):
            gradient = self.step_vjp(step, rows, gradient)
        return gradient

    def step_vjp(self, step: Step, rows: Array, gradient: Array) -> Array:
        """Pass a gradient back through one step, whose input was ``rows``.

        A row that the loss does not read gets 0, even if it holds NaN.
        """
        if isinstance(step, RowMap):
            if step.expression not in self._row_vjps:
                self._row_vjps[step.expression] = self._row_map(row_vjp(step.expression))
            return self._row_vjps[step.expression](rows, self.convert(gradient, self.dtype))
        if isinstance(step, Whiten):
            return self.product_with(step.matrix.T)(gradient)
        # ToSphere is the only other step that has a gradient.
        angles = self.convert(rows, FLOAT64)
        gradient = self.convert(gradient, FLOAT64)
        is_read = (gradient != 0).max(axis=-1, keepdims=True)
        return self.xp.where(is_read, ToSphere.vjp(self.xp, angles, gradient), 0.0)
