"""Orders a section so that the operators of a group come together, in as few loops as possible.

An operator that needs the whole of a sliced value, such as the divisor of a mean, has to wait until
the loop that makes the value has ended. It then runs between two loops.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from memfit.compiler.ir import Op, needed_ops
from memfit.compiler.kernels import label_weight
from memfit.compiler.slicing.groups import Group
from memfit.compiler.slicing.rules import is_nll_loss
from memfit.compiler.slicing.sections import Section
from memfit.planner.graph import Rerun


@dataclass(frozen=True)
class Stage:
    """The operators of one loop, and the values that the loop makes whole."""

    ops: tuple[Op, ...]
    """In the backward pass, this includes the forward operators that each slice recomputes."""
    outputs: tuple[int, ...]


Item = Op | Stage


def staged(
    section: Section,
    group: Group,
    leaving: Collection[int],
    gradients: Collection[int],
    is_worth: Callable[[Stage], bool],
) -> tuple[list[Item], list[Item]]:
    """Returns the forward and the backward pass, as stages and unsplit operators.

    `leaving` holds the values that are read outside the section. The operators of a stage that is
    not worth a loop are removed from `group`, and the rest is ordered again.
    """
    for op in section.backward:
        if any(value in gradients for value in op.writes):
            group.splits.pop(op, None)
    # A loss's divisor must be there before the loop starts, so the labels are prepared whole.
    labels = {v for op in section.forward if op.target is label_weight for v in op.reads}
    for at in needed_ops(section.forward, labels, frozenset()):
        group.splits.pop(section.forward[at], None)
    while True:
        levels = _levels(section.forward, group, ()) | _levels(section.backward, group, gradients)
        whole = _whole_values(section, group, levels, leaving)
        forward, backward = (_items(ops, levels, whole, section) for ops in section)
        stages = (item for item in (*forward, *backward) if isinstance(item, Stage))
        useless = (stage for stage in stages if not is_worth(stage))
        idle = [op for stage in useless for op in stage.ops if not _is_redone(op, stage)]
        if not idle:
            return forward, backward
        for op in idle:
            del group.splits[op]


def _is_redone(op: Op, stage: Stage) -> bool:
    """Whether this is a forward operator that a backward stage recomputes."""
    return op.is_backward != stage.ops[-1].is_backward


def _levels(ops: Sequence[Op], group: Group, gradients: Collection[int]) -> dict[Op, int]:
    """Gives each operator the earliest level at which it can run (ASAP scheduling).

    Each even level is one loop, and the odd levels hold the unsplit operators between loops. Random
    operators keep their order, and so do the gradients, which autograd asks for one by one.
    """
    levels: dict[Op, int] = {}
    anchor = -1
    for op in ops:
        is_anchored = op.rerun is not Rerun.FREELY or any(v in gradients for v in op.writes)
        level = anchor if is_anchored else -1
        for ref, is_local in group.reads(op):
            if (writer := group.writers.get(ref.value)) in levels:
                waits_for_loop = writer in group.splits and not is_local
                level = max(level, levels[writer] + 1 if waits_for_loop else levels[writer])
        parity = 0 if op in group.splits else 1
        levels[op] = level if level % 2 == parity else level + 1
        anchor = levels[op] if is_anchored else anchor
    return levels


def _whole_values(
    section: Section, group: Group, levels: dict[Op, int], leaving: Collection[int]
) -> set[int]:
    """Returns the values that must be made whole, since they are read outside their own loop.

    A read by a backward loop does not count, because that loop can recompute its own slices.
    """
    whole = set(leaving)
    read, forward = {value for op in levels for value in op.reads}, set(section.forward)
    for op in levels:
        for ref, is_local in group.reads(op):
            writer = group.writers.get(ref.value)
            is_redone = writer in forward and op not in forward
            if not is_local or not (is_redone or levels[writer] == levels[op]):  # type: ignore[index]
                whole.add(ref.value)
    # If the first output is whole, so are the others. Otherwise attention would be recomputed
    # just for its statistics.
    for op in section.forward:
        whole.update(op.writes if op.rerun is Rerun.NEVER else ())  # No slice may pick again.
        if op.writes and op.writes[0] in whole:
            # A mean loss is divided by its second output, whether anything else reads that or not.
            whole.update(op.writes if is_nll_loss(op) else read.intersection(op.writes))
    return whole


def _items(
    ops: Sequence[Op], levels: dict[Op, int], whole: set[int], section: Section
) -> list[Item]:
    items: list[Item] = []
    for level, run in itertools.groupby(sorted(ops, key=levels.__getitem__), levels.__getitem__):
        own = list(run)
        if level % 2:
            items += own
        elif outputs := tuple(value for op in own for value in op.writes if value in whole):
            own = [own[at] for at in needed_ops(own, set(outputs), frozenset())]
            items.append(Stage(_with_redone(own, section.forward, whole), outputs))
    return items


def _with_redone(ops: Sequence[Op], forward: Sequence[Op], whole: set[int]) -> tuple[Op, ...]:
    """Adds the forward operators that a backward loop recomputes, each before its first reader."""
    present = set(whole)
    result: list[Op] = []
    for op in ops:
        missing = needed_ops(forward, set(op.reads), frozenset(present)) if op.is_backward else ()
        for added in (*(forward[at] for at in missing), op):
            result.append(added)
            present.update(added.writes)
    return tuple(result)
