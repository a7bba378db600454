"""Finds, verifies and remembers the schedules of one fitted model."""

import functools
from collections import OrderedDict
from dataclasses import dataclass

from memfit.compiler.costs import Costs
from memfit.planner.frontier import Frontier
from memfit.planner.graph import Schedule
from memfit.planner.verify import verify
from memfit.report.progress import progress
from memfit.runtime import step_graph
from memfit.runtime.programs import CallPlan, Compile, split
from memfit.runtime.step_graph import StepGraph
from memfit.runtime.trace import Resume, Scenario, Trace
from memfit.sizes import format_size

_REMEMBERED = 32
_WORTH_A_CHANGE = 0.005
"""A schedule that still fits is kept, unless another saves this share of the step's time."""


@dataclass(frozen=True)
class Choice:
    problem: "Problem"
    schedule: Schedule
    plans: list[CallPlan]
    peak_bytes: int
    """The schedule's peak, or more where compiled code holds more."""
    turn_bytes: int
    """What is alive when the backward pass starts."""
    backward_bytes: int
    """The peak from then on."""
    is_compiled: bool
    notes: tuple[str, ...]

    def covers(self, call: int) -> bool:
        return self.problem.resume is None or call < len(self.problem.resume.held)


class Problem:
    def __init__(
        self, trace: Trace, scenario: Scenario, resume: Resume | None, step: StepGraph, solver: str
    ) -> None:
        self.trace, self.scenario, self.resume, self.step = trace, scenario, resume, step
        self.frontier = Frontier(step.graph, solver)
        self.choice: Choice | None = None
        self.chosen_for_bytes = -1
        self.probe_bytes = 0
        """With much more room than this, more of its operators could be measured."""
        self._leanest: Schedule | None = None

    def schedule(self, room_bytes: int) -> Schedule | None:
        with progress("Planning") as show:
            return self.frontier.schedule(room_bytes, lambda n: show(f"down to {format_size(n)}"))

    def fits(self, room_bytes: int) -> bool:
        return self.frontier.unfitted_bytes <= room_bytes or self.leanest.peak_bytes <= room_bytes

    @property
    def leanest(self) -> Schedule:
        if self._leanest is None:
            self.schedule(-1)
            self._leanest = self.frontier.leanest()
        return self._leanest

    def learn_from(self, other: "Problem") -> None:
        """A schedule for the same operators is valid here too, whatever else is alive."""
        if other is not self and other.step.owners == self.step.owners:
            same = (other.trace, other.resume) == (self.trace, self.resume)
            if same and len(other.step.graph.operators) == len(self.step.graph.operators):
                self.frontier.offer(other.leanest.order)
                self._leanest = None


class Scheduler:
    def __init__(self, costs: Costs, backend: str, solver: str) -> None:
        self.costs, self.backend, self._solver = costs, backend, solver
        self._problems: OrderedDict[object, Problem] = OrderedDict()
        self._inductor = None
        if backend == "inductor":
            from memfit.compiler.inductor import Inductor

            self._inductor = Inductor(costs)

    def problem(
        self, trace: Trace, scenario: Scenario, probe_bytes: int, resume: Resume | None = None
    ) -> Problem:
        key = (trace, scenario, resume, self.costs.revision)
        problem = self._problems.pop(key, None)
        if problem is None or (
            not problem.step.is_measured and probe_bytes > 2 * problem.probe_bytes
        ):
            with progress("Measuring operators"):
                step = step_graph.build(trace, scenario, self.costs, probe_bytes, resume)
            problem = Problem(trace, scenario, resume, step, self._solver)
            problem.probe_bytes = max(probe_bytes, 2**16)
        self._problems[key] = problem
        if len(self._problems) > _REMEMBERED:
            self._problems.popitem(last=False)
        return problem

    def choose(
        self, problem: Problem, room_bytes: int, probe_bytes: int, may_compile: bool
    ) -> Choice:
        """For a problem that fits `room_bytes`: the budget less all that its graph leaves out."""
        may_compile &= self._inductor is not None
        last = (
            problem.choice if problem.choice and problem.choice.is_compiled >= may_compile else None
        )
        if last and last.peak_bytes <= room_bytes <= problem.chosen_for_bytes:
            return last
        schedule = problem.schedule(room_bytes)
        assert schedule is not None
        problem.chosen_for_bytes = room_bytes
        step = problem.step
        if last and last.peak_bytes <= room_bytes:
            saving = last.schedule.extra_seconds - schedule.extra_seconds
            if saving <= _WORTH_A_CHANGE * step.graph.cost_seconds:
                return last

        moments = verify(step.graph, schedule)
        turn = schedule.order.index(step.turn)
        backward_bytes = max(moment.peak_bytes for moment in moments[turn + 1 :])
        job = None
        if self._inductor and may_compile:
            job = self._inductor.job(room_bytes, probe_bytes)
        with progress("Compiling") as show:
            backend: Compile | None = job and functools.partial(job.compile, show=show)  # type: ignore[assignment]
            plans = split(
                problem.trace, problem.scenario, step, schedule, moments, self.costs, backend
            )
        compiled_bytes = job.peak_bytes if job else 0
        problem.choice = Choice(
            problem,
            schedule,
            plans,
            peak_bytes=max(schedule.peak_bytes, compiled_bytes),
            turn_bytes=moments[turn].before_bytes,
            backward_bytes=max(backward_bytes, compiled_bytes),
            is_compiled=may_compile,
            notes=job.notes() if job else (),
        )
        return problem.choice
