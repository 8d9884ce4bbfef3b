"""Estimating parameters from summaries of blocks, to the same bits on one machine or on many.

The rows are cut into blocks of a fixed height, and the summaries are merged in a fixed binary
tree. So any aligned run of 2, 4, 8, ... blocks can be summarised apart from the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from skdist._inputs.operand import Operand
from skdist._utils.chunking import UNBATCHED, gen_slices

Summary: TypeAlias = Any
"""What a fitter keeps of some rows. Each fitter has a record of its own for that."""

_BLOCK_VALUES = 2**16
"""The values in a block. It sets the order of the sums, and so the last bits of an estimate."""


def block_height(n_features: int) -> int:
    """Return the number of rows that are summarised together."""
    return max(_BLOCK_VALUES // max(n_features, 1), 1)


@dataclass(frozen=True)
class ParameterFitter:
    """The functions with which a metric estimates its parameters from the data.

    Attributes
    ----------
    is_needed : ``is_needed(params, operand)`` says whether any rows must be read.
    summarise : ``summarise(block)`` gives a summary of one row or more, which it may overwrite.
    merge : ``merge(first, second)`` gives the summary of the rows of both, and changes neither.
    complete : ``complete(params, operand, summary)`` gives the parameters with none missing. The
        summary is None if no row was read. Of ``operand``, it looks only at the columns.
    check_size : ``check_size(n_rows, n_features)`` raises if no such rows could give an estimate.
    """

    is_needed: Callable[[Mapping[str, Any], Operand], bool]
    summarise: Callable[[np.ndarray], Summary]
    merge: Callable[[Summary, Summary], Summary]
    complete: Callable[[Mapping[str, Any], Operand, Summary | None], Mapping[str, Any]]
    check_size: Callable[[int, int], None] | None = None

    def __call__(self, operands: Sequence[Operand], params: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return ``params``, with the missing ones estimated from the stacked operands."""
        first = operands[0]
        summary = None
        if self.is_needed(params, first):
            if self.check_size is not None:
                self.check_size(sum(operand.n_rows for operand in operands), first.n_features)
            summaries = (self.summary_of(operand) for operand in operands if operand.n_rows)
            summary = self.merge_all(summaries)
        return self.complete(params, first, summary)

    def summary_of(self, operand: Operand) -> Summary:
        """Return the summary of all rows of an operand that has no batch axes."""
        row_slices = gen_slices(0, operand.n_rows, block_height(operand.n_features))
        blocks = (operand.read(UNBATCHED, rows)[0] for rows in row_slices)
        copies = (block.astype(np.float64, order="C") for block in blocks)
        return self.merge_all(map(self.summarise, copies))

    def merge_all(self, summaries: Iterable[Summary]) -> Summary | None:
        """Merge neighbours in pairs, then those in pairs, holding one summary for each level.

        This works as a binary counter does: each trailing zero in the count of summaries so far is
        a carry, which merges two subtrees of equal size.
        """
        subtrees: list[Summary] = []
        # NaN and overflow are for ``complete`` to report.
        with np.errstate(all="ignore"):
            for count, summary in enumerate(summaries, start=1):
                while count % 2 == 0:
                    summary = self.merge(subtrees.pop(), summary)
                    count //= 2
                subtrees.append(summary)
            if not subtrees:
                return None
            merged = subtrees.pop()
            while subtrees:
                merged = self.merge(subtrees.pop(), merged)
        return merged
