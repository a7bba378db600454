"""The trade between peak memory and extra time, for one graph."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from memfit.planner import search
from memfit.planner.graph import Graph, Schedule
from memfit.planner.profile import profile_of, to_arrays
from memfit.planner.verify import verify

_STEP = 0.004
"""Each threshold lies at least this share below the one before."""
_MOST_OVERHEAD = 3.0
"""The descent ends where recomputation would take this many times the step."""
_TOP_PRICE = 200.0
"""No eviction may cost a share of the time that is this many times its share of the peak."""

Progress = Callable[[int], None]
"""Told the lowest peak so far, in bytes."""


class Point(NamedTuple):
    peak_bytes: int
    extra_seconds: float


class Frontier:
    """Schedules by falling peak, found when the first recomputation is asked for.

    The descent does not depend on the budget. So equal graphs give equal schedules, and more
    budget never gives a slower one.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._arrays = to_arrays(graph)
        self._found: list[tuple[Point, np.ndarray]] = []
        self._ended = not graph.operators
        self._add(np.arange(len(graph.operators), dtype=np.int64))

    @property
    def unfitted_bytes(self) -> int:
        """The peak of the graph's own order."""
        return self._found[0][0].peak_bytes

    def schedule(self, budget_bytes: int, progress: Progress | None = None) -> Schedule | None:
        """The cheapest schedule found within the budget, verified; None if there is none."""
        if budget_bytes >= self.unfitted_bytes:
            return self._verified(0)
        self._descend(progress)
        within = [k for k, (point, _) in enumerate(self._found) if point.peak_bytes <= budget_bytes]
        if not within:
            return None
        return self._verified(min(within, key=lambda k: self._found[k][0].extra_seconds))

    def leanest(self, progress: Progress | None = None) -> Schedule:
        self._descend(progress)
        return self._verified(len(self._found) - 1)

    def points(self, progress: Progress | None = None) -> list[Point]:
        """Every threshold: the peak falls and the extra time rises."""
        self._descend(progress)
        kept: list[Point] = []
        for point, _ in reversed(self._found):
            if not kept or point.extra_seconds < kept[-1].extra_seconds:
                kept.append(point)
        return kept[::-1]

    def offer(self, order: Sequence[int]) -> None:
        """Adds an order found for a similar graph, if it goes lower than the search did."""
        self._descend(None)
        array = np.array(order, np.int64)
        if self._peak_bytes(array) < self._found[-1][0].peak_bytes:
            self._add(array)

    def _descend(self, progress: Progress | None) -> None:
        step_seconds = self.graph.cost_seconds
        while not self._ended:
            point, order = self._found[-1]
            level_bytes = math.ceil(point.peak_bytes * (1 - _STEP)) - 1
            top_price = _TOP_PRICE * step_seconds / max(point.peak_bytes, 1)
            order = search.lower(self._arrays, order.astype(np.int64), level_bytes, top_price)
            peak_bytes = self._peak_bytes(order)
            if peak_bytes >= point.peak_bytes:
                self._ended = True
                break
            self._add(search.relax(self._arrays, order, max(peak_bytes, level_bytes)))
            too_slow = self._found[-1][0].extra_seconds > _MOST_OVERHEAD * step_seconds
            self._ended = too_slow or peak_bytes > level_bytes
            if progress:
                progress(self._found[-1][0].peak_bytes)

    def _peak_bytes(self, order: np.ndarray) -> int:
        return int(profile_of(self._arrays, order).memory.max(initial=0))

    def _add(self, order: np.ndarray) -> None:
        reruns = np.bincount(order, minlength=len(self.graph.operators)) - 1
        point = Point(self._peak_bytes(order), math.fsum(reruns * self._arrays.cost))
        self._found.append((point, order.astype(np.int32)))

    def _verified(self, index: int) -> Schedule:
        point, order = self._found[index]
        schedule = Schedule(tuple(order.tolist()), *point)
        verify(self.graph, schedule)
        return schedule
