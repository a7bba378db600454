"""The random edits that the search tries. Each gives False if it turns out not to be possible."""

from typing import NamedTuple

import numpy as np

from memfit.planner.draft import (
    MOST_INSERTS,
    SHIFT,
    Draft,
    insert,
    keeps_place,
    key_before,
    remove,
    run_before,
)
from memfit.planner.repeats import Repeats
from memfit.planner.tables import FREELY, NEVER, Table, Tables, kernel, record_type

_LONGEST_CHAIN = 400
_LONGEST_DRAG = 48
"""So many ancestors may have their first run brought forward along with an operator."""

_DICE = record_type(
    seed=np.uint64,
    stamp=np.int64,
    spot=np.int64,  # A position where memory is short.
    alive=np.int64,  # How many copies are listed as alive there.
    price=np.float64,  # What a byte is typically worth, in seconds.
)


class Dice(NamedTuple):
    state: Table
    alive: np.ndarray
    """Rows of a run and one of its values."""
    chain: np.ndarray
    stamps: np.ndarray


def new_dice(g: Tables) -> Dice:
    state = np.zeros(1, _DICE)
    state["seed"] = 0x9E3779B97F4A7C15
    state["price"] = g.ops["seconds"].sum() / max(g.values["nbytes"].sum(), 1)
    alive = np.zeros((len(g.values) + 1, 2), np.int64)
    return Dice(state, alive, np.zeros(MOST_INSERTS, np.int64), np.zeros(len(g.ops), np.int64))


@kernel
def uniform(state: Table) -> float:
    """Xorshift: the same numbers on every machine, and none taken from the user's generators."""
    x = state[0].seed
    x ^= x << np.uint64(13)
    x ^= x >> np.uint64(7)
    x ^= x << np.uint64(17)
    state[0].seed = x
    return (np.int64(x >> np.uint64(11)) + 0.5) * 2.0**-53


@kernel
def between(state: Table, low: int, high: int) -> int:
    """Both are included."""
    return low + int(uniform(state) * (high - low + 1))


@kernel
def aim(g: Tables, d: Draft, dice: Dice, level_bytes: float) -> None:
    """Picks a position above the level, or a high one, and lists what is idle there."""
    c, s = d.counts[0], dice.state[0]
    best = -1.0
    for _ in range(8):
        at = between(dice.state, 0, c.length - 1)
        if d.memory[at] > best:
            s.spot, best = at, d.memory[at]
    seen = 0
    for at in range(c.length):
        if d.memory[at] > level_bytes:
            seen += 1
            if uniform(dice.state) * seen < 1:
                s.spot = at
    s.alive = 0
    for at in range(s.spot + 1):
        it = d.runs[d.order[at]]
        op = g.ops[it.op]
        for value in range(op.writes_from, op.writes_to):
            last = d.last[it.copies + value - op.writes_from]
            if d.runs[last].key > s.spot << SHIFT and g.values[value].nbytes:
                dice.alive[s.alive, 0], dice.alive[s.alive, 1] = d.order[at], value
                s.alive += 1
    c.work += c.length + 4 * (s.spot + seen)


@kernel
def _first_read(g: Tables, d: Draft, value: int, key: int) -> int:
    """The position of the value's first reader after the key, or else the last position."""
    found, it = (d.counts[0].length - 1) << SHIFT, g.values[value]
    for k in range(it.readers_from, it.readers_to):
        run = d.runs[run_before(d.runs, g.readers[k], key + 1)].newer
        if run >= 0:
            found = min(found, d.runs[run].key)
    d.counts[0].work += 4 * (it.readers_to - it.readers_from)
    return found >> SHIFT


