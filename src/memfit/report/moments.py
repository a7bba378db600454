"""A chart's horizontal axis: the ticks at which something happens on one device."""

from typing import NamedTuple

import numpy as np

from memfit.timeline.log import Kind
from memfit.timeline.segments import is_of_segment
from memfit.timeline.timeline import Timeline

_LEAST_SHARE_OF_MEAN = 0.1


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


def traffic_edges(live_bytes: np.ndarray) -> np.ndarray:
    """Where each moment starts, from 0 to 1, and where the last ends.

    A moment is as wide as the bytes that come or go at its two ends, and never of no width.
    """
    moved = np.abs(np.diff(live_bytes, prepend=live_bytes[0], append=live_bytes[-1])).astype(float)
    widths = moved[:-1] + moved[1:]
    edges = np.append(0, np.cumsum(widths + (_LEAST_SHARE_OF_MEAN * widths.mean() or 1)))
    return edges / edges[-1]


def highest_in_columns(values: np.ndarray, edges: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` columns, the highest moment that reaches into it. No peak is lost."""
    bounds = np.linspace(0, 1, count + 1)
    starts, stops = np.searchsorted(edges, bounds[:-1], "right") - 1, edges.searchsorted(bounds[1:])
    return np.array([a + values[a:b].argmax() for a, b in zip(starts, stops, strict=True)])
