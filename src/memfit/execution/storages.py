"""The storages that one step has made: which are alive, and which the program still holds."""

import weakref
from dataclasses import dataclass, field

import torch

from memfit._torch.storages import LiveStorages
from memfit._torch.tensors import base_of, is_plain
from memfit.device.lookup import backend_of, is_host
from memfit.scheduling.trace import Flow, Slot

_HOLDERS_BETWEEN_SWEEPS = 16


@dataclass(eq=False, slots=True)
class TrackedStorage:
    """A storage that the step has allocated. `born_at` and `held_until` are indices of calls."""

    nbytes: int
    born_at: int
    is_float: bool
    is_half: bool
    slot: int | None = None
    holders: dict[int, weakref.ref[torch.Tensor]] = field(default_factory=dict)
    """The program's own tensors on it. memfit holds aliases, which are not counted."""
    held_until: int = 0

    @property
    def is_held(self) -> bool:
        for ref in self.holders.values():  # noqa: SIM110 (a generator is slower)
            if ref() is not None:
                return True
        return False


class StorageTracker:
    """Follows the storages of one step through weak references.

    It numbers those that outlive their call as slots, and lists the tensors from outside the step
    that get a gradient. `scheduling.trace` explains both.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._backend = device, backend_of(device)
        self.now = 0
        """The index of the latest call."""
        self.slot_bytes = self._live_bytes = 0
        self.slots: list[TrackedStorage] = []
        self.outside: list[weakref.ref[torch.Tensor]] = []
        self.outside_bytes: list[int] = []
        self.saved_outside: set[int] = set()
        """The keys of the storages from outside the step that autograd has saved in eager code."""
        self._live = LiveStorages(self._freed)
        self.find, self.addresses = self._live.get, self._live.addresses
        self._outside_index: dict[int, int] = {}
        self._held: set[TrackedStorage] = set()
        """Those that the program has held at some time during the latest call."""

    @property
    def live_bytes(self) -> int:
        self._live.settle()
        return self._live_bytes

    @property
    def padding_bytes(self) -> int:
        """The part of `live_bytes` that allows for the allocator, and may not really be taken."""
        requested = self._backend.requested_bytes
        return sum(storage.nbytes - requested(storage.nbytes) for storage in self._live.records())

    @property
    def held_bytes(self) -> int:
        return sum(storage.nbytes for storage in self._held if storage.is_held)

    def start_call(self, index: int) -> None:
        self.now, self._held = index, {storage for storage in self._held if storage.is_held}
        for storage in self._held:
            storage.held_until = index

    def size(self, nbytes: int, device: torch.device) -> int:
        if device == self.device:
            return self._backend.block_bytes(nbytes)
        if not is_host(device):
            raise RuntimeError(
                f"The budget is for {self.device}, but the step also uses {device}. A fitted model "
                "must be on one device: fit the part on each device by itself."
            )
        return 0

    def add(self, tensor: torch.Tensor) -> TrackedStorage:
        """Counts the tensor's storage until it is freed."""
        if storage := self.find(tensor):
            return storage
        nbytes = self.size(tensor.untyped_storage().nbytes(), tensor.device)
        self._live_bytes += nbytes
        dtype = tensor.dtype
        is_float = dtype.is_floating_point or dtype.is_complex
        is_half = is_float and dtype.itemsize == 2
        storage = TrackedStorage(nbytes, self.now, is_float, is_half, None, {}, self.now)
        return self._live.add(tensor, storage)

    def _freed(self, storage: TrackedStorage, _: int) -> None:
        self._live_bytes -= storage.nbytes

    def hold(self, tensor: torch.Tensor) -> TrackedStorage | None:
        """Notes that the program has this tensor, if its storage is one of the step's."""
        storage = self.find(tensor)
        return storage and self._hold(storage, tensor)

    def add_held(self, tensor: torch.Tensor) -> TrackedStorage:
        return self._hold(self.add(tensor), tensor)

    def _hold(self, storage: TrackedStorage, tensor: torch.Tensor) -> TrackedStorage:
        if len(storage.holders) % _HOLDERS_BETWEEN_SWEEPS == _HOLDERS_BETWEEN_SWEEPS - 1:
            storage.holders = {k: ref for k, ref in storage.holders.items() if ref() is not None}
        storage.holders[id(tensor)], storage.held_until = weakref.ref(tensor), self.now
        self._held.add(storage)
        return storage

    def new_slot(self, storage: TrackedStorage) -> int:
        storage.slot = len(self.slots)
        self.slots.append(storage)
        self.slot_bytes += storage.nbytes
        return storage.slot

    def foreign_bytes(self, tensor: torch.Tensor) -> int:
        """Returns the size of a tensor's storage, or 0 if this tracker counts it already."""
        if not is_plain(tensor) or self.find(tensor):
            return 0
        return self.size(tensor.untyped_storage().nbytes(), tensor.device)

    def flow_to(self, tensor: torch.Tensor) -> Flow:
        """Says where a gradient for this tensor will go."""
        nbytes = self.size(tensor.numel() * tensor.itemsize, tensor.device)
        storage = self.find(tensor)
        if storage and storage.slot is not None:
            return Flow(storage.slot, nbytes == storage.nbytes)
        base = tensor if tensor.is_leaf else base_of(tensor)
        index = self._outside_index.get(id(base))
        if index is None or self.outside[index]() is not base:
            index = self._outside_index[id(base)] = len(self.outside)
            self.outside.append(weakref.ref(base))
            whole_bytes = (
                nbytes if base is tensor else self.size(base.numel() * base.itemsize, base.device)
            )
            self.outside_bytes.append(whole_bytes)
        return Flow(~index, nbytes == self.outside_bytes[index])

    def held_slots(self) -> frozenset[int]:
        return frozenset(number for number, storage in enumerate(self.slots) if storage.is_held)

    def slot_table(self) -> tuple[Slot, ...]:
        return tuple(
            Slot(s.nbytes, None if s.is_held else s.held_until, s.is_half) for s in self.slots
        )

    def seeds(self) -> frozenset[int]:
        """Guesses which slots `backward()` will start from."""
        held = [
            (number, tensor.numel())
            for number, storage in enumerate(self.slots)
            for ref in list(storage.holders.values())
            if (tensor := ref()) is not None and tensor.requires_grad
        ]
        return presumed_loss(held)


def presumed_loss(candidates: list[tuple[int, int]]) -> frozenset[int]:
    """Picks the scalars from pairs of a slot and an element count, or all if there are none."""
    scalars = frozenset(slot for slot, numel in candidates if numel == 1)
    return scalars or frozenset(slot for slot, _ in candidates)
