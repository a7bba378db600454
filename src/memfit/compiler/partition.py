"""Cuts a graph from Dynamo where an output also lies on the way to other outputs.

In eager code, a returned or stored activation is a node on the way to the loss, so its hooks,
`retain_grad` and `autograd.grad` see the loss's gradient. Inside one joint graph it would only be
a sibling of the loss. A cut before its first reader makes it such a node again.

Two kinds of output are too costly to cut at. Logits would lose their slices, and the keys and
values of a cache would make a cut in every layer. `execution.output_gradients` looks after those.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.fx.passes.split_module import split_module

from memfit._torch.symbolic import dynamo_example_of
from memfit._torch.tensors import base_of
from memfit.compiler.ir import leaves
from memfit.compiler.large_outputs import Tail, without_tail

_RESHAPES = frozenset("contiguous expand getitem reshape to transpose view".split())  # noqa: SIM905
_ATTENDS = ("scaled_dot_product_attention", "matmul")
_SETS_A_MODE = ("_enter_autocast", "_exit_autocast", "_set_grad_enabled")


class Head(NamedTuple):
    """The end of a graph, which makes losses from one output and from inputs such as labels."""

    scores: int
    """The position of that output."""
    losses: tuple[int, ...]
    """The positions of the losses among the outputs."""
    inputs: tuple[int, ...]
    """The positions of the graph's inputs that it reads."""
    graph: fx.GraphModule
    """It takes the scores and those inputs, and returns the losses."""


class Partition(NamedTuple):
    """A graph in parts, with the outputs that lie on the way to others and got no cut."""

    parts: fx.GraphModule | None
    """It calls one submodule for each part. It is None if the graph needs no cut."""
    head: Head | None
    cached: tuple[int, ...]
    """The positions of the outputs that are keys or values of attention."""
    tail: Tail | None


def partition(module: fx.GraphModule, tail: Tail | None) -> Partition:
    """If it accepts the `tail`, it takes that out of the graph itself."""
    nodes = list(module.graph.nodes)
    order, outputs = {node: at for at, node in enumerate(nodes)}, list(nodes[-1].args[0])
    first_readers: dict[int, int] = {}
    cached = []
    for position, node in enumerate(outputs):
        if isinstance(node, fx.Node) and node.op != "placeholder" and _is_differentiable(node):
            if _is_cached(node):
                cached.append(position)
            elif readers := list(_readers(node)):
                first_readers[position] = min(map(order.__getitem__, readers))
    last = max(first_readers, key=first_readers.__getitem__, default=None)
    head = None if last is None else _head(module, outputs, last)
    if head:
        del first_readers[head.scores]
    if tail and not first_readers.keys().isdisjoint(tail.positions):
        tail = None  # The rest of the graph reads it after a cut, so it has to be whole.
    cuts: list[int] = []
    for position in sorted(first_readers, key=first_readers.__getitem__):
        if not cuts or cuts[-1] <= order[outputs[position]]:
            cuts.append(first_readers[position])
    part_of = dict(
        zip(nodes, itertools.accumulate(at in cuts for at in order.values()), strict=True)
    )
    if tail:
        without_tail(module, tail)
    if not cuts:
        return Partition(None, head, tuple(cached), tail)
    parts = split_module(module, module, part_of.__getitem__, keep_original_order=True)
    return Partition(parts, head, tuple(cached), tail)


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return list(leaves(torch.Tensor, dynamo_example_of(node)))


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _is_differentiable(node: fx.Node) -> bool:
    return _name(node) == "setitem" or any(tensor.requires_grad for tensor in _tensors(node))


def _differentiable_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.op != "output" and _is_differentiable(user)]


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """Yields the users that pass a gradient back to the node.

    A view that is only returned is left out, since it is made again from its base.
    """
    own = _tensors(node)[0]
    for user in _differentiable_users(node):
        made = _tensors(user)
        is_view = made and all(view is not own and base_of(view) is own for view in made)
        if not is_view or _differentiable_users(user):
            yield user


def _is_cached(node: fx.Node) -> bool:
    def only_attends(user: fx.Node) -> bool:
        later = _differentiable_users(user)
        is_passed_on = _name(user) in _RESHAPES and bool(later) and all(map(only_attends, later))
        return is_passed_on or (_name(user) in _ATTENDS and user.args[0] is not node)

    users = _differentiable_users(node)
    return _tensors(node)[0].dim() == 4 and bool(users) and all(map(only_attends, users))


def _head(module: fx.GraphModule, outputs: Sequence[Any], position: int) -> Head | None:
    """Returns None unless all that follows from this output is losses, made without parameters."""
    scores, nodes = outputs[position], list(module.graph.nodes)
    following = {scores}
    for node in nodes:
        if node in following:
            following.update(_differentiable_users(node))
    losses = [k for k, node in enumerate(outputs) if node in following and node is not scores]
    if not losses or any(_tensors(outputs[k])[0].dim() for k in losses):
        return None
    needed = {outputs[k] for k in losses} | {node for node in nodes if _name(node) in _SETS_A_MODE}
    for node in reversed(nodes):
        if node in needed and node is not scores:
            needed.update(node.all_input_nodes)
    given = [tensor for node in needed - following for tensor in _tensors(node)]
    is_changed = any(_changes(user, node) for node in needed for user in set(node.users) - needed)
    if is_changed or any(t.requires_grad or isinstance(t, nn.Parameter) for t in given):
        return None

    graph = fx.Graph()
    copies = {scores: graph.placeholder("scores")}
    for node in nodes:
        if node in needed and node is not scores:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[outputs[k]] for k in losses))
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = tuple(k for k, node in enumerate(placeholders) if node in needed)
    return Head(position, tuple(losses), inputs, fx.GraphModule(module, graph))


def _changes(user: fx.Node, node: fx.Node) -> bool:
    is_in_place = _name(user) == "setitem" or _name(user).endswith("_")
    return is_in_place and user.args[0] is node
