"""The one order in which the terms of a pair are added, so that all routes give the same bits.

The features are interleaved over ``LANES`` running sums, as in a vector loop along one
row. After ``Reducer.max_run`` terms each, the sums are added to the total, first lane
first. What is left over, or all of a short row, forms one last sum::

    features   0 1 2 3 4 5 6 7 8 9 ... 63 | 64 65 66
    runs       (0 8 ... 56) (1 9 ... 57) ... (7 15 ... 63) (64 65 66)

A tile has pairs in its lanes, not features. It follows the order by packing run after run.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from skdist_kernels.cpu.llvm.ir import Value
from skdist_kernels.cpu.llvm.render import Reducer

LANES = 8
"""The number of running sums. It is the same on every CPU, whatever the width of its vectors."""
MIN_INTERLEAVED_FEATURES = 64
"""Shorter rows are summed in turn, as a tile would spend its time merging their short runs."""
SECTION = LANES * Reducer.max_run
"""The features that fill all the running sums once."""


class Place(NamedTuple):
    """Where some neighbouring features stand among the runs.

    Attributes
    ----------
    feature : the first of them.
    position : its place in the order of the runs.
    spacing : how much further on each next one stands.
    """

    feature: Value
    position: Value
    spacing: Value | int


def n_interleaved(n_features: Value) -> Value:
    """Return how many leading features are interleaved over the lanes."""
    return (n_features < MIN_INTERLEAVED_FEATURES).select(0, n_features & -LANES)


def interleaved_run_length(position: Value, interleaved: Value) -> Value:
    """Return the length of the runs in the interleaved section that holds ``position``."""
    return (interleaved - (position & -SECTION)).at_most(SECTION) // LANES


@contextmanager
def each_interleaved(interleaved: Value, at_once: int) -> Iterator[Place]:
    """Write a loop over the ``interleaved`` features, in groups of ``at_once`` neighbours."""
    code = interleaved.code
    with code.loop(0, interleaved, SECTION) as first, code.loop(0, LANES, at_once) as lane:
        run_length = interleaved_run_length(first, interleaved)
        with code.loop(0, run_length) as step:
            yield Place(
                feature=first + lane + step * LANES,
                position=first + lane * run_length + step,
                spacing=run_length,
            )
