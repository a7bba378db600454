"""What was seen of a run, in the order in which it happened.

A log holds evidence and no conclusions, so that it can be written as the run goes on: that a block
is a gradient, say, shows only some time after its allocation. An event's position is its *tick*.
"""

import enum
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

Phase = Literal["forward", "backward", "optimizer"]


class Category(enum.IntEnum):
    UNKNOWN = 0
    PARAMETER = 1
    BUFFER = 2
    GRADIENT = 3
    OPTIMIZER_STATE = 4
    INPUT = 5
    ACTIVATION = 6
    RECOMPUTED = 7
    TEMPORARY = 8
    AUTOGRAD_DETAIL = 9

    @property
    def key(self) -> str:
        return self.name.lower()


CATEGORY_BY_KEY = {category.key: category for category in Category}


class Kind(enum.IntEnum):
    ALLOCATE = 1
    """`detail` numbers the stream."""
    OLDER = 2
    """A block that has been there from the start. `detail` is `BOUND` if its size is only that."""
    FREE = 3
    """`detail` is `BRIEF`, `COLLECTED` or 0."""
    DECLARE = 4
    """The block is of the category `detail`, and belongs to the site's module."""
    READ = 5
    """An operator at the site reads the block."""
    ARGUMENT = 6
    """The block is passed to a model."""
    LEAF = 7
    """Autograd gives the block a gradient."""
    GRADIENT = 8
    """The block is the gradient of the latest `LEAF`."""
    FORWARD = 9
    """A model is called, or else autograd starts a new graph."""
    BACKWARD = 10
    """A backward pass starts."""
    OPTIMIZER = 11
    """An optimizer's step has ended."""
    FAILURE = 12
    """A request for `nbytes` fails. `address` holds the device's free bytes, or `UNTOLD`."""
    RESERVE = 13
    """The allocator takes memory from the device. `detail` numbers the stream, and may have
    `EXPANDABLE` and `SMALL_POOL` set. `address` is 0 where only the total is known."""
    RELEASE = 14
    HINT = 15
    """Like `DECLARE`, but only for a block that nothing else explains."""
    HELD = 16
    """A search of Python's objects finds a tensor on the block that has no autograd graph."""
    HISTORY = 17
    """The allocator's history starts. The segments before this were there already."""
    SHAPE = 18
    """The block holds a tensor of the site's shape."""
    BUFFER = 19
    """The block is the site's buffer of compiled code. `detail` is `REUSED` if it was another."""


BOUND = REUSED = 1
BRIEF = 1
"""Freed by the operator call that allocated it."""
COLLECTED = 2
"""Freed by the garbage collector."""
EXPANDABLE, SMALL_POOL, STREAM_BITS = 0x8000, 0x4000, 0x3FFF
UNTOLD = 2**64 - 1

EVENT = np.dtype(
    [
        ("time_ns", "<i8"),
        ("address", "<u8"),
        ("nbytes", "<i8"),
        ("site", "<i4"),
        ("kind", "u1"),
        ("device", "u1"),
        ("detail", "<u2"),
    ]
)

Row = tuple[int, int, int, int, int, int, int]


def devices_in(events: np.ndarray) -> list[int]:
    return np.flatnonzero(np.bincount(events["device"])).tolist()


def growth(events: np.ndarray, device: int) -> np.ndarray:
    """By how much the device's live bytes have grown at each event."""
    sign = (events["kind"] == Kind.ALLOCATE).astype(np.int8) - (events["kind"] == Kind.FREE)
    return np.cumsum(events["nbytes"] * (sign * (events["device"] == device)))


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Buffer(NamedTuple):
    """A place in code that Inductor generated."""

    graph: str
    """The name of a `CompiledGraph`, and the pass, as in "0/0 backward"."""
    name: str | None
    """None for a kernel's workspace."""
    kernel: str | None
    """The first that writes it."""


class Site(NamedTuple):
    """A place in a program. In the backward pass, stack and module are the forward operator's."""

    stack: tuple[Frame, ...] = ()
    """From the outermost call."""
    module: str | None = None
    operator: str | None = None
    node: str | None = None
    """The backward node that is running."""
    phase: Phase | None = None
    category: Category = Category.UNKNOWN
    """Of what is allocated here, until there is better evidence."""
    tracks_grad: bool = False
    shape: str | None = None
    """As in "float32[8, 128]"."""
    buffer: Buffer | None = None


@dataclass(frozen=True)
class Device:
    name: str
    capacity_bytes: int | None = None
    expandable_segments: bool | None = None
    max_split_bytes: int | None = None
    has_history: bool = True
    """Otherwise only the blocks at one moment are known."""
    has_blocks: bool = True
    """Otherwise only sums are known, and each stands in the log as one block."""
    is_relative: bool = False
    """What was there at the start is not known."""


@dataclass(frozen=True)
class About:
    source: Literal["memfit", "snapshot", "trace", "timeline"] = "memfit"
    command: str | None = None
    rank: int | None = None
    torch_version: str | None = None
    is_complete: bool = False
    ended_by: str | None = None
    """The class of the exception that ended the recording."""
    ran_out: bool = False
    """That exception came from the last failure."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class CompiledGraph:
    name: str
    """PyTorch's compile id, as its logs give it."""
    where: str | None = None
    """The function that it was captured from."""
    wrappers: tuple[str, ...] = ()
    """The files that Inductor generated for it."""
    aliasing: tuple[str, ...] = ()
    """Sentences on what it changes in place, and on what shares memory."""


@dataclass(frozen=True)
class FittedPlan:
    """The fields are those of `memfit.Plan`."""

    model: str
    device: str
    budget_bytes: int
    peak_bytes: int
    unfitted_bytes: int
    overhead: float
    least_overhead: float
    backend: str
    frontier: tuple[tuple[int, float], ...]
    recomputed: tuple[tuple[str, dict[str, int], float], ...]
    notes: tuple[str, ...] = ()
    aliasing: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Log:
    events: np.ndarray
    sites: list[Site]
    devices: dict[int, Device]
    """By the number that events use: 0 for the CPU, and 1 + n for cuda:n."""
    about: About = field(default_factory=About)
    graphs: tuple[CompiledGraph, ...] = ()
    plans: tuple[FittedPlan, ...] = ()
    """The latest of each fitted model."""


class Sites:
    """Numbers the distinct sites. The blank one is 0."""

    def __init__(self) -> None:
        self.all = [Site()]
        self._numbers = {Site(): 0}

    def number(self, site: Site) -> int:
        number = self._numbers.setdefault(site, len(self.all))
        if number == len(self.all):
            self.all.append(site)
        return number


def printable(text: str) -> str:
    """A path or an argument need not be valid Unicode, and a file's text must be."""
    return text if text.isascii() else text.encode(errors="replace").decode()
