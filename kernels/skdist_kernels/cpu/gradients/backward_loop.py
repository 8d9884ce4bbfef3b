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
from typing import Any

import numpy as np

from skdist_kernels.backward import GRAD, TIES, Backward
from skdist_kernels.cpu.dense.along_rows import AlongRows, scalar_scope, vector_pointers
from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import build_kernel
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, F64, Array, Code, Pointer, Value
from skdist_kernels.cpu.llvm.render import Reducer, Scope
from skdist_kernels.cpu.llvm.target import current_target
from skdist_kernels.expression import Expr, X, Y, cost, total
from skdist_kernels.lazy import bounded_cache

RUN = Reducer.max_run
GROUP = 6
STRIP = 32 * GROUP
_PAIRS_AT_ONCE = 8
_PADDING = 16  # With it, the lines of a tile spread over all the sets of the cache.
_TILE_SIZE = (STRIP + _PADDING) * (RUN + _PADDING)
_ROWS_AHEAD = 6
_LONG_TERM = 12
_MAX_SPREAD = 2
"""How many times farther an other row may be from the mean than from an own row."""


class BackwardLoop:
    """A compiled loop for one side of one formula, with or without the expanded form."""

    def __init__(self, backward: Backward, dtype: np.dtype, products: bool) -> None:
        self.backward, self.dtype, self.products = backward, dtype, products
        self.lanes = current_target().vector_bytes // dtype.itemsize
        self.panel = 2 * self.lanes if products else self.lanes
        self.term_cost = cost([backward.term])
        self.tiled = [*backward.coefficients, *([TIES] if backward.ties else [])]
        pairs = [ArrayType(dtype, 3)] * (1 + len(backward.inputs))
        arguments = [
            *[ArrayType(dtype, 3)] * 2,
            ArrayType(dtype, 2),
            ArrayType(np.float64, 3),
            ArrayType(dtype, 1),
        ]
        identity = ("backward", backward.digest, products)
        self._kernel = build_kernel(self._write, [*arguments, *pairs], *identity)

    def new_accumulators(self, shape: tuple[int, ...], zeros: Any = np.zeros) -> np.ndarray:
        """Zeros of that shape, with room after the last row and the last feature."""
        n_items, n_rows, n_features = shape
        padded = n_items, n_rows + -n_rows % GROUP, n_features + -n_features % self.panel
        return zeros(padded)[:, :n_rows, :n_features]

    def __call__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        param_buffer: np.ndarray,
        accumulators: np.ndarray,
        pairs: list[np.ndarray],
    ) -> None:
        """Add to ``accumulators``. ``pairs`` has grad, then the inputs: (items, x rows, y rows)."""
        size = len(self.tiled) * _TILE_SIZE + x.shape[2] + self.panel + CACHE_LINE
        self._kernel((x, y, param_buffer, accumulators, np.empty(size, self.dtype), *pairs))

    def _write(self, code: Code, *arguments: Array) -> None:
        x, y, param_buffer, accumulators, scratch, *pairs = arguments
        with code.loop(0, accumulators.shape[0]) as item:
            blocks = [block.item(item) for block in (x, y, accumulators, *pairs)]
            _Item(self, blocks, param_buffer.item(item).data, scratch.data.aligned()).write()


