"""A chart's horizontal axis: the ticks at which something happens on one device."""

from typing import NamedTuple

import numpy as np

from memfit.timeline.log import Kind
from memfit.timeline.segments import is_of_segment
from memfit.timeline.timeline import Timeline


class Moments(NamedTuple):
    ticks: np.ndarray
    """For each moment, a tick that has its live and reserved bytes."""
    of_tick: np.ndarray
    """One longer than the log, so that it maps the deaths of what never dies."""


def moments_of(timeline: Timeline) -> Moments:
    events, rows = timeline.log.events, timeline.allocations
    is_moment = np.zeros(len(events) + 1, bool)
    is_moment[:-1] = is_of_segment(events) & (events["device"] == timeline.number)
    is_moment[timeline.steps.ends] = True
    is_moment[: timeline.history_tick + 1] = False  # These segments were there all at once.
    for ticks in (rows["birth"], rows["death"], [it.tick for it in timeline.failures], [0, -1]):
        is_moment[ticks] = True
    return Moments(np.flatnonzero(is_moment)[1:] - 1, np.cumsum(is_moment) - 1)


def sites_of(timeline: Timeline, moments: Moments) -> np.ndarray:
    """Where the program was at each moment: at its latest request, since a free has no site."""
    events = timeline.log.events
    is_request = np.isin(events["kind"], (Kind.ALLOCATE, Kind.BUFFER, Kind.FAILURE))
    requests = np.flatnonzero(is_request & (events["device"] == timeline.number))
    sites = np.zeros(len(moments.ticks), np.int32)
    latest = np.zeros(len(moments.ticks), np.int64)
    at = moments.of_tick[requests]
    is_first = np.diff(at, prepend=-1) > 0
    sites[at[is_first]], latest[at] = events["site"][requests[is_first]], at
    return sites[np.maximum.accumulate(latest)]


def highest_in_columns(values: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` equal stretches, the index of its highest value. No peak is lost."""
    starts = np.arange(count + 1) * len(values) // count
    stops = np.maximum(starts[1:], starts[:-1] + 1)
    return np.array([a + values[a:b].argmax() for a, b in zip(starts, stops, strict=False)])
