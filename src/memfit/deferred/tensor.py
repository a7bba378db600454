"""The tensor subclass that a program gets in the place of a large output."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from memfit._torch import modes, tensors, wrapper
from memfit.deferred import operators, reductions, slices
from memfit.deferred.recipe import Node, View

_NEED_MEMORY = """__array__ __deepcopy__ __dlpack__ __reduce_ex__ data_ptr const_data_ptr numpy
share_memory_ storage untyped_storage""".split()  # noqa: SIM905
_NEED_VALUES = ("__format__", "__repr__", "tolist")
"""These methods do not go through the dispatcher."""
_UNSEEN: Any = object()
wanted_nodes: Collection[Any] = ()
"""The autograd nodes of the tensors whose gradients the latest backward pass names."""


class Deferred(wrapper.StoragelessTensor):
    """A view of a `Node`. Autograd treats it as it does any tensor."""

    node: Node
    parents: tuple["Deferred", ...] = ()
    """The deferred tensors that the program made it from."""
    made_by: Any = _UNSEEN
    """The autograd node that the recipe stands for. A custom function may have replaced it."""

    @classmethod
    def on(cls, node: Node, meta: torch.Tensor) -> "Deferred":
        deferred = cls.like(meta, node.device)
        deferred.node = node
        return deferred

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in _NEED_MEMORY or name in _NEED_VALUES:
            with wrapper.as_plain_tensors():
                plain = _as_plain(args[0], name in _NEED_MEMORY)
            return getattr(plain, name)(*args[1:], **kwargs)
        given = _among((args, kwargs))
        if given and name != "__get__" and _is_lazy(given):
            result = reductions.reduced(_by_rows, function, args, kwargs)
            if result is not NotImplemented:
                return result
        with wrapper.as_plain_tensors():
            result = function(*args, **kwargs)
            for own in _among(result):
                if own.made_by is _UNSEEN:
                    own.parents, own.made_by = tuple(given), own.grad_fn
        return result

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, target: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(target, args, kwargs or {}, lambda *call: target(*call[1], **call[2]))


def dispatch(target: Any, args: Any, kwargs: Any, run: Callable[[Any, Any, Any], Any]) -> Any:
    """Defers an operator if it can, and otherwise has `run` call it on ordinary tensors."""
    with wrapper.as_plain_tensors():
        given, first = _among((args, kwargs)), args[0] if args else None
        is_operator = tensors.is_operator(target)
        if is_operator and isinstance(first, Deferred) and tensors.touches_no_data(target):
            if torch.Tag.inplace_view in target.tags and len(given) == 1:
                with wrapper.without_dispatch():
                    return target(*args, **kwargs)
            if (views := _viewed(target, first, args[1:], kwargs)) is not None:
                return views
        elif is_operator and _is_lazy(given):
            found = operators.extended(given[0].node, target, args, kwargs, Deferred, _view_of)
            if found:
                return Deferred.on(*found)
        name = tensors.name_of(target)
        if len(given) == 1 and given[0] is first and (name[:4] == "new_" or name[-5:] == "_like"):
            blank = torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape)
            args = blank, *args[1:]  # It wants the shape and the dtype, and no values.
        only_reads = is_operator and not (tensors.is_mutating(target) or tensors.is_view(target))
        args, kwargs = modes.tree_map_only(Deferred, _read if only_reads else whole, (args, kwargs))
    return run(target, args, kwargs)


def _among(tree: Any) -> list[Deferred]:
    return [own for own in modes.tree_leaves(tree) if isinstance(own, Deferred)]


def _is_lazy(given: Sequence[Deferred]) -> bool:
    """A backward pass must have real gradients, and what has been made whole may have changed."""
    return modes.backward_pass_id() < 0 and all(own.node.whole is None for own in given)


def _meta(tensor: Deferred) -> torch.Tensor:
    return operators.meta_of(tensor, tensor.node.rows * tensor.node.width)


def _viewed(target: Any, tensor: Deferred, args: Any, kwargs: Any) -> Any:
    if tensor.node.whole is not None or not tensors.is_view(target):
        return None
    with modes.without_modes():
        metas = target(_meta(tensor), *args, **kwargs)
    if any(own.dtype is not tensor.dtype for own in modes.tree_leaves(metas)):
        return None
    return modes.tree_map_only(torch.Tensor, functools.partial(Deferred.on, tensor.node), metas)


def _view_of(tensor: Any, shape: Sequence[int]) -> View | None:
    if not tensor.dim():
        return None
    with modes.without_modes():
        meta = _meta(tensor).expand(*shape, tensor.shape[-1])
    return View.of(tensor.node, meta, tensor.grad_fn is not None and torch.is_grad_enabled())


def whole(tensor: Deferred) -> torch.Tensor:
    """Makes the tensor's storage, and returns the same view of that, outside autograd."""
    node = tensor.node
    if node.whole is None:
        node.whole = slices.dense(View(node, (node.rows,), (1,), 0, slice(0, node.width), False))
    return node.whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _read(tensor: Deferred) -> torch.Tensor:
    """Returns its values. A small view, such as the last token's, is computed by itself."""
    node, meta = tensor.node, _meta(tensor)
    if node.whole is None and 2 * tensor.numel() <= node.rows * node.width:
        with modes.without_modes():
            view = View.of(node, meta, False) or View.of(node, meta.unsqueeze(-1), False)
        if view:
            return slices.dense(view).view(tensor.shape)
    return whole(tensor)


