"""The functions that leave little of each row, and so can read a deferred tensor in slices.

Each handler returns `NotImplemented` for a call that it does not cover.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.nn import functional as F

from memfit._torch import modes
from memfit.deferred.recipe import wide


class ByRows(Protocol):
    """Runs a function in slices over tensors that are alike but for their last dimension."""

    def __call__(
        self,
        function: Callable[..., Sequence[torch.Tensor]],
        given: Sequence[torch.Tensor],
        divisor: torch.Tensor | int | None = None,
        mask: torch.Tensor | None = None,
    ) -> Sequence[torch.Tensor] | None: ...


_DIM_AT = dict.fromkeys(
    """all amax amin any argmax argmin count_nonzero gather logsumexp max mean min std sum
    var""".split(),  # noqa: SIM905
    1,
) | {"topk": 2, "kthvalue": 2, "take_along_dim": 2}
"""The position of the argument that names the dimension."""
_DEFAULT_DIM = {"topk": -1, "kthvalue": -1}
_INDEX_AT = {"gather": (2, "index"), "take_along_dim": (1, "indices")}
_IN_STAGES = ("sum", "mean", "amax", "amin", "logsumexp", "any", "all")
"""These can reduce each row first, and then the other dimensions."""


def reduced(by_rows: ByRows, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "").removeprefix("special_")
    if function in (F.cross_entropy, F.nll_loss, F.kl_div, F.mse_loss):
        given = inspect.signature(function).bind(*args, **kwargs)
        given.apply_defaults()
        options = given.arguments
        if any(options.pop(old) is not None for old in ("size_average", "reduce")):
            return NotImplemented
        handler = _of_classes if function in (F.cross_entropy, F.nll_loss) else _of_elements
        return handler(by_rows, function, options.pop("input"), options.pop("target"), **options)
    if name == "__getitem__":
        return _one_of_each_row(*args)
    if name in _DIM_AT and args and "out" not in kwargs and torch.is_tensor(args[0]):
        return _along_rows(by_rows, name, function, list(args), dict(kwargs))
    return NotImplemented


def _along_rows(by_rows: ByRows, name: str, function: Any, args: list[Any], kwargs: Any) -> Any:
    tensor, at = args[0], _DIM_AT[name]
    holder: Any
    holder, key = (args, at) if at < len(args) else (kwargs, "axis" if "axis" in kwargs else "dim")
    dim = args[at] if holder is args else kwargs.get(key, _DEFAULT_DIM.get(name))
    dims = range(tensor.dim()) if dim is None else [dim] if type(dim) is int else dim
    if not isinstance(dims, Sequence) or not {-1, tensor.dim() - 1}.intersection(dims):
        return NotImplemented
    if dim is None or len(dims) > 1:
        return _in_stages(name, function, args, kwargs) if name in _IN_STAGES else NotImplemented
    holder[key], tensors = -1, [tensor]
    if name in _INDEX_AT:
        at, keyword = _INDEX_AT[name]
        holder, key = (args, at) if at < len(args) else (kwargs, keyword)
        tensors.append(holder[key])
        holder[key] = None
        if tensors[1].shape[:-1] != tensor.shape[:-1]:
            return NotImplemented
    args[0], kinds = None, []

    def of_rows(rows: torch.Tensor, *index: torch.Tensor) -> Sequence[torch.Tensor]:
        own, named = [rows, *args[1:]], dict(kwargs)
        if index:
            (own if holder is args else named)[key] = index[0]  # type: ignore[index]
        result = function(*own, **named)
        kinds.append(type(result))
        return [result] if torch.is_tensor(result) else list(result)

    if (results := by_rows(of_rows, tensors)) is None:
        return NotImplemented
    return results[0] if issubclass(kinds[0], torch.Tensor) else kinds[0](results)


def _in_stages(name: str, function: Any, args: list[Any], kwargs: Any) -> Any:
    tensor, is_sum = args[0], name in ("sum", "mean") and args[0].is_floating_point()
    dtype = kwargs.pop("dtype", None)
    if is_sum and dtype is None:  # Autocast may choose another than the input's.
        dtype = function(torch.empty(1, dtype=tensor.dtype, device=tensor.device)).dtype
    options = {} if dtype is None else {"dtype": wide(dtype) if is_sum else dtype}
    rows = getattr(torch, name)(tensor, -1, keepdim=True, **options)
    result = function(rows, *args[1:], **kwargs)
    return result if dtype is None else result.to(dtype)


def _one_of_each_row(tensor: torch.Tensor, index: Any) -> Any:
    """Serves `scores[torch.arange(n), labels]`."""
    is_full = isinstance(index, tuple) and len(index) == tensor.dim() > 1
    if not is_full or not all(torch.is_tensor(own) and own.dtype is torch.int64 for own in index):
        return NotImplemented
    *rows, columns = torch.broadcast_tensors(*(own.to(tensor.device) for own in index))
    columns = torch.where(columns < 0, columns + tensor.shape[-1], columns)
    return tensor[tuple(rows)].gather(-1, columns[..., None]).squeeze(-1)


def _of_classes(
    by_rows: ByRows, loss: Any, scores: Any, target: Any, reduction: str, **options: Any
) -> Any:
    weight, has_classes = options["weight"], not target.is_floating_point()
    is_trained = weight is not None and weight.requires_grad
    if scores.dim() < 2 or is_trained or reduction not in ("none", "sum", "mean"):
        return NotImplemented
    scores, target = (
        scores.movedim(1, -1),
        target[..., None] if has_classes else target.movedim(1, -1),
    )
    if target.shape[:-1] != scores.shape[:-1]:
        return NotImplemented
    mask = target != options["ignore_index"] if has_classes and reduction != "none" else None
    divisor: Any = {"none": None, "sum": 1, "mean": scores.shape[:-1].numel()}[reduction]
    if mask is not None and reduction == "mean":
        divisor = (mask if weight is None else weight[target * mask] * mask).sum(
            dtype=torch.float32
        )

    def of_rows(rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return loss(rows, labels[:, 0] if has_classes else labels, reduction="none", **options)

    return _loss(by_rows, of_rows, [scores, target], divisor, None if modes.is_dry_run() else mask)


def _of_elements(
    by_rows: ByRows, loss: Any, scores: Any, target: Any, reduction: str, **options: Any
) -> Any:
    divisors = {"sum": 1, "mean": scores.numel()}
    divisors |= {"batchmean": len(scores)} if loss is F.kl_div and scores.dim() else {}
    is_weighted = options.get("weight") is not None
    if reduction not in divisors or scores.shape != target.shape or is_weighted:
        return NotImplemented
    of_rows = functools.partial(loss, reduction="none", **options)
    return _loss(by_rows, of_rows, [scores, target], divisors[reduction], None)


def _loss(by_rows: ByRows, of_rows: Any, tensors: Any, divisor: Any, mask: Any) -> Any:
    dtypes = []

    def noted(*rows: torch.Tensor) -> list[torch.Tensor]:
        dtypes.append((result := of_rows(*rows)).dtype)
        return [result]

    results = by_rows(noted, tensors, divisor, mask)
    return NotImplemented if results is None else results[0].to(dtypes[0])
