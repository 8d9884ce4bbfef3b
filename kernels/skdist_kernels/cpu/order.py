"""The one order in which the terms of a pair are added, so that all routes give the same bits.

The features are dealt out to ``LANES`` running sums, as a vector loop along one row does by
nature. After ``Reducer.longest_run`` terms each, the sums are added to the total, first lane
first. What is left over, or all of a short row, forms one last sum::

    features   0 1 2 3 4 5 6 7 8 9 ... 63 | 64 65 66
    runs       (0 8 ... 56) (1 9 ... 57) ... (7 15 ... 63) (64 65 66)

A tile has pairs in its lanes, not features. It follows the order by packing run after run.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from skdist_kernels.cpu.ir import Value
from skdist_kernels.cpu.render import Reducer

LANES = 8
SHORTEST_DEALT_ROW = 64  # Shorter runs would make a tile spend its time merging them.
SECTION = LANES * Reducer.longest_run


def n_dealt(n_features: Value) -> Value:
    """How many leading features are dealt out to the lanes."""
    return (n_features < SHORTEST_DEALT_ROW).select(0, n_features & -LANES)


def dealt_run_length(position: Value, dealt: Value) -> Value:
    """The length of the runs in the section that holds ``position``, which is below ``dealt``."""
    return (dealt - (position & -SECTION)).at_most(SECTION) // LANES


@contextmanager
def each_dealt(dealt: Value, at_once: int) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the ``dealt`` features, in groups of ``at_once`` neighbours.

    Gives the first feature, its position among the runs, and how far on each next one stands.
    """
    code = dealt.code
    with code.loop(0, dealt, SECTION) as first, code.loop(0, LANES, at_once) as lane:
        apart = dealt_run_length(first, dealt)
        with code.loop(0, apart) as step:
            yield first + lane + step * LANES, first + lane * apart + step, apart
