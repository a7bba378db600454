"""Replays uncaptured operators. This is the fallback for code that Dynamo does not capture.

Such code runs eagerly, and `eager_log` logs each operator. Autograd's saved tensors become handles
that can be emptied, and the backward pass fills them again by replaying the log. No Python runs
twice, random operators repeat their draws, and an in-place operator is replayed on a copy, so
buffers change once. A tensor that the logged operators did not make is a checkpoint, and is kept.
"""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memfit._torch import modes
from memfit._torch.layout import Layout
from memfit._torch.tensors import storage_key, version_of
from memfit.compiler.draws import Draw, RandomCall
from memfit.compiler.execute import as_traced, resolve
from memfit.compiler.ir import Ref, Value, flat_results
from memfit.execution.eager_op import EagerOperand, filled
from memfit.execution.graph_call import changed_in_place
from memfit.gc_utils import WeakList
from memfit.scheduling.trace import SAVED


@dataclass(eq=False, slots=True)
class Cell:
    """A storage in the log. Each in-place operator gives it a new value number."""

    value: int
    layout: Layout
    """That of the tensor on it which the log saw first, and which stands for the value."""
    start_bytes: int
    nbytes: int
    storage: weakref.ref[torch.UntypedStorage]
    is_checkpoint: bool
    version: int | None
    """It is None once the storage has aliases with version counters of their own."""
    is_blank: bool = False
    """Whether it has been allocated, as by `empty`, and not yet written by any operator."""

    def view_for(self, operand: EagerOperand) -> Ref | None:
        """Returns None if the operand is laid out as the value is."""
        if operand.start_bytes == self.start_bytes and operand.layout == self.layout:
            return None
        return Ref(self.value, operand.layout, operand.start_bytes - self.start_bytes, False)


@dataclass(eq=False, slots=True)
class LoggedOp:
    """An operator that can run again, with the numbers that it drew before."""

    target: Any
    template: list[Any]
    keywords: tuple[str, ...]
    rng_device: torch.device | None
    reads: list[int]
    views: list[Ref | None]
    writes: list[int]
    changes: Sequence[tuple[int, int]] = ()
    """The old and the new value of each storage that it changes in place."""
    results: Sequence[tuple[int, Cell] | None] = ()
    draw: Draw | None = None

    def run(self, tensors: dict[int, torch.Tensor], spare: Iterable[int]) -> None:
        """Adds what it writes to `tensors`. It may overwrite the values that are `spare`."""
        wholes = tensors
        if self.changes:
            wholes = {value: tensors[value] for value in self.reads}
            for old, new in self.changes:
                wholes[old] = tensors[new] = wholes[old] if old in spare else copied(wholes[old])
        inputs = [
            wholes[value] if view is None else resolve(view, wholes[value])
            for value, view in zip(self.reads, self.views, strict=True)
        ]
        args, kwargs = filled(self.template, iter(inputs)), {}
        for keyword in reversed(self.keywords):
            kwargs[keyword] = args.pop()
        if self.draw and self.rng_device:
            result = RandomCall(self.target, args, kwargs, self.rng_device).again(self.draw)
        else:
            result = self.target(*args, **kwargs)
        for own, tensor in zip(self.results, flat_results(result), strict=False):
            if own is not None:
                tensors[own[0]] = _as_logged(tensor, own[1])


def _as_logged(tensor: torch.Tensor, cell: Cell) -> torch.Tensor:
    layout = cell.layout
    if tensor is None or tensor.stride() == layout.stride:
        return tensor
    return as_traced(tensor, Value(layout, cell.nbytes)).as_strided(layout.shape, layout.stride)


class Handle:
    """What autograd holds in place of a saved tensor. This kind keeps the tensor."""

    __slots__ = ("_version", "_witness")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._witness = tensor if type(tensor) is torch.nn.Parameter else tensor.detach()
        self._version = version_of(tensor)

    def open(self) -> torch.Tensor:
        # Hooks switch off autograd's own check.
        if version_of(self._witness) != self._version:
            raise changed_in_place()
        return self._witness


