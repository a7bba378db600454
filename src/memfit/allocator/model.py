"""Simulates PyTorch's CUDA caching allocator, with addresses and no real memory.

Each stream has a small and a large pool of segments, which are cut into blocks. A request takes the
smallest free block that is large enough, or else a new segment from the device. Cached memory is
given back only when the device refuses. Among equal blocks, older releases of PyTorch take the
lowest address, and recent ones the oldest segment. `roundup_power2_divisions` and
`garbage_collection_threshold` are not modelled.
"""

import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from memfit.timeline.log import EXPANDABLE, SMALL_POOL, STREAM_BITS
from memfit.timeline.segments import Segment

MIB = 2**20
GRANULE = 512
LARGEST_SMALL = MIB
SMALL_SEGMENT, LARGE_SEGMENT = 2 * MIB, 20 * MIB
_SHARES_A_SEGMENT = 10 * MIB
_ADDRESS_SPACE = LARGE_SEGMENT * 2**20
"""The virtual size of an expandable segment."""


@dataclass(frozen=True)
class Settings:
    capacity_bytes: int | None = None
    expandable_segments: bool = False
    max_split_bytes: int | None = None


def rounded(nbytes: int, unit: int = GRANULE) -> int:
    return max(-(-nbytes // unit), 1) * unit


def segment_bytes_for(nbytes: int) -> int:
    if nbytes <= LARGEST_SMALL:
        return SMALL_SEGMENT
    return LARGE_SEGMENT if nbytes < _SHARES_A_SEGMENT else rounded(nbytes, 2 * MIB)


@dataclass(slots=True, eq=False)
class Block:
    """A part of a segment, linked to its neighbours."""

    pool: "_Pool"
    address: int
    nbytes: int
    is_free: bool = True
    is_mapped: bool = True
    left: "Block | None" = None
    right: "Block | None" = None
    rank: int = 0
    """Its segment's place in the order that decides between equal blocks, before the address."""


@dataclass(eq=False)
class _Pool:
    """The free blocks of one stream and size class."""

    detail: int
    free: list[tuple[int, Any, Block]] = field(default_factory=list)
    """The free blocks, sorted by size, rank and address."""
    holes: list[tuple[int, Any, Block]] = field(default_factory=list)
    """The parts of expandable segments that have no memory behind them, by address."""

    def list_of(self, block: Block) -> tuple[list[tuple[int, Any, Block]], tuple[int, Any]]:
        if block.is_mapped:
            return self.free, (block.nbytes, (block.rank, block.address))
        return self.holes, (block.address, 0)

    def put(self, block: Block) -> None:
        blocks, key = self.list_of(block)
        blocks.insert(bisect.bisect_left(blocks, key), (*key, block))

    def take(self, block: Block) -> Block:
        blocks, key = self.list_of(block)
        at = bisect.bisect_left(blocks, key)
        while blocks[at][2] is not block:
            at += 1
        del blocks[at]
        return block


class Allocator:
    """The simulated allocator of one device."""

    def __init__(
        self, settings: Settings, first_address: int = 2**40, prefers_older: bool = False
    ) -> None:
        """`prefers_older` decides between equal blocks by the age of their segments."""
        self.settings, self._prefers_older = settings, prefers_older
        self.reserved_bytes = self.peak_reserved_bytes = self.retries = 0
        self.changes = 0
        """How often memory has been reserved or given back."""
        self.next_segment: Segment | None = None
        """Where the real device put the next segment. Addresses decide ties between blocks."""
        self.on_change: Callable[[bool, Segment], None] = lambda is_reserved, segment: None
        self._pools: dict[int, _Pool] = {}
        self._fresh_address = first_address
        self._max_split = settings.max_split_bytes or float("inf")

    def allocate(self, nbytes: int, stream: int = 0) -> Block | None:
        """Returns a block, or None where the real allocator would run out of memory."""
        nbytes = rounded(nbytes)
        pool = self._pool(stream | SMALL_POOL * (nbytes <= LARGEST_SMALL))
        block = self._cached(pool, nbytes) or self._from_device(pool, nbytes)
        if block is None and self._release_oversized(pool, nbytes):
            block = self._from_device(pool, nbytes)
        if block is None:
            self.retries += 1
            self.empty_cache()
            block = self._from_device(pool, nbytes)
        if block is None:
            return None
        block.is_free = False
        if self._is_worth_splitting(block, nbytes):
            pool.put(_cut(block, nbytes))
        return block

    def free(self, block: Block) -> None:
        block.is_free = True
        block.pool.put(_joined(block))

    def empty_cache(self) -> None:
        for pool in self._pools.values():
            for _, _, block in list(pool.free):
                if self.settings.expandable_segments:
                    self._unmap(block)
                elif not (block.left or block.right):
                    self._release(block)

    def restore(
        self, segments: Iterable[tuple[Segment, list[tuple[int, int]]]]
    ) -> dict[int, Block]:
        """Takes over real segments, each with the address and size of its live blocks, in order."""
        live: dict[int, Block] = {}
        ends: dict[_Pool, Block | None] = {}
        for segment, blocks in segments:
            pool = self._pool(segment.detail & (STREAM_BITS | SMALL_POOL))
            rest: Block | None = Block(pool, segment.address, segment.nbytes)
            assert rest is not None
            if self._prefers_older and not self.settings.expandable_segments:
                rest.rank = -segment.address  # No file has their ages. Addresses tend to fall.
            if self.settings.expandable_segments:
                self._attach(rest, ends.get(pool))
                ends[pool] = rest.right
            self._note(True, rest)
            for address, nbytes in blocks:
                if rest is None or address < rest.address:
                    continue
                if address > rest.address:
                    before, rest = rest, _cut(rest, address - rest.address)
                    pool.put(before)
                block = live[address] = rest
                block.is_free, nbytes = False, rounded(nbytes)
                rest = _cut(block, nbytes) if self._is_worth_splitting(block, nbytes) else None
            if rest:
                pool.put(rest)
        return live

    def _attach(self, block: Block, hole: Block | None) -> None:
        """Puts a restored block into its pool's address space, with a hole after it."""
        pool = block.pool
        if hole and hole.address < block.address:
            pool.take(hole).nbytes = block.address - hole.address
            hole.right, block.left = block, hole
            pool.put(hole)
        end = block.address + block.nbytes
        block.right = Block(pool, end, _ADDRESS_SPACE, is_mapped=False, left=block)
        pool.put(block.right)

    def _pool(self, detail: int) -> _Pool:
        if detail not in self._pools:
            self._pools[detail] = _Pool(detail | EXPANDABLE * self.settings.expandable_segments)
        return self._pools[detail]

    def _is_worth_splitting(self, block: Block, nbytes: int) -> bool:
        if block.pool.detail & (SMALL_POOL | EXPANDABLE):
            return block.nbytes - nbytes >= GRANULE
        return nbytes < self._max_split and block.nbytes - nbytes > LARGEST_SMALL

    def _cached(self, pool: _Pool, nbytes: int) -> Block | None:
        free = pool.free
        at = bisect.bisect_left(free, (nbytes,))
        if at == len(free):
            return None
        if pool.detail & EXPANDABLE:  # A block that can still grow counts as that large.
            while at + 1 < len(free) and _reach(free[at + 1][2]) < _reach(free[at][2]):
                at += 1
        too_large = self._max_split if nbytes < self._max_split else nbytes + LARGE_SEGMENT
        return free.pop(at)[2] if free[at][0] < too_large else None

    def _from_device(self, pool: _Pool, nbytes: int) -> Block | None:
        if pool.detail & EXPANDABLE:
            return self._expand(pool, nbytes)
        size, real = segment_bytes_for(nbytes), self.next_segment
        if not self._has_room(size):
            return None
        block = Block(
            pool, real.address if real and real.nbytes == size else self._place(size), size
        )
        block.rank = self.changes if self._prefers_older else 0
        self._note(True, block)
        return block

    def _expand(self, pool: _Pool, nbytes: int) -> Block | None:
        """Maps pages at the lowest place where free blocks and holes add up to enough."""
        starts = (it.left if it.left and it.left.is_free else it for _, _, it in pool.holes)
        block = next((it for it in starts if _free_run(it, nbytes) >= nbytes), None)
        if block is None:
            size, real = max(_ADDRESS_SPACE, rounded(nbytes, LARGE_SEGMENT)), self.next_segment
            address = real.address if real and not pool.holes else self._place(size)
            pool.put(block := Block(pool, address, size, is_mapped=False))
        while not block.is_mapped or block.nbytes < nbytes:
            hole = block.right if block.is_mapped else block
            assert hole is not None
            missing = nbytes - block.nbytes * block.is_mapped
            size = min(rounded(missing, _page_bytes(pool)), hole.nbytes)
            if not self._has_room(size):
                return None
            if pool.take(hole).nbytes > size:
                pool.put(_cut(hole, size))
            hole.is_mapped = True
            self._note(True, hole)
            pool.put(block := _joined(hole))
        return pool.take(block)

    def _unmap(self, block: Block) -> None:
        """Gives back the whole pages of a free block."""
        pool, page, first = block.pool, _page_bytes(block.pool), block
        while first.left and first.is_mapped:
            first = first.left
        lead = (first.address + first.nbytes * (not first.is_mapped) - block.address) % page
        size = (block.nbytes - lead) // page * page
        if size <= 0:
            return
        pool.take(block)
        if lead:
            before, block = block, _cut(block, lead)
            pool.put(before)
        if block.nbytes > size:
            pool.put(_cut(block, size))
        self._note(False, block)
        block.is_mapped = False
        pool.put(_joined(block))

    def _release_oversized(self, pool: _Pool, nbytes: int) -> bool:
        """Releases just enough blocks above the split size, each of which is a whole segment."""
        oversized = [it for size, _, it in pool.free if size >= self._max_split]
        oversized = [it for it in oversized if not (it.left or it.right)]
        wanted = max(nbytes, self._max_split)
        for block in [it for it in oversized if it.nbytes >= wanted][:1] or oversized[::-1]:
            self._release(block)
            if (wanted := wanted - block.nbytes) <= 0:
                return True
        return False

    def _release(self, block: Block) -> None:
        self._note(False, block.pool.take(block))

    def _has_room(self, nbytes: int) -> bool:
        capacity_bytes = self.settings.capacity_bytes
        return capacity_bytes is None or self.reserved_bytes + nbytes <= capacity_bytes

    def _place(self, nbytes: int) -> int:
        self._fresh_address += nbytes
        return self._fresh_address - nbytes

    def _note(self, is_reserved: bool, block: Block) -> None:
        self.changes += 1
        self.reserved_bytes += block.nbytes if is_reserved else -block.nbytes
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        self.on_change(is_reserved, Segment(block.address, block.nbytes, block.pool.detail))


def _page_bytes(pool: _Pool) -> int:
    return SMALL_SEGMENT if pool.detail & SMALL_POOL else LARGE_SEGMENT


def _reach(block: Block) -> int:
    right = block.right
    return block.nbytes + (right.nbytes if right and not right.is_mapped else 0)


def _free_run(block: Block | None, enough_bytes: int) -> int:
    total = 0
    while block and block.is_free and total < enough_bytes:
        total, block = total + block.nbytes, block.right
    return total


def _cut(block: Block, nbytes: int) -> Block:
    """Shortens a block that is in no list, and returns the rest, which is free."""
    address, rest_bytes, right = block.address + nbytes, block.nbytes - nbytes, block.right
    rest = Block(block.pool, address, rest_bytes, True, block.is_mapped, block, right, block.rank)
    if right:
        right.left = rest
    block.nbytes, block.right = nbytes, rest
    return rest


def _joined(block: Block) -> Block:
    """Merges a free block that is in no list with free neighbours of its own kind."""
    left, right = block.left, block.right
    if left and left.is_free and left.is_mapped == block.is_mapped:
        block.pool.take(left)
        block.address, block.left = left.address, left.left
        block.nbytes += left.nbytes
        if block.left:
            block.left.right = block
    if right and right.is_free and right.is_mapped == block.is_mapped:
        block.pool.take(right)
        block.nbytes, block.right = block.nbytes + right.nbytes, right.right
        if block.right:
            block.right.left = block
    return block
