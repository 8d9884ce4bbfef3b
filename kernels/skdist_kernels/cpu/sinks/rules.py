"""The rules of a filter that are compiled into the sink of a search.

A sink is compiled for the rules that it has, so a search without any pays nothing for them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.llvm.ir import BOOL, Value

RuleValues = Mapping[str, Value]
"""For one pair, the element of each of a rule's arrays, under the array's name."""


@dataclass(frozen=True)
class Rule:
    """A condition on a pair, which reads one element of some arrays for each of its two rows.

    A rule may refuse a pair or raise its distance, but never lower it. So whatever rules a pair out
    by its distance, such as a tree or a prefilter, stays correct under every rule.

    A subclass is a frozen dataclass, because its ``repr`` is part of a kernel's cache key. Its
    arrays have the names of the filter's fields that hold them.
    """

    def query_arrays(self, dtype: np.dtype) -> dict[str, np.dtype]:
        """The name and dtype of each array with an element for every query."""
        return {}

    def reference_arrays(self, dtype: np.dtype) -> dict[str, np.dtype]:
        """The name and dtype of each array with an element for every reference."""
        return {}

    def arrays(self, dtype: np.dtype) -> dict[str, np.dtype]:
        """The name and dtype of all the rule's arrays, for distances of ``dtype``."""
        return self.query_arrays(dtype) | self.reference_arrays(dtype)

    def allows(self, pair: RuleValues) -> Value:
        """Whether the pair may be found."""
        code = next(iter(pair.values())).code
        return code.constant(1, BOOL)

    def raised(self, pair: RuleValues, distance: Value) -> Value:
        """The value that the pair counts with, which is at least its distance."""
        return distance


@dataclass(frozen=True)
class GroupRule(Rule):
    """Allows only the references of the query's own group, or only those of the other groups."""

    is_same: bool

    def query_arrays(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return {"query_groups": np.dtype(np.int32)}

    def reference_arrays(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return {"groups": np.dtype(np.int32)}

    def allows(self, pair: RuleValues) -> Value:
        if self.is_same:
            return pair["query_groups"].eq(pair["groups"])
        return pair["query_groups"].ne(pair["groups"])


@dataclass(frozen=True)
class FloorRule(Rule):
    """Raises a distance to the floors of its two rows, as HDBSCAN's mutual reachability does."""

    def query_arrays(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return {"query_floors": dtype}

    def reference_arrays(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return {"floors": dtype}

    def raised(self, pair: RuleValues, distance: Value) -> Value:
        floor = pair["query_floors"].at_least(pair["floors"])
        return distance.at_least(floor)


SAME_GROUP = GroupRule(is_same=True)
OTHER_GROUPS = GroupRule(is_same=False)
FLOORS = FloorRule()

ALL_COLUMNS = np.empty(0, bool)
"""The value of ``allowed`` that allows every column."""


class SinkFilter(NamedTuple):
    """A filter in the form that the sink of a search takes.

    Attributes
    ----------
    skip_self : whether row i may not find column i.
    allowed : a bool for each column of the whole matrix, or ``ALL_COLUMNS``.
    rules : the rules for which the sink is compiled.
    arrays : the contiguous arrays that those rules read, by name.
    """

    skip_self: bool = False
    allowed: np.ndarray = ALL_COLUMNS
    rules: tuple[Rule, ...] = ()
    arrays: Mapping[str, np.ndarray] = {}


NO_FILTER = SinkFilter()
