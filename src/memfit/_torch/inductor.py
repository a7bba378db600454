"""Compiles one functional graph with Inductor, and can give the generated code a dry run."""

import functools
import re
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
import torch._functorch.config
import torch._inductor.async_compile
import torch._inductor.sizevars
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._inductor import compile_fx as inductor
from torch._inductor.codecache import CodeCacheFuture, PyCodeCache
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from memfit._torch.compile_hooks import watching
from memfit._torch.modes import without_autocast, without_modes
from memfit._torch.patches import Patch

_SETTINGS = {
    # A piece's outputs must have the strides that the plan expects.
    "keep_output_stride": True,
    "comprehensive_padding": False,
    # These would make allocations that a dry run of the code cannot see.
    "cpp_wrapper": False,
    "deterministic": True,  # Otherwise a reduction's first launch is timed, with a large buffer.
    "freezing": False,
    "max_autotune": False,
    "memory_planning": False,
    "shape_padding": False,
    "triton.autotune_pointwise": False,
    "triton.cudagraphs": False,
    "graph_partition": False,
}
_KERNEL_PREFIXES = ("cpp_", "triton_")


class _Unbuilt:
    """A placeholder for a C++ kernel, which takes seconds to build, until it is needed."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self.start = functools.cache(start)

    def built(self) -> Any:
        kernel = self.start()
        return kernel.result() if isinstance(kernel, CodeCacheFuture) else kernel

    def __call__(self, *args: Any) -> Any:
        return self.built()(*args)


def _deferred(build: Callable[..., Any]) -> Callable[..., _Unbuilt]:
    return lambda *args: _Unbuilt(functools.partial(build, *args))


def _expanding(module: Any) -> Any:
    """Returns a substitute for the SymPy module, whose `simplify` only expands products.

    To see if an index has a fixed stride, Inductor has SymPy try all its simplifications. On a
    channels-last group norm, that is half of the compile time. Indices are sums of products, for
    which expanding tells as much.
    """
    return types.SimpleNamespace(**vars(module) | {"simplify": module.expand})


@dataclass(frozen=True, eq=False)
class Compiled:
    """Inductor's code for one graph. Its C++ kernels are built on demand."""

    run: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    """Runs the code. It empties the list, so that each input can be freed after its last use."""
    dry_run: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    """Runs the same code on fake tensors. It allocates and frees, but skips generated kernels."""
    scope: dict[str, Any]
    """The globals of the generated module, which hold its kernels."""
    symbols: Sequence[Any]
    guards: Sequence[Any]
    """The conditions on those symbols that the code rests on."""

    def holds_at(self, sizes: Sequence[int]) -> bool:
        """Whether the code is valid for these values of its symbolic sizes."""
        values = dict(zip(self.symbols, map(sympy.Integer, sizes), strict=True))
        return all(guard.xreplace(values) is sympy.true for guard in self.guards)

    def start_build(self) -> None:
        for kernel in self._unbuilt().values():
            kernel.start()

    def finish_build(self) -> None:
        self.scope.update({name: kernel.built() for name, kernel in self._unbuilt().items()})

    def _unbuilt(self) -> dict[str, _Unbuilt]:
        return {name: value for name, value in self.scope.items() if isinstance(value, _Unbuilt)}


def _symbolic_sizes(env: ShapeEnv, sizes: Sequence[int]) -> tuple[list[Any], list[Any], list[Any]]:
    """Returns symbolic integers with these values, their symbols, and what is assumed of those."""
    numbers, symbols, guards = list[Any](), [], []
    for at, size in enumerate(sizes):
        source = ConstantSource(f"size_{at}")
        own = env.create_symbol(size, source, DimDynamic.DYNAMIC) if size > 1 else None
        numbers.append(size if own is None else env.create_symintnode(own, hint=size))
        symbols.append(sympy.Dummy(integer=True) if own is None else own)
        guards.append(sympy.Eq(symbols[-1], size) if own is None else sympy.Ge(own, 2))
    return numbers, symbols, guards


def compile_graph(
    module: fx.GraphModule,
    sizes: Sequence[int],
    make_inputs: Callable[[list[Any]], list[torch.Tensor]],
) -> Compiled:
    """Compiles a graph that takes symbolic `sizes`, and then tensors.

    `make_inputs` makes those tensors from the sizes, under a fake mode, so it allocates nothing.
    Inductor's cache is keyed by this graph, so it cannot return the code of another plan.
    """
    found = []

    def compile_inner(*args: Any, **kwargs: Any) -> Any:
        found.append(inductor.compile_fx_inner(*args, **kwargs))
        return found[-1]

    mode = FakeTensorMode(shape_env=(env := ShapeEnv()), static_shapes=not sizes)
    numbers, symbols, guards = _symbolic_sizes(env, sizes)
    with without_modes(), without_autocast(), torch.no_grad():
        with mode:
            inputs = [*numbers, *make_inputs(numbers)]
        # A hit in AOTAutograd's cache would skip `compile_inner`, and its wrapper holds inputs.
        with (
            torch._functorch.config.patch(enable_autograd_cache=False),
            torch._guards.tracing(torch._guards.TracingContext(mode)),
            Patch.CPP_BUILD.applied(_deferred),
            Patch.SYMPY.applied(_expanding),
            watching(lambda _: None),  # A recording may start later, and want the buffers' origins.
        ):
            inductor.compile_fx(module, inputs, compile_inner, config_patches=_SETTINGS)
    (output,) = found
    key = output.cache_key  # type: ignore[attr-defined]
    call = next(code.call for code in PyCodeCache.modules if getattr(code, "key", None) == key)
    guards += (guard.expr for guard in env.guards)
    return Compiled(output.current_callable, _dry_run_of(call), call.__globals__, symbols, guards)  # type: ignore[attr-defined]


def load_wrapper(path: Path) -> dict[str, Any]:
    """Runs a generated file as a module, which builds its kernels, and returns its globals."""
    return vars(PyCodeCache.load_by_key_path(path.stem, str(path.absolute()), attrs={}))


def hands_over_gradients() -> bool:
    """Whether autograd lets a compiled backward pass free the gradients that it is given."""
    return hasattr(torch.autograd.function.BackwardCFunction, "apply_boxed")


class _Skipped:
    """Takes the place of a generated kernel or an assertion in a dry run."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """A generated kernel writes into buffers that it is given, and allocates no tensor."""

    run = __call__


def _dry_run_of(call: Any) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
    """Copies a generated `call` function, with globals that work on fake tensors."""
    scope = dict(call.__globals__)
    scope |= {name: _Skipped() for name in scope if name.startswith((*_KERNEL_PREFIXES, "assert_"))}
    scope["reinterpret_tensor"] = _reinterpreted
    scope["copy_if_misaligned"] = scope["copy_misaligned"] = lambda tensor: tensor
    for name in scope:
        if kind := re.fullmatch("empty_strided_([a-z]+)", name):
            scope[name] = functools.partial(_empty_strided, kind[1])
    return types.FunctionType(call.__code__, scope)


def _empty_strided(device: str, shape: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def _reinterpreted(tensor: torch.Tensor, shape: Any, stride: Any, offset: int = 0) -> torch.Tensor:
    return tensor.as_strided(shape, stride, tensor.storage_offset() + offset)
