"""One call of a generated wrapper, buffer by buffer; and a list of wrappers."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from memfit.report.summary import Json
from memfit.report.terminal import clipped, printable
from memfit.sizes import format_size
from memfit.timeline.log import Category, Kind, Site
from memfit.timeline.timeline import Timeline

_KERNEL_WIDTH = 44


def summarise_call(timeline: Timeline, path: str, kind: str) -> Json:
    """Lifetimes are lines of the file: the one that makes a buffer, and the last it is alive at."""
    rows, sites, events = timeline.allocations, timeline.log.sites, timeline.log.events
    lines = np.array([_line(site) for site in sites])
    is_input = np.array([site.category is Category.INPUT for site in sites])
    marks = np.flatnonzero(np.isin(events["kind"], (Kind.ALLOCATE, Kind.BUFFER)))
    marks = marks[(lines[events["site"][marks]] > 0) & ~is_input[events["site"][marks]]]
    start = int(marks[0]) if len(marks) else len(events) - 1
    peak_tick = start + int(timeline.live_bytes[start:].argmax())

    def name_of(row: int) -> str | None:
        buffer = sites[rows["site"][row]].buffer
        return buffer and buffer.name

    successors = {int(before): row for row, before in enumerate(rows["follows"]) if before >= 0}
    buffers = []
    for row in np.argsort(rows["birth"], kind="stable").tolist():
        it = rows[row]
        site, birth, death = sites[it["site"]], int(it["birth"]), int(it["death"])
        if death <= start:
            continue
        last_mark = marks[max(np.searchsorted(marks, death) - 1, 0)] if len(marks) else 0
        role = "input" if is_input[it["site"]] else "buffer" if name_of(row) else "workspace"
        buffers.append(
            {
                "name": name_of(row),
                "role": "constant" if it["is_older"] else role,
                "shape": sites[it["shape"]].shape,
                "bytes": int(it["nbytes"]),
                "first_line": int(lines[it["site"]]) if birth >= start else None,
                "last_line": int(lines[events["site"][last_mark]]) if death < len(events) else None,
                "kernel": site.buffer and site.buffer.kernel,
                "reuses": name_of(it["follows"]) if it["follows"] >= 0 else None,
                "reused_by": name_of(successors[row]) if row in successors else None,
                "is_at_peak": birth <= peak_tick < death,
            }
        )
    peak = sites[events["site"][peak_tick]]
    return {
        "wrapper": path,
        "kind": kind,
        "device": timeline.name,
        "peak_bytes": int(timeline.live_bytes[peak_tick]),
        "peak_line": _line(peak) or None,
        "peak_kernel": peak.buffer and peak.buffer.kernel,
        "input_bytes": sum(it["bytes"] for it in buffers if it["role"] == "input"),
        "final_bytes": int(timeline.live_bytes[-1]),
        "ran_out": timeline.log.about.ran_out,
        "buffers": buffers,
    }


def _line(site: Site) -> int:
    frames = (frame for frame in reversed(site.stack) if frame.function == "call")
    return next((frame.line for frame in frames), 0) if site.buffer else 0


def describe_call(call: Json) -> str:
    peak, given, left = (format_size(call[f"{key}_bytes"]) for key in ("peak", "input", "final"))
    place = f", at line {call['peak_line']}" * bool(call["peak_line"])
    place += f" for {clipped(call['peak_kernel'] or '', _KERNEL_WIDTH)}" * bool(call["peak_kernel"])
    lines = [
        f"{call['wrapper']} ({call['kind']})",
        f"{call['device']}: peak {peak}{place}" + ", and then it ran out" * call["ran_out"],
        f"It starts with {given} of inputs, and ends with {left}.",
        "",
        *_table(
            [
                ("", "buffer", "size", "shape", "lines", "reuses", "kernel"),
                *map(_cells, call["buffers"]),
            ]
        ),
        "",
        "* is alive at the peak",
    ]
    return printable(lines)


def _cells(buffer: Json) -> tuple[str, ...]:
    return (
        "*" * buffer["is_at_peak"],
        buffer["name"] or f"({buffer['role']})",
        format_size(buffer["bytes"]),
        buffer["shape"] or "",
        f"{buffer['first_line'] or 'start'}-{buffer['last_line'] or 'end'}",
        buffer["reuses"] or "",
        _short(buffer["kernel"] or ""),
    )


def _short(kernel: str) -> str:
    """The end of a generated name is its number."""
    is_long = len(kernel) > _KERNEL_WIDTH
    return f"{kernel[: _KERNEL_WIDTH - 11]}...{kernel[-8:]}" if is_long else kernel


def describe_wrappers(listing: Json) -> str:
    def cells(it: Json) -> tuple[str, ...]:
        if it["modified"] is None:
            return it["graph"], "gone", "", "", "", it["path"]
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(it["modified"]))
        return (
            it["graph"],
            it["kind"],
            ",".join(it["devices"]),
            str(it["buffers"]),
            when,
            it["path"],
        )

    head = ("graph", "pass", "device", "buffers", "written", "file")
    return printable(list(_table([head, *map(cells, listing["wrappers"])])))


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        aligned = (
            cell.rjust(width) if title in ("size", "buffers") else cell.ljust(width)
            for cell, width, title in zip(row, widths, rows[0], strict=True)
        )
        yield "  ".join(aligned).rstrip()
