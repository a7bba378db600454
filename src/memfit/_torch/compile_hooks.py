"""Observes AOTAutograd and Inductor while they compile a graph, or load it from their caches.

What memfit learns in a compile is stored inside the cache's own entry. While there is a listener,
the cache's keys also cover the user's lines and names, so that an entry never describes a program
that has since been edited. Kernels are cached by their source, and are not built again.
"""

import contextlib
import functools
import hashlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from memfit._torch import aliasing, naming, origins, structured
from memfit._torch.patches import Patch
from memfit.import_hooks import after_import

_FORMAT = 1
"""The version of what memfit stores in the caches."""
SCOPE_KEY = "_memfit_generated"

Origin = tuple[origins.Lines, tuple[str, ...], bool, str | None]
"""A buffer's lines, its modules' sources, whether it is of the backward pass, and its operator."""


@dataclass(eq=False)
class Capture:
    """One graph, as Dynamo handed it over."""

    name: str | None = None
    """PyTorch's compile id. None for a graph that did not come from Dynamo."""
    where: str | None = None
    trace_id: Any = None
    signature: aliasing.Signature = field(default_factory=aliasing.Signature)
    module_ids: dict[str, int] = field(default_factory=dict)
    aliasing: tuple[str, ...] = ()
    metadata: dict[str, Any] | None = None
    """AOTAutograd's metadata as JSON. It is kept only while the structured trace is on."""


@dataclass(frozen=True, eq=False)
class Generated:
    """A wrapper that Inductor has loaded."""

    scope: dict[str, Any]
    capture: Capture
    origins: dict[str, Origin]
    """The origin of each buffer, by its name."""


Listener = Callable[[Capture | Generated], None]


class _Watch:
    """The listeners, and the patches that are applied for them."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.undo: list[Callable[[], None]] = []
        self.captures: dict[int, Capture] = {}
        """The graphs by AOTAutograd's number, kept since a backward pass compiles at its first run.
        """
        self.lock = threading.RLock()


class _Thread(threading.local):
    tracing: tuple[Any, Capture] | None = None
    loading: Capture | None = None


_watch, _thread = _Watch(), _Thread()


@contextlib.contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """Calls `listener` for each compile.

    It imports nothing, and the last exit undoes all patches.
    """
    with _watch.lock:
        if not _watch.listeners:
            for patch, hook in _HOOKS.items():
                _watch.undo.append(
                    after_import(patch.module, functools.partial(_hook, patch, hook))
                )
        _watch.listeners.append(listener)
    try:
        yield
    finally:
        with _watch.lock:
            _watch.listeners.remove(listener)
            while _watch.undo and not _watch.listeners:
                _watch.undo.pop()()
            if not _watch.listeners:
                _watch.captures.clear()


def _hook(patch: Patch, hook: Callable[..., Any], _: object) -> None:
    def wrap(original: Any) -> Any:
        return functools.wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs))

    try:
        _watch.undo.append(patch.apply(wrap))
    except AttributeError:
        _warn(f"this PyTorch has no {patch.value[0].replace(':', '.')}")


def _warn(cause: str) -> None:
    warnings.warn(f"memfit cannot explain all compiled code: {cause}.", stacklevel=2)


@contextlib.contextmanager
def _warn_on_error() -> Iterator[None]:
    """Turns an error in memfit's hook into a warning, so that the compile goes on."""
    try:
        yield
    except Exception as error:
        _warn(repr(error))


def _notify(update: Capture | Generated) -> None:
    for listener in list(_watch.listeners):
        listener(update)


