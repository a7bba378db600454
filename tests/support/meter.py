"""Exact live and peak bytes on the CPU, and a hard limit. Shares nothing with memfit."""

import contextlib
import ctypes
import gc
import subprocess
import tempfile
from pathlib import Path

import torch


class _Counters(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("live", "peak", "limit")]


def compiled(source):
    torch_folder = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / f"{source}.so"
        command = ["c++", "-std=c++20", "-O1", "-fPIC", "-shared", "-o", library]
        command += [Path(__file__).with_name(source), f"-I{torch_folder / 'include'}"]
        subprocess.run([*command, f"-L{torch_folder / 'lib'}", "-lc10"], check=True)
        return ctypes.CDLL(str(library))


def _start():
    start = compiled("meter.cpp").start_metering
    start.restype = ctypes.POINTER(_Counters)
    return start().contents


counters = _start()


def reset_peak():
    gc.collect()
    counters.peak = counters.live
    return counters.live


@contextlib.contextmanager
def limit(nbytes):
    """Allocating beyond `nbytes` raises torch.OutOfMemoryError."""
    before, counters.limit = counters.limit, nbytes
    try:
        yield
    finally:
        counters.limit = before
