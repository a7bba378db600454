"""The base of a tensor that has a shape and a place in autograd's graph, but no memory."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch

as_plain_tensors = torch._C.DisableTorchFunctionSubclass
without_dispatch: Callable[[], contextlib.AbstractContextManager[Any]] = no_dispatch


class StoragelessTensor(torch.Tensor):
    """Dynamo leaves a frame uncaptured if one of these is among its variables."""

    @classmethod
    def like(cls, meta: torch.Tensor, device: torch.device) -> Any:
        """Makes one with the shape, strides and offset of a tensor on the meta device."""
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=device,
            storage_size=meta.untyped_storage().nbytes(),
        )
        # A C++ extension that takes its address gets an error, and does not crash the process.
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        return tensor


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)
