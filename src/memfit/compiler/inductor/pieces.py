"""A piece: consecutive operators of a program, as one FX graph and as Inductor's code for that.

If the graph's sizes are symbolic, so are the piece's, and its code serves a range of lengths.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from memfit._torch.inductor import Compiled
from memfit._torch.layout import Layout
from memfit._torch.origins import mark_line
from memfit._torch.symbolic import computed
from memfit._torch.tensors import is_operator, name_of, returns_list
from memfit.compiler import kernels
from memfit.compiler.execute import CallState, OpRun, as_traced
from memfit.compiler.ir import Op, Ref, Value, mapped
from memfit.compiler.joint import Joint, Source
from memfit.compiler.numbers import Size


@dataclass(frozen=True)
class Piece:
    """Consecutive operators of a program, compiled into one function."""

    compiled: Compiled
    sizes: dict[Any, int]
    """The value of each symbol. The code takes these before its tensors."""
    inputs: tuple[int, ...]
    outputs: tuple[tuple[int, Value], ...]
    frees: tuple[int, ...]
    source: Source

    def __call__(self, state: CallState) -> None:
        tensors = state.tensors
        arguments: list[Any] = [*self.sizes.values(), *(tensors[value] for value in self.inputs)]
        for value in self.frees:
            del tensors[value]
        results = self.compiled.run(arguments)
        for (value, traced), tensor in zip(self.outputs, results, strict=True):
            tensors[value] = as_traced(tensor, traced)

    def at(self, joint: Joint) -> "Piece | None":
        """Returns the piece for the same graph at other sizes, or None if its code is not valid."""
        sizes = sizes_of(joint)
        if joint.template is None or sizes.keys() != self.sizes.keys():
            return None
        if not self.compiled.holds_at(list(sizes.values())):
            return None
        outputs = tuple((value, joint.values[value]) for value, _ in self.outputs)
        return dataclasses.replace(self, sizes=sizes, outputs=outputs)


def sizes_of(joint: Joint) -> dict[Any, int]:
    symbols = sorted(joint.symbols, key=str) if joint.template else ()
    return {own: int(joint.symbols[own]) for own in symbols if own.is_integer}


class PieceGraph(NamedTuple):
    """The FX graph of a piece, its input and output values, and the inputs that it frees."""

    graph: fx.Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    frees: tuple[int, ...]


def graph_of(runs: Sequence[OpRun], symbols: Sequence[Any], own: Callable[[Op], Op]) -> PieceGraph:
    """`own` gives the operator to put in the graph for each run's: itself, or its template's."""
    graph = fx.Graph()
    given = {symbol: graph.placeholder(f"size_{at}") for at, symbol in enumerate(symbols)}
    nodes: dict[int, fx.Node] = {}
    written: set[int] = set()
    for run in runs:
        for value in run.op.reads:
            if value not in written and value not in nodes:
                nodes[value] = graph.placeholder(f"input_{len(nodes)}")
        written.update(run.op.writes)
    inputs, frees = tuple(nodes), []
    made: dict[int, None] = {}

    def call(target: Any, args: Any, kwargs: Any) -> fx.Node:
        args, kwargs = mapped(Size, lambda size: computed(size.expression, given), (args, kwargs))
        return graph.call_function(target, args, kwargs)

    def view(ref: Ref) -> fx.Node:
        node = nodes[ref.value]
        for step in ref.views:
            node = call(step.target, (node, *step.args), dict(step.kwargs))
        return node

    for number, run in enumerate(runs):
        op = own(run.op)
        args, kwargs = mapped(Ref, view, (op.args, dict(op.kwargs)))
        if is_operator(op.target):
            result = call(op.target, args, kwargs)
        else:  # An FX node cannot hold a `Layout`, so that is passed by field.
            result = call(_with_layout, (name_of(op.target), *args[-1], *args[:-1]), {})
        mark_line(result, "piece", number)
        for at, output in enumerate(op.outputs):
            if output is not None:
                is_one = len(op.outputs) == 1 and not returns_list(op.target)
                node = result if is_one else graph.call_function(operator.getitem, (result, at))
                mark_line(node, "piece", number)
                nodes[output], made[output] = node, None
        for value in run.frees:
            if value in made:
                del made[value]
            else:
                frees.append(value)
    graph.output(tuple(nodes[value] for value in made))
    return PieceGraph(graph, inputs, tuple(made), tuple(frees))


def _with_layout(name: str, shape: Any, stride: Any, dtype: Any, device: Any, *args: Any) -> Any:
    kernel: Any = _COMPILED_FORMS.get(name) or getattr(kernels, name)
    return kernel(*args, Layout(tuple(shape), tuple(stride), dtype, device))


def _apply_mask(tensor: Any, mask: Any, keep: float, layout: Layout) -> Any:
    """The eager form reads the mask as bytes, which Inductor does one element at a time."""
    return layout.empty().copy_(mask).mul_(1 / keep).mul_(tensor)


def _cross_entropy_gradient(
    log_probs: Any, gradient: Any, labels: Any, divisor: Any, ignored: int, layout: Layout
) -> Any:
    """The eager form scatters, which would keep Inductor from fusing it with its readers."""
    factors = kernels.row_factors(gradient, labels, divisor, ignored)
    is_label = torch.arange(layout.shape[1], device=layout.device) == labels[:, None]
    return log_probs.exp() * factors - torch.where(is_label, factors, 0)


_COMPILED_FORMS = {"apply_mask": _apply_mask, "cross_entropy_gradient": _cross_entropy_gradient}
