"""A recording, as its user sees it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from memfit.files import replacing
from memfit.formats import memfit_file
from memfit.formats.detect import read_log
from memfit.report.summary import summarise
from memfit.report.text import describe
from memfit.timeline.frames import model_line
from memfit.timeline.log import Category, Frame, Log
from memfit.timeline.owners import operator_of
from memfit.timeline.timeline import Timeline, timelines_of


class Allocation(NamedTuple):
    """One storage. What is not known is None."""

    nbytes: int
    category: str
    birth_seconds: float | None
    """From the start of the recording. None if it is older."""
    death_seconds: float | None
    """None if it was alive at the end."""
    step: int | None
    phase: str | None
    operator: str | None
    module: str | None
    where: str | None
    stack: tuple[Frame, ...]
    is_bound: bool
    """Its storage could not be seen, and `nbytes` is the least that it can be."""


class Recording:
    """Comes from `memfit.record()` or `memfit.load()`. It prints as in `memfit show`."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._analysed: tuple[Log, list[Timeline]] | None = None

    @property
    def peak_bytes(self) -> int:
        """The most that was alive at once on the fullest GPU, or else on the CPU."""
        return next((timeline.peak_bytes for timeline in self._analyse()[1]), 0)

    def summary(self) -> dict[str, Any]:
        """What `memfit show --json` prints."""
        return summarise(*self._analyse())

    def allocations(self, device: object = None) -> Iterator[Allocation]:
        """Those of one device, by default that of `peak_bytes`, from the oldest."""
        timelines = {timeline.device.name: timeline for timeline in self._analyse()[1]}
        if device is not None and str(device) not in timelines:
            raise ValueError(f"Nothing was recorded on {device}, only on {list(timelines)}.")
        chosen = next(iter(timelines.values()), None) if device is None else timelines[str(device)]
        return _allocations(chosen) if chosen else iter(())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes a `.memfit` file, whole or not at all. Returns the file that it wrote.

        In a distributed job the rank is added to the file's name, unless the name has it.
        """
        file = Path(path).expanduser()
        with replacing(file) as opened:
            memfit_file.write(self._read(), opened)
        return file

    def __repr__(self) -> str:
        return describe(self.summary())

    def _read(self) -> Log:
        return self._log

    def _analyse(self) -> tuple[Log, list[Timeline]]:
        if self._analysed is None:
            log = self._read()
            self._analysed = log, timelines_of(log)
        return self._analysed


def load(path: str | os.PathLike[str]) -> Recording:
    """Opens a recording. No code from the file is run, and PyTorch is not needed."""
    return Recording(read_log(Path(path).expanduser()))


def _allocations(timeline: Timeline) -> Iterator[Allocation]:
    rows = timeline.allocations[timeline.allocations["birth"].argsort(kind="stable")]
    sites, seconds = timeline.log.sites, timeline.log.events["time_ns"] / 1e9
    columns = ["nbytes", "category", "birth", "death", "site", "owner", "is_older", "is_bound"]
    steps = timeline.steps.at(rows["birth"]).tolist()
    for row, step in zip(rows[columns].tolist(), steps, strict=True):
        nbytes, category, birth, death, number, owner, is_older, is_bound = row
        site = sites[number]
        yield Allocation(
            nbytes=nbytes,
            category=Category(category).key,
            birth_seconds=None if is_older else float(seconds[birth]),
            death_seconds=float(seconds[death]) if death < len(seconds) else None,
            step=None if is_older else step or None,
            phase=site.phase,
            operator=operator_of(site),
            module=sites[owner].module,
            where=model_line(site.stack),
            stack=site.stack,
            is_bound=is_bound,
        )
