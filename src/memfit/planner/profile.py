"""A graph as flat arrays, and the memory profile of an order: what the compiled search reads."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numba import njit

from memfit.planner.graph import Graph, Rerun

FREELY, NEVER = int(Rerun.FREELY), int(Rerun.NEVER)


class Arrays(NamedTuple):
    """Operator `o` reads `inputs[input_start[o]:input_start[o + 1]]`, and likewise writes."""

    input_start: np.ndarray
    inputs: np.ndarray
    may_overwrite: np.ndarray  # One flag for each entry of `inputs`.
    output_start: np.ndarray
    outputs: np.ndarray
    cost: np.ndarray
    workspace: np.ndarray
    rerun: np.ndarray
    size: np.ndarray
    writer: np.ndarray


class Profile(NamedTuple):
    """A copy is one storage as written by one run. Positions index the order."""

    memory: np.ndarray  # By position: while it runs.
    before: np.ndarray  # By position: just before it runs.
    tree: np.ndarray  # Range maxima of `memory`.
    first_copy: np.ndarray  # By position: the copy of its first output.
    first_read: np.ndarray  # By position: where its entries start in `reads`.
    reads: np.ndarray  # The copy behind each input of each run.
    storage: np.ndarray  # By copy.
    born: np.ndarray  # By copy.
    last: np.ndarray  # By copy: its last reader's position, or `born`.
    free_from: np.ndarray  # By copy: the first position at which keeping it would add memory.
    readers: np.ndarray  # By copy: how many runs read it.
    older: np.ndarray  # By copy: the previous copy of its storage, or -1.
    newest: np.ndarray  # By storage.


def to_arrays(graph: Graph) -> Arrays:
    ops = graph.operators
    inputs = [tuple(dict.fromkeys(op.inputs)) for op in ops]
    read = {storage for op in ops for storage in op.inputs}
    writer = np.zeros(len(graph.storage_bytes), np.int64)
    for index, op in enumerate(ops):
        writer[list(op.outputs)] = index

    def ints(values: Iterable[int]) -> np.ndarray:
        return np.fromiter(values, np.int64)

    return Arrays(
        input_start=np.cumsum(ints([0, *map(len, inputs)])),
        inputs=ints(s for storages in inputs for s in storages),
        may_overwrite=ints(
            s in op.overwrites for op, own in zip(ops, inputs, strict=True) for s in own
        ),
        output_start=np.cumsum(ints([0, *(len(op.outputs) for op in ops)])),
        outputs=ints(s for op in ops for s in op.outputs),
        cost=np.fromiter((op.cost_seconds for op in ops), np.float64),
        workspace=ints(op.workspace_bytes for op in ops),
        # Nothing would bring back an operator without readers, so it stays where it is.
        rerun=ints(op.rerun if read.intersection(op.outputs) else NEVER for op in ops),
        size=ints(graph.storage_bytes),
        writer=writer,
    )


@njit(cache=True)
def profile_of(g: Arrays, order: np.ndarray) -> Profile:
    n = len(order)
    first_copy = np.zeros(n + 1, np.int64)
    first_read = np.zeros(n + 1, np.int64)
    for at in range(n):
        op = order[at]
        first_copy[at + 1] = first_copy[at] + g.output_start[op + 1] - g.output_start[op]
        first_read[at + 1] = first_read[at] + g.input_start[op + 1] - g.input_start[op]
    reads = np.zeros(first_read[n], np.int64)
    storage = np.zeros(first_copy[n], np.int64)
    born = np.zeros(first_copy[n], np.int64)
    last = np.zeros(first_copy[n], np.int64)
    free_from = np.zeros(first_copy[n], np.int64)
    readers = np.zeros(first_copy[n], np.int64)
    older = np.zeros(first_copy[n], np.int64)
    newest = np.zeros(len(g.size), np.int64)
    for value in range(len(newest)):
        newest[value] = -1
    for at in range(n):
        op = order[at]
        for k in range(first_read[at + 1] - first_read[at]):
            copy = newest[g.inputs[g.input_start[op] + k]]
            reads[first_read[at] + k] = copy
            last[copy] = at
            free_from[copy] = at + 1
            readers[copy] += 1
        for k in range(first_copy[at + 1] - first_copy[at]):
            copy, value = first_copy[at] + k, g.outputs[g.output_start[op] + k]
            storage[copy], older[copy], newest[value] = value, newest[value], copy
            born[copy], last[copy], free_from[copy] = at, at, at + 1

    memory = np.zeros(n, np.int64)
    before = np.zeros(n, np.int64)
    live = 0
    for at in range(n):
        op = order[at]
        before[at] = live
        dying = reused = 0
        for k in range(first_read[at + 1] - first_read[at]):
            copy = reads[first_read[at] + k]
            if last[copy] == at:
                dying += g.size[storage[copy]]
                if g.may_overwrite[g.input_start[op] + k]:
                    reused = g.size[storage[copy]]
                    free_from[copy] = at
        for copy in range(first_copy[at], first_copy[at + 1]):
            live += g.size[storage[copy]]
            if last[copy] == at:
                dying += g.size[storage[copy]]
        memory[at] = live - reused + g.workspace[op]
        live -= dying

    tree = np.zeros(2 * n, np.int64)
    for at in range(n):
        tree[n + at] = memory[at]
    for node in range(n - 1, 0, -1):
        tree[node] = max(tree[2 * node], tree[2 * node + 1])
    return Profile(
        memory, before, tree, first_copy, first_read, reads,
        storage, born, last, free_from, readers, older, newest,
    )  # fmt: skip


@njit(cache=True)
def highest(tree: np.ndarray, start: int, stop: int) -> int:
    """The most memory at positions `start <= at < stop`, or far below zero if there are none."""
    most = -(2**62)
    start += len(tree) // 2
    stop += len(tree) // 2
    while start < stop:
        if start & 1:
            most = max(most, tree[start])
        if stop & 1:
            most = max(most, tree[stop - 1])
        start, stop = (start + 1) // 2, stop // 2
    return most


@njit(cache=True)
def without_idle_runs(g: Arrays, order: np.ndarray, skip: int) -> np.ndarray:
    """Drops position `skip`, then every run that is neither read nor bound to its place."""
    runs = np.zeros(len(g.cost), np.int64)
    for op in order:
        runs[op] += 1
    wanted = np.zeros(len(g.size), np.int64)
    kept = np.zeros(len(order), np.int64)
    start = len(order)
    for at in range(len(order) - 1, -1, -1):
        op = order[at]
        runs[op] -= 1
        if at == skip:
            continue
        needed = runs[op] == 0 and g.rerun[op] != FREELY
        for k in range(g.output_start[op], g.output_start[op + 1]):
            needed = needed or wanted[g.outputs[k]] == 1
            wanted[g.outputs[k]] = 0
        if needed:
            start -= 1
            kept[start] = op
            for k in range(g.input_start[op], g.input_start[op + 1]):
                wanted[g.inputs[k]] = 1
    return kept[start:]
