"""`min_bytes`, the budget that a refusal recommends.

It should work at the first try, so it allows for what a loop is only guessed to do: a loss outside
the model, hooks on the outputs, and further calls. But those guesses may not lift it far above the
plain peak, or above a peak that the step has really had. A loss on logits is the exception, since
it takes several times their size for certain.
"""

import dataclasses
from typing import NamedTuple

from memfit.scheduling.floor import Floors
from memfit.scheduling.loop_behaviour import LoopBehaviour
from memfit.scheduling.places import GROWN, LOSS
from memfit.scheduling.plain import plain_peak_bytes
from memfit.scheduling.trace import Trace

_ABOVE_PLAIN = 1.1
_UNCAPTURED_GRADIENTS = 3
"""Uncaptured code is taken to hold this many gradients of its largest activation at once."""
_FURTHER_CALLS = 7
"""A function that returns a state for its next call is allowed this many more calls."""


class Evidence(NamedTuple):
    """What is known of a refused step beyond its trace."""

    argument_sizes: tuple[int, ...] = ()
    plain_bytes: int | None = None
    """Its own peak in a plain dry run. Only uncaptured code needs one."""
    overrun_bytes: int = 0
    """The total at which it has really peaked, if it has run and gone over its budget."""
    is_whole_overrun: bool = False
    """Whether that run went on to its end."""


def min_bytes_of(
    floors: Floors, behaviour: LoopBehaviour, uncertainty: float, evidence: Evidence
) -> int:
    nbytes = floors.at_worst(behaviour).min_bytes(uncertainty)
    if not behaviour.measured:
        sizes = _inner_output_sizes(floors.trace)
        nbytes += sum(sizes) + max(sizes, default=0)  # `retain_grad` on each, and a hook's result.
    enough_bytes = _enough_bytes(floors, behaviour, evidence)
    if enough_bytes is not None and nbytes > (most_bytes := int(_ABOVE_PLAIN * enough_bytes)):
        nbytes = max(most_bytes, _least_bytes(floors, behaviour, uncertainty))
    return nbytes + _further_calls_bytes(floors.trace, evidence.argument_sizes)


def _enough_bytes(floors: Floors, behaviour: LoopBehaviour, evidence: Evidence) -> int | None:
    """A total that the step is known to get by with: its own real peak, or the plain one."""
    trace, floor, measured = floors.trace, floors.at_worst(behaviour), dict(behaviour.measured)
    if evidence.is_whole_overrun:
        return evidence.overrun_bytes + floor.gradient_bytes
    if trace.returns_logits or (measured and not trace.has_segments):
        return None
    own_bytes = evidence.plain_bytes
    if own_bytes is None:
        copies = _UNCAPTURED_GRADIENTS if trace.has_segments else 1
        own_bytes = trace.activation_bytes + copies * trace.largest_activation_bytes
    own_bytes += measured.get(LOSS, 0) + measured.get(GROWN, 0)
    return max(floor.base_bytes + floor.gradient_bytes + own_bytes, evidence.overrun_bytes)


def _further_calls_bytes(trace: Trace, argument_sizes: tuple[int, ...]) -> int:
    beside_loss = trace.returned - trace.seeds - trace.small_outputs
    states = {trace.slots[slot].nbytes for slot in beside_loss}
    is_recurrent = len(argument_sizes) > 1 and not states.isdisjoint(argument_sizes)
    return _FURTHER_CALLS * sum(argument_sizes) if is_recurrent else 0


def _least_bytes(floors: Floors, behaviour: LoopBehaviour, uncertainty: float) -> int:
    """The least budget that is accepted, if the loop's loss takes no memory."""
    trace, scheduler = floors.trace, floors.scheduler
    hope = dataclasses.replace(
        dataclasses.replace(behaviour, measured=()).with_free_loss(),
        kept=trace.returned if trace.has_segments else trace.small_outputs,
        accumulating=frozenset(trace.leaves()),
        is_hopeful=trace.has_segments,
    )
    floor = floors.of(hope)
    # A step that is one graph runs as plain PyTorch if that takes less than any plan.
    may_be_plain = floors.minimal_bytes is None and scheduler.backend == "eager"
    may_be_plain &= not (hope.stepped or trace.deferred_bytes)
    own_bytes = plain_peak_bytes(trace, hope, scheduler.costs) if may_be_plain else None
    if own_bytes is None:
        return floor.min_bytes(uncertainty)
    plain_bytes = int(_ABOVE_PLAIN * (floor.base_bytes + floor.gradient_bytes + own_bytes))
    return min(floor.min_bytes(uncertainty), plain_bytes)


def _inner_output_sizes(trace: Trace) -> list[int]:
    """The sizes of the outputs that also lie on the way to other outputs."""
    inner = trace.returned.intersection(flow.target for flow in trace.flows) - trace.small_outputs
    return [trace.slots[slot].nbytes for slot in inner]
