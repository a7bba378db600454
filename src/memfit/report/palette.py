"""The colours of the terminal, the SVGs and the page."""

from memfit.timeline.log import Category

CATEGORY_COLOURS = {
    Category.PARAMETER: "#397ea7",
    Category.BUFFER: "#b2e4ff",
    Category.OPTIMIZER_STATE: "#673aba",
    Category.UNKNOWN: "#838383",
    Category.INPUT: "#dee085",
    Category.GRADIENT: "#43b888",
    Category.ACTIVATION: "#e78119",
    Category.RECOMPUTED: "#b32800",
    Category.AUTOGRAD_DETAIL: "#cb9db7",
    Category.TEMPORARY: "#7b6253",
}
"""From the bottom of a stack, where the longest-lived lie.

They serve on light and on dark, and any two stay apart for a reader who lacks one kind of cone.
"""

_INKS = {
    "paper": ("#ffffff", "#14171c"),
    "ink": ("#16191f", "#e8eaee"),
    "faint": ("#5b6371", "#9da6b4"),
    "rule": ("#e1e4e9", "#2d333d"),
    "alarm": ("#c2183c", "#ff8095"),
}


def css_inks(is_dark: bool) -> str:
    """Declarations of CSS variables."""
    return "".join(f"--{name}:{pair[is_dark]};" for name, pair in _INKS.items())
