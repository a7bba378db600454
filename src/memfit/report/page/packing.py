"""Columns of numbers as text that is small and quick to read. viewer/src/data/unpack.ts reads it.

The text is base64 of a zlib stream: the length of a JSON header, the header, and then each column
one byte plane after another, since bytes of equal weight compress far better side by side.
"""

import base64
import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np


def packed(tables: Mapping[str, Any], columns: Mapping[str, np.ndarray]) -> str:
    """No number may be negative. A column that never falls is stored as its rises."""
    layout, planes = [], []
    for name, column in columns.items():
        values = column.astype("<u8")
        is_rising = bool((values[1:] >= values[:-1]).all())
        if is_rising:
            values = np.diff(values, prepend=np.uint64(0))
        width = (int(values.max(initial=0)).bit_length() + 7) // 8
        layout.append({"name": name, "count": len(values), "width": width, "is_rising": is_rising})
        planes.append(values.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes())
    header = json.dumps({"tables": tables, "layout": layout}, separators=(",", ":")).encode()
    stream = zlib.compress(b"".join([struct.pack("<I", len(header)), header, *planes]), 4)
    return base64.b64encode(stream).decode()
