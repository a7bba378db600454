"""Caches frontiers on disk, under a hash of the graph and of the planner's own source.

A damaged file is just planned again. Every schedule is still verified before it runs.
"""

import functools
import hashlib
import zlib
from pathlib import Path

import numpy as np

from memfit.files import cache_folder, read_cached, write_cached
from memfit.planner.tables import Tables


def path_for(g: Tables, solver: str) -> Path:
    digest = hashlib.sha256(_source_hash() + solver.encode())
    for table in (g.ops, g.reads, g.values):
        digest.update(b"%d:" % len(table) + table.view(np.uint8).tobytes())
    return cache_folder() / "plans" / f"{digest.hexdigest()[:32]}.plan"


def path_for_outline(outline: object) -> Path:
    """The file for graphs that have this in common, and differ in their sizes."""
    digest = hashlib.sha256(_source_hash() + repr(outline).encode())
    return cache_folder() / "plans" / f"{digest.hexdigest()[:32]}.plan"


def read(path: Path) -> list[np.ndarray] | None:
    """Returns the stored orders, or None if the file is missing or damaged."""
    if (data := read_cached(path)) is None:
        return None
    numbers = np.frombuffer(zlib.decompress(data), "<i4")
    count = int(numbers[0])
    steps = np.split(numbers[1 + count :], np.cumsum(numbers[1:count]))
    return [np.cumsum(step) for step in steps]


def write(path: Path, orders: list[np.ndarray]) -> None:
    lengths = [len(orders), *map(len, orders)]
    # An order mostly counts up by one, so its differences compress well.
    steps = (np.diff(order, prepend=0) for order in orders)
    data = zlib.compress(np.concatenate([lengths, *steps]).astype("<i4").tobytes(), 1)
    write_cached(path, data)


@functools.cache
def _source_hash() -> bytes:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()
