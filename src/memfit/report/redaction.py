"""Takes home folders out of a report that will be shared."""

import os
import re
from typing import Any

_NAME = r"[^/\\\s'\":,;=]+"
_HOMES = (
    r"(?:[a-z]:|/mnt/[a-z])[/\\]+users[/\\]+(?:[^/\\'\":]+(?=[/\\])|" + _NAME + ")",
    rf"(?:/{_NAME}){{0,6}}?/(?:home\d*|homes|users)/{_NAME}",
    r"(?<![\w.-])/root(?![^/\s'\"])",
)
_OWN_CACHE = re.compile(rf"(?<=torchinductor_){_NAME}")
"""Inductor names its folder after the user."""


def redacted(data: Any) -> Any:
    """A copy of JSON data, or of one string, with `~` for each home folder."""
    own = os.path.expanduser("~").rstrip("/\\")
    homes = [rf"{re.escape(own)}(?![^/\\\s'\"])"] * (len(own) > 1) + list(_HOMES)
    pattern = re.compile("|".join(homes), re.IGNORECASE)

    def cleaned(value: Any) -> Any:
        if isinstance(value, str):
            return _OWN_CACHE.sub("user", pattern.sub("~", value))
        if isinstance(value, dict):
            return {cleaned(key): cleaned(item) for key, item in value.items()}
        return list(map(cleaned, value)) if isinstance(value, list | tuple) else value

    return cleaned(data)
