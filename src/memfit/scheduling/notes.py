"""Remarks that a plan carries for its user."""

import enum
from typing import NamedTuple


class NoteKind(enum.Enum):
    """What a note is about, so that callers can leave some kinds out."""

    CAPTURE = "how the step was cut into graphs and eager segments"
    GRAPH_BREAK = "where Dynamo ended a graph"
    UNPLANNED_FORWARD = "the latest forward pass ran before its step was known"
    UNMEASURED = "some workspace is an estimate"
    ALLOWANCE = "memory that is guessed at, or left out"
    COMPILATION = "what Inductor did"
    ALLOCATOR = "what the caching allocator will reserve"
    OFFLOADING = "what copies to the host cost, or would gain"


class Note(NamedTuple):
    """One line under a printed plan."""

    kind: NoteKind
    text: str
