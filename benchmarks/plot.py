"""Measured peak against measured time, one panel a model."""

import math

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 440, 270, 56, 34, 44
_SERIES = {
    "memfit": ("#0072b2", "memfit"),
    "blocks": ("#d55e00", "checkpoint each block"),
    "half": ("#e69f00", "every second block"),
    "selective": ("#cc79a7", "selective"),
    "ratio": ("#009e73", "activation_memory_budget"),
    "plain": ("#555555", "plain"),
}


def frontiers_svg(panels):
    """`panels` holds, by model and then by series, pairs of bytes and a multiple of plain time."""
    height = 40 + _HEIGHT * math.ceil(len(panels) / 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _WIDTH} {height}" role="img" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#374151">',
        f'<rect width="{2 * _WIDTH}" height="{height}" fill="#fff"/>',
    ]
    left = _LEFT
    for name, (_, label) in _SERIES.items():
        parts += [_mark(name, left, 18), f'<text x="{left + 10}" y="22">{label}</text>']
        left += 40 + 6.6 * len(label)
    for number, (model, curves) in enumerate(panels.items()):
        parts.append(
            f'<g transform="translate({number % 2 * _WIDTH} {40 + number // 2 * _HEIGHT})">'
        )
        parts += [*_panel(model, curves), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _mark(name, x, y):
    colour = _SERIES[name][0]
    if name == "memfit":
        return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>'
    return f'<rect x="{x - 4.5:.1f}" y="{y - 4.5:.1f}" width="9" height="9" fill="{colour}"/>'


def _panel(model, curves):
    points = [point for curve in curves.values() for point in curve]
    widest = 1.05 * max(nbytes for nbytes, _ in points) / 2**20
    low, high = min(0.9, *(t - 0.05 for _, t in points)), max(t + 0.08 for _, t in points)
    right, floor = _WIDTH - 16, _HEIGHT - _BOTTOM

    def x(mebibytes):
        return _LEFT + (right - _LEFT) * mebibytes / widest

    def y(time):
        return floor - (floor - _TOP) * (time - low) / (high - low)

    yield f'<text x="{_LEFT}" y="22" font-weight="600">{model}: time against the plain step</text>'
    for tick in range(0, int(widest) + 1, 10 ** int(math.log10(widest))):
        yield f'<path d="M{x(tick):.1f},{_TOP} V{floor}" stroke="#e5e7eb"/>'
        yield f'<text x="{x(tick):.1f}" y="{floor + 16}" text-anchor="middle">{tick}</text>'
    for tick in (k / 4 for k in range(math.ceil(4 * low), int(4 * high) + 1)):
        yield f'<path d="M{_LEFT},{y(tick):.1f} H{right}" stroke="#e5e7eb"/>'
        yield f'<text x="{_LEFT - 6}" y="{y(tick) + 4:.1f}" text-anchor="end">{tick:.2f}x</text>'
    yield f'<text x="{right}" y="{floor + 32}" text-anchor="end">peak (MiB)</text>'
    for name, curve in curves.items():
        places = [(x(nbytes / 2**20), y(time)) for nbytes, time in sorted(curve)]
        line = " ".join(f"{a:.1f},{b:.1f}" for a, b in places)
        yield f'<polyline points="{line}" fill="none" stroke="{_SERIES[name][0]}"/>'
        yield from (_mark(name, *place) for place in places)
