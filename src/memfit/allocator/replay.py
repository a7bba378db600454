"""Replays a run's requests on the allocator model, under the run's own settings or others."""

import dataclasses
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memfit.allocator.model import Allocator, Block, Settings, rounded, segment_bytes_for
from memfit.timeline.log import Kind
from memfit.timeline.segments import Segment, contents, segment_ticks, segments_at
from memfit.timeline.timeline import Failure, Timeline

_LEAST_MATCHED = 0.9
_TRIED_TICKS = 50_000
_rules = weakref.WeakKeyDictionary[Timeline, bool]()


class Refusal(NamedTuple):
    """A request that the model could not serve."""

    tick: int
    requested_bytes: int
    live_bytes: int
    reserved_bytes: int


@dataclass(frozen=True, eq=False)
class Replay:
    """The outcome of a replay."""

    settings: Settings
    peak_reserved_bytes: int
    retries: int
    """How often the cache had to be emptied, which stalls a real device."""
    refusal: Refusal | None
    """The request at which the replay stopped, if one failed."""
    addresses: np.ndarray
    """The address that each allocation got, or 0 if the replay did not reach it."""
    segment_changes: list[tuple[int, bool, Segment]]
    """For each change: its tick, True if reserved or False if released, and the segment."""
    starts_as_recorded: bool
    """True if older blocks start at their recorded addresses, and False if they were packed anew.
    """


def settings_of(timeline: Timeline) -> Settings:
    """Returns the run's own settings. A failure shows the capacity that it really had."""
    device, reserved = timeline.device, timeline.reserved_bytes
    capacity_bytes = device.capacity_bytes if timeline.number else None
    if (failure := last_failure(timeline)) and reserved is not None:
        needed_bytes = segment_bytes_for(rounded(failure.requested_bytes))
        refused_bytes = int(reserved[failure.tick]) + needed_bytes - 1
        if failure.free_bytes is not None and failure.free_bytes < needed_bytes:
            capacity_bytes = int(reserved[failure.tick]) + failure.free_bytes
        elif capacity_bytes is None or capacity_bytes > refused_bytes:
            capacity_bytes = int(reserved.max())  # All that it is known to have given.
    return Settings(capacity_bytes, bool(device.expandable_segments), device.max_split_bytes)


def last_failure(timeline: Timeline) -> Failure | None:
    """Returns the last failure, unless the program is known to have recovered from it."""
    about = timeline.log.about
    has_coped = about.source == "memfit" and about.is_complete and not about.ran_out
    return timeline.failures[-1] if timeline.failures and not has_coped else None


def replay(
    timeline: Timeline,
    settings: Settings,
    last_tick: int | None = None,
    retries_failure: bool = True,
) -> Replay:
    """Replays up to `last_tick`.

    The last failed request is repeated, and freed at once if served.
    """
    failure = last_failure(timeline) if retries_failure else None
    player = _Player(timeline, settings, failure, _prefers_older(timeline))
    refusal = player.play(len(timeline.log.events) if last_tick is None else last_tick)
    allocator = player.allocator
    facts = allocator.peak_reserved_bytes, allocator.retries, refusal, player.addresses
    return Replay(settings, *facts, player.changes, player.starts_as_recorded)


def reason_to_doubt(timeline: Timeline, result: Replay | None = None) -> str | None:
    """Says so if the model does not reproduce the run's addresses under the run's own settings.

    A file that does not say where its segments lie cannot be checked. `result` saves a replay if
    it has those settings.
    """
    if not len(segment_ticks(timeline)):
        return None
    own = settings_of(timeline)
    if result is None or result.settings != own:
        result = replay(timeline, own)
    is_played = ~timeline.allocations["is_older"] & (result.addresses > 0)
    is_same = (result.addresses == timeline.allocations["address"])[is_played]
    if is_same.sum() >= _LEAST_MATCHED * len(is_same):
        return None
    return (
        f"under the run's own settings the model gets only {is_same.sum():,} of {len(is_same):,} "
        "addresses right, so the run had another allocator than CUDA's, or a setting that is not "
        "modelled"
    )


def allocator_like(timeline: Timeline, capacity_bytes: int) -> Allocator:
    """Returns an allocator with the segments and blocks that the timeline starts from."""
    settings = dataclasses.replace(settings_of(timeline), capacity_bytes=None)
    allocator = _Player(timeline, settings, None).allocator
    allocator.settings = dataclasses.replace(settings, capacity_bytes=capacity_bytes)
    return allocator


def _prefers_older(timeline: Timeline) -> bool:
    """No file says how its allocator chose between equal blocks, so both rules are tried."""
    if timeline not in _rules:
        recorded, matched = timeline.allocations["address"], []
        for prefers_older in (False, True) if len(segment_ticks(timeline)) else ():
            player = _Player(timeline, settings_of(timeline), None, prefers_older)
            player.play(timeline.history_tick + _TRIED_TICKS)
            matched.append((player.addresses == recorded).sum())
        _rules[timeline] = bool(matched and matched[1] > matched[0])
    return _rules[timeline]


