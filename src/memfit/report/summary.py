"""What a recording says, as plain data. docs/recording.md lists the keys."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from memfit.sizes import format_size
from memfit.timeline.frames import model_line
from memfit.timeline.leaks import Leak, find_leaks
from memfit.timeline.log import Category, Log, Site
from memfit.timeline.owners import by_category, operator_of, owners_of
from memfit.timeline.remedies import leak_advice, remedies_at
from memfit.timeline.steps import find_steps
from memfit.timeline.timeline import Failure, Timeline

Json = dict[str, Any]

_OWNERS = 20
_FAILURES_EXPLAINED = 8
"""The first ones, and also the last. Each takes a pass over all allocations."""
_COLUMNS = 68


def summarise(log: Log, timelines: Sequence[Timeline]) -> Json:
    about = log.about
    last_failure = max((it.tick for timeline in timelines for it in timeline.failures), default=-1)
    fatal_tick = last_failure if about.ran_out else -1
    return {
        "command": about.command,
        "rank": about.rank,
        "torch_version": about.torch_version,
        "is_complete": about.is_complete,
        "ended_by": about.ended_by,
        "seconds": int(log.events["time_ns"].max(initial=0)) / 1e9,
        "steps": (timelines[0].steps if timelines else find_steps(log)).count,
        "devices": {it.device.name: _device(it, fatal_tick) for it in timelines},
        "notes": [*about.notes, *_notes(log, timelines)],
    }


def _device(timeline: Timeline, fatal_tick: int) -> Json:
    rows, leaks, reserved = timeline.allocations, find_leaks(timeline), timeline.reserved_bytes
    peak = _moment(timeline, timeline.peak_tick, leaks)
    failures = timeline.failures
    explained = {failure.tick for failure in failures[:_FAILURES_EXPLAINED] + failures[-1:]}
    return {
        "peak_bytes": timeline.peak_bytes,
        "peak_reserved_bytes": None if reserved is None else int(reserved.max()),
        "capacity_bytes": timeline.device.capacity_bytes,
        "baseline_bytes": int(rows["nbytes"][rows["is_older"]].sum()),
        "final_bytes": int(timeline.live_bytes[-1]),
        "allocations": len(rows),
        "peak_place": _place(timeline, timeline.peak_tick),
        "at_peak": peak["by_category"],
        "most_by_category": {
            category.key: _most_bytes(timeline, rows[rows["category"] == category])
            for category in Category
        },
        "owners": peak["owners"],
        "remedies": peak["remedies"],
        "ooms": [
            _failure(timeline, failure, leaks if failure.tick in explained else None, fatal_tick)
            for failure in failures
        ],
        "leaks": [_leak(leak) for leak in leaks],
        "timeline": _sketch(timeline),
    }


def _most_bytes(timeline: Timeline, rows: np.ndarray) -> int:
    return int(timeline.curve(rows).max()) if len(rows) else 0


def _place(timeline: Timeline, tick: int) -> Json:
    site: Site = timeline.log.sites[timeline.log.events["site"][tick]]
    return {
        "step": timeline.step_at(tick),
        "phase": site.phase,
        "operator": operator_of(site),
        "module": site.module,
        "where": model_line(site.stack),
    }


def _moment(timeline: Timeline, tick: int, leaks: Sequence[Leak], requested_bytes: int = 0) -> Json:
    alive = timeline.alive_at(tick)
    owners = owners_of(alive, timeline.log.sites)[:_OWNERS]
    return {
        "by_category": {category.key: nbytes for category, nbytes in by_category(alive).items()},
        "owners": [
            {"bytes": owner.nbytes, "category": owner.category.key}
            | {key: getattr(owner, key) for key in ("module", "operator", "where", "allocations")}
            for owner in owners
        ],
        "remedies": [it._asdict() for it in remedies_at(timeline, tick, leaks, requested_bytes)],
    }


def _failure(
    timeline: Timeline, failure: Failure, leaks: Sequence[Leak] | None, fatal_tick: int
) -> Json:
    tick, reserved = failure.tick, timeline.reserved_bytes
    facts = {
        "requested_bytes": failure.requested_bytes,
        "live_bytes": int(timeline.live_bytes[tick]),
        "reserved_bytes": None if reserved is None else int(reserved[tick]),
        "free_bytes": failure.free_bytes,
        "was_caught": tick != fatal_tick if timeline.log.about.is_complete else None,
        **_place(timeline, tick),
    }
    if leaks is None:
        return facts | dict.fromkeys(("by_category", "owners", "remedies"))
    return facts | _moment(timeline, tick, leaks, failure.requested_bytes)


def _leak(leak: Leak) -> Json:
    return {
        "bytes_per_step": leak.bytes_per_step,
        "where": leak.where,
        "category": leak.owner.category.key,
        "module": leak.owner.module,
        "operator": leak.owner.operator,
        "held_by_cycle": leak.is_in_cycle,
        "held_by_graph": leak.is_in_graph,
        "advice": leak_advice(leak),
    }


def _sketch(timeline: Timeline) -> Json:
    """Each column covers as many bytes allocated and freed, and shows its highest value."""
    live = timeline.live_bytes
    moved = np.cumsum(np.abs(np.diff(live, prepend=live[0])))
    edges = np.linspace(0, moved[-1], _COLUMNS, endpoint=False)
    starts = np.maximum(np.searchsorted(moved, edges) - 1, 0)

    def columns(ticks: Sequence[int] | np.ndarray) -> list[int]:
        return np.unique(np.searchsorted(edges, moved[ticks], side="right") - 1).tolist()

    return {
        "live_bytes": np.maximum.reduceat(live, starts).tolist(),
        "step_ends": columns(timeline.steps.ends),
        "ooms": columns([failure.tick for failure in timeline.failures]),
    }


def _notes(log: Log, timelines: Sequence[Timeline]) -> Iterator[str]:
    if not log.about.is_complete:
        yield "the recording was not ended: it stops after its last whole step"
    for timeline in timelines:
        rows = timeline.allocations
        if bound_bytes := int(rows["nbytes"][rows["is_bound"]].sum()):
            yield f"{format_size(bound_bytes)} on {timeline.device.name} is only a lower bound"
