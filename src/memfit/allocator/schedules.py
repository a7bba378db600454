"""Whether a planned step fits in reserved bytes, and not only in live ones."""

from collections.abc import Callable, Iterator, Sequence

from memfit.allocator.model import LARGE_SEGMENT, Allocator, Block
from memfit.planner.graph import Graph

_STEPS = 3
"""The first finds a cache that is laid out for something else, and leaves the optimizer's state."""


def serves(
    allocator: Allocator,
    graph: Graph,
    order: Sequence[int],
    lasting_bytes: int,
    requested: Callable[[int], int],
) -> bool:
    """`lasting_bytes` come with the first step's last operator, and stay. `requested` turns one of
    the graph's sizes, which allow for the allocator's rounding, into what is asked for."""
    dying = list(_dying(graph, order))[::-1]
    for step in range(_STEPS):
        live: dict[int, Block | None] = {}
        for at, index in enumerate(order):
            op = graph.operators[index]
            if step == 0 and at == len(order) - 1 and not _take(allocator, lasting_bytes):
                return False
            reused = next((storage for storage in op.overwrites if storage in dying[at]), None)
            sizes = {it: graph.storage_bytes[it] for it in op.outputs[reused is not None :]}
            if reused is not None:
                live[op.outputs[0]] = live.pop(reused)
            for storage, nbytes in (sizes | {-1: op.workspace_bytes}).items():
                live[storage] = allocator.allocate(requested(nbytes)) if nbytes else None
                if nbytes and live[storage] is None:
                    return False
            for storage in (-1, *dying[at]):
                if block := live.pop(storage, None):
                    allocator.free(block)
    return True


def _dying(graph: Graph, order: Sequence[int]) -> Iterator[set[int]]:
    """From the last run to the first: what nothing later reads."""
    wanted: set[int] = set()
    for index in reversed(order):
        op = graph.operators[index]
        yield {*op.inputs, *op.outputs} - wanted
        wanted.difference_update(op.outputs)
        wanted.update(op.inputs)


def _take(allocator: Allocator, nbytes: int) -> bool:
    pieces = (min(LARGE_SEGMENT, nbytes - start) for start in range(0, nbytes, LARGE_SEGMENT))
    return all(allocator.allocate(piece) for piece in pieces)
