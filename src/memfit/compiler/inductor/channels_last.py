"""Keeps the images between convolutions in channels-last layout, for Inductor on the CPU.

Inductor runs convolutions in that layout. Since a program is compiled in pieces, it would otherwise
convert its images back at the end of each piece. This is layout propagation: a convolution's output
becomes channels-last, and stays so through the operators that `op_traits` says can take it. Other
operators get the layout that they were traced with, and so does everything that leaves the call.
"""

import dataclasses
import functools

import torch

from memfit._torch import op_traits
from memfit._torch.layout import Layout
from memfit._torch.modes import without_modes
from memfit._torch.op_traits import Trait
from memfit._torch.tensors import name_of
from memfit.compiler import kernels
from memfit.compiler.ir import Op, Ref, Value, mapped
from memfit.compiler.joint import Joint
from memfit.device.lookup import backend_of

_BY_INDEX = frozenset({"expand", "getitem", "slice", "split", "split_with_sizes"})
"""The views that select by index, and so mean the same whatever the strides."""


def with_channels_last(joint: Joint) -> Joint:
    if not any(map(_is_convolution, joint.forward)):
        return joint
    rewrite = _ChannelsLast(joint)
    forward = rewrite.run(joint.forward, joint.result_values)
    backward = rewrite.run(joint.full_backward, frozenset(joint.gradients.values()))
    return joint.rewritten(values=tuple(rewrite.values), forward=forward, full_backward=backward)


def _is_convolution(op: Op) -> bool:
    is_2d = op.refs and all(len(ref.layout.shape) in (1, 4) for ref in op.refs)
    if not is_2d or not op_traits.is_convolution(name_of(op.target)):
        return False
    return backend_of(op.refs[0].layout.device).kernels.compiles_channels_last


class _ChannelsLast:
    """Rewrites operators in order, and adds a copy wherever the layout has to change."""

    def __init__(self, joint: Joint) -> None:
        self.values = list(joint.values)
        self._ops: list[Op] = []
        self._replacements: dict[int, int] = {}
        """Maps a traced value to the channels-last value that is made in its place."""
        self._restored: set[int] = set()
        self._copies: dict[Ref, Ref] = {}

    def run(self, ops: tuple[Op, ...], leaving: frozenset[int]) -> tuple[Op, ...]:
        """Rewrites one pass. The values in `leaving` are given their traced layout back."""
        self._ops = []
        for op in ops:
            self._add(op)
            for value in leaving.intersection(op.writes):
                self._as_traced(op, Ref(value, self.values[value].layout))
        return tuple(self._ops)

    def _add(self, op: Op) -> None:
        name, outputs = name_of(op.target), op.outputs
        is_native = not kernels.is_custom_op(op.target)
        keeps_layout = op_traits.has(name, Trait.KEEPS_LAYOUT) and "memory_format" not in op.kwargs
        follows = keeps_layout and self._is_image(op)
        reads_replaced = is_native and any(ref.value in self._replacements for ref in op.refs)
        takes_either = follows or op_traits.has(name, Trait.EITHER_IMAGE_LAYOUT)
        if (is_native and _is_convolution(op)) or (reads_replaced and takes_either):
            look_up = functools.partial(self._as_channels_last, op, follows)
            outputs = tuple(map(self._replace_output, outputs))
        elif reads_replaced and op_traits.has(name, Trait.IGNORES_LAYOUT):
            look_up = functools.partial(self._in_either_layout, op)
        else:
            look_up = functools.partial(self._as_traced, op)
        args, kwargs = mapped(Ref, look_up, (op.args, op.kwargs))
        self._ops.append(dataclasses.replace(op, args=args, kwargs=kwargs, outputs=outputs))

    def _is_image(self, op: Op) -> bool:
        return len(op.writes) == 1 and len(self.values[op.writes[0]].layout.shape) == 4

    def _new(self, layout: Layout) -> Ref:
        self.values.append(Value(layout, layout.dense_bytes))
        return Ref(len(self.values) - 1, layout)

    def _replace_output(self, value: int | None) -> int | None:
        """Returns a channels-last value to write instead, if `value` is a dense image."""
        if value is None or len((layout := self.values[value].layout).shape) != 4:
            return value
        if not layout.is_dense or layout.dense_bytes != self.values[value].nbytes:
            return value
        self._replacements[value] = self._new(layout.channels_last()).value
        return self._replacements[value]

    def _copy(self, near: Op, source: Ref, value: int) -> None:
        args = (source, self.values[value].layout)
        self._ops.append(Op(kernels.relayout, args, {}, (value,), **near.place))

    def _as_traced(self, op: Op, ref: Ref) -> Ref:
        """Returns `ref`, and adds the copy that makes its value if that has been replaced."""
        if ref.value in self._replacements and ref.value not in self._restored:
            self._restored.add(ref.value)
            replacement = self._replacements[ref.value]
            self._copy(op, Ref(replacement, self.values[replacement].layout), ref.value)
        return ref

    def _in_either_layout(self, op: Op, ref: Ref) -> Ref:
        """Returns the same view of the replacement if there is one, and else the traced `ref`."""
        is_known = ref.is_whole or ref.views
        by_index = is_known and all(name_of(view.target) in _BY_INDEX for view in ref.views)
        if ref.value not in self._replacements or not by_index:
            return self._as_traced(op, ref)
        replacement = self._replacements[ref.value]
        layout = self.values[replacement].layout
        with without_modes():
            seen = layout._replace(device=torch.device("meta")).empty()
            for view in ref.views:
                seen = view.target(seen, *view.args, **view.kwargs)
        layout = layout._replace(shape=tuple(seen.shape), stride=seen.stride())
        offset_bytes = int(seen.storage_offset()) * layout.dtype.itemsize
        return Ref(replacement, layout, offset_bytes, ref.is_whole, ref.views)

    def _as_channels_last(self, op: Op, may_have_gaps: bool, ref: Ref) -> Ref:
        """Returns an image in channels-last layout, and adds a copy if it is not so already."""
        ref = self._in_either_layout(op, ref)
        if len(ref.layout.shape) != 4:
            return ref
        wanted = ref.layout.channels_last()
        if wanted.same_as(ref.layout.densified() if may_have_gaps else ref.layout):
            return ref
        if ref not in self._copies:
            self._copies[ref] = self._new(wanted)
            self._copy(op, ref, self._copies[ref].value)
        return self._copies[ref]
