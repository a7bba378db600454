"""The fallback for code that is not captured: it runs eagerly, and is noted operator by operator.

Autograd's saved tensors become handles that can be emptied. The backward pass fills them again by
replaying the noted operators. No Python runs twice, random operators repeat their draws, and an
in-place operator is replayed on a copy, so buffers change once.
"""

import functools
import math
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memfit._torch import meter, modes
from memfit._torch.tensors import (
    alias_of,
    is_operator,
    is_plain,
    storage_key,
    version_of,
)
from memfit.compiler import estimates, kernels
from memfit.compiler.costs import Costs
from memfit.compiler.execute import Run, State, assemble, generator_state, resolve
from memfit.compiler.ir import Layout, Op, Ref, Value, flat_results, leaves, mapped, needed_ops
from memfit.compiler.lower import SMALL_BYTES
from memfit.compiler.tally import as_op
from memfit.planner.graph import Rerun
from memfit.runtime.graph_run import changed_in_place
from memfit.runtime.ledger import Block, Ledger
from memfit.runtime.trace import Flow, StretchCall


@dataclass(eq=False)
class _Cell:
    """A storage. Its value changes with each in-place operator."""

    value: int
    start_bytes: int
    storage: weakref.ref[torch.UntypedStorage]
    is_root: bool
    version: int
    is_blank: bool = False
    """Allocated, and not yet written by any operator."""
    is_saved: bool = False


class Handle:
    """What autograd holds in place of a saved tensor."""

    def __init__(self, tensor: torch.Tensor, index: int) -> None:
        self.index = index
        self.tensor: torch.Tensor | None = tensor.detach()
        self.source: tuple[Stretch, _Cell, Layout, int] | None = None
        self.read_in: int | None = None
        self.fingerprint: float | None = None
        # Hooks switch off autograd's own check. This alias keeps the version, not the memory.
        self._witness, self._version = tensor.detach(), version_of(tensor)
        if is_plain(tensor):
            self._witness.data = tensor.new_empty(0)

    def open(self) -> torch.Tensor:
        if version_of(self._witness) != self._version:
            raise changed_in_place()
        if self.source is not None and self.tensor is None:
            self.source[0].replay(self)
        tensor, self.read_in = self.tensor, modes.backward_pass_id()
        if self.source is not None:
            self.tensor = None
        assert tensor is not None
        return tensor


