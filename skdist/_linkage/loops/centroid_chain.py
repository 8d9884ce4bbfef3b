"""The nearest-neighbour chain on centroids, which looks only at short lists of candidates.

The *cost* of merging two clusters is ‖c₁ − c₂‖² / (w₁ + w₂) + v₁ + v₂, for centroids c:

- Under Ward, the weight w is 1 / (2·size) and v is 0. The cost is the squared height.
- Under average linkage, w is 1/2 and v is the mean squared distance of a cluster's rows from its
  centroid. The cost is the mean squared distance between the rows of the two clusters.

Each cluster has a list of candidates and a *horizon*: no cluster outside the list costs less. A
merge brings no cluster nearer to a third, so a horizon stays true as others merge. A union gets the
lists of both parts, and a horizon from theirs. So many merges can follow from one search. A cluster
whose best candidate lies beyond its horizon is *lost*, and needs a new search.

A cluster is *named* after one of its rows. The centroids of the live clusters fill the first
*slots* of their array, so that they can be searched as they are.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from skdist._linkage.loops.common import FLOATS, INTEGERS, PAIRS, source_digest
from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F32, F64, I32, I64, Array, Code, Pointer, Value
from skdist_kernels.cpu.search.union_loop import find_root
from skdist_kernels.cpu.sinks.rules import Rule, RuleValues

_Array = TypeVar("_Array")

_LANES = 8
"""The features that are summed side by side. The order of a sum is the same on every CPU."""

_TIE_TOLERANCE = 1e-13
"""Two costs that differ by this share tie, since rounding can leave equal ones so far apart."""

NEVER = -1
"""The ``checked_at`` of a list whose costs all have to be computed."""


class Status(IntEnum):
    """What a sweep over the clusters has found out about one of them."""

    FREE = 0
    IN_CHAIN = 1
    WAITING = 2
    """The chain from this cluster leads to a lost one."""
    LOST = 3


class Counter(IntEnum):
    """The elements of ``Clusters.counters``."""

    N_MERGES = 0
    CHAIN_LENGTH = 1
    NEXT_START = 2
    """The place in ``starts`` that a sweep has reached."""


class Clusters(NamedTuple, Generic[_Array]):
    """The state of all clusters, as NumPy's arrays or as a kernel sees them.

    The first three arrays are indexed by slot, and the next ten by name.

    Attributes
    ----------
    centroids, residuals : a centroid is the sum of the two. The residual is what rounding took
        off, so that near centroids have an accurate difference however far they are from 0.
    names : the cluster in each slot.
    slots : the slot of each cluster.
    parents : a union-find forest, which leads from an earlier name to that of its live cluster.
    sizes, variances : the number of rows, and v.
    candidates, costs : the names in a list, the cheapest first, and their costs. A list that is
        not full is padded with the cluster's own name, at an infinite cost.
    horizons : the lowest possible cost of a cluster that is not in the list.
    changed_at, checked_at : the number of merges when the cluster last grew, and when its list was
        last brought up to date.
    statuses : a ``Status``.
    chain, chain_costs : the names in the chain, and the cost from each to the one before it.
    counters : the numbers that ``Counter`` names.
    pairs, merge_costs : the two names and the cost of each merge.
    """

    centroids: _Array
    residuals: _Array
    names: _Array
    slots: _Array
    parents: _Array
    sizes: _Array
    variances: _Array
    candidates: _Array
    costs: _Array
    horizons: _Array
    changed_at: _Array
    checked_at: _Array
    statuses: _Array
    chain: _Array
    chain_costs: _Array
    counters: _Array
    pairs: _Array
    merge_costs: _Array


@dataclass(frozen=True)
class MergeCostRule(Rule):
    """Raises the squared distance of two centroids to a number that rises with their cost.

    That number is the cost times the query's ``ceiling``, without the query's own variance. The
    ceiling is the query's weight plus the largest weight of all, so nothing is lowered.
    """

    source: str = field(default_factory=source_digest)

    def query_arrays(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return {"query_weights": dtype, "ceilings": dtype}

    def reference_arrays(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return {"weights": dtype, "variances": dtype}

    def raised(self, pair: RuleValues, distance: Value) -> Value:
        factor = pair["ceilings"] / (pair["query_weights"] + pair["weights"])
        return distance * factor.at_least(1) + pair["variances"]


class _ListWriter:
    """Writes the costs of pairs of clusters, and the upkeep of their lists."""

    def __init__(self, code: Code, is_ward: bool, length: int, clusters: Clusters[Array]) -> None:
        self.code = code
        self.is_ward = is_ward
        self.clusters = clusters
        self._length = length

    @property
    def n_merges(self) -> Value:
        return self.clusters.counters.data[Counter.N_MERGES]

    def rows_of(self, name: Value) -> tuple[Pointer, Pointer]:
        """Return the addresses of a cluster's centroid and of its residual."""
        slot = self.clusters.slots.data[name]
        return self.clusters.centroids.row(slot), self.clusters.residuals.row(slot)

    def squared_distance(self, name: Value, other: Value) -> Value:
        code = self.code
        element = self.clusters.centroids.data.element
        n_features = self.clusters.centroids.shape[1]
        centroid, residual = self.rows_of(name)
        other_centroid, other_residual = self.rows_of(other)

        def squares(feature: Value, width: int) -> Value:
            coarse = centroid.load(feature, width) - other_centroid.load(feature, width)
            fine = residual.load(feature, width) - other_residual.load(feature, width)
            difference = (coarse + fine.cast(element)).cast(F64)
            return difference * difference

        n_in_vectors = n_features - n_features % _LANES
        lanes = code.variable(code.constant(0, F64, _LANES))
        with code.loop(0, n_in_vectors, _LANES) as feature:
            lanes.value = lanes.value + squares(feature, _LANES)
        total = code.variable(lanes.value.folded(lambda low, high: low + high))
        with code.loop(n_in_vectors, n_features) as feature:
            total.value = total.value + squares(feature, 1)
        return total.value

    def _cost(self, name: Value, other: Value) -> Value:
        squares = self.squared_distance(name, other)
        if self.is_ward:
            sizes = self.clusters.sizes.data
            return squares * (2 * (sizes[name] * sizes[other]) / (sizes[name] + sizes[other]))
        variances = self.clusters.variances.data
        return squares + (variances[name] + variances[other])

    def update_list(self, name: Value, *absorbed: Value) -> None:
        """Write the update of a cluster's list, which takes in that of an absorbed cluster."""
        code = self.code
        clusters = self.clusters
        owners = (name, *absorbed)
        names = code.stack(I64, len(owners) * self._length)
        costs = code.stack(F64, len(owners) * self._length)
        count = code.variable(0)
        for owner in owners:
            with code.loop(0, self._length) as place:
                listed = clusters.candidates.row(owner)[place].cast(I64)
                other = find_root(clusters.parents.data, listed)
                is_new = code.variable(other.ne(name))
                with code.loop(0, count.value) as earlier:
                    is_new.value = is_new.value & names[earlier].ne(other)
                with code.when(is_new.value):
                    cost = code.variable(clusters.costs.row(owner)[place])
                    with code.when(
                        clusters.changed_at.data[other] > clusters.checked_at.data[name]
                    ):
                        cost.value = self._cost(name, other)
                    self._insert(names, costs, count.value, other, cost.value)
                    count.value = count.value + 1

        with code.loop(count.value, self._length) as place:
            names[place] = name
            costs[place] = np.inf
        with code.loop(0, self._length) as place:
            clusters.candidates.row(name)[place] = names[place].cast(I32)
            clusters.costs.row(name)[place] = costs[place]
        if absorbed:
            with code.when(count.value > self._length):
                horizons = clusters.horizons.data
                horizons[name] = horizons[name].at_most(costs[self._length])
        clusters.checked_at.data[name] = self.n_merges

    def _insert(
        self, names: Pointer, costs: Pointer, count: Value, name: Value, cost: Value
    ) -> None:
        """Write the insertion into a sorted list of ``count`` entries."""
        place = self.code.variable(count)

        def is_too_late() -> Value:
            return (place.value > 0) & (cost < costs[(place.value - 1).at_least(0)])

        with self.code.repeat_while(is_too_late):
            names[place.value] = names[place.value - 1]
            costs[place.value] = costs[place.value - 1]
            place.value = place.value - 1
        names[place.value] = name
        costs[place.value] = cost


