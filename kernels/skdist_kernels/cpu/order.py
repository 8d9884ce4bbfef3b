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
def each_packed(stop: Value, dealt: Value, at_once: int) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over groups of ``at_once`` neighbouring features, up to ``stop``.

    Gives the first feature, its position among the runs, and how far on each next one stands.
    """
    code, start = stop.code, stop.code.variable(0)
    with code.repeat_while(lambda: start.value < stop):
        first, is_dealt = start.value, start.value < dealt
        start.value = is_dealt.select((first + SECTION).at_most(dealt), stop)
        apart = is_dealt.select(dealt_run_length(first, dealt), 1)
        stride = is_dealt.select(LANES, at_once)
        with code.loop(0, stride, at_once) as lane:
            position = code.variable(first + lane * apart)
            with code.loop(first + lane, start.value, stride) as feature:
                yield feature, position.value, apart
                position.value = position.value + is_dealt.select(1, at_once)