@kernel
def _place(
    g: Tables, d: Draft, dice: Dice, index: int, at: int, price: float, merge: float
) -> bool:
    """Runs an operator before a position, after the ancestors that are needed or cheap.

    An ancestor is cheap if holding its output would cost more, at `price` seconds a byte. Each
    new run stands in for the operator's next one with the chance `merge`.
    """
    s, chain, key = dice.state[0], dice.chain, key_before(at)
    part = g.ops[d.runs[d.order[at]].op].part
    if g.ops[index].part != part:
        return False
    s.stamp += 1
    chain[0], count, done = index, 1, 0
    while done < count:
        op = g.ops[chain[done]]
        done += 1
        for k in range(op.reads_from, op.reads_to):
            value = g.values[g.reads[k].value]
            source = g.ops[value.writer]
            if dice.stamps[value.writer] == s.stamp:
                continue
            run = run_before(d.runs, value.writer, key)
            if run == value.writer:
                if source.rerun != FREELY or source.part != part or count >= _LONGEST_DRAG:
                    return False
            elif (
                source.rerun == NEVER
                or source.part != part
                or count == _LONGEST_CHAIN
                or d.runs[d.last[d.runs[run].copies + value.rank]].key > key
                or source.seconds >= price * value.nbytes * (0.5 + uniform(dice.state))
            ):
                continue
            dice.stamps[value.writer] = s.stamp
            chain[count] = value.writer
            count += 1
        d.counts[0].work += 8 * (op.reads_to - op.reads_from)
    for k in range(1, count):
        member, to = chain[k], k
        while to and chain[to - 1] > member:
            chain[to] = chain[to - 1]
            to -= 1
        chain[to] = member
    for k in range(count):
        chain[k] = insert(g, d, chain[k], at)
        if chain[k] < 0:
            return False
    for k in range(count - 1, -1, -1):
        newer = d.runs[chain[k]].newer
        if newer >= 0 and uniform(dice.state) < merge:
            remove(g, d, newer)
    return True


@kernel
def _any_price(dice: Dice) -> float:
    draw = uniform(dice.state)
    return 0.0 if draw < 0.3 else dice.state[0].price * 2.0 ** (14 * draw - 7)


@kernel
def relieve(g: Tables, d: Draft, dice: Dice) -> bool:
    """Clears a copy from the spot: makes it later, or has its last reader come sooner."""
    s = dice.state[0]
    if not s.alive:
        return False
    row, rival = between(dice.state, 0, s.alive - 1), between(dice.state, 0, s.alive - 1)
    if g.values[dice.alive[rival, 1]].nbytes > g.values[dice.alive[row, 1]].nbytes:
        row = rival
    it, value = d.runs[dice.alive[row, 0]], dice.alive[row, 1]
    if it.op < 0:
        return False
    last = d.runs[d.last[it.copies + g.values[value].rank]]
    born = it.key >> SHIFT
    spot = max(s.spot, born)
    if last.key <= spot << SHIFT:
        return False
    if uniform(dice.state) < 0.2 and spot > born:
        at = spot - int((spot - born) * uniform(dice.state) ** 3)
        return g.ops[last.op].rerun != NEVER and _place(g, d, dice, last.op, at, 0.0, 1.0)
    at = _first_read(g, d, value, spot << SHIFT)
    if uniform(dice.state) < 0.3:
        at = between(dice.state, spot + 1, at)
    merge = 1.0 if uniform(dice.state) < 0.6 else uniform(dice.state) - 0.5
    return g.ops[it.op].rerun != NEVER and _place(g, d, dice, it.op, at, _any_price(dice), merge)


@kernel
def keep(g: Tables, d: Draft, dice: Dice) -> bool:
    """Holds a copy that was recomputed."""
    for _ in range(16):
        run = d.order[between(dice.state, 0, d.counts[0].length - 1)]
        if d.runs[run].older != d.runs[run].op:
            return remove(g, d, run)
    return False