class _SweepWriter(_ListWriter):
    """Writes the steps of the chain."""

    def _join_centroids(self, kept: Value, absorbed: Value, share: Value) -> None:
        """Move the kept centroid by a ``share`` of the way to the absorbed one."""
        element = self.clusters.centroids.data.element
        centroid, residual = self.rows_of(kept)
        other_centroid, other_residual = self.rows_of(absorbed)
        with self.code.loop(0, self.clusters.centroids.shape[1]) as feature:
            old = centroid[feature]
            fine = (other_residual[feature] - residual[feature]).cast(element)
            difference = (other_centroid[feature] - old) + fine
            step = residual[feature].cast(element) + share.cast(element) * difference
            new = old + step
            centroid[feature] = new
            residual[feature] = (step - (new - old)).cast(F32)

    def _free_slot(self, name: Value) -> None:
        """Move the cluster in the last live slot into that of ``name``."""
        code = self.code
        clusters = self.clusters
        slot = clusters.slots.data[name]
        last_slot = clusters.names.shape[0] - 1 - self.n_merges
        with code.when(slot.ne(last_slot)):
            for rows in (clusters.centroids, clusters.residuals):
                rows.row(slot).copy_from(rows.row(last_slot), rows.shape[1])
            moved = clusters.names.data[last_slot]
            clusters.names.data[slot] = moved
            clusters.slots.data[moved] = slot

    def _merge(self, kept: Value, absorbed: Value, cost: Value, smallest_size: Value) -> None:
        clusters = self.clusters
        merge = self.n_merges
        clusters.pairs.row(merge)[0] = kept
        clusters.pairs.row(merge)[1] = absorbed
        clusters.merge_costs.data[merge] = cost

        kept_size = clusters.sizes.data[kept]
        absorbed_size = clusters.sizes.data[absorbed]
        size = kept_size + absorbed_size
        share = absorbed_size / size
        if not self.is_ward:
            variances = clusters.variances.data
            kept_share = kept_size / size
            within = kept_share * variances[kept] + share * variances[absorbed]
            between = kept_share * share * self.squared_distance(kept, absorbed)
            variances[kept] = within + between

        # This is the Lance–Williams formula for a third cluster that lies on both horizons. Ward's
        # is lowest for the smallest cluster, and that of average linkage is Ward's for a size of 0.
        third_size = smallest_size.cast(F64) if self.is_ward else cost.like(0)
        horizons = clusters.horizons.data
        total = (kept_size + third_size) * horizons[kept]
        total = total + (absorbed_size + third_size) * horizons[absorbed]
        horizons[kept] = (total - third_size * cost) / (size + third_size)

        self._join_centroids(kept, absorbed, share)
        self._free_slot(absorbed)
        clusters.sizes.data[kept] = size
        clusters.parents.data[absorbed] = kept
        clusters.counters.data[Counter.N_MERGES] = merge + 1
        clusters.changed_at.data[kept] = merge + 1
        clusters.checked_at.data[kept] = NEVER
        self.update_list(kept, absorbed)

    def _push(self, name: Value, cost: Value) -> None:
        clusters = self.clusters
        length = clusters.counters.data[Counter.CHAIN_LENGTH]
        clusters.chain.data[length] = name
        clusters.chain_costs.data[length] = cost
        clusters.statuses.data[name] = Status.IN_CHAIN
        clusters.counters.data[Counter.CHAIN_LENGTH] = length + 1

    def _pop_through(self, name: Value, status: Status) -> None:
        """Take clusters off the chain, with a new status, until ``name`` has left it."""
        clusters = self.clusters
        counters = clusters.counters.data
        statuses = clusters.statuses.data
        with self.code.repeat_while(lambda: statuses[name].eq(Status.IN_CHAIN)):
            last_place = counters[Counter.CHAIN_LENGTH] - 1
            statuses[clusters.chain.data[last_place]] = status
            counters[Counter.CHAIN_LENGTH] = last_place

    def start_chain(self, start: Value) -> None:
        """Start a chain at the cluster that a row is in, or pass the row if that leads nowhere."""
        code = self.code
        clusters = self.clusters
        name = find_root(clusters.parents.data, start)
        with code.branch(clusters.statuses.data[name].eq(Status.FREE)) as (is_free, is_not):
            with is_free:
                self._push(name, code.constant(np.nan, F64))  # NaN is lower than no cost.
            with is_not:
                counters = clusters.counters.data
                counters[Counter.NEXT_START] = counters[Counter.NEXT_START] + 1

    def step(self, smallest_size: Value) -> None:
        """Write one step, which lengthens the chain, merges its end, or gives it up."""
        code = self.code
        clusters = self.clusters
        chain = clusters.chain.data
        statuses = clusters.statuses.data
        last_place = clusters.counters.data[Counter.CHAIN_LENGTH] - 1
        last = chain[last_place]
        self.update_list(last)

        # The cluster before wins a tie. It may also be missing from the list.
        cost_back = clusters.chain_costs.data[last_place]
        best_cost = clusters.costs.row(last)[0]
        goes_back = cost_back * (1 - _TIE_TOLERANCE) <= best_cost
        best = clusters.candidates.row(last)[0].cast(I64)
        nearest = goes_back.select(chain[(last_place - 1).at_least(0)], best)
        cost = goes_back.select(cost_back, best_cost)

        horizons = clusters.horizons.data
        lowered_cost = cost * (1 - _TIE_TOLERANCE)
        is_lost = (lowered_cost > horizons[last]) | nearest.eq(last)
        # A cluster that is stuck can still merge with one that ties with the best it could find.
        lowest_possible = clusters.costs.row(nearest)[0].at_most(horizons[nearest])
        status = statuses[nearest]
        must_wait = (status >= Status.WAITING) & (lowered_cost > lowest_possible)
        with code.branch(is_lost | must_wait) as (is_stuck, is_not_stuck):
            with is_stuck:
                self._pop_through(chain[0], Status.WAITING)
                with code.when(is_lost):
                    statuses[last] = Status.LOST
            with is_not_stuck, code.branch(status.ne(Status.IN_CHAIN)) as (goes_on, is_mutual):
                with goes_on:
                    self._push(nearest, cost)
                with is_mutual:
                    # Only rounding can lead back to a cluster further up, and then the costs tie.
                    self._pop_through(nearest, Status.FREE)
                    self._merge(nearest, last, cost, smallest_size)


