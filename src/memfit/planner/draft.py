"""A schedule that can be edited in compiled code, and what an edit does to its memory.

A run is one execution of an operator, and a copy is one output of one run. An edit inserts and
removes runs, and notes the runs at which copies now die. Its effect is then read off the memory
profile in one pass, and the edit is committed or undone. Most are undone, which costs little.
"""

from typing import NamedTuple

import numpy as np

from memfit.planner.tables import (
    FREELY,
    NEVER,
    Table,
    Tables,
    entry,
    kernel,
    record_type,
    vector_kernel,
)

SHIFT = 24
"""A run's key is its position shifted by this much. Those of an open edit lie in between."""
MOST_INSERTS = 2048
"""In one edit."""

_RUN = record_type(
    key=np.int64,
    own_bytes=np.int64,  # What it adds while it runs.
    change_bytes=np.int64,  # What the open edit adds to all that follows it.
    next_own_bytes=np.int64,
    next_bytes=np.int64,
    op=np.int64,  # -1 once it is removed.
    older=np.int64,
    newer=np.int64,
    copies=np.int64,
    is_touched=np.int64,
)
_COUNTS = record_type(
    length=np.int64,
    runs=np.int64,
    copies=np.int64,
    open_runs=np.int64,  # With those of the open edit.
    open_copies=np.int64,
    touched=np.int64,
    logged=np.int64,
    doubted=np.int64,
    work=np.int64,  # Elementary steps so far: a clock that is the same on every machine.
    change_seconds=np.float64,
)


class Draft(NamedTuple):
    runs: Table
    """Row `op` is no run, but heads the list of that operator's runs."""
    last: np.ndarray
    """By copy: the last run that reads it, or else its own."""
    order: np.ndarray
    memory: np.ndarray
    """By position. Floats, whose sums are exact at these sizes and quicker."""
    counts: Table
    touched: np.ndarray
    log: np.ndarray
    """Rows of a kind of change, its place and the old content."""
    doubted: np.ndarray
    """Runs that may have lost their last reader."""
    spare: np.ndarray


_LAST, _NEWER, _OLDER, _OP = np.arange(4)


def new_draft(g: Tables, length: int) -> Draft:
    """With room for orders of up to this length."""
    runs = len(g.ops) + 2 * (length + MOST_INSERTS)
    writes = g.ops["writes_to"] - g.ops["writes_from"]
    copies = len(g.values) + runs * int(writes[g.ops["rerun"] != NEVER].max(initial=1))
    changes = 32 * MOST_INSERTS + len(g.reads) + 2 * len(g.values)
    return Draft(
        runs=np.zeros(runs, _RUN),
        last=np.zeros(copies, np.int64),
        order=np.zeros(runs, np.int64),
        memory=np.zeros(runs, np.float64),
        counts=np.zeros(1, _COUNTS),
        touched=np.zeros(runs, np.int64),
        log=np.zeros((changes, 3), np.int64),
        doubted=np.zeros(changes, np.int64),
        spare=np.zeros((2, runs), np.float64),
    )


@entry
def load(g: Tables, d: Draft, ops: np.ndarray) -> None:
    c, runs, heads = d.counts[0], d.runs, len(g.ops)
    for op in range(heads):
        runs[op].key, runs[op].newer, runs[op].older = -(1 << SHIFT), -1, op
    c.length, c.runs, c.copies = len(ops), heads + len(ops), 0
    for at in range(len(ops)):
        op, run = g.ops[ops[at]], heads + at
        head, it = runs[ops[at]], runs[run]
        it.key, it.op, it.copies, it.is_touched = at << SHIFT, ops[at], c.copies, 0
        it.older, it.newer, it.change_bytes = head.older, -1, 0
        for k in range(op.reads_from, op.reads_to):
            value = g.values[g.reads[k].value]
            d.last[runs[runs[value.writer].older].copies + value.rank] = run
        runs[head.older].newer = run
        head.older = d.order[at] = run
        for _ in range(op.writes_from, op.writes_to):
            d.last[c.copies] = run
            c.copies += 1
    live_bytes = 0
    for at in range(len(ops)):
        op, it = g.ops[ops[at]], runs[heads + at]
        it.own_bytes = _own_bytes(g, d, heads + at)
        d.memory[at] = live_bytes + it.own_bytes
        for value in range(op.writes_from, op.writes_to):
            live_bytes += g.values[value].nbytes
            runs[d.last[it.copies + value - op.writes_from]].change_bytes += g.values[value].nbytes
        live_bytes -= it.change_bytes
        it.change_bytes = 0
    c.open_runs, c.open_copies = c.runs, c.copies
    c.work += 16 * len(ops)