class _Item:
    """Writes the loops for one batch item. A tile is laid out as ``grad`` is, x rows by y rows."""

    def __init__(
        self, loop: BackwardLoop, blocks: list[Array], param_buffer: Pointer, scratch: Pointer
    ) -> None:
        self.loop, self.backward, self.code, self.param_buffer = (
            loop,
            loop.backward,
            param_buffer.code,
            param_buffer,
        )
        self.x, self.y, self.accumulators, *pairs = blocks
        self.pairs = dict(zip([GRAD, *self.backward.inputs], pairs, strict=True))
        self.is_x = self.backward.side == "x"
        self.own, self.other = self._by_side(self.x, self.y)
        self.n_features = self.x.shape[1]
        self.scope = scalar_scope(self.backward.parameters, param_buffer)
        self.line = self._by_side(STRIP, RUN)[1] + _PADDING
        self.tiles = {leaf: scratch + index * _TILE_SIZE for index, leaf in enumerate(loop.tiled)}
        self.mean = scratch + len(loop.tiled) * _TILE_SIZE
        self.raw, self.centred = (
            self.code.stack(param_buffer.element, RUN * loop.panel) for _ in "rc"
        )
        self.norms = self.code.stack(param_buffer.element, RUN)
        self.sums = self.code.stack(F64, STRIP)

    def _by_side(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Turn (x, y) into (own, other), or back."""
        return (a, b) if self.is_x else (b, a)

    def _features(self, row: Pointer, feature: Value, width: int) -> Value:
        # No prefetcher follows a loop down the rows, which then comes back for the next panel.
        (row + feature).advance(2 * CACHE_LINE).prefetch()
        return row.load_first(feature, width, self.n_features - feature)

    def _finite_features(self, row: Pointer, feature: Value, width: int) -> Value:
        return _finite_or_zero(self._features(row, feature, width))

    def write(self) -> None:
        code, n_own, n_other = self.code, self.own.shape[0], self.other.shape[0]
        with code.loop(0, n_other, RUN) as first:
            length = (n_other - first).at_most(RUN)
            if self.loop.products:
                self._write_mean_and_norms(first, length)
            with code.loop(0, n_own, STRIP) as top:
                height = (n_own - top).at_most(STRIP)
                corner, shape = self._by_side(top, first), self._by_side(height, length)
                if self.backward.ties:
                    self._write_ties(self.backward.ties, corner, shape)
                self._write_coefficients(corner, shape)
                with code.loop(0, self.n_features, self.loop.panel) as feature:
                    self._write_panel(first, length, feature)
                    with code.loop(0, height, GROUP) as row:
                        self._write_group(top, row, length, feature)

    def _write_mean_and_norms(self, first: Value, length: Value) -> None:
        code, width, real = self.code, self.loop.panel, self.param_buffer.element
        with code.loop(0, self.n_features, width) as feature:
            running = code.variable(code.constant(0, real, width))
            with code.loop(first, first + length) as row:
                values = self._finite_features(self.other.row(row), feature, width)
                running.value = running.value + values
            self.mean[feature] = running.value / length.cast(real)
        self.norms[0] = code.constant(0, real, RUN)
        with code.loop(0, length) as row:
            running = code.variable(code.constant(0, real, width))
            with code.loop(0, self.n_features, width) as feature:
                values = self._finite_features(self.other.row(first + row), feature, width)
                gap = values - self.mean.load(feature, width)
                running.value = gap.fma(gap, running.value)
            self.norms[row] = running.value.folded(operator.add)

    def _write_ties(self, ties: Expr, corner: tuple[Value, Value], shape: Any) -> None:
        with self.code.loop(0, shape[0]) as row, self.code.loop(0, shape[1]) as column:
            i, j = corner[0] + row, corner[1] + column
            rows = {"x": self.x.row(i), "y": self.y.row(j)}
            pair = AlongRows.of(
                self.backward.parameters, self.param_buffer, self.n_features, **rows
            )
            pair.scope.known |= {leaf: values.row(i)[j] for leaf, values in self.pairs.items()}
            self.tiles[TIES][row * self.line + column] = pair.evaluate(ties)

    def _write_coefficients(self, corner: tuple[Value, Value], shape: Any) -> None:
        code, width = self.code, max(self.loop.lanes, _PAIRS_AT_ONCE)
        zeros = code.constant(0, F64, width)
        if self.loop.products:
            with code.loop(0, STRIP, width) as row:
                self.sums[row] = zeros
        with code.loop(0, shape[0]) as row:
            i, across = corner[0] + row, code.variable(zeros)
            with code.loop(0, shape[1], width) as column:
                j, cell, known = corner[1] + column, row * self.line + column, {}
                for leaf, values in self.pairs.items():
                    known[leaf] = values.row(i).load_first(j, width, shape[1] - column)
                    (values.row(i + _ROWS_AHEAD) + j).prefetch()
                if self.backward.ties:
                    known[TIES] = self.tiles[TIES].load(cell, width)
                scope = self.scope.given(known)
                for leaf, coefficient in self.backward.coefficients.items():
                    self.tiles[leaf][cell] = scope.evaluate(coefficient)
                if self.loop.products and self.is_x:
                    across.value = across.value + self._guarded(
                        scope, self.norms.load(column, width)
                    )
                elif self.loop.products:
                    down = self.sums.load(column, width)
                    self.sums[column] = down + self._guarded(scope, self.norms[row])
                self._write_recompute(scope.evaluate(self.backward.needs_recompute), i, j)
            if self.loop.products and self.is_x:
                self.sums[row] = across.value.folded(operator.add)

    def _guarded(self, scope: Scope, norms: Value) -> Value:
        """The coefficients, with NaN for a pair that the expanded form would get wrong."""
        assert self.backward.squared_gap
        [coefficient] = map(scope.evaluate, self.backward.coefficients.values())
        info = np.finfo(self.loop.dtype)
        # The floor stands for the squares that underflow has dropped from a norm.
        needed = norms * _MAX_SPREAD**-2 + float(info.tiny / info.eps)
        gap = scope.evaluate(self.backward.squared_gap)
        is_safe = (coefficient.eq(0) | ((gap > needed) & (gap < math.inf))) & (needed < math.inf)
        return is_safe.select(coefficient, math.nan).cast(F64)

    def _write_recompute(self, inaccurate: Value, i: Value, left: Value) -> None:
        code = self.code
        with (
            code.when(inaccurate.any(), likely=False),
            code.each_bit(inaccurate.as_flags()) as lane,
        ):
            j = left + lane
            rows = self.x.row(i), self.y.row(j), self.accumulators.row(self._by_side(i, j)[0])
            grad = self.pairs[GRAD].row(i)[j]
            code.function(self._add_exact)(self.param_buffer, self.n_features, grad, *rows)

    def _add_exact(
        self, code: Code, param_buffer: Pointer, n_features: Value, grad: Value, *rows: Pointer
    ) -> None:
        x, y, accumulators = rows
        pair = AlongRows.of(self.backward.parameters, param_buffer, n_features, x=x, y=y)
        pair.scope.known[GRAD] = grad
        pair.each_feature(self.backward.exact, functools.partial(_add_to, accumulators))

    def _write_panel(self, first: Value, length: Value, feature: Value) -> None:
        width = self.loop.panel
        with self.code.loop(0, length) as row:
            values = self._features(self.other.row(first + row), feature, width)
            self.raw[row * width] = values
            if self.loop.products:
                self.centred[row * width] = _finite_or_zero(values) - self.mean.load(feature, width)

    def _write_group(self, top: Value, row: Value, length: Value, feature: Value) -> None:
        if not self.loop.products:
            self._write_direct(top, row, length, feature)
            return
        code, width = self.code, self.loop.panel
        sums = [self.sums[row + index].cast(self.param_buffer.element) for index in range(GROUP)]
        is_safe = functools.reduce(operator.and_, [abs(each) < math.inf for each in sums])
        with code.branch(is_safe, likely=True) as (then, otherwise):
            with then:
                [coefficient], other = self.backward.coefficients, self._by_side(X, Y)[1]
                scopes = [self.scope] * GROUP
                runs = self._sum_run(coefficient * other, scopes, row, self.centred, width, length)
                for index, run in enumerate(runs):
                    own = _finite_or_zero(self._own(top + row + index, feature, width))
                    result = (own - self.mean.load(feature, width)).fma(sums[index], -run)
                    accumulators = self.accumulators.row(top + row + index)
                    _add_to(accumulators, feature, result if self.is_x else -result)
            with otherwise:
                self._write_direct(top, row, length, feature)

    def _own(self, row: Value, feature: Value, width: int) -> Value:
        return self._features(self.own.row(row.at_most(self.own.shape[0] - 1)), feature, width)

    def _write_direct(self, top: Value, start: Value, length: Value, left: Value) -> None:
        code, width = self.code, self.loop.lanes
        # A long term needs the registers for itself, and has enough work to hide its latency.
        height = GROUP if self.loop.term_cost < _LONG_TERM else 2
        vectors = vector_pointers(self.backward.parameters, self.param_buffer, self.n_features)
        with (
            code.loop(left, (left + self.loop.panel).at_most(self.n_features), width) as feature,
            code.loop(start, start + GROUP, height) as row,
        ):
            shared = self.scope.given(
                {leaf: self._features(at, feature, width) for leaf, at in vectors.items()}
            )
            scopes = [
                shared.given({self._by_side(X, Y)[0]: self._own(top + row + index, feature, width)})
                for index in range(height)
            ]
            panel = self.raw + (feature - left)
            runs = self._sum_run(self.backward.term, scopes, row, panel, width, length)
            whole, sums = functools.reduce(operator.add, runs), list(map(code.variable, runs))
            with code.when(whole.ne(whole).any(), likely=False):
                masked = self._sum_run(self.backward.masked_term, scopes, row, panel, width, length)
                for each, run, again in zip(sums, runs, masked, strict=True):
                    each.value = run.ne(run).select(again, run)
            for index, each in enumerate(sums):
                _add_to(self.accumulators.row(top + row + index), feature, each.value)

    def _sum_run(
        self, term: Expr, scopes: list[Scope], row: Value, panel: Pointer, width: int, length: Value
    ) -> list[Value]:
        """The register tile: ``term`` summed over a run, for one own row in each scope."""
        code, reducer = self.code, Reducer(total(term), self.param_buffer.element)
        runs = [code.variable(reducer.start(code, width)) for _ in scopes]
        with code.loop(0, length) as position:
            other = {self._by_side(X, Y)[1]: panel.load(position * self.loop.panel, width)}
            for index, (scope, run) in enumerate(zip(scopes, runs, strict=True)):
                i, j = self._by_side(row + index, position)
                cells = {
                    leaf: self.tiles[leaf][i * self.line + j] for leaf in self.backward.coefficients
                }
                run.value = reducer.step(run.value, scope.given(other | cells))
        return [run.value for run in runs]


def _finite_or_zero(values: Value) -> Value:
    return (abs(values) < math.inf).select(values, 0)


def _add_to(accumulators: Pointer, feature: Value, values: Value) -> None:
    for ahead in range(0, values.width * 8, CACHE_LINE):
        (accumulators + feature).advance(values.width * 8 + ahead).prefetch()
    accumulators[feature] = accumulators.load(feature, values.width) + values.cast(F64)


@bounded_cache
def backward_loop(backward: Backward, dtype: np.dtype, products: bool) -> BackwardLoop:
    return BackwardLoop(backward, dtype, products)
