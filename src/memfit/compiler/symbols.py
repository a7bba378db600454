"""The symbols of a traced graph: sizes, and Python numbers that change from call to call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from memfit._torch.symbolic import SYMBOLIC, example_of, expression_of
from memfit.compiler.ir import leaves
from memfit.compiler.numbers import Numbers


class Symbols:
    """Reads the values of a graph's symbols off the arguments of a call."""

    def __init__(self, graph: fx.Graph, example: Callable[[fx.Node], Any]) -> None:
        self.places: dict[Any, tuple[int, int | None]] = {}
        """For each symbol, an argument and a place among its numbers, or None for its value."""
        for index, node in enumerate(graph.find_nodes(op="placeholder")):
            found: list[tuple[int | None, Any]] = list(enumerate(_numbers(example(node))))
            # Dynamo passes a Python float as a tensor, which the graph reads at once.
            reads = (user for user in node.users if isinstance(example(user), torch.SymFloat))
            if isinstance(example(node), torch.Tensor):
                found += ((None, example(user)) for user in reads)
            for place, number in found:
                if isinstance(number, SYMBOLIC) and expression_of(number).is_Symbol:
                    self.places.setdefault(expression_of(number), (index, place))

    def bind(self, args: Sequence[Any], reads_floats: bool = True) -> Numbers:
        return {
            symbol: args[index].item() if place is None else _numbers(args[index])[place]
            for symbol, (index, place) in self.places.items()
            if reads_floats or place is not None
        }


def _numbers(argument: Any) -> Sequence[Any]:
    """Lists the numbers of an argument that a symbol can stand for."""
    if isinstance(argument, torch.Tensor):
        return [*argument.shape, *argument.stride(), argument.storage_offset()]
    return [argument]


def varying_symbols(graph: fx.Graph, symbols: Symbols) -> frozenset[Any]:
    """The symbols that decide no tensor's layout, so that one plan serves all their values."""
    fixed: list[Any] = []
    for node in graph.nodes:
        for tensor in leaves(torch.Tensor, example_of(node)):
            fixed += _numbers(tensor)
        # A number in a list, such as a padding, says where elements go.
        lists = [
            arg for arg in (*node.args, *node.kwargs.values()) if isinstance(arg, list | tuple)
        ]
        fixed += map(example_of, leaves(fx.Node, [] if node.op == "output" else lists))
    expressions = {expression_of(number) for number in fixed if isinstance(number, SYMBOLIC)}
    return frozenset(symbols.places).difference(*(own.free_symbols for own in expressions))
