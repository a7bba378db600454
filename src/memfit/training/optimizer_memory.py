"""What optimizers will allocate: the state that appears at their first step, and temporaries."""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from memfit._torch import optim
from memfit._torch.distributed import local
from memfit._torch.layout import Layout
from memfit._torch.modes import Watcher, fake_mode, tree_leaves, without_modes
from memfit._torch.tensors import name_of
from memfit.compiler.costs import estimates
from memfit.compiler.fake_memory import FakeMemoryTracker, Guesser
from memfit.compiler.ir import leaves
from memfit.device.lookup import backend_of
from memfit.training.discovery import holds_any, parameters_of
from memfit.training.optimizer_in_backward import OptimizerInBackward, stepping_in_backward

_MANY = 100


class OptimizerNeeds(NamedTuple):
    """The memory of all of a model's optimizers."""

    state_bytes: int = 0
    """All their state, whether it exists yet or not."""
    missing_bytes: int = 0
    """The part of the state that does not exist yet."""
    workspace_bytes: int = 0
    is_estimate: bool = False
    padding: float = 0.0
    """The share of these sizes that allows for the allocator's rounding at its worst."""

    def without_guesses(self) -> "OptimizerNeeds":
        present_bytes = self.state_bytes - self.missing_bytes
        if self.is_estimate:
            return OptimizerNeeds(present_bytes, is_estimate=True)
        missing_bytes, workspace_bytes = (int(own * (1 - self.padding)) for own in self[1:3])
        return OptimizerNeeds(present_bytes + missing_bytes, missing_bytes, workspace_bytes)


class _StepMemory(NamedTuple):
    state_bytes: dict[int, int]
    """The size of each parameter's state, by the parameter's `id`."""
    workspace_bytes: int
    is_estimate: bool
    padding: float


