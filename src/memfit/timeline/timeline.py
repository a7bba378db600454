"""One device's allocations, as columns."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memfit.timeline.blocks import Blocks, match
from memfit.timeline.categories import judge
from memfit.timeline.log import BOUND, COLLECTED, UNTOLD, Category, Device, Kind, Log, Site
from memfit.timeline.steps import Steps, find_steps

ALLOCATION = np.dtype(
    [
        ("birth", "i8"),
        ("death", "i8"),
        ("nbytes", "i8"),
        ("address", "u8"),
        ("site", "i4"),
        ("owner", "i4"),
        ("category", "u1"),
        ("is_older", "?"),
        ("is_bound", "?"),
        ("was_collected", "?"),
        ("is_held_by_graph", "?"),
    ]
)
"""An allocation is alive at the ticks from `birth` up to, and not at, `death`."""


class Failure(NamedTuple):
    tick: int
    requested_bytes: int
    free_bytes: int | None
    site: Site


@dataclass(frozen=True, eq=False)
class Timeline:
    log: Log
    number: int
    steps: Steps
    allocations: np.ndarray

    @property
    def device(self) -> Device:
        return self.log.devices[self.number]

    @functools.cached_property
    def live_bytes(self) -> np.ndarray:
        """At each tick."""
        return self.curve(self.allocations)

    @functools.cached_property
    def reserved_bytes(self) -> np.ndarray | None:
        events = self.log.events
        sign = (events["kind"] == Kind.RESERVE).astype(np.int8) - (events["kind"] == Kind.RELEASE)
        sign *= events["device"] == self.number
        return np.cumsum(events["nbytes"] * sign) if sign.any() else None

    @property
    def peak_tick(self) -> int:
        return int(self.live_bytes.argmax())

    @property
    def peak_bytes(self) -> int:
        return int(self.live_bytes.max())

    @functools.cached_property
    def failures(self) -> list[Failure]:
        events = self.log.events
        ticks = np.flatnonzero((events["kind"] == Kind.FAILURE) & (events["device"] == self.number))
        columns = (events[name][ticks].tolist() for name in ("nbytes", "address", "site"))
        return [
            Failure(tick, nbytes, None if free == UNTOLD else free, self.log.sites[site])
            for tick, nbytes, free, site in zip(ticks.tolist(), *columns, strict=True)
        ]

    def curve(self, allocations: np.ndarray) -> np.ndarray:
        """The bytes of these allocations at each tick."""
        changes = np.zeros(len(self.log.events) + 1, np.int64)
        np.add.at(changes, allocations["birth"], allocations["nbytes"])
        np.subtract.at(changes, allocations["death"], allocations["nbytes"])
        return np.cumsum(changes[:-1])

    def alive_at(self, tick: int) -> np.ndarray:
        every = self.allocations
        return every[(every["birth"] <= tick) & (tick < every["death"])]

    def step_at(self, tick: int) -> int | None:
        return int(self.steps.at(tick)) or None


def timelines_of(log: Log) -> list[Timeline]:
    """Those of the devices that were used: accelerators first, and by their peak."""
    steps = find_steps(log)
    every = [Timeline(log, number, steps, _allocations(log, number)) for number in log.devices]
    used = [timeline for timeline in every if len(timeline.allocations) or timeline.failures]
    return sorted(used, key=lambda timeline: (not timeline.number, -timeline.peak_bytes))


def _allocations(log: Log, device: int) -> np.ndarray:
    blocks = match(log.events, device)
    opening, verdict = log.events[blocks.opened], judge(log, blocks)
    rows = np.zeros(len(opening), ALLOCATION)
    for name in ("nbytes", "address", "site"):
        rows[name] = opening[name]
    rows["category"], rows["owner"] = verdict.category, verdict.owner
    rows["is_older"] = opening["kind"] == Kind.OLDER
    rows["is_bound"] = rows["is_older"] & (opening["detail"] == BOUND)
    rows["birth"], rows["death"] = np.where(rows["is_older"], 0, blocks.opened), blocks.closed
    by_collector = (log.events["kind"] == Kind.FREE) & (log.events["detail"] == COLLECTED)
    rows["was_collected"] = _named_by(by_collector, blocks)
    rows["is_held_by_graph"] = _held_by_graph(log, blocks, rows["site"])

    reused = np.flatnonzero(verdict.gradient_since >= 0)
    if not len(reused):
        return rows
    first_life = rows[reused]
    first_life["category"], first_life["owner"] = Category.ACTIVATION, first_life["site"]
    first_life["death"] = rows["birth"][reused] = verdict.gradient_since[reused]
    return np.concatenate([rows, first_life])


def _named_by(is_chosen: np.ndarray, blocks: Blocks) -> np.ndarray:
    is_named = np.zeros(len(blocks.opened) + 1, bool)
    is_named[blocks.of_event[is_chosen]] = True
    return is_named[:-1]


def _held_by_graph(log: Log, blocks: Blocks, sites: np.ndarray) -> np.ndarray:
    """Made under autograd, and alive at a search that found no detached tensor on it."""
    is_held = log.events["kind"] == Kind.HELD
    searches = np.flatnonzero(is_held)
    was_there = np.searchsorted(searches, blocks.opened) < np.searchsorted(searches, blocks.closed)
    in_forward = np.array([site.tracks_grad for site in log.sites])[sites]
    return was_there & in_forward & ~_named_by(is_held, blocks)
