"""What to hold across one moment of a step, and what to make again after it: a minimum cut.

With a price on each byte, the cheapest choice is a minimum cut between what later operators read
and what it costs to run an earlier one again. Each price gives one corner of the convex hull of
bytes against seconds. The search starts from these corners, and the lower bound rests on them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from memfit.planner.tables import FREELY, NEVER, Tables

_CAPACITY = 2**30
"""SciPy's flows are 32-bit integers. Capacities are rounded down, so a bound stays a bound."""


class Cut(NamedTuple):
    held_bytes: int
    seconds: float
    rerun: np.ndarray
    """A flag for each operator."""


def readers_of(g: Tables) -> np.ndarray:
    """The operator behind each row of `g.reads`."""
    return np.repeat(np.arange(len(g.ops)), g.ops["reads_to"] - g.ops["reads_from"])


class Crossing:
    """The moment at which an operator runs, after those in `past` and before those in `future`."""

    def __init__(self, g: Tables, moment: int, past: np.ndarray, future: np.ndarray) -> None:
        self._g = g
        reader, value, writer = readers_of(g), g.reads["value"], g.values["writer"]
        self._size = g.values["nbytes"]
        own = reader == moment
        crosses = past[writer] & (writer != moment)
        crosses[value[own]] = False
        reusable = self._size[value[own & (g.reads["may_overwrite"] == 1)]]
        self.own_bytes = int(
            g.ops["own_bytes"][moment] + self._size[value[own]].sum() - reusable.max(initial=0)
        )
        """The least that the operator itself holds."""
        self._wanted = np.unique(value[future[reader] & crosses[value]])
        self._may_rerun = past & (g.ops["rerun"] != NEVER)
        again = self._may_rerun[reader] & crosses[value]
        self._needs = reader[again], value[again]
        self.whole = self._cut(np.zeros(len(g.ops), bool))
        """Nothing is run again."""

    def cheapest(self, price: float, ceiling: float) -> tuple[Cut, float]:
        """The cut with the least seconds + price * bytes, and a lower bound on that sum.

        The sum must be known to be at most `ceiling`, which sets the precision.
        """
        g, ops, values = self._g, len(self._g.ops), len(self._g.values)
        source, sink, scale = ops + values, ops + values + 1, 0.5 * _CAPACITY / ceiling
        seconds = np.where(self._may_rerun, g.ops["seconds"] * scale, _CAPACITY)
        edges = [
            (np.full(len(self._wanted), source), ops + self._wanted, _CAPACITY),
            (self._needs[0], ops + self._needs[1], _CAPACITY),
            (ops + np.arange(values), g.values["writer"], self._size * (price * scale)),
            (np.arange(ops), np.full(ops, sink), seconds),
        ]
        tails, heads, limits = (
            np.concatenate([np.broadcast_to(edge[k], len(edge[0])) for edge in edges])
            for k in range(3)
        )
        network = sparse.csr_array(
            (np.minimum(limits, _CAPACITY).astype(np.int32), (tails, heads)), (sink + 1, sink + 1)
        )
        flow = csgraph.maximum_flow(network, source, sink)
        rerun = reached((network - flow.flow) > 0, source)[:ops]
        return self._cut(rerun), flow.flow_value / scale

    def leanest(self) -> Cut:
        """The corner with the fewest bytes, short of those that are dear beyond reason."""
        price = 1000 * (self._g.ops["seconds"].sum() or 1.0) / max(self.whole.held_bytes, 1)
        return self.cheapest(price, price * max(self.whole.held_bytes, 1))[0]

    def between(self, full: Cut, lean: Cut) -> tuple[Cut | None, float, float]:
        """A corner between two others, if there is one; the price tried; and `cheapest`'s bound."""
        if full.held_bytes <= lean.held_bytes or lean.seconds <= full.seconds:
            return None, 0.0, 0.0
        price = (lean.seconds - full.seconds) / (full.held_bytes - lean.held_bytes)
        cut, least = self.cheapest(price, full.seconds + price * full.held_bytes)
        is_new = lean.held_bytes < cut.held_bytes < full.held_bytes
        return cut if is_new else None, price, least

    def corners(self, spacing: float) -> Iterator[Cut]:
        """All corners, but none where two already lie within this share of each other's bytes."""
        gaps = [(self.whole, self.leanest())]
        yield gaps[0][1]
        while gaps:
            full, lean = gaps.pop()
            ratio = (lean.held_bytes + self.own_bytes + 1) / (full.held_bytes + self.own_bytes + 1)
            cut = self.between(full, lean)[0] if math.log(ratio) < -spacing else None
            if cut is not None:
                yield cut
                gaps += [(full, cut), (cut, lean)]

    def _cut(self, rerun: np.ndarray) -> Cut:
        wanted = np.union1d(self._wanted, self._needs[1][rerun[self._needs[0]]])
        held = wanted[~rerun[self._g.values["writer"][wanted]]]
        return Cut(int(self._size[held].sum()), float(self._g.ops["seconds"][rerun].sum()), rerun)


def reached(edges: sparse.csr_array, start: int) -> np.ndarray:
    flags = np.zeros(edges.shape[0], bool)
    flags[csgraph.breadth_first_order(edges, start, return_predecessors=False)] = True
    return flags


def order_of(g: Tables, moment: int, cut: Cut) -> np.ndarray:
    """The graph's own order, with each rerun just before the first operator that needs it."""
    writers = g.values["writer"][g.reads["value"]]
    reader, parts = readers_of(g), g.ops["part"]
    usable = cut.rerun[writers] & (parts[writers] == parts[reader])
    early = np.flatnonzero(usable & (reader > moment))
    due = np.full(len(g.ops), len(g.ops))
    np.minimum.at(due, writers[early], reader[early])
    is_read = np.ones(len(g.ops), bool)
    is_read[cut.rerun & (g.ops["rerun"] == FREELY)] = False
    is_read[writers[reader <= moment]] = True
    is_read[writers[~usable]] = True
    times = due.tolist()
    chained = np.flatnonzero(usable & cut.rerun[reader])[::-1]
    for writer, op in zip(writers[chained].tolist(), reader[chained].tolist(), strict=True):
        times[writer] = min(times[writer], times[op])
    due = np.array(times)
    again = np.flatnonzero(due < len(g.ops))
    first = np.flatnonzero(is_read | (due == len(g.ops)))
    ops, places = np.concatenate([again, first]), np.concatenate([due[again], first])
    return ops[np.lexsort((ops, places))]
