"""The loop that adds up the gradients of one side's rows, its *own* rows, over the *other* rows.

::

    for each run of other rows:
        for each strip of own rows:
            turn the tile of pairs into coefficients, and recompute the inaccurate pairs singly
            for each panel of features:
                pack that panel of the run
                for each group of own rows: sum over the run in registers, with features in lanes

A run is summed in the working precision and added to float64 accumulators. Only the own rows are
written, so threads need no locks. The bits of a gradient depend on where runs and groups begin,
and on nothing else about the blocks.

Where the term is c * (x - y), the sum over a run is x * sum(c) - sum(c * y), which saves the
subtraction. The rows are first centred on the run's mean. That form cancels when y is much farther
from the mean than from x, so a group that has any such pair takes the direct form for that run.

A pair whose coefficients are 0 must add 0, even if a row holds NaN. Testing each pair would slow
the direct form, so only a sum that comes out as NaN is done again with the test. The expanded form
reads such features as 0, and is never used for a pair that has one and counts.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from skdist_kernels.backward import GRAD, TIES, Backward
from skdist_kernels.cpu.dense.along_rows import AlongRows, scalar_scope, vector_pointers
from skdist_kernels.cpu.dense.micro_kernel import LONG_TERM
from skdist_kernels.cpu.dense.packing import round_up
from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import build_kernel
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, F64, Array, Code, Pointer, Value, size_of
from skdist_kernels.cpu.llvm.render import Reducer, Scope
from skdist_kernels.cpu.llvm.target import current_target
from skdist_kernels.expression import Expr, X, Y, cost, total
from skdist_kernels.lazy import bounded_cache

RUN = Reducer.max_run
"""The other rows that are summed in the working precision."""
GROUP = 6
"""The own rows of a register tile. With two vectors each, their sums take 12 of 16 registers."""
STRIP = 32 * GROUP
"""The own rows whose coefficients are kept at a time, which then stay in the second-level cache."""

_LONG_TERM_GROUP = 2
"""The own rows of a register tile, if a long term needs the other registers for itself."""
_MIN_PAIRS_AT_ONCE = 8
"""The flags for a vector of pairs must fill at least a byte."""
_PADDING = 16
"""With so many more numbers in each line, the lines of a tile spread over the sets of the cache."""
_TILE_SIZE = (STRIP + _PADDING) * (RUN + _PADDING)
_ROWS_AHEAD = 6
"""The values of the pairs are asked for so many rows ahead."""
_MAX_SPREAD = 2
"""An other row may be this many times farther from the mean than from an own row.