@kernel
def store(d: Draft, ops: np.ndarray) -> int:
    """Writes the order of operators, and gives its length."""
    length = d.counts[0].length
    for at in range(length):
        ops[at] = d.runs[d.order[at]].op
    d.counts[0].work += length
    return length


@kernel
def is_full(d: Draft) -> bool:
    """Removed runs keep their rows until the draft is loaded again."""
    return d.counts[0].runs + MOST_INSERTS >= len(d.runs)


@kernel
def is_too_long(g: Tables, d: Draft) -> bool:
    return 2 * (d.counts[0].length + MOST_INSERTS) > len(d.runs) - len(g.ops)


@kernel
def key_before(at: int) -> int:
    """Later than all that an open edit has inserted before this position."""
    return (at << SHIFT) - 1


@kernel
def run_before(runs: Table, op: int, key: int) -> int:
    """The newest run of `op` before the key; `op` itself if there is none."""
    run = op
    while runs[run].newer >= 0 and runs[runs[run].newer].key < key:
        run = runs[run].newer
    return run


@kernel
def keeps_place(g: Tables, runs: Table, run: int) -> bool:
    return runs[run].older == runs[run].op and g.ops[runs[run].op].rerun != FREELY


@kernel
def _own_bytes(g: Tables, d: Draft, run: int) -> int:
    op = g.ops[d.runs[run].op]
    for k in range(op.reads_from, op.reads_to):
        if g.reads[k].may_overwrite:
            value = g.values[g.reads[k].value]
            writer = run_before(d.runs, value.writer, d.runs[run].key)
            if d.last[d.runs[writer].copies + value.rank] == run:
                return op.own_bytes - value.nbytes
    return op.own_bytes


@kernel
def _note(counts: Table, log: np.ndarray, kind: int, place: int, old: int) -> None:
    row = counts[0].logged
    log[row, 0], log[row, 1], log[row, 2] = kind, place, old
    counts[0].logged += 1


@kernel
def _touch(d: Draft, run: int, nbytes: int) -> None:
    it, c = d.runs[run], d.counts[0]
    if not it.is_touched:
        it.is_touched, d.touched[c.touched] = 1, run
        c.touched += 1
    it.change_bytes += nbytes


@kernel
def _set_last(d: Draft, copy: int, nbytes: int, run: int) -> None:
    _note(d.counts, d.log, _LAST, copy, d.last[copy])
    _touch(d, d.last[copy], nbytes)
    _touch(d, run, -nbytes)
    d.last[copy] = run


@kernel
def _link(d: Draft, older: int, newer: int) -> None:
    _note(d.counts, d.log, _NEWER, older, d.runs[older].newer)
    d.runs[older].newer = newer
    if newer >= 0:
        _note(d.counts, d.log, _OLDER, newer, d.runs[newer].older)
        d.runs[newer].older = older


@kernel
def _doubt(d: Draft, run: int) -> None:
    d.doubted[d.counts[0].doubted] = run
    d.counts[0].doubted += 1


@kernel
def _last_reader(g: Tables, d: Draft, value: int, writer: int, key: int) -> int:
    found, it = writer, g.values[value]
    for k in range(it.readers_from, it.readers_to):
        run = run_before(d.runs, g.readers[k], key)
        if d.runs[run].key > d.runs[found].key:
            found = run
    d.counts[0].work += 4 * (it.readers_to - it.readers_from)
    return found


@kernel
def _is_free(g: Tables, value: int) -> bool:
    """Whether it makes no difference how long the value lives."""
    return g.values[value].nbytes == 0 and g.ops[g.values[value].writer].rerun == NEVER


