"""Runs a function under Dynamo, which is kept to what it can capture without changing the meaning.

Left to itself, Dynamo freezes some Python state into a graph, and gives up on a function for good
after one failure. Here such code breaks the graph instead, and giving up is never permanent.
"""

import contextlib
import dataclasses
import inspect
import itertools
import logging
import threading
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch._dynamo
from torch._dynamo.exc import unimplemented
from torch._dynamo.types import ConvertFrameReturn
from torch.utils import _python_dispatch

from memfit._torch import checkpoints, meter
from memfit._torch.modes import tree_leaves
from memfit._torch.patches import Patch, Shared
from memfit._torch.wrapper import StoragelessTensor
from memfit.gc_utils import without_collector

ENTRY = "memfit_step"
"""The start of the name of the frame that calls the fitted function."""

_BLOCK_ENTRY = "memfit_block"
_entry_numbers = itertools.count()
_MOST_COMPILES, _MOST_WITH_ONE_SIGNATURE = 32, 4
_SETTINGS = {
    # A size or number that depends on data breaks the graph, since a plan needs it beforehand.
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    # A Python number that changes, such as a counter or a temperature, becomes an input.
    "specialize_float": False,
    "allow_unspec_int_on_nn_module": True,
    # A module's hooks may be added or removed at any time.
    "skip_nnmodule_hook_guards": False,
    # Dynamo would run NumPy's functions as PyTorch's, which round and draw differently.
    "trace_numpy": False,
    # memfit hands gradients to autograd one by one, so DDP needs no graph break at each bucket.
    "optimize_ddp": False,
    # A frame that Dynamo fails on, or gives up on, runs as an eager segment.
    "suppress_errors": True,
    "fail_on_recompile_limit_hit": False,
    # `Capturer` has limits of its own, beyond which it still captures what a frame calls.
    "recompile_limit": 2**16,
    "accumulated_recompile_limit": 2**16,
}
_NOISY_LOGGERS = (
    "torch._dynamo.convert_frame",
    "torch._subclasses.fake_tensor",
    "torch._dynamo.variables.tensor",  # At `item()` it recommends a setting that memfit overrides.
)
_thread = threading.local()


