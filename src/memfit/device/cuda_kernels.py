"""The time and workspace of PyTorch's CUDA kernels.

The workspace formulas follow each kernel's host code, and `make architectures-cuda` holds them
against what the caching allocator sees. cuDNN does not say beforehand what it will take, so the
figures for its convolutions, RNNs and attention are guesses that no test has checked.
"""

import math

import torch

from memfit._torch import op_traits
from memfit._torch.layout import Layout, dense_bytes_of
from memfit._torch.op_traits import Trait
from memfit._torch.tensors import is_pointwise
from memfit.device.cards import Card
from memfit.device.kernels import (
    KernelCall,
    KernelModel,
    Rates,
    is_fused_optimizer_kernel,
    repacked_bytes,
    rnn_layers,
)

USUAL_CARD = Card("a GPU", 0.0, (8, 0), 108, 400, 200, 53, 1667, 25)
"""Stands for a card that is not in the table."""
_ARITHMETIC_SHARE, _BANDWIDTH_SHARE = 0.75, 0.9
"""The shares of the maker's peak rates that large kernels reach."""
_LAUNCH_SECONDS = 5e-6
_SMALL_BUFFERS_BYTES = 2**13
"""Allows for a few scalars and semaphores, each in a block of its own."""
_WITHOUT_WORKSPACE = frozenset(
    """bernoulli bernoulli_ flip floor_divide gather hardswish_backward index_copy_ index_select
    native_dropout native_dropout_backward normal normal_ rand rand_like randint randn randn_like
    repeat scatter tril triu uniform uniform_""".split()  # noqa: SIM905
)
"""These have a CUDA kernel of their own, where the CPU's makes temporaries."""


