"""A captured graph at concrete sizes, and its backward pass for the gradients that arrive.

The words are AOTAutograd's: a joint graph holds both passes, and a tangent is the gradient that
arrives for one of its results.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from memfit._torch.capture import Result
from memfit._torch.compile_hooks import Capture
from memfit.compiler import kernels
from memfit.compiler.ir import Op, Ref, Value, needed_ops
from memfit.compiler.numbers import Numbers, Varying
from memfit.planner.graph import Rerun

_BATCHES_IN_AN_ACTIVATION = 32
"""Gradients wait for each other while they take less than the largest activation over this."""


@dataclass(frozen=True, eq=False)
class PrunedBackward:
    """A backward pass with only the operators that one set of tangents needs."""

    ops: tuple[Op, ...]
    """The forward pass and then this backward pass, so that one index covers both."""
    tangents: Mapping[int, int]
    """Maps each result that gets a gradient to the value that holds the gradient."""
    gradients: Mapping[int, int]
    """Maps each input that gets a gradient to its value, which nothing else reads or shares."""


class Early(NamedTuple):
    """The other form of a graph's two passes, in which a loss makes its gradients at once."""

    result: int
    """The loss. The form holds if no other result gets a gradient."""
    forward: tuple[Op, ...]
    """These follow the graph's own forward operators."""
    backward: tuple[Op, ...]


@dataclass(frozen=True, eq=False)
class Source:
    """The operators that a piece compiled by Inductor stands for, which the recorder reports.

    Equal pieces share their generated code, so the code itself cannot say where it comes from.
    """

    capture: Capture
    ops: tuple[Op, ...]
    """The line number in the stack trace of each of the piece's nodes is an index into this."""


