"""Fits each model that a program trains, for `memfit run --budget`."""

import sys
from typing import Any

import torch
from torch import nn

from memfit._torch import capture, modes
from memfit.runtime import observer
from memfit.runtime.api import fit, unfit
from memfit.runtime.fitted import FittedForward, fitted_forward


class Everywhere:
    """A model is a module with trained parameters that is called from outside any other.

    Only such calls are intercepted, so that Dynamo finds PyTorch as it was inside them.
    """

    def __init__(self, budget: int | float | str, backend: str) -> None:
        self._budget, self._backend = budget, backend
        self.fitted: list[str] = []
        self._own_call = nn.Module.__call__

        @torch.compiler.disable(recursive=False)
        def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            nn.Module.__call__ = self._own_call  # type: ignore[method-assign]
            try:
                self._meet(module)
                return self._own_call(module, *args, **kwargs)
            finally:
                nn.Module.__call__ = call  # type: ignore[method-assign]

        nn.Module.__call__ = call  # type: ignore[method-assign]

    @torch.compiler.disable
    def _meet(self, module: nn.Module) -> None:
        is_inside = observer.active() or capture.is_compiling() or modes.backward_pass_id() >= 0
        if is_inside or not torch.is_grad_enabled():
            return
        model = capture.unwrapped(module)
        if fitted_forward(model) or not any(p.requires_grad for p in model.parameters()):
            return
        inner = [it for it in map(fitted_forward, model.modules()) if it]
        if not all(it.gives_way for it in inner):
            return  # The program has fitted a part itself.
        for child in model.modules():
            unfit(child)
        fit(model, self._budget, backend=self._backend)
        forward = fitted_forward(model)
        assert isinstance(forward, FittedForward)
        forward.gives_way = True
        if (name := type(model).__name__) not in self.fitted:
            self.fitted.append(name)
            print(f"memfit: fitting {name} to {self._budget}", file=sys.stderr)
