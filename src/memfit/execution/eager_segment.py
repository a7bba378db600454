"""Records an eager segment, which is a run of uncaptured operators, and sums up its memory."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from memfit._torch import modes
from memfit._torch.attention import is_building_mask
from memfit._torch.tensors import base_of, is_plain, name_of, storage_key
from memfit.compiler.costs.model import Costs
from memfit.compiler.draws import RandomCall
from memfit.compiler.fake_memory import as_op
from memfit.device.base import Usage
from memfit.execution.eager_log import ReplayLog
from memfit.execution.eager_op import EagerOp, EagerOperand
from memfit.execution.eager_replay import Handle, fingerprint
from memfit.execution.storages import StorageTracker, TrackedStorage
from memfit.scheduling.trace import EagerCall, Flow


class SegmentRecorder:
    """Runs a segment's operators as they come, logs them for replay, and counts their bytes."""

    def __init__(
        self,
        storages: StorageTracker,
        costs: Costs,
        index: int,
        keeps: bool,
        is_first: bool,
        where: str,
    ) -> None:
        self.log = ReplayLog(storages)
        self.index, self.keeps, self.where = index, keeps, where
        self.saved_bytes = self.forward_bytes = 0
        self._storages, self._costs, self._is_first = storages, costs, is_first
        self._born: list[TrackedStorage] = []
        self._newest: deque[TrackedStorage] = deque(maxlen=8)
        self._saved: set[TrackedStorage] = set()
        self._pinned: set[TrackedStorage] = set()
        """The saved storages that cannot be evicted, because the log cannot make them again."""
        self._reads: dict[int, None] = {}
        self._changed: dict[int, None] = {}
        self._flows: dict[int, Flow] = {}
        self._latest_bytes = self._backward_bytes = self._operators = 0
        self._seconds, self._data_growth = 0.0, 1.0

    def in_flight_bytes(self) -> int:
        return sum(storage.nbytes for storage in self._newest if storage.is_held)

    def is_within(self, planned: EagerCall) -> bool:
        is_lower = self.forward_bytes <= planned.forward_bytes
        return is_lower and self.saved_bytes <= planned.saved_bytes

    def pack(self, tensor: torch.Tensor) -> Handle:
        if not is_plain(tensor):
            return Handle(tensor)
        if (storage := self._storages.find(tensor)) is None:
            self._storages.saved_outside.add(storage_key(tensor))
            return Handle(tensor)
        if (handle := self.log.handle(tensor, self.keeps)) is None:
            self._pinned.add(storage)
            return Handle(tensor)
        if storage not in self._saved:
            self.saved_bytes += storage.nbytes
            self._saved.add(storage)
            self._note_backward()
        if self._is_first:
            handle.fingerprint = fingerprint(tensor)
        return handle

    def run(self, call: EagerOp, may_replay: bool) -> tuple[Any, int]:
        """Runs one operator. Gives its result, and the workspace that it may have used."""
        target, args, kwargs = call.target, call.args, call.kwargs
        outside = self._note_inputs(call.inputs, call.changed)
        # An exposed input is copied if it is small beside the others, and else the result is kept.
        exposed = self._exposed(call, outside) if may_replay and outside else []
        if exposed:
            largest = max(own.layout.dense_bytes for own in call.inputs)
            may_replay = all(2 * own.nbytes <= largest for own in exposed)
        logged, usage = self.log.before(call, exposed if may_replay else None), None
        if self._is_first and call.facts.is_custom:
            result, usage = self._costs.device_backend.measure(lambda: target(*args, **kwargs))
        elif logged and logged.rng_device:
            result, logged.draw = RandomCall(target, args, kwargs, logged.rng_device).first()
        else:
            result = target(*args, **kwargs)

        made = call.made(result)
        self.log.after(call, logged, made)
        for own in made:
            if own is not None and not self._storages.find(own.storage):
                self._born.append(storage := self._storages.add_held(own.tensor))
                self._newest.append(storage)
        is_plain_call = call.facts.is_operator and not call.others
        workspace_bytes, formula_bytes = (
            self._cost(call, result, usage) if is_plain_call else (0, 0)
        )
        self._account(workspace_bytes, formula_bytes)
        return result, workspace_bytes

    def expect(self, peak_bytes: int) -> None:
        """Allows for an operator that takes this much in either pass, and is never replayed."""
        held_bytes = sum(storage.nbytes for storage in self._held())
        self.forward_bytes = max(self.forward_bytes, held_bytes + peak_bytes)
        self._latest_bytes = held_bytes + peak_bytes
        self._note_backward()

    def add_opaque(
        self, inputs: Sequence[torch.Tensor], made: Sequence[torch.Tensor], kept: Sequence[Any]
    ) -> None:
        self._note_inputs(list(map(EagerOperand, inputs)), ())
        self._operators += 1
        self._pinned.update(filter(None, map(self._storages.find, inputs)))
        self._pinned.update(map(self._storages.add, kept))
        self._born += map(self._storages.add_held, made)

    def _exposed(self, call: EagerOp, outside: Sequence[EagerOperand]) -> list[EagerOperand]:
        """Returns the large inputs that the program is free to change before the backward pass.

        `compiler.exposed_inputs` has the same rule for captured graphs. Autograd has already saved
        what it needs of this operator's inputs.
        """
        saved = self._storages.saved_outside
        large = [own for own in outside if own.key not in saved and not own.is_small_state]
        if large and (
            any(own.tensor.requires_grad for own in call.inputs)
            or name_of(call.target) == "_to_copy"
        ):
            return [own for own in large if not isinstance(base_of(own.tensor), torch.nn.Parameter)]
        return large

    def _note_inputs(
        self, inputs: Sequence[EagerOperand], changed: Sequence[EagerOperand]
    ) -> list[EagerOperand]:
        """Returns those that come from outside the step."""
        outside = []
        for operand in inputs:
            storage = self._storages.hold(tensor := operand.tensor)
            if storage is None:
                outside.append(operand)
            elif storage.born_at == self.index:
                continue
            elif storage.slot is not None:
                self._reads[storage.slot] = None
                if operand in changed:
                    self._changed[storage.slot] = None
            if tensor.requires_grad:
                flow = self._storages.flow_to(tensor)
                if not flow.is_whole or flow.target not in self._flows:
                    self._flows[flow.target] = flow
        return outside

    def _cost(self, call: EagerOp, result: Any, usage: Usage | None) -> tuple[int, int]:
        """Counts the operator's time. Gives its workspace, and that of its backward formula."""
        cost = self._costs.eager.of(
            tuple(call.outline), call.target, call.args, call.kwargs, result
        )
        if cost.data_growth > self._data_growth and not is_building_mask():
            self._data_growth = cost.data_growth
        self._seconds += cost.seconds
        workspace_bytes = cost.workspace_bytes
        if call.facts.is_custom:
            op, values = as_op(call.target, call.args, call.kwargs, result)
            if usage is not None:
                self._costs.note_real_run(op, values, usage)
            workspace_bytes = self._costs.of(op, values, 0).workspace_bytes
        formula_bytes = cost.backward_bytes + 2 * workspace_bytes
        if cost.rnn_reserve_bytes and modes.is_dry_run():
            self.saved_bytes += cost.rnn_reserve_bytes
            workspace_bytes += cost.rnn_reserve_bytes
        return workspace_bytes, formula_bytes

    def _account(self, workspace_bytes: int, formula_bytes: int) -> None:
        self._operators += 1
        # The backward pass mirrors this moment, with a gradient for each tensor that is alive.
        forward_bytes, self._latest_bytes = workspace_bytes, formula_bytes
        for storage in self._held():
            forward_bytes += storage.nbytes
            self._latest_bytes += storage.nbytes if storage.is_float else 0
        self.forward_bytes = max(self.forward_bytes, forward_bytes)
        self._note_backward()

    def _held(self) -> list[TrackedStorage]:
        self._born = [storage for storage in self._born if storage.is_held]
        return self._born

    def _note_backward(self) -> None:
        """At an operator's backward pass, only what was saved up to it is still held."""
        self._backward_bytes = max(self._backward_bytes, self.saved_bytes + self._latest_bytes)

    def close(self) -> EagerCall:
        self.log.segment.forget_unneeded()
        outputs = tuple(map(self._storages.new_slot, self._held()))
        found = map(self._storages.find, self.log.segment.checkpoints.values())
        checkpoints = self._pinned.union(filter(None, found))
        return EagerCall(
            reads=tuple(self._reads),
            outputs=outputs,
            changed=tuple(self._changed),
            checkpoints=tuple(
                sorted(storage.slot for storage in checkpoints if storage.slot is not None)
            ),
            flows=tuple(self._flows.values()),
            private_bytes=sum(storage.nbytes for storage in checkpoints if storage.slot is None),
            saved_bytes=self.saved_bytes,
            forward_bytes=self.forward_bytes,
            backward_bytes=max(self._backward_bytes - self.saved_bytes, 0),
            seconds=self._seconds,
            operators=self._operators,
            largest_saved_bytes=max((own.nbytes for own in self._saved | self._pinned), default=0),
            where=self.where,
            data_growth=self._data_growth,
        )
