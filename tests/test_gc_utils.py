"""The collector's callback finds new objects without running Python, where Ctrl-C would be lost."""

import gc

from memfit.gc_utils import NewObjects


def test_a_collection_asks_no_metaclass():
    asked = []

    class Curious(type):
        def __subclasscheck__(cls, other):
            asked.append(other)
            return super().__subclasscheck__(other)

    class Wanted(metaclass=Curious):
        pass

    new = NewObjects((Wanted,))
    new.take()
    try:
        asked.clear()
        made = type("DefinedLater", (Wanted,), {})()
        gc.collect(0)
        assert not asked
        assert new.take() == [made]
    finally:
        new.stop()