class Stretch:
    """What is needed to replay: it lives as long as one of its handles does."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.ops: list[Op] = []
        self.roots: dict[int, torch.Tensor] = {}
        self.versions: dict[int, int] = {}
        self.draws: dict[Op, Any] = {}
        self.handles: weakref.WeakSet[Handle] = weakref.WeakSet()

    def is_held(self) -> bool:
        return all(handle.tensor is not None for handle in self.handles)

    def shed(self) -> None:
        for handle in self.handles:
            handle.tensor = None

    def root_on(self, key: int) -> list[int]:
        return [value for value, tensor in self.roots.items() if storage_key(tensor) == key]

    def copy_root(self, value: int) -> torch.Tensor:
        copy = self.roots[value] = _copy_storage(self.roots[value])
        self.versions[value] = version_of(copy)
        return copy

    def replay(self, asked_by: Handle) -> None:
        now = modes.backward_pass_id()
        empty = [
            h for h in self.handles if h.tensor is None and (h.read_in != now or h is asked_by)
        ]
        wanted = {handle.source[1].value for handle in empty if handle.source}
        ops = [self.ops[k] for k in needed_ops(self.ops, wanted, frozenset(self.roots))]
        program, needs = assemble(ops, self.values, wanted, self.roots)
        if any(version_of(self.roots[value]) != self.versions[value] for value in needs):
            raise changed_in_place()
        state = State({value: self.roots[value] for value in needs}, self.draws)
        # Nothing here requires grad, but RNN kernels save for backward only in grad mode.
        with torch.enable_grad(), modes.without_autocast():
            for run in program:
                assert isinstance(run, Run)
                run(state)
        for handle in empty:
            assert handle.source is not None
            _, cell, layout, offset_bytes = handle.source
            ref = Ref(cell.value, layout, offset_bytes, False)
            handle.tensor = resolve(ref, state.tensors[cell.value])
            if handle.fingerprint is not None:
                _compare(handle.fingerprint, _fingerprint(handle.tensor))


class StretchWriter:
    """Notes a stretch while it runs, and sums up its memory for the planner."""

    def __init__(
        self, ledger: Ledger, costs: Costs, index: int, keeps: bool, is_first: bool, where: str
    ) -> None:
        self.stretch = Stretch()
        self._costs, self.is_first = costs, is_first
        self.ledger, self.index, self.keeps, self.where = ledger, index, keeps, where
        self.saved_bytes = self.forward_bytes = 0
        self._cells: dict[int, _Cell] = {}
        self._born: list[Block] = []
        self._newest: deque[Block] = deque(maxlen=8)
        self._pinned: dict[Block, None] = {}
        """Blocks that handles hold for good, because no noted operator makes them."""
        self._reads: dict[int, None] = {}
        self._changed: dict[int, None] = {}
        self._flows: dict[int, Flow] = {}
        self._latest_bytes = self._backward_bytes = self._operators = 0
        self._seconds = 0.0

    def held_bytes(self) -> int:
        self._born = [block for block in self._born if block.holders]
        return sum(block.nbytes for block in self._born)

    def in_flight_bytes(self) -> int:
        return sum(block.nbytes for block in self._newest if block.holders)

    def made(self, tensor: torch.Tensor) -> bool:
        cell = self._cell(tensor)
        return cell is not None and not cell.is_root

    def pack(self, tensor: torch.Tensor) -> Handle:
        handle = Handle(tensor, self.index)
        if not is_plain(tensor):
            return handle
        cell, block = self._cell(tensor), self.ledger.find(tensor)
        if (
            cell is None
            or cell.is_root
            or cell.is_blank
            or block is None
            or block.born_at != self.index
        ):
            self._pinned.update({block: None} if block else {})
            return handle
        self.saved_bytes += 0 if cell.is_saved else block.nbytes
        cell.is_saved = True
        self._note_backward()
        handle.source = (
            self.stretch,
            cell,
            Layout.of(tensor),
            _start_bytes(tensor) - cell.start_bytes,
        )
        handle.fingerprint = _fingerprint(tensor) if self.is_first else None
        handle.tensor = handle.tensor if self.keeps else None
        self.stretch.handles.add(handle)
        return handle

    def run(
        self,
        target: Any,
        args: Any,
        kwargs: Any,
        inputs: Sequence[torch.Tensor],
        changed: Sequence[torch.Tensor],
        may_replay: bool,
    ) -> tuple[Any, int]:
        """Runs one operator. Gives its result, and the workspace that it may have used."""
        self._note_inputs(inputs, changed)
        rerun, draws = (
            kernels.classify(target, args, kwargs) if may_replay else (Rerun.NEVER, False)
        )
        noted = None
        for tensor in inputs:
            cell = self._cell(tensor)
            is_written = any(tensor is other for other in changed)
            is_unknown = not is_operator(target) or kernels.is_foreign(target)
            if cell and not cell.is_root and (is_unknown or (cell.is_blank and not is_written)):
                del self._cells[storage_key(tensor)]  # Something else fills it, or may.
        versions = [version_of(tensor) for tensor in changed]
        if rerun is not Rerun.NEVER:
            noted = mapped(torch.Tensor, self._ref, (tuple(args), kwargs))
            device = torch.device(kwargs.get("device") or (inputs[0].device if inputs else "cpu"))
            state = generator_state(_indexed(device)) if draws else None
        layouts = [Layout.of(tensor) for tensor in changed]
        if kernels.is_foreign(target) and self.is_first:
            result, peak_bytes = meter.metered(self.ledger.device, lambda: target(*args, **kwargs))
        else:
            result, peak_bytes = target(*args, **kwargs), None

        given = {storage_key(tensor) for tensor in inputs}
        made = [
            leaf
            if isinstance(leaf, torch.Tensor) and is_plain(leaf) and storage_key(leaf) not in given
            else None
            for leaf in flat_results(result)
        ]
        if noted and layouts == [Layout.of(tensor) for tensor in changed]:
            op = self._note(
                Op(target, *noted, (), rerun, _indexed(device) if draws else None), changed, made
            )
            self.stretch.draws.update({op: state} if draws else {})
            for tensor, version in zip(changed, versions, strict=True):
                cell = self._cells[storage_key(tensor)]
                cell.version, cell.is_blank = version + 1, False
        else:
            for tensor in changed:
                self._cells.pop(storage_key(tensor), None)
        for tensor in made:
            if tensor is not None and not self.ledger.find(tensor):
                self._born.append(self.ledger.add(tensor))
                self._newest.append(self._born[-1])
                self.ledger.hold(tensor)
        return result, self._account(target, args, kwargs, result, peak_bytes)

    def _note_inputs(self, inputs: Sequence[torch.Tensor], changed: Sequence[torch.Tensor]) -> None:
        for tensor in inputs:
            block = self.ledger.hold(tensor)
            if block and block.born_at == self.index:
                continue
            if block and block.slot is not None:
                self._reads[block.slot] = None
                if any(tensor is other for other in changed):
                    self._changed[block.slot] = None
            if tensor.requires_grad:
                flow = self.ledger.flow_to(tensor)
                is_whole = flow.is_whole and self._flows.get(flow.target, flow).is_whole
                self._flows[flow.target] = Flow(flow.target, is_whole)

    def _note(self, op: Op, changed: Sequence[torch.Tensor], made: Sequence[Any]) -> Op:
        values = self.stretch.values
        cells = list(dict.fromkeys(self._cells[storage_key(tensor)] for tensor in changed))
        target, args, kwargs = op.target, op.args, op.kwargs
        if cells:
            target = functools.partial(_on_copies, op, [cell.value for cell in cells])
            args, kwargs = tuple(Ref(value, values[value].layout) for value in op.reads), {}
        for cell in cells:
            values.append(values[cell.value])
            cell.value = len(values) - 1
        fresh = [None if t is None else self._new_cell(t, is_root=False) for t in made]
        for new in filter(None, fresh):
            new.is_blank = kernels.is_blank(op.target)
        outputs = [new and new.value for new in fresh]
        writes = (*(cell.value for cell in cells), *outputs)
        self.stretch.ops.append(Op(target, args, kwargs, writes, op.rerun, op.draws_on))
        return self.stretch.ops[-1]

    def _account(
        self, target: Any, args: Any, kwargs: Any, result: Any, peak_bytes: int | None
    ) -> int:
        self._operators += 1
        workspace_bytes = formula_bytes = 0
        tensors = list(leaves(torch.Tensor, (args, kwargs, result)))
        if is_operator(target) and all(map(is_plain, tensors)):
            op, values = as_op(target, args, kwargs, result)
            self._seconds += estimates.seconds(op, values)
            workspace_bytes = estimates.workspace_bytes(op, values)
            if peak_bytes is not None:
                self._costs.saw(op, values, peak_bytes)
            if kernels.is_foreign(target):
                workspace_bytes = self._costs.of(op, values, 0).workspace_bytes
            formula_bytes = estimates.backward_bytes(op, values) + 2 * workspace_bytes
            if modes.is_rehearsal():
                unseen_bytes = estimates.unseen_saved_bytes(op, values)
                self.saved_bytes += unseen_bytes
                workspace_bytes += unseen_bytes
        self.forward_bytes = max(self.forward_bytes, self.held_bytes() + workspace_bytes)
        # A gradient lives for as long as its tensor did, mirrored.
        held = (block for block in self._born if block.is_float)
        self._latest_bytes = sum(block.nbytes for block in held) + formula_bytes
        self._note_backward()
        return workspace_bytes

    def _note_backward(self) -> None:
        """At an operator's backward pass, only what was saved up to it is still held."""
        self._backward_bytes = max(self._backward_bytes, self.saved_bytes + self._latest_bytes)

    def close(self) -> StretchCall:
        stretch, ledger = self.stretch, self.ledger
        saved = {cell.value for cell in self._cells.values() if cell.is_saved}
        saved |= {handle.source[1].value for handle in stretch.handles if handle.source}
        stretch.ops = [
            stretch.ops[k] for k in needed_ops(stretch.ops, saved, frozenset(stretch.roots))
        ]
        read = {value for op in stretch.ops for value in op.reads}
        stretch.roots = {value: root for value, root in stretch.roots.items() if value in read}
        self.held_bytes()
        outputs = tuple(ledger.new_slot(block) for block in self._born)
        found = (ledger.find(root) for root in stretch.roots.values())
        blocks = {*self._pinned, *(block for block in found if block)}
        return StretchCall(
            reads=tuple(self._reads),
            outputs=outputs,
            changed=tuple(self._changed),
            roots=tuple(sorted(block.slot for block in blocks if block.slot is not None)),
            flows=tuple(self._flows.values()),
            private_bytes=sum(block.nbytes for block in blocks if block.slot is None),
            saved_bytes=self.saved_bytes,
            forward_bytes=self.forward_bytes,
            backward_bytes=max(self._backward_bytes - self.saved_bytes, 0),
            seconds=self._seconds,
            operators=self._operators,
            where=self.where,
        )

    def _cell(self, tensor: torch.Tensor) -> _Cell | None:
        """None unless the noted operators account for what the tensor holds."""
        cell = self._cells.get(storage_key(tensor))
        storage = cell and cell.storage()
        if cell is None or storage is None:
            return None
        # NumPy makes a storage that it shares non-resizable.
        is_private = cell.is_root or (storage.resizable() and cell.version == version_of(tensor))
        is_same_size = storage.nbytes() == self.stretch.values[cell.value].nbytes
        return cell if is_private and is_same_size else None

    def _new_cell(self, tensor: torch.Tensor, is_root: bool) -> _Cell:
        storage = tensor.untyped_storage()
        self.stretch.values.append(Value(Layout.of(tensor), storage.nbytes()))
        value = len(self.stretch.values) - 1
        cell = _Cell(value, _start_bytes(tensor), weakref.ref(storage), is_root, version_of(tensor))
        self._cells[storage_key(tensor)] = cell
        return cell

    def _ref(self, tensor: torch.Tensor) -> Ref:
        cell = self._cell(tensor)
        if cell is None:
            cell, root = self._new_cell(tensor, is_root=True), alias_of(tensor)
            if is_small_state(tensor):
                root = _copy_storage(root)
                self.ledger.add(root)
            self.stretch.roots[cell.value] = root
            self.stretch.versions[cell.value] = version_of(root)
        return Ref(cell.value, Layout.of(tensor), _start_bytes(tensor) - cell.start_bytes, False)


def is_small_state(tensor: torch.Tensor) -> bool:
    """A buffer or a counter, which is copied before it is read, and so may change."""
    return not tensor.requires_grad and tensor.untyped_storage().nbytes() <= SMALL_BYTES


def _fingerprint(tensor: torch.Tensor) -> float:
    """Zero for integers, since an RNN's reserve is bytes that are partly never written."""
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


def _indexed(device: torch.device) -> torch.device:
    if device.type == "cpu" or device.index is not None:
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


def _start_bytes(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.dtype.itemsize


def _copy_storage(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.dtype.itemsize
    flat = tensor.as_strided((count,), (1,), 0).clone()
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _on_copies(op: Op, changed: Sequence[int], *wholes: torch.Tensor) -> list[Any]:
    tensors = dict(zip(op.reads, wholes, strict=True))
    tensors.update({value: _copy_storage(tensors[value]) for value in changed})
    args, kwargs = mapped(Ref, lambda ref: resolve(ref, tensors[ref.value]), (op.args, op.kwargs))
    return [*(tensors[value] for value in changed), op.target(*args, **kwargs)]
