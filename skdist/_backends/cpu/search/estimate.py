"""What a search wants, in the terms that the choice of its structure needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skdist._costs import costs
from skdist._utils.chunking import sample_rows
from skdist._utils.options import Options
from skdist_kernels.cpu.sinks.rules import NO_FILTER
from skdist_kernels.cpu.sinks.selections import (
    NEAREST,
    Counting,
    CountingArguments,
    NearestArguments,
    Selection,
    Within,
    WithinArguments,
)

SinkArguments = NearestArguments | WithinArguments | CountingArguments

_SAMPLED_RADII = 16


def keeps_many(n_references: int, k: int) -> bool:
    """Whether a search keeps so large a share of the references that a bound would not pay."""
    table = costs().search
    return n_references < max(table.filtered_rows_per_neighbor * k, table.min_filtered_rows)


def max_stored_pairs(options: Options, dtype: np.dtype) -> int:
    """How many distances each thread may hold at a time, in a search that stores them all."""
    table = costs().search
    n_bytes = int(options.budget * table.stored_budget_share)
    n_bytes = min(max(n_bytes, table.min_stored_bytes), table.max_stored_bytes)
    return n_bytes // dtype.itemsize


def selection_ns(k: int, n_references: int) -> float:
    """About the time to keep one query's k nearest, if no tree brings the nearest first."""
    table = costs().search
    insertion_ns = table.insertion_ns + min(k, NEAREST.MAX_SORTED) * table.list_entry_ns
    if keeps_many(n_references, k):
        # A bound from the stored row lets hardly more than k columns into the list.
        return k * insertion_ns + n_references * table.selection_pair_ns
    # In random order, k·ln(m / k) of m columns enter the list. A bound that lags lets in as many
    # again.
    n_insertions = 2 * k * math.log(max(n_references / k, 1))
    return n_insertions * insertion_ns


class SearchEstimate(NamedTuple):
    """A stand-in for a search, with which a structure can be costed and tried.

    Attributes
    ----------
    k : the length of a query's list, or 0 for a radius search.
    selection_ns : about the time to fill one such list without a tree.
    trial_sink : the search's kind of sink, without its filter.
    trial_arguments : gives that sink's arguments for so many queries, whose results are dropped.
    radius : the typical radius of a radius search, or else None.
    """

    k: int
    selection_ns: float
    trial_sink: Selection
    trial_arguments: Callable[[int], SinkArguments]
    radius: float | None = None

    @classmethod
    def of_nearest(cls, k: int, n_references: int, dtype: np.dtype) -> SearchEstimate:
        def trial_arguments(n_queries: int) -> NearestArguments:
            distances, indices = NEAREST.new_lists(n_queries, k, dtype)
            return NEAREST.arguments(NO_FILTER, distances, indices)

        return cls(
            k=k,
            selection_ns=selection_ns(k, n_references),
            trial_sink=NEAREST,
            trial_arguments=trial_arguments,
        )

    @classmethod
    def of_radii(cls, radii: np.ndarray, sink: Within | Counting) -> SearchEstimate:
        """The estimate for a search whose ``sink`` has no rules. Its trial has a typical radius."""
        sample = np.sort(radii[sample_rows(len(radii), _SAMPLED_RADII)])
        median = sample[len(sample) // 2, None]

        def trial_arguments(n_queries: int) -> SinkArguments:
            if isinstance(sink, Counting):
                return sink.arguments(NO_FILTER, median, np.zeros(n_queries, np.int64))
            pairs, values = sink.new_lists(0, radii.dtype)
            return sink.arguments(NO_FILTER, median, pairs, values)

        return cls(
            k=0,
            selection_ns=0,
            trial_sink=sink,
            trial_arguments=trial_arguments,
            radius=float(median[0]),
        )
