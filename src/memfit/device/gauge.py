"""Measures the memory on a device over time, without touching the program's own counters.

PyTorch's profiler reports each allocation and each free. Added to the count at the start, they give
the exact total at every moment. That costs some microseconds for each event, so a gauge can also do
without: it then sees only a new high of the allocator's peak counter, where there is one.
"""

import operator
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from memfit._torch import meter
from memfit.device.base import DeviceBackend

Label = TypeVar("Label")
_EVENT_SECONDS = 6e-6
"""What one event of the profiler costs, from recording it to reading it here."""


@dataclass
class Span(Generic[Label]):
    """The time from one mark to the next."""

    label: Label
    start_bytes: int = 0
    peak_bytes: int = 0
    """The highest total just after an allocation, or 0 if there was none."""
    ranges: Sequence[Any] = ()
    """The profiler's ranges that were open at that moment."""

    @property
    def operator(self) -> str | None:
        """The outermost operator that was running at the peak."""
        return meter.outermost_operator(self.ranges)


class Gauge(Generic[Label]):
    """Belongs to the thread that made it, but any thread may set marks."""

    def __init__(self, backend: DeviceBackend, label: Label) -> None:
        self._backend, self.live_bytes = backend, 0
        self.spans = [Span(label)]
        self.cost_seconds, self.is_exact = 0.0, False
        self._marks = deque[tuple[float, Label]]()
        self._highest_bytes = backend.highest_bytes()
        self._read_until_ns = 0

    def make_exact(self, live_bytes: int, label: Label) -> None:
        """It has no effect in a backward pass, or while the program's own profiler is running."""
        self.spans, self.live_bytes = [Span(label, live_bytes)], live_bytes
        self._read_until_ns = time.time_ns()
        self.is_exact = self._backend.has_profiler_events and meter.listen(self._take)

    def mark(self, label: Label) -> None:
        if self.is_exact:
            self._marks.append((time.time_ns() / 1000, label))

    def read(self) -> int:
        """Brings `spans` up to date. Returns a new high of the allocator's own counter, or 0."""
        if self.is_exact:
            meter.flush()
        before, self._highest_bytes = self._highest_bytes, self._backend.highest_bytes()
        return self._highest_bytes if self._highest_bytes > before else 0

    def stop(self) -> None:
        if self.is_exact:
            meter.stop_listening()

    def _take(self, threads: Sequence[Sequence[Any]]) -> None:
        self.cost_seconds += _EVENT_SECONDS * sum(map(len, threads))
        since_ns, self._read_until_ns = self._read_until_ns, time.time_ns()
        frees = [(ns / 1000, -nbytes, ()) for ns, nbytes in self._backend.older_frees(since_ns)]
        changes = meter.changes_in(threads, self._backend.bytes_of_event, since_ns)
        for microseconds, nbytes, ranges in _merged(changes, frees):
            if self._marks and self._marks[0][0] <= microseconds:
                self._open_spans(microseconds)
            self.live_bytes += nbytes
            span = self.spans[-1]
            if nbytes > 0 and self.live_bytes > span.peak_bytes:
                span.peak_bytes, span.ranges = self.live_bytes, ranges
        self._open_spans(float("inf"))

    def _open_spans(self, until_microseconds: float) -> None:
        while self._marks and self._marks[0][0] <= until_microseconds:
            self.spans.append(Span(self._marks.popleft()[1], self.live_bytes))


def _merged(changes: list[meter.Change], frees: Sequence[meter.Change]) -> Iterator[meter.Change]:
    """Puts both in order of time. A free that the profiler reports just afterwards counts once."""
    if not frees:
        yield from sorted(changes, key=operator.itemgetter(0))
        return
    noted = [(change, True) for change in frees]
    every = sorted(noted + [(change, False) for change in changes], key=lambda pair: pair[0][0])
    for at, (change, is_noted) in enumerate(every):
        following = every[at + 1] if is_noted and at + 1 < len(every) else None
        if not following or following[1] or following[0][1] != change[1]:
            yield change