@kernel
def shift(g: Tables, d: Draft, dice: Dice) -> bool:
    """Moves a run to any place between its inputs and its first reader."""
    length = d.counts[0].length
    at = between(dice.state, 0, length - 1)
    run = d.order[at]
    if keeps_place(g, d.runs, run):
        return False
    it, op, low, high = d.runs[run], g.ops[d.runs[run].op], 0, length - 1
    if uniform(dice.state) < 0.5:
        for k in range(op.reads_from, op.reads_to):
            writer = run_before(d.runs, g.values[g.reads[k].value].writer, it.key)
            low = max(low, (d.runs[writer].key >> SHIFT) + 1)
        if uniform(dice.state) < 0.2:
            low = max(2 * low - at - 2, 0)  # It takes some of its ancestors along.
        high = at - 1
    else:
        for value in range(op.writes_from, op.writes_to):
            high = min(high, _first_read(g, d, value, it.key))
        low = at + 2
    if low > high:
        return False
    draw = uniform(dice.state)
    to = (low if high < at else high) if draw < 0.3 else between(dice.state, low, high)
    if not _place(g, d, dice, it.op, to, 0.0, 1.0 if to < at else 0.0):
        return False
    remove(g, d, run)
    return True


@kernel
def _twin(r: Repeats, op: int, blocks: int) -> int:
    """The same operator so many blocks on; -1 if there is none."""
    it = r.twins[op]
    if it.count == 1:
        return op
    return r.members[it.first + it.rank + blocks] if 0 <= it.rank + blocks < it.count else -1


@kernel
def _first_position(d: Draft, op: int) -> int:
    return d.runs[d.runs[op].newer].key >> SHIFT


@kernel
def transplant(g: Tables, d: Draft, r: Repeats, dice: Dice) -> bool:
    """Gives one block the schedule of another."""
    begin = between(dice.state, 0, len(g.ops) - 1)
    for _ in range(8):
        if not r.twins[begin].period:
            begin = between(dice.state, 0, len(g.ops) - 1)
    period = r.twins[begin].period
    for op in range(begin, min(begin + period, len(g.ops))):
        if g.ops[op].rerun != FREELY:
            begin = op
            break
    it = r.twins[begin]
    if not period or it.count < 3:
        return False
    blocks = 1 if uniform(dice.state) < 0.5 else -1
    if uniform(dice.state) < 0.3:
        blocks = between(dice.state, 0, it.count - 2) - it.rank
    end, target, target_end = (
        _twin(r, begin, 1),
        _twin(r, begin, blocks),
        _twin(r, begin, blocks + 1),
    )
    if not blocks or min(end, target, target_end) < 0:
        return False
    start, stop = _first_position(d, begin) + 1, _first_position(d, end)
    to, to_stop = _first_position(d, target) + 1, _first_position(d, target_end)
    if stop - start > MOST_INSERTS or to > to_stop:
        return False
    is_alike = stop - start == to_stop - to
    for at in range(start, stop if is_alike else start):
        theirs = _twin(r, d.runs[d.order[at]].op, blocks)
        is_alike = is_alike and theirs == d.runs[d.order[at - start + to]].op
    d.counts[0].work += 4 * (stop - start)
    if is_alike:
        return False

    # Runs that keep their place stay, and the others go before the twin of the next such run.
    place = to_stop
    for at in range(stop - 1, start - 1, -1):
        op = _twin(r, d.runs[d.order[at]].op, blocks)
        is_fixed = keeps_place(g, d.runs, d.order[at])
        if is_fixed and op >= 0:
            place = _first_position(d, op)
        dice.chain[at - start] = -1 if is_fixed or op < 0 else place
    for at in range(start, stop):
        place = dice.chain[at - start]
        if place >= 0:
            op = _twin(r, d.runs[d.order[at]].op, blocks)
            if g.ops[op].part != g.ops[d.runs[d.order[place]].op].part:
                return False
            if insert(g, d, op, place) < 0:
                return False
    for at in range(to_stop - 1, to - 1, -1):
        remove(g, d, d.order[at])
    return True
