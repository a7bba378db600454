"""Turns what the probe saw of a place in the program into a `Site`."""

import enum
import itertools
from typing import Any, NamedTuple

import numpy as np

from memfit._torch.landmarks import WRAPPER_FILE
from memfit._torch.probe import Probe
from memfit.recorder.names import Names
from memfit.timeline.frames import is_in
from memfit.timeline.log import EVENT, Category, Frame, Phase, Site, Sites, printable

Stack = tuple[Frame, ...]


class _Flag(enum.IntEnum):
    IN_MODEL = 1
    TRACKS_GRAD = 2
    IN_BACKWARD = 4
    IN_OPTIMIZER = 8
    RECOMPUTING = 16
    TOOLING = 32


class _Origin(NamedTuple):
    """Where an operator of a fitted model was traced."""

    is_backward: bool
    modules: tuple[tuple[int, str], ...]
    lines: Stack


class Translator:
    def __init__(self, probe: Probe, names: Names, sites: Sites) -> None:
        self._probe, self._names, self._sites = probe, names, sites
        self._stacks: list[Stack] = [()]
        self._texts: list[str | None] = []
        self._origins: list[_Origin | None] = [None]
        self._numbers = np.zeros(0, np.int32)

    def take(self) -> np.ndarray:
        """The probe's new events, with the log's numbers for their sites."""
        raw_events, raw_sites, texts, links, origins = self._probe.take()
        self._texts += [text or None for text in texts]
        for parent, file, line, function in links:
            self._stacks.append(_extended(self._stacks[parent], Frame(file, line, function)))
        for is_backward, modules, lines in itertools.islice(origins, len(self._origins) - 1, None):
            self._origins.append(_Origin(is_backward, modules, tuple(map(Frame._make, lines))))
        if raw_sites:
            rows = np.frombuffer(raw_sites, np.int32).reshape(-1, 6).tolist()
            numbers = [self._sites.number(self._site(*row)) for row in rows]
            self._numbers = np.append(self._numbers, np.array(numbers, np.int32))
        events = np.frombuffer(raw_events, EVENT).copy()
        events["site"] = self._numbers[events["site"]]
        return events

    def _site(self, link: int, label: int, traced: int, op: int, node: int, flags: int) -> Site:
        stack, module, origin = self._stacks[link], self._names.texts[label], self._origins[traced]
        phase, category = _meaning(flags, stack, origin)
        if origin:
            stack += origin.lines
            module = self._traced_module(origin, module)
        tracks_grad = bool(flags & _Flag.TRACKS_GRAD or origin) and phase == "forward"
        return Site(stack, module, self._texts[op], self._texts[node], phase, category, tracks_grad)

    def _traced_module(self, origin: _Origin, caller: str | None) -> str | None:
        """One graph can serve every layer, and then names the layer that it was traced in."""
        names = (self._names.text_of(key) for key, _ in reversed(origin.modules))
        traced = next(filter(None, names), None)
        return (
            traced if traced and f"{traced}.".startswith(f"{caller}." if caller else "") else caller
        )


def _extended(stack: Stack, frame: Frame) -> Stack:
    if frame.file == WRAPPER_FILE and frame.function.endswith("_call_impl"):
        return stack
    if is_in(frame, "memfit/recorder/launch.py") or frame.file == "<frozen runpy>":
        return ()
    return (*stack, frame._replace(file=printable(frame.file)))


def _meaning(flags: int, stack: Stack, origin: Any) -> tuple[Phase | None, Category]:
    if flags & _Flag.IN_OPTIMIZER:
        return "optimizer", Category.TEMPORARY
    in_backward = flags & _Flag.IN_BACKWARD
    phase: Phase | None = None
    if in_backward or flags & (_Flag.IN_MODEL | _Flag.TRACKS_GRAD):
        phase = "backward" if in_backward else "forward"
    if flags & _Flag.TOOLING:
        return phase, Category.TEMPORARY
    if in_backward:
        is_again = not origin.is_backward if origin else flags & _Flag.RECOMPUTING
        return phase, Category.RECOMPUTED if is_again else Category.AUTOGRAD_DETAIL
    if stack and stack[-1].function == "_make_grads":
        return "backward", Category.AUTOGRAD_DETAIL
    if stack and is_in(stack[-1], "torch/nn/parallel/distributed.py"):  # Its buckets.
        return phase, Category.AUTOGRAD_DETAIL
    return phase, Category.ACTIVATION if phase else Category.UNKNOWN
