"""Defines `memfit.plan`: it checks the arguments, and sets the step up on fake tensors."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memfit._torch.capture import unwrapped
from memfit._torch.optim import copy_over
from memfit._torch.version import warn_if_untested
from memfit.device.lookup import CPU, backend_of, default_accelerator, is_host
from memfit.errors import check_choice
from memfit.forecast.fake_step import FakeStep
from memfit.forecast.fakes import Fakes, restored, tensors_in
from memfit.forecast.fsdp import Shards
from memfit.forecast.offloaded import Request
from memfit.forecast.targets import Target, target_of
from memfit.forecast.verdict import answer
from memfit.gc_utils import without_collector
from memfit.report.forecast import Forecast
from memfit.runtime.api import fitted_of
from memfit.runtime.fitted import FittedForward
from memfit.scheduling.budget import parse_budget, parse_host_budget
from memfit.scheduling.movable import OFFLOADS
from memfit.training.discovery import as_optimizers, find_optimizers, holds_any, modules_behind

_META = torch.device("meta")


def plan(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    budget: int | float | str | None = None,
    device: str | torch.device | None = None,
    shards: int = 1,
    offload: str = "none",
    host_budget: int | str = "auto",
) -> Forecast:
    """Says what a training step on `model(*args, **kwargs)` needs, as it is and with `fit`.

    The step runs on fake tensors, so the model and the batch may be on the meta device. The model,
    the optimizer and the random state are left as they were.

    Args:
        model: A module, or a function that returns the loss.
        optimizer: One optimizer or several. Their state and their step are counted. With None,
            memfit looks for the optimizers that hold the model's parameters.
        budget: As for `fit`. Without one, there is a verdict only if `device` has a known size.
        device: "cpu", "cuda", a GPU such as "H100", or a GPU's size such as "24GiB". By default
            that of the model; for a meta model, this machine's GPU or else the CPU.
        shards: The number of ranks under FSDP2. The answer is for one rank, and `args` is that
            rank's batch.
        offload: As for `fit`. With "none", the verdict on offloading is for "all", and does not
            count towards `fits`.
        host_budget: As for `fit`, but "auto" does not look at this machine.
    """
    _check_arguments(model, args, kwargs, shards)
    check_choice("offload", offload, OFFLOADS)
    request = Request(offload, parse_host_budget(host_budget))
    warn_if_untested()
    batch = (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {})
    limit = None if budget is None else parse_budget(budget)
    fitted = fitted_of(model)
    function = fitted.function if fitted else model
    model = unwrapped(model) if isinstance(model, nn.Module) else function
    modules = list(map(unwrapped, modules_behind(model, *batch[0], *batch[1].values())))
    parameters = _parameters_of(modules)
    optimizers = _optimizers_for(optimizer, parameters)
    own = [*parameters, *(b for module in modules for b in module.buffers()), *tensors_in(batch)]
    home = next((tensor.device for tensor in own if tensor.device != CPU), CPU)
    target = target_of(_default_device(home) if device is None else device)
    is_at_home = home != _META and target == target_of(_default_device(home))
    other_bytes = _other_bytes(home, own, optimizers) if is_at_home and shards == 1 else 0
    faked = _as_fake_step(model, modules, batch, optimizers, target, shards, home)
    # Garbage collection would take an eighth of the time, and free fakes at unpredictable moments.
    with without_collector(), faked as fake_step:
        return answer(fake_step, limit, other_bytes, request)


def _check_arguments(model: object, args: object, kwargs: object, shards: object) -> None:
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"plan() takes a module or a function, not {model!r}.")
    if not isinstance(args, tuple | list | torch.Tensor) or not isinstance(kwargs, Mapping | None):
        raise TypeError(
            "plan() takes the model's arguments as a tuple and its keywords as a dict, as in "
            "plan(model, (x,)) or plan(model, kwargs=batch)."
        )
    if isinstance(shards, bool) or not isinstance(shards, int) or shards < 1:
        raise ValueError(f"shards= is a number of ranks, 1 or more, and not {shards!r}.")


def _parameters_of(modules: Sequence[nn.Module]) -> list[torch.Tensor]:
    parameters: list[torch.Tensor] = [p for module in modules for p in module.parameters()]
    if any(map(nn.parameter.is_lazy, parameters)):
        raise ValueError("The model has lazy parameters, of no size yet. Call it once first.")
    return parameters


def _optimizers_for(given: Any, parameters: Sequence[torch.Tensor]) -> list[Optimizer]:
    if given is None:
        return find_optimizers(parameters) if parameters else []
    optimizers = as_optimizers(given)
    if parameters and not all(holds_any(one, parameters) for one in optimizers):
        raise ValueError(
            "An optimizer holds none of this model's parameters. Pass the one that trains it."
        )
    return optimizers


def _default_device(home: torch.device) -> str:
    return str(default_accelerator() if home == _META else home)


def _other_bytes(
    device: torch.device, own: Sequence[torch.Tensor], optimizers: Sequence[Optimizer]
) -> int:
    """The bytes of unrelated tensors on the model's device, which a budget has to cover too."""
    gradients = [tensor.grad for tensor in own if tensor.is_leaf]
    states = [list(optimizer.state.values()) for optimizer in optimizers]
    gc.collect()
    counted = tensors_in([own, gradients, states])
    own_bytes = sum(tensor.nbytes for tensor in counted if tensor.device == device)
    return max(backend_of(device).allocated_bytes() - own_bytes, 0)


@contextlib.contextmanager
def _as_fake_step(
    model: Callable[..., Any],
    modules: Sequence[nn.Module],
    batch: tuple[Any, Any],
    optimizers: Sequence[Optimizer],
    target: Target,
    ranks: int,
    home: torch.device,
) -> Iterator[FakeStep]:
    """Puts fakes into the user's modules and simulates the target, until the context ends."""
    every = [child for module in modules for child in module.modules()]
    with restored(every), torch.enable_grad(), target.simulating(), contextlib.ExitStack() as stack:
        # The default device and autocast move to the CPU, where the fakes are.
        if torch.get_default_device() != CPU:
            stack.enter_context(CPU)
        if not is_host(home) and torch.is_autocast_enabled(home.type):
            stack.enter_context(torch.autocast("cpu", torch.get_autocast_dtype(home.type)))
        for module in every:
            if isinstance(fitted := fitted_of(module), FittedForward):
                vars(module)["forward"] = fitted.function
        fakes = Fakes()
        fakes.move_into(every)
        shards = Shards(ranks, modules, fakes) if ranks > 1 else None

        def fake_of(parameter: torch.Tensor) -> torch.Tensor:
            return shards.shard_of(fakes.of(parameter)) if shards else fakes.of(parameter)

        prefers_foreach = backend_of(CPU).kernels.prefers_foreach
        copies = [copy_over(optimizer, fake_of, prefers_foreach) for optimizer in optimizers]
        args, kwargs = fakes.of_batch(batch)
        yield FakeStep(model, modules, args, kwargs, copies, fakes, target, shards)