class Optimizers:
    """A model's optimizers. They are held weakly, so that deleting one still frees its state."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer] | None,
        is_unchecked: bool,
        on_step: Callable[[Optimizer], None] | None = None,
    ) -> None:
        """`on_step` is called after each step of each of them."""
        self._on_step, self._hooks = on_step, list[RemovableHandle]()
        self.is_none_on_purpose = optimizers is not None and not optimizers
        self._is_unchecked = is_unchecked and bool(optimizers)
        self.replace(optimizers or ())

    def replace(self, optimizers: Sequence[Optimizer]) -> None:
        self._refs = [weakref.ref(optimizer) for optimizer in optimizers]
        self._memory: dict[object, _StepMemory] = {}
        self._idle: set[int] = set()
        self._stepped: set[int] = set()
        self.unhook()
        after = functools.partial(_after_step, self._stepped, self._on_step)
        self._hooks = [own.register_step_post_hook(after) for own in optimizers if self._on_step]

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def alive(self) -> list[Optimizer]:
        return [optimizer for ref in self._refs if (optimizer := ref()) is not None]

    def in_backward(self) -> list[OptimizerInBackward]:
        return list(filter(None, map(stepping_in_backward, self.alive())))

    def stepped_bytes(self, device: torch.device) -> dict[int, int]:
        """The workspace of each parameter's step in the backward pass, by the parameter's `id`."""
        found = {}
        for optimizer in filter(stepping_in_backward, self.alive()):
            for number, group in enumerate(optimizer.param_groups):
                for parameter in (p for p in group["params"] if p.requires_grad):
                    key = id(optimizer), number, _layout_of(parameter)
                    if key not in self._memory:
                        alone = optim.alone(optimizer, group, parameter)
                        self._memory[key] = _step_memory(alone, device)
                    found[id(parameter)] = self._memory[key].workspace_bytes
        return found

    def check_trains(self, parameters: Collection[torch.Tensor]) -> None:
        """It comes late, since a function's parameters are known only once it has been traced."""
        held = [holds_any(optimizer, parameters) for optimizer in self.alive()]
        if self._is_unchecked and parameters and held and not any(held):
            raise ValueError(
                "The optimizer holds none of the parameters that this function uses. Pass the one "
                "that trains them."
            )
        self._is_unchecked = False

    def trained(self, device: torch.device) -> list[torch.Tensor]:
        return [p for p in self._unsharded() if p.device == device and id(p) not in self._idle]

    def other_gradient_bytes(self, device: torch.device, own: Iterable[torch.Tensor]) -> int:
        """The gradients that are yet to come for parameters which are not among `own`."""
        known, size = set(map(id, own)), backend_of(device).block_bytes
        others = (p for p in self.trained(device) if id(p) not in known)
        return sum(size(p.nbytes) for p in others if p.grad is None)

    def note_idle_parameters(self) -> None:
        """Call it after a backward pass. A parameter that got no gradient will get no state."""
        self._idle = {id(p) for p in self._unsharded() if p.grad is None}

    def needs(self, device: torch.device) -> OptimizerNeeds:
        present_bytes = missing_bytes = workspace_bytes = 0
        is_estimate, paddings = False, []
        for optimizer in self.alive():
            parameters = parameters_of(optimizer)
            key = id(optimizer), *map(_identity, parameters)
            memory = self._memory[key] = self._memory.get(key) or _memory_of(optimizer, device)
            paddings.append(memory.padding)
            if memory.is_estimate and id(optimizer) in self._stepped:
                # Its state is there to be seen, and its temporaries have been measured.
                state = leaves(torch.Tensor, list(optimizer.state.values()))
                present_bytes += sum(local(own).nbytes for own in state if own.device == device)
                continue
            for parameter in parameters:
                if optimizer.state.get(parameter):
                    present_bytes += memory.state_bytes[id(parameter)]
                elif id(parameter) not in self._idle:
                    missing_bytes += memory.state_bytes[id(parameter)]
            if not stepping_in_backward(optimizer):
                workspace_bytes = max(workspace_bytes, memory.workspace_bytes)
            is_estimate |= memory.is_estimate
        state_bytes = present_bytes + missing_bytes
        padding = min(paddings, default=0.0)
        return OptimizerNeeds(state_bytes, missing_bytes, workspace_bytes, is_estimate, padding)

    def new_state_bytes(self, device: torch.device, before: OptimizerNeeds) -> int:
        """The state that has been made since they had these needs."""
        now = self.needs(device)
        return now.state_bytes - now.missing_bytes - (before.state_bytes - before.missing_bytes)

    def _unsharded(self) -> list[torch.Tensor]:
        """The trained parameters, except FSDP's shards, whose gradients are counted with FSDP."""
        every = (p for optimizer in self.alive() for p in parameters_of(optimizer))
        return [p for p in every if p.requires_grad and local(p) is p and not is_lazy(p)]


def _identity(parameter: torch.Tensor) -> object:
    kind = parameter.dtype, parameter.device, is_lazy(parameter)
    return id(parameter), parameter.requires_grad, kind


def _layout_of(parameter: torch.Tensor) -> Layout:
    """A lazy parameter counts as empty until it is initialised."""
    return Layout.of(parameter.data if is_lazy(parameter) else local(parameter))


@torch.compiler.disable
def _after_step(stepped: set[int], on_step: Any, optimizer: Optimizer, *_: Any) -> None:
    stepped.add(id(optimizer))
    on_step(optimizer)


def step_on_fakes(optimizer: Optimizer) -> bool:
    """Takes one step of a copy from `optim.copy_over`, and says whether that worked.

    An optimizer that needs a closure or has kernels of its own cannot step on fake tensors. It is
    then given two copies of its parameters as state, and one as temporaries.
    """
    try:
        # Compiled code would take the fakes for real tensors, and crash the process.
        with torch.compiler.set_stance("force_eager"):
            optim.step_of(optimizer)()
    except Exception:
        optimizer.state.clear()
    else:
        return True
    trained = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
    optimizer.state.update({p: [torch.empty_like(p), torch.empty_like(p)] for p in trained})
    list(map(torch.empty_like, trained))
    return False


def _only_changes_contents(target: Any, args: Any) -> bool:
    """Whether it is a `foreach` operator in place, which is slow on fakes and changes none of them.

    A fake scalar, such as the count of steps, does have a value.
    """
    name = name_of(target)
    return name.startswith("_foreach_") and name.endswith("_") and all(t.dim() for t in args[0])


