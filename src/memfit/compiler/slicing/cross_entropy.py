"""Computes a slice's cross-entropy and its gradient in the memory of the slice's logits.

Autograd fills a tensor with zeros, writes one element of each row, and has log-softmax's backward
kernel read it into a third. The gradient is only the probabilities less one at the label, times a
factor for the row, so one tensor is enough. It may differ in the last bit, as slices do anyway.
"""

import dataclasses
from collections.abc import Collection, Sequence

import torch

from memfit.compiler import kernels
from memfit.compiler.execute import OpRun
from memfit.compiler.ir import Op, Ref, Value
from memfit.compiler.slicing.rules import MEAN
from memfit.device.lookup import is_host

aten = torch.ops.aten
_LEAST_CLASSES = 1024
"""With fewer, it would save too little to pay for its small tensors and kernels."""


def with_fused_gradients(ops: Sequence[Op], values: Sequence[Value]) -> list[Op]:
    """Makes one operator of each `nll_loss_backward` and the log-softmax backward that reads it."""
    fused = list(ops)
    for op in ops:
        if (first := _scattering(op, ops)) is not None:
            gradient, _, labels, _, reduction, ignored, total = first.args
            divisor, layout = total if reduction == MEAN else None, values[op.writes[0]].layout
            args = op.args[1], gradient, labels, divisor, ignored, layout
            target = kernels.cross_entropy_gradient
            fused[fused.index(op)] = dataclasses.replace(op, target=target, args=args)
            fused.remove(first)
    return fused


def _scattering(op: Op, ops: Sequence[Op]) -> Op | None:
    """Finds the loss's backward operator, if `op` is log-softmax's and its only reader."""
    if op.target is not aten._log_softmax_backward_data.default:
        return None
    scattered, log_probs, dim, dtype = op.args
    first = next((own for own in ops if scattered.value in own.writes), None)
    is_suitable = (
        first is not None
        and first.target is aten.nll_loss_backward.default
        and first.args[3] is None
        and sum(scattered.value in own.reads for own in ops) == 1
        and scattered.is_whole
        and _is_wide_matrix(log_probs, dim)
        and log_probs.layout.dtype is dtype
    )
    return first if is_suitable else None


def over_its_logits(run: OpRun, values: Sequence[Value], shared: Collection[int]) -> OpRun:
    """Runs a log-softmax in place if its input dies. Only the CPU's kernel is known to allow it."""
    if run.op.target is not aten._log_softmax.default:
        return run
    logits, dim, _ = run.op.args
    is_spare = (
        logits.value in run.frees
        and logits.value not in shared
        and values[logits.value].nbytes == logits.layout.dense_bytes
    )
    if is_spare and _is_wide_matrix(logits, dim) and is_host(logits.layout.device):
        return dataclasses.replace(run, call=_log_softmax_in_place)
    return run


def _is_wide_matrix(ref: Ref, dim: int) -> bool:
    """Whether it has many classes in its last dimension, in full precision and without gaps."""
    layout = ref.layout
    is_matrix = len(layout.shape) == 2 and layout.is_contiguous and dim in (1, -1)
    return is_matrix and layout.shape[1] >= _LEAST_CLASSES and not layout.is_half


def _log_softmax_in_place(logits: torch.Tensor, dim: int, is_widened: bool) -> torch.Tensor:
    return aten._log_softmax.out(logits, dim, is_widened, out=logits)
