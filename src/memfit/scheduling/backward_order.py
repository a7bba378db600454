"""Decides where a call's backward pass recomputes what it lacks, and hands over each gradient."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from memfit.compiler.inductor.fusion import Kernel
from memfit.compiler.ir import Op
from memfit.compiler.slicing.rewrite import Passes
from memfit.planner.graph import Rerun


class ChangedCheckpointError(Exception):
    """The backward pass needs a value that cannot be recomputed and is no longer as it was."""


def with_missing(
    forward: Sequence[Op], backward: Iterable[Op], held: frozenset[int]
) -> Iterator[Op]:
    """The backward pass, with each forward operator that it lacks just before its first reader."""
    writers = {value: k for k, op in enumerate(forward) for value in op.writes}
    present = set(held)
    for op in backward:
        missing, queue = set(), list(op.reads)
        while queue:
            value = queue.pop()
            if value in present:
                continue
            if value not in writers or forward[writers[value]].rerun is Rerun.NEVER:
                raise ChangedCheckpointError
            missing.add(writers[value])
            present.update(forward[writers[value]].writes)
            queue += forward[writers[value]].reads
        yield from (forward[k] for k in sorted(missing))
        yield op
        present.update(op.writes)


def due_after(
    passes: Passes,
    batches: Mapping[int, object],
    weights: Mapping[int, int],
    kernels: Mapping[Op, Kernel | None],
) -> dict[Op, list[int]]:
    """The gradients that are handed over after each operator, in the order they are made.

    `batches` names the batch of each gradient, which is handed over when all of it is complete.
    `weights` has the value that each stepped gradient changes. Such a gradient waits until
    nothing that follows could be recomputed from its weight.
    """
    needed_until = _needed_until(passes, kernels) if weights else {}
    last, ends = 0, dict[int, int]()
    for at, op in enumerate(passes.backward):
        for value in filter(batches.__contains__, op.writes):
            last = max(last, at, needed_until.get(weights[value], 0) if value in weights else 0)
            ends[value] = last
    batch_ends = {batches[value]: at for value, at in ends.items()}
    due: dict[Op, list[int]] = {}
    for value in ends:
        due.setdefault(passes.backward[batch_ends[batches[value]]], []).append(value)
    return due


def _needed_until(passes: Passes, kernels: Mapping[Op, Kernel | None]) -> dict[int, int]:
    """For each value, the last backward operator that reads it, or anything made from it."""
    needed_until: dict[int, int] = {}
    for at, op in enumerate(passes.backward):
        needed_until |= dict.fromkeys((kernels.get(op) or op).reads, at)
    for op in reversed(passes.forward):
        until = max((needed_until.get(value, 0) for value in op.writes), default=0)
        for value in op.reads if op.rerun is not Rerun.NEVER else ():
            needed_until[value] = max(needed_until.get(value, 0), until)
    return needed_until
