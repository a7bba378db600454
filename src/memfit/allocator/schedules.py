"""Replays a planned step on the allocator model, to see whether it can be served."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from memfit.allocator.model import LARGE_SEGMENT, Allocator, Block
from memfit.planner.graph import Graph, Move, Transfer

_MOST_BLOCKS = 8
_STEPS = 3
"""Several steps are played, since the first finds an unsuited cache and makes optimizer state."""


class OptimizerBlocks(NamedTuple):
    """What the graph's last operator, the optimizer's step, asks of the allocator."""

    new_state_bytes: int = 0
    parameter_sizes: Sequence[int] = ()
    """State and temporaries are taken to be many tensors of these sizes, and not one block."""

    def pieces(self, nbytes: int) -> Iterator[int]:
        copies = max(round(nbytes / (sum(self.parameter_sizes) or 1)), 1)
        for size in (size for size in self.parameter_sizes for _ in range(copies)):
            if 0 < size <= nbytes:
                nbytes -= size
                yield size
        yield from (min(LARGE_SEGMENT, nbytes - at) for at in range(0, nbytes, LARGE_SEGMENT))


def serves(
    allocator: Allocator,
    graph: Graph,
    order: Sequence[int],
    optimizer: OptimizerBlocks,
    requested: Callable[[int], int],
    transfers: Sequence[Transfer] = (),
) -> bool:
    """Whether the allocator can serve a few steps. It is left as they leave it.

    `requested` turns one of the graph's sizes, which allow for rounding, into what is asked for.
    """
    dying = list(_dying(graph, order))[::-1]
    on_host = graph.offloading.on_host if graph.offloading else frozenset()
    moves: dict[int, list[Transfer]] = {}
    for transfer in transfers:
        moves.setdefault(transfer.position, []).append(transfer)
    for step in range(_STEPS):
        live: dict[int, Block | None] = {}
        changes_before = allocator.changes
        for at, index in enumerate(order):
            for _, move, storage in moves.get(at, ()):
                if move is Move.RELEASE and (block := live.pop(storage)):
                    allocator.free(block)
                elif move is Move.FETCH:
                    live[storage] = allocator.allocate(requested(graph.storage_bytes[storage]))
                    if live[storage] is None:
                        return False
            op = graph.operators[index]
            reused = next((storage for storage in op.overwrites if storage in dying[at]), None)
            if reused is not None:
                live[op.outputs[0]] = live.pop(reused)
            sizes = {
                storage: requested(graph.storage_bytes[storage])
                for storage in op.outputs[reused is not None :]
                if storage not in on_host
            }
            workspace = list(_blocks(requested(op.workspace_bytes), op.workspace_blocks))
            if at == len(order) - 1:
                state = optimizer.pieces(optimizer.new_state_bytes if step == 0 else 0)
                if not all(map(allocator.allocate, state)):
                    return False
                workspace = list(optimizer.pieces(op.workspace_bytes))
            temporaries = {~number: nbytes for number, nbytes in enumerate(workspace)}
            for storage, nbytes in (sizes | temporaries).items():
                live[storage] = allocator.allocate(nbytes) if nbytes else None
                if nbytes and live[storage] is None:
                    return False
            for storage in (*temporaries, *dying[at]):
                if block := live.pop(storage, None):
                    allocator.free(block)
        has_new_state = step == 0 and optimizer.new_state_bytes
        if allocator.changes == changes_before and not has_new_state:
            break  # The allocator is as it was, so each further step would go the same way.
    return True


def _blocks(nbytes: int, sizes: Sequence[int]) -> Iterator[int]:
    for at in range(_MOST_BLOCKS - 1 if sizes else 0):
        if 0 < (size := sizes[min(at, len(sizes) - 1)]) < nbytes:
            nbytes -= size
            yield size
    yield nbytes


def _dying(graph: Graph, order: Sequence[int]) -> Iterator[set[int]]:
    """Yields for each position in `order`, last first, the storages that nothing later reads."""
    wanted: set[int] = set()
    for index in reversed(order):
        op = graph.operators[index]
        yield {*op.inputs, *op.outputs} - wanted
        wanted.difference_update(op.outputs)
        wanted.update(op.inputs)