def _prepare(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = original(module, *args, **kwargs)
    with _warn_on_error():
        config = next(it for it in prepared if hasattr(it, "aot_id"))
        capture = _watch.captures[config.aot_id] = Capture()
        graph = getattr(getattr(module, "gm", module), "graph", None)
        compile_id = torch._guards.CompileContext.current_compile_id()
        if compile_id is not None and isinstance(graph, fx.Graph):
            _describe(capture, graph, (*prepared[2], *prepared[3]))
            _thread.tracing = prepared[0], capture
    return prepared


def _describe(capture: Capture, graph: fx.Graph, state: Sequence[str]) -> None:
    context = torch._guards.CompileContext
    capture.name, (capture.where, names) = str(context.current_compile_id()), naming.traced_frame()
    capture.trace_id = context.current_trace_id()
    capture.signature = aliasing.signature_of(graph, names, state)
    capture.module_ids = origins.module_ids(graph)


def cached_capture(module: fx.GraphModule, facts: tuple[str, ...]) -> Capture:
    """Announces a graph that is not traced, since an earlier process has found its aliasing."""
    capture = Capture(aliasing=facts)
    with _warn_on_error():
        _describe(capture, module.graph, ())
        _announce(capture)
    return capture


def _collect(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Reports aliasing at AOTAutograd's first stage, before a later stage can fail."""
    collect = original(function, *args, **kwargs)
    if _thread.tracing is None or _thread.tracing[0] is not function:
        return collect
    capture, _thread.tracing = _thread.tracing[1], None

    def collect_and_notify(*inputs: Any) -> Any:
        metadata = collect(*inputs)
        with _warn_on_error():
            capture.aliasing = aliasing.sentences(metadata, capture.signature)
            if structured.is_on():
                capture.metadata = aliasing.as_json(metadata, capture.signature.inputs)
            _announce(capture)
        return metadata

    return collect_and_notify


def _announce(capture: Capture) -> None:
    head = {"graph": capture.name, "function": capture.where, "summary": capture.aliasing}
    if capture.metadata is not None:
        structured.log_artifact("memfit_view_and_mutation", lambda: head | capture.metadata)  # type: ignore[operator]
    _notify(capture)


def _key(original: Any, details: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    original(details, module, *args, **kwargs)
    nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
    facts = [(_origin(it), naming.Naming().of(it) * (it.op == "placeholder")) for it in nodes]
    digest = hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest()
    details.memfit = _FORMAT, structured.is_on(), digest


def _save(original: Any, key: str, entry: Any, *args: Any, **kwargs: Any) -> Any:
    with _warn_on_error():
        if capture := _watch.captures.get(entry.sanitized_aot_config.aot_id):
            vars(entry)["memfit"] = capture.aliasing, capture.metadata
    return original(key, entry, *args, **kwargs)


def _load(original: Any, entry: Any, inputs: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    capture = _thread.loading = _watch.captures.get(config.aot_id)
    try:
        loaded = original(entry, inputs, config, *args, **kwargs)
    finally:
        _thread.loading = None
    if capture and capture.name:
        _thread.tracing = None
        with _warn_on_error():
            capture.aliasing, capture.metadata = vars(entry).get("memfit", ((), None))
            _announce(capture)
    return loaded


def _generate(original: Any, code: Any, call: Any, lowering: Any, *args: Any, **kw: Any) -> None:
    original(code, call, lowering, *args, **kw)
    with _warn_on_error():
        nodes = {name: _node_of(buffer) for name, buffer in lowering.name_to_buffer.items()}
        code.memfit = {name: _origin(node) for name, node in nodes.items() if node}
        _loaded(code)


def _deserialize(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
    path = original(code, *args, **kwargs)
    with _warn_on_error():
        _loaded(code)
    return path


def _loaded(code: Any) -> None:
    scope = getattr(code.current_callable, "__globals__", {})
    if "call" not in scope:  # A wrapper in C++.
        return
    compiling = sys.modules["torch._functorch._aot_autograd.logging_utils"].graph_being_compiled
    number = int(compiling[0].partition("_")[0]) if compiling else -1
    capture = _thread.loading or _watch.captures.get(number) or _unwatched()
    scope[SCOPE_KEY] = Generated(scope, capture, getattr(code, "memfit", {}))
    _notify(scope[SCOPE_KEY])


def _unwatched() -> Capture:
    compile_id = torch._guards.CompileContext.current_compile_id()
    return Capture(None if compile_id is None else str(compile_id))


def _node_of(buffer: Any) -> fx.Node | None:
    """Returns the node whose value the buffer holds, or else the last that contributes to it."""
    own = getattr(buffer, "origin_node", None) or getattr(buffer, "get_origin_node", lambda: None)()
    if own is not None and own.meta.get("stack_trace"):
        return own
    return max((node for node in buffer.origins if node.meta.get("stack_trace")), default=own)


def _origin(node: fx.Node) -> Origin:
    operator = getattr(node.meta.get("original_aten"), "_schema", None)
    name = operator and operator.name
    is_backward = node.meta.get("partitioner_tag") != "is_forward"
    return origins.lines_of(node), origins.module_sources(node), is_backward, name


_HOOKS: dict[Patch, Callable[..., Any]] = {
    Patch.AOT_PREPARE: _prepare,
    Patch.AOT_METADATA: _collect,
    Patch.AOT_SAVE: _save,
    Patch.AOT_LOAD: _load,
    Patch.INDUCTOR_KEY: _key,
    Patch.INDUCTOR_CODE: _generate,
    Patch.INDUCTOR_LOAD: _deserialize,
}
