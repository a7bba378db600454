"""Files from real GPUs. They are not the project's, so their tests skip where they are absent."""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("MEMFIT_SAMPLES", Path(__file__).parents[3] / "shared" / "samples"))
_INDEX = FOLDER / "expected.json"
EXPECTED = json.loads(_INDEX.read_text()) if _INDEX.exists() else {}


def named(*patterns):
    """Parameters for a test: the samples that match."""
    names = [name for name in EXPECTED if any(map(Path(name).match, patterns))]
    skip = pytest.mark.skip(reason="MEMFIT_SAMPLES names no folder of files from real GPUs")
    return names or [pytest.param(None, marks=skip)]
