"""Opens a file by what it holds, whatever it is called."""

from pathlib import Path

from memfit.errors import UnreadableFileError
from memfit.formats import memfit_file
from memfit.timeline.log import Log


def read_log(path: Path) -> Log:
    try:
        with path.open("rb") as file:
            start = file.peek(len(memfit_file.MAGIC))
            if start.startswith(memfit_file.MAGIC):
                return memfit_file.read(file)
            what = "is no recording" if start else "is empty"
            raise UnreadableFileError(f"{what}. `memfit run` and memfit.record() write them.")
    except UnreadableFileError as error:
        raise UnreadableFileError(f"{path} {error}") from None