def _memory_of(optimizer: Optimizer, device: torch.device) -> _StepMemory:
    """Stepping hundreds of fakes is slow. So two samples are, and the rest is extrapolated."""
    if len(parameters_of(optimizer)) < _MANY or not optim.steps_each_alone(optimizer):
        return _step_memory(optimizer, device)
    parts: list[Any] = []
    for group in optimizer.param_groups:
        # A `foreach` kernel takes all parameters of one dtype at once.
        kinds = defaultdict[object, dict[object, list[torch.Tensor]]](dict)
        for own in group["params"]:
            alike = kinds[own.dtype, own.device].setdefault(
                (_layout_of(own), own.requires_grad), []
            )
            alike.append(own)
        parts += (
            _extrapolated(optimizer, group, [*own.values()], device) for own in kinds.values()
        )
    return _StepMemory(
        {key: nbytes for part in parts for key, nbytes in part.state_bytes.items()},
        max(part.workspace_bytes for part in parts),
        any(part.is_estimate for part in parts),
        max(parts, key=lambda part: part.workspace_bytes).padding,
    )


def _extrapolated(
    optimizer: Optimizer, group: Any, alike: list[list[torch.Tensor]], device: torch.device
) -> _StepMemory:
    def size(count: int | None) -> int:
        trained = (p for own in alike for p in own[:count] if p.requires_grad)
        return sum(backend_of(device).block_bytes(_layout_of(p).dense_bytes) for p in trained)

    few, more = (
        _step_memory(
            optim.alone(optimizer, group, *(p for own in alike for p in own[:count])), device
        )
        for count in (2, 4)
    )
    growth = (size(None) - size(4)) / max(size(4) - size(2), 1)
    added_bytes = math.ceil(max(more.workspace_bytes - few.workspace_bytes, 0) * growth)
    state_bytes = {id(p): more.state_bytes[id(own[0])] for own in alike for p in own}
    exact_bytes = sum(_layout_of(p).dense_bytes for own in alike for p in own if p.requires_grad)
    padding = 1 - exact_bytes / size(None) if size(None) else 0.0
    return _StepMemory(state_bytes, more.workspace_bytes + added_bytes, more.is_estimate, padding)


def _step_memory(optimizer: Optimizer, device: torch.device) -> _StepMemory:
    fakes: dict[int, torch.Tensor] = {}
    guesser = Guesser(1)
    backend, tracker = backend_of(device), FakeMemoryTracker(device, estimates.workspace_bytes)

    def fake_of(parameter: torch.Tensor) -> torch.Tensor:
        fake = fakes[id(parameter)] = _layout_of(parameter).empty()
        fake.grad = torch.empty_like(fake) if parameter.requires_grad else None
        return fake

    def size(tensor: object) -> int:
        is_counted = isinstance(tensor, torch.Tensor) and tensor.device == device
        return backend.block_bytes(tensor.nbytes) if is_counted else 0  # type: ignore[attr-defined]

    def dispatch(target: Any, args: Any, kwargs: Any) -> Any:
        is_idle = _only_changes_contents(target, args)
        return None if is_idle else guesser.dispatch(target, args, kwargs)

    # What an optimizer reads, such as a norm, scales its step and does not change its memory.
    with without_modes(), fake_mode(), Watcher(dispatch):
        copy = optim.copy_over(optimizer, fake_of, backend.kernels.prefers_foreach)
        with tracker.watcher:
            has_stepped = step_on_fakes(copy)
    state_bytes = {
        k: sum(map(size, tree_leaves(copy.state.get(fake)))) for k, fake in fakes.items()
    }
    # On later steps all the state is there from the start, beside the largest temporaries.
    total_bytes = sum(state_bytes.values())
    exact_bytes = sum(own.nbytes for own in tree_leaves([*copy.state.values()]) if size(own))
    padding = 1 - exact_bytes / total_bytes if total_bytes else 0.0
    return _StepMemory(state_bytes, tracker.peak_bytes - total_bytes, not has_stepped, padding)
