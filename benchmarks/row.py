"""What a group lists, and what measuring it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from benchmarks.timing import Effort


@dataclass(frozen=True)
class Result:
    """skdist's figure beside the best peer's, or beside a bound. Lower figures are better."""

    ours: float
    peers: dict[str, float]
    target: float = 1.0
    unit: Literal["s", "MiB"] = "s"
    our_error: float | None = None
    peer_errors: dict[str, float] = field(default_factory=dict)
    yardstick: float | None = None

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.best_peer] / self.ours if self.ours > 0 else float("inf")

    @property
    def met(self) -> bool:
        return self.ratio >= self.target


@dataclass(frozen=True)
class Row:
    """One line of a table. Its data is made, and its peers imported, only by `measure`."""

    name: str
    measure: Callable[[Effort], Result]
    long: bool = False
