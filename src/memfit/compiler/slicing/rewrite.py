"""Rewrites a joint graph so that its wide sections run in slices of about a given size.

The rewritten passes use the graph's own values, and simply never make some of them whole. So a
forward pass that ran with one slicing can be followed by a backward pass with another.
"""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from memfit._torch.tensors import name_of
from memfit.compiler.costs import estimates
from memfit.compiler.execute import assemble, footprints
from memfit.compiler.ir import Op, Value, needed_ops
from memfit.compiler.joint import Joint, PrunedBackward
from memfit.compiler.slicing.axes import RowCut
from memfit.compiler.slicing.body import loop_of
from memfit.compiler.slicing.groups import Group, GroupFinder, Seed
from memfit.compiler.slicing.loop import Loop, stood_for
from memfit.compiler.slicing.resizing import Recipe
from memfit.compiler.slicing.rules import is_heavy
from memfit.compiler.slicing.sections import Section, sections_of, width_bytes
from memfit.compiler.slicing.stages import Item, Stage, staged
from memfit.device.lookup import backend_for

_DIVISORS = (4, 16, 64)
"""The slice sizes that are tried are the widest operator's bytes divided by these."""
SMALLEST_BYTES = 64 * 1024
"""Below this size, overhead takes most of a slice's time."""
_WORTH_IT = 0.9
"""A section is split only if that brings its peak down to this share, or lower."""
_PEAK_TOLERANCE = 1.1
"""Of the groups whose peak is within this factor of the lowest, the fastest is taken."""


class Passes(NamedTuple):
    """The operators of a forward pass and of its backward pass."""

    forward: tuple[Op, ...]
    backward: tuple[Op, ...]


_remembered: weakref.WeakKeyDictionary[PrunedBackward, dict[tuple[int, bool], Passes]]
_remembered = weakref.WeakKeyDictionary()
_widths: weakref.WeakKeyDictionary[Joint, int] = weakref.WeakKeyDictionary()


