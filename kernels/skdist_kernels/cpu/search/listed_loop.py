"""The loop that computes, for each query, the references in a list of its own and no others."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.llvm.arguments import Argument, ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import Array, Code, Value
from skdist_kernels.cpu.search.stored_rows import StoredDistance, prefetch_row
from skdist_kernels.cpu.sinks.selections import Selection
from skdist_kernels.formula import Parameters
from skdist_kernels.lazy import bounded_cache

_ROWS_AHEAD = 4
"""The references of a list are scattered, so each is asked for this many places ahead."""


class ListedArguments(NamedTuple):
    """The kernel's arguments, before those of the sink.

    Attributes
    ----------
    x, rows : the prepared queries, and the stored references.
    columns : the lists, end to end, as indices into ``rows``.
    runs : where each query's list starts in ``columns``, and where it ends. One row serves all.
    param_buffer : the values of ``Parameters(distance.roots)``.
    scratch : the result of ``new_scratch``.
    """

    x: Argument
    rows: Argument
    columns: Argument
    runs: Argument
    param_buffer: Argument
    scratch: Argument


@bounded_cache
def listed_loop(distance: StoredDistance, sink: Selection) -> Kernel:
    """Return the kernel for one metric, stored form and sink."""
    parameters = Parameters(distance.roots)
    own_types = ListedArguments(
        x=ArrayType(distance.dtype, 2),
        rows=ArrayType(distance.stored.storage, 2),
        columns=ArrayType(np.int64, 1),
        runs=ArrayType(np.int64, 2),
        param_buffer=ArrayType(distance.dtype, 2),
        scratch=ArrayType(distance.dtype, 2),
    )

    def write(code: Code, *arguments: Array | Value) -> None:
        args = ListedArguments._make(arguments[: len(own_types)])
        bound_sink = sink.bind(code, code.constant(0), arguments[len(own_types) :])
        columns = args.columns.data
        with code.loop(0, args.x.shape[0]) as i:
            run = args.runs.item(i).data
            start = run[0]
            stop = run[1]
            with code.loop(start, stop) as place:
                prefetch_row(args.rows.row(columns[(place + _ROWS_AHEAD).at_most(stop - 1)]))
                j = columns[place]
                with code.when(bound_sink.is_allowed(i, j)):
                    value = distance.value(
                        parameters,
                        args.param_buffer.data,
                        args.x.row(i),
                        args.rows.row(j),
                        args.scratch,
                    )
                    bound_sink.take(i, j, value)

    types = [*own_types, *sink.types(distance.dtype)]
    return build_kernel(write, types, "listed", distance.identity, sink.digest)
