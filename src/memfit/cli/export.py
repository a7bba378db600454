"""`memfit export`: a file in another tool's format."""

import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from memfit.cli.files import bad_input, read
from memfit.cli.options import DeviceName, File
from memfit.errors import UsageError
from memfit.files import check_writable

Format = enum.StrEnum("Format", ["snapshot", "trace", "timeline", "raw", "csv", "memfit"])


def export(
    file: File,
    out: Annotated[
        Path,
        typer.Option(
            "--out",
            "-o",
            help="NAME.pickle, .json, .timeline.json, .raw.json, .csv or .memfit; .gz may follow.",
        ),
    ],
    kind: Annotated[
        Format | None, typer.Option("--format", show_default="by the name's ending")
    ] = None,
    device: DeviceName = None,
) -> None:
    """Write a CUDA snapshot, a Chrome trace, the profiler's timeline, or CSV."""
    from memfit.formats import export as exports
    from memfit.timeline.timeline import timelines_of

    if kind is None and out.suffix.lower() in (".html", ".svg"):
        raise UsageError(f"Pages and pictures come from: memfit report {file} -o {out}")
    with bad_input():
        chosen = kind or exports.format_for(out)
        if out.exists() and file.exists() and out.samefile(file):
            raise UsageError(f"-o {out} would overwrite the file that is read. Name another.")
        check_writable(out)
    timelines = timelines_of(read(file))
    with bad_input():
        written = exports.export(timelines, device, chosen, out)
    hint = " Choose another with --device." * (device is None and len(written) < len(timelines))
    print(f"memfit: wrote {', '.join(written)} to {out}.{hint}", file=sys.stderr)
