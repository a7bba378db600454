"""Reads the example values and symbolic sizes of a traced graph."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example_of(node: fx.Node) -> Any:
    """Returns the fake tensors or symbolic numbers that the node gave when it was traced."""
    return node.meta.get("val")


def dynamo_example_of(node: fx.Node) -> Any:
    """Works like `example_of`, for a graph from Dynamo."""
    return node.meta.get("example_value")


def expression_of(number: Any) -> Any:
    return number.node.expr


def hint_of(number: Any) -> Any:
    """Returns the value that a symbolic number was traced with, or None if it comes from data."""
    return number.node.hint


def kind_of(number: Any) -> type:
    return number.node.pytype


def computed(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """Works an expression out on symbolic integers, or on FX nodes, to whose graph it then adds."""
    first = next(iter(symbols.values()))
    if not isinstance(first, fx.Node):
        return sympy_interp(PythonReferenceAnalysis, dict(symbols), expression)
    tracer = fx.proxy.GraphAppendingTracer(first.graph)
    proxies = {symbol: fx.Proxy(node, tracer) for symbol, node in symbols.items()}
    return sympy_interp(PythonReferenceAnalysis, proxies, expression).node
