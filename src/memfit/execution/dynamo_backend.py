"""The Dynamo backend: each graph that Dynamo finds becomes a `DynamoGraph`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cachetools import LRUCache
from torch import fx

from memfit._torch import capture, checkpoints, equal_graphs, modes
from memfit._torch.attention import with_eager_attention
from memfit._torch.capture import NotCapturedError
from memfit._torch.symbolic import dynamo_example_of
from memfit.compiler import purity
from memfit.compiler.batch_norm import with_library_batch_norm
from memfit.compiler.eager_strides import with_eager_strides
from memfit.compiler.inductor.channels_last import with_channels_last
from memfit.compiler.joint import Joint
from memfit.compiler.large_outputs import Tail, tail_of
from memfit.compiler.numbers import Numbers
from memfit.compiler.partition import partition
from memfit.compiler.plain_memory import PlainGraph
from memfit.compiler.symbols import Symbols
from memfit.compiler.template import joint_at, template_of
from memfit.compiler.trace_cache import lowered_of
from memfit.execution import interceptor, output_gradients
from memfit.scheduling.notes import Note, NoteKind

_SHAPES_REMEMBERED = 128


def backend(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    with modes.without_modes():
        captured = DynamoGraph(graph, example_inputs)
    return functools.partial(DynamoGraph.call, captured)


class SharingBackend:
    """A backend that traces equal graphs once, until `forget` is called."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[Callable[..., Any], list[Any]]] = {}

    def forget(self) -> None:
        self._known.clear()

    def compile(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        if (own := equal_graphs.key_of(graph)) is None:
            return backend(graph, example_inputs)
        key = own, capture.break_reason(graph)
        if key not in self._known or not equal_graphs.assume(self._known[key][1]):
            before = equal_graphs.count_guards()
            self._known[key] = backend(graph, example_inputs), equal_graphs.guards_since(before)
        return self._known[key][0]


class DynamoGraph:
    """A graph from Dynamo, cut into parts at the activations that it hands to the program."""

    def __init__(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        self._graph, self._break = graph, capture.break_reason(graph)
        self._has_taken_over = checkpoints.has_taken_over(graph)
        graph, self._masks = with_eager_attention(graph)
        graph = with_eager_strides(graph)
        self._symbols = Symbols(graph.graph, dynamo_example_of)
        self._masks_hold = LRUCache[object, bool](_SHAPES_REMEMBERED)
        active = interceptor.active()
        if tail := tail_of(graph, width := active.widest() if active else None):
            graph = capture.copy_of(graph)  # Cutting it changes its nodes.
            tail = tail_of(graph, width)
        parts, self._head, self._cached, self._tail = partition(graph, tail)
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._positions = {node: at for at, node in enumerate(placeholders)}
        self._run: Callable[..., Any]
        if parts is None:
            self._run = _Part(graph, example_inputs, is_whole=self._break is None).call
            return
        for node in parts.graph.find_nodes(op="call_module", sort=True):
            part = getattr(parts, node.target)
            delattr(parts, node.target)
            setattr(parts, node.target, _Part(part, capture.inputs_of_part(part), False).call)
        self._run = parts.forward

    def call(self, *args: Any) -> Any:
        active = interceptor.active()
        assert active is not None
        if self._break:
            active.notes[Note(NoteKind.GRAPH_BREAK, self._break)] = None
        active.has_taken_over |= self._has_taken_over
        if self._masks and not self._holds_masks(args):
            _note_failure("at these sizes its attention needs another mask")
            return self._graph(*args)
        graphs_before = active.graph_calls
        if self._tail:
            active.expect_deferred(self._tail.row_bytes, self._tail.gradient_bytes)
        results = list(self._run(*args))
        if self._tail:
            mode = torch.set_grad_enabled(self._tail.has_gradient)
            with mode, active.paused(), modes.without_autocast():
                self._add_deferred(self._tail, active, args, results)
        if active.graph_calls > graphs_before and not modes.is_dry_run():
            with active.paused():
                for position in self._cached:
                    output_gradients.guard_cached(results[position])
                if self._head:
                    output_gradients.join_head(self._head, args, results)
                    for position in self._head.losses:
                        active.storages.hold(results[position])
        return results

    def _add_deferred(
        self, tail: Tail, active: interceptor.Interceptor, args: Sequence[Any], results: list[Any]
    ) -> None:
        at = self._positions
        inputs = [args[at[own]] if own in at else results.pop() for own in reversed(tail.inputs)]
        for position, own in zip(
            tail.positions, tail.graph(active.owner, *inputs[::-1]), strict=True
        ):
            results[position] = own
            active.deferred_sizes.append(own.nbytes)

    def _holds_masks(self, args: Sequence[Any]) -> bool:
        sizes = self._symbols.bind(args)
        key = tuple(sizes.values())
        if sizes and key not in self._masks_hold:
            self._masks_hold[key] = all(mask.holds(sizes) for mask in self._masks)
        return not sizes or self._masks_hold[key]


class _Part:
    """A graph with its joint forward and backward graph, which is evaluated for each shape."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any], is_whole: bool) -> None:
        self._graph, self._is_whole = graph, is_whole
        self._returns_one = isinstance(graph.graph.output_node().args[0], fx.Node)
        self._failure: str | None = None
        self._joints = LRUCache[object, tuple[Joint, PlainGraph]](_SHAPES_REMEMBERED)
        self._templates: dict[object, tuple[tuple[Any, ...], Joint]] = {}
        """The template for each set of the step's own inputs, with the sizes it was made at."""
        try:
            self._lowered = lowered_of(graph, inputs)
            if any(checkpoints.is_used_in_region(graph, at) for at in self._lowered.changed):
                # A batch norm there updates its statistics again when the region is recomputed.
                raise NotCapturedError("a checkpointed region changes a tensor in place")
        except NotCapturedError as error:
            if checkpoints.has_taken_over(graph):
                raise  # Dynamo then leaves the frame uncaptured, with its own checkpoints.
            self._failure = str(error)

    def call(self, *args: Any) -> Any:
        active = interceptor.active()
        assert active is not None
        with active.paused():
            flat = args if self._failure else self._lowered.flattened(args)
            if found := self._joint_for(flat, args, active):
                results = active.call_graph(*found, flat, self._is_whole)
        if not found:
            _note_failure(self._failure)
            return self._graph(*args)
        if self._lowered.leaves_grad_enabled is not None:
            torch.set_grad_enabled(self._lowered.leaves_grad_enabled)
        return results[0] if self._returns_one else results

    def _joint_for(
        self, args: Sequence[Any], given: Sequence[Any], active: interceptor.Interceptor
    ) -> tuple[Joint, PlainGraph] | None:
        if self._failure:
            return None
        numbers, own = self._lowered.symbols.bind(args), active.own_inputs(args)
        sizes = tuple(numbers[symbol] for symbol in numbers if symbol not in self._lowered.varying)
        key = sizes, own, active.backend, len(purity.impure)
        if key not in self._joints:
            try:
                joint = joint_at(self._template(sizes, numbers, args, own), numbers, args)
            except NotCapturedError as error:
                self._failure = str(error)
                return None
            # Inductor fuses the native batch norm, as it does under `torch.compile`.
            rewrite = (
                with_channels_last if active.backend == "inductor" else with_library_batch_norm
            )
            self._joints[key] = rewrite(joint), PlainGraph(self._graph, given)
        for number in self._joints[key][0].numbers:
            number.update(numbers)
        return self._joints[key]

    def _template(
        self, sizes: tuple[Any, ...], numbers: Numbers, args: Sequence[Any], own: frozenset[int]
    ) -> Joint:
        known = self._templates.get(key := (own, len(purity.impure)))
        if known is None or any(map(operator.gt, sizes, known[0])):
            known = self._templates[key] = sizes, template_of(self._lowered, numbers, args, own)
        return known[1]


def _note_failure(reason: str | None) -> None:
    active = interceptor.active()
    assert active is not None
    active.notes[Note(NoteKind.CAPTURE, f"a graph was not captured: {reason}")] = None
