"""The planning problem and its answer.

A storage is an index into `Graph.storage_bytes`. Exactly one operator writes it, and it never
changes. A run of an operator reads the newest copy of each input, and a copy dies after the last
run that reads it. Views are not operators: a reader of a view reads the storage behind it.
"""

import enum
from dataclasses import dataclass


class Rerun(enum.IntEnum):
    FREELY = 0
    """A pure operator: it may be delayed, and run any number of times."""
    AFTER_FIRST = 1
    """Its first run keeps its place, as a random draw must; it may be replayed later."""
    NEVER = 2
    """It runs once, in its place."""


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    cost_seconds: float = 0.0
    workspace_bytes: int = 0
    """Held only while the operator runs."""
    rerun: Rerun = Rerun.FREELY
    overwrites: tuple[int, ...] = ()
    """Inputs, each the size of the first output, whose memory it takes if one dies here."""
    part: int = 0
    """The program that runs it. Only a first run that keeps its place may end a part's turn."""


@dataclass(frozen=True)
class Graph:
    """`operators` are in the order of a step without recomputation."""

    storage_bytes: tuple[int, ...]
    operators: tuple[Operator, ...]

    def __post_init__(self) -> None:
        written: set[int] = set()
        for op in self.operators:
            if not written.issuperset(op.inputs):
                raise ValueError(f"{op.name} reads a storage that no earlier operator writes")
            for storage in op.outputs:
                if storage in written or not 0 <= storage < len(self.storage_bytes):
                    raise ValueError(f"{op.name} writes storage {storage}: unknown, or not new")
                written.add(storage)
            for storage in op.overwrites:
                sizes = {self.storage_bytes[s] for s in (storage, *op.outputs[:1])}
                if storage not in op.inputs or not op.outputs or len(sizes) > 1:
                    raise ValueError(f"{op.name} can overwrite only an input of its output's size")

    @property
    def cost_seconds(self) -> float:
        return sum(op.cost_seconds for op in self.operators)

    def least_bytes(self, op: Operator) -> int:
        """What any schedule holds while this operator runs."""
        storages = {*op.inputs, *op.outputs[bool(op.overwrites) :]}
        return op.workspace_bytes + sum(self.storage_bytes[it] for it in storages)


@dataclass(frozen=True)
class Schedule:
    """Indices into `Graph.operators`, repeats included."""

    order: tuple[int, ...]
    peak_bytes: int
    extra_seconds: float
