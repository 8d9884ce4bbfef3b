"""One job done by skdist and by its peers, and how that becomes a result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.row import Result, Row
from benchmarks.timing import Call, Effort, Stopwatch, race

# A peer that is this many times slower than the best peer, after one run and after two, cannot
# win, so it runs no more.
HOPELESS_AFTER_ONE = 3.0
HOPELESS_AFTER_TWO = 1.5


@dataclass(frozen=True)
class Comparison:
    """Calls that give the same answer, and a function from such an answer to its error."""

    ours: Call
    peers: dict[str, Call]
    error: Callable[[Any], float] | None = None
    yardstick: Call | None = None

    def measure(self, target: float, effort: Effort) -> Result:
        # The first call may compile, which would use up skdist's share of time.
        answer = self.ours()
        our_error = self.error(answer) if self.error else None
        del answer

        peers = {name: Stopwatch(call) for name, call in self.peers.items()}
        peer_errors = {}
        for name, watch in peers.items():
            answer = watch.probe()
            if self.error:
                peer_errors[name] = self.error(answer)
            del answer

        ours = Stopwatch(self.ours)
        ours.probe()
        two_runs = replace(effort, repeat=min(2, effort.repeat))
        race([ours, *_leaders(peers, HOPELESS_AFTER_ONE)], two_runs)
        race([ours, *_leaders(peers, HOPELESS_AFTER_TWO)], effort)
        return Result(
            ours.best,
            {name: watch.best for name, watch in peers.items()},
            target,
            our_error=our_error,
            peer_errors=peer_errors,
            yardstick=_time_alone(self.yardstick, effort) if self.yardstick else None,
        )


def _leaders(watches: dict[str, Stopwatch], margin: float) -> list[Stopwatch]:
    best = min(watch.best for watch in watches.values())
    return [watch for watch in watches.values() if watch.best <= margin * best]


def _time_alone(call: Call, effort: Effort) -> float:
    watch = Stopwatch(call)
    watch.probe()
    race([watch], effort)
    return watch.best


def compared(name: str, target: float, build: Callable[[], Comparison], long: bool = False) -> Row:
    """A row on which skdist is to be `target` times as fast as the fastest peer."""
    return Row(name, lambda effort: build().measure(target, effort), long)
