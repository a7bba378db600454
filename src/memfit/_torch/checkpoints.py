"""Takes over the regions that a program has put under `torch.utils.checkpoint`.

Where Dynamo captures all of a region, it is captured as if it had no checkpoint, and the planner
decides what to keep. Any other region runs under the program's own checkpoint.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.variables import UserFunctionVariable
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from memfit._torch.patches import Patch, Shared

Listener = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Gets the real checkpoint with its arguments, and returns the region's result."""
_thread = threading.local()


def without_checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Any = None,
    determinism_check: Any = None,
    debug: Any = None,
    early_stop: Any = None,
    preserve_rng_state: Any = None,
    **kwargs: Any,
) -> Any:
    """Gives the results and the gradients that `checkpoint` gives."""
    if use_reentrant is False:
        return function(*args, **kwargs)
    # The reentrant kind has a gradient only between tensors that are its arguments and results.
    if not any(isinstance(own, torch.Tensor) and own.requires_grad for own in args):
        with torch.no_grad():
            return function(*args)
    result = function(*args)
    return tuple(map(_top_level, result)) if type(result) is tuple else _top_level(result)


def _top_level(result: Any) -> Any:
    if result is None or isinstance(result, torch.Tensor):
        return result
    return _pytree.tree_map_only(torch.Tensor, lambda own: own.detach(), result)


def checkpointed(module: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Under Dynamo, this is taken over if all of `forward` is captured."""
    return checkpoint(forward, module, *args, use_reentrant=False, **kwargs)


def inlining() -> contextlib.AbstractContextManager[None]:
    def variable(**_: Any) -> Any:
        return UserFunctionVariable(without_checkpoint, **_)  # type: ignore[arg-type]

    return Patch.CHECKPOINT_TRACING.applied(lambda _: variable)


def _is_in_region(node: fx.Node) -> bool:
    return f"in {without_checkpoint.__name__}\n" in (node.meta.get("stack_trace") or "")


def has_taken_over(graph: fx.GraphModule) -> bool:
    return any(map(_is_in_region, graph.graph.nodes))


def is_used_in_region(graph: fx.GraphModule, position: int) -> bool:
    return any(map(_is_in_region, graph.graph.find_nodes(op="placeholder")[position].users))


def _through_listener(original: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def run(*args: Any, **kwargs: Any) -> Any:
        listener: Listener | None = getattr(_thread, "listener", None)
        return listener(original, args, kwargs) if listener else original(*args, **kwargs)

    return run


def _patched() -> contextlib.AbstractContextManager[None]:
    # Every module that has imported `checkpoint` reaches it through this attribute.
    inner = checkpoint.__wrapped__  # type: ignore[attr-defined]
    vars(inner).setdefault("__dynamo_disable", torch.compiler.disable(inner))
    return Patch.CHECKPOINT.applied(_through_listener, inner)


_patch = Shared(_patched)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Hands each uncaptured call of `checkpoint` on this thread to the listener."""
    before, _thread.listener = getattr(_thread, "listener", None), listener
    try:
        with _patch.held():
            yield
    finally:
        _thread.listener = before
