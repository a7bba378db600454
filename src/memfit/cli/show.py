"""`memfit show`: what a recording says."""

import json
from pathlib import Path
from typing import Annotated

import typer

from memfit.errors import UsageError


def show(
    file: Annotated[Path, typer.Argument(help="A recording.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the peak and its owners, out-of-memory events, leaks, and what to do next."""
    from memfit.recording import load

    try:
        recording = load(file)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    print(json.dumps(recording.summary(), indent=2) if as_json else recording)
