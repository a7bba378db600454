"""Byte counts as people write and read them."""

import re
from fractions import Fraction

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]?)(i?)(b?)\s*", re.IGNORECASE | re.ASCII)
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def parse_size(text: str) -> int:
    """Bytes in "8GiB" (powers of 1024), "8 gb" (powers of 1000) or "1.5G" (powers of 1024)."""
    match = _SIZE.fullmatch(text)
    if not match or (match[3] and not match[2]):
        hint = " Use a point for decimals, and no thousands separator." if "," in text else ""
        raise ValueError(f'{text!r} is not a size such as "8GiB", "8 GB" or "1.5G".{hint}')
    number, prefix, binary, suffix = match.groups()
    if not prefix and not suffix:
        raise ValueError(
            f'{text!r} has no unit. Write "{number}GiB", "{number}MiB" or "{number}B".'
        )
    base = 1000 if suffix and not binary else 1024
    power = " kmgt".index(prefix.lower() or " ")
    return int(Fraction(number) * base**power)


def format_size(count: float) -> str:
    power = 0
    while abs(count) >= 1024 ** (power + 1) and power < len(_UNITS) - 1:
        power += 1
    decimals = (0, 1, 1, 2, 2)[power]
    return f"{count / 1024**power:.{decimals}f} {_UNITS[power]}"