@kernel
def _has_room(g: Tables, d: Draft, index: int) -> bool:
    """Whether the log can take one more run of the operator. Compiled code checks no index."""
    op = g.ops[index]
    rows = 4 + op.reads_to - op.reads_from + 2 * (op.writes_to - op.writes_from)
    return d.counts[0].logged + rows <= len(d.log)


@kernel
def insert(g: Tables, d: Draft, index: int, at: int) -> int:
    """Runs an operator before a position. Gives the run, or -1, after which the edit is void."""
    c, runs, op = d.counts[0], d.runs, g.ops[index]
    inserted = c.open_runs - c.runs
    key = (at << SHIFT) - (1 << (SHIFT - 1)) + inserted
    older = run_before(runs, index, key)
    if op.rerun == NEVER or (op.rerun != FREELY and older == index):
        return -1
    if inserted == MOST_INSERTS or not _has_room(g, d, index):
        return -1
    run, it = c.open_runs, runs[c.open_runs]
    it.key, it.op, it.copies, it.is_touched, it.change_bytes = key, index, c.open_copies, 0, 0
    c.open_runs += 1
    c.open_copies += op.writes_to - op.writes_from
    c.change_seconds += op.seconds
    c.work += 24 + 12 * (op.reads_to - op.reads_from)
    _touch(d, run, 0)
    for k in range(op.reads_from, op.reads_to):
        value = g.values[g.reads[k].value]
        writer = run_before(runs, value.writer, key)
        if writer == value.writer:
            return -1
        copy = runs[writer].copies + value.rank
        if runs[d.last[copy]].key < key and not _is_free(g, g.reads[k].value):
            _set_last(d, copy, value.nbytes, run)
    for rank in range(op.writes_to - op.writes_from):
        d.last[it.copies + rank] = run
        copy, nbytes = runs[older].copies + rank, g.values[op.writes_from + rank].nbytes
        if older != index and runs[d.last[copy]].key > key:
            _set_last(d, it.copies + rank, nbytes, d.last[copy])
            _set_last(d, copy, nbytes, _last_reader(g, d, op.writes_from + rank, older, key))
    _link(d, run, runs[older].newer)
    _link(d, older, run)
    _doubt(d, run)
    if older != index:
        _doubt(d, older)
    return run


@kernel
def _is_read(g: Tables, d: Draft, run: int) -> bool:
    op = g.ops[d.runs[run].op]
    for rank in range(op.writes_to - op.writes_from):
        if d.last[d.runs[run].copies + rank] != run:
            return True
    return False


@kernel
def remove(g: Tables, d: Draft, run: int) -> bool:
    """Its readers get the older copies. False, with nothing changed, if it has to stay."""
    c, runs, it = d.counts[0], d.runs, d.runs[run]
    if it.op < 0 or not _has_room(g, d, it.op):
        return False
    op = g.ops[it.op]
    if it.older == it.op and (op.rerun != FREELY or it.newer < 0 or _is_read(g, d, run)):
        return False
    c.change_seconds -= op.seconds
    c.work += 24 + 12 * (op.reads_to - op.reads_from)
    _touch(d, run, 0)
    _link(d, it.older, it.newer)
    _note(d.counts, d.log, _OP, run, it.op)
    it.op = -1
    for rank in range(op.writes_to - op.writes_from):
        if d.last[it.copies + rank] != run:
            nbytes = g.values[op.writes_from + rank].nbytes
            _set_last(d, runs[it.older].copies + rank, nbytes, d.last[it.copies + rank])
            _set_last(d, it.copies + rank, nbytes, run)
    for k in range(op.reads_from, op.reads_to):
        value = g.values[g.reads[k].value]
        writer = run_before(runs, value.writer, it.key)
        copy = runs[writer].copies + value.rank
        if d.last[copy] == run and not _is_free(g, g.reads[k].value):
            _set_last(d, copy, value.nbytes, _last_reader(g, d, g.reads[k].value, writer, it.key))
            if d.last[copy] == writer:
                _doubt(d, writer)
    return True


@kernel
def prune(g: Tables, d: Draft) -> None:
    """Removes the runs that the edit has left without a reader."""
    c = d.counts[0]
    while c.doubted:
        c.doubted -= 1
        run = d.doubted[c.doubted]
        if d.runs[run].op >= 0 and not _is_read(g, d, run):
            remove(g, d, run)


