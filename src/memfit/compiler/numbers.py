"""Numbers that remember the expression which gave them, so that they can be worked out again.

A graph is lowered once, with a `Size` wherever it has a symbolic size. `Size` is an `int`, so
layouts do their arithmetic as usual. But two are equal only if their expressions are, so whatever
is concluded from an equality holds at every length.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy

Numbers = Mapping[Any, int | float]
"""The value of each of a graph's symbols in one call."""


def evaluated(expression: Any, numbers: Numbers) -> Any:
    return expression.xreplace(
        {own: sympy.sympify(numbers[own]) for own in expression.free_symbols}
    )


@functools.lru_cache(2**12)
def _combined(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    return sympy.expand(operation(left, right))


def _arithmetic(operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(own: "Size", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        pair = (other, own) if is_reflected else (own, other)
        expression = _combined(operation, *(getattr(term, "expression", term) for term in pair))
        return size_of(expression, operation(*map(int, pair)))

    return method


class Size(int):
    """A symbolic integer. As an `int` it is the value that the graph was traced with."""

    expression: Any

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.expression == other.expression

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.expression)

    def __repr__(self) -> str:
        return f"<{self.expression}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return size_of, (self.expression, int(self))


def size_of(expression: Any, example: int) -> int:
    if not expression.free_symbols:
        return int(expression)
    size = Size(example)
    size.expression = expression
    return size


class Scalar:
    """A symbolic number that is no size: a float, a bool, or one that follows a Python number."""

    def __init__(self, expression: Any, kind: type, is_varying: bool) -> None:
        self.expression, self.kind, self.is_varying = expression, kind, is_varying

    def at(self, numbers: Numbers) -> Any:
        return self.kind(evaluated(self.expression, numbers))

    def __repr__(self) -> str:
        return f"<{self.kind.__name__} {self.expression}>"


class Varying(float):
    """An operator's argument that follows a Python number, such as a temperature or a counter.

    As a float it is the first value that was seen, which serves for costs. A run reads `value`.
    """

    def __new__(cls, scalar: Scalar, numbers: Numbers) -> "Varying":
        return super().__new__(cls, scalar.at(numbers))

    def __init__(self, scalar: Scalar, numbers: Numbers) -> None:
        self._scalar = scalar
        self.update(numbers)

    def update(self, numbers: Numbers) -> None:
        self.value = self._scalar.at(numbers)

    def __repr__(self) -> str:
        return f"<{self._scalar.expression}>"
