"""The registry of routes, and a record of those that calls take.

A route is one way to compute a result, chosen for speed alone. The cross test draws its cases from
``RouteName``, so a new route must be listed here and must call ``note_route``.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum


class RouteName(Enum):
    """The value of each member says what the route does."""

    FAST_PATH = "a small call on plain arrays, without validation or planning"

    PAIR_LOOP = "the direct form, a few pairs at a time"
    ACROSS_ITEMS = "the direct form, with the items of a batch as paired rows"
    TILES = "the direct form in register tiles"
    TRANSPOSED_TILES = "the direct form in register tiles of the transposed block"
    GUARDED = "a guarded form, such as the expanded one"
    LATTICE = "exact integer sums of rows that lie on a lattice"
    RESCALED = "euclidean rows times a power of two that brings their squares into range"
    SPARSE = "sparse rows, through an inverted index of their columns"
    FUNCTION = "a function of two rows"
    PRECOMPUTED = "distances that the caller gave"

    EVERY_PAIR = "a search that stores every distance of a block and then selects"
    FILTERING_TILE = "a search that tests each tile against its rows' bounds"
    CODES_8 = "a search behind a prefilter of 8-bit codes"
    CODES_16 = "a search behind a prefilter of 16-bit codes"
    PROJECTED_CODES = "a search behind the codes of a projection on principal axes"
    SHARED_CODES = "a search behind codes that one call makes once for all its threads"
    SPLIT_INDEX = "a search for a few queries, whose threads each read a part of the index"
    KD_TREE = "a search in a k-d tree"
    SELF_SEARCH = "a search of wide rows among themselves, with near queries taken together"
    SELF_SEARCH_IN_TREE = "a search of rows among themselves, in the order of their k-d tree"
    LISTED = "a search that computes only the pairs which a filter allows, one at a time"
    NARROWED = "a filtered search as plain ones, among copies of the allowed rows"
    BATCHED_SEARCH = "a search of many small batch items at a time"

    FUSED_TILE = "a reduction inside the tile loop"
    CACHED_BLOCKS = "a reduction of stored blocks while they are in the cache"
    SYMMETRIC_BLOCKS = "a reduction in which each block also serves its transpose"

    CUDA_TILES = "the direct form on a GPU"
    CUDA_EXPANDED = "the expanded form on a GPU's ordinary cores"
    CUDA_SPLIT_PRODUCT = "the expanded form on a GPU's tensor cores"
    CUDA_PREFILTER = "a search on a GPU behind a prefilter on its tensor cores"


open_records: list[set[RouteName]] = []
"""The sets that are collecting routes. Code that cannot afford a call tests this list first."""


def note_route(route: RouteName) -> None:
    """Say that a route is computing part of a result. A trial on a sample does not count."""
    for record in open_records:
        record.add(route)


@contextmanager
def recorded_routes() -> Iterator[set[RouteName]]:
    """Give a set that collects the routes which any thread takes within the context."""
    record: set[RouteName] = set()
    open_records.append(record)
    try:
        yield record
    finally:
        open_records.pop()
