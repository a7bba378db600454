"""Runs the higher-order operators in which tracing wraps other people's kernels."""

import dis
from collections.abc import Iterator
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize, triton_kernel_wrap
from torch._library import custom_ops
from torch._prims_common import clone_preserve_strides

from memfit._torch.layout import Layout

TRITON = "triton_kernel_wrapper_functional"
WRITING = "auto_functionalized_v2"
FLEX = ("flex_attention", "flex_attention_backward")
BASES, WRITTEN = "_all_bases", "tensors_to_clone"
"""The arguments of `WRITING` and of `TRITON` that list what the kernel writes."""
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


def name_of(target: Any) -> str | None:
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None


def _own(written: torch.Tensor | Layout) -> torch.Tensor:
    """A layout stands for a tensor that has no contents yet, and so needs no copy."""
    return written.empty() if isinstance(written, Layout) else clone_preserve_strides(written)


def run_writing(operator: Any, **kwargs: Any) -> Any:
    """Runs an operator on copies of the arguments that it writes, and returns those too."""
    kwargs[BASES] = [None if base is None else _own(base) for base in kwargs[BASES]]
    return auto_functionalize.auto_functionalized_v2_dense(operator, (), **kwargs)


def run_triton(kwargs: dict[str, Any], **launch: Any) -> list[torch.Tensor]:
    """Launches a kernel on copies of the arguments that it writes, and returns those."""
    written = launch.pop(WRITTEN)
    copies = {name: _own(own) for name, own in kwargs.items() if name in written}
    triton_kernel_wrap.triton_kernel_wrapper_mutation(kwargs=kwargs | copies, **launch)
    return list(copies.values())


def triton_name(index: int) -> str:
    kernel: Any = triton_kernel_wrap.kernel_side_table.get_kernel(index)
    while not hasattr(kernel, "__name__"):
        kernel = kernel.fn
    return str(kernel.__name__)


def has_python_state(operator: Any) -> bool:
    """Whether an operator from `torch.library.custom_op` can reach state of the program's own."""
    definition = custom_ops.OPDEFS.get(operator.name())
    function = getattr(definition, "_init_fn", None)
    if not hasattr(function, "__code__"):
        return False
    stores = any(own.opname in _STORES for own in dis.get_instructions(function))  # type: ignore[arg-type]
    mutable = list | dict | set | torch.Tensor | torch.nn.Module | torch.Generator
    return stores or any(isinstance(own, mutable) for own in _named_by(function))


def _named_by(function: Any) -> Iterator[Any]:
    yield from (function.__globals__.get(name) for name in function.__code__.co_names)
    yield from (cell.cell_contents for cell in function.__closure__ or ())
