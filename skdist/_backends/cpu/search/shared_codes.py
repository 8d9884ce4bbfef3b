"""Codes of all the references, which one call makes once for all its threads.

A few threads encode a block at a time, each for itself, which takes little memory. Many threads
would repeat that work many times over, and so would the low strips of a search with long lists.
No trial chooses these codes, since much of it would run on one thread. They start with the fewest
bits, and a scan that finds them too coarse goes on in finer ones.
"""

from __future__ import annotations

import threading

import numpy as np

from skdist._backends.cpu.search.estimate import SinkArguments
from skdist._backends.cpu.search.prefilter import QuantizedSegment
from skdist._backends.cpu.search.projection import Cube
from skdist._backends.cpu.search.quantizer import ScalarQuantizer
from skdist._backends.cpu.search.segments import BoundReferences
from skdist._utils.routes import RouteName, note_route
from skdist._utils.threads import Progress
from skdist_kernels.cpu.llvm.small_integers import CodeType
from skdist_kernels.cpu.sinks.selections import Selection


class SharedCodes(QuantizedSegment):
    """All references behind codes of the first of ``code_types``, with the others in reserve."""

    def __init__(
        self, references: BoundReferences, code_types: list[CodeType], cube: Cube, n_threads: int
    ) -> None:
        code_type, *finer_types = code_types
        quantizer = ScalarQuantizer(code_type, references.dtype, cube)
        super().__init__(references, slice(0, references.operand.n_rows), quantizer, n_threads)
        self._finer_types = finer_types
        self._cube = cube
        self._n_threads = n_threads
        self._finer: SharedCodes | None = None
        self._lock = threading.Lock()
        if finer_types:
            self.expect_finer_codes()

    def scan(
        self, x: np.ndarray, sink: Selection, arguments: SinkArguments, k: int, progress: Progress
    ) -> None:
        note_route(RouteName.SHARED_CODES)
        if self._finer is None:
            super().scan(x, sink, arguments, k, progress)
        else:
            self._finer.scan(x, sink, arguments, k, progress)

    def scan_rest(
        self,
        first_piece: int,
        x: np.ndarray,
        sink: Selection,
        arguments: SinkArguments,
        k: int,
        progress: Progress,
    ) -> None:
        if not self._finer_types:
            super().scan_rest(first_piece, x, sink, arguments, k, progress)
            return
        with self._lock:
            if self._finer is None:
                self._finer = SharedCodes(
                    self.references, self._finer_types, self._cube, self._n_threads
                )
        # The pieces depend on the number of rows alone, so both segments have the same ones.
        self._finer.scan_from(first_piece, x, sink, arguments, k, progress)
