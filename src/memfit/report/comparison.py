"""Two runs' peaks side by side."""

from memfit.report.summary import Json
from memfit.report.terminal import WIDTH, clipped, printable
from memfit.sizes import format_size
from memfit.timeline.diff import GROUPINGS, changes_at_peak
from memfit.timeline.timeline import Timeline

_ROWS = 8
_NAME_WIDTH = WIDTH - 3 * 13


def compare(before: Timeline, after: Timeline) -> Json:
    def side(timeline: Timeline) -> Json:
        reserved = timeline.reserved_bytes
        return {
            "device": timeline.name,
            "peak_bytes": timeline.peak_bytes,
            "peak_reserved_bytes": None if reserved is None else int(reserved.max()),
        }

    groups = {
        f"by_{grouping}": [
            it._asdict() | {"change_bytes": it.after_bytes - it.before_bytes} for it in changes
        ]
        for grouping, changes in changes_at_peak(before, after).items()
    }
    change_bytes = after.peak_bytes - before.peak_bytes
    return {"before": side(before), "after": side(after), "change_bytes": change_bytes} | groups


def describe_comparison(result: Json) -> str:
    before, after = result["before"], result["after"]
    lines = [f"{'':{_NAME_WIDTH}}{'before':>13}{'after':>13}{'change':>13}"]
    devices = " and ".join(dict.fromkeys((before["device"], after["device"])))
    lines.append(_row(f"Peak on {devices}", before["peak_bytes"], after["peak_bytes"]))
    if before["peak_reserved_bytes"] and after["peak_reserved_bytes"]:
        lines.append(_row("Reserved", before["peak_reserved_bytes"], after["peak_reserved_bytes"]))
    for grouping in GROUPINGS:
        changed = [it for it in result[f"by_{grouping}"] if it["change_bytes"]]
        if any(it["name"] for it in changed):
            lines += ["", f"By {grouping}"]
            for it in changed[:_ROWS]:
                name = clipped(it["name"] or "(not known)", _NAME_WIDTH - 2, from_left=True)
                lines.append(_row(f"  {name}", it["before_bytes"], it["after_bytes"]))
            if rest := changed[_ROWS:]:
                sums = (sum(it[key] for it in rest) for key in ("before_bytes", "after_bytes"))
                lines.append(_row(f"  {len(rest)} more", *sums))
    return printable(lines)


def _row(name: str, before_bytes: int, after_bytes: int) -> str:
    change = "+" * (after_bytes > before_bytes) + format_size(after_bytes - before_bytes)
    sizes = f"{format_size(before_bytes):>13}{format_size(after_bytes):>13}{change:>13}"
    return f"{clipped(name, _NAME_WIDTH):{_NAME_WIDTH}}{sizes}"
