"""Streams, as vector clocks. Work runs at once, but fails if nothing orders it after its inputs.

A clock gives, for each stream, the last piece of its work that is known to have ended.
"""

import threading

LOCK = threading.RLock()


class RaceError(Exception):
    """On a real GPU, the result would depend on timing."""


def _learn(clock, other):
    with LOCK:
        clock.update({stream: max(tick, clock.get(stream, 0)) for stream, tick in other.items()})


class Event:
    def __init__(self, cuda, clock):
        self._cuda, self.clock = cuda, dict(clock)

    @property
    def done(self):
        """Work ends as late as it may, which is when the host waits for it."""
        ended = self._cuda.host_clock
        return all(tick <= ended.get(stream, 0) for stream, tick in self.clock.items())

    def synchronize(self):
        with LOCK:
            if not self.done:
                self._cuda.counts.waits += 1
            _learn(self._cuda.host_clock, self.clock)
            for stream, tick in self.clock.items():
                while stream.transfers and stream.transfers[0][0] <= tick:
                    stream.transfers.pop(0)[1]()


class Stream:
    """Every stream is non-blocking, as PyTorch's side streams are."""

    def __init__(self, cuda):
        self._cuda, self.clock, self.transfers, self.ptr = cuda, {self: 0}, [], id(self)

    def use(self):
        self._cuda.local.stream = self

    def __enter__(self):
        local = self._cuda.local
        local.entered_streams = [*local.entered_streams, self]
        self.use()
        return self

    def __exit__(self, *error):
        # As in CuPy, this goes back to the enclosing ``with``, and forgets any ``use`` since then.
        local = self._cuda.local
        local.entered_streams = local.entered_streams[:-1]
        local.stream = local.entered_streams[-1] if local.entered_streams else None

    def enqueue(self, reads=(), writes=(), on_end=None):
        """Check and note the memory of one piece of work. ``on_end`` runs as late as it may."""
        with LOCK:
            _learn(self.clock, self._cuda.host_clock)
            self.clock[self] += 1
            for memory in [*reads, *writes]:
                earlier = memory.history.uses if memory in writes else memory.history.writes
                if not self.follows(earlier):
                    raise RaceError("Two streams use the same memory, and neither waits.")
                memory.history.uses[self] = self.clock[self]
            for memory in writes:
                memory.history.writes[self] = self.clock[self]
            if on_end is not None:
                self.transfers.append((self.clock[self], on_end))

    def follows(self, clock):
        known = self.clock, self._cuda.host_clock
        return all(tick <= max(each.get(s, 0) for each in known) for s, tick in clock.items())

    def record(self):
        with LOCK:
            return Event(self._cuda, self.clock)

    def wait_event(self, event):
        _learn(self.clock, event.clock)

    def synchronize(self):
        self.record().synchronize()
