"""A graph as flat tables, which is what compiled code can read."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from memfit.planner.graph import Graph, Rerun

FREELY, NEVER = int(Rerun.FREELY), int(Rerun.NEVER)

Table = Any
"""A NumPy array of records."""

_compiler: Any = functools.partial(njit, _nrt=False, error_model="numpy", no_cfunc_wrapper=True)
kernel = _compiler(forceinline=True, no_cpython_wrapper=True)
"""For functions that allocate nothing. Counting references would take most of their time."""
vector_kernel = _compiler(fastmath=True, no_cpython_wrapper=True)
entry = _compiler(cache=True, nogil=True)
"""For those that Python calls. Numba's cache sees a change only to the entry's own file."""


def record_type(**fields: type) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


_OPERATOR = record_type(
    seconds=np.float64,
    own_bytes=np.int64,  # Its outputs and its workspace.
    reads_from=np.int64,
    reads_to=np.int64,
    writes_from=np.int64,
    writes_to=np.int64,
    part=np.int64,
    rerun=np.int64,
)
_READ = record_type(value=np.int64, may_overwrite=np.int64)
_VALUE = record_type(
    nbytes=np.int64,
    writer=np.int64,
    rank=np.int64,  # Among its writer's outputs.
    readers_from=np.int64,
    readers_to=np.int64,
)


class Tables(NamedTuple):
    """Values are the storages, numbered so that each operator's outputs follow each other."""

    ops: Table
    reads: Table
    values: Table
    readers: np.ndarray


def tables_of(graph: Graph) -> Tables:
    ops, size = graph.operators, graph.storage_bytes
    written = [
        (s, index, rank) for index, op in enumerate(ops) for rank, s in enumerate(op.outputs)
    ]
    number = {storage: k for k, (storage, _, _) in enumerate(written)}
    readers: list[list[int]] = [[] for _ in written]
    reads: list[tuple[int, bool]] = []
    rows, writes_to = [], 0
    for index, op in enumerate(ops):
        reads_from, writes_from = len(reads), writes_to
        for storage in dict.fromkeys(op.inputs):
            reads.append((number[storage], storage in op.overwrites))
            readers[number[storage]].append(index)
        writes_to += len(op.outputs)
        own_bytes = op.workspace_bytes + sum(size[storage] for storage in op.outputs)
        ranges = reads_from, len(reads), writes_from, writes_to
        rows.append((op.cost_seconds, own_bytes, *ranges, op.part, op.rerun))
    spans = itertools.pairwise(itertools.accumulate(map(len, readers), initial=0))
    values = [(size[s], *place, *span) for (s, *place), span in zip(written, spans, strict=True)]
    return Tables(
        _table(rows, _OPERATOR),
        _table(reads, _READ),
        _table(values, _VALUE),
        np.fromiter(itertools.chain.from_iterable(readers), np.int64),
    )


def _table(rows: list[Any], kind: np.dtype) -> Table:
    """Padding is zeroed, so that equal graphs have equal bytes."""
    table = np.zeros(len(rows), kind)
    for name, column in zip(kind.names or (), zip(*rows, strict=True), strict=False):
        table[name] = column
    return table
