"""The trade between peak memory and extra time, for one graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from memfit.planner import bound, cache, draft, exact
from memfit.planner.graph import Graph, Schedule
from memfit.planner.pareto import Found, Pareto, measured
from memfit.planner.search import Progress, search
from memfit.planner.tables import tables_of
from memfit.planner.tidy import tidied
from memfit.planner.verify import verify

SOLVERS = ("anneal", "exact")


class Point(NamedTuple):
    peak_bytes: int
    extra_seconds: float


class Frontier:
    """Schedules by falling peak, found or read from disk when one has to recompute.

    Finding them does not depend on the budget. So equal graphs give equal schedules, and more
    budget never gives a slower one.
    """

    def __init__(self, graph: Graph, solver: str = "anneal") -> None:
        self.graph, self._solver = graph, solver
        self._tables = tables_of(graph)
        self._own = measured(self._tables, np.arange(len(graph.operators)))
        self.lender: Callable[[Frontier], Frontier | None] | None = None
        """Gives one for the same operators at other sizes, whose schedules then serve here."""
        self.on_search: Callable[[Frontier], None] | None = None
        self._found: Pareto | None = None
        self._is_borrowed = False
        self._bound = -1, 0.0
        self._verified: dict[Point, Schedule] = {}

    @property
    def unfitted_bytes(self) -> int:
        """The peak of the graph's own order."""
        return self._own.peak_bytes

    def schedule(self, budget_bytes: int, progress: Progress | None = None) -> Schedule | None:
        """The cheapest schedule found within the budget, verified; None if there is none."""
        if budget_bytes >= self.unfitted_bytes:
            return self._finished(self._own)
        best = self._solved(progress).within(budget_bytes)
        return self._finished(best) if best.peak_bytes <= budget_bytes else None

    def leanest(self, progress: Progress | None = None) -> Schedule:
        return self._finished(self._solved(progress).lowest())

    def points(self, progress: Progress | None = None) -> list[Point]:
        """Every threshold: the peak falls and the extra time rises."""
        return [Point(*it[:2]) for it in self._solved(progress).by_falling_peak()]

    def least_extra_seconds(self, budget_bytes: int) -> float:
        """No schedule within the budget can take less."""
        if budget_bytes >= self.unfitted_bytes:
            return 0.0
        best = self._solved(None).within(budget_bytes)
        if self._solver == "exact" or not best.extra_seconds:
            return best.extra_seconds
        if self._bound[0] != budget_bytes:
            self._bound = budget_bytes, bound.least_extra_seconds(self._tables, budget_bytes)
        return self._bound[1]

    def offer(self, order: Sequence[int]) -> None:
        """Adds an order found for a similar graph, if it goes lower than the search did."""
        found, it = self._solved(None), measured(self._tables, np.array(order))
        if it.peak_bytes < found.lowest().peak_bytes:
            found.add(it)
            self._settle(found)

    def search_itself(self) -> bool:
        """False if it has already."""
        was_borrowed, self._is_borrowed, self.lender = self._is_borrowed, False, None
        if was_borrowed:
            self._found, self._verified = None, {}
        return was_borrowed

    def _solved(self, progress: Progress | None) -> Pareto:
        g = self._tables
        if self._found is None and self.lender and (other := self.lender(self)):
            self._found = self._measured([it.order for it in other._solved(None).by_falling_peak()])
            self._found.add(self._own)
            self._is_borrowed = True
            self._settle(self._found)
        if self._found is None:
            path = cache.path_for(g, self._solver)
            orders = cache.read(path) if self.graph.operators else [self._own.order]
            if orders is None:
                self._found = Pareto(self._solve(progress))
                cache.write(path, self._found.by_falling_peak())
            else:
                self._found = self._measured(orders)
            self._settle(self._found)
            if self.on_search:
                self.on_search(self)
        return self._found

    def _measured(self, orders: Sequence[np.ndarray]) -> Pareto:
        d = draft.new_draft(self._tables, max(map(len, orders)))
        return Pareto(measured(self._tables, order, d) for order in orders)

    def _settle(self, found: Pareto) -> None:
        """Tidying may lower a peak, and the floor must be the peak of its schedule."""
        while (lowest := found.lowest()).peak_bytes < self.unfitted_bytes:
            it = tidied(self.graph, self._tables, lowest)
            if it.peak_bytes == lowest.peak_bytes:
                return
            found.add(it)

    def _solve(self, progress: Progress | None) -> list[Found]:
        if self._solver == "anneal":
            return search(self.graph, self._tables, progress)
        orders = exact.frontier_orders(self.graph)
        return [self._own, *(measured(self._tables, np.array(order)) for order in orders)]

    def _finished(self, it: Found) -> Schedule:
        point = Point(*it[:2])
        if point not in self._verified:
            it = it if it is self._own else tidied(self.graph, self._tables, it)
            schedule = Schedule(tuple(it.order.tolist()), it.peak_bytes, it.extra_seconds)
            verify(self.graph, schedule)
            self._verified[point] = schedule
        return self._verified[point]
