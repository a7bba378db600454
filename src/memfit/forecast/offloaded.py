"""Works out what `fit` would move to the host, with the rules that it follows in a real loop."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from memfit.device.lookup import CPU, backend_of
from memfit.forecast.fake_step import FakeStep
from memfit.forecast.planned import PlannedStep
from memfit.offload.copier import link_of
from memfit.offload.optimizer_state import can_stream, group_bytes
from memfit.offload.weights import frozen_sizes
from memfit.report.plan import Offloaded, Plan
from memfit.scheduling.residency import Choices, Residency, Tradeoff, cheapest, spread
from memfit.timeline.log import Category
from memfit.training.blocks import layers_in
from memfit.training.discovery import parameters_of

_ANY_HOST, _HOST_TO_DEVICE = 2**50, 3
"""Under "auto", weights and state take what they need, and activations thrice the GPU's size."""
_GROUPS = 3.5
"""The optimizer's step holds three groups' state, and temporaries of half a group's."""


class Request(NamedTuple):
    """What the caller of `plan` allows."""

    offload: str
    host_bytes: int | None
    """None is for "auto". The GPU may be in another machine, so this one's memory says nothing."""


def frozen_block_sizes(fake_step: FakeStep) -> list[int]:
    """Call it before the model is shortened. FSDP2's shards do not stream."""
    blocks = [] if fake_step.shards else list(layers_in(fake_step.modules))
    sizes = list(map(sum, frozen_sizes(fake_step.modules, blocks)))
    return [sizes[number] for number in spread(sizes)]


class Offloading:
    """A planned step with a host."""

    def __init__(
        self,
        fake_step: FakeStep,
        planned: PlannedStep,
        request: Request,
        frozen: Sequence[int],
        is_thorough: bool,
    ) -> None:
        self._is_thorough = is_thorough
        self.offload = "all" if request.offload == "none" else request.offload
        self._host_bytes = _ANY_HOST if request.host_bytes is None else request.host_bytes
        backend, moves_all = backend_of(CPU), self.offload == "all"
        usual_bytes = _HOST_TO_DEVICE * (fake_step.target.capacity_bytes or _ANY_HOST)
        room_bytes = usual_bytes if request.host_bytes is None else request.host_bytes
        link = link_of(backend.link_bytes_per_second, room_bytes)
        optimizers, needs = fake_step.optimizers, planned.baseline.optimizer_needs
        self._optimizer_bytes, state_bytes = planned.behaviour.optimizer_bytes, 0
        if moves_all and not fake_step.shards and all(map(can_stream, optimizers)):
            state_bytes = min(needs.state_bytes, self._host_bytes)
            sizes = [p.nbytes for own in optimizers for p in parameters_of(own)]
            share = max([group_bytes(sum(sizes)), *sizes]) / max(sum(sizes), 1)
            own_bytes = int(min(_GROUPS * share, 1) * needs.state_bytes)
            self._optimizer_bytes += own_bytes - needs.workspace_bytes
        totals = itertools.accumulate(frozen if moves_all else ())
        blocks = frozen[: sum(total <= self._host_bytes - state_bytes for total in totals)]
        is_fused = all(group.get("fused") for own in optimizers for group in own.param_groups)
        memory_rate = backend.kernels.rates(None).bytes_per_second
        window_bytes = sum(sorted(blocks)[-2:])
        self._choices = Choices(blocks, window_bytes, state_bytes, link, memory_rate, is_fused)
        self._planned = planned.with_host(link, self._optimizer_bytes, is_thorough)

    @functools.cached_property
    def lowest(self) -> PlannedStep:
        """The step with all that can leave on the host."""
        steps = self._with(self._choices.all), self._planned
        return min(steps, key=lambda step: step.floor_bytes)

    def within(self, limit_bytes: int) -> PlannedStep:
        points = self._planned.points()

        def extra_seconds(nbytes: int) -> float:
            return next((it.extra_seconds for it in points if it.peak_bytes <= nbytes), math.inf)

        tradeoff = Tradeoff(
            points[0].peak_bytes,
            sum(self._planned.pass_seconds),
            lambda: points[-1].peak_bytes,
            extra_seconds,
        )
        headroom_bytes = limit_bytes - self._planned.fixed_bytes
        step = self._with(cheapest(tradeoff, headroom_bytes, self._choices, Residency(), 1))
        return step if step.floor_bytes <= limit_bytes else self.lowest

    def described(self, step: PlannedStep, plan: Plan) -> Plan:
        """Adds the weights and the state that are on the host."""
        blocks, state_bytes = step.residency
        rows = (
            Offloaded("frozen blocks", Category.PARAMETER.key, self._weight_bytes(blocks)),
            Offloaded("the optimizer", Category.OPTIMIZER_STATE.key, state_bytes),
        )
        return dataclasses.replace(
            plan,
            offload=self.offload,
            offloaded=(*(row for row in rows if row.nbytes), *plan.offloaded),
            host_bytes=plan.host_bytes + sum(row.nbytes for row in rows),
            least_overhead=0.0,
        )

    def _weight_bytes(self, blocks: int) -> int:
        return sum(self._choices.block_sizes[:blocks])

    def _with(self, residency: Residency) -> PlannedStep:
        link, weight_bytes = self._choices.link, self._weight_bytes(residency.blocks)
        streaming = self._choices.streaming(residency, 1)
        waits = (link.seconds(weight_bytes) - seconds for seconds in self._planned.pass_seconds)
        wait_seconds = streaming.wait_seconds + sum(max(wait, 0) for wait in waits)
        if self._host_bytes < _ANY_HOST:
            link = link._replace(host_bytes=link.host_bytes - weight_bytes - residency.state_bytes)
        step = self._planned.with_host(link, self._optimizer_bytes, self._is_thorough)
        return step.with_residency(residency, streaming._replace(wait_seconds=wait_seconds))
