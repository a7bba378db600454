"""What a report is made from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from memfit.timeline.log import FittedPlan, Log
from memfit.timeline.timeline import Timeline


class Run(NamedTuple):
    """One file, or the files of one job's ranks."""

    name: str
    logs: Mapping[str, Log]
    timelines: Sequence[Timeline]

    @property
    def foremost(self) -> Timeline | None:
        """A device that ran out, or else the fullest."""
        return min(self.timelines, key=lambda it: not it.failures, default=None)


def plans_on(timeline: Timeline) -> list[FittedPlan]:
    return [plan for plan in timeline.log.plans if plan.device == timeline.device.name]


def ceilings_of(timeline: Timeline) -> dict[str, int]:
    """The lines that a device's memory should stay under, by name."""
    budget_bytes = min((plan.budget_bytes for plan in plans_on(timeline)), default=None)
    lines = {"budget": budget_bytes, "limit": timeline.device.capacity_bytes}
    return {name: nbytes for name, nbytes in lines.items() if nbytes}
