"""One forward pass and its backward passes, kept within the budget.

A step follows a plan while it does what the plan expects. Otherwise it turns lean: each call keeps
only the roots that it can recompute everything else from, and the backward pass is planned once
the forward pass is known. So a wrong guess costs time, and never a wrong result.
"""

import dataclasses
import gc
import warnings
import weakref
from collections.abc import Callable

import torch

from memfit._torch import modes
from memfit.errors import BudgetError, BudgetWarning
from memfit.runtime import census
from memfit.runtime.graph_run import GraphRun, changed_in_place
from memfit.runtime.ledger import Ledger
from memfit.runtime.observer import Observer
from memfit.runtime.pilot import Habits, Latest, Pilot, small_slots
from memfit.runtime.programs import CallPlan
from memfit.runtime.rollback import Journal
from memfit.runtime.scheduler import Choice, Problem
from memfit.runtime.step_graph import SAVED, ChangedRootError
from memfit.runtime.stretch import Stretch, StretchWriter
from memfit.runtime.trace import GraphCall, Resume, Scenario, StretchCall, Trace
from memfit.sizes import format_size

_waiting: weakref.WeakSet["Step"] = weakref.WeakSet()
"""Steps of any fitted model that hold memory for a backward pass."""


class OverBudget(BaseException):
    """Stops a forward pass. No `Exception`, so that the model's own handlers let it through."""


