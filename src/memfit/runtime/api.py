"""The public functions `fit`, `unfit` and `plan_of`, and the checks of their arguments."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer

from memfit._torch.capture import is_compiled_by_inductor, unwrapped
from memfit._torch.module_tree import ModuleTree
from memfit._torch.version import warn_if_untested
from memfit.compiler.costs.model import COST_SOURCES
from memfit.device.lookup import check_supported, is_host
from memfit.errors import check_choice
from memfit.planner.frontier import SOLVERS
from memfit.planner.jit_warmup import start_compiling
from memfit.report.plan import Plan
from memfit.runtime import watch
from memfit.runtime.fitted import Fitted, FittedForward, Options, fitted_forward
from memfit.scheduling.budget import parse_budget, parse_host_budget
from memfit.scheduling.movable import OFFLOADS
from memfit.training import optimizer_in_backward
from memfit.training.discovery import as_optimizers, device_of, holds_any

Model = TypeVar("Model", bound=Callable[..., Any])
_BACKENDS = ("eager", "inductor")


class _Default(str):
    """Tells an argument's default from the same word given on purpose."""


_EAGER = _Default("eager")


def fit(
    model: Model,
    budget: int | float | str | None = None,
    *,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    backend: str = _EAGER,
    costs: str = "model",
    capture: bool = True,
    solver: str = "anneal",
    split: bool = True,
    step_in_backward: bool = False,
    offload: str = "none",
    host_budget: int | str = "auto",
    device: str | torch.device | None = None,
) -> Model:
    """Keeps every training step of `model` within `budget`, by recomputing and splitting.

    A module is fitted in place and returned. A function, such as a model with its loss, is
    wrapped. Planning happens at the first call, which raises `BudgetError` if nothing fits.

    Args:
        budget: The most that all tensors on the device may hold during a step: bytes, a size
            such as "20GiB", "auto", or a float from 0.0 (the lowest peak) to 1.0 (no
            recomputation). None follows `activation_memory_budget` if that is set, else "auto".
        optimizer: One or several, whose state and step count too. None looks for them.
        backend: "eager" runs PyTorch's own kernels. "inductor" compiles the planned graphs,
            and is the default for a model that `torch.compile` has given to Inductor.
        costs: "model" estimates each operator's time, and "measure" times it once.
        capture: False gives all code the fallback, which also allows double backward.
        solver: "anneal" searches. "exact" finds the best plan there is, for a few dozen operators.
        split: False never runs an operator in slices, which changes the order of its sums.
        step_in_backward: The optimizer steps each parameter during `backward()`, so that its
            gradient dies at once. The loop stays as it is, and cannot accumulate or clip.
        offload: "activations" lets the plan copy saved tensors to the host, where that is quicker
            than recomputing them. "all" adds optimizer state and frozen weights.
        host_budget: The most host memory that offloading may take: a size, or "auto".
        device: Where to train a model that is on the host because it is too large to be moved
            whole. It needs offload="all".
    """
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"fit() takes a module or a function, not {model!r}.")
    if backend is _EAGER:
        backend = "inductor" if capture and is_compiled_by_inductor(model) else "eager"
    check_choice("backend", backend, _BACKENDS)
    check_choice("costs", costs, COST_SOURCES)
    check_choice("solver", solver, SOLVERS)
    check_choice("offload", offload, OFFLOADS)
    if backend == "inductor" and not capture:
        raise ValueError('backend="inductor" compiles captured graphs, so it needs capture=True.')
    warn_if_untested()
    options = Options(
        parse_budget(budget),
        backend,
        costs,
        bool(capture),
        solver,
        bool(split),
        bool(step_in_backward),
        offload,
        parse_host_budget(host_budget),
        _checked_device(device, offload),
    )
    optimizers = None if optimizer is None else as_optimizers(optimizer)
    if step_in_backward and not optimizers:
        raise ValueError("step_in_backward=True needs the optimizer to step. Pass optimizer=...")
    for own in optimizers or ():
        if step_in_backward:
            optimizer_in_backward.check_can_step(own)
        else:
            optimizer_in_backward.release(own)

    start_compiling()
    fitted = fitted_of(model)
    if isinstance(model, nn.Module):
        module = unwrapped(model)
        _check_module(module, optimizers or [])
        if fitted is None:
            fitted = vars(module)["forward"] = FittedForward(module)
        fitted.configure(options, optimizers)
        fitted.start_offloading()
        return model
    if fitted is None:
        fitted = Fitted(model)
        functools.update_wrapper(fitted, model, updated=())
    fitted.configure(options, optimizers)
    fitted.start_offloading()
    return cast(Model, fitted)


def unfit(model: Model) -> Model:
    """Undoes `fit`: returns the module, or the function that was wrapped."""
    fitted = fitted_of(model)
    if isinstance(fitted, FittedForward):
        fitted.remove()
    if fitted is not None:
        fitted.release()
    if fitted is None or isinstance(model, nn.Module):
        return model
    return cast(Model, fitted.function)


def plan_of(model: Callable[..., Any]) -> Plan:
    """The plan for the latest training call of a fitted module or function."""
    fitted = fitted_of(model)
    if fitted is None:
        raise ValueError("This is not fitted. Pass what memfit.fit() returned.")
    if fitted.history is None or fitted.history.last_step is None:
        raise RuntimeError(
            "There is no plan yet, since a plan depends on the batch. Call the fitted model once, "
            "with gradients enabled."
        )
    if running := watch.current():
        running.check(running.steps[-1].place)
    return fitted.history.summary(fitted.modules((), {}))


def fitted_of(model: object) -> Fitted | None:
    if isinstance(model, nn.Module):
        return fitted_forward(unwrapped(model))
    return model if isinstance(model, Fitted) else None


def _checked_device(device: str | torch.device | None, offload: str) -> str | None:
    if device is None:
        return None
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'device= takes a device such as "cuda" or "cuda:1", not {device!r}.'
        ) from None
    check_supported(parsed)
    if is_host(parsed):
        return None
    if offload != "all":
        raise ValueError(
            'device= is for a model whose weights stay on the host, so it needs offload="all". '
            "Move any other model yourself, with model.to(device)."
        )
    if (parsed.index or 0) >= torch.get_device_module(parsed).device_count():
        raise ValueError(f"There is no {parsed} here. Leave device= out to train on the CPU.")
    return str(parsed)


def _check_module(module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    if isinstance(module, nn.DataParallel):
        raise ValueError(
            "memfit cannot fit nn.DataParallel, whose replicas run on several devices in threads. "
            "Use DistributedDataParallel."
        )
    device_of(ModuleTree.of([module]), ())
    # A frozen model may be trained through, by an optimizer of what comes before it.
    for optimizer in optimizers if any(p.requires_grad for p in module.parameters()) else ():
        if not holds_any(optimizer, module.parameters()):
            raise ValueError(
                f"The {type(optimizer).__name__} optimizer holds none of this model's parameters. "
                "Pass the one that trains it, made from model.parameters()."
            )
    for name, child in module.named_modules():
        if name and fitted_forward(child):
            raise ValueError(
                f"The submodule {name!r} is already fitted. A budget is for the whole step, so "
                "call memfit.unfit() on it, and fit only the outer model."
            )