@vector_kernel
def excess_of(memory: np.ndarray, start: int, stop: int, level: float, other: float) -> float:
    """How much more the positions stand above `level` than above `other`, in sum."""
    total = 0.0
    for at in range(np.uint64(start), np.uint64(stop)):
        total += max(memory[at] - level, 0.0) - max(memory[at] - other, 0.0)
    return total


@kernel
def _sort_touched(d: Draft) -> None:
    """A shell sort, since compiled NumPy would allocate."""
    count, touched, gap = d.counts[0].touched, d.touched, 1
    while gap < count // 9:
        gap = 3 * gap + 1
    while gap:
        for k in range(gap, count):
            run, to = touched[k], k
            while to >= gap and d.runs[touched[to - gap]].key > d.runs[run].key:
                touched[to] = touched[to - gap]
                to -= gap
            touched[to] = run
        gap //= 3


@kernel
def weigh(g: Tables, d: Draft, level_bytes: float) -> float:
    """What the edit adds to the excess: the bytes above the level, summed over all positions."""
    c, memory = d.counts[0], d.memory
    _sort_touched(d)
    excess, change_bytes, done = 0.0, 0, 0
    for k in range(c.touched):
        run = d.touched[k]
        it = d.runs[run]
        at = (it.key + (1 << SHIFT) - 1) >> SHIFT
        if change_bytes and at > done:
            excess += excess_of(memory, done, at, level_bytes - change_bytes, level_bytes)
            c.work += (at - done) >> 2
        done = at
        if run < c.runs:
            excess -= max(memory[at] - level_bytes, 0.0)
            done += 1
        if it.op >= 0:
            it.next_own_bytes = _own_bytes(g, d, run)
            it.next_bytes = memory[at] - d.runs[d.order[at]].own_bytes
            it.next_bytes += change_bytes + it.next_own_bytes
            excess += max(it.next_bytes - level_bytes, 0.0)
        change_bytes += it.change_bytes
    c.work += 24 * c.touched
    return excess


@kernel
def commit(d: Draft) -> None:
    """For an edit that has been weighed."""
    c, runs, order, memory = d.counts[0], d.runs, d.order, d.memory
    if not c.touched:
        return
    start = done = to = (runs[d.touched[0]].key + (1 << SHIFT) - 1) >> SHIFT
    change_bytes = 0
    for k in range(c.touched + 1):
        run = d.touched[min(k, c.touched - 1)]
        it = runs[run]
        at = (it.key + (1 << SHIFT) - 1) >> SHIFT
        if k == c.touched:
            at = done if to == done else c.length
        for old in range(done, at):
            d.spare[0, to], d.spare[1, to] = order[old], memory[old] + change_bytes
            to += 1
        done = at
        if k < c.touched:
            done += run < c.runs
            if it.op >= 0:
                it.own_bytes, d.spare[0, to], d.spare[1, to] = it.next_own_bytes, run, it.next_bytes
                to += 1
            change_bytes += it.change_bytes
    for at in range(start, to):
        order[at], memory[at] = d.spare[0, at], d.spare[1, at]
        runs[order[at]].key = at << SHIFT
    c.length += to - done
    c.work += 2 * (to - start)
    c.runs, c.copies, c.logged = c.open_runs, c.open_copies, 0
    undo(d)


@kernel
def undo(d: Draft) -> None:
    c = d.counts[0]
    for row in range(c.logged - 1, -1, -1):
        kind, place, old = d.log[row, 0], d.log[row, 1], d.log[row, 2]
        if kind == _LAST:
            d.last[place] = old
        elif kind == _NEWER:
            d.runs[place].newer = old
        elif kind == _OLDER:
            d.runs[place].older = old
        else:
            d.runs[place].op = old
    for k in range(c.touched):
        d.runs[d.touched[k]].is_touched = d.runs[d.touched[k]].change_bytes = 0
    c.open_runs, c.open_copies = c.runs, c.copies
    c.touched = c.logged = c.doubted = 0
    c.change_seconds = 0.0
