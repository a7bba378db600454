"""Gives batch norm the kernel that it has in eager code.

Eager code hands most batch norms on a GPU to cuDNN or MIOpen, and tracing replaces them with
PyTorch's native kernel, which is slower and rounds differently. This rewrite undoes that.
"""

import dataclasses
from typing import Any

import torch

from memfit._torch.layout import Layout
from memfit._torch.tensors import batch_norm_library, name_of, named_arguments
from memfit.compiler import kernels
from memfit.compiler.ir import Op, Ref, Value, mapped
from memfit.compiler.joint import Joint

_FORWARD = (
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training",
)
BATCH_NORM_TENSORS = ("input", "weight", "bias", "running_mean", "running_var")


def with_library_batch_norm(joint: Joint) -> Joint:
    """Returns the graph with cuDNN's or MIOpen's batch norm wherever eager code would use it."""
    values = list(joint.values)
    saved: dict[int, tuple[int, Ref]] = {}
    """Maps each saved mean to the library that made it and the backward kernel's reserve buffer."""

    def forward(op: Op) -> Op:
        if name_of(op.target) not in _FORWARD:
            return op
        given = _arguments(op)
        tensors, is_training = (
            [given.get(name) for name in BATCH_NORM_TENSORS],
            given.get("training", False),
        )
        layouts = mapped(Ref, lambda ref: ref.layout, tensors)
        library = batch_norm_library(layouts, is_training, given["eps"])
        if not library or op.outputs[1] is None:
            return op
        # The reserve is empty unless an activation is fused in, which PyTorch never asks for.
        reserve = Ref(len(values), Layout((0,), (1,), torch.uint8, layouts[0].device))
        values.append(Value(reserve.layout, 0))
        if is_training:
            saved[op.outputs[1]] = library, reserve
        args = (*tensors, is_training, given["momentum"], given["eps"])
        outputs = (*op.outputs[:3], reserve.value, *op.outputs[3:])
        return dataclasses.replace(
            op, target=kernels.library_batch_norm, args=args, kwargs={}, outputs=outputs
        )

    def backward(op: Op) -> Op:
        is_norm = name_of(op.target) == "native_batch_norm_backward"
        mean = _arguments(op)["save_mean"] if is_norm else None
        if mean is None or mean.value not in saved:
            return op
        target = kernels.library_batch_norm_backward
        args = (*saved[mean.value], *_arguments(op).values())
        return dataclasses.replace(op, target=target, args=args, kwargs={})

    forward_ops = tuple(map(forward, joint.forward))
    if len(values) == len(joint.values):
        return joint
    backward_ops = tuple(map(backward, joint.full_backward))
    return joint.rewritten(values=tuple(values), forward=forward_ops, full_backward=backward_ops)


def _arguments(op: Op) -> dict[str, Any]:
    return named_arguments(op.target, op.args, dict(op.kwargs))
