"""Finds what a graph from Dynamo takes in plain PyTorch, by a dry run under the real autograd.

The joint graph cannot tell. Autograd saves more than the backward operators read, frees it later,
and runs nothing in place. The model's local variables are not in the graph at all, so each value
that may be one is taken to live until its module returns, or until its line runs again.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from memfit._torch import modes
from memfit._torch.layout import Layout
from memfit._torch.origins import module_calls
from memfit._torch.tensors import is_plain, storage_key
from memfit.compiler.costs.model import Costs
from memfit.compiler.fake_memory import FakeMemoryTracker, Guesser
from memfit.compiler.ir import leaves


class Use(NamedTuple):
    """What the program does with a call. Outputs and inputs are given by position."""

    differentiated: frozenset[int]
    """The outputs that get a gradient."""
    kept: frozenset[int]
    """The outputs that stay alive through the backward pass."""
    accumulating: frozenset[int]
    """The inputs whose gradient is added to one that exists."""
    has_dense_tangents: bool


class PlainMemory(NamedTuple):
    """What one call allocates. The peaks include its outputs, and what it has saved."""

    forward_bytes: int
    saved_bytes: int
    """What stays after the forward pass, outputs aside."""
    backward_bytes: int
    saved_inputs: frozenset[int]
    saved_outputs: frozenset[int]
    variable_bytes: int
    """What only variables hold at its end. It may end inside a function, which then keeps them."""


class _Input(NamedTuple):
    layout: Layout
    requires_grad: bool
    is_leaf: bool


class PlainGraph:
    """A graph with the sizes and the autocast settings of one call."""

    def __init__(self, graph: fx.GraphModule, args: Sequence[Any]) -> None:
        self._graph = graph
        self._inputs = [
            _Input(Layout.of(arg), arg.requires_grad, arg.is_leaf) if torch.is_tensor(arg) else arg
            for arg in args
        ]
        kinds = {arg.device.type for arg in leaves(torch.Tensor, args)}
        autocast = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]
        self._autocast = [pair for pair in autocast if torch.is_autocast_enabled(pair[0])]
        self._is_differentiated = torch.is_grad_enabled()
        self._has_subclass = not all(map(is_plain, leaves(torch.Tensor, args)))
        self._known: dict[Use, PlainMemory | None] = {}

    def memory(self, use: Use, costs: Costs) -> PlainMemory | None:
        """Returns None if the graph cannot run on fake tensors."""
        if self._has_subclass:
            return None
        if use not in self._known:
            guessing = modes.Watcher(Guesser(1).dispatch)
            try:
                with modes.without_modes(), modes.fake_mode(), guessing, torch.enable_grad():
                    self._known[use] = self._dry_run(use, costs)
            except Exception:
                self._known[use] = None
        return self._known[use]

    def _dry_run(self, use: Use, costs: Costs) -> PlainMemory:
        tracker = FakeMemoryTracker(costs.device, costs.likely_workspace_bytes)
        args = [_fake(own, at in use.accumulating) for at, own in enumerate(self._inputs)]
        saved: set[int] = set()

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            saved.add(storage_key(tensor))
            return tensor.detach()

        with (
            tracker.watcher,
            torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
            modes.only_autocast(self._autocast),
            torch.set_grad_enabled(self._is_differentiated),
        ):
            result = (interpreter := _WithLocals(self._graph)).run(*args)
        variable_bytes = tracker.live_bytes
        del interpreter
        variable_bytes -= tracker.live_bytes
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        del result
        forward_bytes, output_bytes = tracker.peak_bytes, tracker.bytes_of(outputs)
        saved_bytes = tracker.live_bytes - output_bytes
        positions = _positions(args, saved), _positions(outputs, saved)

        losses = [_loss_of(outputs[at], use.has_dense_tangents) for at in use.differentiated]
        outputs = [outputs[at] for at in use.kept]
        tracker.peak_bytes = tracker.live_bytes
        with tracker.watcher, modes.only_autocast(()):
            torch.autograd.backward(losses)
        return PlainMemory(
            forward_bytes, saved_bytes, tracker.peak_bytes, *positions, variable_bytes
        )


def _fake(described: Any, has_gradient: bool) -> Any:
    if not isinstance(described, _Input):
        return described
    fake = described.layout.empty().requires_grad_(described.requires_grad)
    if has_gradient:
        fake.grad = torch.empty_like(fake)
    return fake if described.is_leaf else fake.clone()


def _positions(things: Iterable[Any], keys: set[int]) -> frozenset[int]:
    tensors = ((at, thing) for at, thing in enumerate(things) if torch.is_tensor(thing))
    return frozenset(at for at, tensor in tensors if storage_key(tensor) in keys)


def _loss_of(output: torch.Tensor, is_dense: bool) -> torch.Tensor:
    """Returns a loss that keeps neither the output nor its gradient alive."""
    if is_dense:
        output.register_hook(lambda tangent: tangent.clone(memory_format=torch.contiguous_format))
    return output.sum()


class _WithLocals(fx.Interpreter):
    """Runs a graph, and frees each value as late as the Python code behind it may."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        nodes = list(module.graph.nodes)
        order = {node: at for at, node in enumerate(nodes)}
        calls = {node: module_calls(node) for node in nodes}
        depths = range(max(map(len, calls.values())) + 1)
        returns = {calls[node][:depth]: at for node, at in order.items() for depth in depths}
        again: dict[object, int] = {}
        self.user_to_last_uses = {}
        for node in reversed(nodes):
            line = node.meta.get("stack_trace")
            rebound, again[line, node.target] = again.get((line, node.target)), order[node]
            # Nothing shows how far up an unread result is handed, with all that it has saved.
            last = max(map(order.__getitem__, node.users), default=len(nodes) - 1)
            for user in (user for user in node.users if user.meta.get("stack_trace") != line):
                pairs = enumerate(zip(calls[node], calls[user], strict=False))
                shared = min(len(calls[node]), len(calls[user]))
                depth = next((at for at, (ours, theirs) in pairs if ours != theirs), shared)
                as_argument = returns[calls[user][: depth + 1]] if len(calls[user]) > depth else 0
                as_variable = min(returns[calls[node][:depth]], rebound or len(nodes))
                last = max(last, as_argument, as_variable)
            if last < len(nodes) - 2:  # The others live as long as the interpreter.
                self.user_to_last_uses.setdefault(nodes[last], []).append(node)
