"""Logs the operators of an eager segment for `eager_replay`."""

import itertools
import weakref
from collections.abc import Sequence

import torch

from memfit._torch.layout import Layout
from memfit._torch.tensors import alias_of, version_of
from memfit.compiler import kernels
from memfit.device.lookup import CPU, indexed
from memfit.execution.eager_op import EagerOp, EagerOperand
from memfit.execution.eager_replay import Cell, EagerSegment, LoggedOp, ReplayHandle, copied
from memfit.execution.storages import StorageTracker
from memfit.planner.graph import Rerun


class ReplayLog:
    """Writes one segment's log, and tracks which tensors its operators account for."""

    def __init__(self, storages: StorageTracker) -> None:
        self.segment = EagerSegment()
        self._storages = storages
        self._cells: dict[int, Cell] = {}
        self._values = itertools.count()
        self._has_blanks = False

    def made(self, operand: EagerOperand) -> bool:
        cell = self._cell(operand)
        return cell is not None and not cell.is_checkpoint

    def forget_version(self, tensor: torch.Tensor) -> None:
        if self.made(operand := EagerOperand(tensor)):
            self._cells[operand.key].version = None

    def handle(self, tensor: torch.Tensor, keeps: bool) -> ReplayHandle | None:
        """Returns None for a tensor that the log cannot make again."""
        cell = self._cell(operand := EagerOperand(tensor))
        if cell is None or cell.is_checkpoint or cell.is_blank:
            return None
        return ReplayHandle(operand, self.segment, cell, keeps)

    def before(self, call: EagerOp, exposed: Sequence[EagerOperand] | None) -> LoggedOp | None:
        """Notes an operator before it runs. Returns None for one that must not run again.

        A replay will read copies of the inputs in `exposed`. None says that there can be no replay.
        """
        is_unknown = call.facts.is_custom or not call.facts.is_operator
        if is_unknown or self._has_blanks:
            self._forget_written_unseen(call, is_unknown)
        if exposed is None:
            return None
        rerun, device = call.facts.rerun, None
        if rerun is None:
            rerun, draws = kernels.classify(call.target, call.args, call.kwargs)
            if draws:
                first = call.inputs[0].layout.device if call.inputs else CPU
                device = indexed(call.kwargs.get("device") or first)
        if rerun is Rerun.NEVER:
            return None
        for operand in exposed:
            if self._cell(operand) is None:
                self._checkpoint(operand, is_copied=True)
        reads, views = [], []
        for operand in call.inputs:
            cell = self._cell(operand) or self._checkpoint(operand, operand.is_small_state)
            reads.append(cell.value)
            views.append(cell.view_for(operand))
        return LoggedOp(call.target, call.template, tuple(call.kwargs), device, reads, views, [])

    def after(
        self, call: EagerOp, op: LoggedOp | None, made: Sequence[EagerOperand | None]
    ) -> None:
        changed = call.changed
        if op is None or (changed and any(own.layout != Layout.of(own.tensor) for own in changed)):
            for operand in changed:
                self._cells.pop(operand.key, None)
            return
        if changed:
            op.changes = [self._change(own) for own in {own.key: own for own in changed}.values()]
            op.writes += (new for _, new in op.changes)
        op.results = results = list[tuple[int, Cell] | None]()
        for own in made:
            if own is None:
                results.append(None)
                continue
            cell = self._new_cell(own, is_checkpoint=False)
            if call.facts.is_empty_factory:
                cell.is_blank = self._has_blanks = True
            results.append((cell.value, cell))
            op.writes.append(cell.value)
        self.segment.ops.append(op)

    def _forget_written_unseen(self, call: EagerOp, is_unknown: bool) -> None:
        """An unknown operator may write to any input, and a blank that is read has been filled."""
        for operand in call.inputs:
            cell = self._cell(operand)
            is_filled_unseen = cell and cell.is_blank and operand not in call.changed
            if cell and not cell.is_checkpoint and (is_unknown or is_filled_unseen):
                del self._cells[operand.key]

    def _change(self, operand: EagerOperand) -> tuple[int, int]:
        cell = self._cells[operand.key]
        old, cell.value, cell.is_blank = cell.value, next(self._values), False
        cell.version = None if cell.version is None else operand.version + 1
        return old, cell.value

    def _cell(self, operand: EagerOperand) -> Cell | None:
        """Returns None unless the logged operators account for what the tensor holds."""
        cell = self._cells.get(operand.key)
        if cell is None or cell.storage() is None:
            return None
        is_as_noted = (
            (cell.version == operand.version or cell.version is None)
            and cell.nbytes == operand.nbytes
            and (cell.is_checkpoint or operand.storage.resizable())  # Sharing with NumPy ends that.
        )
        return cell if is_as_noted else None

    def _new_cell(self, operand: EagerOperand, is_checkpoint: bool) -> Cell:
        cell = self._cells[operand.key] = Cell(
            next(self._values),
            operand.layout,
            operand.start_bytes,
            operand.nbytes,
            weakref.ref(operand.storage),
            is_checkpoint,
            operand.version,
        )
        return cell

    def _checkpoint(self, operand: EagerOperand, is_copied: bool) -> Cell:
        cell, kept = self._new_cell(operand, is_checkpoint=True), alias_of(operand.tensor)
        if is_copied:
            kept = copied(kept)
            self._storages.add(kept)
        self.segment.checkpoints[cell.value] = kept
        self.segment.versions[cell.value] = version_of(kept)
        return cell
