"""A new sink needs no edit to a loop, and shares no machine code with another."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from scipy import sparse

import skdist
from samples import normal
from skdist._backends.cpu.engine import CpuEngine
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._core.validation import make_problem
from skdist._ops.entry import make_call
from skdist_kernels.cpu.dense.tile_loop import tile_loop
from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.sinks.base import Sink


class SumArguments(NamedTuple):
    row0: Any
    column0: Any
    sums: Any


class ScaledRowSum(Sink):
    def __init__(self, scale):
        # The cache's key covers the sources of the package, but not this file.
        super().__init__(scale, Path(__file__).read_text())
        self.scale = scale

    def types(self, dtype):
        return SumArguments(INTEGER, INTEGER, ArrayType(dtype, 1))

    def take(self, i, j, value):
        self.args.sums.data[i] = self.args.sums.data[i] + value * self.scale


def row_sums(X, Y, metric="euclidean", scale=1.0):
    call = make_call(metric, {}, (None, "auto", "auto", None, None, False))
    source, sums = CpuEngine(make_problem(call, X, Y)).source, np.zeros(X.shape[0])
    sink, arguments = ScaledRowSum(scale), SumArguments(0, 0, sums)
    if not isinstance(source, DenseBlocks):
        source.feed_rows(slice(0, X.shape[0]), sink)(slice(0, Y.shape[0]), arguments)
    elif len(Y) < 100:
        source.route.feed(X, Y, sink, arguments)
    else:
        tile_loop(source.route.formula, X.dtype, sink)(X, Y, source.route.param_buffer, arguments)
    return sums


@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_the_tile_loop_hands_over_each_pair_once(tile_runs, scale):
    X, Y = normal(29, 7), normal(1101, 7, seed=1)
    # The squares of these overflow, so a tile holds infinity for them, and they are recomputed.
    X[3] *= 1e200
    expected = scale * skdist.cdist(X, Y).sum(axis=1)
    np.testing.assert_allclose(row_sums(X, Y, scale=scale), expected, rtol=1e-13)
    assert tile_runs[-1] == ("direct", 29 * 1101, 1101)


@pytest.mark.parametrize(
    ("kind", "metric"),
    [
        (np.asarray, "euclidean"),
        (sparse.csr_array, "euclidean"),
        (np.asarray, lambda a, b: abs(a - b).max()),
    ],
    ids=["fed", "sparse", "function"],
)
def test_the_other_loops(kind, metric):
    X, Y = normal(2, 9, 300).clip(2) - 2
    expected = skdist.cdist(X, Y, metric).sum(axis=1)
    np.testing.assert_allclose(row_sums(kind(X), kind(Y), metric), expected, rtol=1e-13)
