"""The one place that chooses the structure of a search.

:func:`plan_search` takes the first of these that applies:

1. Sparse rows, functions of two rows and precomputed distances come from their source's own blocks.
2. Fitted references have an index, once that has paid for itself. :func:`best_segment` gives each
   of its segments a k-d tree, codes or nothing.
3. A filter that leaves each query few references has those listed, and no others computed. That
   goes for each segment of an index too.
4. Many queries pay for one segment of their own: a k-d tree, or the codes that a trial chooses.
   Failing those, many threads share one segment of plain codes, and so do long lists of wide rows.
5. Otherwise segments are built a block at a time: codes if there are enough queries to pay for
   encoding, and else none. A direct scan then takes the filtering tile, or stores every pair.

Every structure has the same way out. A scan counts its work, and once that exceeds the cost of a
direct scan by ``give_up_factor``, it scans the rest directly.

No choice changes a result.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from skdist._backends.cpu.blocks import Workload, threads_for
from skdist._backends.cpu.routes.direct import DirectRoute
from skdist._backends.cpu.search.code_trial import best_quantizer
from skdist._backends.cpu.search.estimate import SearchEstimate, SinkArguments, keeps_many
from skdist._backends.cpu.search.index import Index
from skdist._backends.cpu.search.kd_tree import (
    FittedTreeSegment,
    TreeSegment,
    building_ns,
    may_have_tree,
    tree_of,
)
from skdist._backends.cpu.search.listed import listed_if_faster
from skdist._backends.cpu.search.prefilter import BoundScan, QuantizedSegment
from skdist._backends.cpu.search.projection import Cube
from skdist._backends.cpu.search.quantizer import ScalarQuantizer, code_types
from skdist._backends.cpu.search.segments import BoundReferences, Segment
from skdist._backends.cpu.search.shared_codes import SharedCodes
from skdist._backends.cpu.sources.base import BlockSource
from skdist._backends.cpu.sources.dense import DenseBlocks
from skdist._core.binding import Binding
from skdist._core.filters import Filter
from skdist._core.problem import Problem
from skdist._core.references import PreparedReferences
from skdist._costs import costs
from skdist._utils.chunking import UNBATCHED, sample_rows
from skdist._utils.threads import Progress
from skdist_kernels.cpu.llvm.small_integers import CodeType
from skdist_kernels.cpu.search.codes import WORD_BYTES
from skdist_kernels.cpu.sinks.selections import Nearest, Selection

Offer = Callable[[slice, SinkArguments, Progress], None]
"""Offers the pairs of some queries with a block of references to a sink with these arguments."""


class SearchPlan:
    """A way to bring a sink the pairs that it might keep. This one takes a source's own blocks.

    Attributes
    ----------
    workload : the time and the memory that the plan's blocks take.
    is_indexed : whether structures that rule pairs out already hold all the references.
    """

    is_indexed = False

    def __init__(self, source: BlockSource, estimate: SearchEstimate) -> None:
        self._source = source
        self.estimate = estimate
        self.workload: Workload = source

    def start(self, rows: slice, sink: Selection) -> Offer:
        """Get some queries ready. If the workload ``holds_columns``, offer them all at once."""
        feed = self._source.feed_rows(rows, sink)
        return lambda columns, arguments, progress: feed(columns, arguments)


class IndexedPlan(SearchPlan):
    """Searches segments that were built beforehand, and hold all the references between them."""

    is_indexed = True

    def __init__(
        self, source: DenseBlocks, estimate: SearchEstimate, segments: list[Segment]
    ) -> None:
        super().__init__(source, estimate)
        self._dense = source
        self.segments = segments
        query_ns = sum(segment.pair_ns * segment.n_rows for segment in segments)
        self.workload = Workload()
        self.workload.pair_ns = query_ns / source.y.n_rows
        self.workload.row_ns = source.row_ns
        self.workload.row_bytes = source.row_bytes
        self.workload.holds_columns = True

    def start(self, rows: slice, sink: Selection) -> Offer:
        x = _prepared_queries(self._dense, rows)

        def offer(columns: slice, arguments: SinkArguments, progress: Progress) -> None:
            for segment in self.segments:
                segment.scan(x, sink, arguments, self.estimate.k, progress)

        return offer


def _usable_codes(source: DenseBlocks) -> list[CodeType]:
    """The codes that a search without an index may use."""
    if source.problem.options.method == "direct":
        return []
    return code_types(source.metric, source.prepare.width)


def unindexed_pair_ns(source: BlockSource) -> float:
    """About the time of a pair in a large search that has no tree and no index."""
    if not isinstance(source, DenseBlocks):
        return source.pair_ns
    table = costs().search
    share = table.coded_pair_share if _usable_codes(source) else table.tile_pair_share
    return source.pair_ns * share


class _Coding(NamedTuple):
    """What the segments of all blocks share, if they have one type of codes."""

    quantizer: ScalarQuantizer
    scans: dict[Hashable, BoundScan]


class BlockwisePlan(SearchPlan):
    """Searches dense references in segments that are built a block at a time, and not kept.

    It starts with the coarsest codes. If those let too much pass, all threads go on with the next
    finer ones, and in the end with none.
    """

    def __init__(self, source: DenseBlocks, estimate: SearchEstimate) -> None:
        super().__init__(source, estimate)
        self._dense = source
        self.references = BoundReferences(source.problem.binding, source.y, source.prepare)
        self.whole = Segment(self.references, slice(0, source.y.n_rows))
        self._codings: dict[CodeType, _Coding] = {}
        self._code_types = _usable_codes(source)

    @property
    def query_ns(self) -> float:
        """About the time for one query among many."""
        return self.whole.n_rows * unindexed_pair_ns(self._dense) + self.estimate.selection_ns

    def pays_to_encode(self, n_queries: int) -> bool:
        """Say whether so many queries gain more from codes than encoding the references takes."""
        table = costs().search
        n_needed = table.min_coded_queries
        n_needed += table.narrow_coded_values / self.references.width
        n_needed += table.coded_setup_pairs / max(self.whole.n_rows, 1)
        return n_queries >= n_needed

    def start(self, rows: slice, sink: Selection) -> Offer:
        x = _prepared_queries(self._dense, rows)
        k = self.estimate.k
        bounds_pay = not keeps_many(self.whole.n_rows, k)
        may_encode = bounds_pay and self.pays_to_encode(len(x))
        needs_bound = bounds_pay and len(x) >= costs().search.min_tile_queries

        def offer(columns: slice, arguments: SinkArguments, progress: Progress) -> None:
            nonlocal needs_bound
            y = self.references.rows(columns)
            types_left = self._code_types if may_encode else []
            # Codes shuffle the rows within a block, but blocks come in the data's own order.
            is_all_shuffled = bool(types_left) and len(y) == self.whole.n_rows
            if needs_bound and not is_all_shuffled:
                self._give_first_bound(x, sink, arguments)
            needs_bound = False
            if not types_left:
                self.references.offer(x, y, sink, arguments, k)
                return

            code_type, *finer_types = types_left
            segment = self._encode(code_type, columns, y)
            if finer_types:
                segment.expect_finer_codes()
            segment.scan(x, sink, sink.shift_columns(arguments, -columns.start), k, progress)
            if segment.has_given_up:
                self._code_types = finer_types

        return offer

    def _give_first_bound(self, x: np.ndarray, sink: Selection, arguments: SinkArguments) -> None:
        """Bound lists of the nearest by a sample, if the references draw ever nearer in turn."""
        if isinstance(sink, Nearest) and self.whole.drifts:
            self.whole.bound_by_sample(x, sink, arguments)  # type: ignore[arg-type]

    def cube(self) -> Cube:
        """Return the cube that the grid of the codes fills, from a small sample of references."""
        return Cube.around(self.whole.sample(costs().search.grid_sample_rows))

    def _encode(self, code_type: CodeType, columns: slice, y: np.ndarray) -> QuantizedSegment:
        coding = self._codings.get(code_type)
        if coding is None:
            quantizer = ScalarQuantizer(code_type, self.references.dtype, self.cube())
            coding = self._codings.setdefault(code_type, _Coding(quantizer, scans={}))
        return QuantizedSegment(
            self.references, columns, coding.quantizer, prepared=y, scans=coding.scans
        )


def _prepared_queries(source: DenseBlocks, rows: slice) -> np.ndarray:
    return source.prepare(source.x, UNBATCHED, rows)[0]


def _with_best_codes(
    plain: Segment, n_queries: int | None = None, radius: float | None = None
) -> QuantizedSegment | None:
    """Encode a segment by the quantizer that a trial chooses, if any beats a direct scan."""
    references = plain.references
    quantizer = best_quantizer(plain, n_queries, radius)
    if quantizer is None:
        return None
    n_threads = threads_for(plain.n_rows * references.route.row_ns, references.options.n_jobs)
    return QuantizedSegment(references, plain.span, quantizer, n_threads)


def best_segment(references: BoundReferences, span: slice) -> Segment:
    """Build the segment that is fastest for some fitted rows: a tree, codes, or a plain one."""
    table = costs().search
    plain = Segment(references, span)
    tree = None
    if may_have_tree(references, plain.n_rows):
        tree = tree_of(references, span, table.fitted_tree_copies, FittedTreeSegment)
    if tree is not None:
        estimate = SearchEstimate.of_nearest(table.trial_neighbors, plain.n_rows, references.dtype)
        scan_ns = plain.n_rows * plain.pair_ns * table.fitted_scan_share + estimate.selection_ns
        if tree.is_faster_than(scan_ns, plain.sample(table.trial_queries), estimate):
            return tree
    return _with_best_codes(plain) or plain


def index_of(binding: Binding, prepared: PreparedReferences) -> Index:
    """The index that is kept with fitted references. It may not be built yet."""
    key = Index, binding.context
    index = prepared.derived.get(key)
    if index is None:
        prepare = binding.derive(DirectRoute).prepare.centred_on(prepared.first)
        references = BoundReferences(binding, prepared.operand, prepare)
        index = prepared.derived.setdefault(key, Index(references, best_segment, prepared.is_eager))
    return index


def _tree_for_one_call(
    source: DenseBlocks, scan: BlockwisePlan, pair_filter: Filter
) -> TreeSegment | None:
    """Build a tree if it fits the budget and may pay, and return it if it beats the ``scan``."""
    table = costs().search
    references = scan.references
    estimate = scan.estimate
    n, m = source.x.n_rows, source.y.n_rows
    if n * m < table.min_tree_pairs or not may_have_tree(references, m):
        return None
    # While it is built, the tree needs the prepared rows and their copy in its own order.
    n_bytes = m * (source.row_bytes + 2 * source.route.row_bytes)
    if n_bytes > source.problem.options.budget * table.tree_budget_share:
        return None
    is_sure = references.width <= table.sure_tree_features
    payoff = table.sure_tree_payoff_factor if is_sure else table.unsure_tree_payoff_factor
    if n * scan.query_ns < payoff * building_ns(references, m):
        return None

    # A query needs k copies of a row, and one more if it skips itself. A radius search needs all
    # copies, and so does a filter, which may refuse any number of them.
    needs_all_copies = estimate.k == 0 or pair_filter.excludes_any
    tree = tree_of(references, slice(0, m), max_copies=0 if needs_all_copies else estimate.k + 1)
    if tree is None:
        return None
    queries = _prepared_queries(source, sample_rows(n, table.tree_trial_queries))
    return tree if tree.is_faster_than(scan.query_ns, queries, estimate) else None


def _codes_for_one_call(source: DenseBlocks, scan: BlockwisePlan) -> QuantizedSegment | None:
    """Encode all the references by the best codes, if those fit the budget and the trial pays."""
    table = costs().search
    references = scan.references
    n, m = source.x.n_rows, source.y.n_rows
    if not _usable_codes(source) or references.stored_distance is None:
        return None
    # A code takes up to two bytes for each feature, and the trial has some copies of its sample.
    width = references.width
    n_bytes = (2 * m + table.trial_rows * table.trial_value_bytes) * width
    if n_bytes > source.problem.options.budget * table.tree_budget_share:
        return None
    trial_ns = table.code_trial_ns + width * width * table.code_trial_square_ns
    building_ns = trial_ns + m * width * table.projected_value_ns
    if n * scan.query_ns < table.own_codes_payoff_factor * building_ns:
        return None
    return _with_best_codes(scan.whole, n, scan.estimate.radius)


def _sharing_pays(scan: BlockwisePlan, n_queries: int, n_threads: int) -> bool:
    """Say whether codes of all the references are faster than the blocks of the ``scan``."""
    table = costs().search
    m, k = scan.whole.n_rows, scan.estimate.k
    # Each thread reads all the codes, so it needs enough queries to pay for that.
    if not scan.pays_to_encode(n_queries) or n_queries < n_threads * table.min_sharing_queries:
        return False
    if not keeps_many(m, k):
        return n_threads >= table.min_sharing_threads
    # The scan would compute every pair, and the wider the rows, the longer that takes.
    is_wide = scan.references.route.row_bytes >= table.wide_row_bytes
    return is_wide and not keeps_many(m, k // table.wide_list_factor)


def _shared_codes(source: DenseBlocks, scan: BlockwisePlan) -> SharedCodes | None:
    """Encode all the references at once with no trial, if that pays and they fit the budget."""
    table = costs().search
    references = scan.references
    options = source.problem.options
    n, m = source.x.n_rows, source.y.n_rows
    usable = _usable_codes(source)
    if not usable or references.stored_distance is None:
        return None
    n_threads = threads_for(n * scan.query_ns, options.n_jobs)
    if not _sharing_pays(scan, n, n_threads):
        return None
    row_bytes = sum(WORD_BYTES * (1 + each.n_words(references.width)) for each in usable)
    if m * row_bytes > options.budget * table.tree_budget_share:
        return None
    return SharedCodes(references, usable, scan.cube(), n_threads)


def _own_segment(source: DenseBlocks, scan: BlockwisePlan, pair_filter: Filter) -> Segment | None:
    """The segment that pays for itself within this call, if any does."""
    # Searches that share their structures all take that of the first, or none.
    shared = source.problem.shared_structures
    kept = {} if shared is None else shared
    if Segment not in kept:
        tree = _tree_for_one_call(source, scan, pair_filter)
        kept[Segment] = tree or _codes_for_one_call(source, scan) or _shared_codes(source, scan)
    return kept[Segment]


def _fitted_index(source: BlockSource) -> Index | None:
    """The index of the source's references, built or not, if they are fitted."""
    if not isinstance(source, DenseBlocks):
        return None
    prepared = source.problem.prepared
    # A metric that encodes its operands has other references for each set of queries.
    if prepared is None or source.y is not prepared.operand:
        return None
    return index_of(source.problem.binding, prepared)


