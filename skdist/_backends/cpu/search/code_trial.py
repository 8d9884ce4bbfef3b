"""The choice of codes for fitted rows, by counting the pairs of a sample that each would let pass.

The count is made with NumPy, so that no kernel is compiled for codes that are then rejected. Only
cityblock distances come from the metric's own kernel, as NumPy has no fast way to them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from skdist._backends.cpu.blocks import threads_for
from skdist._backends.cpu.search.projection import Cube, Projection, narrowed_points, squared_norms
from skdist._backends.cpu.search.quantizer import ScalarQuantizer, code_types
from skdist._backends.cpu.search.segments import Segment
from skdist._costs import costs
from skdist._inputs.operand import DenseOperand
from skdist._utils.chunking import gen_slices
from skdist._utils.threads import Progress, run_tasks
from skdist_kernels.cpu.llvm.small_integers import CodeType
from skdist_kernels.cpu.search.code_loop import ERROR_SLACK
from skdist_kernels.cpu.search.codes import WORD_BYTES
from skdist_kernels.formula import BOUND, Parameters
from skdist_kernels.on_numpy import evaluate_on_numpy

_QUERY_SHIFT = 0.37
"""The trial's queries start this share of their spacing in, so that few are in its sample."""
_MAX_SERIAL_TERMS = 2**18
"""OpenBLAS gives a product of up to so many terms one thread, and wakes none that would spin."""


def _squared_distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The squared euclidean distances of rows that lie around the origin, in the expanded form."""
    height = max(_MAX_SERIAL_TERMS // x.size, 1)
    n_stacked = len(y) - len(y) % height
    factor = -2 * x.T
    stacked = y[:n_stacked].reshape(-1, height, y.shape[1]) @ factor
    values = np.concatenate([stacked.reshape(n_stacked, len(x)), y[n_stacked:] @ factor])
    values += squared_norms(y)[:, None]
    values += squared_norms(x)
    return values.T


def _least_of_rows(values: np.ndarray, count: int) -> np.ndarray:
    """Return the ``count`` lowest values of each row, in any order, or all if there are fewer."""
    if values.shape[1] <= count:
        return values
    return np.partition(values, count - 1, axis=1)[:, :count].copy()


def may_be_projected(segment: Segment) -> bool:
    """Say whether a segment has enough rows, and a suitable width, to pay for principal axes."""
    table = costs().search
    width = segment.references.width
    has_suitable_width = table.min_projected_features <= width <= table.max_projected_features
    return has_suitable_width and segment.n_rows >= table.min_projected_rows


class _Points(NamedTuple):
    """The trial's queries and its sample of references, as a quantizer gets them."""

    queries: np.ndarray
    sample: np.ndarray
    cube: Cube
    projection: Projection | None


