"""Turns the runs of a program into one straight-line Python function.

Views, arguments and frees are worked out once, when the function is written. Its source has no
sizes in it: each operator reads those from a tuple of constants. So one compiled function serves
every layer and every length that runs the same operators in the same order.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from memfit._torch.tensors import returns_list
from memfit.compiler.execute import CallState, Emit, OpRun, as_traced, resolve
from memfit.compiler.ir import Op, Ref, Value, flat_results, leaves
from memfit.compiler.numbers import Varying

Item = Callable[[CallState], None] | Emit
_SOURCE_FILE = f"{__file__}:generated"
_HELPERS = {own.__name__: own for own in (as_traced, flat_results, resolve)}


class Program(tuple[Item, ...]):
    """What one call runs in one pass: operators, compiled pieces, and `Emit`s."""

    def start(self, state: CallState) -> Iterator[Emit]:
        """Returns an iterator that runs the program up to each `Emit` in turn."""
        function, constants = self._generated
        return function(state, self, constants)

    def run(self, state: CallState) -> None:
        """Runs a program that has no `Emit`."""
        for _ in self.start(state):
            raise AssertionError("Only a backward pass hands over gradients.")

    def with_items(self, counterpart: Callable[[Any], Any]) -> "Program":
        """Returns the same program on other operators, which need not say what they free."""
        function, _ = self._generated
        items, constants = list(self), []
        for at, item in enumerate(self):
            if isinstance(item, OpRun):
                items[at] = run = counterpart(item)
                if not item.op.is_replayed:
                    constants.append(_statement_of(run).constants)
                else:
                    items[at] = dataclasses.replace(run, frees=item.frees)
            elif not isinstance(item, Emit):
                items[at] = counterpart(item)
        other = Program(items)
        vars(other).update(_generated=(function, constants), emitted=self.emitted)
        return other

    @functools.cached_property
    def emitted(self) -> list[int]:
        """The inputs whose gradients it hands over, in order."""
        return [item.input for item in self if isinstance(item, Emit)]

    @functools.cached_property
    def _generated(self) -> tuple[Callable[..., Iterator[Emit]], list[tuple[Any, ...]]]:
        lines, constants = ["t = state.tensors"], list[tuple[Any, ...]]()
        for at, item in enumerate(self):
            # A recording reads the running operator off the variable `self`.
            lines.append(f"self = items[{at}]")
            if isinstance(item, OpRun) and not item.op.is_replayed:
                statement = _statement_of(item)
                lines += (f"k = constants[{len(constants)}]", *statement.lines)
                lines += (f"del t[{value}]" for value in item.frees)
                constants.append(statement.constants)
            else:
                lines.append("yield self" if isinstance(item, Emit) else "self(state)")
        return _compiled("\n ".join([*lines, "yield from ()"])), constants


@functools.lru_cache(128)
def _compiled(body: str) -> Callable[..., Iterator[Emit]]:
    scope: dict[str, Any] = dict(_HELPERS)
    exec(compile(f"def run(state, items, constants):\n {body}", _SOURCE_FILE, "exec"), scope)
    return scope["run"]


class _Statement(NamedTuple):
    """The source for one operator. It reads tensors from `t`, and all else from `k`."""

    lines: list[str]
    constants: tuple[Any, ...]


_statements = weakref.WeakKeyDictionary[Op, _Statement]()


def has_same_source(run: OpRun, other: OpRun) -> bool:
    return _statement_of(run).lines == _statement_of(other).lines


def _statement_of(run: OpRun) -> _Statement:
    if (statement := _statements.get(run.op)) is None:
        statement = _statements[run.op] = _Writer().statement(run)
    return statement


class _Writer:
    """Writes one statement, and collects its constants."""

    def __init__(self) -> None:
        self._constants: list[Any] = []

    def statement(self, run: OpRun) -> _Statement:
        op, outputs = run.op, list(filter(None, run.outputs))
        arguments = [*map(self._argument, op.args)]
        arguments += (f"{name}={self._argument(own)}" for name, own in op.kwargs.items())
        call = f"self.binding({', '.join(arguments)})"
        if not outputs:
            lines = [call]
        elif len(op.outputs) == 1 and _returns_one(op):
            lines = [f"t[{op.outputs[0]}] = {call}"]
        else:
            places = ((at, value) for at, value in enumerate(op.outputs) if value is not None)
            stores = (f"t[{value}] = results[{at}]" for at, value in places)
            lines = [f"results = flat_results({call})", *stores, "del results"]
        lines += (self._check(*output, may_be_none=len(op.outputs) > 1) for output in outputs)
        return _Statement(lines, tuple(self._constants))

    def _check(self, value: int, traced: Value, may_be_none: bool) -> str:
        """Gives a result its traced strides. Nearly all have them already."""
        fix = f"t[{value}] = as_traced(t[{value}], {self._constant(traced)})"
        if may_be_none or not traced.layout.shape:
            return fix
        return f"if t[{value}].stride() != {self._constant(traced.layout.stride)}: {fix}"

    def _argument(self, argument: Any) -> str:
        if isinstance(argument, Ref):
            return self._view(argument)
        if isinstance(argument, Varying):
            return f"{self._constant(argument)}.value"
        if isinstance(argument, list | tuple) and any(leaves(Ref, argument)):
            return f"[{', '.join(map(self._argument, argument))}]"
        if isinstance(argument, dict):
            pairs = (f"{name!r}: {self._argument(own)}" for name, own in argument.items())
            return f"{{{', '.join(pairs)}}}"
        return self._constant(argument)

    def _view(self, ref: Ref) -> str:
        base = f"t[{ref.value}]"
        return base if ref.is_whole else f"resolve({self._constant(ref)}, {base})"

    def _constant(self, constant: Any) -> str:
        self._constants.append(constant)
        return f"k[{len(self._constants) - 1}]"


def _returns_one(op: Op) -> bool:
    """A loop over slices returns a list, even of one result."""
    return not (returns_list(op.target) or getattr(op.target, "returns_list", False))
