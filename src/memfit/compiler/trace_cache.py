"""Keeps lowered graphs on disk, so that a restart does not trace their backward passes again.

The key covers the graph from Dynamo, the settings that tracing reads, and the source of PyTorch and
of memfit. A graph that calls code which the key cannot vouch for is never cached.
"""

import dataclasses
import functools
import hashlib
import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import fx

from memfit import files
from memfit._torch import capture, compile_hooks, equal_graphs, structured, tensors
from memfit.compiler.lower import Lowered, lower
from memfit.device.lookup import backend_for


def lowered_of(graph: fx.GraphModule, inputs: Sequence[Any]) -> Lowered:
    """Traces and lowers a graph from Dynamo, or reads it from disk. Call it inside a backend."""
    path, modules = _path_for(graph, inputs), capture.module_ids_in(graph)
    if path and (data := files.read_cached(path)):
        lowered, guards, their_modules, aliasing = _Unpickler(io.BytesIO(data)).load()
        if equal_graphs.assume(guards):
            ids = dict(zip(their_modules, modules, strict=True))
            ops = tuple(_in_modules(op, ids) for op in lowered.ops)
            own = compile_hooks.cached_capture(graph, aliasing)
            return dataclasses.replace(lowered, ops=ops, capture=own)
    before = equal_graphs.count_guards()
    lowered = lower(capture.trace_joint(graph, inputs))
    if path and not lowered.constants:
        plain = dataclasses.replace(lowered, capture=None)  # type: ignore[arg-type]
        entry = plain, equal_graphs.guards_since(before), modules, lowered.capture.aliasing
        try:
            _Pickler(file := io.BytesIO()).dump(entry)
        except (pickle.PicklingError, TypeError):  # An argument belongs to this process.
            return lowered
        files.write_cached(path, file.getvalue())
    return lowered


def _path_for(graph: fx.GraphModule, inputs: Sequence[Any]) -> Path | None:
    backend = backend_for(own.device for own in inputs if hasattr(own, "device"))
    # A simulated device chooses other kernels, and the structured trace wants all the metadata.
    if not backend.can_measure or structured.is_on():
        return None
    if (text := equal_graphs.lasting_key_of(graph)) is None:
        return None
    key = repr((text, backend.cache_key())).encode(errors="replace")
    digest = hashlib.sha256(_source_hash() + key).hexdigest()
    return files.cache_folder() / "traces" / f"{digest[:32]}.trace"


@functools.cache
def _source_hash() -> bytes:
    folders = Path(__file__).parent, Path(capture.__file__).parent
    sources = (source for folder in folders for source in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()


def _in_modules(op: Any, ids: dict[int, int]) -> Any:
    modules = tuple((ids.get(number, 0), kind) for number, kind in op.modules)
    return dataclasses.replace(op, modules=modules)


class _Pickler(pickle.Pickler):
    def persistent_id(self, thing: Any) -> str | None:
        return str(thing) if tensors.is_operator(thing) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return tensors.operator_named(name)