class _Player:
    """Feeds one timeline's events to an `Allocator`."""

    def __init__(
        self,
        timeline: Timeline,
        settings: Settings,
        retried: Failure | None,
        prefers_older: bool = False,
    ) -> None:
        self._timeline, self._retried, self._tick = timeline, retried, 0
        self._segment_ticks = segment_ticks(timeline)
        highest = int(timeline.log.events["address"][self._segment_ticks].max(initial=0))
        first_address = rounded(highest + 2**44, 2**40) if highest else 2**40
        self.allocator = Allocator(settings, first_address, prefers_older)
        self.allocator.on_change = lambda grows, it: self.changes.append((self._tick, grows, it))
        self.changes: list[tuple[int, bool, Segment]] = []
        self.addresses = np.zeros(len(timeline.allocations), np.uint64)
        self._live: dict[int, Block] = {}
        own = dataclasses.replace(settings_of(timeline), capacity_bytes=settings.capacity_bytes)
        self._matches_recording = settings == own and len(self._segment_ticks) > 0
        self.starts_as_recorded = self._matches_recording and self._restore()

    def _restore(self) -> bool:
        timeline, rows = self._timeline, self._timeline.allocations
        older = np.flatnonzero(rows["is_older"])
        start = timeline.history_tick
        segments = segments_at(timeline, start - 1) or []
        capacity_bytes = self.allocator.settings.capacity_bytes
        if capacity_bytes is not None and sum(it.nbytes for it in segments) > capacity_bytes:
            self._matches_recording = False
            return False
        inside = (it[["address", "nbytes"]].tolist() for it in contents(segments, rows[older]))
        blocks = self.allocator.restore(zip(segments, inside, strict=True))
        for row, address in zip(older.tolist(), rows["address"][older].tolist(), strict=True):
            if address in blocks:
                self._live[row], self.addresses[row] = blocks.pop(address), address
        return True

    def play(self, last_tick: int) -> Refusal | None:
        allocator, live, rows = self.allocator, self._live, self._timeline.allocations
        ticks, indices, is_birth = self._timeline.changes()
        columns = (ticks, indices, is_birth, rows["nbytes"][indices], rows["stream"][indices])
        count = int(np.searchsorted(ticks, last_tick, "right"))
        others = self._other_events(last_tick)
        later = np.flatnonzero(rows["follows"] >= 0)
        successors = dict(zip(rows["follows"][later].tolist(), later.tolist(), strict=True))
        changes = zip(*(column[:count].tolist() for column in columns), strict=True)
        for tick, row, is_born, nbytes, stream in changes:
            while others and others[-1][0] <= tick:
                if refusal := self._play_other(*others.pop()):
                    return refusal
            self._tick = tick
            if not is_born and row in successors:
                live[successors[row]] = live.pop(row)
                self.addresses[successors[row]] = self.addresses[row]
            elif not is_born:
                allocator.free(live.pop(row))
            elif row not in live:
                block = allocator.allocate(nbytes, stream)
                if block is None:
                    return self._refusal(nbytes)
                live[row], self.addresses[row], allocator.next_segment = block, block.address, None
                self._matches_recording = (
                    self._matches_recording and block.address == rows["address"][row]
                )
        return next(filter(None, (self._play_other(*other) for other in reversed(others))), None)

    def _refusal(self, requested_bytes: int) -> Refusal:
        live_bytes = int(self._timeline.allocations["nbytes"][list(self._live)].sum())
        return Refusal(self._tick, requested_bytes, live_bytes, self.allocator.reserved_bytes)

    def _other_events(self, last_tick: int) -> list[tuple[int, int]]:
        """Returns the tick and kind of each segment event and failure, last first."""
        kinds, ticks = self._timeline.log.events["kind"], self._segment_ticks
        ticks = ticks[ticks >= self._timeline.history_tick]
        # A run of releases is the program emptying the cache, unless a failure has caused it.
        is_last_of_run = ~np.isin(kinds.take(ticks + 1, mode="clip"), (Kind.RELEASE, Kind.FAILURE))
        chosen = ticks[(kinds[ticks] == Kind.RESERVE) | is_last_of_run].tolist()
        chosen += [failure.tick for failure in self._timeline.failures]
        return sorted(
            ((tick, int(kinds[tick])) for tick in chosen if tick <= last_tick), reverse=True
        )

    def _play_other(self, tick: int, kind: int) -> Refusal | None:
        allocator, event, self._tick = self.allocator, self._timeline.log.events[tick], tick
        failure = self._retried
        if kind == Kind.RESERVE:
            if self._matches_recording and allocator.next_segment is None:
                allocator.next_segment = Segment(int(event["address"]), int(event["nbytes"]), 0)
        elif failure is None or tick != failure.tick:
            allocator.empty_cache()
        elif block := allocator.allocate(failure.requested_bytes):
            allocator.free(block)
        else:
            return self._refusal(failure.requested_bytes)
        return None
