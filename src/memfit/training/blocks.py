"""Finds the blocks that a model repeats, such as its layers, from the structure of its modules."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from memfit.gc_utils import WeakList

_LISTS = nn.ModuleList, nn.ModuleDict
CONTAINERS = *_LISTS, nn.Sequential
_LEAST_REPEATS, _LEAST_MODULES = 4, 64
"""With fewer repeats, or fewer modules in them, tracing the whole model is quick enough."""


class Stack(NamedTuple):
    """The children of one container, most of which are alike.

    It holds them weakly: a module may store an activation, whose autograd graph holds the step.
    """

    root: weakref.ref[nn.Module]
    caller: weakref.ref[nn.Module]
    """The module whose `forward` calls them."""
    blocks: WeakList[nn.Module]
    others: WeakList[nn.Module]
    """The caller's other modules with weights, such as embeddings and a last norm."""


def stacks_in(roots: Sequence[nn.Module]) -> list[Stack]:
    """Finds the outermost stacks."""
    found = {blocks: (root, caller) for root in roots for caller, blocks in _repeats(root, None)}
    taken = {own for blocks, (_, caller) in found.items() for own in (caller, *blocks)}
    return [
        Stack(
            weakref.ref(root),
            weakref.ref(caller),
            WeakList(blocks),
            WeakList(_others(caller, taken)),
        )
        for blocks, (root, caller) in found.items()
    ]


def layers_in(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yields the members of the outermost `ModuleList`s and `Sequential`s that have parameters."""
    for module in modules:
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        for child in module.children():
            if is_list and not isinstance(child, nn.ModuleList):
                yield from [child] if list(child.parameters()) else []
            else:
                yield from layers_in([child])


def _others(module: nn.Module, taken: set[nn.Module]) -> Iterator[nn.Module]:
    for child in (child for child in module.children() if child not in taken):
        if isinstance(child, CONTAINERS) or not taken.isdisjoint(child.modules()):
            yield from _others(child, taken)
        elif any(True for _ in child.parameters()):
            yield child


def _repeats(
    module: nn.Module, caller: nn.Module | None
) -> Iterator[tuple[nn.Module, tuple[nn.Module, ...]]]:
    if not isinstance(module, _LISTS):
        caller = module
    children = tuple(module.children())
    is_container = isinstance(module, CONTAINERS)
    if caller is not None and is_container and _are_repeats(children):
        yield caller, children
        return
    for child in children:
        yield from _repeats(child, caller)


def _are_repeats(modules: Sequence[nn.Module]) -> bool:
    # A module without children, such as an activation, is too small to be captured by itself.
    if len(modules) < _LEAST_REPEATS or not all(any(True for _ in m.children()) for m in modules):
        return False
    counts = Counter(map(_structure, modules))
    spared = sum((count - 1) * len(kinds) for (kinds, _), count in counts.items())
    return len(modules) >= _LEAST_REPEATS * len(counts) / 2 and spared >= _LEAST_MODULES


def _structure(module: nn.Module) -> tuple[tuple[type, ...], object]:
    shapes = tuple(parameter.shape for parameter in module.parameters())
    return tuple(map(type, module.modules())), shapes
