"""Reads one call of an uncaptured operator, once, for all the code that follows such calls.

This runs for every operator of the fallback, where Python can cost more than the kernel. So each
tensor is asked about itself only here, and what depends on the operator alone is remembered.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from memfit._torch import op_traits, tensors
from memfit._torch.layout import Layout
from memfit.compiler import kernels
from memfit.compiler.ir import flat_results, leaves
from memfit.compiler.template import SMALL_BYTES
from memfit.planner.graph import Rerun

_SETTINGS = frozenset([int, float, bool, str, type(None), torch.dtype])
_TENSOR = object()
"""It stands for a tensor in a template."""


class OperatorFacts(NamedTuple):
    """What holds for every call of an operator."""

    is_operator: bool
    is_custom: bool = False
    touches_no_data: bool = False
    may_write: bool = False
    is_empty_factory: bool = False
    rerun: Rerun | None = Rerun.NEVER
    """It is None for a random operator, whose arguments decide."""


@functools.lru_cache(2**12)
def facts_of(target: Any) -> OperatorFacts:
    if not tensors.is_operator(target):
        return OperatorFacts(is_operator=False)
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return OperatorFacts(
        is_operator=True,
        is_custom=kernels.is_custom_op(target),
        touches_no_data=tensors.touches_no_data(target),
        may_write=tensors.may_write(target),
        is_empty_factory=op_traits.is_empty_factory(tensors.name_of(target)),
        rerun=None if is_random else kernels.classify(target, (), {})[0],
    )


class EagerOperand:
    """A plain tensor, and how it stood when it was read."""

    __slots__ = ("key", "layout", "nbytes", "start_bytes", "storage", "tensor", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.storage = storage = tensor.untyped_storage()
        self.key, self.nbytes = tensors.key_of(storage), storage.nbytes()
        self.layout = layout = Layout.of(tensor)
        self.start_bytes = int(tensor.storage_offset()) * layout.dtype.itemsize
        self.version = tensors.version_of(tensor)

    @property
    def is_small_state(self) -> bool:
        """Recognises a small buffer or counter. It is copied when it is read, so it may change."""
        return self.nbytes <= SMALL_BYTES and not self.tensor.requires_grad


class EagerOp:
    """One call of an uncaptured operator."""

    __slots__ = (
        "args",
        "changed",
        "facts",
        "inputs",
        "kwargs",
        "others",
        "outline",
        "target",
        "template",
    )

    def __init__(
        self, target: Any, facts: OperatorFacts, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self.target, self.facts, self.args, self.kwargs = target, facts, args, kwargs
        self.inputs: list[EagerOperand] = []
        self.others: list[torch.Tensor] = []
        """The tensors among its arguments and results that are not plain."""
        self.outline: list[object] = [target, *kwargs]
        """Calls with equal outlines take the same time and workspace."""
        self.template = self._read((*args, *kwargs.values()) if kwargs else args)
        """The arguments, with those given by name last, and without the tensors."""
        self.changed: list[EagerOperand] = []
        """The inputs that it changes in place."""
        if facts.may_write:
            written = leaves(torch.Tensor, tensors.written_arguments(target, args, kwargs))
            identities = set(map(id, written))
            self.changed = [own for own in self.inputs if id(own.tensor) in identities]

    def _read(self, branches: Iterable[Any]) -> list[Any]:
        template, outline = list(branches), self.outline
        for at, branch in enumerate(template):
            if type(branch) in _SETTINGS:
                outline.append(branch)
            elif isinstance(branch, torch.Tensor):
                template[at] = _TENSOR
                if operand := self._operand(branch):
                    self.inputs.append(operand)
            elif isinstance(branch, (list, tuple, dict)):
                outline.append(len(branch))
                template[at] = self._read(branch.values() if isinstance(branch, dict) else branch)
            else:
                outline.append(type(branch))
        return template

    def _operand(self, tensor: torch.Tensor) -> EagerOperand | None:
        if not tensors.is_plain(tensor):
            self.others.append(tensor)
            return None
        operand = EagerOperand(tensor)
        self.outline += operand.layout, operand.nbytes
        return operand

    def made(self, result: Any) -> list[EagerOperand | None]:
        """For each leaf of the result, its operand if it is a plain tensor on a new storage."""
        given, made = [own.key for own in self.inputs], []
        for leaf in flat_results(result):
            operand = self._operand(leaf) if isinstance(leaf, torch.Tensor) else None
            made.append(None if operand is None or operand.key in given else operand)
        return made


def filled(template: list[Any], inputs: Iterator[torch.Tensor]) -> list[Any]:
    """Puts tensors back into the template of a call."""
    return [
        next(inputs) if own is _TENSOR else filled(own, inputs) if type(own) is list else own
        for own in template
    ]
