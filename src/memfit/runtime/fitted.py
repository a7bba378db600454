"""The callable that replaces a fitted function, or a fitted module's `forward`."""

import contextlib
import dataclasses
import functools
import gc
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch.optim import Optimizer

from memfit._torch import distributed, modes
from memfit._torch.dynamo import Capturer
from memfit._torch.meter import is_out_of_memory
from memfit._torch.module_tree import ModuleTree, all_of
from memfit._torch.patches import Shared
from memfit.compiler.costs.model import Costs
from memfit.deferred import product
from memfit.device.lookup import backend_of
from memfit.errors import BudgetWarning
from memfit.execution import dynamo_backend, interceptor
from memfit.execution.by_block import BlockCapturer, sequence_length
from memfit.execution.storages import StorageTracker
from memfit.gc_utils import without_full_collections
from memfit.runtime import (
    block_policy,
    budget_error,
    inference_policy,
    plain_policy,
    rank_watchdog,
    watch,
)
from memfit.runtime.backward_policy import BackwardPolicy
from memfit.runtime.deferred_policy import DeferredPolicy
from memfit.runtime.forward_policy import ForwardPolicy, OverBudget
from memfit.runtime.history import StepHistory
from memfit.runtime.offload_policy import OffloadPolicy
from memfit.runtime.plan_events import PlanPublisher
from memfit.runtime.signature import signature_of
from memfit.runtime.step import Step, waiting_for
from memfit.runtime.watched_step import WatchedStep
from memfit.scheduling import budget
from memfit.scheduling.budget import Budget
from memfit.scheduling.places import FORWARD
from memfit.scheduling.scheduler import Scheduler
from memfit.training import optimizer_in_backward
from memfit.training.blocks import Stack
from memfit.training.discovery import device_of, find_optimizers, modules_behind, widest_layer
from memfit.training.optimizer_memory import Optimizers
from memfit.training.rollback import UndoLog

_SEARCHES_FOR_OPTIMIZERS = 3
_DYNAMO_BYTES = 16 * 1024
"""Dynamo keeps copies of the generator's state while it compiles."""
_TRANSFORMED = (
    "Under torch.func and in forward-mode AD, a fitted model runs as plain PyTorch, so memfit does "
    "not keep the budget in this call."
)
_NOT_COMPILED = (
    "torch.compile does not reach into a fitted model, so its training steps run on PyTorch's own "
    'kernels. To have them compiled, fit it with backend="inductor".'
)
_TRANSFORM_INSIDE = (
    "memfit cannot fit a function that calls torch.func.grad, vjp, jacrev or hessian. Use "
    "torch.autograd.grad(..., create_graph=True) with memfit.fit(..., capture=False)."
)

_few_collections = Shared(without_full_collections)

# Models that were saved by version 0.1.0 name `Options` in this module, and `Budget` in that one.
sys.modules["memfit.runtime.budget"] = budget


@dataclass(frozen=True)
class Options:
    """The arguments of `fit`, after they have been checked."""

    budget: Budget
    backend: str
    costs: str
    capture: bool
    solver: str = "anneal"
    split: bool = True
    step_in_backward: bool = False
    offload: str = "none"
    host_budget: int | None = None
    """None stands for "auto"."""
    device: str | None = None


