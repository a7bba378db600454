"""The bytes that are alive on a device, whoever holds them."""

import gc
import itertools
import threading
import weakref
from typing import Any

import torch

from memfit._torch.modes import without_modes
from memfit._torch.tensors import host_storages


def with_subclasses(*kinds: type) -> set[type]:
    found, queue = set(), list(kinds)
    while queue:
        found.add(queue[-1])
        queue += type.__subclasses__(queue.pop())
    return found


def instances_of(kind: type, objects: list[Any] | None = None) -> list[Any]:
    # Not isinstance(), which wakes lazy proxies by asking for their `__class__`.
    objects, kinds = gc.get_objects() if objects is None else objects, with_subclasses(kind)
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


class _HostCensus:
    """The CPU allocator keeps no count, so this asks the garbage collector for the tensors.

    A tensor made since the last look is still in a young generation, unless that generation has
    been collected meanwhile. Only then is the whole heap read.
    """

    def __init__(self) -> None:
        self._tensors: weakref.WeakValueDictionary[int, torch.Tensor]
        self._tensors = weakref.WeakValueDictionary()
        self._collections: list[int] | None = None
        self._lock = threading.Lock()

    def live_bytes(self) -> int:
        with self._lock, without_modes():
            self._look()
            sizes: dict[int, int] = {}
            for tensor in list(self._tensors.values()):
                storages = host_storages(tensor)
                if storages and tensor.is_leaf and tensor.grad is not None:
                    storages += host_storages(tensor.grad)
                for storage in storages:
                    address = storage.data_ptr()
                    sizes[address] = max(storage.nbytes(), sizes.get(address, 0))
            return sum(sizes.values())

    def _look(self) -> None:
        objects = gc.get_objects(0) + gc.get_objects(1)
        collections = [generation["collections"] for generation in gc.get_stats()[1:]]
        if collections != self._collections:
            self._collections, objects = collections, gc.get_objects()
        for tensor in instances_of(torch.Tensor, objects):
            if id(tensor) not in self._tensors and host_storages(tensor):
                self._tensors[id(tensor)] = tensor


_host = _HostCensus()


def live_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _host.live_bytes()
    return torch.cuda.memory_allocated(device)
