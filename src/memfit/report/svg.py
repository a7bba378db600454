"""The frontier of peak against extra time, as one self-contained SVG."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from memfit.sizes import format_size

Point = tuple[int, float]

_WIDTH, _HEIGHT = 760, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 730, 72, 384
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #374151 }
.title { font-size: 17px; font-weight: 600; fill: #111827 }
.grid { stroke: #e5e7eb }
.frontier { fill: none; stroke: #2563eb; stroke-width: 1.5 }
.threshold { fill: #2563eb }
.budget { stroke: #b91c1c; stroke-width: 1.5; stroke-dasharray: 6 4 }
.chosen { fill: #f59e0b; stroke: #111827; stroke-width: 1.5 }
"""


@dataclass(frozen=True)
class _Axis:
    top: float
    start: int
    end: int

    def __call__(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / self.top, 1)

    def ticks(self, unit: float) -> Iterator[float]:
        """Round multiples of `unit`, about six of them."""
        rough = self.top / unit / 7
        power = 10 ** math.floor(math.log10(rough))
        step = unit * next(k * power for k in (1, 2, 5, 10) if k * power >= rough)
        return (k * step for k in range(int(self.top / step) + 1))


def frontier_svg(frontier: Sequence[Point], chosen: Point, budget_bytes: int) -> str:
    highest = max(peak for peak, _ in (*frontier, chosen))
    # A budget far above every peak would squeeze the curve, so it is drawn at the edge.
    drawn_budget = min(budget_bytes, 1.5 * highest)
    x = _Axis(1.05 * max(highest, drawn_budget, 1), _LEFT, _RIGHT)
    y = _Axis(1.08 * max(0.01, *(overhead for _, overhead in (*frontier, chosen))), _BOTTOM, _TOP)
    path = f"M{_RIGHT},{y(frontier[0][1])} H{x(frontier[0][0])}"
    path += "".join(f" V{y(overhead)} H{x(peak)}" for peak, overhead in frontier[1:])
    budget = f"budget {format_size(budget_bytes)}" + " →" * (drawn_budget < budget_bytes)
    summary = f"Chosen: {_label(chosen)}. Without recomputation: {format_size(frontier[0][0])}."
    parts = itertools.chain(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
            f'width="{_WIDTH}" height="{_HEIGHT}" role="img">',
            f"<style>{_STYLE}</style>",
            f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>',
            f'<text class="title" x="{_LEFT}" y="26">Peak memory against extra time</text>',
            f'<text x="{_LEFT}" y="46">{summary}</text>',
        ],
        _axes(x, y),
        [f'<path class="frontier" d="{path}"/>'],
        (_dot("threshold", 2, point, x, y) for point in frontier),
        [
            f'<path class="budget" d="M{x(drawn_budget)},{_TOP} V{_BOTTOM}"/>',
            _text(min(x(drawn_budget), _RIGHT - 40), _TOP - 6, budget, "middle"),
            _dot("chosen", 6, chosen, x, y),
            "</svg>\n",
        ],
    )
    return "\n".join(parts)


def _axes(x: _Axis, y: _Axis) -> Iterator[str]:
    power = min(int(math.log(x.top, 1024)), 4)
    unit, name = 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]
    for tick in x.ticks(unit):
        yield f'<path class="grid" d="M{x(tick)},{_TOP} V{_BOTTOM}"/>'
        yield _text(x(tick), _BOTTOM + 18, f"{tick / unit:g}", "middle")
    for tick in y.ticks(0.01):
        yield f'<path class="grid" d="M{_LEFT},{y(tick)} H{_RIGHT}"/>'
        yield _text(_LEFT - 8, y(tick) + 4, f"+{100 * tick:g}%", "end")
    yield _text((_LEFT + _RIGHT) / 2, _HEIGHT - 14, f"peak of the step ({name})", "middle")
    turned = f'transform="translate(16 {(_TOP + _BOTTOM) / 2}) rotate(-90)"'
    yield f'<text {turned} text-anchor="middle">predicted extra time</text>'


def _label(point: Point) -> str:
    return f"{format_size(point[0])} at {point[1]:+.1%}"


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'


def _dot(kind: str, radius: int, point: Point, x: _Axis, y: _Axis) -> str:
    place = f'cx="{x(point[0])}" cy="{y(point[1])}" r="{radius}"'
    return f'<circle class="{kind}" {place}><title>{_label(point)}</title></circle>'
