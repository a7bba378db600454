"""Extends a recipe by one of ATen's operators, where that keeps its rows apart."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from memfit._torch import modes, tensors
from memfit.deferred.recipe import ByRow, Node, Operand, Picked, RowWise, View

aten = torch.ops.aten
ViewOf = Callable[[torch.Tensor, Sequence[int]], View | None]
"""Describes a deferred tensor, broadcast to rows in the given arrangement."""
_COPIES = (aten._to_copy.default, aten.clone.default)
_ALONG_A_ROW = (aten._softmax.default, aten._log_softmax.default)
_PLACEMENT = ("device", "layout", "non_blocking", "pin_memory")
_PICKS = (aten.index.Tensor, aten.index_select.default)


def meta_of(tensor: torch.Tensor, elements: int | None = None) -> torch.Tensor:
    """Returns a tensor without memory that has the same sizes, on a storage of `elements`."""
    with modes.without_modes():
        if elements is None:
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )
        storage = torch.empty(elements, dtype=tensor.dtype, device="meta")
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def part_of(tensor: torch.Tensor, shape: Sequence[int], is_shared: bool) -> ByRow | Operand:
    """With `is_shared`, a vector is the same for every row."""
    operand = Operand(tensor)
    return operand if is_shared and tensor.dim() < 2 else ByRow(operand, tuple(shape))


def extended(
    node: Node, target: Any, args: Any, kwargs: Any, kind: type, view_of: ViewOf
) -> tuple[Node, torch.Tensor] | None:
    """Returns the result's node and sizes. `node` is behind an argument of this `kind`."""
    if target in _PICKS:
        return _picked(target, args, view_of) if isinstance(args[0], kind) else None
    is_along = target in _ALONG_A_ROW and args[1] in (-1, args[0].dim() - 1)
    is_rowwise = is_along or target in _COPIES or tensors.is_pointwise(target)
    is_pure = (
        not tensors.is_mutating(target) and torch.Tag.nondeterministic_seeded not in target.tags
    )
    stays = torch.empty(0, device=kwargs.get("device") or node.device).device == node.device
    if not (is_rowwise and is_pure and stays) or any(map(torch.is_tensor, kwargs.values())):
        return None
    kwargs = {name: own for name, own in kwargs.items() if name not in _PLACEMENT}
    with modes.without_modes():
        meta = target(*(meta_of(own) if torch.is_tensor(own) else own for own in args), **kwargs)
    if not (torch.is_tensor(meta) and meta.dim() and meta.numel() and meta.is_contiguous()):
        return None
    *shape, width = meta.shape
    parts = []
    for own in [args[0], -1, *args[2:]] if is_along else args:
        if not isinstance(own, kind):
            parts.append(part_of(own, shape, True) if torch.is_tensor(own) else own)
        elif (view := view_of(own, shape)) and view.width == width:  # type: ignore[arg-type]
            parts.append(view)
        else:
            return None
    kwargs.pop("memory_format", None)
    sizes = math.prod(shape), width, meta.dtype, node.device
    return RowWise(node.owner, *sizes, target, parts, kwargs), meta


def _picked(target: Any, args: Any, view_of: ViewOf) -> tuple[Node, torch.Tensor] | None:
    tensor, shape = args[0], args[0].shape[:-1]
    if target is aten.index.Tensor:
        is_mask = [own is not None and own.dtype in (torch.bool, torch.uint8) for own in args[1]]
        dims = sum(own.dim() if mask else 1 for own, mask in zip(args[1], is_mask, strict=True))
    else:
        dims = args[1] % tensor.dim() + 1
    if dims > len(shape) or (view := view_of(tensor, shape)) is None or modes.is_dry_run():
        return None
    every = torch.arange(math.prod(shape), device=tensor.device).view(*shape, 1)
    numbers = target(every, *args[1:])
    if not numbers.numel():
        return None
    meta = torch.empty(*numbers.shape[:-1], view.width, dtype=tensor.dtype, device="meta")
    sizes = numbers.numel(), view.width, tensor.dtype, tensor.device
    return Picked(view.node.owner, *sizes, view, numbers.reshape(-1)), meta
