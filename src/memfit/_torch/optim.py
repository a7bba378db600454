"""A stand-in for an optimizer, which steps other tensors and fires no hook."""

import collections
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import _default_to_fused_or_foreach


def stand_in(
    optimizer: torch.optim.Optimizer, replace: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[Callable[[], Any], dict[Any, Any]]:
    """The `step` and the (empty) `state` of a copy whose tensors went through `replace`."""
    twin: Any = object.__new__(type(optimizer))
    vars(twin).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    twin.state = collections.defaultdict(dict)
    twin.param_groups = []
    for group in optimizer.param_groups:
        own = {k: replace(v) if isinstance(v, torch.Tensor) else v for k, v in group.items()}
        own["params"] = [replace(parameter) for parameter in group["params"]]
        # PyTorch chooses by the tensors' type, and would not choose the same for fake ones.
        if group.get("foreach", False) is None and not group.get("fused"):
            own["foreach"] = _default_to_fused_or_foreach(group["params"], False)[1]
        twin.param_groups.append(own)
    step = inspect.unwrap(type(optimizer).step)

    def run() -> Any:
        with torch.no_grad():
            return step(twin)

    return run, twin.state
