"""Fit a PyTorch training step in a byte budget, with training unchanged."""

import importlib
from typing import TYPE_CHECKING, Any

from memfit.errors import BudgetError, BudgetWarning
from memfit.report.plan import Plan

if TYPE_CHECKING:
    from memfit.runtime.api import fit, plan_of, unfit

__all__ = ["BudgetError", "BudgetWarning", "Plan", "fit", "plan_of", "unfit"]


def __getattr__(name: str) -> Any:
    """Imports PyTorch only once something needs it."""
    if name not in __all__:
        raise AttributeError(f"module 'memfit' has no attribute {name!r}")
    return getattr(importlib.import_module("memfit.runtime.api"), name)


def __dir__() -> list[str]:
    return __all__
