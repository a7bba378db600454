"""Builds the `Loop` for a stage: its operators at the size of a slice, and its outputs."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import torch

from memfit._torch import op_traits
from memfit._torch.compile_hooks import Capture
from memfit._torch.layout import Layout
from memfit._torch.op_traits import Trait
from memfit._torch.tensors import name_of
from memfit.compiler import kernels
from memfit.compiler.execute import assemble
from memfit.compiler.ir import Op, Ref, Value, mapped
from memfit.compiler.joint import Joint
from memfit.compiler.program import Program
from memfit.compiler.slicing import axes, cross_entropy, rules
from memfit.compiler.slicing.axes import RowCut
from memfit.compiler.slicing.groups import Group
from memfit.compiler.slicing.loop import Body, Loop, Output, SliceView
from memfit.compiler.slicing.rules import Joined
from memfit.compiler.slicing.sections import width_bytes
from memfit.compiler.slicing.stages import Stage
from memfit.compiler.slicing.views import ref_into

aten = torch.ops.aten


def loop_of(stage: Stage, group: Group, size: int, capture: Capture, recipe: object) -> Op:
    """Returns one operator that runs the stage in slices of `size` rows.

    Cuts can differ by a few rows. The last slice takes what is left, and starts early enough to
    have at least one row of every cut. Unless it has `size` rows too, it gets a body of its own.
    """
    counts = [cut.rows for op in stage.ops for cut in group.splits[op].cuts]
    rows, last = max(counts), (min(counts) - 1) // size * size
    is_even = rows == min(counts) == last + size
    made = {value for op in stage.ops for value in op.writes}
    reads = (read for op in stage.ops for read in group.reads(op))
    outside = (ref for ref, is_local in reads if not (is_local and ref.value in made))
    arguments = {ref: at for at, ref in enumerate(dict.fromkeys(outside))}
    outputs = tuple(_output(value, stage, group) for value in stage.outputs)
    builder = functools.partial(_Builder, stage, group, arguments, outputs)
    bodies = []
    if starts := range(0, rows if is_even else last, size):
        bodies.append(builder(size, starts).body(capture))
    if not is_even:
        bodies.append(builder(None, range(last, rows, rows)).body(capture))
    main = [op for op in stage.ops if rules.is_heavy(op)]
    main = main or [max(stage.ops, key=lambda op: width_bytes(op, group.values))]
    return Op(
        Loop(tuple(bodies), outputs, stage.ops, recipe),
        tuple(arguments),
        {},
        stage.outputs,
        max(op.rerun for op in stage.ops),
        is_backward=stage.ops[-1].is_backward,
        modules=tuple(os.path.commonprefix([op.modules for op in main])),  # noqa: RUF071
        lines=main[0].lines,
    )


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which slices are summed: float32 for half precision."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _output(value: int, stage: Stage, group: Group) -> Output:
    """Says how an output comes from the slices. A mean is a sum that is divided at the end."""
    op, layout = group.writers[value], group.values[value].layout
    if group.splits[op].outputs[value] is not Joined.SUMMED:
        return Output(layout)
    output = Output(layout, _wide(layout.dtype))
    if name_of(op.target) == "mean":
        return output._replace(divisor=op.refs[0].layout.numel // layout.numel)
    if rules.is_nll_loss(op) and op.args[3] == rules.MEAN and value == op.writes[0]:
        return output._replace(divided_by=stage.outputs.index(op.writes[1]))
    return output


class _Builder:
    """Builds one `Body`: the operators of a stage, at the size of one slice."""

    def __init__(
        self,
        stage: Stage,
        group: Group,
        arguments: dict[Ref, int],
        outputs: Sequence[Output],
        size: int | None,
        starts: range,
    ) -> None:
        """If `size` is None, the slice runs from its start to the last row."""
        self._stage, self._group, self._arguments, self._outputs = stage, group, arguments, outputs
        self._size, self._starts = size, starts
        self._values: list[Value] = []
        self._ops: list[Op] = []
        self._slice_views: list[SliceView] = []
        self._made: dict[int, Ref] = {}
        self._seen: dict[tuple[Ref, RowCut | None, bool], Ref] = {}

    def body(self, capture: Capture) -> Body:
        for op in self._stage.ops:
            self._add(op)
        inputs = dict(enumerate(view.value for view in self._slice_views))
        values = tuple(self._values)
        ops = tuple(cross_entropy.with_fused_gradients(self._ops, values))
        joint = Joint(values, ops, inputs, {}, (), (), (), {}, {}, capture)
        plain: Any = assemble(ops, values, (), joint.given)[0]
        runs = [cross_entropy.over_its_logits(run, values, joint.given) for run in plain]
        return Body(joint, runs, tuple(self._slice_views), self._starts, Program(runs))

    def _rows(self, rows: int) -> int:
        """The number of rows that this slice has, of a cut with `rows` rows."""
        return self._size or rows - self._starts[0]

    def _new(self, layout: Layout) -> Ref:
        self._values.append(Value(layout, layout.span_bytes))
        return Ref(len(self._values) - 1, layout)

    def _emit(self, like: Op, target: Any, args: Any, *outputs: Ref | None, **kwargs: Any) -> None:
        values = tuple(None if ref is None else ref.value for ref in outputs)
        op = dataclasses.replace(like, target=target, args=args, kwargs=kwargs, outputs=values)
        self._ops.append(op)

    def _copy(self, like: Op, ref: Ref, layout: Layout) -> Ref:
        self._emit(like, kernels.relayout, (ref, layout), copy := self._new(layout))
        return copy

    def _slice_view(self, tensor: int, layout: Layout, cut: RowCut | None) -> Ref:
        """Adds a value that is this slice's view of one of the loop's arguments or outputs."""
        pitch = 0
        if cut is not None:
            layout, cut = axes.unflattened(layout, cut)
            pitch, layout = cut.pitch(layout), axes.narrowed(layout, cut, self._rows(cut.rows))
        ref = self._new(layout)
        self._slice_views.append(SliceView(ref.value, tensor, layout, pitch))
        return ref

    def _read(self, op: Op, ref: Ref, cut: RowCut | None) -> Ref:
        """Returns the ref that the body reads in the place of `ref`."""
        if ref.value in self._made and self._group.is_local(ref, cut):
            made, axis = self._made[ref.value], self._group.axis(ref.value)
            layout, offset_bytes = ref.layout, ref.offset_bytes
            if cut and axis:
                layout, offset_bytes = axes.in_slice(ref, cut, axis, self._rows)
            return ref_into(made, layout, offset_bytes)
        takes_gaps = op_traits.has(name_of(op.target), Trait.TAKES_GAPS) or rules.is_pointwise(op)
        key = ref, cut, ref.layout.is_dense and not takes_gaps
        if key not in self._seen:
            self._seen[key] = self._from_outside(op, *key)
        return self._seen[key]

    def _from_outside(self, op: Op, ref: Ref, cut: RowCut | None, must_be_dense: bool) -> Ref:
        """Returns a slice of a loop's argument. It is copied if no view would suit the kernel."""
        if cut is None:
            return self._slice_view(self._arguments[ref], ref.layout, None)
        wanted = axes.narrowed(ref.layout, cut, self._rows(cut.rows))
        if not cut.pitch(ref.layout):
            return self._slice_view(self._arguments[ref], wanted, None)
        view = self._slice_view(self._arguments[ref], ref.layout, cut)
        if cut.outer == 1 and (view.layout.is_dense or not must_be_dense):
            return view
        wanted = wanted.densified()
        gathered = self._copy(op, view, axes.unflattened(wanted, cut)[0])
        return ref_into(gathered, wanted)

    def _written(self, value: int, is_wide: bool) -> Ref:
        """Adds the value that the body writes in the place of `value`."""
        layout, axis = self._group.values[value].layout, self._group.axis(value)
        cut = self._group.splits[self._group.writers[value]].outputs[value]
        if axis and isinstance(cut, RowCut):
            layout = axes.in_slice(Ref(value, layout), cut, axis, self._rows)[0]
        dtype = _wide(layout.dtype) if is_wide else layout.dtype
        self._made[value] = self._new(layout._replace(dtype=dtype))
        return self._made[value]

    def _add(self, op: Op) -> None:
        split, name = self._group.splits[op], name_of(op.target)
        cuts = iter(split.inputs)
        originals = list(op.args), dict(op.kwargs)
        args, kwargs = mapped(Ref, lambda ref: self._read(op, ref, next(cuts)), originals)
        is_sum = split.rule.outputs[0] is Joined.SUMMED
        dtype = self._group.values[op.writes[0]].layout.dtype
        if is_sum and name == "mm" and _wide(dtype) is dtype and len(args) == 2:
            self._emit(op, aten.addmm_.default, (self._sink(op.writes[0], None), *args), None)
            return
        is_wide = is_sum and (name in ("sum", "mean") or rules.is_nll_loss(op))
        outputs = [None if value is None else self._written(value, is_wide) for value in op.outputs]
        target, first = op.target, self._made[op.writes[0]].layout
        if is_wide and rules.is_nll_loss(op):
            args = mapped(Ref, lambda ref: self._widened(op, ref), args)
            args[3] = rules.SUM
        elif is_wide:
            given, target = rules.arguments(op), aten.sum.dim_IntList
            args = [args[0], given.get("dim") or [], given.get("keepdim", False)]
            kwargs = {"dtype": first.dtype}
        self._emit(op, target, _resized(args, split.rule, first), *outputs, **kwargs)
        for value, cut in split.outputs.items():
            if value in self._stage.outputs:
                self._deliver(op, value, cut)

    def _widened(self, op: Op, ref: Ref) -> Ref:
        wide = ref.layout.contiguous()._replace(dtype=_wide(ref.layout.dtype))
        return ref if wide.dtype is ref.layout.dtype else self._copy(op, ref, wide)

    def _sink(self, value: int, cut: RowCut | None) -> Ref:
        """Returns the part of a loop's output that this slice writes or adds to."""
        at = self._stage.outputs.index(value)
        return self._slice_view(len(self._arguments) + at, self._outputs[at].summed, cut)

    def _deliver(self, op: Op, value: int, cut: RowCut | Joined) -> None:
        """Copies this slice's result into the loop's output, or adds it to a sum."""
        made = self._made[value]
        if isinstance(cut, RowCut) and cut.outer > 1:
            made = ref_into(made, axes.unflattened(made.layout, cut)[0])
        target = aten.add_.Tensor if cut is Joined.SUMMED else aten.copy_.default
        sink = self._sink(value, cut if isinstance(cut, RowCut) else None)
        self._emit(op, target, (sink, made), None)


def _resized(args: list[Any], rule: rules.SplitRule, output: Layout) -> tuple[Any, ...]:
    """Replaces the arguments that spell out a size with the sizes of the slice."""
    args = [output if isinstance(argument, Layout) else argument for argument in args]
    if rule.shape_at is not None:
        args[rule.shape_at] = list(output.shape)
    if rule.batch_at is not None:
        args[rule.batch_at] = args[0].layout.shape[0]
    if rule.end_at is not None:
        args[rule.end_at] = args[0].layout.shape[rule.outputs[0]]
    return tuple(args)