def segment_for(segment: Segment, pair_filter: Filter, k: int, n_queries: int) -> Segment:
    """A built segment in the form that is fastest for one search."""
    if pair_filter.is_narrowing:
        listed = listed_if_faster(segment, pair_filter, n_queries)
        if listed is not None:
            return listed
    return segment.for_search(pair_filter, k, n_queries)


def filtered_search_ns(source: BlockSource, problem: Problem, pair_filter: Filter) -> float:
    """About the time of a filtered search among all the references, with what is already built."""
    n, m = problem.n_rows, problem.n_columns
    scan_ns = n * m * unindexed_pair_ns(source) + m * source.row_ns
    if not isinstance(source, DenseBlocks):
        return scan_ns
    index = _fitted_index(source)
    if index is None or not index.segments:
        references = BoundReferences(problem.binding, source.y, source.prepare)
        listed = listed_if_faster(Segment(references, slice(0, m)), pair_filter, n)
        return scan_ns if listed is None else min(scan_ns, n * m * listed.pair_ns)

    share = pair_filter.allowed_share(n)
    query_ns = 0.0
    for segment in index.segments:
        listed = listed_if_faster(segment, pair_filter, n)
        if listed is None:
            query_ns += segment.filtered_query_ns(share, n)
        else:
            query_ns += listed.pair_ns * listed.n_rows
    return n * query_ns


