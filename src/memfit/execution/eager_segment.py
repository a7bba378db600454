"""Records an eager segment, which is a run of uncaptured operators, and sums up its memory."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from memfit._torch import modes
from memfit._torch.attention import is_building_mask
from memfit._torch.tensors import base_of, is_plain, name_of, storage_key
from memfit.compiler import kernels
from memfit.compiler.costs.model import Costs
from memfit.compiler.draws import RandomCall
from memfit.compiler.fake_memory import as_op
from memfit.compiler.ir import flat_results
from memfit.device.base import Usage
from memfit.execution.eager_replay import EagerOp, Handle, ReplayLog, fingerprint, is_small_state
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
        handle = self.log.handle(tensor)
        is_countable = handle.source or is_plain(tensor)
        storage = self._storages.find(tensor) if is_countable else None
        if storage is None and is_countable:
            self._storages.saved_outside.add(storage_key(tensor))
        elif storage and not handle.source:
            self._pinned.add(storage)
        elif storage:
            self.saved_bytes += 0 if storage in self._saved else storage.nbytes
            self._saved.add(storage)
            self._note_backward()
            handle.fingerprint = fingerprint(tensor) if self._is_first else None
            handle.tensor = handle.tensor if self.keeps else None
        return handle

    def run(self, call: EagerOp, may_replay: bool) -> tuple[Any, int]:
        """Runs one operator. Gives its result, and the workspace that it may have used."""
        target, args, kwargs, inputs, changed, _ = call
        outside = self._note_inputs(inputs, changed)
        # An exposed input is copied if it is small beside the others, and else the result is kept.
        exposed = self._exposed(call, outside) if may_replay and outside else []
        if exposed:
            largest = max(tensor.nbytes for tensor in inputs)
            may_replay = all(2 * own.untyped_storage().nbytes() <= largest for own in exposed)
        pending = self.log.before(call, exposed if may_replay else None)
        usage = draw = None
        if self._is_first and kernels.is_custom_op(target):
            result, usage = self._costs.device_backend.measure(lambda: target(*args, **kwargs))
        elif pending and pending.op.rng_device:
            result, draw = RandomCall(target, args, kwargs, pending.op.rng_device).first()
        else:
            result = target(*args, **kwargs)

        given, is_plain_call = set(map(storage_key, inputs)), call.is_plain
        made: list[torch.Tensor | None] = []
        for leaf in flat_results(result):
            is_tensor = isinstance(leaf, torch.Tensor)
            if is_tensor and not is_plain(leaf):
                is_tensor = is_plain_call = False
            made.append(leaf if is_tensor and storage_key(leaf) not in given else None)
        self.log.after(pending, changed, made, draw)
        for tensor in made:
            if tensor is not None and not self._storages.find(tensor):
                self._born.append(self._storages.add(tensor))
                self._newest.append(self._born[-1])
                self._storages.hold(tensor)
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
        self._note_inputs(inputs, ())
        self._operators += 1
        self._pinned.update(filter(None, map(self._storages.find, inputs)))
        self._pinned.update(map(self._storages.add, kept))
        for tensor in made:
            self._born.append(self._storages.add(tensor))
            self._storages.hold(tensor)

    def _exposed(self, call: EagerOp, outside: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the large inputs that the program is free to change before the backward pass.

        `compiler.exposed_inputs` has the same rule for captured graphs. Autograd has already saved
        what it needs of this operator's inputs.
        """
        is_trained = (
            any(own.requires_grad for own in call.inputs) or name_of(call.target) == "_to_copy"
        )
        return [
            tensor
            for tensor in outside
            if not (is_trained and isinstance(base_of(tensor), torch.nn.Parameter))
            and not is_small_state(tensor)
            and storage_key(tensor) not in self._storages.saved_outside
        ]

    def _note_inputs(
        self, inputs: Sequence[torch.Tensor], changed: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Returns those that come from outside the step."""
        outside = []
        for tensor in inputs:
            storage = self._storages.hold(tensor)
            if storage is None:
                outside.append(tensor)
            elif storage.born_at == self.index:
                continue
            elif storage.slot is not None:
                self._reads[storage.slot] = None
                if any(tensor is other for other in changed):
                    self._changed[storage.slot] = None
            if tensor.requires_grad:
                flow = self._storages.flow_to(tensor)
                if not flow.is_whole or flow.target not in self._flows:
                    self._flows[flow.target] = flow
        return outside

    def _cost(self, call: EagerOp, result: Any, usage: Usage | None) -> tuple[int, int]:
        """Counts the operator's time. Gives its workspace, and that of its backward formula."""
        cost = self._costs.eager.of(*call[:3], result)
        if cost.data_growth > self._data_growth and not is_building_mask():
            self._data_growth = cost.data_growth
        self._seconds += cost.seconds
        workspace_bytes = cost.workspace_bytes
        if kernels.is_custom_op(call.target):
            op, values = as_op(*call[:3], result)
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
        self.log.close()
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
