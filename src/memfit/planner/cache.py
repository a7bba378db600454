"""Frontiers on disk, by a hash of the graph and of the planner's own source.

A file appears whole or not at all, so ranks can share the folder. One that is damaged, or that
cannot be written, only means planning again. Every schedule is still verified before it runs.
"""

import contextlib
import functools
import hashlib
import os
import zlib
from pathlib import Path

import numpy as np

from memfit.files import cache_folder, replacing
from memfit.planner.pareto import Found
from memfit.planner.tables import Tables

_MOST_BYTES = 256 * 2**20
"""Beyond this, the files that were used longest ago go."""


def path_for(g: Tables, solver: str) -> Path:
    digest = hashlib.sha256(_source_hash() + solver.encode())
    for table in (g.ops, g.reads, g.values):
        digest.update(b"%d:" % len(table) + table.view(np.uint8).tobytes())
    return cache_folder() / "plans" / f"{digest.hexdigest()[:32]}.plan"


def read(path: Path) -> list[np.ndarray] | None:
    """The orders, if the file is there and as it was written."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if data[:32] != _seal(path, data[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    numbers = np.frombuffer(zlib.decompress(data[32:]), "<i4")
    count = int(numbers[0])
    steps = np.split(numbers[1 + count :], np.cumsum(numbers[1:count]))
    return [np.cumsum(it) for it in steps]


def write(path: Path, found: list[Found]) -> None:
    lengths = [len(found), *(len(it.order) for it in found)]
    # Most runs follow the operator before them, so differences compress well.
    steps = (np.diff(it.order, prepend=0) for it in found)
    data = zlib.compress(np.concatenate([lengths, *steps]).astype("<i4").tobytes(), 1)
    with contextlib.suppress(OSError):
        with replacing(path) as file:
            file.write(_seal(path, data) + data)
        _trim(path.parent)


def _seal(path: Path, data: bytes) -> bytes:
    """With the name, so that a file cannot stand in for another."""
    return hashlib.sha256(path.name.encode() + data).digest()


def _trim(folder: Path) -> None:
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
    total_bytes = 0
    for status, name in sorted(files, key=lambda pair: -pair[0].st_mtime):
        total_bytes += status.st_size
        if total_bytes > _MOST_BYTES and name.endswith(".plan"):
            os.unlink(name)


@functools.cache
def _source_hash() -> bytes:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()
