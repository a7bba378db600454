"""Reads the example values and symbolic sizes of a traced graph."""

from typing import Any

import torch
from torch import fx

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
