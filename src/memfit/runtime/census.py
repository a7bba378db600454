"""The bytes that are alive on a device, whoever holds them."""

import gc
import itertools
import threading
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from memfit._torch.capture import never_traced
from memfit._torch.engines import unseen_bucket_bytes
from memfit._torch.modes import without_modes
from memfit._torch.tensors import host_storages
from memfit.collector import without_collector

_COUNTED = (torch.Tensor, DistributedDataParallel)
_MOST_UNREAD = 100
"""Collections. Noting that many takes about as long as reading the whole heap."""


def with_subclasses(*kinds: type) -> set[type]:
    found, queue = set(), list(kinds)
    while queue:
        found.add(queue[-1])
        queue += type.__subclasses__(queue.pop())
    return found


def instances_of(wanted: tuple[type, ...], objects: list[Any] | None = None) -> list[Any]:
    # Not isinstance(), which wakes lazy proxies by asking for their `__class__`.
    objects, kinds = gc.get_objects() if objects is None else objects, with_subclasses(*wanted)
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


class _HostCensus:
    """The CPU allocator keeps no count, so this asks the garbage collector for the tensors.

    Reading the whole heap takes a tenth of a second. A tensor made since the last look is still in
    a young generation, or has been noted on leaving it. Noting stops when nobody looks any more.
    """

    def __init__(self) -> None:
        self._tensors: weakref.WeakValueDictionary[int, torch.Tensor]
        self._tensors = weakref.WeakValueDictionary()
        self._replicas: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._promoted: list[weakref.ref[Any]] = []
        self._collections = -1
        """Of the older generations: as many as the collector counts, unless one was missed."""
        self._unread = 0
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
            return sum(sizes.values()) + sum(map(unseen_bucket_bytes, list(self._replicas)))

    def _look(self) -> None:
        with without_collector():
            if self._before_collection not in gc.callbacks:
                gc.callbacks.append(self._before_collection)
            count = sum(generation["collections"] for generation in gc.get_stats()[1:])
            objects = _young() if count == self._collections else gc.get_objects()
            objects += (ref() for ref in self._promoted)
            self._collections, self._unread, self._promoted = count, 0, []
        for found in instances_of(_COUNTED, objects):
            if isinstance(found, DistributedDataParallel):
                self._replicas.add(found)
            elif id(found) not in self._tensors and host_storages(found):
                self._tensors[id(found)] = found

    @never_traced
    def _before_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start" and info["generation"] and self._unread < _MOST_UNREAD:
            self._promoted += map(weakref.ref, instances_of(_COUNTED, _young()))
            self._collections += 1
            self._unread += 1


def _young() -> list[Any]:
    return gc.get_objects(0) + gc.get_objects(1)


_host = _HostCensus()


def live_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _host.live_bytes()
    return torch.cuda.memory_allocated(device)
