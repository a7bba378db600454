"""The least extra time that any schedule within a budget can have.

When an operator first runs, all its ancestors have run and none of its descendants, in any order.
What the first make and the second read is then held, or made again later. At any price per byte,
the cheapest such choice less the price of the budget is therefore a lower bound.

It looks at one moment at a time, and lets a tensor be held in part. So it is tight where the peak
is made of many saved activations, and loose near the floor, where rebuilding has peaks of its own.
"""

import numpy as np
from scipy import sparse

from memfit.planner import draft
from memfit.planner.cuts import Crossing, reached, readers_of
from memfit.planner.tables import FREELY, Tables

_MOMENTS_SEEN, _MOMENTS_SOLVED = 48, 4


def least_extra_seconds(g: Tables, budget_bytes: int) -> float:
    own = draft.new_draft(g, len(g.ops))
    draft.load(g, own, np.arange(len(g.ops)))
    # The graph's own order says where to look. Any moment would give a valid bound.
    highest = np.argsort(own.memory[: len(g.ops)], kind="stable")[::-1]
    highest = highest[own.memory[highest] > budget_bytes]
    later = _precedence(g)
    earlier = later.T.tocsr()
    crossings = []
    for moment in highest[:_MOMENTS_SEEN].tolist():
        future = reached(later, moment)
        future[moment] = False
        crossings.append(Crossing(g, moment, reached(earlier, moment), future))
    crossings.sort(key=lambda it: -it.own_bytes - it.whole.held_bytes)
    widest = sorted(crossings[_MOMENTS_SOLVED:], key=lambda it: -it.own_bytes)[:2]
    bounds = (_at(it, budget_bytes - it.own_bytes) for it in crossings[:_MOMENTS_SOLVED] + widest)
    return float(max(bounds, default=0.0))


def _precedence(g: Tables) -> sparse.csr_array:
    anchored = np.flatnonzero(g.ops["rerun"] != FREELY)
    tails = np.concatenate([g.values["writer"][g.reads["value"]], anchored[:-1]])
    heads = np.concatenate([readers_of(g), anchored[1:]])
    return sparse.csr_array((np.ones(len(tails)), (tails, heads)), (len(g.ops), len(g.ops)))


def _at(crossing: Crossing, room_bytes: int) -> float:
    """Closes in on the two corners on either side of the room."""
    if crossing.whole.held_bytes <= room_bytes:
        return 0.0
    full, lean, best = crossing.whole, crossing.leanest(), 0.0
    while True:
        cut, price, least = crossing.between(full, lean)
        best = max(best, least - price * room_bytes)
        if cut is None:
            return best
        full, lean = (cut, lean) if cut.held_bytes > room_bytes else (full, cut)