def slice_sizes(joints: Iterable[Joint]) -> list[int]:
    """Returns the slice sizes, in bytes, that are worth trying for these graphs, largest first."""
    widest = 0
    for joint in joints:
        if joint not in _widths:
            _widths[joint] = max((width_bytes(op, joint.values) for op in joint.forward), default=0)
        widest = max(widest, _widths[joint])
    return [widest // parts for parts in _DIVISORS if widest // parts >= SMALLEST_BYTES]


def passes_of(
    joint: Joint, backward: PrunedBackward, slice_bytes: int | None, is_redone: bool
) -> Passes:
    """Returns the two passes with slices of about `slice_bytes`, or unsplit if that is None.

    `is_redone` says that the forward pass has already run. Its operators are then wanted only to
    recompute from the checkpoints.
    """
    whole = Passes(joint.forward, backward.ops[len(joint.forward) :])
    if slice_bytes is None:
        return whole
    known = _remembered.setdefault(backward, {})
    if (slice_bytes, is_redone) not in known:
        passes, early = None, joint.early
        if early and backward.tangents.keys() == {early.result}:
            both = Passes((*joint.forward, *early.forward), early.backward)
            passes = _sliced(joint, backward, both, slice_bytes, is_redone)
            passes = passes if _shares_a_loop(passes.forward, frozenset(early.forward)) else None
        known[slice_bytes, is_redone] = passes or _sliced(
            joint, backward, whole, slice_bytes, is_redone
        )
    return known[slice_bytes, is_redone]


def _shares_a_loop(forward: Sequence[Op], early: frozenset[Op]) -> bool:
    """Whether gradients are made from the same slices as the logits. Nothing else gains by it."""
    loops = ([op in early for op in stood_for(loop) if is_heavy(op)] for loop in forward)
    return any(any(own) and not all(own) for own in loops)


def _sliced(
    joint: Joint, backward: PrunedBackward, passes: Passes, slice_bytes: int, is_redone: bool
) -> Passes:
    forward, results = passes.forward, joint.result_values
    if is_redone:
        wanted = {value for op in passes.backward for value in op.reads}
        forward = tuple(forward[at] for at in needed_ops(forward, wanted, joint.checkpoints))
        results = frozenset()
    rewrite = Rewrite(joint, frozenset(backward.gradients.values()), slice_bytes)
    return rewrite.run(Passes(forward, passes.backward), results)


class Rewrite:
    """Splits each section of a graph along the group of operators that lowers its peak most."""

    def __init__(self, joint: Joint, gradients: frozenset[int], slice_bytes: int) -> None:
        self._joint, self._values = joint, joint.values
        self._gradients, self._slice_bytes = gradients, slice_bytes
        self._seeds: dict[object, Seed | None] = {}

    def run(self, passes: Passes, results: frozenset[int]) -> Passes:
        reads = Counter(value for ops in passes for op in ops for value in op.reads)
        reads.update(results | self._gradients)
        parts = []
        for section in sections_of(*passes, self._values):
            inside = Counter(value for op in section.ops for value in op.reads)
            leaving = {v for op in section.ops for v in op.writes if reads[v] > inside[v]}
            parts.append(self._best(section, leaving))
        forward = tuple(op for part in parts for op in part.forward)
        return Passes(forward, tuple(op for part in parts[::-1] for op in part.backward))

    def _best(self, section: Section, leaving: Collection[int]) -> Section:
        """Returns the section with its best group in loops, or unchanged if none is worth it.

        `leaving` holds the values that are read outside the section.
        """
        if all(width_bytes(op, self._values) <= 2 * self._slice_bytes for op in section.forward):
            return section
        finder, key = GroupFinder(section, self._values), self._outline(section, leaving)
        if key not in self._seeds:
            rated = [
                (*self._rate(self._looped(section, seed, group, leaving, self._slice_bytes)), seed)
                for seed, group in finder.candidates()
            ]
            lowest_bytes = min((peak_bytes for _, peak_bytes, _ in rated), default=0)
            limit_bytes = min(_PEAK_TOLERANCE * lowest_bytes, _WORTH_IT * self._rate(section)[1])
            low = sorted(rating for rating in rated if rating[1] <= limit_bytes)
            self._seeds[key] = low[0][2] if low else None
        seed = self._seeds[key]
        if seed is None:
            return section
        group = finder.grown(seed)[0]
        looped = [self._looped(section, seed, group, leaving, n) for n in self._sizes(section)]
        return min(looped, key=self._rate) if len(looped) > 1 else looped[0]

    def _sizes(self, section: Section) -> list[int]:
        """Smaller slices than were asked for may be faster, if the allocator can reuse them."""
        devices = (self._values[v].layout.device for op in section.forward for v in op.writes)
        reused_bytes = backend_for(devices).kernels.most_reused_bytes
        if reused_bytes is None or self._slice_bytes <= reused_bytes:
            return [self._slice_bytes]
        return [reused_bytes * 15 // 16, self._slice_bytes]  # A slice is rounded up to whole rows.

    def _outline(self, section: Section, leaving: Collection[int]) -> object:
        """Returns a key that is equal for the sections of equal layers, which then share a seed.

        The key only saves the search. Each section still grows its own group from the seed.
        """
        calls = tuple((op.target, *(ref.layout for ref in op.refs)) for op in section.ops)
        made = tuple((self._values[v], v in leaving) for op in section.ops for v in op.writes)
        return calls, made

    def _looped(
        self, section: Section, seed: Seed, group: Group, leaving: Collection[int], slice_bytes: int
    ) -> Section:
        size = self._rows_at_once(group, slice_bytes)

        def is_worth(stage: Stage) -> bool:
            rows = min(cut.rows for op in stage.ops for cut in group.splits[op].cuts)
            return rows > size and self._hidden_bytes(stage, group) > self._slice_bytes

        passes = staged(section, group, leaving, self._gradients, is_worth)
        recipe = Recipe(section, seed, frozenset(group.splits), size, leaving, self._gradients)

        def as_op(item: Item) -> Op:
            if isinstance(item, Op):
                return item
            return loop_of(item, group, size, self._joint.capture, recipe)

        return Section(*([as_op(item) for item in items] for items in passes))

    def _rows_at_once(self, group: Group, slice_bytes: int) -> int:
        """Returns the rows in a slice. It prefers a divisor of all rows, which needs one body."""
        splits = group.splits.items()
        rows = max(cut.rows for _, split in splits for cut in split.cuts)
        with_rows = (op for op, split in splits if isinstance(split.rule.outputs[0], int))
        widest = max(width_bytes(op, self._values) for op in with_rows)
        size = max(min(-(-rows * slice_bytes // widest), rows // 2), 1)
        return next((count for count in range(size, size * 2 // 3, -1) if not rows % count), size)

    def _hidden_bytes(self, stage: Stage, group: Group) -> int:
        """The bytes that the loop never holds whole: inner values, and convolutions' workspace."""
        outputs = (pair for op in stage.ops for pair in group.splits[op].outputs.items())
        inner = (v for v, cut in outputs if isinstance(cut, RowCut) and v not in stage.outputs)
        kernels = (op for op in stage.ops if "convolution" in name_of(op.target))
        workspace_bytes = sum(estimates.workspace_bytes(op, self._values) for op in kernels)
        return workspace_bytes + sum(self._values[value].nbytes for value in inner)

    def _rate(self, section: Section) -> tuple[float, int]:
        """Returns the seconds and the peak of the section's passes, with no other recomputation."""
        seconds, workspaces = zip(*(_estimate(op, self._values) for op in section.ops), strict=True)
        return sum(seconds), self._peak_bytes(section.ops, self._values, workspaces)

    def _peak_bytes(
        self, ops: Sequence[Op], counted: Sequence[Value], workspaces: Iterable[int]
    ) -> int:
        """The peak of running the operators in order, with the sizes that `counted` gives."""
        given = {v for op in ops for v in op.reads} - {v for op in ops for v in op.writes}
        held = footprints(assemble(ops, self._values, (), given)[0], counted, _size)  # type: ignore[arg-type]
        return max(own.during_bytes + more for own, more in zip(held, workspaces, strict=True))


def _size(value: Value) -> int:
    return value.nbytes


def _estimate(op: Op, values: Sequence[Value]) -> tuple[float, int]:
    if isinstance(op.target, Loop):
        return op.target.cost(_size, _estimate)
    return estimates.seconds(op, values), estimates.workspace_bytes(op, values)