def _write_sweep(
    is_ward: bool,
    length: int,
    code: Code,
    starts: Array,
    smallest_size: Value,
    max_steps: Value,
    *arrays: Array,
) -> Value:
    clusters = Clusters(*arrays)
    counters = clusters.counters.data
    writer = _SweepWriter(code, is_ward, length, clusters)
    n_steps = code.variable(0)

    def is_unfinished() -> Value:
        has_merges_left = writer.n_merges < clusters.pairs.shape[0]
        return has_merges_left & (counters[Counter.NEXT_START] < starts.shape[0])

    with code.repeat_while(lambda: is_unfinished() & (n_steps.value < max_steps)):
        n_steps.value = n_steps.value + 1
        with code.branch(counters[Counter.CHAIN_LENGTH].eq(0)) as (is_empty, is_under_way):
            with is_empty:
                writer.start_chain(starts.data[counters[Counter.NEXT_START]])
            with is_under_way:
                writer.step(smallest_size)
    return is_unfinished().cast(I64)


def _write_adoption(is_ward: bool, length: int, code: Code, names: Array, *arrays: Array) -> None:
    clusters = Clusters(*arrays)
    writer = _ListWriter(code, is_ward, length, clusters)
    horizons = clusters.horizons.data
    with code.loop(0, names.shape[0]) as place:
        name = names.data[place]
        clusters.checked_at.data[name] = NEVER
        writer.update_list(name)
        # The search saw rounded centroids. Its best find is trusted, or the next sweep could stall.
        horizons[name] = horizons[name].at_least(clusters.costs.row(name)[0])


