"""The intermediate representation: operators, and the storages that they use.

A value is one storage, numbered by its index in a list of `Value`s. One operator writes it. Views
are not operators here: an argument is a `Ref`, which names a value and says how it is viewed.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from memfit._torch.layout import Layout
from memfit.compiler.numbers import Varying
from memfit.planner.graph import Rerun

_ATOMS = frozenset([int, float, bool, str, type(None), torch.dtype])


class View(NamedTuple):
    """A call of a view operator, without the tensor that it is applied to."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor argument of an operator: a value, or a view of one.

    At run time each value is held as one tensor, which is called its base tensor here.
    """

    value: int
    layout: Layout
    offset_bytes: int = 0
    """Where the view starts, counted from the first element of the base tensor."""
    is_whole: bool = True
    """Whether it is the base tensor itself, so that no view has to be taken."""
    views: tuple[View, ...] = field(default=(), compare=False, repr=False)
    """The view operators that lead here from the base tensor. It is empty if they are unknown."""


class Value(NamedTuple):
    """A storage: the layout of the tensor that it was made for, and its size."""

    layout: Layout
    nbytes: int


@dataclass(frozen=True, eq=False)
class Op:
    """One call of an operator, with a `Ref` in the place of each tensor argument."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[int | None, ...]
    """The value for each leaf of the result, or None where the leaf is not a new tensor."""
    rerun: Rerun = Rerun.FREELY
    rng_device: torch.device | None = None
    """The device whose default generator it advances."""
    is_backward: bool = False
    modules: tuple[tuple[int, str], ...] = ()
    """The `id` and class name of each module that it runs in, outermost first."""
    lines: tuple[tuple[str, int, str], ...] = ()
    """The file, line and function of each frame that it was traced in, outermost first."""
    sequence: int | None = None
    """Autograd's sequence number, which a backward operator shares with its forward operator."""

    @property
    def place(self) -> dict[str, Any]:
        """The fields that say where it comes from. An operator added beside it copies them."""
        names = ("is_backward", "modules", "lines", "sequence")
        return {name: getattr(self, name) for name in names}

    @functools.cached_property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(leaves(Ref, (self.args, self.kwargs)))

    @functools.cached_property
    def has_varying_numbers(self) -> bool:
        return bool(leaves(Varying, (self.args, self.kwargs)))

    @property
    def is_replayed(self) -> bool:
        """Whether running it again takes something from its first run, such as random numbers."""
        return self.rng_device is not None or self.rerun is Rerun.AFTER_FIRST

    @functools.cached_property
    def reads(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(ref.value for ref in self.refs))

    @functools.cached_property
    def writes(self) -> tuple[int, ...]:
        return tuple(value for value in self.outputs if value is not None)


def leaves(kind: type, tree: Any) -> list[Any]:
    """Lists the instances of `kind` in nested lists, tuples and dicts."""
    found: list[Any] = []
    _collect(kind, tree if type(tree) is tuple else (tree,), found)
    return found


def _collect(kind: type, branches: Iterable[Any], found: list[Any]) -> None:
    for branch in branches:
        if type(branch) in _ATOMS:
            continue
        if isinstance(branch, kind):
            found.append(branch)
        elif isinstance(branch, (list, tuple)):
            _collect(kind, branch, found)
        elif isinstance(branch, dict):
            _collect(kind, branch.values(), found)


def mapped(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Copies nested lists, tuples and dicts, applying `function` to the instances of `kind`."""
    if type(tree) is tuple or isinstance(tree, list):
        copy = list(tree)
        for at, own in enumerate(tree):
            if type(own) is kind:
                copy[at] = function(own)
            elif type(own) not in _ATOMS:
                copy[at] = mapped(kind, function, own)
        return tuple(copy) if type(tree) is tuple else copy
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: mapped(kind, function, branch) for key, branch in tree.items()}
    return tree


def flat_results(result: Any) -> list[Any]:
    result = list(result.values()) if isinstance(result, dict) else result
    if not isinstance(result, (list, tuple)):
        return [result]
    return [leaf for branch in result for leaf in flat_results(branch)]


def needed_ops(ops: Sequence[Op], wanted: set[int], given: frozenset[int]) -> list[int]:
    """Returns, in order, the indices of the operators that compute `wanted` from `given`."""
    wanted = wanted - given
    needed = []
    for index in reversed(range(len(ops))):
        if not wanted.isdisjoint(ops[index].writes):
            needed.append(index)
            wanted.update(value for value in ops[index].reads if value not in given)
    return needed[::-1]