class _Trial:
    """Some rows of a segment as queries, each with the radius that holds its neighbours.

    Distances are in the norm ``p`` of the codes, between prepared rows. The ``radius`` of a radius
    search is a value of the metric. With None, each query takes that of its few nearest rows.
    """

    def __init__(self, segment: Segment, p: int, radius: float | None) -> None:
        table = costs().search
        self._segment = segment
        self._p = p
        sample = segment.sample(table.trial_rows)
        queries = segment.sample(table.trial_queries, shift=_QUERY_SHIFT)
        self._whole = _Points(queries, sample, Cube.around(sample), projection=None)
        self._narrowed: dict[int, _Points] = {}

        self.projected_widths = self._projected_widths()
        self._projection = None
        if self.projected_widths:
            widest = self.projected_widths[-1]
            self._projection = Projection.principal(sample, self._whole.cube, widest)
        if self._projection is None:
            self.projected_widths = []
        else:
            self._projected_queries = self._projection.by_numpy(queries)
            self._projected_sample = self._projection.by_numpy(sample)

        with np.errstate(all="ignore"):
            radii = self._neighbor_radii() if radius is None else self._given_radii(radius)
            self._radii = radii + segment.references.values["underflow"]

    def _projected_widths(self) -> list[int]:
        """The widths of the projections that are worth a trial, in rising order."""
        table = costs().search
        # Rotating the axes changes cityblock distances.
        if self._p != 2 or not may_be_projected(self._segment):
            return []
        max_width = table.max_projected_share * self._segment.references.width
        return [each for each in table.projected_features if each <= max_width]

    def _powers(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The distances from each row of ``x`` to each of ``y``, to the power p."""
        if self._p == 2:
            return _squared_distances(x, y)
        return self._segment.references.route.values(x[None], y[None])[0]

    def _given_radii(self, radius: float) -> np.ndarray:
        """For each query, how far the rows can be whose value is within ``radius``."""
        references = self._segment.references
        radii = np.full(len(self._whole.queries), radius)
        if self._p == 1:
            return radii
        pruning_radius = references.metric.pruning_radius
        assert pruning_radius is not None
        scalars = Parameters([pruning_radius]).scalars
        leaves = {node: np.asarray(references.values[str(node.label)]) for node in scalars}
        [distances] = evaluate_on_numpy([pruning_radius], leaves | {BOUND: radii})
        return distances

    def _neighbor_radii(self) -> np.ndarray:
        """For each query, about the distance to its last neighbour in the whole segment."""
        table = costs().search
        segment = self._segment
        references = segment.references
        # The k-th nearest of all rows is about as far as the (k / step)-th of every step-th row.
        step = table.trial_step_rows
        n_kept = math.ceil(table.trial_neighbors / step)

        # The expanded form needs rows near the origin, whose squares stay in range.
        centre = self._whole.cube.centre.astype(references.dtype)
        unit = references.dtype.type(self._whole.cube.half_width)

        def normalised(rows: np.ndarray) -> np.ndarray:
            points = rows - centre
            points /= unit
            return points

        queries = normalised(self._whole.queries)
        nearest_of_parts = []

        def search_part(part: slice, progress: Progress) -> None:
            with np.errstate(all="ignore"):
                rows = normalised(references.rows(slice(part.start, part.stop, step)))
                nearest_of_parts.append(_least_of_rows(self._powers(queries, rows), n_kept))

        n_rows = segment.n_rows // step
        duration = n_rows * (references.route.row_ns + len(queries) * references.route.pair_ns)
        parts = gen_slices(segment.span.start, segment.span.stop, references.rows_at_once * step)
        run_tasks(search_part, parts, threads_for(duration, references.options.n_jobs))
        nearest = _least_of_rows(np.concatenate(nearest_of_parts, axis=1), n_kept)
        powers = np.maximum(nearest.max(axis=1), 0, dtype=np.float64)
        return powers ** (1 / self._p) * float(unit)

    def _points(self, projected_width: int | None) -> _Points:
        """The rows under the projection of that width, or else as they are."""
        if projected_width is None:
            return self._whole
        if projected_width not in self._narrowed:
            assert self._projection is not None
            sample = narrowed_points(self._projected_sample, projected_width)
            self._narrowed[projected_width] = _Points(
                queries=narrowed_points(self._projected_queries, projected_width),
                sample=sample,
                cube=Cube.around(sample),
                projection=self._projection.narrowed(projected_width),
            )
        return self._narrowed[projected_width]

    def run(
        self, code_type: CodeType, projected_width: int | None
    ) -> tuple[ScalarQuantizer, float]:
        """Make a quantizer, and find the share of the pairs that pass under the final bounds."""
        points = self._points(projected_width)
        dtype = self._segment.references.dtype
        quantizer = ScalarQuantizer(code_type, dtype, points.cube, points.projection)
        x_codes, x_errors = quantizer.round_by_numpy(points.queries)
        y_codes, y_errors = quantizer.round_by_numpy(points.sample)
        if self._p == 2 and code_type.bits > 8:  # Their products are too large for float32.
            x_codes = x_codes.astype(np.float64, copy=False)
            y_codes = y_codes.astype(np.float64, copy=False)

        # This is the test that the kernel makes. A radius of NaN lets every pair pass.
        with np.errstate(all="ignore"):
            errors = (x_errors + y_errors.max()) * ERROR_SLACK + quantizer.margin
            limits = (self._radii * quantizer.scale + errors) ** self._p
        is_ruled_out = self._powers(x_codes, y_codes) > limits[:, None]
        return quantizer, 1 - np.count_nonzero(is_ruled_out) / is_ruled_out.size


def best_quantizer(
    segment: Segment, n_queries: int | None, radius: float | None
) -> ScalarQuantizer | None:
    """The quantizer that promises the fastest search of a segment, if any beats a direct scan.

    The codes serve one call with ``n_queries``, or else an index, whose calls may be small. If
    that call is a radius search, ``radius`` is its typical radius.
    """
    table = costs().search
    references = segment.references
    candidates = code_types(references.metric, references.width)
    # Sparse rows would have to be kept dense, to be refined.
    is_dense = isinstance(references.operand, DenseOperand)
    if not candidates or not is_dense or segment.n_rows < table.min_coded_rows:
        return None

    if n_queries is None:
        byte_ns = table.index_byte_ns
        direct_ns = (references.route.row_bytes + table.index_overhead_bytes) * byte_ns
        projecting_ns = 0.0
    else:
        # Many queries share each read of a code, and their pairs must pay for the projection.
        byte_ns = table.code_byte_ns
        direct_ns = segment.direct_pair_ns(n_queries)
        row_ns = references.width * table.projected_value_ns
        projecting_ns = row_ns / n_queries + row_ns / segment.n_rows

    trial = _Trial(segment, p=candidates[0].p, radius=radius)
    passed_pair_ns = references.refine_ns
    if radius is None:
        passed_pair_ns *= table.loose_bound_factor
    best = None
    best_ns = direct_ns * table.direct_scan_factor
    for code_type in candidates:
        for projected_width in [*trial.projected_widths, None]:
            n_words = code_type.n_words(projected_width or references.width)
            pair_ns = (WORD_BYTES * n_words + table.index_overhead_bytes) * byte_ns
            if pair_ns >= best_ns:
                break  # The wider codes that follow would take longer still.
            quantizer, passed_share = trial.run(code_type, projected_width)
            pair_ns += passed_share * passed_pair_ns
            if projected_width is None:
                pair_ns *= table.unprojected_factor
            else:
                pair_ns += projecting_ns
            if pair_ns < best_ns:
                best = quantizer
                best_ns = pair_ns
    return best