class CudaKernels(KernelModel):
    attention_backward_factor = 2.5  # It has five products, and the forward kernel two.

    def __init__(self, card: Card) -> None:
        self._card = card

    def rates(self, call: KernelCall | None) -> Rates:
        card = self._card
        teraflops = card.single_teraflops
        if call is not None and call.is_half:
            teraflops = card.half_teraflops
        elif call is not None and _allows_tf32(call):
            teraflops = card.tf32_teraflops
        bandwidth = 1e9 * card.memory_gigabytes_per_second * _BANDWIDTH_SHARE
        return Rates(1e12 * teraflops * _ARITHMETIC_SHARE, bandwidth, _LAUNCH_SECONDS)

    def most_workspace_bytes(self, call: KernelCall) -> int:
        if call.has(Trait.NO_WORKSPACE) or is_fused_optimizer_kernel(call):
            return 0
        known_bytes = self._workspace_bytes(call)
        if op_traits.is_convolution(call.name):
            return 2 * (known_bytes or 0) + 2 * dense_bytes_of(call.layouts)
        if "_rnn" in call.name and call.outputs:
            gates = 6 * rnn_layers(call) * call.outputs[0].dense_bytes
            return gates + 4 * dense_bytes_of(call.inputs) + 2**16
        if known_bytes is None:
            return 2 * dense_bytes_of(call.layouts) + _SMALL_BUFFERS_BYTES
        return known_bytes + _SMALL_BUFFERS_BYTES if known_bytes else 0

    def likely_workspace_bytes(self, call: KernelCall) -> int:
        return self._workspace_bytes(call) or 0

    def _workspace_bytes(self, call: KernelCall) -> int | None:
        """Returns None for a kernel that has no formula."""
        name, inputs = call.name, call.inputs
        if name in _WITHOUT_WORKSPACE or call.has(Trait.NO_WORKSPACE):
            return 0
        if call.has(Trait.REDUCTION) and len(inputs) == 1:
            return self._reduction_bytes(call)
        if name == "where":  # Unlike other pointwise kernels, it converts its operands first.
            wanted = call.outputs[0].dtype if call.outputs else inputs[-1].dtype
            return sum(
                layout.numel * wanted.itemsize for layout in inputs[1:] if layout.dtype != wanted
            )
        if is_pointwise(call.target) or op_traits.has(name.removesuffix("_"), Trait.ONE_LOOP):
            return 0
        if call.has(Trait.PRODUCT):
            return dense_bytes_of([layout for layout in inputs if not layout.is_blas_matrix][-2:])
        if call.has(Trait.DEQUANTISES):  # Scales that are quantised too take a 16th of the weight.
            weight_bytes = weight.dense_bytes if (weight := call.unpacked_weight) else 0
            return weight_bytes + weight_bytes // 16 + repacked_bytes(call)
        if op_traits.is_attention(name):
            return _attention_bytes(call)
        if op_traits.is_convolution(name):
            return _convolution_bytes(call)
        if name == "embedding_dense_backward":
            return _embedding_gradient_bytes(call)
        if name == "_softmax_backward_data":  # It first multiplies the gradient by the output.
            return repacked_bytes(call) + max(layout.dense_bytes for layout in inputs)
        if name == "cross_entropy_gradient":  # It makes five columns, each in a block of its own.
            return 5 * (8 * inputs[0].shape[0] + 512)
        if name == "roll":  # It rolls one dimension after another.
            return min(len(call.argument("dims") or ()), 2) * inputs[0].dense_bytes
        if name == "_safe_softmax":
            return repacked_bytes(call) + inputs[0].numel + inputs[0].numel // inputs[0].shape[-1]
        if "batch_norm" in name:
            return repacked_bytes(call) + _batch_norm_bytes(call)
        if "_norm" in name and ("layer" in name or "group" in name or "rms" in name):
            return _contiguous_copy_bytes(call) + self._norm_bytes(call)
        if call.has(Trait.PACKS_INPUTS) or name.startswith(("upsample", "nll_loss")):
            return repacked_bytes(call)
        return None

    def _reduction_bytes(self, call: KernelCall) -> int:
        """Thread blocks that share an output leave their partial results in a buffer.

        This bounds the buffer that `setReduceConfig` in ATen's Reduce.cuh asks for.
        """
        source, outputs = call.inputs[0], max((layout.numel for layout in call.outputs), default=1)
        result = call.outputs[0].dtype if call.outputs else source.dtype
        is_converted = call.name in ("sum", "prod", "mean") and result != source.dtype
        converted = source.numel * result.itemsize if is_converted and not source.is_half else 0
        is_simple = call.name in ("sum", "mean", "amax", "amin", "prod", "linalg_vector_norm")
        partial_bytes = max(result.itemsize, source.dtype.itemsize, 4) if is_simple else 32
        if source.span_bytes >= 2**31:  # It runs in parts, which add into a wider copy.
            converted += outputs * partial_bytes
        length, blocks = source.numel // max(outputs, 1), 16 * self._card.multiprocessors
        if length < 1024:
            return converted
        if _reduces_innermost(source, call.argument("dim")):
            return converted + partial_bytes * min(blocks + source.numel // 2**13, source.numel)
        if outputs > 128 * blocks:
            return converted
        # A block handles 128 outputs, and leaves 128 partial results for each of them.
        groups = -(-outputs // 128)
        sharers = max(min(-(-blocks // groups), -(-length // 64)), -(-length // 1024))
        return converted + partial_bytes * outputs * sharers * min(outputs, 128)

    def _norm_bytes(self, call: KernelCall) -> int:
        """Group norm keeps sums for each image's channels, and layer norm for bands of rows."""
        first = call.inputs[0]
        if "group" in call.name:
            return 24 * math.prod(first.shape[:2])
        if not call.name.endswith("backward"):
            return 0
        width = math.prod(call.argument("normalized_shape"))
        is_tall = first.numel > 2**16 * width and width < 16 * self._card.multiprocessors
        if not is_tall:
            return 0
        bands = min(first.numel // width // 32, 2**20 // width + 1)
        return bands * width * (8 + 8)


def _allows_tf32(call: KernelCall) -> bool:
    if not call.inputs or call.inputs[0].dtype is not torch.float32:
        return False
    if op_traits.is_convolution(call.name):
        return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return call.has(Trait.PRODUCT) and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _reduces_innermost(source: Layout, dims: int | list[int] | None) -> bool:
    """Whether the dimension whose elements lie closest together is among the reduced ones."""
    rank = len(source.shape)
    dims = [dims] if isinstance(dims, int) else dims or list(range(rank))
    steps = {dim: source.stride[dim] for dim in range(rank) if source.shape[dim] > 1}
    return not steps or min(steps, key=steps.__getitem__) in [dim % rank for dim in dims]


def _contiguous_copy_bytes(call: KernelCall) -> int:
    return dense_bytes_of(layout for layout in call.inputs if not layout.is_contiguous)


def _batch_norm_bytes(call: KernelCall) -> int:
    """With channels last, up to 128 blocks each leave a few partial sums for every channel."""
    image = call.inputs[0]
    channels = image.shape[1] if len(image.shape) > 1 else 1
    return channels * (32 + (0 if image.is_contiguous and len(image.shape) > 2 else 128 * 16))


def _attention_bytes(call: KernelCall) -> int:
    query, key, value = call.attention
    batch, heads, rows, width = (1, 1, *query.shape)[-4:]
    padded_rows = batch * heads * -(-rows // 128) * 128
    padded_width = -(-max(width, value.shape[-1]) // 64) * 64
    sums_bytes = 4 * padded_rows * padded_width
    if not call.name.endswith("backward"):
        if "flash" in call.name:  # With few tiles, the keys are split among up to 128 blocks.
            return min(128, -(-key.shape[-2] // 64), 2**15 // max(padded_rows, 1)) * sums_bytes
        return sums_bytes if query.is_half and value.shape[-1] > 128 else 0
    # The query's gradient is summed in float32, and grouped keys' gradients for each query head.
    groups = heads // max(key.shape[-3], 1)
    grouped_bytes = groups * (key.dense_bytes + value.dense_bytes) if groups > 1 else 0
    output = call.inputs[5 if "efficient" in call.name and call.argument("attn_bias") else 4]
    strided = (layout for layout in (call.inputs[0], output) if not _is_rows_first(layout))
    total = sums_bytes + 8 * padded_rows + grouped_bytes + dense_bytes_of(strided)
    if "efficient" in call.name:
        # With wide heads in half precision, the key's and the value's gradients are summed too.
        is_summed = query.is_half and padded_width > 64
        total += sums_bytes // 64 + (4 * groups * (key.numel + value.numel) if is_summed else 0)
    return total


def _is_rows_first(layout: Layout) -> bool:
    """Whether it is stored as (batch, row, head, width), which is how the kernels read it."""
    if len(layout.shape) != 4:
        return False
    shape, stride = ([dims[0], dims[2], dims[1], dims[3]] for dims in (layout.shape, layout.stride))
    return layout._replace(shape=tuple(shape), stride=tuple(stride)).is_contiguous


def _convolution_bytes(call: KernelCall) -> int:
    """Tensor cores want channels last, so cuDNN copies other operands into that layout."""
    image, weight, result = call.convolution[:3]
    copies = dense_bytes_of((image, weight, result)) if image.is_contiguous else 0
    return repacked_bytes(call) + copies


def _embedding_gradient_bytes(call: KernelCall) -> int:
    """Above 3,072 indices it sorts them, and sums each run of at most ten rows in float32."""
    (gradient, indices), table = call.inputs[:2], call.outputs[0]
    copies = _contiguous_copy_bytes(call)
    if indices.numel <= 3072 and not call.argument("scale_grad_by_freq"):
        return copies
    runs = indices.numel // 10 + min(indices.numel, table.shape[0])
    return copies + runs * gradient.shape[-1] * max(table.dtype.itemsize, 4) + 96 * indices.numel
