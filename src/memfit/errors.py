"""What memfit raises and warns."""

from collections.abc import Sequence
from typing import Any


class BudgetError(RuntimeError):
    """The step cannot be made to fit its budget.

    `min_bytes` is a budget that does work. `is_estimate` is true where part of it could not be
    measured within the budget that was given; it then errs high.
    """

    def __init__(self, message: str, min_bytes: int, is_estimate: bool = False) -> None:
        super().__init__(message)
        self.min_bytes = min_bytes
        self.is_estimate = is_estimate

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.min_bytes, self.is_estimate)


class BudgetWarning(UserWarning):
    """The budget leaves something out, or could not be kept."""


class MismatchError(AssertionError):
    """`memfit.check` found that a fitted step differs from the plain one."""


class UsageError(Exception):
    """The command was given something that it cannot use."""


class UnreadableFileError(UsageError, ValueError):
    """A file holds no recording that memfit can read."""


class CannotRecordError(UsageError, RuntimeError):
    """A recording cannot start."""


class CannotPlanError(UsageError, RuntimeError):
    """A step cannot be followed without running it."""


class ProgramStopped(BaseException):
    """memfit ends a program that it runs. It is no `Exception`, so the program lets it through."""


class InvalidScheduleError(RuntimeError):
    """The verifier refused a schedule, so it did not run. This is a bug in memfit."""


def check_choice(name: str, given: object, known: Sequence[str]) -> None:
    if given not in known:
        choices = f"{', '.join(map(repr, known[:-1]))} or {known[-1]!r}"
        raise ValueError(f"Unknown {name} {given!r}. Use {choices}.")
