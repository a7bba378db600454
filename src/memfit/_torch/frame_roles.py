"""The frames that tell the probe what a thread is doing, and other insides that it is told of."""

import enum
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor


class _Role(enum.IntEnum):
    MODULE_CALL = 1
    COMPILED_CALL = 2
    OPTIMIZER_STEP = 3
    OPTIMIZER_CODE = 4
    ENGINE = 5
    CHECKPOINT = 6
    PLANNED_OPERATOR = 7
    TOOL = 8
    """A compiler or a trial run. What it allocates is no part of the model's work."""
    GENERATED = 9
    PIECE = 10


_TORCH = os.path.dirname(torch.__file__)
_MEMFIT = os.path.dirname(os.path.dirname(__file__))

WATCHED_FUNCTION = "call_for_memfit"
"""The name that the functions of a generated wrapper have while they are recorded."""

LANDMARKS = [
    (f"{_TORCH}/nn/modules/module.py", "_wrapped_call_impl", _Role.MODULE_CALL),
    (f"{_TORCH}/_dynamo/eval_frame.py", "compile_wrapper", _Role.COMPILED_CALL),
    (f"{_TORCH}/_functorch/aot_autograd.py", "forward", _Role.COMPILED_CALL),
    (f"{_MEMFIT}/runtime/fitted.py", "__call__", _Role.COMPILED_CALL),
    (f"{_TORCH}/optim/optimizer.py", "wrapper", _Role.OPTIMIZER_STEP),
    (f"{_TORCH}/optim/optimizer.py", "_use_grad", _Role.OPTIMIZER_CODE),
    (f"{_TORCH}/autograd/graph.py", "_engine_run_backward", _Role.ENGINE),
    (f"{_TORCH}/utils/checkpoint.py", "recompute_fn", _Role.CHECKPOINT),
    (f"{_TORCH}/utils/checkpoint.py", "backward", _Role.CHECKPOINT),
    (f"{_MEMFIT}/execution/eager_replay.py", "replay", _Role.CHECKPOINT),
    (f"{_MEMFIT}/compiler/execute.py", "__call__", _Role.PLANNED_OPERATOR),
    (f"{_MEMFIT}/compiler/program.py:generated", "run", _Role.PLANNED_OPERATOR),
    (f"{_MEMFIT}/compiler/inductor/pieces.py", "__call__", _Role.PIECE),
    ("", WATCHED_FUNCTION, _Role.GENERATED),
    (f"{_TORCH}/_dynamo/convert_frame.py", "_compile", _Role.TOOL),
    (f"{_TORCH}/_inductor/compile_fx.py", "", _Role.TOOL),
    (f"{_MEMFIT}/compiler/costs/trial.py", "run", _Role.TOOL),
    (f"{_MEMFIT}/device/cuda.py", "start_libraries", _Role.TOOL),
]
"""The start of a file's name, a function or "" for any, and what it means."""

WRAPPER_FILE = LANDMARKS[0][0]
WRAPPED_NAMES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
"""Attributes that wrappers put into a module's path."""


def own_parameters(module: torch.nn.Module) -> Iterable[Any]:
    return vars(module).get("_parameters", {}).values()


def own_buffers(module: torch.nn.Module) -> Iterable[Any]:
    return vars(module).get("_buffers", {}).values()


def children(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Safe for a module that is still being built."""
    named = vars(module).get("_modules", {}).items()
    return [(name, child) for name, child in named if child is not None]


def is_compilers(module: torch.nn.Module) -> bool:
    """A compiler made it, and may have put any of the program's tensors into it."""
    if isinstance(module, torch.fx.GraphModule):
        is_empty = not (own_parameters(module) or children(module))
        return is_empty or "compile_subgraph_reason" in vars(module)
    return type(module).__name__ == "FakeRootModule"


def plain_parts(tensor: Any) -> list[torch.Tensor]:
    """A tensor, and those that it wraps."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return [tensor]
    if not issubclass(type(tensor), torch.Tensor) or is_imaginary(tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    else:
        inner = [part for part in vars(tensor).values() if type(part) is torch.Tensor]
    return [tensor, *(part for wrapped in inner for part in plain_parts(wrapped))]


def hides_its_storage(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_mkldnn


def saved_tensors(nodes: Iterable[Any]) -> Iterator[torch.Tensor]:
    """What the autograd graphs behind these nodes hold. No unpack hook runs."""
    seen, queue = set(), list(nodes)
    while queue:
        node = queue.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        try:
            queue += [edge[0] for edge in node.next_functions]
            for name in dir(node):
                if name.startswith("_raw_saved_"):
                    raw = getattr(node, name)
                    for saved in raw if isinstance(raw, tuple) else [raw]:
                        yield from plain_parts(getattr(saved, "data", None))
        except RuntimeError:  # Its backward pass has run, and freed them.
            continue


def without_torch_function() -> Any:
    return torch._C.DisableTorchFunction()


def is_imaginary(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor | FunctionalTensor)
