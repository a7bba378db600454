"""Describes a tensor's shape, strides, dtype and device as a plain, hashable value."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch


class Layout(NamedTuple):
    """Everything about a strided tensor except its contents and its address."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        fields = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device
        return tuple.__new__(cls, fields)  # The named constructor takes as long as all the rest.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def dense_bytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The number of storage elements from the first one that it uses to the last."""
        steps = ((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return 1 + sum(steps) if self.numel else 0

    @property
    def span_bytes(self) -> int:
        return self.span * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether it has no gaps and no overlap, in whatever order of dimensions."""
        return self.same_strides(self.densified().stride)

    @property
    def is_contiguous(self) -> bool:
        return self.same_strides(self.contiguous().stride)

    @property
    def is_channels_last(self) -> bool:
        return len(self.shape) == 4 and self.same_strides(self.channels_last().stride)

    @property
    def is_blas_matrix(self) -> bool:
        """Whether BLAS can read its last two dimensions without a copy."""
        if len(self.shape) < 2:
            return True
        (rows, columns), (row_step, column_step) = self.shape[-2:], self.stride[-2:]
        return (column_step == 1 and row_step >= columns) or (row_step == 1 and column_step >= rows)

    @property
    def is_half(self) -> bool:
        """Whether it holds floating-point numbers that are narrower than float32."""
        return self.dtype.is_floating_point and self.dtype.itemsize < 4

    def same_strides(self, stride: Sequence[int]) -> bool:
        """Compares strides, ignoring those that have no effect because a size is 0 or 1."""
        pairs = zip(self.shape, self.stride, stride, strict=True)
        return not self.numel or all(size == 1 or ours == theirs for size, ours, theirs in pairs)

    def same_as(self, other: "Layout") -> bool:
        alike = (self.shape, self.dtype, self.device) == (other.shape, other.dtype, other.device)
        return alike and self.same_strides(other.stride)

    def contiguous(self) -> "Layout":
        return self._packed(range(len(self.shape)))

    def channels_last(self) -> "Layout":
        return self._packed((0, *range(2, len(self.shape)), 1))

    def densified(self) -> "Layout":
        """Returns the dense layout that has its dimensions in the same order in memory."""
        dims = range(len(self.shape))
        return self._packed(sorted(dims, key=lambda dim: -(self.stride[dim] or math.inf)))

    def _packed(self, outer_to_inner: Sequence[int]) -> "Layout":
        stride, step = [0] * len(self.shape), 1
        for dim in reversed(outer_to_inner):
            stride[dim] = step
            step *= max(self.shape[dim], 1)
        return self._replace(stride=tuple(stride))

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


def dense_bytes_of(layouts: Iterable[Layout]) -> int:
    return sum(layout.dense_bytes for layout in layouts)
