"""Index arithmetic that relates the rows of a view to the rows of the storage behind it.

A `RowCut` describes rows by a dimension of a view. An `Axis` describes them by position in a
storage, so it is the same for every view, however that is reshaped or transposed.
"""

from collections.abc import Callable
from typing import NamedTuple

from memfit._torch.layout import Layout
from memfit.compiler.ir import Ref

MOST_MISSING = 8
"""A view may stop this many rows short of its storage, as `logits[:, :-1]` does by one."""


class RowCut(NamedTuple):
    """The way in which a view is divided into rows, of which a slice takes a range.

    Dimension `dim` is read as three nested ones, of sizes `outer`, `rows` and `inner(layout)`.
    """

    dim: int
    outer: int
    rows: int

    def divides(self, layout: Layout) -> bool:
        parts = self.outer * self.rows
        return self.dim < len(layout.shape) and not layout.shape[self.dim] % parts

    def inner(self, layout: Layout) -> int:
        return layout.shape[self.dim] // (self.outer * self.rows)

    def pitch(self, layout: Layout) -> int:
        """The number of elements of storage from one row to the next."""
        return layout.stride[self.dim] * self.inner(layout)


class Axis(NamedTuple):
    """How a storage is divided into rows: element `k` is in row `k // pitch % rows`."""

    rows: int
    pitch: int

    @property
    def period(self) -> int:
        """The number of elements after which the rows start again."""
        return self.rows * self.pitch


def cut_along(ref: Ref, axis: Axis) -> RowCut | None:
    """Returns the cut of the view that follows the given rows of its storage, or None."""
    for dim, (size, step) in enumerate(zip(ref.layout.shape, ref.layout.stride, strict=True)):
        if size > 1 and step and not axis.pitch % step and size * step > axis.pitch:
            rows = min(size * step // axis.pitch, axis.rows)
            cut = RowCut(dim, max(size * step // axis.period, 1), rows)
            if follows(ref, cut, axis):
                return cut
    return None


def follows(ref: Ref, cut: RowCut, axis: Axis) -> bool:
    """Whether each row of the view lies within the same row of the storage."""
    layout, missing = ref.layout, axis.rows - cut.rows
    if not cut.divides(layout) or cut.pitch(layout) != axis.pitch:
        return False
    if not 0 <= missing <= MOST_MISSING or (missing and cut.outer > 1):
        return False
    last = ref.offset_bytes // layout.dtype.itemsize % axis.period
    for dim, (size, step) in enumerate(zip(layout.shape, layout.stride, strict=True)):
        if dim == cut.dim:
            last += (cut.inner(layout) - 1) * step
        elif step % axis.period:
            last += (size - 1) * step
    return last < axis.pitch


def axis_behind(ref: Ref, cut: RowCut, whole: Ref) -> Axis | None:
    """Returns the axis of the storage that a cut of its view follows, or None."""
    pitch = cut.pitch(ref.layout)
    for axis in (Axis(cut.rows + more, pitch) for more in range(MOST_MISSING + 1) if pitch):
        if follows(ref, cut, axis) and (own := cut_along(whole, axis)) and own.rows == axis.rows:
            return axis
    return None


def finer_cuts(layout: Layout, axis: Axis) -> list[tuple[int, int]]:
    """Suggests cuts for a view that spreads the axis over several dimensions.

    For example, a view may part the tokens into batch and sequence. The result has the `outer` and
    `rows` of each such dimension, relative to the axis.
    """
    pairs = zip(layout.shape, layout.stride, strict=True)
    cuts = []
    for size, step in (pair for pair in pairs if pair[1] and not pair[1] % axis.pitch):
        # A shifted view stops short of the next dimension's stride.
        sizes = range(size, size + MOST_MISSING + 1)
        rows = next((own for own in sizes if own * step in layout.stride), size)
        if size > 1 and rows < axis.rows and not axis.period % (rows * step):
            cuts.append((axis.period // (rows * step), rows))
    return cuts


def narrowed(layout: Layout, cut: RowCut, rows: int) -> Layout:
    """Returns the layout of a slice of `rows` rows, with the strides unchanged."""
    shape = list(layout.shape)
    shape[cut.dim] = shape[cut.dim] // cut.rows * rows
    return layout._replace(shape=tuple(shape))


def in_slice(ref: Ref, cut: RowCut, axis: Axis, rows: Callable[[int], int]) -> tuple[Layout, int]:
    """Returns the layout and byte offset of a view whose storage holds only one slice.

    `rows(n)` gives the number of rows that the slice has, of a cut with `n` rows.
    """

    def shrunk(elements: int) -> int:
        return elements // axis.period * rows(axis.rows) * axis.pitch + elements % axis.period

    layout = narrowed(ref.layout, cut, rows(cut.rows))
    itemsize = layout.dtype.itemsize
    offset_bytes = shrunk(ref.offset_bytes // itemsize) * itemsize
    return layout._replace(stride=tuple(map(shrunk, layout.stride))), offset_bytes


def unflattened(layout: Layout, cut: RowCut) -> tuple[Layout, RowCut]:
    """Makes `cut.outer` a dimension of its own, so that a slice can be taken as a view."""
    if cut.outer == 1:
        return layout, cut
    at, size = cut.dim, layout.shape[cut.dim] // cut.outer
    shape = (*layout.shape[:at], cut.outer, size, *layout.shape[at + 1 :])
    stride = (*layout.stride[:at], size * layout.stride[at], *layout.stride[at:])
    return layout._replace(shape=shape, stride=stride), RowCut(at + 1, 1, cut.rows)
