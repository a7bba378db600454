"""Replays uncaptured operators. This is the fallback for code that Dynamo does not capture.

Such code runs eagerly, and each operator is logged. Autograd's saved tensors become handles that
can be emptied, and the backward pass fills them again by replaying the log. No Python runs twice,
random operators repeat their draws, and an in-place operator is replayed on a copy, so buffers
change once. A tensor that the logged operators did not make is a checkpoint, and is kept.
"""

import dataclasses
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from memfit._torch import modes, op_traits
from memfit._torch.layout import Layout
from memfit._torch.tensors import alias_of, is_operator, is_plain, name_of, storage_key, version_of
from memfit.compiler import kernels
from memfit.compiler.draws import Draw, RandomCall
from memfit.compiler.execute import CallState, OpRun, assemble, resolve
from memfit.compiler.ir import Op, Ref, Value, mapped, needed_ops
from memfit.compiler.template import SMALL_BYTES
from memfit.device.lookup import CPU, indexed
from memfit.execution.graph_call import changed_in_place
from memfit.execution.storages import StorageTracker
from memfit.gc_utils import WeakList
from memfit.planner.graph import Rerun
from memfit.scheduling.trace import SAVED


class EagerOp(NamedTuple):
    """One call of an uncaptured operator."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Sequence[torch.Tensor]
    """The plain tensors among its arguments."""
    changed: Sequence[torch.Tensor]
    """Those that it changes in place."""
    is_plain: bool
    """Whether it is one of the dispatcher's operators, and all its tensors are plain."""


@dataclass(eq=False, slots=True)
class _Cell:
    """A storage in the log. Each in-place operator gives it a new value number."""

    value: int
    start_bytes: int
    storage: weakref.ref[torch.UntypedStorage]
    is_checkpoint: bool
    version: int | None
    """It is None once the storage has aliases with version counters of their own."""
    is_blank: bool = False
    """Whether it has been allocated, as by `empty`, and not yet written by any operator."""


class _ReplaySource(NamedTuple):
    segment: "EagerSegment"
    cell: _Cell
    layout: Layout
    offset_bytes: int


class Handle:
    """What autograd holds in place of a saved tensor."""

    __slots__ = (
        "__weakref__",
        "_version",
        "_witness",
        "fingerprint",
        "read_in",
        "saved_value",
        "source",
        "tensor",
    )

    def __init__(self, tensor: torch.Tensor, source: _ReplaySource | None) -> None:
        is_weight = source is None and type(tensor) is torch.nn.Parameter
        self.tensor: torch.Tensor | None = tensor if is_weight else tensor.detach()
        self.source = source
        self.read_in: int | None = None
        self.fingerprint: float | None = None
        self.saved_value = source and source.cell.value
        """Batch norm gives its running statistics a new value after autograd has saved them."""
        # Hooks switch off autograd's own check. This alias keeps the version, not the memory.
        self._witness, self._version = (
            tensor.detach() if source else self.tensor,
            version_of(tensor),
        )
        if source:
            self._witness.data = tensor.new_empty(0)

    def open(self) -> torch.Tensor:
        if version_of(self._witness) != self._version:
            raise changed_in_place()
        if self.source and self.tensor is None:
            self.source.segment.replay(self)
        tensor, self.read_in = self.tensor, modes.backward_pass_id()
        if self.source:
            self.tensor = None
        assert tensor is not None
        return tensor


