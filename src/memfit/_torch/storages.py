"""Keeps a record for each storage for as long as the storage lives."""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

Record = TypeVar("Record")


class _Entry(weakref.ref[torch.UntypedStorage]):
    """A weak reference that can still be a key when its storage has died."""

    __slots__ = ("key", "record")
    __hash__ = object.__hash__
    key: int
    record: Any


class LiveStorages(Generic[Record]):
    """Maps live storages to records. It keeps no storage alive, and no storage keeps it alive.

    A storage's death only queues a note, without running Python code, since a Ctrl-C that arrived
    inside a weak reference's callback would be lost. `on_free` gets the record and the time of
    death in nanoseconds when the notes are read, which every method does first.
    """

    def __init__(self, on_free: Callable[[Record, int], None]) -> None:
        self._on_free = on_free
        self._entries: dict[int, _Entry] = {}
        self._deaths = defaultdict[_Entry, int](time.time_ns)
        self._note_death = self._deaths.__getitem__

    def settle(self) -> None:
        for entry in list(self._deaths):
            if (time_ns := self._deaths.pop(entry, None)) is not None:
                del self._entries[entry.key]
                self._on_free(entry.record, time_ns)

    def get(self, owner: Any) -> Record | None:
        """`owner` is a tensor or a storage."""
        if self._deaths:
            self.settle()
        storage = owner if type(owner) is torch.UntypedStorage else owner.untyped_storage()
        entry = self._entries.get(storage._cdata)
        return None if entry is None else entry.record

    def add(self, owner: Any, record: Record) -> Record:
        if self._deaths:
            self.settle()
        storage = owner if type(owner) is torch.UntypedStorage else owner.untyped_storage()
        entry = _Entry(storage, self._note_death)
        entry.key, entry.record = storage._cdata, record
        self._entries[entry.key] = entry
        return record

    def records(self) -> list[Record]:
        self.settle()
        return [entry.record for entry in self._entries.values()]

    def addresses(self) -> list[int]:
        storages = (entry() for entry in list(self._entries.values()))
        return [storage.data_ptr() for storage in storages if storage is not None]
