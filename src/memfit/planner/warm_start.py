"""Reuses one graph's search for graphs that differ from it only in their sizes.

Batches of different lengths give such graphs. An order that is valid for one is valid for all, so
it only has to be measured again. It may be slower than what a search of its own would find.
A long graph also finds the searches of earlier processes, whose first batch had another length.
"""

import math

import numpy as np
from cachetools import FIFOCache

from memfit.planner import cache
from memfit.planner.frontier import Frontier
from memfit.planner.graph import Graph, Operator, Rerun

_NEAR = 1.5
"""The largest ratio between the peaks of two graphs that share a search.

Further apart, the shares of attention and of the weights change what is cheap to recompute.
"""
_SAME, _LONG = 1.03, 2000
_LEVEL_RATIO = 1.2
_REMEMBERED = 32


class WarmStart:
    """Makes frontiers that start from the most similar of the recently searched graphs."""

    def __init__(self, solver: str) -> None:
        self._solver = solver
        self._searched = FIFOCache[Frontier, int](_REMEMBERED)

    def frontier(self, graph: Graph) -> Frontier:
        frontier = Frontier(graph, self._solver)
        if self._solver == "anneal":
            frontier.on_search = self._note
            frontier.warm_start = self._nearest
        return frontier

    def _note(self, frontier: Frontier) -> None:
        outline = _outline(frontier.graph)
        self._searched[frontier] = hash(outline)
        if len(outline) > _LONG:
            cache.write(
                cache.path_for_outline((outline, round(_level(frontier)))), frontier.orders()
            )

    def _nearest(self, frontier: Frontier) -> list[np.ndarray] | None:
        """Returns the orders of the searched graph with this structure and the nearest peak."""

        def distance(other: Frontier) -> float:
            return abs(math.log((other.unfitted_bytes + 1) / (frontier.unfitted_bytes + 1)))

        outline = _outline(frontier.graph)
        key = hash(outline)
        alike = (other for other, own in self._searched.items() if own == key)
        near = (other for other in alike if distance(other) <= math.log(_NEAR))
        # Equal times mean equal sizes, so only the loop behaviour differs. Such a graph is likely
        # to recur, and gets a search of its own, unless that is long and would find little.
        least = math.log(_SAME) if len(outline) > _LONG else -1
        seconds = frontier.graph.cost_seconds
        others = (own for own in near if own.graph.cost_seconds != seconds or distance(own) < least)
        best = min(others, key=distance, default=None)
        if best and _outline(best.graph) == outline:
            return best.orders()
        if len(outline) <= _LONG or key in self._searched.values():
            return None
        level = _level(frontier)
        levels = sorted((math.floor(level), math.ceil(level)), key=lambda own: abs(own - level))
        stored = (cache.read(cache.path_for_outline((outline, own))) for own in levels)
        return next(filter(None, stored), None)


def _level(frontier: Frontier) -> float:
    """Graphs whose peaks round to the same level share a file."""
    return math.log(frontier.unfitted_bytes + 1, _LEVEL_RATIO)


def _outline(graph: Graph) -> tuple[object, ...]:
    """Returns what makes an order valid for the graph.

    Two operators that run once keep their order anyway, so it leaves out what passes between those.
    """
    once = {own for op in graph.operators if op.rerun is Rerun.NEVER for own in op.outputs}

    def inputs(op: Operator) -> tuple[int, ...]:
        if op.rerun is not Rerun.NEVER:
            return op.inputs
        return tuple(own for own in op.inputs if own not in once)

    return tuple((inputs(op), op.outputs, int(op.rerun), op.part) for op in graph.operators)
