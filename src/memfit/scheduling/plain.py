"""The peak that a traced step would have in plain PyTorch, with no capture and no plan."""

from typing import NamedTuple

from memfit.compiler.costs.model import Costs
from memfit.compiler.plain_memory import Use
from memfit.scheduling.loop_behaviour import LoopBehaviour
from memfit.scheduling.places import FORWARD, GROWN, LOSS, OPTIMIZER, Place
from memfit.scheduling.step_graph import loss_allowance_bytes
from memfit.scheduling.trace import EagerCall, GraphCall, Trace


class _PlainCall(NamedTuple):
    """One call, in slots. The peaks include its outputs, and what it has saved."""

    outputs: frozenset[int]
    targets: frozenset[int]
    """What it sends gradients to."""
    saved_slots: frozenset[int]
    saved_bytes: int
    forward_bytes: int
    backward_bytes: int
    variable_bytes: int = 0


def plain_bound_bytes(trace: Trace, behaviour: LoopBehaviour) -> int:
    """A bound that takes no dry run: twice all that the step ever allocates."""
    calls = (
        call.joint.total_bytes
        if isinstance(call, GraphCall)
        else call.saved_bytes + call.private_bytes + call.forward_bytes + call.backward_bytes
        for call in trace.calls
    )
    around_bytes = behaviour.stale_bytes + behaviour.optimizer_bytes + _loss_bytes(trace, behaviour)
    around_bytes += sum(trace.outside_bytes) + sum(dict(behaviour.measured).values())
    return 2 * sum(calls) + around_bytes


def plain_peak_bytes(trace: Trace, behaviour: LoopBehaviour, costs: Costs) -> int | None:
    """The peak above the baseline, or None if some graph cannot run on fake tensors."""
    calls = []
    for index, call in enumerate(trace.calls):
        if isinstance(call, EagerCall):
            calls.append(_of_segment(trace, index, call, behaviour))
        elif found := _of_graph(trace, index, call, behaviour, costs):
            calls.append(found)
        else:
            return None
    measured, peaks = dict(behaviour.measured), []

    def held_bytes(count: int, slots: frozenset[int] | set[int]) -> int:
        """What the first calls have saved, together with these slots."""
        alive = set(slots).union(*(call.saved_slots for call in calls[:count]))
        slot_bytes = sum(trace.slots[slot].nbytes for slot in alive)
        return slot_bytes + sum(call.saved_bytes for call in calls[:count])

    made: set[int] = set()
    for index, own in enumerate(calls):
        made = {slot for slot in made if _is_held(trace, slot, index)}
        others_bytes = behaviour.stale_bytes + measured.get(FORWARD, 0) + held_bytes(index, made)
        others_bytes += calls[index - 1].variable_bytes if index else 0
        peaks.append(others_bytes + own.forward_bytes)
        made |= own.outputs
    if loss_bytes := _loss_bytes(trace, behaviour):
        peaks.append(held_bytes(len(calls), trace.returned) + loss_bytes)

    pending = set(trace.seeds)
    for index, own in reversed(list(enumerate(calls))):
        pending -= own.outputs
        slots = (behaviour.kept | own.saved_slots) - own.outputs
        others_bytes = held_bytes(index, slots) + _gradient_bytes(trace, pending, behaviour)
        if isinstance(trace.calls[index], GraphCall):
            others_bytes += measured.get(Place("backward", index), 0)
        peaks.append(others_bytes + measured.get(GROWN, 0) + own.backward_bytes)
        pending |= own.targets
    end_bytes = held_bytes(0, behaviour.kept) + _gradient_bytes(trace, pending, behaviour)
    optimizer_bytes = max(measured.get(OPTIMIZER, 0), behaviour.optimizer_bytes)
    return max(*peaks, end_bytes + measured.get(GROWN, 0) + optimizer_bytes)


def _is_held(trace: Trace, slot: int, during: int) -> bool:
    until = trace.slots[slot].held_until
    return until is None or until >= during


def _loss_bytes(trace: Trace, behaviour: LoopBehaviour) -> int:
    largest = max((trace.slots[slot].nbytes for slot in trace.seeds), default=0)
    guess_bytes = loss_allowance_bytes(largest, trace)
    return dict(behaviour.measured).get(LOSS, guess_bytes)


def _gradient_bytes(trace: Trace, targets: set[int], behaviour: LoopBehaviour) -> int:
    staying = (target for target in targets if ~target not in behaviour.accumulating)
    return sum(map(trace.target_bytes, staying))


def _of_segment(trace: Trace, index: int, call: EagerCall, behaviour: LoopBehaviour) -> _PlainCall:
    targets = {flow.target for flow in call.flows}
    guess_bytes = 0 if behaviour.is_hopeful else call.backward_bytes
    workspace_bytes = dict(behaviour.measured).get(Place("backward", index), guess_bytes)
    saved_bytes = call.saved_bytes + call.private_bytes
    # Its outputs may be saved, and each may get a gradient.
    ends_bytes = 2 * sum(map(trace.target_bytes, call.outputs))
    return _PlainCall(
        frozenset(call.outputs),
        frozenset(targets),
        frozenset(call.checkpoints),
        saved_bytes,
        saved_bytes + call.forward_bytes,
        saved_bytes + ends_bytes + workspace_bytes + _gradient_bytes(trace, targets, behaviour),
    )


def _of_graph(
    trace: Trace, index: int, call: GraphCall, behaviour: LoopBehaviour, costs: Costs
) -> _PlainCall | None:
    joint, slots = call.joint, dict((*call.input_slots, *call.output_slots))
    returned = [number for number, result in enumerate(joint.results) if result.returned]
    output_slots = [slots.get(getattr(joint.result_refs[k], "value", -1)) for k in returned]
    is_last = index == len(trace.calls) - 1
    guess = (k for k, flow in call.sources if flow.target in trace.seeds or not is_last)
    arriving = dict(behaviour.tangents).get(index, frozenset(guess))

    def gets_gradient(number: int) -> bool:
        result = joint.results[number]
        return result.requires_grad and not arriving.isdisjoint((number, result.view_of_result))

    use = Use(
        frozenset(at for at, number in enumerate(returned) if gets_gradient(number)),
        frozenset(at for at, slot in enumerate(output_slots) if slot in behaviour.kept),
        frozenset(k for k, flow in call.flows if ~flow.target in behaviour.accumulating),
        behaviour.has_dense_tangents or not is_last,
    )
    if (memory := call.plain.memory(use, costs)) is None:
        return None
    saved = [slots.get(joint.inputs[k]) for k in memory.saved_inputs]
    saved += [output_slots[at] for at in memory.saved_outputs]
    return _PlainCall(
        frozenset(slot for _, slot in call.output_slots),
        frozenset(flow.target for _, flow in call.flows),
        frozenset(slot for slot in saved if slot is not None),
        memory.saved_bytes,
        memory.forward_bytes,
        memory.backward_bytes,
        memory.variable_bytes,
    )
