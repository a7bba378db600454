"""Builds a loop over slices again for smaller sizes, with the choices that were made for it."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from memfit.compiler.ir import Op, Value
from memfit.compiler.joint import Joint
from memfit.compiler.slicing import rules
from memfit.compiler.slicing.body import loop_of
from memfit.compiler.slicing.groups import Group, GroupFinder, Seed
from memfit.compiler.slicing.loop import Body, Loop, is_aligned
from memfit.compiler.slicing.sections import Section
from memfit.compiler.slicing.stages import Stage, staged


@dataclass(frozen=True, eq=False)
class Recipe:
    """How the loops of one section were made."""

    section: Section
    seed: Seed
    members: frozenset[Op]
    """The operators that run in slices."""
    rows_at_once: int
    leaving: Collection[int]
    gradients: Collection[int]


class LoopResizer:
    """Grows each group again from its seed, so a loop is valid for the same reasons as before."""

    def __init__(self, planned: Sequence[Value], joint: Joint, ops: Mapping[Op, Op]) -> None:
        """`ops` maps each operator on the `planned` values to its counterpart in `joint`."""
        self._planned, self._joint, self._ops = planned, joint, ops
        self._regrown: dict[Recipe, tuple[Group, list[Stage]] | None] = {}

    def resized(self, op: Op) -> Op | None:
        """Returns None unless the new loop has the same ends, and holds no more inside."""
        loop = op.target
        assert isinstance(loop, Loop)
        if loop.recipe not in self._regrown:
            self._regrown[loop.recipe] = self._regrow(loop.recipe)
        if (regrown := self._regrown[loop.recipe]) is None:
            return None
        group, stages = regrown
        stage = Stage(tuple(self._ops[own] for own in loop.ops), op.writes)
        if stage not in stages:
            return None
        new = loop_of(stage, group, loop.recipe.rows_at_once, self._joint.capture, None)
        is_within = set(new.reads) == set(op.reads) and _held_bytes(new) <= _held_bytes(op)
        return new if is_within else None

    def _regrow(self, recipe: Recipe) -> tuple[Group, list[Stage]] | None:
        section = Section(*([self._ops[op] for op in ops] for ops in recipe.section))
        finder, members = (
            GroupFinder(section, self._joint.values),
            set(map(self._ops.get, recipe.members)),
        )
        first = recipe.section.forward[recipe.seed.position]
        for seed in self._seeds(recipe.seed, first):
            group = finder.grown(seed)[0]
            if members.issubset(group.splits):
                group.splits = {op: split for op, split in group.splits.items() if op in members}
                passes = staged(section, group, recipe.leaving, recipe.gradients, lambda _: True)
                return group, [
                    item for items in passes for item in items if isinstance(item, Stage)
                ]
        return None

    def _seeds(self, seed: Seed, planned: Op) -> Iterator[Seed]:
        """Yields the seed with each factor of its dimension that may be the one that has shrunk."""
        rule = rules.rules_of(planned, self._planned)[seed.rule]
        if rules.rules_of(self._ops[planned], self._joint.values)[seed.rule :][:1] != [rule]:
            return
        value, dim = planned.writes[0], rule.outputs[0]
        assert isinstance(dim, int)
        old, new = (own[value].layout.shape[dim] for own in (self._planned, self._joint.values))
        if not seed.rows * new % old:
            yield seed._replace(rows=seed.rows * new // old)
        if old != new and not seed.outer * new % old:
            yield seed._replace(outer=seed.outer * new // old)
        if old != new:
            yield seed


def with_programs_of(compiled: Loop, op: Op) -> Loop:
    """Gives a resized loop the compiled program of each body that has kept its sizes."""
    loop = op.target
    assert isinstance(loop, Loop)

    def outline(body: Body) -> object:
        ops = [(own.target, own.args, own.kwargs, own.outputs) for own in body.joint.forward]
        return body.joint.values, ops

    def with_program(body: Body) -> Body:
        same = (own for own in compiled.bodies if outline(own) == outline(body))
        return dataclasses.replace(body, program=next(same, body).program)

    bodies = map(with_program, loop.bodies) if is_aligned(op, loop) else loop.bodies
    return dataclasses.replace(loop, bodies=tuple(bodies))


def _held_bytes(op: Op) -> int:
    assert isinstance(op.target, Loop)
    return op.target.cost(lambda value: value.nbytes, lambda *_: (0.0, 0))[1]
