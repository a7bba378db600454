"""Which plans Inductor compiles. That takes minutes, so a changing shape must not ask for many."""

import warnings
from collections import Counter

from memfit.scheduling.notes import Note, NoteKind
from memfit.scheduling.trace import GraphCall, Trace

_AT_ONCE, _AT_MOST = 2, 8
_STEPS_TO_EARN = 100
_NOTE = "this shape runs on PyTorch's own kernels, since Inductor compiles only the commonest"


class CompiledShapes:
    """Admits ranges of sizes and the first few shapes at once, and others once they are common."""

    def __init__(self) -> None:
        self._compiled: set[int] = set()
        self._waiting: Counter[int] = Counter()

    def admits(self, trace: Trace) -> bool:
        """Says whether to compile this step. It counts the step, so ask once for each."""
        key, count = _key(trace), len(self._compiled)
        is_worth = trace.is_symbolic or self._waiting[key] >= _STEPS_TO_EARN
        if count < _AT_ONCE or (count < _AT_MOST and is_worth):
            self._compiled.add(key)
        if key in self._compiled:
            return True
        if not self._waiting:
            warnings.warn(
                f"memfit has compiled {count} shapes of batch with Inductor. Another runs on "
                "PyTorch's own kernels, within the budget, until it has come up "
                f"{_STEPS_TO_EARN} times. Pad to a few lengths to have all steps compiled.",
                stacklevel=2,
            )
        self._waiting[key] += 1
        return False

    def notes(self, trace: Trace) -> tuple[Note, ...]:
        return (Note(NoteKind.COMPILATION, _NOTE),) if _key(trace) in self._waiting else ()


def _key(trace: Trace) -> int:
    """Returns a key that stays the same if Dynamo traces the same shapes again."""
    return hash(
        tuple(call.joint.total_bytes for call in trace.calls if isinstance(call, GraphCall))
    )