class ReplayHandle(Handle):
    """It can be emptied, since its segment can make the tensor again."""

    __slots__ = (
        "__weakref__",
        "_segment",
        "cell",
        "fingerprint",
        "read_in",
        "saved_value",
        "tensor",
        "view",
    )

    def __init__(
        self, operand: EagerOperand, segment: "EagerSegment", cell: Cell, keeps: bool
    ) -> None:
        self._witness, self._version = operand.tensor.detach(), operand.version
        self._witness.data = segment.nothing_like(operand)  # It keeps the version, not the memory.
        self.tensor = operand.tensor.detach() if keeps else None
        self._segment, self.cell, self.view = segment, cell, cell.view_for(operand)
        self.read_in: int | None = None
        self.fingerprint: float | None = None
        self.saved_value = cell.value
        """Batch norm gives its running statistics a new value after autograd has saved them."""
        segment.handles.append(self)

    def open(self) -> torch.Tensor:
        Handle.open(self)
        if self.tensor is None:
            self._segment.replay(self)
        tensor, self.tensor, self.read_in = self.tensor, None, modes.backward_pass_id()
        assert tensor is not None
        return tensor


class EagerSegment:
    """The logged operators and their checkpoints. It lives as long as one of its handles does."""

    def __init__(self) -> None:
        self.ops: list[LoggedOp] = []
        self.checkpoints: dict[int, torch.Tensor] = {}
        self.versions: dict[int, int] = {}
        self.handles = WeakList[ReplayHandle]()
        self._nothing: dict[torch.device, torch.Tensor] = {}

    def held(self) -> frozenset[int]:
        is_whole = all(handle.tensor is not None for handle in self.handles)
        return frozenset([SAVED] if is_whole else [])

    def evict(self) -> None:
        for handle in self.handles:
            handle.tensor = None

    def nothing_like(self, operand: EagerOperand) -> torch.Tensor:
        if (nothing := self._nothing.get(operand.layout.device)) is None:
            nothing = self._nothing[operand.layout.device] = operand.tensor.new_empty(0)
        return nothing

    def checkpoints_on(self, key: int) -> list[int]:
        return [value for value, tensor in self.checkpoints.items() if storage_key(tensor) == key]

    def copy_checkpoint(self, value: int) -> torch.Tensor:
        copy = self.checkpoints[value] = copied(self.checkpoints[value])
        self.versions[value] = version_of(copy)
        return copy

    def forget_unneeded(self) -> None:
        """Drops the operators and checkpoints that no handle needs."""
        program, used = self._program(self.handles)
        self.ops = [op for op, _ in program]
        self.checkpoints = {v: kept for v, kept in self.checkpoints.items() if v in used}

    def replay(self, asked_by: ReplayHandle) -> None:
        now = modes.backward_pass_id()
        empty = [
            handle
            for handle in self.handles
            if handle.tensor is None and (handle.read_in != now or handle is asked_by)
        ]
        program, used = self._program(empty)
        tensors = {value: kept for value, kept in self.checkpoints.items() if value in used}
        if any(version_of(kept) != self.versions[value] for value, kept in tensors.items()):
            raise changed_in_place()
        # Nothing here requires grad, but RNN kernels save for backward only in grad mode.
        with torch.enable_grad(), modes.without_autocast():
            for op, dying in program:
                op.run(tensors, dying.difference(self.checkpoints) if op.changes else ())
                for value in dying:
                    tensors.pop(value, None)
        for handle in empty:
            whole = tensors[handle.cell.value]
            handle.tensor = whole if handle.view is None else resolve(handle.view, whole)
            if handle.fingerprint is not None and handle.cell.value == handle.saved_value:
                _compare(handle.fingerprint, fingerprint(handle.tensor))

    def _program(
        self, handles: Iterable[ReplayHandle]
    ) -> tuple[list[tuple[LoggedOp, set[int]]], set[int]]:
        """Lists the operators that fill the handles, each with the values that die with it.

        It also returns all the values that they use.
        """
        used, program = {handle.cell.value for handle in handles}, []
        for op in reversed(self.ops):
            if not used.isdisjoint(op.writes):
                program.append((op, dying := {*op.reads, *op.writes} - used))
                used |= dying
        return program[::-1], used


def fingerprint(tensor: torch.Tensor) -> float:
    """Returns the norm, or 0 for integers, since an RNN's reserve is partly never written."""
    if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
        return 0.0
    return torch.linalg.vector_norm(tensor.detach()).item()


def _compare(original: float, replayed: float) -> None:
    if math.isfinite(original) and not math.isclose(original, replayed, rel_tol=0.02, abs_tol=1e-6):
        raise RuntimeError(
            "A recomputed tensor differs from the one in the forward pass, so some code writes "
            "to its memory without PyTorch's knowledge. Wrap that code in a "
            "torch.autograd.Function or a torch.library.custom_op."
        )


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the same view of a copy of the tensor's whole storage."""
    count = tensor.untyped_storage().nbytes() // tensor.dtype.itemsize
    flat = tensor.as_strided((count,), (1,), 0).clone()
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
