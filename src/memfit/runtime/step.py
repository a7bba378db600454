"""One training step as a state machine. `Step` is the only code that changes a step's state.

`forward_policy` and `backward_policy` decide what should happen, and call the transitions here.
docs/architecture.md has a picture of the phases.
"""

import dataclasses
import enum
import gc
import weakref
from collections.abc import Callable, Sequence

from memfit.execution.eager_replay import EagerSegment
from memfit.execution.graph_call import GraphRun
from memfit.execution.interceptor import Interceptor
from memfit.execution.storages import StorageTracker
from memfit.execution.transfers import Transfers
from memfit.gc_utils import WeakList
from memfit.runtime import watch
from memfit.runtime.history import StepHistory
from memfit.runtime.signature import Signature
from memfit.runtime.watched_step import Expected, WatchedStep
from memfit.scheduling.baseline import MARGIN_BYTES, Baseline
from memfit.scheduling.budget import UNLIMITED, ratio_budget_bytes, ratio_trial_bytes
from memfit.scheduling.floor import Floors
from memfit.scheduling.fragmentation import Reservation
from memfit.scheduling.loop_behaviour import LoopBehaviour
from memfit.scheduling.places import FORWARD, GROWN, LOSS, OPTIMIZER, PLANNING, Place
from memfit.scheduling.scheduler import ExecutionPlan
from memfit.scheduling.trace import SavedState, Trace
from memfit.scheduling.variants import Problem
from memfit.training.blocks import Stack
from memfit.training.rollback import UndoLog


class Phase(enum.Enum):
    """Where a step stands."""

    NEW = "the model has been called, and no operator has run"
    PLAIN = "the step fits as it is, and runs as plain PyTorch"
    PLANNED = "the forward pass follows a plan for the whole step"
    MINIMAL = "the forward pass has no plan, and saves only what cannot be recomputed"
    WAITING = "the forward pass has returned, and backward() has not been called"
    BACKWARD = "a backward pass is running"
    DONE = "a backward pass has ended"
    REFUSED = "BudgetError has been raised"


# A retained graph allows further backward passes, and a reentrant checkpoint nests them.
_AFTER_FORWARD = Phase.BACKWARD, Phase.DONE, Phase.REFUSED
_NEXT = {
    Phase.NEW: (Phase.PLAIN, Phase.PLANNED, Phase.MINIMAL, Phase.REFUSED),
    Phase.PLANNED: (Phase.MINIMAL, Phase.WAITING, Phase.REFUSED),
    Phase.MINIMAL: (Phase.WAITING, Phase.REFUSED),
    Phase.WAITING: (Phase.BACKWARD, Phase.REFUSED),
    Phase.BACKWARD: _AFTER_FORWARD,
    Phase.DONE: _AFTER_FORWARD,
    Phase.REFUSED: _AFTER_FORWARD,
}
_unfinished = WeakList["Step"]()
"""The steps, of any fitted model, that still hold activations for their first backward pass."""


def waiting_for(history: StepHistory | None) -> "Step | None":
    """Returns the latest step of this model whose backward pass is still to come."""
    return next((step for step in reversed([*_unfinished]) if step.history is history), None)


