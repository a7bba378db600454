"""Finds the outputs of a graph from Dynamo that are cheap to make later, such as logits.

Such an output comes from the model's widest linear layer, through operators that keep its rows
apart. The graph then returns that layer's input, and a tail of the graph makes a deferred tensor.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from memfit._torch.symbolic import SYMBOLIC, dynamo_example_of, hint_of
from memfit._torch.tensors import is_plain, version_of
from memfit.deferred import product

_PRODUCTS = ("linear", "matmul")
_ROWWISE = frozenset(
    """add bfloat16 contiguous detach div float flatten getitem half log_softmax mul reshape softmax
    sub tanh to truediv type_as view""".split()  # noqa: SIM905
)
_LEAST_BYTES = 2**19
LEAST_WIDENING = 3


class Tail(NamedTuple):
    """The end of a graph, which runs on deferred tensors after the rest has returned."""

    positions: tuple[int, ...]
    """The outputs that it makes."""
    inputs: tuple[fx.Node, ...]
    """What it reads of the graph."""
    graph: fx.GraphModule
    """It takes an `OwningStep` and those inputs."""
    has_gradient: bool
    row_bytes: int
    gradient_bytes: int
    """What the gradients of its weights take while they are summed."""


def tail_of(module: fx.GraphModule, width: int | None) -> Tail | None:
    """`width` is the number of outputs of the model's widest layer, if that stands alone."""
    outputs = module.graph.output_node().args[0]
    chains: dict[fx.Node, set[fx.Node]] = {}
    for node in module.graph.nodes if width else ():
        if _is_product(node, width):
            chains[node] = {node}
        elif _extends(node, chains, width):
            chains[node] = {node}.union(*(chains.get(own, ()) for own in node.all_input_nodes))
    large: list[Any] = [own for own in outputs if own in chains and _bytes_of(own) >= _LEAST_BYTES]  # type: ignore[union-attr]
    members = set[fx.Node]().union(*map(chains.__getitem__, large))
    if not members:
        return None

    members |= {given for own in members for given in own.all_input_nodes if _views_input(given)}
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    owner, nodes = graph.placeholder("owner"), sorted(members)
    inputs = tuple(
        dict.fromkeys(a for own in nodes for a in own.all_input_nodes if a not in members)
    )
    copies |= {own: graph.placeholder(f"input_{at}") for at, own in enumerate(inputs)}
    weights = []
    for node in nodes:
        if _name(node) in _PRODUCTS:
            hidden, weight, *bias = fx.map_arg(node.args, copies.__getitem__)
            weight = weight if _name(node) == "linear" else graph.call_method("t", (weight,))
            args = owner, dynamo_example_of(node).dtype, hidden, weight, *bias
            copies[node] = graph.call_function(product.linear, args)
            weights.append(dynamo_example_of(node.args[1]))  # type: ignore[arg-type]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    positions = tuple(at for at, own in enumerate(outputs) if own in members)  # type: ignore[arg-type]
    graph.output([copies[outputs[at]] for at in positions])  # type: ignore[index]
    trained = (_bytes_of(own) // own.itemsize for own in weights if own.requires_grad)
    has_gradient = any(dynamo_example_of(node).requires_grad for node in nodes)
    sizes = has_gradient, 4 * (width or 0), 8 * sum(trained)
    return Tail(positions, inputs, fx.GraphModule(torch.nn.Module(), graph), *sizes)


def without_tail(module: fx.GraphModule, tail: Tail) -> None:
    """Has the graph return None for the tail's outputs, and then the tail's other inputs."""
    end = module.graph.output_node()
    kept = (None if at in tail.positions else own for at, own in enumerate(end.args[0]))  # type: ignore[arg-type]
    removed = [end.args[0][at] for at in tail.positions]  # type: ignore[index]
    end.args = ((*kept, *(own for own in tail.inputs if own.op != "placeholder")),)
    for node in removed:
        if isinstance(node, fx.Node) and not node.users and node in module.graph.nodes:
            removed += (own for own in node.all_input_nodes if own not in tail.inputs)
            module.graph.erase_node(node)
    module.recompile()


def _name(node: fx.Node) -> str:
    is_call = node.op in ("call_function", "call_method")
    is_torch = isinstance(node.target, str) or not hasattr(node.target, "overloads")
    return getattr(node.target, "__name__", str(node.target)) if is_call and is_torch else ""


def _example_size(size: Any) -> int:
    return (hint_of(size) or 0) if isinstance(size, SYMBOLIC) else size


def _bytes_of(thing: Any) -> int:
    tensor = dynamo_example_of(thing) if isinstance(thing, fx.Node) else thing
    return math.prod(map(_example_size, tensor.shape)) * tensor.itemsize


def _is_repeatable(node: fx.Node) -> bool:
    """Whether running it after the graph gives the same tensor, with the same gradient."""
    own, given = dynamo_example_of(node), map(dynamo_example_of, node.all_input_nodes)
    inputs = [tensor for tensor in given if torch.is_tensor(tensor)]
    if not torch.is_tensor(own) or not own.is_floating_point() or not own.dim():
        return False
    is_differentiated = any(tensor.requires_grad for tensor in inputs) and _name(node) != "detach"
    is_differentiated &= torch.is_grad_enabled()
    is_alike = all(is_plain(t) and not version_of(t) and t.device == own.device for t in inputs)
    return is_alike and not version_of(own) and own.requires_grad == is_differentiated


def _views_input(node: fx.Node) -> bool:
    is_view = _name(node) in ("getitem", "t", "getattr")
    is_given = all(own.op == "placeholder" for own in node.all_input_nodes)
    return is_view and is_given and len(node.all_input_nodes) == 1 and _is_repeatable(node)


def _is_product(node: fx.Node, width: int | None) -> bool:
    if _name(node) not in _PRODUCTS or node.kwargs or not _is_repeatable(node):
        return False
    weight = dynamo_example_of(node.args[1])  # type: ignore[arg-type]
    sizes = [_example_size(size) for size in weight.shape]
    outputs, *inputs = sizes if _name(node) == "linear" else sizes[::-1]
    return len(inputs) == 1 and outputs == width and outputs >= LEAST_WIDENING * inputs[0]


def _extends(node: fx.Node, chains: dict[fx.Node, set[fx.Node]], width: int | None) -> bool:
    sources = [own for own in node.all_input_nodes if own in chains]
    if _name(node) not in _ROWWISE or not sources or not _is_repeatable(node):
        return False
    own, source = dynamo_example_of(node), dynamo_example_of(sources[0])
    others = (dynamo_example_of(arg) for arg in node.all_input_nodes if arg not in chains)
    if any(torch.is_tensor(t) and 4 * _bytes_of(t) > _bytes_of(source) for t in others):
        return False
    if "softmax" in _name(node):  # Autocast, which the tail runs without, changes its dtype.
        dim = node.kwargs.get("dim", (*node.args, None)[1])
        return own.dtype is source.dtype and dim in (-1, own.dim() - 1)
    return 2 * _example_size(own.shape[-1]) > (width or 0)
