"""Interleaved best-of-N timing of calls that share one process and its cores."""

import math
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Call = Callable[[], Any]

# A run of a quicker call is a loop of about this many seconds.
MIN_RUN = 0.01


@dataclass(frozen=True)
class Effort:
    """Each call is run `repeat` times, or until its runs have taken `seconds` in all."""

    repeat: int
    seconds: float


class Stopwatch:
    """The runs of one call so far."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.best = math.inf
        self.runs = 0
        self.spent = 0.0

    def _record(self, seconds: float, calls: int) -> None:
        self.best = min(self.best, seconds / calls)
        self.runs += 1
        self.spent += seconds

    def probe(self) -> Any:
        """Get a first time, and return the call's result."""
        wait_until_idle()
        start = time.perf_counter()
        result = self.call()
        self._record(time.perf_counter() - start, calls=1)
        # A quick first call mostly measures cold caches and thread pools starting.
        if self.best < 0.05:
            self.run()
            self.runs -= 1
        return result

    def run(self) -> None:
        calls = math.ceil(MIN_RUN / self.best)
        self._record(timeit.timeit(self.call, number=calls), calls)

    def finished(self, effort: Effort) -> bool:
        return self.runs >= effort.repeat or self.spent >= effort.seconds


def wait_until_idle() -> None:
    """Pause until BLAS and OpenMP threads stop spinning, or they would slow the next library."""
    window = 0.02  # Longer than the tick at which a system counts other threads' time.
    for _ in range(25):
        start = time.process_time()
        time.sleep(window)
        if time.process_time() - start < window / 10:
            return


def race(stopwatches: Sequence[Stopwatch], effort: Effort) -> None:
    """Run probed calls in turn, so that a drift in the machine's speed reaches all alike."""
    while running := [watch for watch in stopwatches if not watch.finished(effort)]:
        for watch in running:
            if len(stopwatches) > 1:
                wait_until_idle()
            watch.run()
