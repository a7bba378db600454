"""The time and workspace of PyTorch's CPU kernels. The figures were measured on an Intel Xeon."""

import math
from collections.abc import Sequence

import torch

from memfit._torch import op_traits
from memfit._torch.layout import Layout, dense_bytes_of
from memfit._torch.op_traits import Trait
from memfit._torch.tensors import convolution_kernel
from memfit.device import kernels
from memfit.device.kernels import Convolution, KernelCall, KernelModel, Rates

_CORE = Rates(9.5e10, 1.1e10, 1e-5)
_EFFICIENCY = 0.68
"""The share of a matrix product's rate that convolutions and attention reach."""
_DRAW_SECONDS = 1.1e-8
"""The time to draw one random number. One core draws them all."""
_FRESH_BYTES_PER_SECOND = 1.7e9
"""How fast the operating system hands out new pages when they are first written."""
_CHANNEL_BLOCK = 16
"""oneDNN stores images and weights in blocks of this many channels."""
_PICTURE_CHANNELS = 3
_PACKING = ("softmax", "layer_norm", "group_norm", "upsample", "pool2d", "nll_loss", "embedding")


class CpuKernels(KernelModel):
    has_fused_dropout = False
    compiles_channels_last = True
    input_alignment_bytes = 1
    prefers_foreach = False
    collectives_copy = True
    attention_tile_keys = 512
    most_reused_bytes: int = 2**25 - 4096  # glibc maps every block of 32 MiB or more anew.

    def rates(self, call: KernelCall | None) -> Rates:
        is_product = call is None or call.has(Trait.PRODUCT)
        return _CORE if is_product else _CORE._replace(flops=_CORE.flops * _EFFICIENCY)

    def seconds(self, call: KernelCall) -> float:
        seconds = super().seconds(call)
        if op_traits.is_convolution(call.name):
            # oneDNN copies the operands into blocks of channels and back.
            copied_bytes = 2 * kernels.traffic_bytes(call.layouts)
            seconds += copied_bytes / _CORE.bytes_per_second / torch.get_num_threads()
        if call.is_random and not self.flops(call):
            seconds += _DRAW_SECONDS * max(layout.numel for layout in call.layouts)
        made = (layout.dense_bytes for layout in call.outputs)
        fresh_bytes = sum(nbytes for nbytes in made if nbytes > self.most_reused_bytes)
        return seconds + fresh_bytes / _FRESH_BYTES_PER_SECOND / torch.get_num_threads()

    def roofline(
        self, rates: Rates, layouts: Sequence[Layout], flops: float, nanoseconds: float
    ) -> float:
        seconds = kernels.traffic_bytes(layouts) / rates.bytes_per_second + flops / rates.flops
        return rates.launch_seconds + (seconds + 1e-9 * nanoseconds) / torch.get_num_threads()

    def most_workspace_bytes(self, call: KernelCall) -> int:
        name, inputs, outputs, every = call.name, call.inputs, call.outputs, call.layouts
        if call.has(Trait.NO_WORKSPACE) or kernels.is_fused_optimizer_kernel(call):
            return 0
        repacked, is_half = kernels.repacked_bytes(call), call.is_half
        copies = 3 if is_half else 1  # Half precision is computed in float32.
        if op_traits.has(name.removesuffix("_"), Trait.ONE_LOOP):
            # oneDNN brings a strided gradient and its result into the input's layout.
            return _one_loop_bytes(call) + (2 * repacked if name == "gelu_backward" else 0)
        if call.has(Trait.PRODUCT):
            widened = 2 * dense_bytes_of(every) + _per_thread(2**20) if is_half else 0
            strided = (layout for layout in inputs if not layout.is_blas_matrix)
            return dense_bytes_of(strided) + widened
        if call.has(Trait.PACKS_INPUTS):
            return 2 * repacked + _statistics_bytes(call) + (copies - 1) * dense_bytes_of(outputs)
        if name == "native_batch_norm_backward":
            partial_sums = _per_thread(dense_bytes_of(inputs[2:]))
            return 2 * repacked + copies * dense_bytes_of(outputs) + partial_sums
        if name in ("_safe_softmax", "native_dropout_backward", "mse_loss"):
            copies += name == "mse_loss"
            return repacked + copies * inputs[0].dense_bytes + inputs[0].dense_bytes // 8
        if op_traits.is_attention(name):
            tiles = _per_thread(2 * 256 * (512 + inputs[0].shape[-1]) * 4)
            return tiles + inputs[0].dense_bytes + copies * dense_bytes_of(outputs)
        if name in ("bernoulli", "bernoulli_"):
            # MKL draws into 32-bit integers, and another layout takes one more copy.
            return 4 * (outputs or inputs)[0].numel + dense_bytes_of(outputs)
        if "_rnn" in name and outputs:
            gates = 6 * kernels.rnn_layers(call) * outputs[0].dense_bytes
            return gates + 4 * dense_bytes_of(inputs) + 2**16
        if name.startswith("upsample"):
            return repacked + copies * dense_bytes_of(every) + _per_thread(2**14)
        if op_traits.is_convolution(name):
            return repacked + _most_convolution_bytes(call.convolution)
        return 2 * dense_bytes_of(every) + _per_thread(2**14)

    def likely_workspace_bytes(self, call: KernelCall) -> int:
        name, first = call.name, call.inputs[0]
        if call.has(Trait.PRODUCT):
            strided = [layout for layout in call.inputs if not layout.is_blas_matrix]
            return dense_bytes_of(strided[-2:])
        takes_images = "softmax" not in name and "layer_norm" not in name
        repacked = kernels.copied_bytes(call.inputs, takes_images)
        if op_traits.is_convolution(name):
            return repacked + _likely_convolution_bytes(call.convolution)
        if name in ("native_batch_norm_backward", "mse_loss"):
            return first.dense_bytes
        if name == "upsample_nearest2d" and first.is_contiguous:
            return dense_bytes_of(call.layouts)
        mask_bytes = first.numel if name == "_safe_softmax" else 0
        return mask_bytes + (repacked if any(word in name for word in _PACKING) else 0)

    def scales_with_batch(self, call: KernelCall, smaller: KernelCall) -> bool:
        return _kernel_of(call.convolution) == _kernel_of(smaller.convolution)


