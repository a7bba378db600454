"""The orders that no other order beats in both peak and time."""

import bisect
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from memfit.planner import draft
from memfit.planner.tables import Tables


class Found(NamedTuple):
    peak_bytes: int
    extra_seconds: float
    order: np.ndarray


def measured(g: Tables, order: np.ndarray, d: draft.Draft | None = None) -> Found:
    """For a valid order, which is left loaded in the draft."""
    d = d or draft.new_draft(g, len(order))
    draft.load(g, d, np.ascontiguousarray(order, np.int64))
    reruns = np.bincount(order, minlength=len(g.ops)) - 1
    again = np.flatnonzero(reruns)
    seconds = math.fsum((reruns[again] * g.ops["seconds"][again]).tolist())
    return Found(int(d.memory[: len(order)].max(initial=0)), seconds, order.astype(np.int32))


class Pareto:
    def __init__(self, found: Iterable[Found] = ()) -> None:
        self._rising: list[Found] = []
        for it in found:
            self.add(it)

    def add(self, new: Found) -> None:
        """Of two equal ones the first stays."""
        at = self._count_within(new.peak_bytes)
        if at and self._rising[at - 1].extra_seconds <= new.extra_seconds:
            return
        lower = [it for it in self._rising[:at] if it.peak_bytes < new.peak_bytes]
        quicker = [it for it in self._rising[at:] if it.extra_seconds < new.extra_seconds]
        self._rising = [*lower, new, *quicker]

    def lowest(self) -> Found:
        return self._rising[0]

    def within(self, budget_bytes: int) -> Found:
        """The quickest that fits, or the lowest if none does."""
        return self._rising[max(self._count_within(budget_bytes) - 1, 0)]

    def by_falling_peak(self) -> list[Found]:
        return self._rising[::-1]

    def _count_within(self, budget_bytes: int) -> int:
        return bisect.bisect_right(self._rising, budget_bytes, key=lambda it: it.peak_bytes)
