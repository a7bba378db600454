"""Lowers a schedule's peak one eviction at a time, then takes back what was not needed.

An eviction picks a copy that is alive but idle at the peak, and rebuilds it just before its next
reader. The rebuild starts from the copy's own operator and grows backward through the largest
input that is no longer alive, so it ranges from "keep the inputs instead" to "recompute from the
last thing that is held anyway". The eviction with the least time per byte wins. Rebuilt copies
are evicted like any other, which is how recomputation nests.

This is a local search: it finds no proof that its schedule is the cheapest, and it delays
operators but never moves one forward.
"""

import numpy as np
from numba import njit

from memfit.planner.profile import (
    FREELY,
    NEVER,
    Arrays,
    Profile,
    highest,
    profile_of,
    without_idle_runs,
)

_LONGEST_REBUILD = 256
_LOOKAHEAD = 0.15
"""An eviction is worth more if it also spans the moments within this share of the peak."""
_FORCED_EVICTIONS = 24
"""When every eviction makes a higher peak elsewhere, so many are tried anyway."""


@njit(cache=True)
def lower(g: Arrays, order: np.ndarray, goal_bytes: int, top_price: float) -> np.ndarray:
    """The lowest order found on the way to `goal_bytes`, at up to `top_price` seconds a byte."""
    p = profile_of(g, order)
    best, best_bytes = order, highest(p.tree, 0, len(order))
    forced = 0
    for _ in range(4 * len(order) + 64):
        if best_bytes <= goal_bytes:
            break
        at, rebuild = _best_eviction(g, order, p, top_price, True)
        if at < 0 and forced < _FORCED_EVICTIONS:
            at, rebuild = _best_eviction(g, order, p, top_price, False)
            forced += 1
        if at < 0:
            break
        order = without_idle_runs(g, _inserted(order, at, rebuild), -1)
        p = profile_of(g, order)
        peak_bytes = highest(p.tree, 0, len(order))
        if peak_bytes < best_bytes:
            best, best_bytes = order, peak_bytes
    return best


@njit(cache=True)
def _inserted(order: np.ndarray, at: int, ops: np.ndarray) -> np.ndarray:
    longer = np.zeros(len(order) + len(ops), np.int64)
    for k in range(len(order)):
        longer[k if k < at else k + len(ops)] = order[k]
    for k in range(len(ops)):
        longer[at + k] = ops[k]
    return longer


@njit(cache=True)
def _best_eviction(
    g: Arrays, order: np.ndarray, p: Profile, top_price: float, must_fit: bool
) -> tuple[int, np.ndarray]:
    """Where to insert which operators; the position is -1 if nothing helps."""
    n = len(order)
    peak_bytes = highest(p.tree, 0, n)
    peak_at = 0
    while p.memory[peak_at] < peak_bytes:
        peak_at += 1
    pressure = np.zeros(n + 1, np.float64)
    previous = np.zeros(len(p.born), np.int64)
    following = np.zeros(len(p.born), np.int64)
    for at in range(n):
        pressure[at + 1] = pressure[at] + max(0.0, p.memory[at] - (1 - _LOOKAHEAD) * peak_bytes)
        for k in range(p.first_read[at], p.first_read[at + 1]):
            if at <= peak_at:
                previous[p.reads[k]] = at
            elif following[p.reads[k]] == 0:
                following[p.reads[k]] = at

    best_at, best_score = -1, np.inf
    best = np.zeros(0, np.int64)
    ops = np.zeros(_LONGEST_REBUILD, np.int64)
    held = np.zeros(len(g.size), np.int64)
    seen = np.zeros(len(g.size), np.int64)
    wanted = np.zeros(len(g.size), np.int64)
    for copy in range(p.first_copy[peak_at]):
        value, at = p.storage[copy], following[copy]
        idle_from = max(previous[copy], p.born[copy]) + 1
        op, size = g.writer[value], g.size[value]
        if at == 0 or idle_from > peak_at or size == 0 or g.rerun[op] == NEVER:
            continue
        reach = 0.02 + (pressure[at] - pressure[idle_from]) / pressure[n]
        # A run that nothing has read yet is merely delayed.
        unread = g.rerun[op] == FREELY or p.older[copy] >= 0
        for sibling in range(p.first_copy[p.born[copy]], p.first_copy[p.born[copy] + 1]):
            unread = unread and previous[sibling] == 0 and not 0 < following[sibling] < at
        seconds = -g.cost[op] if unread else 0.0
        count = holds = 0
        while count < _LONGEST_REBUILD:
            seconds += _added_seconds(g, p, op, at, peak_bytes - size)
            if seconds > min(top_price, best_score * reach) * size:
                break
            holds = _extend(g, p, op, at, ops, count, held, holds, seen, copy + 1)
            count += 1
            gain_bytes, widest = size, -1
            for k in range(holds):
                kept = p.storage[held[k]]
                if p.free_from[held[k]] <= peak_at:
                    gain_bytes -= g.size[kept]
                if g.rerun[g.writer[kept]] != NEVER and _rather_rebuild(g, kept, widest):
                    widest = kept
            if gain_bytes > 0 and seconds <= top_price * gain_bytes:
                score = (seconds + 1e-12) / (gain_bytes * reach)
                if score < best_score and (
                    not must_fit
                    or (
                        _holding_fits(g, p, held[:holds], size, idle_from, at, peak_bytes)
                        and _rebuild_bytes(g, p, ops[:count], held[:holds], at, wanted) < peak_bytes
                    )
                ):
                    best_at, best_score, best = at, score, ops[:count].copy()
            if widest < 0:
                break
            op = g.writer[widest]
    return best_at, best