class Capturer:
    """Calls functions under Dynamo with one backend, and with a cache that nobody else shares."""

    def __init__(self, backend: Callable[..., Any], is_for_blocks: bool = False) -> None:
        """With `is_for_blocks` it calls methods, and one graph serves objects that are alike."""

        def entry(function: Any, args: Any, kwargs: Any) -> Any:
            return function(*args, **kwargs)

        def block_entry(self: Any, function: Any, args: Any, kwargs: Any) -> Any:
            return function(self, *args, **kwargs)

        self._is_for_blocks = is_for_blocks
        self.callees = 1
        """How many objects it is called for, each of which may need graphs of its own."""
        code = (block_entry if is_for_blocks else entry).__code__
        # Dynamo keys its cache by code object, and what it learns about shapes by code name.
        name = f"{_BLOCK_ENTRY if is_for_blocks else ENTRY}_{next(_entry_numbers)}"
        scope = {"__name__": __name__, "__builtins__": __builtins__}
        own = types.FunctionType(code.replace(co_name=name), scope, name)
        options: dict[str, Any] = {"backend": backend}
        if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
            options["isolate_recompiles"] = True
        self._compiled = torch.compile(own, **options)
        self._compiles = Counter[types.CodeType]()
        self._calls_that_compiled = Counter[tuple[types.CodeType, object]]()
        self._unsteady: set[types.CodeType] = set()
        """The frames that kept being compiled again, and are no longer captured themselves."""
        self.length: int | None = None
        """A size that is expected to change, and so is traced as a symbol from the start."""
        self._signature: object = None
        self._compiled_now: set[types.CodeType] = set()
        self._skipped: dict[types.CodeType, Any] = {}
        """Dynamo's verdict on each frame that it gave up on, in a call that went well otherwise."""
        self._skipped_now: dict[types.CodeType, Any] = {}

    def __call__(self, function: Any, args: Any, kwargs: Any, signature: object = None) -> Any:
        """Calls with an equal `signature` should need no new graph."""
        self._signature, self._compiled_now, self._skipped_now = signature, set(), {}
        callee = (function.__self__, function.__func__) if self._is_for_blocks else (function,)
        was_steady, outer = not self._unsteady, getattr(_thread, "capturer", None)
        try:
            _thread.capturer = self
            with contextlib.nullcontext() if self._is_for_blocks else self.settings():
                result = self._compiled(*callee, args, kwargs)
        finally:
            _thread.capturer = outer
        self._skipped |= self._skipped_now
        self._calls_that_compiled.update((code, signature) for code in self._compiled_now)
        if was_steady and self._unsteady:
            warnings.warn(
                "A part of the fitted model has hit the recompile limit. Where it differs from "
                "the calls so far it now gets the fallback, which keeps the budget but recomputes "
                'more. TORCH_LOGS="recompiles" shows what keeps changing.',
                stacklevel=2,
            )
        return result

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Sets Dynamo up. For blocks, the caller does that once for all of them."""
        with torch._dynamo.config.patch(_SETTINGS), _frames_patch.held():
            yield

    @property
    def _most_compiles(self) -> int:
        return _MOST_COMPILES + _MOST_WITH_ONE_SIGNATURE * (self.callees - 1)

    def convert(self, frame: Any, compile_frame: Callable[[], Any]) -> Any:
        """Is called for each frame that no cached graph serves."""
        code = frame.f_code
        is_unsteady = self._calls_that_compiled[code, self._signature] >= _MOST_WITH_ONE_SIGNATURE
        if is_unsteady or self._compiles[code] >= self._most_compiles:
            self._unsteady.add(code)
        variables = tree_leaves(list(frame.f_locals.values()))
        if code in self._unsteady or any(isinstance(own, StoragelessTensor) for own in variables):
            return ConvertFrameReturn(apply_to_code=False)
        if code in self._skipped:
            return self._skipped.pop(code)
        if code not in self._skipped_now:
            with (
                _eager_semantics(),
                checkpoints.inlining(),
                _symbolic(frame, self.length),
                meter.without_operator_events(),
                _without_failure_logs(),
                without_collector(),
            ):
                result = compile_frame()
            if result.guarded_code is not None:
                self._compiles[code] += 1
                self._compiled_now.add(code)
                return result
            self._skipped_now[code] = result
        # The batch may be to blame, so the verdict holds only for this call so far.
        return dataclasses.replace(self._skipped_now[code], apply_to_code=False)


def _through_capturer(original: Callable[..., Any]) -> Callable[..., Any]:
    def convert(converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if (capturer := getattr(_thread, "capturer", None)) is None:
            return original(converter, frame, *args, **kwargs)
        return capturer.convert(frame, lambda: original(converter, frame, *args, **kwargs))

    return convert


_frames_patch = Shared(lambda: Patch.DYNAMO_FRAME.applied(_through_capturer))


@contextlib.contextmanager
def _eager_semantics() -> Iterator[None]:
    """Makes Dynamo break the graph at tensor hooks and at Python's random numbers."""
    with (
        Patch.TENSOR_HOOK.applied(lambda _: _break_at_hook),
        Patch.RANDOM_FUNCTION.applied(lambda _: set),
        Patch.RANDOM_OBJECT.applied(lambda _: lambda generator: False),
    ):
        yield


@contextlib.contextmanager
def _symbolic(frame: Any, length: int | None) -> Iterator[None]:
    """Has Dynamo give a symbol to each dimension of this size, in the frame's own tensors."""
    leaves = tree_leaves(list(frame.f_locals.values())) if length else ()
    with contextlib.ExitStack() as stack:
        for tensor in (own for own in leaves if type(own) is torch.Tensor and not own.is_nested):
            stack.callback(_restore, vars(tensor), dict(vars(tensor)))
            dims = [dim for dim, size in enumerate(tensor.shape) if size == length]
            torch._dynamo.maybe_mark_dynamic(tensor, dims[:1] if tensor.dim() < 4 else dims)
        yield


def _restore(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)


@contextlib.contextmanager
def _without_failure_logs() -> Iterator[None]:
    """Code that Dynamo fails on runs eagerly, and then raises its own error if it has one."""

    def is_asked_for(record: logging.LogRecord) -> bool:
        return logging.getLogger(record.name).isEnabledFor(logging.INFO)

    with contextlib.ExitStack() as stack:
        for name in _NOISY_LOGGERS:
            logging.getLogger(name).addFilter(is_asked_for)
            stack.callback(logging.getLogger(name).removeFilter, is_asked_for)
        yield


def _break_at_hook(*_: Any, **__: Any) -> NoReturn:
    explanation = "A hook may read Python state when it runs, so memfit leaves it to autograd."
    unimplemented(gb_type="tensor hook", context="", explanation=explanation, hints=[])


def has_foreign_mode() -> bool:
    """Whether a dispatch mode is active that wants to see eager code, as `FlopCounterMode` does."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(not (mode.is_infra_mode() or mode.ignore_compile_internals()) for mode in modes)
