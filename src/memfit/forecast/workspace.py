"""The workspace that a kernel is likely to take, where `estimates` gives the most that it could.

The CPU's figures are measured. CUDA's are read from PyTorch's source.
"""

import math
from collections.abc import Sequence

from memfit._torch.as_cuda import kind_of
from memfit._torch.tensors import convolution_kernel, name_of
from memfit.compiler import estimates
from memfit.compiler.costs import Cost, Costs
from memfit.compiler.ir import Layout, Op, Value, allocated_bytes
from memfit.compiler.slicing.loop import Loop

_CHANNEL_BLOCK = 16
_PICTURE_CHANNELS = 3
_PACKING = ("softmax", "layer_norm", "group_norm", "upsample", "pool2d", "nll_loss", "embedding")
"""Kernels that start with a contiguous copy of their inputs."""


def likely_bytes(op: Op, values: Sequence[Value]) -> int:
    inputs = [ref.layout for ref in op.refs]
    outputs = [values[value].layout for value in op.writes]
    if not inputs or not outputs:
        return 0
    name = name_of(op.target)
    if name in estimates.PRODUCTS:
        return _dense([it for it in inputs if not estimates.is_matrix(it)][-2:])
    packed = [it for it in inputs if not (it.is_contiguous or _is_channels_last(it, name))]
    own_bytes = _on_cuda if kind_of(inputs[0].device) == "cuda" else _on_cpu
    is_packing = "convolution" in name or any(word in name for word in _PACKING)
    return _dense(packed) * is_packing + own_bytes(name, op, inputs, outputs)


def unseen_bytes(op: Op, values: Sequence[Value]) -> int:
    """An RNN layer's last output is a reserve for its backward pass, and empty if it is fake."""
    if name_of(op.target) != "mkldnn_rnn_layer":
        return 0
    return 15 * values[op.writes[0]].nbytes + 4 * op.refs[0].layout.dense_bytes


def _on_cpu(name: str, op: Op, inputs: list[Layout], outputs: list[Layout]) -> int:
    if name in ("convolution", "convolution_backward"):
        return _convolution_bytes(name, op, inputs, outputs)
    if name in ("native_batch_norm_backward", "mse_loss"):
        return inputs[0].dense_bytes
    if name == "upsample_nearest2d":
        return _dense([inputs[0], outputs[0]]) * inputs[0].is_contiguous
    return inputs[0].numel * (name == "_safe_softmax")


def _convolution_bytes(name: str, op: Op, inputs: list[Layout], outputs: list[Layout]) -> int:
    """oneDNN copies images into blocks of channels, and back. Other kernels unfold them."""
    is_backward = name.endswith("backward")
    result, image, weight = inputs[:3] if is_backward else (outputs[0], *inputs[:2])
    settings = op.args[3 + is_backward : 9 + is_backward]
    if "Mkldnn" not in str(convolution_kernel(image.shape, weight.shape, image.dtype, settings)):
        taps = math.prod(weight.shape[2:])
        unfolded = image.shape[0] * weight.shape[1] * math.prod(result.shape[2:])
        return unfolded * taps * image.dtype.itemsize * (taps > 1)
    if _is_channels_last(image, name):
        return weight.dense_bytes
    image_bytes = _blocked_bytes(image) * (image.shape[1] > _PICTURE_CHANNELS)
    if not is_backward:
        return max(image_bytes + weight.dense_bytes, _blocked_bytes(result))
    is_strided = op.args[10][0] and max(op.args[4]) > 1
    return max(image_bytes + _blocked_bytes(result), 2 * image_bytes * is_strided)


def _on_cuda(name: str, op: Op, inputs: list[Layout], outputs: list[Layout]) -> int:
    if name == "convolution":  # Tensor cores want channels last, and cuDNN makes copies so.
        return _dense([*inputs[:2], outputs[0]]) * inputs[0].is_contiguous
    if name == "convolution_backward":
        return _dense(inputs[:3]) * inputs[1].is_contiguous
    if name.startswith("_scaled_dot_product") and name.endswith("backward"):
        # The query's gradient is summed in single precision, and grouped keys' for each head.
        query, key = inputs[1:3]
        groups = query.shape[1] // key.shape[1]
        return 4 * query.numel + 2 * groups * key.dense_bytes * (groups > 1)
    return inputs[0].numel * (name == "_safe_softmax")


def _dense(layouts: Sequence[Layout]) -> int:
    return sum(layout.dense_bytes for layout in layouts)


def _blocked_bytes(image: Layout) -> int:
    channels = max(image.shape[1], 1)
    return image.dense_bytes // channels * -(-channels // _CHANNEL_BLOCK) * _CHANNEL_BLOCK


def _is_channels_last(layout: Layout, name: str) -> bool:
    """For a kernel that takes it so."""
    is_image = len(layout.shape) == 4 and "softmax" not in name and "layer_norm" not in name
    return is_image and not layout.is_contiguous and layout.same_as(layout.channels_last())


class CudaCosts(Costs):
    """For a CPU that stands for CUDA, where what has been measured on it does not apply."""

    def of(self, op: Op, values: Sequence[Value], room_bytes: int) -> Cost:
        if isinstance(op.target, Loop):
            return super().of(op, values, room_bytes)
        workspace_bytes = allocated_bytes(likely_bytes(op, values), self.device)
        return Cost(estimates.seconds(op, values), workspace_bytes, False)
