"""Estimating parameters from summaries of blocks, to the same bits on one machine or on many.

The rows are cut into blocks of a fixed height, and the summaries are merged in a fixed binary
tree. So any aligned run of 2, 4, 8, ... blocks can be summarised apart from the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skdist._inputs.operand import Operand
from skdist._utils.chunking import UNBATCHED, gen_slices

_BLOCK_VALUES = 2**16


def block_height(n_features: int) -> int:
    return max(_BLOCK_VALUES // (n_features or 1), 1)


@dataclass(frozen=True)
class ParameterFitter:
    """How a metric estimates its parameters from the data.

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
    summarise: Callable[[np.ndarray], Any]
    merge: Callable[[Any, Any], Any]
    complete: Callable[[Mapping[str, Any], Operand, Any], Mapping[str, Any]]
    check_size: Callable[[int, int], None] | None = None

    def __call__(self, operands: Sequence[Operand], params: Mapping[str, Any]) -> Mapping[str, Any]:
        """``params``, with the missing ones estimated from the stacked operands."""
        summary = None
        if self.is_needed(params, operands[0]):
            if self.check_size is not None:
                self.check_size(sum(each.n_rows for each in operands), operands[0].n_features)
            summary = self.merge_all(self.summary_of(each) for each in operands if each.n_rows)
        return self.complete(params, operands[0], summary)

    def summary_of(self, operand: Operand) -> Any:
        cuts = gen_slices(0, operand.n_rows, block_height(operand.n_features))
        blocks = (operand.read(UNBATCHED, rows)[0].astype(np.float64, order="C") for rows in cuts)
        return self.merge_all(map(self.summarise, blocks))

    def merge_all(self, summaries: Iterable[Any]) -> Any:
        """Merge neighbours in pairs, then those in pairs, holding one summary for each level."""
        pending: list[Any] = []
        # NaN and overflow are for ``complete`` to report.
        with np.errstate(all="ignore"):
            for count, summary in enumerate(summaries, 1):
                while count % 2 == 0:
                    summary, count = self.merge(pending.pop(), summary), count // 2
                pending.append(summary)
            merged = pending.pop() if pending else None
            while pending:
                merged = self.merge(pending.pop(), merged)
        return merged