def _ancestors(given: Sequence[Deferred]) -> Iterator[Deferred]:
    found = {id(own): own for own in given}
    for own in (queue := list(found.values())):
        yield own
        queue += (found.setdefault(id(p), p) for p in own.parents if id(p) not in found)


def _is_asked(given: Sequence[Deferred]) -> bool:
    """Whether the program wants, or takes part in, the gradient of a tensor behind these."""
    with wrapper.as_plain_tensors():
        return any(
            own.grad_fn is None
            or own.grad_fn is not own.made_by
            or own.grad_fn in wanted_nodes
            or own.retains_grad
            or wrapper.has_hooks(own)
            for own in _ancestors(given)
            if own.requires_grad
        )


def _by_rows(
    function: Callable[..., Sequence[torch.Tensor]],
    given: Sequence[torch.Tensor],
    divisor: torch.Tensor | int | None = None,
    mask: torch.Tensor | None = None,
) -> Sequence[torch.Tensor] | None:
    deferred = _among(given)
    if not deferred or not _is_lazy(deferred) or (torch.is_grad_enabled() and _is_asked(deferred)):
        return None
    with wrapper.as_plain_tensors():
        shape = tuple(given[0].shape[:-1])
        parts = [
            _view_of(own, shape)
            if isinstance(own, Deferred)
            else operators.part_of(own, shape, False)
            for own in given
        ]
        if None in parts:
            return None
        picked = None if mask is None else mask.reshape(-1).nonzero()[:, 0]
        is_every = picked is None or len(picked) == given[0].shape[:-1].numel()
        by_rows = slices.RowFunction(function, parts, shape, divisor, None if is_every else picked)
        is_asked = functools.partial(_is_asked, deferred)
        results = slices.in_slices(by_rows, given, is_asked, _as_matrices)
    return [own if divisor is not None else own.view(shape + own.shape[1:]) for own in results]


def _as_matrices(given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [own.reshape(-1, own.shape[-1]) for own in given]


def _as_plain(tensor: Deferred, needs_memory: bool) -> torch.Tensor:
    if not needs_memory:
        return _read(tensor)
    plain = whole(tensor)
    return tensor.view_as(tensor) if tensor.grad_fn else plain.requires_grad_(tensor.requires_grad)
