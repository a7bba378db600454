"""Arguments that several verbs take."""

from pathlib import Path
from typing import Annotated

import typer

File = Annotated[
    Path,
    typer.Argument(
        readable=False,
        help="A recording, CUDA snapshot, profiler trace or timeline, or a folder of ranks.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DeviceName = Annotated[
    str | None,
    typer.Option("--device", help="As `memfit show` names it.", show_default="the fullest GPU"),
]