@dataclass(frozen=True, eq=False)
class Joint:
    """The forward and backward pass of one captured graph, at the sizes of one call."""

    values: tuple[Value, ...]
    forward: tuple[Op, ...]
    inputs: Mapping[int, int]
    """Maps the position of each tensor argument to its value."""
    constants: Mapping[int, torch.Tensor]
    """The tensors that the graph itself holds, by value."""
    results: tuple[Result, ...]
    result_refs: tuple[Any, ...]
    """For each result, its `Ref`, or else the number or None that is returned."""
    full_backward: tuple[Op, ...]
    """The backward pass for the case that every tangent arrives."""
    tangents: Mapping[int, int]
    """Maps each differentiable result to the value of its incoming gradient."""
    gradients: Mapping[int, int]
    """Maps each differentiable input to the value of its gradient."""
    capture: Capture
    numbers: tuple[Varying, ...] = ()
    """The arguments and results that change from call to call."""
    early: Early | None = None
    template: "Joint | None" = None
    """The same operators with symbolic sizes, if any size is symbolic."""
    symbols: Numbers = field(default_factory=dict)
    """The value of each symbol of the template."""
    _backwards: dict[frozenset[int], PrunedBackward] = field(default_factory=dict)

    @functools.cached_property
    def given(self) -> frozenset[int]:
        """The values that no operator of the graph makes: its inputs and constants."""
        return frozenset([*self.inputs.values(), *self.constants])

    @functools.cached_property
    def total_bytes(self) -> int:
        return sum(value.nbytes for value in self.values)

    @functools.cached_property
    def activation_sizes(self) -> list[int]:
        """The sizes of the forward values that the backward pass reads."""
        read = {value for op in self.full_backward for value in op.reads}
        return [self.values[v].nbytes for op in self.forward for v in op.writes if v in read]

    @functools.cached_property
    def result_values(self) -> frozenset[int]:
        return frozenset(ref.value for ref in self.result_refs if isinstance(ref, Ref))

    @functools.cached_property
    def checkpoints(self) -> frozenset[int]:
        """The values that must be kept so that any backward pass can recompute all the rest."""
        once = (value for op in self.forward if op.rerun is Rerun.NEVER for value in op.writes)
        given = self.given.union(once)
        wanted = {value for op in self.full_backward for value in op.reads}
        for index in needed_ops(self.forward, wanted, given):
            wanted.update(self.forward[index].reads)
        return given & wanted

    @functools.cached_property
    def shared(self) -> frozenset[int]:
        """The values that other code may hold too, and that are therefore never overwritten."""
        return self.given.union(self.result_values, self.checkpoints, self.tangents.values())

    @functools.cached_property
    def reached_by(self) -> dict[int, frozenset[int]]:
        """Maps each differentiable input to the results that its gradient depends on."""
        sources = {value: frozenset([result]) for result, value in self.tangents.items()}
        for op in self.full_backward:
            merged = frozenset().union(*(sources.get(value, ()) for value in op.reads))
            sources.update(dict.fromkeys(op.writes, merged))
        everything = frozenset(self.tangents)
        return {index: sources[value] or everything for index, value in self.gradients.items()}

    @functools.cached_property
    def gradient_order(self) -> list[int]:
        """The positions of the inputs, in the order in which their gradients are complete."""
        inputs = {value: index for index, value in self.gradients.items()}
        return [inputs[v] for op in self.full_backward for v in op.writes if v in inputs]

    @functools.cached_property
    def gradient_batches(self) -> dict[int, tuple[int, ...]]:
        """Maps each differentiable input to those whose gradients are handed over with its own.

        Small gradients wait for each other, and so share one of autograd's nodes.
        """
        made = (int(self.values[v].nbytes) for op in self.forward for v in op.writes)
        most_bytes = max(made, default=0) // _BATCHES_IN_AN_ACTIVATION
        batches: list[list[int]] = []
        last, batch_bytes = None, 0
        for index in self.gradient_order:
            value = self.values[self.gradients[index]]
            kind = self.reached_by[index], value.layout.device
            if kind != last or batch_bytes + int(value.nbytes) > most_bytes:
                batches.append([])
                last, batch_bytes = kind, 0
            batches[-1].append(index)
            batch_bytes += int(value.nbytes)
        return {index: tuple(batch) for batch in batches for index in batch}

    @property
    def ops(self) -> tuple[Op, ...]:
        early = (*self.early.forward, *self.early.backward) if self.early else ()
        return (*self.forward, *self.full_backward, *early)

    def is_within(self, other: "Joint") -> bool:
        """Whether both have the same operators on the same values, and none is larger here."""
        if other is not self and other not in self._within:
            self._within[other] = (
                self.capture is other.capture
                and self._has_structure_of(other)
                and all(
                    a.nbytes <= b.nbytes for a, b in zip(self.values, other.values, strict=True)
                )
            )
        return other is self or self._within[other]

    def in_template(self, op: Op) -> Op:
        """Returns the operator with symbolic sizes, or as it is if the graph has none."""
        if self.template is None:
            return op
        if op not in self._in_template:
            self._in_template.update(zip(self.ops, self.template.ops, strict=True))
            for arriving, pruned in self._backwards.items():
                theirs = self.template.backward(arriving)
                self._in_template.update(zip(pruned.ops, theirs.ops, strict=True))
        return self._in_template[op]

    @functools.cached_property
    def _in_template(self) -> dict[Op, Op]:
        return {}

    def rewritten(self, **changes: Any) -> "Joint":
        """Returns the graph with other operators, which hold only at these sizes."""
        return dataclasses.replace(self, **changes, early=None, template=None, _backwards={})

    def _has_structure_of(self, other: "Joint") -> bool:
        is_sibling = self.template is not None and self.template is other.template
        return is_sibling or self._structure == other._structure

    @functools.cached_property
    def _within(self) -> "weakref.WeakKeyDictionary[Joint, bool]":
        return weakref.WeakKeyDictionary()

    @functools.cached_property
    def _structure(self) -> object:
        ops = [(op.target, [ref.value for ref in op.refs], op.outputs, op.rerun) for op in self.ops]
        ends = self.inputs, self.tangents, self.gradients, self.result_values
        return ops, len(self.forward), len(self.values), ends

    def backward(self, results: Iterable[int]) -> PrunedBackward:
        """Returns the backward pass for the case that only these results get a gradient."""
        arriving = frozenset(results)
        if arriving not in self._backwards:
            gradients = {k: v for k, v in self.gradients.items() if self.reached_by[k] & arriving}
            absent = {value for result, value in self.tangents.items() if result not in arriving}
            ops = self._without(absent)
            wanted = {*gradients.values(), *(v for op in ops if not op.writes for v in op.reads)}
            needed = set(needed_ops(ops, wanted, frozenset()))
            kept = [op for index, op in enumerate(ops) if index in needed or not op.writes]
            tangents = {result: self.tangents[result] for result in sorted(arriving)}
            self._backwards[arriving] = PrunedBackward((*self.forward, *kept), tangents, gradients)
        return self._backwards[arriving]

    def _without(self, absent: set[int]) -> list[Op]:
        """Returns the backward operators for the case that the `absent` tangents never arrive.

        Like autograd, it skips the operators that only absent gradients reach. An operator that
        reads both kinds gets zeros for the absent ones. It adds to `absent` as it goes.
        """
        present = set(self.tangents.values()) - absent
        zeroed: set[int] = set()
        ops = []
        for op in self.full_backward:
            missing = absent.intersection(op.reads)
            if not present.isdisjoint(op.reads):
                present.update(op.writes)
            elif missing:
                absent.update(op.writes)
                continue
            if missing and (passed_on := _other_term(op, missing, self.values)):
                ops.append(passed_on)
                continue
            for value in sorted(missing - zeroed):
                layout = self.values[value].layout
                ops.append(Op(kernels.zeros, (layout,), {}, (value,), **op.place))
            zeroed |= missing
            ops.append(op)
        return ops


def _other_term(op: Op, missing: set[int], values: Sequence[Value]) -> Op | None:
    """Turns a sum of two gradients, one of them absent, into a copy of the other.

    Returns None for any other operator.
    """
    if op.target is not torch.ops.aten.add.Tensor or op.kwargs or len(op.refs) != 2:
        return None
    (term,) = (ref for ref in op.refs if ref.value not in missing)
    layout = values[op.writes[0]].layout
    return dataclasses.replace(op, target=kernels.relayout, args=(term, layout))
