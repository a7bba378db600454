"""Compiles one functional graph with Inductor, and rehearses the code that comes out."""

import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._functorch.config
from torch import fx
from torch._inductor import compile_fx as inductor
from torch._inductor.codecache import PyCodeCache
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from memfit._torch.modes import without_autocast, without_modes

_SETTINGS = {
    # Each piece hands on its values with the strides that the plan has for them.
    "keep_output_stride": True,
    "comprehensive_padding": False,
    # These would make allocations that a rehearsal of the code cannot see.
    "cpp_wrapper": False,
    "freezing": False,
    "max_autotune": False,
    "memory_planning": False,
    "shape_padding": False,
    "triton.autotune_pointwise": False,
    "triton.cudagraphs": False,
    "graph_partition": False,
}
_KERNEL_PREFIXES = ("cpp_", "triton_")


@dataclass(frozen=True)
class Compiled:
    run: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    """Empties the list, so that each input can be freed after its last use."""
    rehearse: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    """The same code for fake tensors: it allocates and frees, and skips its own kernels."""


def compile_graph(graph: fx.Graph, make_inputs: Callable[[], list[torch.Tensor]]) -> Compiled:
    """Inductor's own cache is keyed by this graph, so it cannot give code for another plan."""
    found = []

    def compile_inner(*args: Any, **kwargs: Any) -> Any:
        found.append(inductor.compile_fx_inner(*args, **kwargs))
        return found[-1]

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with without_modes(), without_autocast(), torch.no_grad():
        with mode:
            inputs = make_inputs()
        # A hit in AOTAutograd's cache would skip `compile_inner`, and its wrapper holds inputs.
        with (
            torch._functorch.config.patch(enable_autograd_cache=False),
            torch._guards.tracing(torch._guards.TracingContext(mode)),
        ):
            module = fx.GraphModule(torch.nn.Module(), graph)
            inductor.compile_fx(module, inputs, compile_inner, config_patches=_SETTINGS)
    (output,) = found
    return Compiled(output.current_callable, _rehearsal_of(output))  # type: ignore[attr-defined]


class _Skipped:
    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """A generated kernel writes into buffers that it is given, and allocates no tensor."""

    run = __call__


def _rehearsal_of(output: Any) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
    path = next(
        m.__file__ for m in PyCodeCache.modules if getattr(m, "key", None) == output.cache_key
    )
    call = next(m.call for m in PyCodeCache.modules if m.__file__ == path)
    scope = dict(call.__globals__)
    scope |= {name: _Skipped() for name in scope if name.startswith((*_KERNEL_PREFIXES, "assert_"))}
    scope["reinterpret_tensor"] = _reinterpreted
    scope["copy_if_misaligned"] = scope["copy_misaligned"] = lambda tensor: tensor
    for kind in ("cpu", "cuda"):
        scope[f"empty_strided_{kind}"] = lambda shape, stride, dtype, kind=kind: (
            torch.empty_strided(shape, stride, dtype=dtype, device=kind)
        )
    return types.FunctionType(call.__code__, scope)


def _reinterpreted(tensor: torch.Tensor, shape: Any, stride: Any, offset: int = 0) -> torch.Tensor:
    return tensor.as_strided(shape, stride, tensor.storage_offset() + offset)