class EagerSegment:
    """The logged operators and their checkpoints. It lives as long as one of its handles does."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.ops: list[Op] = []
        self.checkpoints: dict[int, torch.Tensor] = {}
        self.versions: dict[int, int] = {}
        self.handles = WeakList[Handle]()

    def held(self) -> frozenset[int]:
        is_whole = all(handle.tensor is not None for handle in self.handles)
        return frozenset([SAVED] if is_whole else [])

    def evict(self) -> None:
        for handle in self.handles:
            handle.tensor = None

    def checkpoints_on(self, key: int) -> list[int]:
        return [value for value, tensor in self.checkpoints.items() if storage_key(tensor) == key]

    def copy_checkpoint(self, value: int) -> torch.Tensor:
        copy = self.checkpoints[value] = _copy_storage(self.checkpoints[value])
        self.versions[value] = version_of(copy)
        return copy

    def ops_for(self, handles: Sequence[Handle]) -> tuple[list[Op], set[int]]:
        wanted = {handle.source.cell.value for handle in handles if handle.source}
        needed = needed_ops(self.ops, wanted, frozenset(self.checkpoints))
        return [self.ops[k] for k in needed], wanted

    def replay(self, asked_by: Handle) -> None:
        now = modes.backward_pass_id()
        unread = (h for h in self.handles if h.read_in != now or h is asked_by)
        empty = [handle for handle in unread if handle.tensor is None]
        ops, wanted = self.ops_for(empty)
        program, needs = assemble(ops, self.values, wanted, self.checkpoints)
        if any(version_of(self.checkpoints[value]) != self.versions[value] for value in needs):
            raise changed_in_place()
        state = CallState({value: self.checkpoints[value] for value in needs})
        # Nothing here requires grad, but RNN kernels save for backward only in grad mode.
        with torch.enable_grad(), modes.without_autocast():
            for run in program:
                assert isinstance(run, OpRun)
                if isinstance(run.call, _Replay):
                    dying = frozenset(run.frees).difference(self.checkpoints)
                    run = dataclasses.replace(run, call=dataclasses.replace(run.call, dying=dying))
                run(state)
        for handle in empty:
            assert handle.source is not None
            _, cell, layout, offset_bytes = handle.source
            ref = Ref(cell.value, layout, offset_bytes, False)
            handle.tensor = resolve(ref, state.tensors[cell.value])
            if handle.fingerprint is not None and cell.value == handle.saved_value:
                _compare(handle.fingerprint, fingerprint(handle.tensor))


class Pending(NamedTuple):
    """An operator as it was called, before it changed anything."""

    op: Op
    changed: list[tuple[Layout, int]]
    """The layout and version of each tensor that it changes."""


class ReplayLog:
    """Logs the operators of one eager segment, and tracks which tensors they account for."""

    def __init__(self, storages: StorageTracker) -> None:
        self.segment = EagerSegment()
        self._storages = storages
        self._cells: dict[int, _Cell] = {}

    def made(self, tensor: torch.Tensor) -> bool:
        cell = self._cell(tensor)
        return cell is not None and not cell.is_checkpoint

    def forget_version(self, tensor: torch.Tensor) -> None:
        if self.made(tensor):
            self._cells[storage_key(tensor)].version = None

    def handle(self, tensor: torch.Tensor) -> Handle:
        cell = self._cell(tensor) if is_plain(tensor) else None
        if cell is None or cell.is_checkpoint or cell.is_blank:
            return Handle(tensor, None)
        offset_bytes = _start_bytes(tensor) - cell.start_bytes
        handle = Handle(tensor, _ReplaySource(self.segment, cell, Layout.of(tensor), offset_bytes))
        self.segment.handles.append(handle)
        return handle

    def before(self, call: EagerOp, copied: Sequence[torch.Tensor] | None) -> Pending | None:
        """Notes an operator before it runs. Returns None for one that must not run again.

        A replay will read copies of the inputs in `copied`. None says that there can be no replay.
        """
        target, args, kwargs, inputs, changed, _ = call
        is_unknown = not is_operator(target) or kernels.is_custom_op(target)
        for tensor in inputs:
            cell = self._cell(tensor)
            is_filled_unseen = cell and cell.is_blank and all(tensor is not t for t in changed)
            if cell and not cell.is_checkpoint and (is_unknown or is_filled_unseen):
                del self._cells[storage_key(tensor)]
        if copied is None:
            return None
        rerun, draws = kernels.classify(target, args, kwargs)
        if rerun is Rerun.NEVER:
            return None
        device = None
        if draws:
            device = indexed(kwargs.get("device") or (inputs[0].device if inputs else CPU))
        for tensor in copied:
            self._ref(tensor, is_copied=True)
        args, kwargs = mapped(torch.Tensor, self._ref, (args, kwargs))
        before = [(Layout.of(tensor), version_of(tensor)) for tensor in changed]
        return Pending(Op(target, args, kwargs, (), rerun, device), before)

    def after(
        self,
        pending: Pending | None,
        changed: Sequence[torch.Tensor],
        made: Sequence[torch.Tensor | None],
        draw: Draw | None,
    ) -> None:
        """`made` has the new tensors among the leaves of the result."""
        if pending is None or [layout for layout, _ in pending.changed] != list(
            map(Layout.of, changed)
        ):
            for tensor in changed:
                self._cells.pop(storage_key(tensor), None)
            return
        op, values = pending.op, self.segment.values
        versions = (version for _, version in pending.changed)
        cells = {self._cells[storage_key(t)]: v for t, v in zip(changed, versions, strict=True)}
        target, args, kwargs = op.target, op.args, op.kwargs
        if cells or draw:
            target = _Replay(op, draw, frozenset(), tuple(cell.value for cell in cells))
            args, kwargs = tuple(Ref(value, values[value].layout) for value in op.reads), {}
        for cell, version in cells.items():
            values.append(values[cell.value])
            cell.value, cell.is_blank = len(values) - 1, False
            cell.version = None if cell.version is None else version + 1
        is_blank = op_traits.is_empty_factory(name_of(op.target))
        fresh = [None if t is None else self._new_cell(t, False, is_blank).value for t in made]
        outputs = (*(cell.value for cell in cells), *fresh)
        self.segment.ops.append(Op(target, args, kwargs, outputs))

    def close(self) -> None:
        """Forgets the operators and checkpoints that no handle needs."""
        segment = self.segment
        segment.ops, _ = segment.ops_for(list(segment.handles))
        read = {value for op in segment.ops for value in op.reads}
        segment.checkpoints = {
            value: kept for value, kept in segment.checkpoints.items() if value in read
        }

    def _cell(self, tensor: torch.Tensor) -> _Cell | None:
        """Returns None unless the logged operators account for what the tensor holds."""
        cell = self._cells.get(storage_key(tensor))
        if cell is None or (storage := cell.storage()) is None:
            return None
        is_as_noted = (
            cell.version in (None, version_of(tensor))
            and storage.nbytes() == self.segment.values[cell.value].nbytes
            and (cell.is_checkpoint or storage.resizable())  # Sharing it with NumPy ends that.
        )
        return cell if is_as_noted else None

    def _new_cell(self, tensor: torch.Tensor, is_checkpoint: bool, is_blank: bool = False) -> _Cell:
        storage, value = tensor.untyped_storage(), len(self.segment.values)
        self.segment.values.append(Value(Layout.of(tensor), storage.nbytes()))
        cell = _Cell(
            value,
            _start_bytes(tensor),
            weakref.ref(storage),
            is_checkpoint,
            version_of(tensor),
            is_blank,
        )
        self._cells[storage_key(tensor)] = cell
        return cell

    def _ref(self, tensor: torch.Tensor, is_copied: bool = False) -> Ref:
        if (cell := self._cell(tensor)) is None:
            cell, kept = self._new_cell(tensor, is_checkpoint=True), alias_of(tensor)
            if is_copied or is_small_state(tensor):
                kept = _copy_storage(kept)
                self._storages.add(kept)
            self.segment.checkpoints[cell.value] = kept
            self.segment.versions[cell.value] = version_of(kept)
            return Ref(cell.value, self.segment.values[cell.value].layout, 0, False)
        return Ref(cell.value, Layout.of(tensor), _start_bytes(tensor) - cell.start_bytes, False)


def is_small_state(tensor: torch.Tensor) -> bool:
    """Recognises a small buffer or counter. It is copied before it is read, so it may change."""
    return not tensor.requires_grad and tensor.untyped_storage().nbytes() <= SMALL_BYTES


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


def _start_bytes(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.dtype.itemsize


def _copy_storage(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.dtype.itemsize
    flat = tensor.as_strided((count,), (1,), 0).clone()
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@dataclass(frozen=True)
class _Replay:
    """Runs an operator with the numbers that it drew before, and on copies of what it changes."""

    op: Op
    draw: Draw | None
    dying: frozenset[int]
    """The values that nothing reads afterwards, which need no copy."""
    changed: tuple[int, ...]

    def __call__(self, *wholes: torch.Tensor) -> list[Any]:
        op, tensors = self.op, dict(zip(self.op.reads, wholes, strict=True))
        tensors |= {v: _copy_storage(tensors[v]) for v in self.changed if v not in self.dying}
        args, kwargs = mapped(
            Ref, lambda ref: resolve(ref, tensors[ref.value]), (op.args, op.kwargs)
        )
        if self.draw and op.rng_device:
            result = RandomCall(op.target, args, kwargs, op.rng_device).again(self.draw)
        else:
            result = op.target(*args, **kwargs)
        return [*(tensors[value] for value in self.changed), result]
