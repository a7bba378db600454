"""Reads allocations off PyTorch's profiler, which leaves the allocator's peak counters alone.

It uses the legacy profiler, which starts in microseconds, belongs to one thread and to the backward
passes that this starts, and needs no compiler.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import autograd

from memfit._torch.modes import backward_pass_id
from memfit._torch.patches import Patch, Shared

T = TypeVar("T")
Events = Sequence[Sequence[Any]]
"""The profiler's events, for each thread in order."""
Change = tuple[float, int, Sequence[Any]]
"""The time in microseconds, the bytes allocated (+) or freed (-), and the ranges that were open."""

_ERROR_LEVEL = 2
_thread = threading.local()


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError)


def _start() -> bool:
    if autograd._profiler_enabled():
        return False
    extras = torch._C._profiler._ExperimentalConfig()
    state = torch._C._profiler.ProfilerState.CPU
    config = torch._C._profiler.ProfilerConfig(state, False, True, False, False, False, extras)
    try:
        autograd._enable_profiler_legacy(config)
    except (AttributeError, RuntimeError):
        return False
    return True


def allocations_of(
    call: Callable[[], T], size_of: Callable[[Any], int]
) -> tuple[T, list[list[int]] | None]:
    """Runs `call`, and lists for each thread the bytes that it allocated (+) and freed (-).

    `size_of` reads one device's bytes off a profiler event. The list is None while the user's own
    profiler is running on this thread, and in a backward pass while anyone listens.
    """
    if flush() is not None:
        result, threads = call(), flush() or ()
    elif _start():
        try:
            result = call()
        finally:
            threads = autograd._disable_profiler_legacy()
    else:
        return call(), None
    return result, [list(filter(None, map(size_of, events))) for events in threads]


def beside_profiler(call: Callable[[], T]) -> T:
    """Runs `call` on another thread if a profiler is running on this one."""
    if not autograd._profiler_enabled():
        return call()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def listen(reader: Callable[[Events], None]) -> bool:
    """Leaves the profiler on until `stop_listening`. Returns False if it cannot be started."""
    if backward_pass_id() >= 0 or not _start():
        return False
    _thread.reader = reader
    _listening.acquire()
    return True


def is_listening() -> bool:
    """Whether any thread has left memfit's profiler on."""
    return _listening.is_held


def flush() -> Events | None:
    """Hands the events so far to this thread's reader, and returns them.

    Inside a backward pass it returns None, since autograd would put the old profiler back.
    """
    if getattr(_thread, "reader", None) is None or backward_pass_id() >= 0:
        return None
    threads = autograd._disable_profiler_legacy()
    _start()
    _thread.reader(threads)
    return threads


def stop_listening() -> None:
    if (reader := getattr(_thread, "reader", None)) is not None and backward_pass_id() < 0:
        _thread.reader = None
        threads = autograd._disable_profiler_legacy()
        _listening.release()
        reader(threads)


def changes_in(threads: Events, size_of: Callable[[Any], int], started_ns: int) -> list[Change]:
    """Times are those of `time.time_ns()`, by which the profiler started at about `started_ns`."""
    first = min((events[0].start_us() for events in threads if events), default=0.0)
    # On Linux the two clocks are one, and that is more exact than any offset.
    offset = 0.0 if abs(started_ns / 1000 - first) < 1e9 else started_ns / 1000 - first
    changes: list[Change] = []
    for events in threads:
        running: list[Any] = []
        for event in events:
            if (kind := event.kind()) == "push":
                running.append(event)
            elif kind == "pop":
                del running[-1:]
            elif nbytes := size_of(event):
                changes.append((event.start_us() + offset, nbytes, tuple(running)))
    return changes


def outermost_operator(ranges: Sequence[Any]) -> str | None:
    return next((name for own in ranges if (name := own.name()).startswith("aten::")), None)


@contextlib.contextmanager
def without_operator_events() -> Iterator[None]:
    """While Dynamo traces, a listening profiler would collect millions of them."""
    is_on = getattr(_thread, "reader", None) is not None
    if is_on:
        autograd._enable_record_function(False)
    try:
        yield
    finally:
        if is_on:
            autograd._enable_record_function(True)


def _after_stopping(start: Callable[[], None]) -> Callable[[], None]:
    def stop_and_start() -> None:
        stop_listening()
        start()

    return stop_and_start


@functools.cache
def _log_level() -> ctypes.c_int:
    """PyTorch's C++ log level, which Python cannot set. It is a dummy where that is not found."""
    for library in Path(torch.__file__).with_name("lib").glob("libc10.*"):
        with contextlib.suppress(OSError, ValueError):
            return ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
    return ctypes.c_int()


@contextlib.contextmanager
def _out_of_the_way() -> Iterator[None]:
    """The CPU's allocator logs a warning when a block from before the profiler is freed."""
    level = _log_level()
    before, level.value = level.value, max(level.value, _ERROR_LEVEL)
    try:
        with Patch.PROFILER_START.applied(_after_stopping):
            yield
    finally:
        level.value = before


def _forget_in_child() -> None:
    """A forked worker would collect events for ever."""
    if getattr(_thread, "reader", None) is not None:
        _thread.reader = lambda _: None
        stop_listening()


_listening = Shared(_out_of_the_way)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
