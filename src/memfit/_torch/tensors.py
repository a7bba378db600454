"""Answers questions about tensors, their storages and versions, and operators' schemas."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from memfit._torch.layout import Layout
from memfit._torch.modes import fake_mode, without_modes

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor)
# These return an alias, though their schemas do not say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
# These update running statistics, though their schemas do not say so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_ATTACHED_DEPTH = 3
batch_norm_with_library = torch.ops.aten._batch_norm_impl_index
batch_norm_backward_with_library = torch.ops.aten._batch_norm_impl_index_backward


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a storage, a dtype, sizes and strides describe the tensor completely."""
    return (
        (type(tensor) in _PLAIN_TYPES or _is_packed(type(tensor)))
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and torch._C._has_storage(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


@functools.cache
def _is_packed(kind: type) -> bool:
    """Whether it is a parameter that only adds attributes, as those of bitsandbytes do."""
    is_own = issubclass(kind, torch.nn.Parameter) and not issubclass(kind, UninitializedTensorMixin)
    return is_own and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """The tensors that a wrapper subclass consists of, or None if it does not say."""
    if not is_traceable_wrapper_subclass(tensor):
        return None
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [own for part in parts if torch.is_tensor(part) for own in inner_tensors(part) or [part]]


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def storage_key(tensor: torch.Tensor) -> int:
    """Returns a key that is equal for tensors that share a storage, as long as that lives."""
    return tensor.untyped_storage()._cdata


def key_of(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """Like `detach()`, but the result shares the version counter even inside a dispatch mode."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def view_at(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: Sequence[int],
    stride: Sequence[int],
) -> torch.Tensor:
    """Returns a tensor on the storage, with a version counter of its own."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)


def view_like(tensor: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Returns what the tensor would be on the storage of `whole`."""
    layout = tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()
    return view_at(whole.untyped_storage(), *layout)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns all of the tensor's storage, as bytes."""
    storage = tensor.untyped_storage()
    return view_at(storage, torch.uint8, 0, (storage.nbytes(),), (1,))


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor or what it consists of, and what hangs on it, such as a quantiser's scales."""
    found = inner_tensors(tensor) or [tensor]
    return [*found, *_attached(tensor, _ATTACHED_DEPTH)] if is_plain(tensor) else found


def _attached(thing: Any, depth: int) -> Iterator[torch.Tensor]:
    for part in getattr(thing, "__dict__", {}).values() if depth else ():
        if isinstance(part, torch.Tensor):
            yield part
        elif not isinstance(part, torch.nn.Module | type):
            yield from _attached(part, depth - 1)


def host_storages(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """Returns the storages in real host memory behind a tensor.

    A wrapper subclass has none. Its contents are tensors too, and are counted by themselves.
    """
    if isinstance(tensor, FakeTensor | FunctionalTensor):
        return []
    with torch._C.DisableTorchFunction():
        if not tensor.is_cpu:
            return []
        if tensor.layout is torch.sparse_coo:
            return [tensor._indices().untyped_storage(), tensor._values().untyped_storage()]
        try:
            storage = tensor.untyped_storage()
            return [storage] if storage.data_ptr() else []
        except RuntimeError:
            return []


def convolution_kernel(
    image: Sequence[int], weight: Sequence[int], dtype: torch.dtype, settings: Sequence[Any]
) -> object:
    """Returns the CPU kernel that PyTorch picks for a convolution of these shapes.

    `settings` holds the arguments of `aten.convolution` from `stride` to `groups`.
    """
    with without_modes():
        element = torch.frombuffer(bytearray(dtype.itemsize), dtype=dtype)
        return torch._C._select_conv_backend(
            element.expand(image), element.expand(weight), None, *settings
        )


def batch_norm_library(tensors: Sequence[Layout | None], is_training: bool, eps: float) -> int:
    """Returns the batch norm kernel that eager code picks: 0 is native, 1 cuDNN and 2 MIOpen.

    `tensors` are its input, weight, bias, running mean and running variance.
    """
    with without_modes(), fake_mode():
        fakes = (None if layout is None else layout.empty() for layout in tensors)
        return int(torch._C._select_batch_norm_backend(*fakes, is_training, eps))  # type: ignore[call-overload]


def grouped_product(target: Any, args: Any) -> torch.Tensor | None:
    """Returns an empty result for `_grouped_mm`, whose fake kernel takes only bfloat16.

    It returns None for bfloat16, and for any other operator.
    """
    if name_of(target) != "_grouped_mm" or args[0].dtype is torch.bfloat16:
        return None
    left, right = args[:2]
    groups = [len(left if left.dim() == 3 else args[2])] if left.dim() == right.dim() else []
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def operator_named(name: str) -> Any:
    """Finds an operator by what `str` gives for it, such as `aten.mm.default`."""
    return functools.reduce(getattr, name.split("."), torch.ops)


@functools.lru_cache(2**12)
def _operator_name(target: Any) -> str:
    return str(target._schema.name).removeprefix("aten::")


def name_of(target: Any) -> str:
    """Returns `mm` for `aten.mm.default`. Operators outside ATen keep their namespace."""
    if not is_operator(target):
        return str(getattr(target, "__name__", target))
    return _operator_name(target)


def overload_of(target: Any) -> str:
    return str(target._overloadname)


@functools.cache
def is_view(target: Any) -> bool:
    return bool(target.is_view or name_of(target) in _UNDECLARED_VIEWS)


@functools.cache
def splits_version(target: Any) -> bool:
    """Whether it returns aliases that have version counters of their own, as RNN cells use."""
    return name_of(target).startswith("unsafe_")


@functools.cache
def touches_no_data(target: Any) -> bool:
    """Whether the operator is a view, an in-place change of shape, or a query such as a size."""
    is_query = target.namespace in ("prim", "profiler") or name_of(target).startswith("sym_")
    return is_query or is_view(target) or torch.Tag.inplace_view in target.tags


def is_pointwise(target: Any) -> bool:
    return is_operator(target) and torch.Tag.pointwise in target.tags


def returns_list(target: Any) -> bool:
    returns = target._schema.returns if is_operator(target) else ()
    return any(isinstance(own.type, torch.ListType) for own in returns[:1])


def is_mutating(target: Any) -> bool:
    return is_operator(target) and bool(target._schema.is_mutable)


def named_arguments(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (argument.name for argument in target._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def with_argument(
    target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], name: str, value: Any
) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Returns the arguments with one of them replaced, whether it is given by position or not."""
    at = [argument.name for argument in target._schema.arguments].index(name)
    if at < len(args):
        return (*args[:at], value, *args[at + 1 :]), kwargs
    return args, {**kwargs, name: value}


def overload_with(target: Any, name: str) -> Any:
    """Finds the overload that takes the same arguments and one of this name, if there is one."""

    def others(overload: Any) -> list[tuple[str, str]]:
        return [(own.name, str(own.type)) for own in overload._schema.arguments if own.name != name]

    packet = target.overloadpacket
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    taking = (own for own in overloads if len(others(own)) < len(own._schema.arguments))
    return next((own for own in taking if others(own) == others(target)), None)


def may_write(target: Any) -> bool:
    """Whether `written_arguments` can find any."""
    is_undeclared = name_of(target) in _BATCH_NORMS or target.namespace == "c10d"
    return is_undeclared or bool(_written_places(target))


def written_arguments(target: Any, args: Any, kwargs: Any) -> list[Any]:
    """Returns the arguments that an operator changes in place."""
    if name_of(target) in _BATCH_NORMS:
        given = named_arguments(target, args, kwargs)
        return [given["running_mean"], given["running_var"]] if given["training"] else []
    if target.namespace == "c10d":
        return list(args) if name_of(target).endswith("_") else []
    places = _written_places(target)
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in places]


@functools.cache
def _written_places(target: Any) -> list[tuple[int, str]]:
    schema = enumerate(target._schema.arguments)
    return [(at, own.name) for at, own in schema if own.alias_info and own.alias_info.is_write]