class Step:
    def __init__(
        self,
        pilot: Pilot,
        signature: object,
        journal: Journal | None,
        explain: Callable[["Step", Exception | None], BudgetError],
    ) -> None:
        self.pilot, self.signature, self.journal, self._explain = pilot, signature, journal, explain
        self.ledger = Ledger(pilot.device)
        self.observer = Observer(self.ledger, pilot.costs)
        self.ground = pilot.ground()
        self.budget_bytes = pilot.limit_bytes(self.ground)
        self.trace: Trace | None = None
        """Once it is known for sure."""
        self.lean_bytes: int | None = None
        """The peak of a forward pass without a plan, above the base."""
        self._choice: Choice | None = None
        self._pass_id: int | None = None
        self._passes = 0

    @property
    def is_first(self) -> bool:
        return self.journal is not None

    @property
    def room_bytes(self) -> int:
        return self.budget_bytes - self.ground.base_bytes - self.ground.reserve_bytes

    @property
    def probe_bytes(self) -> int:
        ground = self.ground
        return self.budget_bytes - ground.live_bytes - ground.reserve_bytes - self.ledger.live_bytes

    # The forward pass.

    def plan_graph(self, index: int, call: GraphCall, whole: Trace | None) -> CallPlan:
        if index == 0:
            self._start(call, whole)
        if self._expected(index) == call:
            assert self._choice is not None
            return self._choice.plans[index]
        self._turn_lean()
        plan = self.pilot.lean(call.joint, self.probe_bytes)
        self._check_lean(plan.forward_bytes)
        return plan

    def plan_stretch(self, index: int) -> bool:
        if index == 0:
            self._start(None, None)
        if self._choice and isinstance(self._expected(index), StretchCall):
            return self._choice.plans[index].keeps_stretch
        self._turn_lean()
        self._check_lean(0)
        return False

    def stretch_grew(self, writer: StretchWriter, workspace_bytes: int) -> None:
        expected = self._expected(writer.index)
        if not (
            isinstance(expected, StretchCall)
            and writer.forward_bytes <= expected.forward_bytes
            and writer.saved_bytes <= expected.saved_bytes
        ):
            self._turn_lean()
            self._check_lean(workspace_bytes)

    def stretch_closed(self, index: int, call: StretchCall) -> None:
        if self._expected(index) != call:
            self._turn_lean()

    def will_change(self, tensor: torch.Tensor) -> None:
        if self.journal:
            self.journal.save(tensor)

    def finish(self) -> None:
        """The forward pass has returned: makes sure that a backward pass can follow."""
        pilot, trace = self.pilot, self.observer.trace()
        if not trace.calls:
            return
        self.trace = trace
        if not self._choice or self._choice.problem.trace != trace:
            self._turn_lean()
            self._check_lean(0)
            scenario = self._check_lean_backward(trace)
        else:
            scenario = self._choice.problem.scenario
        pilot.remember(self.signature, trace, self.lean_bytes)
        notes = tuple(self.observer.notes)
        pilot.latest = Latest(
            trace, scenario, self.ground, self.budget_bytes, self._choice, self.lean_bytes, notes
        )
        pilot.last_ledger = None
        _waiting.add(self)

    def _start(self, call: GraphCall | None, whole: Trace | None) -> None:
        """Chooses a plan for the trace that is to be expected, if there is one."""
        costs = self.pilot.costs
        trace, self.lean_bytes = self.pilot.traces.get(self.signature, (None, None))
        first = trace.calls[0] if trace else None
        if not (first == call if call else isinstance(first, StretchCall)):
            trace, self.lean_bytes = whole, None
            ops = (*call.joint.forward, *call.joint.full_backward) if call else ()
            if call and any(costs.is_unknown(op, call.joint.values) for op in ops):
                trace = None
        if trace is None:
            return
        self._choice = self._choose(trace) or (self._choose(trace) if self._make_room() else None)
        if self._choice is None and self.lean_bytes is None:
            self.trace = trace
            raise OverBudget

    def _choose(self, trace: Trace) -> Choice | None:
        scheduler, scenarios = self.pilot.scheduler, self._scenarios(trace)
        for scenario in scenarios if self.room_bytes > 0 else ():
            problem = scheduler.problem(trace, scenario, self.probe_bytes)
            if self._can_fit(problem, is_last_hope=scenario is scenarios[-1]):
                return scheduler.choose(problem, self.room_bytes, self.probe_bytes)
        return None

    def _can_fit(self, problem: Problem, is_last_hope: bool) -> bool:
        if problem.fits(self.room_bytes):
            return True
        if is_last_hope:
            # The search is a heuristic, and `min_bytes` came from another graph. Keep its promise.
            lean_bytes = None if problem.resume is None else 0
            floor = self.pilot.cautious_floor(
                problem.trace, self.ground, self.probe_bytes, lean_bytes
            )
            problem.learn_from(floor.problem)
        return problem.fits(self.room_bytes)

    def _scenarios(self, trace: Trace) -> list[Scenario]:
        """Also settles the budget, which as a ratio depends on the trace."""
        pilot = self.pilot
        if self.is_first:
            pilot.optimizers.check_trains(trace.leaves().values())
        scenarios = pilot.scenarios(trace, self.ground)
        self.budget_bytes = pilot.budget_bytes(trace, self.ground, scenarios[0], self.lean_bytes)
        return scenarios

    def _expected(self, index: int) -> GraphCall | StretchCall | None:
        calls = self._choice.problem.trace.calls if self._choice else ()
        return calls[index] if index < len(calls) else None

    def _turn_lean(self) -> None:
        if self._choice is not None or self.lean_bytes is None:
            self._choice, self.lean_bytes = None, 0
            self.budget_bytes = self.pilot.limit_bytes(self.ground)
            self.observer.shed()

    def _check_lean(self, added_bytes: int) -> None:
        need_bytes = self.ledger.live_bytes + added_bytes
        self.lean_bytes = max(self.lean_bytes or 0, need_bytes)
        if need_bytes + self.ground.stale_bytes > self.room_bytes:
            self._make_room()
        if need_bytes + self.ground.stale_bytes > self.room_bytes:
            raise OverBudget

    def _check_lean_backward(self, trace: Trace) -> Scenario:
        scenarios = self._scenarios(trace)
        for _ in range(2):
            for scenario in scenarios:
                floor = self.pilot.floor(
                    trace, scenario, self.ground, self.probe_bytes, self.lean_bytes
                )
                is_last = scenario is scenarios[-1]
                if floor.forward_bytes <= self.room_bytes and self._can_fit(floor.problem, is_last):
                    return scenario
            if not self._make_room():
                break
        raise OverBudget

    def _make_room(self) -> bool:
        """Collects garbage, and has other waiting steps drop what they can recompute."""
        before = census.live_bytes(self.pilot.device)
        for other in list(_waiting):
            if other is not self and other.pilot.device == self.pilot.device:
                other._choice = None
                other.observer.shed()
        gc.collect()
        freed_bytes = before - census.live_bytes(self.pilot.device)
        live_bytes = self.ground.live_bytes - freed_bytes
        self.ground = dataclasses.replace(self.ground, live_bytes=live_bytes)
        return freed_bytes > 0

    # The backward pass.

    def start_backward(self, tangent: torch.Tensor | None = None) -> None:
        """Sees what the caller has done since the forward pass, and drops a plan that it breaks."""
        if self._pass_id == modes.backward_pass_id() or self.trace is None:
            return
        self._end_runs()
        self._pass_id = modes.backward_pass_id()
        modes.after_backward_pass(self._end_backward)
        pilot, ledger, trace = self.pilot, self.ledger, self.trace
        if self.journal and not self._passes:
            self.journal.save_gradients(list(trace.leaves().values()))
        planned, before = self._choice and self._choice.problem.scenario, self.ground
        own_bytes = ledger.live_bytes + (0 if tangent is None else ledger.foreign_bytes(tangent))
        live_bytes = census.live_bytes(pilot.device) - own_bytes
        self.ground = dataclasses.replace(before, live_bytes=live_bytes, stale_bytes=0)
        if pilot.budget.ratio is not None:
            self.budget_bytes += max(self.ground.base_bytes - before.base_bytes, 0)
        self._arrived: dict[int, frozenset[int]] = {}
        self._now = dataclasses.replace(
            pilot.scenarios(trace, self.ground)[0],
            kept=(ledger.held_slots() & trace.returned) | small_slots(trace),
            retained=frozenset(range(len(trace.calls)) if modes.retains_graph() else ()),
        )
        if self._choice and planned and not self._passes:
            self._slack_bytes = self.room_bytes - self._choice.backward_bytes
            self._slack_bytes -= sum(trace.slots[k].nbytes for k in self._now.kept - planned.kept)
            cleared = planned.accumulating - self._now.accumulating
            self._slack_bytes -= sum(trace.outside_bytes[k] for k in cleared)
            self._slack_bytes -= sum(map(self._root_bytes, self._now.retained - planned.retained))
        if self._passes or (self._choice and self._slack_bytes < 0):
            self._choice = None

    def plan_backward(self, run: GraphRun, tangents: dict[int, torch.Tensor]) -> CallPlan:
        index, arrived = run.index, frozenset(tangents)
        if self.trace is None:
            raise RuntimeError(_INSIDE_FORWARD)
        self._arrived[index] = arrived
        if run.is_retained() and index not in self._now.retained:
            self._now = dataclasses.replace(self._now, retained=self._now.retained | {index})
            if self._choice and index not in self._choice.problem.scenario.retained:
                self._slack_bytes -= self._root_bytes(index)
        plan = self._choice.plans[index] if self._choice and self._slack_bytes >= 0 else None
        if (
            plan
            and plan.tangents == arrived
            and plan.saved <= run.held()
            and index <= self._planned_from()
        ):
            return plan
        return self._replan(index).plans[index]

    def enter_stretch(self, index: int) -> None:
        self.start_backward()
        if self.trace is not None and self._choice is None:
            self._replan(index)

    def failed(self, error: Exception) -> Exception:
        if self.journal and not self._passes and is_out_of_memory(error):
            return self._explain(self, error)
        return error

    def _planned_from(self) -> int:
        assert self._choice is not None
        resume = self._choice.problem.resume
        return len(resume.held) - 1 if resume else len(self._choice.plans)

    def _replan(self, index: int) -> Choice:
        """Plans the backward pass of calls up to `index`, from what they hold."""
        assert self.trace is not None
        runs, scheduler = self.observer.runs(), self.pilot.scheduler
        tangents = dict(self._now.tangents) | self._arrived
        for other, run in enumerate(runs):
            is_past = (other > index) != (other in self._arrived)
            if other != index and (is_past or (run is None and other < index)):
                tangents[other] = frozenset()
        scenario = dataclasses.replace(self._now, tangents=tuple(sorted(tangents.items())))
        for attempt in range(3):
            resume = Resume(tuple(map(_held_by, runs[: index + 1])))
            try:
                problem = scheduler.problem(self.trace, scenario, self.probe_bytes, resume)
            except ChangedRootError:
                raise changed_in_place() from None
            may_compile = self.signature in self.pilot.proven
            if attempt and self.pilot.budget.ratio is not None:
                self.budget_bytes += max(problem.leanest.peak_bytes - self.room_bytes, 0)
            if self._can_fit(problem, is_last_hope=attempt > 0):
                self._choice = scheduler.choose(
                    problem, self.room_bytes, self.probe_bytes, may_compile
                )
                self._slack_bytes = self.room_bytes - self._choice.backward_bytes
                self._warn_of_unforeseen_loss(self._choice)
                return self._choice
            self.observer.shed()
            if attempt and not self._make_room():
                break
        self._choice = None
        self.pilot.learn(self.trace, Habits(scenario.kept, scenario.tangents, scenario.retained))
        raise self._explain(self, None)

    def _warn_of_unforeseen_loss(self, choice: Choice) -> None:
        latest = self.pilot.latest
        if self._passes or not latest or not latest.choice or latest.trace is not self.trace:
            return
        extra_bytes = choice.problem.step.outside_loss_bytes
        if extra_bytes > latest.choice.problem.step.outside_loss_bytes:
            peak_bytes = self.ground.base_bytes + latest.choice.turn_bytes + extra_bytes
            if peak_bytes > self.budget_bytes:
                warnings.warn(
                    f"The loss outside the model may have taken this step to {format_size(peak_bytes)}, "
                    "over its budget: it reads an output that memfit did not expect it to. Later "
                    "steps allow for it. Fit a function that returns the loss to have it planned.",
                    BudgetWarning,
                    stacklevel=2,
                )

    def _root_bytes(self, index: int) -> int:
        assert self._choice is not None
        return self._choice.problem.step.root_bytes[index]

    def _end_backward(self) -> None:
        pilot = self.pilot
        assert self.trace is not None
        if not self._passes:
            calls = enumerate(self.trace.calls)
            tangents = tuple(
                (k, self._arrived.get(k, frozenset())) for k, c in calls if isinstance(c, GraphCall)
            )
            pilot.learn(self.trace, Habits(self._now.kept, tangents, self._now.retained))
        self._passes += 1
        self._pass_id = self.journal = None
        self._end_runs()
        _waiting.discard(self)
        pilot.proven.add(self.signature)
        pilot.last_ledger = self.ledger
        pilot.optimizers.note_idle_parameters()

    def _end_runs(self) -> None:
        for run in self.observer.runs():
            if isinstance(run, GraphRun):
                run.end_pass()


_INSIDE_FORWARD = (
    "backward() or autograd.grad() was called inside the fitted function, through a captured graph. "
    "Return the loss and call backward() outside, or fit with capture=False."
)


def _held_by(run: GraphRun | Stretch | None) -> frozenset[int]:
    if isinstance(run, GraphRun):
        return run.held()
    return frozenset([SAVED] if run is not None and run.is_held() else [])


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError)
