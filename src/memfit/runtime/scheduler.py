"""Finds, verifies and remembers the schedules of one fitted model."""

import dataclasses
import functools
from collections import OrderedDict
from dataclasses import dataclass

from memfit.compiler.costs import Costs
from memfit.planner.frontier import Frontier, Point
from memfit.planner.graph import Schedule
from memfit.planner.lending import Lender
from memfit.planner.verify import verify
from memfit.report.progress import progress
from memfit.runtime import step_graph
from memfit.runtime.programs import CallPlan, Compile, split
from memfit.runtime.shapes import CompiledShapes
from memfit.runtime.step_graph import StepGraph
from memfit.runtime.trace import Resume, Scenario, Trace
from memfit.sizes import format_size

_REMEMBERED = 32
_FUSED_TRIES = 2
_CUSHION_BYTES = 64 * 1024
"""Left free by a plan that is to be compiled, or a scalar more in the loop would void the code."""
_RESUMES_UNCOMPILED = 2
"""A backward pass that had to be planned anew is seldom met again."""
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
        self,
        trace: Trace,
        scenario: Scenario,
        resume: Resume | None,
        step: StepGraph,
        lender: Lender,
    ) -> None:
        self.trace, self.scenario, self.resume, self.step = trace, scenario, resume, step
        self.frontier = lender.frontier(step.graph)
        self.choice: Choice | None = None
        self.chosen_for_bytes = -1
        self.times_chosen = 0
        self.probe_bytes = 0
        """With much more room than this, more of its operators could be measured."""
        self.fused: Problem | None = None
        """The same step as Inductor will run it."""
        self.unfused: Frontier | None = None
        """Of such a one: the frontier of its first step, which runs PyTorch's own kernels."""
        self._leanest: Schedule | None = None

    def points(self) -> list[Point]:
        """Those that the first step can keep to as well."""
        points = self.frontier.points()
        floor_bytes = self.unfused.points()[-1].peak_bytes if self.unfused else 0
        below = [point for point in points if point.peak_bytes <= floor_bytes]
        floor = [point._replace(peak_bytes=floor_bytes) for point in below[:1]]
        return [*points[: len(points) - len(below)], *floor]

    def schedule(self, room_bytes: int) -> Schedule | None:
        with progress("Planning") as show:
            return self.frontier.schedule(room_bytes, lambda n: show(f"down to {format_size(n)}"))

    def fits(self, room_bytes: int) -> bool:
        if self.frontier.unfitted_bytes <= room_bytes or self.leanest.peak_bytes <= room_bytes:
            return True
        if self.frontier.search_itself():
            self._leanest = None
        return self.leanest.peak_bytes <= room_bytes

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
        self.costs, self.backend, self._lender = costs, backend, Lender(solver)
        self._problems: OrderedDict[object, Problem] = OrderedDict()
        self._inductor = None
        self._shapes = CompiledShapes()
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
            problem = Problem(trace, scenario, resume, step, self._lender)
            problem.probe_bytes = max(probe_bytes, 2**16)
        self._problems[key] = problem
        if len(self._problems) > _REMEMBERED:
            self._problems.popitem(last=False)
        return problem

    def choose(
        self, problem: Problem, room_bytes: int, probe_bytes: int, may_compile: bool
    ) -> Choice:
        """For a problem that fits `room_bytes`: the budget less all that its graph leaves out."""
        problem.times_chosen += 1
        is_lasting = problem.resume is None or problem.times_chosen > _RESUMES_UNCOMPILED
        may_compile &= self._inductor is not None and is_lasting
        may_compile = may_compile and self._shapes.admits(problem.trace)
        last = (
            problem.choice if problem.choice and problem.choice.is_compiled >= may_compile else None
        )
        if last and not last.is_compiled:
            last = problem.choice = dataclasses.replace(
                last, notes=self._shapes.notes(problem.trace)
            )
        if last and last.peak_bytes <= room_bytes <= problem.chosen_for_bytes:
            return last
        problem.chosen_for_bytes = room_bytes
        best = self._fused(problem, probe_bytes) if may_compile else problem
        schedule = best.schedule(room_bytes)
        if last and last.peak_bytes <= room_bytes:
            saving = last.schedule.extra_seconds - (schedule or last.schedule).extra_seconds
            if saving <= _WORTH_A_CHANGE * best.step.graph.cost_seconds:
                return last

        # Generated code may hold more than was foreseen. The unfused plan fits in any case.
        level_bytes = room_bytes - min(_CUSHION_BYTES, room_bytes // 100)
        if best is not problem and not best.fits(level_bytes):
            level_bytes = min(best.leanest.peak_bytes, room_bytes)
        for _ in range(_FUSED_TRIES if best is not problem else 0):
            if not (schedule := best.schedule(level_bytes)):
                break
            choice = self._choice(best, schedule, room_bytes, probe_bytes, may_compile)
            if choice.peak_bytes <= room_bytes:
                problem.choice = choice
                return choice
            level_bytes = schedule.peak_bytes - (choice.peak_bytes - room_bytes)
        schedule = problem.schedule(room_bytes)
        assert schedule is not None
        problem.choice = self._choice(problem, schedule, room_bytes, probe_bytes, may_compile)
        return problem.choice

    def _fused(self, problem: Problem, probe_bytes: int) -> Problem:
        if problem.resume or not self._inductor or self._inductor.failure:
            return problem
        if problem.fused is None:
            step = step_graph.build_fused(problem.trace, problem.scenario, self.costs, probe_bytes)
            problem.fused = Problem(problem.trace, problem.scenario, None, step, self._lender)
            problem.fused.unfused = problem.frontier
        return problem.fused

    def _choice(
        self,
        problem: Problem,
        schedule: Schedule,
        room_bytes: int,
        probe_bytes: int,
        compiles: bool,
    ) -> Choice:
        step, job = problem.step, None
        moments = verify(step.graph, schedule)
        turn = schedule.order.index(step.turn)
        backward_bytes = max(moment.peak_bytes for moment in moments[turn + 1 :])
        with progress("Compiling") as show:
            while True:
                if self._inductor and compiles:
                    job = self._inductor.job(room_bytes, probe_bytes, problem.unfused is not None)
                backend: Compile | None = job and functools.partial(job.compile, show=show)  # type: ignore[assignment]
                plans = split(
                    problem.trace, problem.scenario, step, schedule, moments, self.costs, backend
                )
                if not job or job.peak_bytes > room_bytes or job.build():
                    break
        compiled_bytes = job.peak_bytes if job else 0
        return Choice(
            problem,
            schedule,
            plans,
            peak_bytes=max(schedule.peak_bytes, compiled_bytes),
            turn_bytes=moments[turn].before_bytes,
            backward_bytes=max(backward_bytes, compiled_bytes),
            is_compiled=compiles,
            notes=job.notes() if job else self._shapes.notes(problem.trace),
        )