def _one_loop_bytes(call: KernelCall) -> int:
    """Operands are converted to the common dtype first, and sums widen half precision."""
    name, inputs = call.name, call.inputs
    is_sum = name in ("sum", "mean")
    operands = inputs[1:] if name == "where" else inputs[:1] if "masked" in name else inputs
    widest = max(4 if is_sum else 1, *(layout.dtype.itemsize for layout in call.layouts))
    converted = sum(layout.numel * widest for layout in operands if layout.dtype.itemsize != widest)
    partial_sums = _per_thread(2 * dense_bytes_of(call.outputs)) if is_sum else 0
    return converted + min(partial_sums, dense_bytes_of(inputs))


def _statistics_bytes(call: KernelCall) -> int:
    """Norms keep a few copies of their small operands, and each thread keeps a few rows."""
    every = call.layouts
    largest = max(layout.dense_bytes for layout in every)
    small = 4 * sum(layout.dense_bytes for layout in every if layout.dense_bytes * 8 <= largest)
    groups = 8 * math.prod(every[0].shape[:2]) if "group_norm" in call.name else 0
    rows = _per_thread(16 * max(size for layout in every for size in (1, *layout.shape[1:])))
    return small + groups + rows


def _most_convolution_bytes(convolution: Convolution) -> int:
    """oneDNN copies the operands into blocks of channels. Other kernels unfold the image."""
    image, weight, result, _, gradients = convolution
    groups, is_backward = convolution.groups, bool(gradients)
    wide, narrow = (result, image) if convolution.is_transposed else (image, result)
    unfolded = math.prod(weight.shape[2:]) * wide.shape[1] * math.prod(narrow.shape[2:]) * 4
    weights = _blocked_bytes(weight, (0, 1) if groups == 1 else (0,))
    if is_backward and groups > 1 and not image.is_contiguous:
        # With channels last, each group's weights may be padded to whole blocks both ways.
        group = weight._replace(shape=(weight.shape[0] // groups, *weight.shape[1:]))
        weights = max(weights, groups * _blocked_bytes(group, (0, 1)) // 2)
    images = _blocked_bytes(image)
    is_picture = image.shape[1] <= _PICTURE_CHANNELS and groups == 1
    if convolution.has_strided_image_gradient:
        images *= 2
    elif is_picture and not (any(gradients[:1]) or convolution.is_transposed):
        images = 2 * image.dense_bytes  # A picture's few channels are read as they are.
    total = images + _blocked_bytes(result) + 2 * weights + _per_thread(weights * is_backward)
    batch, mkldnn = image.shape[0], torch.backends.mkldnn
    if mkldnn.is_available() and mkldnn.enabled and image.dtype is torch.float32:
        return total + min(_per_thread(unfolded), 2 * batch * unfolded)
    return 2 * total + 2 * batch * unfolded * max(image.dtype.itemsize // 4, 1)


def _likely_convolution_bytes(convolution: Convolution) -> int:
    image, weight, result, _, gradients = convolution
    if "Mkldnn" not in str(_kernel_of(convolution)):
        taps = math.prod(weight.shape[2:])
        unfolded = image.shape[0] * weight.shape[1] * math.prod(result.shape[2:])
        return unfolded * taps * image.dtype.itemsize if taps > 1 else 0
    if image.is_channels_last and not image.is_contiguous:
        return weight.dense_bytes
    image_bytes = _blocked_bytes(image) if image.shape[1] > _PICTURE_CHANNELS else 0
    if not gradients:
        return max(image_bytes + weight.dense_bytes, _blocked_bytes(result))
    other_bytes = image_bytes if convolution.has_strided_image_gradient else 0
    return image_bytes + max(_blocked_bytes(result), other_bytes)


def _kernel_of(convolution: Convolution) -> object:
    image, weight = convolution[:2]
    return convolution_kernel(image.shape, weight.shape, image.dtype, convolution.settings)


def _blocked_bytes(layout: Layout, dims: Sequence[int] = (1,)) -> int:
    """The tensor's bytes once `dims` are padded to whole blocks of channels."""
    padded = math.prod(-(-layout.shape[dim] // _CHANNEL_BLOCK) * _CHANNEL_BLOCK for dim in dims)
    return layout.dense_bytes * padded // max(math.prod(layout.shape[dim] for dim in dims), 1)


def _per_thread(nbytes: int) -> int:
    return nbytes * torch.get_num_threads()
