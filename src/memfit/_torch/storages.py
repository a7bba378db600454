"""Keeps a record for each storage for as long as the storage lives."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

import torch

Record = TypeVar("Record")


class LiveStorages(Generic[Record]):
    """Maps live storages to records. It keeps no storage alive, and no storage keeps it alive.

    A storage's death only queues a note, without running Python code, since a Ctrl-C that arrived
    inside a weak reference's callback would be lost. `on_free` gets the record and the time of
    death in nanoseconds when the notes are read, which every method does first.
    """

    def __init__(self, on_free: Callable[[Record, int], None]) -> None:
        self._on_free = on_free
        self._entries: dict[int, tuple[Record, weakref.ref[torch.UntypedStorage]]] = {}
        self._deaths = deque[tuple[int, int]]()

    def settle(self) -> None:
        while self._deaths:
            key, time_ns = self._deaths.popleft()
            self._on_free(self._entries.pop(key)[0], time_ns)

    def get(self, owner: Any) -> Record | None:
        """`owner` is a tensor or a storage."""
        if self._deaths:
            self.settle()
        storage = owner if type(owner) is torch.UntypedStorage else owner.untyped_storage()
        entry = self._entries.get(storage._cdata)
        return entry[0] if entry else None

    def add(self, owner: Any, record: Record) -> Record:
        if self._deaths:
            self.settle()
        storage = owner if type(owner) is torch.UntypedStorage else owner.untyped_storage()
        note = map(self._deaths.append, zip([key := storage._cdata], _CLOCK))  # noqa: B905
        self._entries[key] = record, weakref.ref(storage, partial(next, note))
        return record

    def records(self) -> list[Record]:
        self.settle()
        return [record for record, _ in self._entries.values()]

    def addresses(self) -> list[int]:
        storages = (ref() for _, ref in list(self._entries.values()))
        return [storage.data_ptr() for storage in storages if storage is not None]


_CLOCK: Iterator[int] = iter(time.time_ns, None)