class Step:
    """One call of a fitted model, and the backward passes through it."""

    def __init__(self, history: StepHistory, signature: Signature, baseline: Baseline) -> None:
        self.phase = Phase.NEW
        self.history, self.signature = history, signature
        self.like = history.covering(signature)
        """The signature of the earlier step whose trace it expects, at its own sizes or larger."""
        self.is_first = not history.has_completed(self.like)
        """Whether no such step has completed, so that its plan rests on guesses."""
        self.stacks: list[Stack] = []
        """What it captures block by block."""
        self.undo_log: UndoLog | None = None
        self.storages = StorageTracker(history.device)
        self.interceptor = Interceptor(self.storages, history.scheduler)
        if offloader := history.offloader:
            self.interceptor.transfers = Transfers(offloader.copier, offloader.arena, self.storages)
        self.baseline = baseline
        # A smaller batch can take a kernel with more workspace. If no peak counter would show that,
        # each size is measured by itself.
        proven_as = self.like if history.device_backend.has_peak_counter else signature
        self.watched = WatchedStep(history, proven_as, baseline, is_plain=False)
        self.budget_bytes = history.budget.limit_bytes
        self.trace: Trace | None = None
        """It is set when the forward pass has ended, or is known to be the whole step."""
        self.minimal_bytes: int | None = None
        """The peak of a minimal forward pass, if steps with this signature have needed one."""
        self.plan: ExecutionPlan | None = None
        self.reservation: Reservation | None = None
        self.has_emptied_cache = self._has_less_host = False
        self.backward_passes = 0
        self._most_trial_bytes = UNLIMITED

    @property
    def is_in_forward(self) -> bool:
        return self.phase in (Phase.NEW, Phase.PLANNED, Phase.MINIMAL)

    @property
    def is_hopeful(self) -> bool:
        """Whether guesses have been dropped, since no plan fits beside them."""
        return self.watched.is_hopeful

    @property
    def is_resized(self) -> bool:
        """Whether it follows the plan of a larger batch."""
        return self.plan is not None and self.like != self.signature

    @property
    def headroom_bytes(self) -> int:
        return self.baseline.headroom_bytes(self.budget_bytes)

    @property
    def free_bytes(self) -> int:
        """What the budget leaves at this moment, whoever holds the rest."""
        return self.history.free_bytes(self.budget_bytes)

    @property
    def trial_bytes(self) -> int:
        """The most that a trial run of an operator may allocate right now."""
        own_bytes = self.storages.live_bytes
        if self.budget_bytes == UNLIMITED and own_bytes:
            # A ratio is not in bytes yet, so only the step's peak so far is known to be allowed.
            return (self.minimal_bytes or 0) - own_bytes
        taken_bytes = self.baseline.live_bytes + self.baseline.transit_bytes + MARGIN_BYTES
        return min(self.budget_bytes - taken_bytes - own_bytes, self._most_trial_bytes)

    def behaviours(self, trace: Trace) -> list[LoopBehaviour]:
        behaviours = self.history.behaviours(trace, self.baseline, self.is_hopeful)
        if self.history.budget.ratio is not None:  # It can grow if the cheapest guess is wrong.
            behaviours = behaviours[-1:]
        if self.phase is Phase.NEW and self.like != self.signature:
            return [behaviour.for_any_size(trace) for behaviour in behaviours]
        if self.phase is not Phase.BACKWARD:
            return behaviours
        # The baseline has been measured again, and includes what the loop has kept.
        measured = tuple(pair for pair in behaviours[0].measured if pair[0] != GROWN)
        return [dataclasses.replace(own, measured=measured) for own in behaviours]

    def expected(self, place: Place) -> Expected | None:
        """Says what the plan foresees in a place, as a total for the device."""
        if self.plan is None or place not in self.plan.place_peaks:
            return None
        base_bytes = self.baseline.base_bytes - self.baseline.optimizer_needs.missing_bytes
        allowed_bytes = self.plan.candidate.step.allowed_bytes
        if self.phase in (Phase.BACKWARD, Phase.DONE):  # The baseline has what the loop keeps.
            base_bytes -= allowed_bytes.get(GROWN, 0)
        return Expected(base_bytes + self.plan.place_peaks[place], allowed_bytes.get(place, 0))

    def floors(self, trace: Trace) -> Floors:
        scheduler = self.history.scheduler
        return Floors(scheduler, trace, self.baseline, self.trial_bytes, self.minimal_bytes)

    def can_fit(self, problem: Problem, is_last_hope: bool) -> bool:
        """Says whether some plan fits. It searches harder if a no would end in `BudgetError`."""
        if is_last_hope and not problem.fits(self.headroom_bytes):
            # The search is a heuristic, and `min_bytes` came from the worst behaviour's graph. Its
            # schedule is valid here too, which keeps the promise that `min_bytes` works.
            minimal_bytes = None if problem.saved_state is None else 0
            floors = dataclasses.replace(self.floors(problem.trace), minimal_bytes=minimal_bytes)
            behaviour = self.behaviours(problem.trace)[0]
            problem.learn_from(floors.at_worst(behaviour).problem)
        return problem.fits(self.headroom_bytes) and self._has_host_room(problem)

    def _has_host_room(self, problem: Problem) -> bool:
        """Pins what the problem's plan will need. If that fails, later problems count on less."""
        offloader, transfers = self.history.offloader, self.interceptor.transfers
        candidate = problem.candidate(self.headroom_bytes) if offloader else None
        if not (offloader and transfers and candidate):
            return True
        if offloader.arena.reserve(candidate.schedule.host_bytes - transfers.host_bytes):
            return True
        self.history.scheduler.host = offloader.host_side(transfers.host_bytes)
        self._has_less_host = True
        return False

    def saved_state(self, runs: Sequence[GraphRun | EagerSegment | None]) -> SavedState:
        """Says what these calls have saved and where that is, once no copy is in flight."""
        held = tuple(run.held() if run else frozenset() for run in runs)
        offloader, transfers = self.history.offloader, self.interceptor.transfers
        if not (offloader and transfers):
            return SavedState(held)
        transfers.settle()
        self.history.scheduler.host = offloader.host_side(transfers.host_bytes)
        graphs = (run if isinstance(run, GraphRun) else None for run in runs)
        return SavedState(
            held, tuple(transfers.away(run) if run else frozenset() for run in graphs)
        )

    def plan_for(self, problem: Problem, trial_bytes: int) -> ExecutionPlan:
        """Plans a problem that fits. The first step of a size is not compiled: it may not recur."""
        headroom_bytes = self.headroom_bytes
        if self.is_hopeful:  # Whatever the lowest plan leaves free may be needed.
            headroom_bytes = min(headroom_bytes, problem.leanest.peak_bytes)
        if self.reservation:
            headroom_bytes = self.reservation.usable_bytes(problem, headroom_bytes)
        may_compile = not self.is_first and (
            self.like == self.signature or problem.trace.is_symbolic
        )
        return self.history.scheduler.plan(problem, headroom_bytes, trial_bytes, may_compile)

    def unfinished_others(self) -> list["Step"]:
        """Returns the other steps that hold activations on this device, and so share its budget."""
        others = (step for step in _unfinished if step is not self)
        return [step for step in others if step.history.device == self.history.device]

    # The methods below change the step's memory, in any phase.

    def settle_budget(self, trace: Trace, behaviour: LoopBehaviour) -> None:
        """Turns a ratio budget into bytes, which is possible only once the trace is known."""
        if (ratio := self.history.budget.ratio) is not None:
            self._most_trial_bytes = ratio_trial_bytes(ratio, self.floors(trace), behaviour)
            self.budget_bytes = ratio_budget_bytes(ratio, self.floors(trace), behaviour)

    def grow_ratio_budget(self, nbytes: int) -> None:
        """Raises a ratio budget by what the loop has added, since no plan can free that."""
        if self.history.budget.ratio is not None:
            self.budget_bytes += max(nbytes, 0)

    def reserve(self, problem: Problem) -> bool:
        """Checks the problem against the allocator, and says whether some plan will be served."""
        if self.phase is Phase.NEW and self._needs_empty_cache(problem):
            self.history.device_backend.empty_cache()
            self.has_emptied_cache = True
        trackers = filter(None, (self.storages, self.history.last_storages))
        addresses = (address for tracker in trackers for address in tracker.addresses())
        self.reservation = self.history.reservations.of(
            problem, self.baseline, self.headroom_bytes, addresses
        )
        return self.reservation is None or self.reservation.is_served

    def _needs_empty_cache(self, problem: Problem) -> bool:
        """Whether the card is so full that segments cached for another batch size are a risk."""
        last, backend = self.history.last_signature, self.history.device_backend
        if last is None or last.shapes == self.signature.shapes:
            return False
        own_bytes = min(self.headroom_bytes, problem.unfitted_bytes)
        peak_bytes = self.baseline.base_bytes + own_bytes / self.like.growth_from(self.signature)
        return peak_bytes > backend.safe_peak_bytes(self.baseline.live_bytes)

    def make_room(self) -> bool:
        """Collects garbage and evicts other steps, and says whether to try again."""
        before_bytes = self.history.device_backend.allocated_bytes()
        for other in self.unfinished_others():
            other.drop_plan()
            other.evict()
        gc.collect()
        freed_bytes = before_bytes - self.history.device_backend.allocated_bytes()
        live_bytes = self.baseline.live_bytes - freed_bytes
        self.baseline = dataclasses.replace(self.baseline, live_bytes=live_bytes)
        has_less_host, self._has_less_host = self._has_less_host, False
        return freed_bytes > 0 or has_less_host

    def evict(self) -> None:
        """Frees all that can be recomputed, and moves the rest to the host if that is allowed."""
        self.interceptor.evict()
        self.offload_saved()

    def offload_saved(self) -> None:
        if self.interceptor.transfers:
            self.interceptor.transfers.evict()

    def rest(self) -> None:
        """Ends all copies that are in flight."""
        if self.history.offloader and self.interceptor.transfers:
            self.interceptor.transfers.settle()
            self.history.offloader.rest()

    def free_activations(self) -> None:
        """Frees all that can be recomputed, for what the program does with an output."""
        if self.is_in_forward:
            self.turn_minimal()
        else:
            self.drop_plan()
            self.evict()
            self.watched.turn("activations freed", self.history.device_backend.allocated_bytes())
        self.make_room()

    def drop_guesses(self) -> bool:
        """Goes on with only what is certain to be needed. Returns False if it does so already."""
        was_hopeful, self.watched.is_hopeful = self.is_hopeful, True
        self.baseline = self.baseline.without_guesses()
        return not was_hopeful

    def expect_own_sizes(self) -> None:
        """Gives up following a larger batch."""
        self.like = self.signature

    def note_minimal_peak(self, nbytes: int) -> None:
        self.minimal_bytes = max(self.minimal_bytes or 0, nbytes)

    def set_trace(self, trace: Trace) -> None:
        self.trace = trace

    def drop_plan(self) -> None:
        """Forgets the plan after the forward pass, so that the backward pass is planned anew."""
        self.plan = None

    # The methods below change the step's phase.

    def begin(self, undo_log: UndoLog | None, stacks: list[Stack]) -> None:
        """Starts a step that is not plain. It keeps its phase until its first call."""
        self.undo_log, self.stacks, own = undo_log, stacks, weakref.ref(self)
        self.watched.is_waiting = lambda: any(step is own() for step in _unfinished)
        watch.begin(self.watched)

    def turn_plain(self, signature: Signature) -> None:
        """Starts a plain step. A smaller batch passes the `signature` of a proven, larger one."""
        self._enter(Phase.PLAIN)
        watch.forget(self.watched)
        self.watched = WatchedStep(self.history, signature, self.baseline, True, place=FORWARD)
        watch.begin(self.watched)

    def end_plain_forward(self, graph: Callable[[], object], peak_bytes: Callable[[], int]) -> None:
        """`graph` returns None once the autograd graph has been freed."""
        self.watched.is_waiting, self.watched.plain_bytes = lambda: graph() is not None, peak_bytes
        self.watched.enter(LOSS)

    def adopt(self, plan: ExecutionPlan) -> None:
        """Starts a planned forward pass, or gives a running backward pass a new plan."""
        self.plan = plan
        self.watched.slacks.append(max(self.headroom_bytes - plan.peak_bytes, 0))
        self.watched.turn(plan.peak_bytes, self._live_bytes)
        if self.is_in_forward:
            self._enter(Phase.PLANNED)

    def turn_minimal(self) -> None:
        """Gives up the plan, and frees what the forward pass had saved for it."""
        if self.phase is Phase.MINIMAL:
            return
        if self.phase is Phase.PLANNED or self.minimal_bytes is None:
            self.plan, self.minimal_bytes = None, 0
            self.budget_bytes = self.history.budget.limit_bytes
            self.interceptor.evict()
        self.watched.turn(Phase.MINIMAL, self._live_bytes)
        self._enter(Phase.MINIMAL)

    def end_forward(self) -> None:
        self._enter(Phase.WAITING)
        _unfinished.append(self)
        self.watched.trace, self.watched.forward = self.trace, self.expected(FORWARD)
        if self.plan:
            self.watched.trace, self.watched.is_resized = self.plan.problem.trace, self.is_resized
            self.watched.allowed |= self.plan.candidate.step.allowed_bytes
        elif not self.watched.slacks:  # Otherwise the pass has had a plan's peak before it turned.
            own_bytes = (self.minimal_bytes or 0) + self.baseline.transit_bytes
            self.watched.forward = Expected(self.baseline.live_bytes + own_bytes, 0)
        self.watched.enter(LOSS, self.expected(LOSS))

    def start_backward(self, live_bytes: int) -> None:
        """`live_bytes` is the baseline as it is now, after whatever the loop did in between."""
        self._enter(Phase.BACKWARD)
        before_bytes = self.baseline.base_bytes
        self.baseline = dataclasses.replace(self.baseline, live_bytes=live_bytes, stale_bytes=0)
        self.grow_ratio_budget(grown_bytes := self.baseline.base_bytes - before_bytes)
        self.watched.grown_bytes += grown_bytes
        self.watched.enter(PLANNING)

    def enter_call(self, index: int) -> None:
        """Notes that the backward pass of a call starts."""
        weights = self.history.offloader and self.history.offloader.weights
        if (
            weights
            and self.trace
            and self.trace.blocks
            and (block := self.trace.blocks[index]) is not None
        ):
            weights.enter_backward(block)
        if (place := Place("backward", index)) != self.watched.place:
            self.watched.enter(place, self.expected(place))
        if self.plan:
            self.watched.allowed = self.plan.candidate.step.allowed_bytes | self.watched.allowed

    def end_backward(self) -> None:
        self._enter(Phase.DONE)
        self.rest()
        self.is_first, self.undo_log = False, None
        self.backward_passes += 1
        _unfinished.discard(self)
        self.history.note_backward(self.signature, self.storages, self.budget_bytes)
        self.watched.has_gone_backward = True
        self.watched.enter(OPTIMIZER, self.expected(OPTIMIZER))

    def refuse(self) -> int:
        """Puts back what a first step has changed. Returns how many gradients stay changed."""
        self._enter(Phase.REFUSED)
        self.plan = None
        self.rest()
        watch.end(learns=False)
        undo_log, self.undo_log = self.undo_log, None
        if undo_log is None:
            return 0
        undo_log.restore()
        return undo_log.lost_gradients()

    @property
    def _live_bytes(self) -> int:
        return self.baseline.live_bytes + self.storages.live_bytes

    def _enter(self, phase: Phase) -> None:
        assert phase in _NEXT[self.phase], f"A step cannot go from {self.phase} to {phase}."
        self.phase = phase
