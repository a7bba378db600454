"""What the training loop does around the model: gradient accumulation, and keeping outputs.

The model cannot know this when its forward pass starts, so it is guessed from the gradients that
exist and from the last step. `runtime.backward_policy` checks the guess when `backward()` starts,
and `step_graph` turns it into bytes.
"""

import dataclasses
from dataclasses import dataclass

from memfit.scheduling.baseline import Baseline
from memfit.scheduling.places import LOSS, OPTIMIZER, Place
from memfit.scheduling.trace import Trace


@dataclass(frozen=True)
class LoopBehaviour:
    """What the loop keeps, accumulates and differentiates. A leaf is usually a parameter."""

    kept: frozenset[int] = frozenset()
    """The slots that the caller holds through the backward pass."""
    accumulating: frozenset[int] = frozenset()
    """The leaves whose gradient dies at once, because it is added to `.grad` or used up."""
    stepped: tuple[tuple[int, int], ...] = ()
    """The leaves that are stepped in the backward pass, each with the workspace of its step."""
    tangents: tuple[tuple[int, frozenset[int]], ...] = ()
    """For each call where it is known, the results that get a gradient."""
    retained: frozenset[int] = frozenset()
    """The calls whose checkpoints outlive their backward pass, as with `retain_graph=True`."""
    stale_bytes: int = 0
    """The previous step's outputs, which die when this forward pass returns."""
    optimizer_bytes: int = 0
    """What the optimizer's step holds besides its state and this step's gradients."""
    measured: tuple[tuple[Place, int], ...] = ()
    """What earlier steps took in each place beyond their graphs. It replaces the guess there."""
    has_dense_tangents: bool = True
    """Whether the loss sends gradients that take memory of their own. Those of a sum do not."""
    is_hopeful: bool = False
    """Whether guesses are left out. No step is refused until it does not fit even so."""

    @property
    def summed(self) -> frozenset[int]:
        """The leaves whose gradient is added to an existing one."""
        return self.accumulating.difference(dict(self.stepped))

    def with_free_loss(self) -> "LoopBehaviour":
        """A loop whose loss outside the model takes no memory, unless it has been seen to."""
        if LOSS in dict(self.measured):
            return self
        measured = (LOSS, 0), *self.measured
        return dataclasses.replace(self, measured=measured, has_dense_tangents=False)

    def for_any_size(self, trace: Trace) -> "LoopBehaviour":
        """Rounds the last step's outputs up, so that their changing size asks for few plans."""
        unit_bytes = max(trace.returned_bytes // 2, 1)
        return dataclasses.replace(
            self, stale_bytes=-(-self.stale_bytes // unit_bytes) * unit_bytes
        )

    def sharing_a_plan(
        self, trace: Trace, earlier: "LoopBehaviour", spare_bytes: int
    ) -> "LoopBehaviour":
        """A behaviour that takes at most `spare_bytes` more, and that more steps have in common.

        Its gradients stay, whether or not they accumulate, and it keeps what the earlier one did.
        """
        kept = self.kept | (earlier.kept & trace.returned)
        nbytes = sum(trace.slots[slot].nbytes for slot in kept - self.kept)
        nbytes += sum(trace.outside_bytes[leaf] for leaf in self.accumulating)
        if nbytes > spare_bytes or self.stepped:
            return self
        idle = OPTIMIZER, self.optimizer_bytes  # A plan allows that much in any case.
        measured = tuple(pair for pair in self.measured if pair != idle)
        return dataclasses.replace(self, kept=kept, accumulating=frozenset(), measured=measured)

    def at_its_worst(self, trace: Trace) -> "LoopBehaviour":
        """A loop that accumulates all gradients, and keeps its outputs until the next are there."""
        output_bytes = sum(
            trace.slots[slot].nbytes for slot in trace.returned - trace.small_outputs
        )
        stale_bytes, every = max(output_bytes, self.stale_bytes), frozenset(trace.leaves())
        return dataclasses.replace(
            self, kept=trace.returned, accumulating=every, stale_bytes=stale_bytes
        )


def expected_behaviours(
    trace: Trace, baseline: Baseline, seen: LoopBehaviour | None = None
) -> list[LoopBehaviour]:
    """What to plan for, from the safest guess to the cheapest. `seen` is the last such step's."""
    leaves, optimizers, sharding = trace.leaves(), baseline.optimizers, baseline.sharding
    stepped = optimizers.stepped_bytes(baseline.device)
    dying = {*sharding.passing_gradients(), *stepped}
    summed = (k for k, leaf in leaves.items() if leaf.grad is not None or id(leaf) in dying)
    last_bytes = max(baseline.optimizer_needs.workspace_bytes, sharding.closing_bytes())
    last_bytes += optimizers.other_gradient_bytes(baseline.device, leaves.values())
    now = dataclasses.replace(
        seen or LoopBehaviour(),
        accumulating=frozenset(summed),
        stepped=tuple((k, stepped[id(leaf)]) for k, leaf in leaves.items() if id(leaf) in stepped),
        stale_bytes=baseline.stale_bytes,
        optimizer_bytes=last_bytes,
    )
    guesses = [seen.kept & trace.returned] if seen else [trace.returned, frozenset()]
    kept = dict.fromkeys(guess | trace.small_outputs for guess in guesses)
    return [dataclasses.replace(now, kept=slots) for slots in kept]
