"""Recognises a graph that Dynamo has made before: for another layer, or in another process.

Call these inside a backend.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import free_symbols

from memfit._torch.origins import lines_of, module_sources, modules_of
from memfit._torch.symbolic import SYMBOLIC, dynamo_example_of
from memfit._torch.tensors import is_plain, storage_key

_SELF_CONTAINED = ("autograd_function_apply",)
"""The higher-order operators that do only what their subgraphs say."""


def _shape_env() -> Any:
    return torch._guards.TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def _size_guards(module: fx.GraphModule) -> list[Any]:
    """The conditions on the graph's sizes that tracing has assumed so far."""
    examples = map(dynamo_example_of, module.graph.find_nodes(op="placeholder"))
    symbols = set(free_symbols([own for own in examples if own is not None]))
    guards = [guard.expr for guard in _shape_env().guards if guard.expr.free_symbols & symbols]
    return guards + [repr(_shape_env().var_to_range.get(own)) for own in sorted(symbols, key=str)]


def count_guards() -> int:
    return len(_shape_env().guards)


def guards_since(count: int) -> list[Any]:
    return [guard.expr for guard in _shape_env().guards[count:]]


def assume(guards: Sequence[Any]) -> bool:
    """Has Dynamo check conditions that were found for an equal graph, if they hold for this one."""
    env = _shape_env()
    hints = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
    if not all(guard.xreplace(hints) in (True, sympy.true) for guard in guards):
        return False
    for guard in guards:
        env.evaluate_expr(guard)
    return True


def key_of(module: fx.GraphModule) -> object | None:
    """Returns a key that is equal for graphs whose traces would be, or None if that is unsure."""
    if (parts := _parts_of(module, lambda target: target)) is None:
        return None
    return *parts, *_size_guards(module), *_modes()


def lasting_key_of(module: fx.GraphModule) -> str | None:
    """Works like `key_of` across processes. It also covers the lines that the nodes come from."""
    graphs = (own.graph for own in module.modules() if isinstance(own, fx.GraphModule))
    nodes = [node for graph in graphs for node in graph.nodes]
    is_known = all(_lasting_name(node.target) for node in nodes if node.op == "call_function")
    if not is_known or (parts := _parts_of(module, _lasting_name)) is None:
        return None
    cuda = torch.backends.cuda
    settings = (
        torch.__version__,
        torch.version.git_version,
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.are_deterministic_algorithms_enabled(),
        torch._C._get_sdp_priority_order(),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        (cuda.cudnn_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        (torch.backends.mkldnn.enabled, torch.backends.opt_einsum.enabled),
        torch._functorch.config.save_config_portable(),
    )
    places = [(module_sources(node), [kind for _, kind in modules_of(node)]) for node in nodes]
    lines = [[(file, line) for file, line, _ in lines_of(node)] for node in nodes]
    return repr((parts, _size_guards(module), _modes(), settings, places, lines))


def _lasting_name(target: Any) -> str | None:
    """Names a function together with its version, or returns None if it may have been edited."""
    if isinstance(target, str):
        return target
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() if target.name() in _SELF_CONTAINED else None
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        namespace = str(target).partition(".")[0]
        library = torch if namespace in ("aten", "prims") else sys.modules.get(namespace)
        is_installed = "site-packages" in (getattr(library, "__file__", None) or "")
        version = getattr(library, "__version__", None)
        return f"{target} {version}" if version and (is_installed or library is torch) else None
    home = getattr(target, "__module__", None) or ""
    is_known = home.partition(".")[0] in ("torch", "_operator", "builtins", "math")
    return f"{home}.{target.__qualname__}" if is_known and hasattr(target, "__qualname__") else None


def _modes() -> tuple[object, ...]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    autocast = [torch.is_autocast_enabled(own) and torch.get_autocast_dtype(own) for own in kinds]
    return *autocast, torch.is_grad_enabled()


def _parts_of(
    module: fx.GraphModule, name: Callable[[Any], object], is_inner: bool = False
) -> tuple[object, ...] | None:
    numbers = {node: at for at, node in enumerate(module.graph.nodes)}
    storages: dict[int, int] = {}
    parts: list[object] = []
    for node in numbers:
        example = dynamo_example_of(node)
        if node.op in ("get_attr", "call_module"):
            inner = operator.attrgetter(node.target)(module)
            is_body = node.op == "get_attr" and isinstance(inner, fx.GraphModule)
            parts.append(_parts_of(inner, name, is_inner=True) if is_body else None)
        elif node.op != "placeholder":
            arguments = fx.map_arg((node.args, node.kwargs), lambda own: f"%{numbers[own]}")
            parts.append((name(node.target), repr(arguments)))
        elif is_inner:
            parts.append("input")
        elif isinstance(example, torch.Tensor) and is_plain(example):
            layout = example.shape, example.stride(), example.storage_offset(), example.dtype
            role = example.requires_grad, example.is_leaf, isinstance(example, nn.Parameter)
            storage = storages.setdefault(storage_key(example), len(storages))
            parts.append((repr(layout), example.device, role, storage))
        else:
            parts.append(repr(example) if isinstance(example, SYMBOLIC) else None)
    return None if None in parts else tuple(parts)
