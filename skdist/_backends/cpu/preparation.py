"""Row preparations on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from skdist._backends.common.preparation import BlockMap, DerivativeLoop, Preparation, binarize
from skdist._costs import costs
from skdist._inputs.operand import Operand, as_contiguous
from skdist._metrics.spec import BoundMetric
from skdist._metrics.steps import Binarize, Rank, RowMap, Step, ToSphere, Whiten
from skdist._utils.chunking import Items
from skdist._utils.linalg import inner_products
from skdist._utils.options import FLOAT64
from skdist_kernels.cpu.dense.row_loop import row_loop
from skdist_kernels.cpu.gradients import derivative_loop
from skdist_kernels.expression import Expr, cost
from skdist_kernels.formula import Formula

# The most arrays of 8-byte numbers that a step holds at once, each as long as a row.
_WHITEN_COPIES = 4  # The row is widened, centred, packed and multiplied.
_RANK_COPIES = 10  # SciPy's rankdata sorts, and keeps several arrays of indices.
_SPHERE_ROW_BYTES = 16 * FLOAT64.itemsize  # These are the angles, their sines, and the point.


class CpuPreparation(Preparation):
    """A metric's row preparations, run by the CPU's kernels.

    Attributes
    ----------
    row_ns : float
        The rough time to prepare one row.
    row_bytes : int
        The most scratch for one row.
    deferred : RowMap or None
        The only step of an angular metric, which its guarded forms run as they pack the rows.
    """

    derivative_loops = derivative_loop
    convert = staticmethod(as_contiguous)

    def __init__(self, metric: BoundMetric, dtype: np.dtype, n_features: int) -> None:
        super().__init__(metric, dtype, n_features)
        self._real = dtype  # Prepared rows may have another dtype, such as words of bits.
        self.row_ns = sum(self._step_ns(step, dtype) for step in metric.steps)
        self.row_bytes = sum(self._step_bytes(step, dtype) for step in metric.steps)
        self.deferred: RowMap | None = None
        is_angular = metric.euclidean is not None and metric.euclidean.angular
        if is_angular and len(metric.steps) == 1 and isinstance(metric.steps[0], RowMap):
            self.deferred = metric.steps[0]

    def _step_ns(self, step: Step, dtype: np.dtype) -> float:
        """Return the rough time that a step takes for one row."""
        table = costs().routes
        n_features = self.n_features
        match step:
            case RowMap():
                instruction_bytes = self.width * dtype.itemsize * cost([step.expression])
                return table.map_row_ns + instruction_bytes * table.map_instruction_byte_ns
            case Whiten():
                return n_features * (table.whiten_feature_ns + n_features * table.whiten_product_ns)
            case ToSphere():
                return table.sphere_row_ns
            case Rank():
                return n_features * table.rank_feature_ns
            case Binarize(n_bits=int(), to_words=True):
                return table.packed_bits_row_ns
            case _:
                return n_features * table.binarize_feature_ns

    def _step_bytes(self, step: Step, dtype: np.dtype) -> int:
        """Return the most scratch that a step takes for one row."""
        result_bytes = self.width * dtype.itemsize
        match step:
            case Whiten():
                return _WHITEN_COPIES * self.n_features * FLOAT64.itemsize
            case ToSphere():
                return _SPHERE_ROW_BYTES
            case Rank():
                return _RANK_COPIES * self.n_features * FLOAT64.itemsize
            case Binarize(n_bits=int(), to_words=True):
                return self.width * self.dtype.itemsize
            case Binarize():
                truth_bytes = step.n_bits or self.n_features
                return truth_bytes + result_bytes
            case _:
                return result_bytes

    def loads_in_place(self, operand: Operand) -> bool:
        """Say whether the steps can take an operand's rows as they are stored."""
        has_packed_bits = self.binarize is not None and self.binarize.n_bits is not None
        return operand.reads_in_place(np.dtype(np.uint8) if has_packed_bits else self._real)

    def copies_rows_of(self, operand: Operand) -> bool:
        """Say whether prepared rows of an operand are a copy, and not a view."""
        if self.steps or not self.loads_in_place(operand):
            return True
        if self.binarize is None:
            return False
        fills_words = self.binarize.n_bits == 8 * self.width * self.dtype.itemsize
        return not (self.binarize.to_words and fills_words)

    def load(self, operand: Operand, items: Items, rows: slice) -> np.ndarray:
        return self.load_on_host(operand.read(items, rows))

    def of_array(self, block: np.ndarray) -> np.ndarray:
        """Prepare rows that are at hand, in any layout."""
        return self.stages(self.load_on_host(block))[-1]

    def for_c_order(self, given: np.dtype) -> BlockMap | None:
        """Return the quickest way to prepare aligned C-contiguous rows of the ``given`` dtype.

        None means that such rows are ready as they are.
        """
        match self.metric.steps:
            case [] if given == self.dtype:
                return None
            case [] if np.can_cast(given, self.dtype):
                return lambda rows: rows.astype(self.dtype)
            case [Binarize(to_words=True) as step]:
                return partial(binarize, step)
            case [RowMap()] if given == self.dtype:
                return self._maps[0]
        return self.of_array

    def bind(self, build: Callable[..., Callable], formula: Formula, *how: str) -> DerivativeLoop:
        loop = build(formula, self.dtype, *how)
        param_buffer = formula.parameters.to_buffer(self.metric.values, self.dtype)

        def bound(
            x: np.ndarray,
            x_tangent: np.ndarray,
            y: np.ndarray,
            y_tangent: np.ndarray,
            *others: np.ndarray | int,
        ) -> None:
            loop((x, x_tangent, y, y_tangent, param_buffer) + others)

        return bound

    def product_with(self, matrix: np.ndarray) -> BlockMap:
        matrix = np.ascontiguousarray(matrix)
        return lambda block: inner_products(as_contiguous(block, FLOAT64), matrix)

    def _row_map(self, expression: Expr) -> Callable[..., np.ndarray]:
        loop = row_loop(expression, self.dtype)
        param_buffer = loop.parameters.to_buffer(self.metric.values, self.dtype)
        return loop.mapping(param_buffer)