class Fitted:
    """A fitted function. Each call with gradients enabled is one `Step`."""

    _module: nn.Module | None = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.history: StepHistory | None = None
        self._optimizers = Optimizers(None, is_unchecked=False)
        self._offloading = OffloadPolicy()
        self._compiled = Capturer(dynamo_backend.backend)
        self._by_block = BlockCapturer(self._compiled)
        owner = getattr(function, "__self__", None)
        named = function if owner is None else type(owner)
        self._publisher = PlanPublisher(getattr(named, "__name__", type(function).__name__))

    def configure(self, options: Options, optimizers: Sequence[Optimizer] | None) -> None:
        """Forgets every plan. Captured graphs do not depend on the budget, and stay."""
        self._detach()
        self.options, self.history = options, None
        is_unchecked = not isinstance(self, FittedForward)
        self._optimizers = Optimizers(optimizers, is_unchecked, watch.after_optimizer_step)
        self._searches, self._has_warned_of_compile = 0, False
        self._publisher.forget()
        self._attach_stepping()
        self._offloading.configure(options.offload, options.host_budget, options.device)

    def start_offloading(self) -> None:
        """Moves a model in from the host, and hooks its optimizers before they load their state."""
        if self.options.offload == "all":
            modules = self.modules((), {})
            self._offloading.attach(
                device_of(ModuleTree.of(modules), ()), modules, self._optimizers
            )

    def release(self) -> None:
        """Takes off every hook, so that nothing of memfit runs until it is called again."""
        watch.end()
        product.release()
        self._offloading.close()
        self._detach()
        if self.history:
            self.history.device_backend.rest()

    def _detach(self) -> None:
        optimizer_in_backward.detach(self)
        self._optimizers.unhook()

    def sibling(self, options: Options) -> "Fitted":
        """Returns a second fitted function with plans of its own, and the same captured graphs."""
        sibling = Fitted(self.function)
        sibling._compiled, sibling._by_block = self._compiled, self._by_block
        own = self._optimizers
        optimizers = own.alive() or ([] if own.is_none_on_purpose else None)
        sibling.configure(dataclasses.replace(options, step_in_backward=False), optimizers)
        sibling._offloading = self._offloading.borrowed()
        return sibling

    def modules(self, args: Any, kwargs: Any) -> list[nn.Module]:
        return modules_behind(self.function, *args, *kwargs.values())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Lets a fitted function serve as a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.is_exporting():
            return self.function(*args, **kwargs)
        return self._call(args, kwargs, torch.compiler.is_dynamo_compiling())

    @torch.compiler.disable
    def _call(self, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        if _is_traced(args, kwargs):
            watch.waiting_steps()
            return self.function(*args, **kwargs)
        if not torch.is_grad_enabled():
            if self.options.offload == "all" and self._offloading.offloader is None:
                self.start_offloading()
            waiting_step = waiting_for(self.history) if watch.waiting_steps() else None
            return self._infer(waiting_step, args, kwargs)
        if interceptor.active():
            raise RuntimeError(
                "A fitted model was called inside another fitted model or function. A budget is "
                "for the whole step, so call memfit.unfit() on the inner one."
            )
        if modes.is_transformed():
            warnings.warn(_TRANSFORMED, BudgetWarning, stacklevel=2)
            return self.function(*args, **kwargs)
        if is_compiled and self.options.backend == "eager" and not self._has_warned_of_compile:
            self._has_warned_of_compile = True
            warnings.warn(_NOT_COMPILED, stacklevel=2)
        modules, waiting = self.modules(args, kwargs), watch.waiting_steps()
        step = self._new_step(modules, modes.tree_leaves((args, kwargs)), waiting)
        try:
            result = self._run_step(step, modules, args, kwargs, len(waiting))
        except BaseException:
            step.rest()
            if not waiting:
                watch.end(learns=False)
            raise
        if running := watch.current():
            running.check(FORWARD)
        self._publisher.publish(step.history, modules)
        return result

    def _infer(self, waiting: Step | None, args: Any, kwargs: Any) -> Any:
        """Makes a call without gradients. It is plain, unless a waiting step leaves no room."""
        is_apart = interceptor.active() or torch.is_inference_mode_enabled()
        if is_apart or not (waiting and waiting.signature.is_captured) or waiting.baseline.sharding:
            return self.function(*args, **kwargs)
        arguments = modes.tree_leaves((args, kwargs))
        nbytes = inference_policy.plain_bytes(waiting, arguments)
        if nbytes <= waiting.free_bytes:
            return self.function(*args, **kwargs)
        history, modules = waiting.history, self.modules(args, kwargs)
        signature = signature_of(history.device, ModuleTree.of(modules), arguments, True)
        own = interceptor.Interceptor(StorageTracker(history.device), history.scheduler)
        own.widest, owner = self._widest(waiting, modules), DeferredPolicy(waiting)
        owner.note_avoided(nbytes)
        with own.intercepting(inference_policy.InferencePolicy(waiting), None, owner):
            return self._captured(waiting.stacks, args, kwargs, (signature, "without gradients"))

    def _captured(self, stacks: list[Stack], args: Any, kwargs: Any, signature: object) -> Any:
        if stacks:
            return self._by_block(stacks, self._module, self.function, args, kwargs, signature)
        is_padded = kwargs.get("attention_mask") is not None and self.options.backend == "eager"
        self._compiled.length = sequence_length(args, kwargs) if is_padded else None
        return self._compiled(self.function, args, kwargs, signature)

    def _widest(self, step: Step, modules: list[nn.Module]) -> Callable[[], int | None]:
        # FSDP frees a weight after the step, when a deferred output would still need it.
        may_defer = self.options.split and not step.baseline.sharding
        return functools.partial(widest_layer, modules if may_defer else ())

    def _new_step(
        self, modules: list[nn.Module], arguments: list[Any], waiting: list[WatchedStep]
    ) -> Step:
        tree = ModuleTree.of(modules)
        device = device_of(tree, arguments)
        backend = backend_of(device)
        backend.check_can_run()
        rank_watchdog.note_call()
        self._find_optimizers(modules)
        self._prepare_stepping(modules)
        self._offloading.attach(device, modules, self._optimizers)
        history = self._history_for(device)
        signature = signature_of(history.device, tree, arguments, self.options.capture)
        if not history.has_completed(history.covering(signature)):
            with contextlib.suppress(torch.OutOfMemoryError):  # The step will say what it needs.
                backend.start_libraries()
        sharding = distributed.Sharding(modules, backend.kernels.collectives_copy)
        unseen_bytes = watch.unseen_bytes(waiting, backend)
        step = Step(history, signature, history.measure_baseline(sharding, unseen_bytes))
        if not waiting and self._offloading.before_step(step):
            return Step(history, signature, history.measure_baseline(sharding, unseen_bytes))
        return step

    def _run_step(
        self, step: Step, modules: list[nn.Module], args: Any, kwargs: Any, waiting: int
    ) -> Any:
        plain_call = functools.partial(self.function, *args, **kwargs)
        if plain := plain_policy.choose_plain(step, waiting):
            return plain_policy.run_plain(step, plain, plain_call)
        arguments = modes.tree_leaves((args, kwargs))
        undo_log = UndoLog(step.history.device, all_of(modules)) if step.is_first else None
        step.begin(undo_log, block_policy.stacks_for(step, modules, arguments))
        forward = plain_call
        if step.signature.is_captured:
            forward = functools.partial(self._captured, step.stacks, args, kwargs, step.signature)
        try:
            return self._forward(step, modules, forward)
        except OverBudget:
            ran_out = None
        except Exception as error:
            if "saved tensor hooks" in str(error):
                raise RuntimeError(_TRANSFORM_INSIDE) from error
            if not (step.is_first and is_out_of_memory(error)):
                raise
            ran_out = str(error)
        # Only here is the traceback gone, and with it the tensors of the refused step.
        if not ran_out and (plain := plain_policy.last_resort(step)):
            return plain_policy.run_plain(step, plain, plain_call)
        # A first step can be taken back, and tried with more on the host, or else captured whole.
        may_retry = step.undo_log or not (ran_out or step.interceptor.calls)
        may_offload = may_retry and not waiting and self._offloading.can_offload_more
        if may_offload or (may_retry and step.stacks and not step.history.streams_weights):
            if step.undo_log:
                step.refuse()
            watch.forget(step.watched)
            baseline = step.baseline
            gc.collect()
            if may_offload:
                self._offloading.offload_more()
                baseline = step.history.measure_baseline(baseline.sharding, 0)
            else:
                step.history.capture_whole()
            anew = Step(step.history, step.signature, baseline)
            return self._run_step(anew, modules, args, kwargs, waiting)
        forward = forward if step.interceptor.has_started else plain_call
        refused = budget_error.RefusedCall(forward, plain_call, arguments)
        raise budget_error.refuse_forward(modules, step, ran_out, refused)

    def _forward(self, step: Step, modules: list[nn.Module], forward: Callable[[], Any]) -> Any:
        if step.is_first:
            # On a full device this fails here, and not inside Dynamo.
            torch.empty(_DYNAMO_BYTES, dtype=torch.uint8, device="cpu")
        policy = ForwardPolicy(step)
        with step.history.device_backend.predictable_kernels(), contextlib.ExitStack() as stack:
            stack.enter_context(_few_collections.held())
            for optimizer in self._optimizers.in_backward():
                stack.enter_context(optimizer.hidden())
            step.interceptor.widest = self._widest(step, modules)
            policies = policy, BackwardPolicy(step, modules), DeferredPolicy(step)
            with step.interceptor.intercepting(*policies):
                result = forward()
            policy.finish()
        return result

    def _history_for(self, device: torch.device) -> StepHistory:
        offloader = self._offloading.offloader
        if not self.history or (self.history.device, self.history.offloader) != (device, offloader):
            options = self.options
            costs = Costs(device, options.costs)
            # A ratio counts from the floor, which a minimal pass and its trials must not raise.
            finest_only = options.budget.ratio is not None and options.budget.ratio < 1
            scheduler = Scheduler(
                costs, options.backend, options.solver, options.split, finest_only
            )
            self.history = StepHistory(
                options.budget, self._optimizers, scheduler, options.offload, offloader
            )
        return self.history

    def _attach_stepping(self) -> None:
        for optimizer in self._optimizers.alive() if self.options.step_in_backward else ():
            optimizer_in_backward.attach(optimizer, self)

    def _prepare_stepping(self, modules: Sequence[nn.Module]) -> None:
        self._attach_stepping()
        for own in self._optimizers.in_backward():
            own.before_forward(
                lambda: [t for m in modules for t in (*m.parameters(), *m.buffers())]
            )

    def _find_optimizers(self, modules: Sequence[nn.Module]) -> None:
        optimizers = self._optimizers
        if optimizers.alive():
            self._searches = 0
        elif self._searches < _SEARCHES_FOR_OPTIMIZERS and not optimizers.is_none_on_purpose:
            self._searches += 1
            trained = [p for module in modules for p in module.parameters() if p.requires_grad]
            optimizers.replace(find_optimizers(trained))
            if not optimizers.alive() and self._searches == 1:
                warnings.warn(
                    "memfit found no optimizer that holds this model's parameters, so the budget "
                    "leaves out optimizer state that is yet to come, and the optimizer's step. "
                    "Pass optimizer=..., or optimizer=[] if there is none.",
                    BudgetWarning,
                    stacklevel=2,
                )


class FittedForward(Fitted):
    """A fitted module's `forward`. It is set on the instance, so the module stays as it is."""

    _module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module.forward)
        self._module = module
        self._own_forward = vars(module).get("forward")
        functools.update_wrapper(self, module.forward, updated=())

    def modules(self, args: Any, kwargs: Any) -> list[nn.Module]:
        return [self._module]

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` reads this."""
        return self.function.__code__

    @property
    def __globals__(self) -> NoReturn:
        raise AttributeError("torch.jit.script cannot compile a fitted model. Call memfit.unfit().")

    def remove(self) -> None:
        attributes = vars(self._module)
        if attributes.get("forward") is not self:
            raise RuntimeError(
                "Something has wrapped this model's forward since it was fitted. Undo that first."
            )
        del attributes["forward"]
        attributes.update({"forward": self._own_forward} if self._own_forward else {})

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has the same options, and finds its own optimizer.

        A saved model holds the name `_blank_forward` and plain values, and nothing else of memfit.
        """
        options = dataclasses.asdict(self.options)
        return _blank_forward, (), (self._module, self._own_forward, options)

    def __setstate__(self, state: tuple[nn.Module, Any, dict[str, Any] | Options]) -> None:
        # The module is still being copied, so its attributes cannot be read yet.
        self._module, self._own_forward, options = state
        if isinstance(options, dict):
            options = dataclasses.replace(Options(**options), budget=Budget(**options["budget"]))
        function = self._own_forward or types.MethodType(type(self._module).forward, self._module)
        Fitted.__init__(self, function)
        functools.update_wrapper(self, function, updated=())
        self.configure(options, None)


def _blank_forward() -> FittedForward:
    """Saved models name this function, so it must keep its name and its module."""
    return object.__new__(FittedForward)


def fitted_forward(module: nn.Module) -> FittedForward | None:
    """Finds a module's fitted `forward`, also beneath wrappers that a trainer has added since."""
    forward = vars(module).get("forward")
    found = inspect.unwrap(forward, stop=lambda inner: isinstance(inner, FittedForward))  # type: ignore[arg-type]
    return found if isinstance(found, FittedForward) else None


def _is_traced(args: Any, kwargs: Any) -> bool:
    """Whether a tracer such as `jit.trace` or `fx.symbolic_trace` is calling, and no training."""
    has_proxy = any(isinstance(arg, fx.Proxy) for arg in (*args, *kwargs.values()))
    return has_proxy or torch.jit.is_tracing() or modes.is_dry_run()
