"""Simulated annealing of order and recomputation together, at one level of memory.

The moves are close to those of FastSA (Imanishi et al., NeurIPS 2023). The energy differs: it is
the time, plus a price on every byte that any position holds above the level. So each of several
equal peaks pulls by itself. The price rises while the level is broken and falls while it is met,
which keeps the search at the edge, and has it take the cheapest evictions first.
"""

import math

import numpy as np

from memfit.planner import draft, moves
from memfit.planner.draft import Draft
from memfit.planner.moves import Dice
from memfit.planner.repeats import Repeats
from memfit.planner.tables import Table, Tables, entry, kernel, record_type

ROUND = record_type(
    level_bytes=np.float64,
    work=np.int64,
    price=np.float64,  # Seconds for a byte at one position. It is carried from round to round.
    least_price=np.float64,
    most_price=np.float64,
    price_step=np.float64,
    heat_bytes=np.float64,  # An edit may typically add this much excess, or this much time,
    heat_seconds=np.float64,  # whichever is worth less.
    transplant_share=np.float64,  # The shares of the moves add up; the rest are shifts.
    relieve_share=np.float64,
    keep_share=np.float64,
    rivals=np.int64,  # While the level is broken, so many evictions compete for each try.
    best_length=np.int64,
    best_bytes=np.float64,
    best_seconds=np.float64,  # Against the start.
)

_COOLING = 0.1
_LOOKAHEAD = 0.85
"""An eviction is worth more if it also spans the positions above this share of the level."""


@kernel
def _note_best(d: Draft, setting: Table, best: np.ndarray, seconds: float, is_met: bool) -> None:
    """The best order is the cheapest within the level, or until there is one, the lowest."""
    s, c = setting[0], d.counts[0]
    if s.best_bytes <= s.level_bytes and not (is_met and seconds < s.best_seconds):
        return
    peak_bytes = 0.0
    for at in range(c.length):
        peak_bytes = max(peak_bytes, d.memory[at])
    c.work += c.length >> 1
    if is_met or peak_bytes < s.best_bytes:
        s.best_length, s.best_bytes, s.best_seconds = draft.store(d, best), peak_bytes, seconds


@kernel
def _relieve(g: Tables, d: Draft, dice: Dice, level_bytes: float, rivals: int) -> bool:
    """Tries several, and makes the one with the least time for each byte again from its seed."""
    state, chosen, least = dice.state[0], dice.state[0].seed, np.inf
    for tried in range(rivals + 1):
        if tried == rivals and least < np.inf:
            state.seed = chosen
        seed = state.seed
        is_possible = moves.relieve(g, d, dice)
        if tried == rivals:
            break
        if is_possible:
            draft.prune(g, d)
            if draft.weigh(g, d, level_bytes) < 0:
                gain = max(-draft.weigh(g, d, level_bytes * _LOOKAHEAD), 1e-3)
                if d.counts[0].change_seconds / gain < least:
                    chosen, least = seed, d.counts[0].change_seconds / gain
        draft.undo(d)
        d.counts[0].work += 20
    return is_possible


@entry
def anneal(
    g: Tables, d: Draft, r: Repeats, dice: Dice, setting: Table, best: np.ndarray, spare: np.ndarray
) -> None:
    """Starts from the loaded draft, and leaves the best order in `best` and `setting`."""
    c, s = d.counts[0], setting[0]
    level_bytes, start = s.level_bytes, c.work
    excess, seconds = draft.excess_of(d.memory, 0, c.length, level_bytes, 2.0**62), 0.0
    s.best_bytes = 2.0**62
    is_new, aim_at, heat_seconds = True, start, 0.0
    while True:
        if is_new:
            _note_best(d, setting, best, seconds, excess <= 0)
        if c.work >= start + s.work or draft.is_too_long(g, d):
            return
        if draft.is_full(d):
            draft.load(g, d, spare[: draft.store(d, spare)])
            aim_at = c.work
        if c.work >= aim_at:
            moves.aim(g, d, dice, level_bytes)
            aim_at = c.work + 16 * c.length + 1000
            s.price *= s.price_step if excess > 0 else 1 / s.price_step
            s.price = min(max(s.price, s.least_price), s.most_price)
            heat_seconds = min(s.heat_bytes * s.price, s.heat_seconds)
            heat_seconds *= _COOLING ** ((c.work - start) / s.work)

        c.work += 40
        draw, is_new = moves.uniform(dice.state), False
        if draw < s.transplant_share:
            is_possible = moves.transplant(g, d, r, dice)
        elif draw < s.relieve_share:
            is_possible = _relieve(g, d, dice, level_bytes, s.rivals if excess > 0 else 0)
        elif draw < s.keep_share:
            is_possible = moves.keep(g, d, dice)
        else:
            is_possible = moves.shift(g, d, dice)
        if is_possible:
            draft.prune(g, d)
            allowed = -math.log(moves.uniform(dice.state)) * heat_seconds - c.change_seconds
            if -excess * s.price < allowed:
                change = draft.weigh(g, d, level_bytes)
                if change * s.price < allowed:
                    is_new = change < 0 or c.change_seconds < 0
                    excess, seconds = excess + change, seconds + c.change_seconds
                    draft.commit(d)
        draft.undo(d)
