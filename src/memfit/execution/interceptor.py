"""Runs a forward pass as a list of calls: captured graphs, and the eager segments between them."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from memfit._torch import capture, checkpoints, distributed, modes, tensors
from memfit.compiler.ir import Ref, leaves
from memfit.compiler.joint import Joint
from memfit.compiler.plain_memory import PlainGraph
from memfit.compiler.template import SMALL_BYTES
from memfit.deferred import tensor as deferred
from memfit.deferred.recipe import OwningStep
from memfit.execution.eager_op import EagerOp, facts_of
from memfit.execution.eager_replay import EagerSegment, Handle
from memfit.execution.eager_segment import SegmentRecorder
from memfit.execution.graph_call import BackwardSupervisor, GraphRun
from memfit.execution.storages import StorageTracker, presumed_loss
from memfit.execution.transfers import Transfers, saved_aliases
from memfit.scheduling.notes import Note, NoteKind
from memfit.scheduling.programs import CallPlan
from memfit.scheduling.scheduler import Scheduler
from memfit.scheduling.trace import (
    LEAST_DEFERRED_ROWS,
    Copy,
    EagerCall,
    Flow,
    GraphCall,
    Slot,
    Trace,
)
from memfit.timeline.frames import is_plumbing

_UNCOUNTED = Note(
    NoteKind.ALLOWANCE, "sparse tensors and tensor subclasses are not counted in the budget"
)
_DEFERRED = Note(
    NoteKind.CAPTURE, "the logits are computed when they are read, in slices where possible"
)
_SLICE_COPIES = 8
"""A loss on a deferred output is allowed this many float32 copies of its smallest slice."""
_thread = threading.local()


class ForwardSupervisor(Protocol):
    """Decides what each call keeps, and may stop the pass by raising."""

    is_first: bool

    def plan_graph(self, index: int, call: GraphCall, whole: Trace | None) -> CallPlan: ...
    def plan_segment(self, index: int) -> bool: ...
    def segment_grew(
        self, segment: SegmentRecorder, workspace_bytes: int, is_certain: bool = False
    ) -> None: ...
    def segment_closed(self, index: int, call: EagerCall) -> None: ...
    def will_change(self, tensor: torch.Tensor) -> None: ...


def active() -> "Interceptor | None":
    """Returns the interceptor of the fitted forward pass that this thread is in, if any."""
    return getattr(_thread, "interceptor", None)


def run_as_one(work: Callable[[], Any], inputs: Sequence[torch.Tensor], peak_bytes: int) -> Any:
    """Runs code that has its own backward pass. It gives its results, and what it keeps."""
    own = active()
    return own.run_as_one(work, inputs, peak_bytes) if own else work()[0]


class Interceptor:
    """Sees every operator and saved tensor of one forward pass, and writes the step's trace.

    A captured graph arrives through `call_graph`. Any other operator arrives through a dispatch
    mode and joins an eager segment. A `ForwardSupervisor` decides what each call saves.
    """

    def __init__(self, storages: StorageTracker, scheduler: Scheduler) -> None:
        self.storages, self._costs, self.backend = storages, scheduler.costs, scheduler.backend
        self.calls: list[GraphCall | EagerCall] = []
        self.has_started, self.graph_calls = False, 0
        self.notes: dict[Note, None] = {}
        self._runs: list[weakref.ref[GraphRun] | weakref.ref[EagerSegment]] = []
        self._copies: list[Copy] = []
        self._segment: SegmentRecorder | None = None
        self._fsdp_depth = 0
        self.takes_over: Callable[[Any], bool] = lambda function: False
        """Says whether a function will be given its checkpoint again, where Dynamo can see it."""
        self.is_in_checkpoint = self.has_taken_over = False
        self.transfers: Transfers | None = None
        self._block: int | None = None
        self._blocks: dict[int, int] = {}
        """For each call in a block whose weights may be streamed, that block's number."""
        self.widest: Callable[[], int | None] = lambda: None
        """Gives the width of the layer whose output may be deferred."""
        self.owner: OwningStep
        self.deferred_sizes: list[int] = []
        self._deferred_bytes = 0
        self._policy: ForwardSupervisor
        self._supervisor: BackwardSupervisor | None
        self._watcher: modes.Watcher

    @contextlib.contextmanager
    def intercepting(
        self, policy: ForwardSupervisor, supervisor: BackwardSupervisor | None, owner: OwningStep
    ) -> Iterator[None]:
        self._hooks = self._pack, _unpack
        self._policy, self._watcher = policy, modes.Watcher(self._dispatch)
        self._supervisor, self.owner = supervisor, owner
        _thread.interceptor, self.has_started = self, True
        try:
            listening = checkpoints.listening(self._checkpoint)
            with modes.saving_through(*self._hooks), self._watcher, listening:
                yield
            self._close_segment()
        finally:
            # From here on only autograd's graph may keep the step alive.
            _thread.interceptor = self._segment = None
            del self._policy, self._supervisor, self._watcher, self._hooks, self.owner
            self.widest = lambda: None

    def trace(self) -> Trace:
        storages = self.storages
        return self._trace(tuple(self.calls), storages.slot_table(), storages.seeds())

    def _trace(
        self, calls: tuple[Any, ...], slots: tuple[Slot, ...], seeds: frozenset[int]
    ) -> Trace:
        outside_bytes, outside = tuple(self.storages.outside_bytes), tuple(self.storages.outside)
        copies = tuple(self._copies)
        blocks = tuple(map(self._blocks.get, range(len(calls)))) if self._blocks else ()
        return Trace(
            calls, slots, outside_bytes, copies, seeds, self._deferred_bytes, outside, blocks
        )

    def cross_border(self, block: int, is_entry: bool) -> None:
        """A segment must not span two blocks, since a replay would find only one's weights."""
        with self.paused():
            self._close_segment()
        self._block = block if is_entry else None

    def _start_call(self, index: int) -> None:
        self.storages.start_call(index)
        if self._block is not None:
            self._blocks[index] = self._block

    def runs(self) -> list[GraphRun | EagerSegment | None]:
        """Returns each call's run, or None where no backward pass can come any more."""
        return [ref() for ref in self._runs]

    def evict(self) -> None:
        """Frees all that can be recomputed."""
        if self.transfers:
            self.transfers.settle()
        if self._segment:
            self._segment.keeps = False
        for run in self.runs():
            if run is not None:
                run.evict()

    def movable_bytes(self) -> int:
        """The size of the checkpoints that could go to the host."""
        found = map(self.storages.find, saved_aliases(self.runs(), self.storages))
        return sum(storage.nbytes for storage in set(found) if storage)

    def gets_saved_tensors(self) -> bool:
        """It does not while the program has hooks of its own for them, as a checkpoint has."""
        return modes.saving_hook() is self._hooks[0]

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self._watcher.paused()

    def own_inputs(self, args: Sequence[Any]) -> frozenset[int]:
        """Returns the positions of the arguments that this step has made."""
        given = ((at, arg) for at, arg in enumerate(args) if isinstance(arg, torch.Tensor))
        return frozenset(at for at, arg in given if self.storages.find(arg))

    def call_graph(
        self, joint: Joint, plain: PlainGraph, args: Sequence[Any], is_whole: bool
    ) -> list[Any]:
        self._close_segment()
        storages, index = self.storages, len(self.calls)
        call = self._describe(joint, plain, args)
        whole = self._as_whole_step(call) if is_whole and not index else None
        plan = self._policy.plan_graph(index, call, whole)
        run = GraphRun(self._supervisor, index, joint, plan, self.transfers)
        self._start_call(index)
        if self.transfers:
            self.transfers.add(run)
        for result in joint.results:
            if result.writes_input is not None:
                self._before_change(args[result.writes_input])
        run.compute(args)
        for value, _ in call.output_slots:
            storages.new_slot(storages.add(run.state.tensors[value]))
        results = run.connect(args)
        for value, tensor in run.state.tensors.items():
            if value not in joint.given:
                storages.add(tensor)
        for tensor in leaves(torch.Tensor, results):
            storages.hold(tensor)
        self.calls.append(call)
        self.graph_calls += 1
        self._runs.append(weakref.ref(run))
        return results

    def expect_deferred(self, row_bytes: int, gradient_bytes: int) -> None:
        self._deferred_bytes += gradient_bytes + _SLICE_COPIES * LEAST_DEFERRED_ROWS * row_bytes
        self.notes[_DEFERRED] = None

    def run_as_one(
        self, work: Callable[[], Any], inputs: Sequence[torch.Tensor], peak_bytes: int
    ) -> Any:
        if self._watcher.is_paused:
            return work()[0]
        segment = self._open_segment()
        segment.expect(peak_bytes)
        self._policy.segment_grew(segment, peak_bytes, is_certain=True)
        with self.paused():
            results, kept = work()
            segment.add_opaque(inputs, results, leaves(torch.Tensor, list(kept)))
        return results

    def _describe(self, joint: Joint, plain: PlainGraph, args: Sequence[Any]) -> GraphCall:
        storages = self.storages
        blocks = ((value, storages.hold(args[k])) for k, value in joint.inputs.items())
        inputs = tuple((v, block.slot) for v, block in blocks if block and block.slot is not None)
        pairs = zip(joint.results, joint.result_refs, strict=True)
        returned = (
            ref.value
            for result, ref in pairs
            if isinstance(ref, Ref) and result.writes_input is None and result.view_of_input is None
        )
        values = (value for value in dict.fromkeys(returned) if value not in joint.given)
        outputs = {value: len(storages.slots) + k for k, value in enumerate(values)}
        arguments = {value: k for k, value in joint.inputs.items()}

        def source(number: int) -> Flow:
            value, written = joint.result_refs[number].value, joint.results[number].writes_input
            if written is None and value in outputs:
                return Flow(outputs[value], True)
            return storages.flow_to(args[arguments[value] if written is None else written])

        flows = tuple((k, storages.flow_to(args[k])) for k in joint.gradients)
        sources = tuple((number, source(number)) for number in joint.tangents)
        return GraphCall(joint, inputs, tuple(outputs.items()), flows, sources, plain)

    def _as_whole_step(self, call: GraphCall) -> Trace:
        """Predicts the trace of a step that consists of this one call, before the call runs."""
        joint, slots = call.joint, dict(call.output_slots)
        values = (joint.values[value] for value in slots)
        size = self.storages.size
        table = tuple(Slot(size(v.nbytes, v.layout.device), None, v.layout.is_half) for v in values)
        pairs = zip(joint.results, joint.result_refs, strict=True)
        differentiable = [
            (slots[ref.value], ref.layout.numel)
            for result, ref in pairs
            if result.returned and result.requires_grad and ref.value in slots
        ]
        return self._trace((call,), table, presumed_loss(differentiable))

    def _dispatch(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if capture.is_compiling():
            return target(*args, **kwargs)
        facts = facts_of(target)
        if self._fsdp_depth or (facts.touches_no_data and distributed.is_gathering(target, args)):
            # A segment must not span two FSDP units, since a replay would find one gathered.
            self._close_segment()
            self._fsdp_depth += distributed.nesting(target)
            return target(*args, **kwargs)
        if facts.touches_no_data:
            if leaves(deferred.Deferred, (*args, *kwargs.values())):
                return deferred.dispatch(target, args, kwargs, self._dispatch)
            return self._view(target, args, kwargs)
        call = EagerOp(target, facts, args, kwargs)
        if call.others:
            if any(isinstance(tensor, deferred.Deferred) for tensor in call.others):
                return deferred.dispatch(target, args, kwargs, self._dispatch)
            self.notes[_UNCOUNTED] = None
        return self._run(call)

    def _view(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._segment and tensors.splits_version(target) and tensors.is_plain(args[0]):
            self._segment.log.forget_version(args[0])
        result = target(*args, **kwargs)
        for view in leaves(torch.Tensor, result):
            if tensors.is_plain(view):
                self.storages.hold(view)
        return result

    def _run(self, call: EagerOp) -> Any:
        # Grad mode is off inside a custom autograd function, whose kernels may write unseen.
        may_replay = call.facts.is_operator and not call.others and torch.is_grad_enabled()
        segment, older = self._segment, call.changed
        if older and segment:
            older = [own for own in older if not segment.log.made(own)]
        if older and not all(own.is_small_state for own in older):
            # Replaying this would take a copy of the old contents.
            may_replay = False
        elif segment and self._is_worth_closing(segment):
            self._close_segment()
            return self._run(call)
        segment = segment or self._open_segment()
        if self.transfers:
            self.transfers.note_stream()
        for own in older:
            self._before_change(own.tensor)
        result, workspace_bytes = segment.run(call, may_replay)
        self._policy.segment_grew(segment, workspace_bytes)
        return result

    def _checkpoint(self, real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.takes_over(args[0] if args else kwargs.get("function")):
            self.is_in_checkpoint = True
            try:
                return checkpoints.without_checkpoint(*args, **kwargs)
            finally:
                self.is_in_checkpoint = False
        text = (
            f"the checkpoint at {_user_line()} has code that is not captured, and so runs as it "
            "is; to leave it to the plan, switch it off, as with gradient_checkpointing=False"
        )
        self.notes[Note(NoteKind.CAPTURE, text)] = None
        return real(*args, **kwargs)

    def _is_worth_closing(self, segment: SegmentRecorder) -> bool:
        """Ends a segment once it has saved as much as all checkpoints so far.

        That gives O(sqrt n) memory, as in Chen et al., "Training Deep Nets with Sublinear Memory
        Cost" (2016). It also waits for a narrow place, since tensors that cross a cut are kept.
        """
        excess_bytes = segment.saved_bytes - self.storages.slot_bytes
        is_large = excess_bytes > 0 and segment.saved_bytes > SMALL_BYTES
        return is_large and excess_bytes > 6 * segment.in_flight_bytes()

    def _open_segment(self) -> SegmentRecorder:
        if self._segment is None:
            index = len(self.calls)
            keeps = self._policy.plan_segment(index)
            self._start_call(index)
            self._segment = SegmentRecorder(
                self.storages, self._costs, index, keeps, self._policy.is_first, _user_line()
            )
            self._runs.append(weakref.ref(self._segment.log.segment))
        return self._segment

    def _close_segment(self) -> None:
        if self._segment is not None:
            call, self._segment = self._segment.close(), None
            self.calls.append(call)
            self._policy.segment_closed(len(self.calls) - 1, call)

    def _before_change(self, tensor: torch.Tensor) -> None:
        """Gives a copy of the tensor to each earlier call that would recompute from it."""
        if self.storages.find(tensor) is None:
            self._policy.will_change(tensor)
        self.copy_checkpoints_on(tensor)

    def copy_checkpoints_on(self, tensor: torch.Tensor) -> None:
        key = tensors.storage_key(tensor)
        for holder, run in enumerate(self.runs()):
            for value in run.checkpoints_on(key) if run is not None else ():
                copy = self.storages.add(run.copy_checkpoint(value))  # type: ignore[union-attr]
                self._copies.append(Copy(copy.nbytes, self.storages.now, holder))

    @modes.unseen_by_dynamo
    def _pack(self, tensor: torch.Tensor) -> Any:
        if not hasattr(self, "_policy") or capture.is_compiling():
            return tensor.detach()
        if self._segment and type(tensor) is torch.nn.Parameter and tensors.is_plain(tensor):
            # Most saved tensors are weights, which are never replayed, and need no alias.
            self.storages.saved_outside.add(tensors.storage_key(tensor))
            return self._supervisor, self._segment.index, Handle(tensor)
        if self._watcher.is_paused or isinstance(tensor, deferred.Deferred):
            return None, 0, Handle(tensor)
        with self.paused():
            segment = self._open_segment()
            return self._supervisor, segment.index, segment.pack(tensor)


@modes.unseen_by_dynamo
def _unpack(packed: torch.Tensor | tuple[BackwardSupervisor | None, int, Handle]) -> torch.Tensor:
    if isinstance(packed, torch.Tensor):
        return packed
    supervisor, index, handle = packed
    if supervisor is None or modes.backward_pass_id() < 0:
        return handle.open()
    try:
        supervisor.enter_segment(index)
        return handle.open()
    except Exception as error:
        raise supervisor.failed(error)  # noqa: B904


def _user_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
