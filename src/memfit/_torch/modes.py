"""Gives access to dispatch modes, fake tensors, and the state of the autograd engine."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch._functorch.config
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
Callback = TypeVar("Callback", bound=Callable[..., Any])

NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
without_modes = _python_dispatch._disable_current_modes
without_autocast = torch._C._DisableAutocast


def unseen_by_dynamo(callback: Callback) -> Callback:
    """Keeps Dynamo out of a function that only C++ calls, and out of all that it calls.

    Unlike `torch.compiler.disable` it adds no wrapper, which would cost more than a small kernel.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(callback.__code__, frames._FrameExecStrategy(skip, skip))
    return callback


class Watcher(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that hands every operator to `handler`, and leaves Dynamo switched on."""

    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler
        self.is_paused = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @unseen_by_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return func(*args, **(kwargs or {}))
        return self._handler(func, args, kwargs or {})

    def paused(self) -> "_Pause":
        """Lets operators run without the handler until the context ends."""
        return _Pause(self)


class _Pause:
    """It is entered for each saved tensor, so it avoids the cost of a generator."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def __enter__(self) -> None:
        watcher = self._watcher
        self._was_on_top = _python_dispatch._get_current_dispatch_mode() is watcher
        self._was_paused, watcher.is_paused = watcher.is_paused, True
        if self._was_on_top:
            torch._C._pop_torch_dispatch_stack(None)

    def __exit__(self, *_: object) -> None:
        if self._was_on_top:
            torch._C._push_on_torch_dispatch_stack(self._watcher)
        self._watcher.is_paused = self._was_paused


def fake_mode() -> FakeTensorMode:
    """Returns a mode under which operators compute only shapes, and leave real inputs unchanged."""
    # A fallback kernel would run on real zeros, and so allocate.
    # Code that takes a fake tensor's address would crash the process, so that has to raise.
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextlib.contextmanager
def only_autocast(settings: Iterable[tuple[str, torch.dtype]]) -> Iterator[None]:
    """Has autocast on for these device types and dtypes alone, and leaves nothing in its cache."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(without_autocast())
        for device_type, dtype in settings:
            stack.enter_context(torch.autocast(device_type, dtype))
        yield


def is_dry_run() -> bool:
    """Whether a fake tensor mode is active on this thread."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_exporting() -> bool:
    """Dynamo in torch 2.11 takes `torch.compiler.is_exporting()` for true in every trace."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Whether the running code is under a transform of `torch.func`, or in forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@contextlib.contextmanager
def saving_through(pack: Callable[..., Any], unpack: Callable[..., Any]) -> Iterator[None]:
    """Installs hooks for saved tensors. A transform that fails on them leaves all such disabled."""
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        try:
            yield
        finally:
            torch._C._autograd._saved_tensors_hooks_enable()


def saving_hook() -> Callable[..., Any] | None:
    """The hook that packs the tensors which autograd saves at this moment."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


def is_batched(tensor: torch.Tensor) -> bool:
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_whole_pass() -> bool:
    """Whether the running backward pass computes every gradient.

    It does not under `autograd.grad`, or where `backward` is given `inputs`.
    """
    return torch.autograd._is_checkpoint_valid()


def will_run(node: Any) -> bool:
    """Whether the running backward pass needs this node."""
    return torch._C._will_engine_execute_node(node)


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def nodes_since(number: int, tree: Any) -> set[Any]:
    """The autograd nodes of the tensors in a tree, if they were made since `next_node_number`."""
    nodes = (own.grad_fn for own in tree_leaves(tree) if isinstance(own, torch.Tensor))
    return {node for node in nodes if node is not None and node._sequence_nr() >= number}


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
