"""Shortens a deep stack of blocks to a few, one sample of which stands for those left out.

Tracing and planning then take as long for 80 layers as for 3. `repeats` adds back what the missing
blocks would hold. This assumes that the code around the blocks treats the later ones as it does the
first few.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from memfit.errors import CannotPlanError
from memfit.forecast.fakes import restored
from memfit.training.blocks import CONTAINERS, Stack, stacks_in

_LONGEST_PERIOD = 8
_LEAST_LEFT_OUT = 8
"""With fewer blocks to leave out, the whole stack is quick enough."""
_SETTINGS = bool, int, float, str, type(None)


class NotRepeatedError(CannotPlanError):
    """The blocks of a shortened stack did not run as copies of each other."""


@dataclass(frozen=True, eq=False)
class Cut:
    """A stack of which only the first blocks run."""

    stack: Stack
    blocks: Sequence[nn.Module]
    kept: int
    sample: range
    """One period of the stack's pattern. At least one kept block lies on each side of it."""

    @property
    def copies(self) -> int:
        """How many more times the whole stack runs the sample."""
        return (len(self.blocks) - self.kept) // len(self.sample)

    def twins(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs each parameter that is left out with the one in the sample that stands for it."""
        for number in range(self.kept, len(self.blocks)):
            twin = self.blocks[self.sample[(number - self.sample.start) % len(self.sample)]]
            yield from zip(self.blocks[number].parameters(), twin.parameters(), strict=True)


def cuts_of(modules: Sequence[nn.Module]) -> tuple[Cut, ...]:
    cuts = []
    for stack in stacks_in(modules):
        kinds = _kinds(blocks := list(stack.blocks))
        options = (_cut(stack, blocks, kinds, period + 1) for period in range(_LONGEST_PERIOD))
        cuts.append(min(options, key=lambda cut: cut.kept))
    return tuple(cut for cut in cuts if len(cut.blocks) - cut.kept >= _LEAST_LEFT_OUT)


@contextlib.contextmanager
def shortened(cuts: Sequence[Cut], every: Sequence[nn.Module]) -> Iterator[None]:
    """Takes the later blocks out of their containers. `every` lists all modules, with fakes."""
    left_out = {block for cut in cuts for block in cut.blocks[cut.kept :]}
    with restored(every):
        for module in (module for module in every if isinstance(module, CONTAINERS)):
            for name in [name for name, child in module.named_children() if child in left_out]:
                delattr(module, name)
        try:
            yield
        finally:  # Planning gives them gradients, which a run at full depth must not find.
            for parameter in (own for block in left_out for own in block.parameters()):
                parameter.grad = None


def numbered(cuts: Sequence[Cut]) -> Iterator[tuple[Cut, int]]:
    """Yields each cut with the number of its first block. Numbers run on through the stacks."""
    first = 0
    for cut in cuts:
        yield cut, first
        first += cut.kept


def at_borders(
    cuts: Sequence[Cut], on_entry: Callable[[int], None], on_exit: Callable[[int, Any], None]
) -> None:
    """Hooks each kept block. `on_exit` also gets its output. Call it within `restored`."""
    for cut, first in numbered(cuts):
        for number, block in enumerate(cut.blocks[: cut.kept], first):
            hooks = _entry(on_entry, number), _exit(on_exit, number)
            before, after = map(torch.compiler.disable, hooks)
            block.register_forward_pre_hook(before, prepend=True)
            block.register_forward_hook(after, prepend=True)


def _entry(on_entry: Callable[[int], None], number: int) -> Callable[..., None]:
    return lambda *_: on_entry(number)


def _exit(on_exit: Callable[[int, Any], None], number: int) -> Callable[..., None]:
    return lambda _, __, output: on_exit(number, output)


def _cut(stack: Stack, blocks: Sequence[nn.Module], kinds: Sequence[object], period: int) -> Cut:
    count = len(blocks)
    odd = (at + 1 for at in range(count - period) if kinds[at] != kinds[at + period])
    start = max(odd, default=0) + 1  # The first of a kind may get an input without a gradient.
    kept = start + period + 1
    return Cut(stack, blocks, kept + (count - kept) % period, range(start, start + period))


def _kinds(blocks: Sequence[nn.Module]) -> list[object]:
    """Describes each block, without the settings that no two share, such as a layer's index."""
    described = [dict(_facts(block)) for block in blocks]
    values = defaultdict(list)
    for facts in described:
        for key, value in facts.items():
            values[key].append(value)
    own = {key for key, seen in values.items() if key[1] and 2 < len(set(seen)) == len(seen)}
    return [{key: value for key, value in facts.items() if key not in own} for facts in described]


def _facts(block: nn.Module) -> Iterator[tuple[tuple[str, str], object]]:
    for path, module in block.named_modules():
        parameters = module.parameters(recurse=False)
        yield (path, ""), (type(module), *((p.shape, p.dtype, p.requires_grad) for p in parameters))
        yield from (((path, k), v) for k, v in vars(module).items() if type(v) in _SETTINGS)