The own row is then at most three times as far from the mean as from the other. So the two products
of the expanded form are together at most five times the size of the term that they stand for.
"""

T = TypeVar("T")


class _Tile(NamedTuple):
    """The pairs of a strip and a run. They are laid out as ``grad`` is, x rows by y rows."""

    first_x: Value
    first_y: Value
    n_x: Value
    n_y: Value


class BackwardLoop:
    """A compiled loop for one side of one formula.

    Attributes
    ----------
    products : bool
        Whether groups may take the expanded form.
    lanes, panel : int
        The features in a register, and in a panel.
    tiled : list of Expr
        The leaves that have a value for each pair, which are kept for a tile at a time.
    """

    def __init__(self, backward: Backward, dtype: np.dtype, products: bool) -> None:
        self.backward = backward
        self.dtype = dtype
        self.products = products
        self.lanes = current_target().vector_bytes // dtype.itemsize
        self.panel = 2 * self.lanes if products else self.lanes
        self.term_cost = cost([backward.term])
        self.tiled = list(backward.coefficients)
        if backward.ties is not None:
            self.tiled.append(TIES)

        block = ArrayType(dtype, 3)
        param_buffer = ArrayType(dtype, 2)
        accumulators = ArrayType(np.float64, 3)
        scratch = ArrayType(dtype, 1)
        pairs = [block] * (1 + len(backward.inputs))
        types = [block, block, param_buffer, accumulators, scratch, *pairs]
        self._kernel = build_kernel(self._write, types, "backward", backward.digest, products)

    def new_accumulators(
        self, shape: tuple[int, ...], zeros: Callable[[tuple[int, ...]], np.ndarray] = np.zeros
    ) -> np.ndarray:
        """Return zeros of that shape, with room after the last row and the last feature."""
        n_items, n_rows, n_features = shape
        padded = zeros((n_items, round_up(n_rows, GROUP), round_up(n_features, self.panel)))
        return padded[:, :n_rows, :n_features]

    def __call__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        param_buffer: np.ndarray,
        accumulators: np.ndarray,
        pairs: list[np.ndarray],
    ) -> None:
        """Add to ``accumulators``. ``pairs`` has grad, then the inputs: (items, x rows, y rows)."""
        # The scratch holds the tiles and the mean of a run, with room to align its start.
        mean_size = x.shape[2] + self.panel
        scratch = np.empty(len(self.tiled) * _TILE_SIZE + mean_size + CACHE_LINE, self.dtype)
        self._kernel((x, y, param_buffer, accumulators, scratch, *pairs))

    def _write(
        self,
        code: Code,
        x: Array,
        y: Array,
        param_buffer: Array,
        accumulators: Array,
        scratch: Array,
        *pairs: Array,
    ) -> None:
        with code.loop(0, accumulators.shape[0]) as item:
            writer = _ItemWriter(
                self,
                x=x.item(item),
                y=y.item(item),
                accumulators=accumulators.item(item),
                pairs=[block.item(item) for block in pairs],
                param_buffer=param_buffer.item(item).data,
                scratch=scratch.data.aligned(),
            )
            writer.write()


class _ItemWriter:
    """Writes the loops for one batch item.

    Attributes
    ----------
    pairs : the matrix of each leaf that the forward pass or the caller has supplied.
    tiles : the values of each of the loop's ``tiled`` leaves, whose rows are ``line`` apart.
    raw, centred : the panel of a run, as it is and less its ``mean``.
    norms : the squared distance of each row of the run from that mean.
    sums : for each own row of the strip, the sum of its coefficients. It is NaN if the expanded
        form would be inaccurate for one of its pairs.
    """

    def __init__(
        self,
        loop: BackwardLoop,
        x: Array,
        y: Array,
        accumulators: Array,
        pairs: list[Array],
        param_buffer: Pointer,
        scratch: Pointer,
    ) -> None:
        code = param_buffer.code
        self.code = code
        self.loop = loop
        self.backward = loop.backward
        self.param_buffer = param_buffer
        self.real = param_buffer.element
        self.x = x
        self.y = y
        self.accumulators = accumulators
        self.pairs = dict(zip([GRAD, *self.backward.inputs], pairs, strict=True))
        self.n_features = x.shape[1]
        self.scope = scalar_scope(self.backward.parameters, param_buffer)

        self.is_x = self.backward.side == "x"
        self.own, self.other = self._by_side(x, y)
        self.own_leaf, self.other_leaf = self._by_side(X, Y)
        self.line = (RUN if self.is_x else STRIP) + _PADDING

        self.tiles = {leaf: scratch + index * _TILE_SIZE for index, leaf in enumerate(loop.tiled)}
        self.mean = scratch + len(loop.tiled) * _TILE_SIZE
        self.raw = code.stack(self.real, RUN * loop.panel)
        self.centred = code.stack(self.real, RUN * loop.panel)
        self.norms = code.stack(self.real, RUN)
        self.sums = code.stack(F64, STRIP)

    def _by_side(self, a: T, b: T) -> tuple[T, T]:
        """Turn (x, y) into (own, other), or back."""
        return (a, b) if self.is_x else (b, a)

    def _features(self, row: Pointer, feature: Value, width: int) -> Value:
        """Load some features of a row, with zeros past its end."""
        # No prefetcher follows a loop down the rows, which then comes back for the next panel.
        (row + feature).advance(2 * CACHE_LINE).prefetch()
        return row.load_first(feature, width, self.n_features - feature)

    def _own_features(self, row: Value, feature: Value, width: int) -> Value:
        """Load some features of an own row. The last row stands in for those that pad a group."""
        last_row = self.own.shape[0] - 1
        return self._features(self.own.row(row.at_most(last_row)), feature, width)

    def write(self) -> None:
        """Write the loops at the top of this module."""
        code = self.code
        n_own = self.own.shape[0]
        n_other = self.other.shape[0]
        with code.loop(0, n_other, RUN) as first:
            length = (n_other - first).at_most(RUN)
            if self.loop.products:
                self._write_mean(first, length)
                self._write_norms(first, length)
            with code.loop(0, n_own, STRIP) as top:
                height = (n_own - top).at_most(STRIP)
                tile = _Tile(*self._by_side(top, first), *self._by_side(height, length))
                if self.backward.ties is not None:
                    self._write_ties(self.backward.ties, tile)
                self._write_coefficients(tile)
                with code.loop(0, self.n_features, self.loop.panel) as feature:
                    self._write_panel(first, length, feature)
                    with code.loop(0, height, GROUP) as row:
                        self._write_group(top, row, length, feature)

    def _write_mean(self, first: Value, length: Value) -> None:
        code = self.code
        width = self.loop.panel
        with code.loop(0, self.n_features, width) as feature:
            running = code.variable(code.constant(0, self.real, width))
            with code.loop(first, first + length) as row:
                values = _finite_or_zero(self._features(self.other.row(row), feature, width))
                running.value = running.value + values
            self.mean[feature] = running.value / length.cast(self.real)

    def _write_norms(self, first: Value, length: Value) -> None:
        code = self.code
        width = self.loop.panel
        self.norms[0] = code.constant(0, self.real, RUN)
        with code.loop(0, length) as row:
            running = code.variable(code.constant(0, self.real, width))
            with code.loop(0, self.n_features, width) as feature:
                values = self._features(self.other.row(first + row), feature, width)
                gap = _finite_or_zero(values) - self.mean.load(feature, width)
                running.value = gap.fma(gap, running.value)
            self.norms[row] = running.value.folded(operator.add)

    def _write_ties(self, ties: Expr, tile: _Tile) -> None:
        """Count for each pair the features that attain its maximum."""
        parameters = self.backward.parameters
        with self.code.loop(0, tile.n_x) as row, self.code.loop(0, tile.n_y) as column:
            i = tile.first_x + row
            j = tile.first_y + column
            pair = AlongRows.of(
                parameters, self.param_buffer, self.n_features, x=self.x.row(i), y=self.y.row(j)
            )
            pair.scope.known |= {leaf: values.row(i)[j] for leaf, values in self.pairs.items()}
            self.tiles[TIES][row * self.line + column] = pair.evaluate(ties)

    def _write_coefficients(self, tile: _Tile) -> None:
        """Fill the tiles of coefficients and the ``sums``, and add the inaccurate pairs singly."""
        code = self.code
        width = max(self.loop.lanes, _MIN_PAIRS_AT_ONCE)
        zeros = code.constant(0, F64, width)
        # An own row is a row of the tile on the side x, and a column on the side y.
        sums_rows = self.loop.products and self.is_x
        sums_columns = self.loop.products and not self.is_x
        if self.loop.products:
            with code.loop(0, STRIP, width) as row:
                self.sums[row] = zeros

        with code.loop(0, tile.n_x) as row:
            i = tile.first_x + row
            row_sum = code.variable(zeros)
            with code.loop(0, tile.n_y, width) as column:
                j = tile.first_y + column
                cell = row * self.line + column
                known = {}
                for leaf, values in self.pairs.items():
                    known[leaf] = values.row(i).load_first(j, width, tile.n_y - column)
                    (values.row(i + _ROWS_AHEAD) + j).prefetch()
                if self.backward.ties is not None:
                    known[TIES] = self.tiles[TIES].load(cell, width)
                scope = self.scope.given(known)

                for leaf, coefficient in self.backward.coefficients.items():
                    self.tiles[leaf][cell] = scope.evaluate(coefficient)
                if sums_rows:
                    guarded = self._guarded(scope, self.norms.load(column, width))
                    row_sum.value = row_sum.value + guarded
                if sums_columns:
                    guarded = self._guarded(scope, self.norms[row])
                    self.sums[column] = self.sums.load(column, width) + guarded
                self._write_recompute(scope.evaluate(self.backward.needs_recompute), i, j)
            if sums_rows:
                self.sums[row] = row_sum.value.folded(operator.add)

    def _guarded(self, scope: Scope, norms: Value) -> Value:
        """Return the coefficients, with NaN for a pair that the expanded form would get wrong."""
        assert self.backward.squared_gap is not None
        [coefficient] = map(scope.evaluate, self.backward.coefficients.values())
        info = np.finfo(self.loop.dtype)
        # The floor stands for the squares that underflow has dropped from a norm.
        least_gap = norms * _MAX_SPREAD**-2 + float(info.tiny / info.eps)
        gap = scope.evaluate(self.backward.squared_gap)
        is_far_enough = (gap > least_gap) & (gap < math.inf)
        is_safe = (coefficient.eq(0) | is_far_enough) & (least_gap < math.inf)
        return is_safe.select(coefficient, math.nan).cast(F64)

    def _write_recompute(self, is_inaccurate: Value, i: Value, left: Value) -> None:
        """Add the exact gradient for the flagged ones of some pairs, which start at (i, left)."""
        code = self.code
        with (
            code.when(is_inaccurate.any(), likely=False),
            code.each_bit(is_inaccurate.as_flags()) as lane,
        ):
            j = left + lane
            accumulators = self.accumulators.row(i if self.is_x else j)
            grad = self.pairs[GRAD].row(i)[j]
            add_exact = code.function(self._add_exact)
            add_exact(
                self.param_buffer, self.n_features, grad, self.x.row(i), self.y.row(j), accumulators
            )

    def _add_exact(
        self,
        code: Code,
        param_buffer: Pointer,
        n_features: Value,
        grad: Value,
        x: Pointer,
        y: Pointer,
        accumulators: Pointer,
    ) -> None:
        pair = AlongRows.of(self.backward.parameters, param_buffer, n_features, x=x, y=y)
        pair.scope.known[GRAD] = grad
        pair.each_feature(self.backward.exact, functools.partial(_add_to, accumulators))

    def _write_panel(self, first: Value, length: Value, feature: Value) -> None:
        """Pack some features of the rows of a run."""
        width = self.loop.panel
        with self.code.loop(0, length) as row:
            values = self._features(self.other.row(first + row), feature, width)
            self.raw[row * width] = values
            if self.loop.products:
                self.centred[row * width] = _finite_or_zero(values) - self.mean.load(feature, width)

    def _write_group(self, top: Value, row: Value, length: Value, feature: Value) -> None:
        """Add one panel of a run to the group that starts at ``row`` of the strip."""
        if not self.loop.products:
            self._write_direct(top, row, length, feature)
            return
        sums = [self.sums[row + member].cast(self.real) for member in range(GROUP)]
        is_safe = functools.reduce(operator.and_, [abs(each) < math.inf for each in sums])
        with self.code.branch(is_safe, likely=True) as (then, otherwise):
            with then:
                self._write_expanded(top, row, length, feature, sums)
            with otherwise:
                self._write_direct(top, row, length, feature)

    def _write_expanded(
        self, top: Value, row: Value, length: Value, feature: Value, sums: list[Value]
    ) -> None:
        """Add own · Σc − Σ(c · other) for each row of a group, with both rows centred."""
        width = self.loop.panel
        [coefficient] = self.backward.coefficients
        term = coefficient * self.other_leaf
        products = self._sum_run(term, [self.scope] * GROUP, row, self.centred, width, length)
        for member, product in enumerate(products):
            own_row = top + row + member
            own = _finite_or_zero(self._own_features(own_row, feature, width))
            result = (own - self.mean.load(feature, width)).fma(sums[member], -product)
            _add_to(self.accumulators.row(own_row), feature, result if self.is_x else -result)

    def _write_direct(self, top: Value, start: Value, length: Value, left: Value) -> None:
        """Add the terms themselves for a group, one register of features at a time."""
        code = self.code
        backward = self.backward
        width = self.loop.lanes
        height = GROUP if self.loop.term_cost < LONG_TERM else _LONG_TERM_GROUP
        vectors = vector_pointers(backward.parameters, self.param_buffer, self.n_features)
        right = (left + self.loop.panel).at_most(self.n_features)
        with (
            code.loop(left, right, width) as feature,
            code.loop(start, start + GROUP, height) as row,
        ):
            known = {leaf: self._features(at, feature, width) for leaf, at in vectors.items()}
            shared = self.scope.given(known)
            scopes = [
                shared.given(
                    {self.own_leaf: self._own_features(top + row + member, feature, width)}
                )
                for member in range(height)
            ]
            panel = self.raw + (feature - left)
            runs = self._sum_run(backward.term, scopes, row, panel, width, length)

            all_runs = functools.reduce(operator.add, runs)
            results = [code.variable(run) for run in runs]
            with code.when(all_runs.ne(all_runs).any(), likely=False):
                masked = self._sum_run(backward.masked_term, scopes, row, panel, width, length)
                for result, run, masked_run in zip(results, runs, masked, strict=True):
                    result.value = run.ne(run).select(masked_run, run)
            for member, result in enumerate(results):
                _add_to(self.accumulators.row(top + row + member), feature, result.value)

    def _sum_run(
        self, term: Expr, scopes: list[Scope], row: Value, panel: Pointer, width: int, length: Value
    ) -> list[Value]:
        """Write the register tile, which sums ``term`` over a run for the own row of each scope."""
        code = self.code
        reducer = Reducer(total(term), self.real)
        runs = [code.variable(reducer.start(code, width)) for _ in scopes]
        with code.loop(0, length) as position:
            other = {self.other_leaf: panel.load(position * self.loop.panel, width)}
            for member, (scope, run) in enumerate(zip(scopes, runs, strict=True)):
                tile_row, tile_column = self._by_side(row + member, position)
                cell = tile_row * self.line + tile_column
                coefficients = {leaf: self.tiles[leaf][cell] for leaf in self.backward.coefficients}
                run.value = reducer.step(run.value, scope.given(other | coefficients))
        return [run.value for run in runs]


def _finite_or_zero(values: Value) -> Value:
    return (abs(values) < math.inf).select(values, 0)


def _add_to(accumulators: Pointer, feature: Value, values: Value) -> None:
    """Add to some float64 accumulators, and prefetch as many of the next."""
    n_bytes = values.width * size_of(F64)
    for offset in range(0, n_bytes, CACHE_LINE):
        (accumulators + feature).advance(n_bytes + offset).prefetch()
    accumulators[feature] = accumulators.load(feature, values.width) + values.cast(F64)


@bounded_cache
def backward_loop(backward: Backward, dtype: np.dtype, products: bool) -> BackwardLoop:
    return BackwardLoop(backward, dtype, products)
