"""The one record that says which pairs a search may find.

To add a filter, give ``Filter`` a field for each of its arrays, write a ``Rule`` for the sink in
``skdist_kernels.cpu.sinks.rules``, and list that in ``Filter.rules``. The structures of a search,
batches and Dask need no edit: they cut and pass on the arrays that the rules name. The CUDA engine
hands a rule that its kernels do not know to the CPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from skdist._utils.chunking import Items, of_items
from skdist._utils.options import FLOAT64
from skdist_kernels.cpu.sinks.rules import (
    ALL_COLUMNS,
    FLOORS,
    NO_FILTER,
    OTHER_GROUPS,
    SAME_GROUP,
    Rule,
    SinkFilter,
)
from skdist_kernels.lazy import cached_property

_GROUP_RULES = {"same": SAME_GROUP, "other": OTHER_GROUPS}


class _NamedArray(NamedTuple):
    """One of a filter's arrays, whose last axis runs over the queries or over the references."""

    name: str
    values: np.ndarray
    is_for_queries: bool


@dataclass(frozen=True, eq=False)
class Filter:
    """The pairs of a query and a reference that a search is allowed to find.

    The arrays are on the host. Each may have leading axes, which broadcast against the batch.

    Attributes
    ----------
    skip_self : bool
        Whether query i may not find reference i.
    allowed : bool array of shape (..., n_references) or None
        Whether each reference may be found. None allows them all.
    among : {"same", "other"} or None
        Whether a query finds only the references of its own group, or only the rest.
    query_groups, groups : integer arrays of shape (..., n_queries) and (..., n_references)
        The group of each query and of each reference, counted from 0. ``among`` needs both.
    query_floors, floors : float arrays of shape (..., n_queries) and (..., n_references)
        If given, a pair counts with the largest of its distance and its two floors.
    has_fitted_groups : bool
        Whether ``groups`` are an estimator's own, which never change. What a search derives from
        them may then be kept with the index.
    """

    skip_self: bool = False
    allowed: np.ndarray | None = None
    among: Literal["same", "other"] | None = None
    query_groups: np.ndarray | None = None
    groups: np.ndarray | None = None
    query_floors: np.ndarray | None = None
    floors: np.ndarray | None = None
    has_fitted_groups: bool = False

    def __getstate__(self) -> dict[str, Any]:
        # Dask names its tasks by their pickles, which must not depend on what has been cached.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def derived(self) -> dict[object, Any]:
        """What searches have derived from the arrays, for as long as this filter is in use."""
        return {}

    @cached_property
    def n_allowed(self) -> int:
        """The number of true values in ``allowed``, which must be given and have no batch."""
        assert self.allowed is not None
        return int(np.count_nonzero(self.allowed))

    @cached_property
    def is_narrowing(self) -> bool:
        """Whether the filter may leave a query only a small share of the references."""
        return self.allowed is not None or self.among == "same"

    def allowed_share(self, n_queries: int) -> float:
        """About the share of the pairs that such a filter allows. It must have no batch."""
        share = 1.0 if self.allowed is None else self.n_allowed / len(self.allowed)
        if self.among == "same":
            assert self.groups is not None
            n_pairs = self._in_own_group(self.groups).sum()
            share *= n_pairs / (n_queries * len(self.groups))
        return float(share)

    def _in_own_group(self, groups: np.ndarray) -> np.ndarray:
        """Count for each query how many of these groups are its own."""
        assert self.query_groups is not None
        n_groups = int(self.query_groups.max(initial=0)) + 1
        return np.bincount(groups, minlength=n_groups)[self.query_groups]

    @cached_property
    def rules(self) -> tuple[Rule, ...]:
        """The rules to compile into the sink. Every sink applies ``skip_self`` and ``allowed``."""
        rules: tuple[Rule, ...] = ()
        if self.among is not None:
            rules += (_GROUP_RULES[self.among],)
        if self.floors is not None:
            rules += (FLOORS,)
        return rules

    @cached_property
    def excludes_any(self) -> bool:
        """Whether the filter does more than ``skip_self``, so that near rows may not be found."""
        return self.allowed is not None or bool(self.rules)

    @property
    def varies_by_item(self) -> bool:
        """Whether the items of a batch have arrays of their own."""
        return any(array.values.ndim > 1 for array in self._arrays())

    def _arrays(self) -> Iterator[_NamedArray]:
        if self.allowed is not None:
            yield _NamedArray("allowed", self.allowed, is_for_queries=False)
        for rule in self.rules:
            # Only the names matter here, so any dtype will do.
            for name in rule.query_arrays(FLOAT64):
                yield _NamedArray(name, getattr(self, name), is_for_queries=True)
            for name in rule.reference_arrays(FLOAT64):
                yield _NamedArray(name, getattr(self, name), is_for_queries=False)

    def check_shapes(self, batch: tuple[int, ...], n_queries: int, n_references: int) -> None:
        """Raise ValueError if an array has the wrong shape, which no kernel would notice."""
        # Those of the references come first, since one array may serve the queries too.
        for array in sorted(self._arrays(), key=lambda array: array.is_for_queries):
            size = n_queries if array.is_for_queries else n_references
            shape = array.values.shape
            if shape[-1:] != (size,) or not _broadcasts_to(shape[:-1], batch):
                rows = "queries" if array.is_for_queries else "references"
                in_batch = f", for all items or for each in the batch {batch}" if batch else ""
                raise ValueError(
                    f"{array.name} must have one value for each of the {size} {rows}{in_batch}, "
                    f"got shape {shape}."
                )

    def for_picked(
        self, rows: slice | np.ndarray, columns: slice | np.ndarray, skip_self: bool
    ) -> Self:
        """The filter for some queries and references, among which ``skip_self`` is as given."""
        changes: dict[str, Any] = {
            array.name: array.values[..., rows if array.is_for_queries else columns]
            for array in self._arrays()
        }
        if self.query_groups is self.groups and skip_self and "groups" in changes:
            changes["query_groups"] = changes["groups"]
        return replace(self, skip_self=skip_self, has_fitted_groups=False, **changes)

    def for_block(self, rows: slice, columns: slice) -> Self:
        """The filter for a problem that has only these queries and references.

        Under ``skip_self`` the two slices must be equal or disjoint, as they are when the rows and
        the columns of a square matrix are cut alike.
        """
        return self.for_picked(rows, columns, self.skip_self and rows == columns)

    def for_item(self, index: Items) -> Self:
        """The filter for one item of the batch."""
        changes = {array.name: of_items(array.values, 1, index) for array in self._arrays()}
        return replace(self, **changes) if changes else self  # type: ignore[arg-type]

    def for_sink(self, dtype: np.dtype) -> SinkFilter:
        """The filter as a kernel reads it, for distances of ``dtype``. It must have no batch."""
        if self is ALL_PAIRS:  # A lone query takes microseconds, and most have no filter.
            return NO_FILTER
        rules = self.rules
        arrays = {}
        for rule in rules:
            for name, own_dtype in rule.arrays(dtype).items():
                arrays[name] = np.ascontiguousarray(getattr(self, name), own_dtype)
        allowed = ALL_COLUMNS if self.allowed is None else np.ascontiguousarray(self.allowed, bool)
        return SinkFilter(skip_self=self.skip_self, allowed=allowed, rules=rules, arrays=arrays)

    def fewest_allowed(self, batch: tuple[int, ...], n_references: int) -> int:
        """The number of references that are left to the query which may find the fewest."""
        if self.varies_by_item:
            items = (self.for_item(index) for index in np.ndindex(batch))
            return min(
                (item.fewest_allowed((), n_references) for item in items), default=n_references
            )
        if not self.excludes_any:
            return n_references - 1 if self.skip_self else n_references

        allowed = np.ones(n_references, bool) if self.allowed is None else self.allowed
        counts = np.asarray(np.count_nonzero(allowed))
        finds_itself = allowed
        if self.among is not None:
            assert self.groups is not None and self.query_groups is not None
            in_own_group = self._in_own_group(self.groups[allowed])
            counts = in_own_group if self.among == "same" else counts - in_own_group
            if self.skip_self:
                is_in_own_group = self.query_groups == self.groups
                finds_itself = allowed & (is_in_own_group == (self.among == "same"))
        if self.skip_self:
            counts = counts - finds_itself.astype(np.int64)
        return int(np.min(counts, initial=n_references))


def _broadcasts_to(shape: tuple[int, ...], batch: tuple[int, ...]) -> bool:
    fits = [size in (1, wanted) for size, wanted in zip(reversed(shape), reversed(batch))]
    return len(shape) <= len(batch) and all(fits)


ALL_PAIRS = Filter()
SKIP_SELF = Filter(skip_self=True)