@njit(cache=True)
def _rather_rebuild(g: Arrays, value: int, rival: int) -> bool:
    if rival < 0 or g.size[value] > g.size[rival]:
        return True
    return g.size[value] == g.size[rival] and g.cost[g.writer[value]] < g.cost[g.writer[rival]]


@njit(cache=True)
def _copy_at(p: Profile, value: int, at: int) -> int:
    """The copy that a run inserted before position `at` would read."""
    copy = p.newest[value]
    while p.born[copy] >= at:
        copy = p.older[copy]
    return copy


@njit(cache=True)
def _added_seconds(g: Arrays, p: Profile, op: int, at: int, level_bytes: int) -> float:
    """Running `op` before `at` is all but free if it can stand in for a later rerun."""
    copy, later = p.newest[g.outputs[g.output_start[op]]], -1
    while p.born[copy] >= at:
        later, copy = p.born[copy], p.older[copy]
    if later < 0:
        return g.cost[op]
    size = 0
    for k in range(g.output_start[op], g.output_start[op + 1]):
        size += g.size[g.outputs[k]]
    return g.cost[op] * (0.1 if highest(p.tree, at, later) + size <= level_bytes else 1.0)


@njit(cache=True)
def _extend(
    g: Arrays, p: Profile, op: int, at: int, ops: np.ndarray, count: int,
    held: np.ndarray, holds: int, seen: np.ndarray, mark: int,
) -> int:  # fmt: skip
    """Adds `op` to the sorted rebuild, and updates the dead copies that it would have to hold."""
    while count > 0 and ops[count - 1] > op:
        ops[count] = ops[count - 1]
        count -= 1
    ops[count] = op
    for k in range(g.output_start[op], g.output_start[op + 1]):
        seen[g.outputs[k]] = mark
    remaining = 0
    for k in range(holds):
        if g.writer[p.storage[held[k]]] != op:
            held[remaining] = held[k]
            remaining += 1
    for k in range(g.input_start[op], g.input_start[op + 1]):
        if seen[g.inputs[k]] != mark:
            seen[g.inputs[k]] = mark
            copy = _copy_at(p, g.inputs[k], at)
            if p.last[copy] < at:
                held[remaining] = copy
                remaining += 1
    return remaining


@njit(cache=True)
def _holding_fits(
    g: Arrays,
    p: Profile,
    held: np.ndarray,
    freed_bytes: int,
    idle_from: int,
    at: int,
    peak_bytes: int,
) -> bool:
    """Whether keeping `held` until `at` stays under the peak wherever it adds memory."""
    for copy in held:
        start, added_bytes = p.free_from[copy], 0
        for other in held:
            if p.free_from[other] <= start:
                added_bytes += g.size[p.storage[other]]
        if added_bytes > 0 and highest(p.tree, start, idle_from) + added_bytes >= peak_bytes:
            return False
        net_bytes = added_bytes - freed_bytes
        if net_bytes > 0 and highest(p.tree, max(start, idle_from), at) + net_bytes >= peak_bytes:
            return False
    return True


@njit(cache=True)
def _rebuild_bytes(
    g: Arrays, p: Profile, ops: np.ndarray, held: np.ndarray, at: int, wanted: np.ndarray
) -> int:
    """The most memory while `ops` run before position `at`. `wanted` is zeros, and left so."""
    live, most = p.before[at], 0
    for index in range(len(ops) - 1, -1, -1):
        op = ops[index]
        fresh = 0
        for k in range(g.output_start[op], g.output_start[op + 1]):
            value = g.outputs[k]
            fresh += g.size[value]
            if wanted[value] or p.last[_copy_at(p, value, at)] >= at:
                live -= g.size[value]
            wanted[value] = 0
        reused = 0
        for k in range(g.input_start[op], g.input_start[op + 1]):
            value = g.inputs[k]
            if not wanted[value] and p.last[_copy_at(p, value, at)] < at:
                wanted[value] = 1
                live += g.size[value]
                if g.may_overwrite[k]:
                    reused = g.size[value]
        most = max(most, live + fresh - reused + g.workspace[op])
    for copy in held:
        wanted[p.storage[copy]] = 0
    return most


@njit(cache=True)
def relax(g: Arrays, order: np.ndarray, level_bytes: int) -> np.ndarray:
    """Removes reruns, dearest per byte first, while keeping the older copy fits `level_bytes`."""
    while True:
        p = profile_of(g, order)
        # Each rerun answers for its share of the reruns that only feed it.
        seconds = np.zeros(len(order), np.float64)
        best_at, best_score = -1, 0.0
        for at in range(len(order)):
            first, stop = p.first_copy[at], p.first_copy[at + 1]
            if first == stop or p.older[first] < 0:
                continue
            seconds[at] = g.cost[order[at]] + 1e-12
            start, added_bytes = at, 0
            for copy in range(first, stop):
                if p.readers[copy]:
                    start = min(start, p.free_from[p.older[copy]])
                    added_bytes += g.size[p.storage[copy]]
            for k in range(p.first_read[at], p.first_read[at + 1]):
                if p.readers[p.reads[k]] == 1:
                    seconds[at] += seconds[p.born[p.reads[k]]]
            score = seconds[at] / (added_bytes + 1)
            if score > best_score and highest(p.tree, start, at) + added_bytes <= level_bytes:
                best_at, best_score = at, score
        if best_at < 0:
            return order
        order = without_idle_runs(g, order, best_at)
