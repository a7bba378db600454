"""Pauses Python's garbage collector, and finds objects through it.

Nothing here runs Python code in a callback of the collector or of a weak reference. An exception
there is only printed, so a Ctrl-C that arrived at that moment would be lost.
"""

import atexit
import contextlib
import gc
import itertools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Pick = Callable[[list[Any], set[type]], list[Any]]
_ANCESTORS = vars(type)["__mro__"].__get__
_MOST_UNREAD, _NEVER = 2**18, 2**30


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def without_searching_the_heap() -> Iterator[None]:
    """For a command that ends soon. What it makes is not searched afterwards, nor at exit."""
    atexit.register(gc.freeze)
    with without_collector():
        try:
            yield
        finally:
            gc.freeze()
            gc.unfreeze()  # That moves every object to the oldest generation.


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Tracing and planning make so many objects that the heap would be searched again and again."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], old)


def _pick(objects: list[Any], kinds: set[type]) -> list[Any]:
    # isinstance() would wake lazy proxies by asking for their `__class__`.
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def instances_of(wanted: tuple[type, ...], objects: list[Any], pick: Pick = _pick) -> list[Any]:
    """Finds instances among `objects`. `pick` may be a faster filter."""
    kinds = list(wanted)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return pick(objects, set(kinds))


class WeakList(Generic[T]):
    """Holds objects weakly, and drops the dead ones whenever it is read."""

    def __init__(self, things: Iterable[T] = ()) -> None:
        self._refs = list(map(weakref.ref, things))

    def append(self, thing: T) -> None:
        self._refs.append(weakref.ref(thing))

    def discard(self, thing: T) -> None:
        self._refs = [ref for ref in self._refs if ref() is not thing]

    def __iter__(self) -> Iterator[T]:
        alive = [thing for ref in self._refs if (thing := ref()) is not None]
        self._refs = list(map(weakref.ref, alive))
        return iter(alive)


class _Sentinel:
    """It is made after each look at the heap. If the next look misses it, it has missed others."""


class _Heap:
    """Finds instances on the whole heap, also those that `gc.freeze()` hides.

    Only unfreezing shows those, and freezing them again also freezes all that is alive by then. So
    that is done once for each freeze, and what it finds is remembered weakly.
    """

    def __init__(self) -> None:
        self._kinds: tuple[type, ...] = ()
        self._frozen = WeakList[Any]()
        self._sentinel: _Sentinel | None = None

    def instances_of(self, wanted: tuple[type, ...], pick: Pick = _pick) -> list[Any]:
        if not gc.get_freeze_count():
            return instances_of(wanted, gc.get_objects(), pick)
        new = [kind for kind in wanted if not issubclass(kind, self._kinds)]
        if new or self._sentinel not in _pick(gc.get_objects(), {_Sentinel}):
            self._kinds += tuple(new)
            gc.collect()
            gc.unfreeze()
            self._frozen = WeakList(instances_of(self._kinds, gc.get_objects()))
            gc.freeze()
            self._sentinel = _Sentinel()
        # In this order no list holds itself, which would keep the whole heap alive.
        found = instances_of(wanted, gc.get_objects() + list(self._frozen), pick)
        return list({id(thing): thing for thing in found}.values())  # It may have been unfrozen.


instances_on_heap = _Heap().instances_of


class _AtCollection(map):
    """An iterator whose attribute `start` advances it.

    The collector calls `callback(phase, info)`. So `partial(getattr, iterator)` is a callback that
    takes one item at the start of each collection, without a line of Python.
    """

    start = property(next)


class NewObjects:
    """Finds the instances of some classes that have been made since it last looked.

    Reading the whole heap takes a tenth of a second, so it is read once. A newer object is either
    still in the youngest generation, or was noted when the collector moved it on.
    """

    def __init__(self, kinds: tuple[type, ...]) -> None:
        self._kinds, self._sentinel = (*kinds, _Sentinel), _Sentinel()
        self._noted = deque[weakref.ref[Any]](maxlen=_MOST_UNREAD)
        young, again = (iter(partial(gc.get_objects, 0), None) for _ in range(2))
        # issubclass() could run a metaclass's Python code.
        ancestors = map(partial(map, _ANCESTORS), map(partial(map, type), again))
        are_other = map(partial(map, frozenset(self._kinds).isdisjoint), ancestors)
        are_wanted = map(partial(map, operator.not_), are_other)
        refs = map(partial(map, weakref.ref), map(itertools.compress, young, are_wanted))
        self._callback = partial(getattr, _AtCollection(self._noted.extend, refs))

    def take(self) -> list[Any]:
        """Returns the new instances. After a gap in its watch, it returns older ones too."""
        with without_collector():
            is_whole = self._callback in gc.callbacks and len(self._noted) < _MOST_UNREAD
            # In this order no list holds itself, which would keep all young objects alive.
            found = instances_of(self._kinds, gc.get_objects(0) + [ref() for ref in self._noted])
            if not (is_whole and self._has_sentinel(found)):
                found = instances_on_heap(self._kinds[:-1])
                self.stop()
                gc.callbacks.append(self._callback)
            self._noted.clear()
            self._sentinel = _Sentinel()
        return [thing for thing in found if type(thing) is not _Sentinel]

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def _has_sentinel(self, found: list[Any]) -> bool:
        return any(thing is self._sentinel for thing in found)
