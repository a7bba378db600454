"""Makes one operator of a Triton kernel, of `flex_attention`, or of an operator that writes.

Each is a function of its inputs here: what it writes is a tensor of its own, and a result. Like any
custom operator it gets no trial run, and its first real run is measured.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import torch
from torch import fx, nn

from memfit._torch import higher_order, modes, symbolic, tensors
from memfit._torch.layout import Layout
from memfit._torch.symbolic import computed
from memfit.compiler.ir import Ref, flat_results, leaves, mapped
from memfit.compiler.numbers import Size


@dataclass(frozen=True, eq=False)
class Foreign:
    """The target of such an operator."""

    name: str
    run: Callable[..., Any]
    operator: Any = None
    """The custom operator inside, if there is one."""
    returns_list = True

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        return flat_results(self.run(*args, **kwargs))


def is_triton(target: Any) -> bool:
    return isinstance(target, Foreign) and target.run is higher_order.run_triton


def is_supported(node: fx.Node) -> bool:
    name = higher_order.name_of(node.target)
    if name == higher_order.WRITING:
        return tensors.is_operator(node.args[0])
    return name == higher_order.TRITON or name in higher_order.FLEX


def as_one_operator(
    node: fx.Node, args: Any, kwargs: Any, is_blank: Callable[[Ref], bool], symbols: Sequence[Size]
) -> tuple[Foreign, tuple[Any, ...], dict[str, Any]]:
    """`is_blank` says that a tensor has just been allocated, and `symbols` are the graph's."""

    def written(own: Any) -> Ref | Layout:
        return own.layout if isinstance(own, Ref) and is_blank(own) else own

    name = higher_order.name_of(node.target)
    if name == higher_order.WRITING:
        kwargs = kwargs | {higher_order.BASES: list(map(written, kwargs[higher_order.BASES]))}
        return Foreign(tensors.name_of(args[0]), higher_order.run_writing, args[0]), args, kwargs
    if name == higher_order.TRITON:
        names, given = kwargs[higher_order.WRITTEN], kwargs["kwargs"]
        given = {key: written(own) if key in names else own for key, own in given.items()}
        foreign = Foreign(higher_order.triton_name(kwargs["kernel_idx"]), higher_order.run_triton)
        return foreign, (), kwargs | {"kwargs": given}
    results, expressions = (
        flat_results(symbolic.example_of(node)),
        [own.expression for own in symbols],
    )
    compiled = _CompiledOperator(node.target, args, kwargs, expressions, len(results))
    return Foreign(str(name), compiled), (list(symbols), *leaves(Ref, (args, kwargs))), {}


def example_of(layout: Layout, symbols: dict[Any, Any]) -> torch.Tensor:
    """Makes an input for tracing, given a symbolic integer for each symbol."""
    sizes = layout.shape, layout.stride
    shape, stride = mapped(Size, lambda size: computed(size.expression, symbols), sizes)
    return layout._replace(shape=shape, stride=stride).empty()


@dataclass
class _CompiledOperator:
    """An operator that has a kernel only under Inductor. Its arguments have symbolic sizes."""

    target: Any
    args: Any
    kwargs: Any
    symbols: Sequence[Any]
    results: int
    versions: list[Any] = field(default_factory=list)

    def __call__(self, sizes: Sequence[int], *given: torch.Tensor) -> Any:
        if modes.is_dry_run():
            return self._module()(*sizes, *given)
        code = next((own for own in self.versions if own.holds_at(sizes)), None)
        if code is None:
            from memfit._torch.inductor import compile_graph  # Importing Inductor takes a second.

            self.versions.append(code := compile_graph(self._module(), sizes, self._examples))
        return code.run([*sizes, *given])  # type: ignore[list-item]

    def _examples(self, sizes: Sequence[Any]) -> list[torch.Tensor]:
        symbols = dict(zip(self.symbols, sizes, strict=True))
        return [example_of(ref.layout, symbols) for ref in leaves(Ref, (self.args, self.kwargs))]

    def _module(self) -> fx.GraphModule:
        graph, root = fx.Graph(), nn.Module()
        sizes = {own: graph.placeholder(f"size_{at}") for at, own in enumerate(self.symbols)}

        def subgraph(module: fx.GraphModule) -> fx.Node:
            root.add_module(name := f"subgraph_{len(graph.nodes)}", module)
            return graph.get_attr(name)

        call = mapped(Ref, lambda _: graph.placeholder(f"input_{len(graph.nodes)}"), self.args)
        call = mapped(Size, lambda size: computed(size.expression, sizes), (call, self.kwargs))
        result = graph.call_function(self.target, *mapped(fx.GraphModule, subgraph, call))
        flat = graph.call_function(flat_results, (result,))
        graph.output([graph.call_function(getitem, (flat, at)) for at in range(self.results)])
        return fx.GraphModule(root, graph)
