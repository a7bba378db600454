"""The CUDA allocator's history, as `torch.cuda.memory._snapshot()` gives it.

Sizes are those that were requested. A block dies when its free is requested, as it does for
`memory_allocated()`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from memfit.timeline.frames import evidence
from memfit.timeline.log import EVENT, UNTOLD, Frame, Kind, Site, Sites

_Row = tuple[int, int, int, int, int, int, int]
_RESERVING = {"segment_alloc": Kind.RESERVE, "segment_map": Kind.RESERVE}
_RESERVING |= {"segment_free": Kind.RELEASE, "segment_unmap": Kind.RELEASE}


class Window(NamedTuple):
    """One device's events in one snapshot."""

    before: np.ndarray
    """What must have been there when the history began."""
    during: np.ndarray
    after: np.ndarray
    """What the history misses, to judge by the blocks at its end."""


@dataclass
class _Known:
    blocks: dict[int, int] = field(default_factory=dict)
    awaiting: set[int] = field(default_factory=set)
    reserved_bytes: int = 0


class HistoryReader:
    """Reads a process's snapshots in turn, each with the history since the one before."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._devices: dict[int, _Known] = {}
        self._streams: dict[int, int] = {0: 0}
        self._is_first = True

    def read(self, snapshot: Mapping[str, Any]) -> dict[int, Window]:
        """By the number that events use for the device."""
        traces = dict(enumerate(snapshot.get("device_traces", ())))
        segments = snapshot["segments"]
        indices = {index for index, trace in traces.items() if trace}
        indices |= {segment["device"] for segment in segments} | self._devices.keys()
        self._stack_sites: dict[tuple[int, ...], int] = {}
        windows = {
            1 + index: self._window(
                index, traces.get(index, ()), [it for it in segments if it["device"] == index]
            )
            for index in sorted(indices)
        }
        self._is_first = False
        return windows

    def _window(self, index: int, trace: Sequence[Any], segments: Sequence[Any]) -> Window:
        known, device = self._devices.setdefault(index, _Known()), 1 + index
        before: list[_Row] = []
        during = list(self._replay(known, device, trace, before if self._is_first else []))
        after: list[_Row] = []
        unseen, kind = (before, Kind.OLDER) if self._is_first else (after, Kind.ALLOCATE)

        final = {address: (nbytes, frames) for address, nbytes, frames in _live_blocks(segments)}
        for address in known.blocks.keys() - final.keys():
            after.append((0, address, known.blocks.pop(address), 0, Kind.FREE, device, 0))
        for address in sorted(final.keys() - known.blocks.keys()):
            known.blocks[address], frames = final[address]
            unseen.append((0, address, known.blocks[address], self._site(frames), kind, device, 0))
        if missing := sum(segment["total_size"] for segment in segments) - known.reserved_bytes:
            kind = Kind.RESERVE if missing > 0 else Kind.RELEASE
            unseen.insert(0, (0, 0, abs(missing), 0, kind, device, 0))
            known.reserved_bytes += missing
        return Window(*(np.array(rows, EVENT) for rows in (before, during, after)))

    def _replay(
        self, known: _Known, device: int, trace: Sequence[Any], older: list[_Row]
    ) -> Iterator[_Row]:
        blocks, awaiting, streams = known.blocks, known.awaiting, self._streams
        for entry in trace:
            action, address, nbytes = entry["action"], entry.get("addr", 0), entry["size"]
            time_ns = entry.get("time_us", 0) * 1000
            if action == "alloc":
                blocks[address] = nbytes
                site = self._site(entry.get("frames", ()))
                stream = streams.setdefault(entry.get("stream", 0), len(streams))
                yield time_ns, address, nbytes, site, Kind.ALLOCATE, device, stream
            elif action == "free_completed" and address in awaiting:
                awaiting.remove(address)
            elif action in ("free_requested", "free_completed"):
                if action == "free_requested":
                    awaiting.add(address)
                if address not in blocks:
                    older.append((0, address, nbytes, 0, Kind.OLDER, device, 0))
                freed_bytes = blocks.pop(address, nbytes * self._is_first)
                yield time_ns, address, freed_bytes, 0, Kind.FREE, device, 0
            elif kind := _RESERVING.get(action):
                known.reserved_bytes += nbytes if kind is Kind.RESERVE else -nbytes
                stream = streams.setdefault(entry.get("stream", 0), len(streams))
                yield time_ns, address, nbytes, 0, kind, device, stream
            elif action == "oom":
                site = self._site(entry.get("frames", ()))
                yield (
                    time_ns,
                    entry.get("device_free", UNTOLD),
                    nbytes,
                    site,
                    Kind.FAILURE,
                    device,
                    0,
                )

    def _site(self, frames: Sequence[Any]) -> int:
        """Within a snapshot, equal frames are one object."""
        key = tuple(map(id, frames))
        if key not in self._stack_sites:
            stack = tuple(Frame(it["filename"], it["line"], it["name"]) for it in reversed(frames))
            phase, category = evidence(stack)
            site = Site(stack, phase=phase, category=category)
            self._stack_sites[key] = self._sites.number(site)
        return self._stack_sites[key]


def _live_blocks(segments: Sequence[Any]) -> Iterator[tuple[int, int, Sequence[Any]]]:
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                nbytes = block.get("requested_size", block["size"])
                yield address, nbytes, block.get("frames", ())
            address += block["size"]
