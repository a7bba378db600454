"""Measured workspace and time of operators, kept on disk.

The file holds one JSON object a line and is only ever appended to, so that ranks can share it.
A line that cannot be read is measured again.
"""

import contextlib
import functools
import hashlib
import json
import platform
from pathlib import Path
from typing import NamedTuple

import torch

from memfit.files import cache_folder


class Measurement(NamedTuple):
    workspace_bytes: int
    seconds: float | None


class Measurements:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._known: dict[str, Measurement] = {}
        self._lead = ""
        """Ends a line that was cut short, so that it does not spoil the next."""
        with contextlib.suppress(OSError):
            for line in path.read_bytes().splitlines(keepends=True):
                self._lead = "" if line.endswith(b"\n") else "\n"
                with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):
                    self._read(json.loads(line))

    def _read(self, entry: dict) -> None:
        seconds = None if entry["seconds"] is None else float(entry["seconds"])
        if entry["workspace_bytes"] >= 0 and 0 <= (seconds or 0) < 1e6:
            self._known[entry["operator"]] = Measurement(int(entry["workspace_bytes"]), seconds)

    def get(self, operator: str) -> Measurement | None:
        return self._known.get(operator)

    def put(self, operator: str, measurement: Measurement) -> None:
        self._known[operator] = measurement
        line = json.dumps({"operator": operator, **measurement._asdict()})
        # Without a cache that can be written, the next run measures again.
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(f"{self._lead}{line}\n")
            self._lead = ""


def measurements_for(device: torch.device) -> Measurements:
    """One file for each combination of hardware and settings that changes PyTorch's kernels."""
    backends = torch.backends
    setup: list[object] = [torch.__version__, torch.are_deterministic_algorithms_enabled()]
    if device.type == "cuda":
        cudnn = backends.cudnn
        setup += [torch.cuda.get_device_name(device), cudnn.version(), cudnn.enabled]
        setup += [cudnn.benchmark, cudnn.deterministic, backends.cuda.matmul.fp32_precision]
    else:
        setup += [device.type, _processor(), torch.get_num_threads(), backends.mkldnn.enabled]
    name = hashlib.sha256(repr(setup).encode()).hexdigest()[:16]
    return _opened(cache_folder() / f"operators-{name}.jsonl")


@functools.cache
def _opened(path: Path) -> Measurements:
    return Measurements(path)


@functools.cache
def _processor() -> str:
    model = platform.machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as info:
        model = next((line for line in info if line.startswith("model name")), model)
    return f"{model} {torch.backends.cpu.get_cpu_capability()}"
