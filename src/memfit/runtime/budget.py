"""What a user may give as a budget."""

import contextlib
import math
import numbers
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from memfit._torch.capture import user_memory_ratio
from memfit.sizes import parse_size

_FORMS = 'Give bytes as an int, a size such as "20GiB", "auto", or a float from 0.0 to 1.0.'
_USABLE_SHARE = 0.9
"""Of free memory; the rest is left to what no plan foresees, and to what is not a tensor."""

host_limits: list[int] = []
"""In bytes, while a recording makes the CPU small."""


@dataclass(frozen=True)
class Budget:
    """Bytes, a ratio between the floor and the unfitted peak, or neither for "auto"."""

    nbytes: int | None = None
    ratio: float | None = None


def parse_budget(budget: object) -> Budget:
    if budget is None:
        ratio = user_memory_ratio()
        return Budget() if ratio is None else parse_budget(ratio)
    if isinstance(budget, str):
        return _from_text(budget)
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"{budget!r} is not a budget. {_FORMS}")
    if math.isnan(budget) or budget < 0:
        raise ValueError(f"A budget cannot be {budget}. {_FORMS}")
    if isinstance(budget, numbers.Integral):
        if budget <= 1:
            raise ValueError(
                f"A budget of {budget} could mean bytes or a ratio. Write {budget}.0 for the "
                'ratio, or a size such as "20GiB".'
            )
        return Budget(nbytes=int(budget))
    if float(budget) > 1:
        raise ValueError(f"A float budget is a ratio, and {budget} is above 1. {_FORMS}")
    return Budget(ratio=float(budget))


def _from_text(text: str) -> Budget:
    if text.strip().lower() == "auto":
        return Budget()
    if text.strip().endswith("%"):
        raise ValueError(
            f'A budget of {text!r} does not say of what. Give a size such as "20GiB", or a float '
            "from 0.0 (the lowest peak) to 1.0 (the peak without recomputation)."
        )
    nbytes = parse_size(text)
    if not nbytes:
        raise ValueError(f"A budget of {text!r} is no memory at all. {_FORMS}")
    return Budget(nbytes=nbytes)


def cuda_capacity_bytes(device: torch.device) -> int:
    """The most that the caching allocator could reserve now."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), int(allowed))


def available_bytes(device: torch.device, live_bytes: int) -> int:
    """What "auto" stands for: the memory in use, and most of what is free."""
    if device.type == "cuda":
        free = cuda_capacity_bytes(device) - live_bytes
    else:
        free = min([psutil.virtual_memory().available, *(it - live_bytes for it in host_limits)])
        group = Path("/sys/fs/cgroup")
        with contextlib.suppress(OSError, ValueError):  # No container, or one without a limit.
            limit = int((group / "memory.max").read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
    return live_bytes + int(free * _USABLE_SHARE)