def plan_scan(source: BlockSource, estimate: SearchEstimate) -> SearchPlan:
    """The plan that keeps no structure, and so can search any block of the matrix."""
    if isinstance(source, DenseBlocks):
        return BlockwisePlan(source, estimate)
    return SearchPlan(source, estimate)


def plan_search(source: BlockSource, estimate: SearchEstimate, pair_filter: Filter) -> SearchPlan:
    """Choose how to search the references of a source, by the rule at the top of this module."""
    if not isinstance(source, DenseBlocks):
        return SearchPlan(source, estimate)

    scan = BlockwisePlan(source, estimate)
    n_queries = source.x.n_rows
    index = _fitted_index(source)
    if index is not None and index.build_if_amortized(n_queries):
        built = index.segments
    else:
        listed = None
        if pair_filter.is_narrowing:
            listed = listed_if_faster(scan.whole, pair_filter, n_queries)
        if listed is not None:
            return IndexedPlan(source, estimate, [listed])
        own = _own_segment(source, scan, pair_filter)
        built = [scan.whole if own is None else own]

    segments = [segment_for(each, pair_filter, estimate.k, n_queries) for each in built]
    # Where the largest segment rules little out, plain blocks have better ways to share the work.
    if not segments[0].has_structure:
        return scan
    is_long_list = keeps_many(source.y.n_rows, estimate.k // costs().search.long_list_factor)
    if is_long_list and isinstance(segments[0], QuantizedSegment):
        return scan
    return IndexedPlan(source, estimate, segments)