def _types(dtype: np.dtype) -> Clusters[ArrayType]:
    return Clusters(
        centroids=ArrayType(dtype, 2),
        residuals=ArrayType(np.float32, 2),
        names=INTEGERS,
        slots=INTEGERS,
        parents=INTEGERS,
        sizes=FLOATS,
        variances=FLOATS,
        candidates=ArrayType(np.int32, 2),
        costs=ArrayType(np.float64, 2),
        horizons=FLOATS,
        changed_at=INTEGERS,
        checked_at=INTEGERS,
        statuses=ArrayType(np.int8, 1),
        chain=INTEGERS,
        chain_costs=FLOATS,
        counters=INTEGERS,
        pairs=PAIRS,
        merge_costs=FLOATS,
    )


@cache
def sweep_loop(is_ward: bool, length: int, dtype: np.dtype) -> Kernel:
    """A kernel of ``(starts, smallest_size, max_steps, *Clusters)``, for lists of ``length``.

    From each of ``starts`` it makes all the merges that the lists can prove. It returns 1 if it has
    stopped after ``max_steps`` and must be called again, and otherwise 0.
    """
    body = partial(_write_sweep, is_ward, length)
    arguments = [INTEGERS, INTEGER, INTEGER, *_types(dtype)]
    return build_kernel(body, arguments, "centroid sweep", is_ward, length, source_digest())


@cache
def adoption_loop(is_ward: bool, length: int, dtype: np.dtype) -> Kernel:
    """A kernel of ``(names, *Clusters)``, which costs and sorts lists that are newly filled."""
    body = partial(_write_adoption, is_ward, length)
    arguments = [INTEGERS, *_types(dtype)]
    return build_kernel(body, arguments, "centroid lists", is_ward, length, source_digest())
