"""Starts a recipe from a linear layer, and keeps its values once the weights are stepped."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from memfit._torch import modes, wrapper
from memfit._torch.tensors import base_of
from memfit.deferred import slices, tensor
from memfit.deferred.recipe import ByRow, Operand, OwningStep, Product, View
from memfit.gc_utils import WeakList

_unkept = WeakList[Product]()
"""The live products that still read a trained weight itself."""
_hooks: list[RemovableHandle] = []


def linear(
    owner: OwningStep,
    dtype: torch.dtype,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: Any = None,
) -> torch.Tensor:
    """Works like `F.linear` in this dtype, and computes nothing yet."""
    *shape, _ = hidden.shape
    if not hidden.numel():
        return torch.nn.functional.linear(hidden.to(dtype), weight.to(dtype))
    operands = ByRow(Operand(hidden), tuple(shape)), Operand(weight)
    sizes = math.prod(shape), len(weight), dtype, hidden.device
    node = Product(owner, *sizes, *operands, None if bias is None else Operand(bias))
    node.weight.watch()
    _unkept.append(node)
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_before_step))
    result = _Linear.apply(node, hidden, weight, bias)
    with wrapper.as_plain_tensors():
        result.made_by = result.grad_fn
    return result


def before_backward(wanted_nodes: Collection[Any]) -> None:
    tensor.wanted_nodes = wanted_nodes
    for node in _unkept:
        node.owner.note_avoided(node.uncounted_bytes())
        if node.owner.starts_backward(base_of(node.weight.given)):
            _keep(node)


def after_backward() -> None:
    tensor.wanted_nodes = ()


def release() -> None:
    """Takes the optimizers' hook off, unless some output still needs it."""
    while _hooks and not any(True for _ in _unkept):
        _hooks.pop().remove()


@torch.compiler.disable
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    nodes = list(_unkept)
    groups = optimizer.param_groups if nodes else ()
    stepped = {id(own) for group in groups for own in group["params"] if own.requires_grad}
    for node in nodes:
        operands = filter(None, (node.weight, node.bias))
        if any(id(base_of(operand.given)) in stepped for operand in operands):
            _keep(node)


def _keep(node: Product) -> None:
    """Copies the weight, or computes the product if that is smaller."""
    _unkept.discard(node)
    if node.nbytes < node.weight.value.nbytes and not node.owner.is_waiting:
        view = View(node, (node.rows,), (1,), 0, slice(0, node.width), False)
        node.result = Operand(slices.dense(view))
        return
    node.owner.rows_at_once(0, 0, node.weight.value.nbytes)
    for operand in filter(None, (node.weight, node.bias)):
        operand.keep()
        node.owner.holds(operand.value)


class _Linear(torch.autograd.Function):
    """Its backward pass runs only for a gradient that is whole."""

    @staticmethod
    def forward(ctx: Any, node: Product, hidden: Any, weight: Any, bias: Any) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden if weight.requires_grad else None, weight)
        ctx.shape = hidden.shape
        with modes.without_modes():
            meta = torch.empty(*hidden.shape[:-1], node.width, dtype=node.dtype, device="meta")
        return tensor.Deferred.on(node, meta)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        if tangents[0] is None:
            return None, None, None, None
        (hidden, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows, dtype = tangents[0].reshape(-1, len(weight)), tangents[0].dtype
        with modes.without_autocast():
            return (
                None,
                (rows @ weight.to(dtype)).view(ctx.shape) if wanted[1] else None,
                rows.t() @ hidden.reshape(len(rows), -1).to(dtype) if wanted[2] else None,
                rows.sum(0) if wanted[3] else None,
            )
