"""Lines of text for a terminal that is 80 columns wide."""

import sys
import textwrap
from collections.abc import Sequence

WIDTH = 80


def wrapped(text: str, first: str = "", later: str | None = None) -> list[str]:
    later = f"{first}  " if later is None else later
    indents = {"initial_indent": first, "subsequent_indent": later}
    return textwrap.wrap(text, WIDTH, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def clipped(text: str, room: int, from_left: bool = False) -> str:
    if len(text) <= room:
        return text
    return f"...{text[3 - room :]}" if from_left else f"{text[: room - 3]}..."


def can_print(text: str) -> bool:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "replace").decode(encoding) == text


def printable(lines: Sequence[str]) -> str:
    """Names come from a file, and must neither steer the terminal nor fail to encode."""

    def cleaned(line: str) -> str:
        if line.isprintable() and can_print(line):
            return line
        return "".join(it if it.isprintable() and can_print(it) else "?" for it in line)

    return "\n".join(map(cleaned, lines))
