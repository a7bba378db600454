"""An operator's time and workspace, from its sizes alone.

Times are a roofline on nominal rates: a plan depends only on their ratios. Workspace estimates
stand in where an operator cannot be run within the budget, so they must err high.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from memfit._torch.as_cuda import kind_of
from memfit._torch.tensors import name_of
from memfit.compiler import kernels
from memfit.compiler.ir import Layout, Op, Value, allocated_bytes


class _Rates(NamedTuple):
    flops: float
    half_flops: float
    bytes_per_second: float
    launch_seconds: float


_CPU_CORE = _Rates(9.5e10, 9.5e10, 1.1e10, 1e-5)
_ACCELERATOR = _Rates(4e13, 3e14, 1.5e12, 5e-6)

PRODUCTS = frozenset({"mm", "addmm", "addmm_", "bmm", "baddbmm", "_scaled_mm", "_int_mm"})
_CPU_NANOSECONDS = {
    "batch_norm_backward": 0.7,
    "batch_norm": 3.7,
    "group_norm_backward": 1.5,
    "_norm": 0.8,
    "max_pool2d_with_indices_backward": 0.5,
    "max_pool": 12.0,
    "pool": 6.0,
    "upsample": 4.0,
    "_safe_softmax": 4.0,
    "softmax_backward": 0.3,
    "softmax": 1.2,
    "apply_mask": 0.8,
    "index": 1.5,
    **dict.fromkeys(("exp", "log", "tanh", "gelu", "silu", "sigmoid", "erf", "sin", "cos"), 0.45),
}
"""For each element, beyond moving its bytes, by the first word that is in the operator's name."""
_CPU_DRAW_SECONDS = 1.1e-8
"""For each element, on one core however many there are."""
_FUSED_NANOSECONDS = 1.2
"""The most that generated code takes where PyTorch's kernel is not vectorised."""
_NO_WORKSPACE = frozenset(
    """_to_copy apply_mask arange cat clone constant_pad_nd copy copy_ empty
    empty_like empty_strided expand_copy fill fill_ full full_like lift_fresh_copy new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like relayout scalar_tensor
    select_backward select_scatter slice_backward slice_scatter snapshot stack zero_ zeros
    zeros_like""".split()  # noqa: SIM905
)
_ONE_LOOP = kernels.ELEMENTWISE | frozenset(
    """amax amin eq ge gt hardtanh le lerp logical_and logical_not logical_or lt maximum mean
    minimum mse_loss_backward ne rsub sum where""".split()  # noqa: SIM905
)
_PACKS_INPUTS = frozenset(
    """_adaptive_avg_pool2d _adaptive_avg_pool2d_backward _log_softmax _log_softmax_backward_data
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _softmax
    _softmax_backward_data avg_pool2d avg_pool2d_backward embedding embedding_dense_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward native_batch_norm native_group_norm
    native_group_norm_backward native_layer_norm native_layer_norm_backward nll_loss_backward
    nll_loss_forward""".split()  # noqa: SIM905
)
_ONE_BACKWARD_KERNEL = frozenset(
    """_to_copy add cat clone convolution copy gelu mean mul neg relu sigmoid silu stack sub sum
    tanh""".split()  # noqa: SIM905
)
_CHANNEL_BLOCK = 16
_SCALARS_BYTES = 256
_GENERATOR_BYTES = 6 * 1024


def seconds(op: Op, values: Sequence[Value]) -> float:
    outputs = [values[value].layout for value in op.writes]
    layouts = [*(ref.layout for ref in op.refs), *outputs]
    if not layouts:
        return 0.0
    name, largest = name_of(op.target), max(layouts, key=lambda layout: layout.numel)
    flops, passes, efficiency, drawn = _flops(name, op, outputs), 1, 1.0, 0.0
    if kind_of(largest.device) == "cpu":
        # oneDNN copies a convolution's operands into blocks of channels and back.
        passes = 3 if name.startswith("convolution") else 1
        efficiency = 1.0 if name in PRODUCTS else 0.68
        drawn = largest.numel * _CPU_DRAW_SECONDS if op.draws_on and not flops else 0.0
    nanoseconds = 0.0 if flops else _nanoseconds(name) * largest.numel
    return drawn + _roofline(layouts * passes, flops / efficiency, nanoseconds)


def fused_seconds(ops: Sequence[Op], layouts: Sequence[Layout], values: Sequence[Value]) -> float:
    """One generated kernel that does all of `ops`, and reads or writes only `layouts`."""
    nanoseconds = 0.0
    for op in ops:
        own = (*(ref.layout for ref in op.refs), *(values[value].layout for value in op.writes))
        each = min(_nanoseconds(name_of(op.target)), _FUSED_NANOSECONDS)
        nanoseconds += each * max(layout.numel for layout in own)
    return _roofline(layouts, 0, nanoseconds)


def _roofline(layouts: Sequence[Layout], flops: float, cpu_nanoseconds: float) -> float:
    largest = max(layouts, key=lambda layout: layout.numel)
    on_cpu = kind_of(largest.device) == "cpu"
    rates, cores = (_CPU_CORE, torch.get_num_threads()) if on_cpu else (_ACCELERATOR, 1)
    total = sum(min(it.dense_bytes, it.span_bytes) for it in layouts) / rates.bytes_per_second
    total += flops / (rates.half_flops if largest.dtype.itemsize < 4 else rates.flops)
    # On a GPU such kernels take a few passes over their data, at most.
    total += 1e-9 * cpu_nanoseconds if on_cpu else min(1e-12 * cpu_nanoseconds, total)
    return rates.launch_seconds + total / cores


@functools.cache
def _nanoseconds(name: str) -> float:
    return next((each for word, each in _CPU_NANOSECONDS.items() if word in name), 0.0)


def _flops(name: str, op: Op, outputs: Sequence[Layout]) -> float:
    shapes = [ref.layout.shape for ref in op.refs]
    if name in PRODUCTS:
        left, right = shapes[1:3] if "add" in name else shapes[:2]
        return 2 * math.prod(left) * right[-1]
    if name == "convolution":
        per_filter = math.prod(shapes[0]) if op.args[6] else outputs[0].numel
        return 2 * per_filter * math.prod(shapes[1][1:])
    if name == "convolution_backward":
        per_filter = math.prod(shapes[1] if op.args[7] else shapes[0])
        return 2 * per_filter * math.prod(shapes[2][1:]) * sum(op.args[10][:2])
    if name.startswith("_scaled_dot_product"):
        is_backward = name.endswith("backward")
        query, key, value = shapes[is_backward : is_backward + 3]
        # Two products, and a softmax worth about 64 operations for each score.
        forward = 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1] + 32)
        return forward * (2 if is_backward else 1)
    if "_rnn" in name:
        weights = sum(math.prod(shape) for shape in shapes[1:] if len(shape) == 2)
        return 2 * math.prod(shapes[0][:-1]) * weights
    return 0


def workspace_bytes(op: Op, values: Sequence[Value]) -> int:
    inputs = [ref.layout for ref in op.refs]
    outputs = [values[value].layout for value in op.writes]
    if not inputs and not outputs:
        return 0
    device = (outputs or inputs)[0].device
    nbytes = _family_bytes(name_of(op.target), op, inputs, outputs)
    return allocated_bytes(nbytes + _SCALARS_BYTES, device) + generator_bytes(op)


def generator_bytes(op: Op) -> int:
    """A generator's state passes through a tensor when it is saved."""
    return _GENERATOR_BYTES if op.draws_on else 0


def _family_bytes(name: str, op: Op, inputs: list[Layout], outputs: list[Layout]) -> int:
    def dense(layouts: Sequence[Layout]) -> int:
        return sum(layout.dense_bytes for layout in layouts)

    every = [*inputs, *outputs]
    is_half = any(layout.dtype.is_floating_point and layout.dtype.itemsize < 4 for layout in every)
    on_cpu = kind_of(every[0].device) == "cpu"
    widest = max(layout.dtype.itemsize for layout in every)
    unpacked = dense([layout for layout in inputs if not layout.is_contiguous])
    images = [layout for layout in every if len(layout.shape) == 4]
    if name in kernels.ON_IMAGES and all(it.same_as(it.channels_last()) for it in images):
        unpacked -= dense([it for it in inputs if len(it.shape) == 4 and not it.is_contiguous])
    if name in _NO_WORKSPACE or name.startswith(("_foreach", "_fused_adam", "_fused_sgd")):
        return 0
    if name.removesuffix("_") in _ONE_LOOP:
        # The CPU converts operands to the common dtype first; reductions widen half precision.
        operands = inputs[1:] if name == "where" else inputs[:1] if "masked" in name else inputs
        if name in ("sum", "mean"):
            widest = max(widest, 4)
        converted = sum(it.numel * widest for it in operands if it.dtype.itemsize != widest)
        partial_sums = dense(outputs) * 2 * torch.get_num_threads() * (name in ("sum", "mean"))
        # oneDNN brings a strided gradient and its result into the input's layout.
        converted += 2 * unpacked * (name == "gelu_backward" and on_cpu)
        return converted + min(partial_sums, dense(inputs))
    if name in PRODUCTS:
        strided = dense([it for it in inputs if not is_matrix(it)])
        return strided + (2 * dense(every) + _per_thread(2**20) if is_half and on_cpu else 0)
    if name in _PACKS_INPUTS:
        largest = max(layout.dense_bytes for layout in every)
        statistics = 4 * sum(it.dense_bytes for it in every if it.dense_bytes * 8 <= largest)
        statistics += 8 * math.prod(every[0].shape[:2]) * ("group_norm" in name)
        rows = _per_thread(16 * max(size for it in every for size in (1, *it.shape[1:])))
        sorted_copy = 3 * dense(inputs) * (not on_cpu and name == "embedding_dense_backward")
        return unpacked * 2 + statistics + rows + sorted_copy + 2 * dense(outputs) * is_half
    if name == "native_batch_norm_backward":
        return (
            2 * unpacked + dense(outputs) * (3 if is_half else 1) + _per_thread(dense(inputs[2:]))
        )
    if name in ("_safe_softmax", "native_dropout_backward", "mse_loss"):
        copies = (2 if name == "mse_loss" else 1) + 2 * is_half
        return unpacked + inputs[0].dense_bytes * copies + inputs[0].dense_bytes // 8
    if name.startswith("_scaled_dot_product"):
        tiles = _per_thread(2 * 256 * (512 + inputs[0].shape[-1]) * 4)
        return tiles + dense(inputs[:1]) + dense(outputs) * (3 if is_half else 1)
    if name in ("bernoulli", "bernoulli_"):
        # With MKL the CPU draws into 32-bit integers. Another layout takes one more copy.
        return outputs[0].numel * 4 + dense(outputs) if outputs else inputs[0].numel * 4
    if "_rnn" in name and outputs:
        return 6 * _rnn_layers(outputs) * outputs[0].dense_bytes + 4 * dense(inputs) + 2**16
    if name.startswith("upsample"):
        return unpacked + dense(every) * (3 if is_half else 1) + _per_thread(2**14)
    if name in ("convolution", "convolution_backward"):
        return unpacked + _convolution_bytes(op, inputs, outputs, is_half)
    return 2 * dense(every) + _per_thread(2**14)


def _rnn_layers(outputs: Sequence[Layout]) -> int:
    return outputs[1].shape[0] if len(outputs[1].shape) == 3 else 1


def unseen_saved_bytes(op: Op, values: Sequence[Value]) -> int:
    """An RNN kernel returns a reserve for its backward pass, which as a fake tensor is empty."""
    if "_rnn" not in name_of(op.target):
        return 0
    outputs = [values[value].layout for value in op.writes]
    return (
        20 * _rnn_layers(outputs) * outputs[0].dense_bytes
        + 5 * op.refs[0].layout.dense_bytes
        + 2**16
    )


def backward_bytes(op: Op, values: Sequence[Value]) -> int:
    """What autograd's formula may hold, beyond the gradients of the inputs and outputs."""
    layouts = [*(ref.layout for ref in op.refs), *(values[value].layout for value in op.writes)]
    largest = max((it.dense_bytes for it in layouts if it.dtype.is_floating_point), default=0)
    name = name_of(op.target).removesuffix("_")
    is_one_kernel = name in _ONE_BACKWARD_KERNEL | PRODUCTS | _PACKS_INPUTS or "_rnn" in name
    # A view's gradient is padded to its base, and each gradient may be added to another.
    padded = (
        values[ref.value].nbytes
        for ref in op.refs
        if ref.layout.dense_bytes < values[ref.value].nbytes
    )
    return largest * (1 if is_one_kernel else 4) + 2 * max(padded, default=0)


def is_matrix(layout: Layout) -> bool:
    """Whether BLAS can read it as it is."""
    if len(layout.shape) < 2:
        return True
    (rows, columns), (row_step, column_step) = layout.shape[-2:], layout.stride[-2:]
    return (column_step == 1 and row_step >= columns) or (row_step == 1 and column_step >= rows)


def _convolution_bytes(op: Op, inputs: list[Layout], outputs: list[Layout], is_half: bool) -> int:
    """oneDNN and cuDNN copy operands into blocks of channels; other kernels unfold the image."""
    is_backward = name_of(op.target) == "convolution_backward"
    result, image, weight = inputs[:3] if is_backward else (outputs[0], *inputs[:2])

    def blocked(layout: Layout, dims: Sequence[int] = (1,)) -> int:
        padded = math.prod(-(-layout.shape[d] // _CHANNEL_BLOCK) * _CHANNEL_BLOCK for d in dims)
        return layout.dense_bytes * padded // max(math.prod(layout.shape[d] for d in dims), 1)

    transposed, groups = (op.args[7], op.args[9]) if is_backward else (op.args[6], op.args[8])
    kernel = math.prod(weight.shape[2:])
    wide, narrow = (result, image) if transposed else (image, result)
    unfolded = kernel * wide.shape[1] * math.prod(narrow.shape[2:]) * 4
    batch = image.shape[0]
    weights = blocked(weight, (0, 1) if groups == 1 else (0,))
    if is_backward and groups > 1 and not image.is_contiguous:
        # With channels last, each group's weights may be padded to whole blocks both ways.
        group = weight._replace(shape=(weight.shape[0] // groups, *weight.shape[1:]))
        weights = max(weights, groups * blocked(group, (0, 1)) // 2)
    image_gradient = is_backward and op.args[10][0]
    images = blocked(image)
    if image_gradient and max(op.args[4]) > 1:
        images *= 2
    elif image.shape[1] <= 3 and groups == 1 and not (image_gradient or transposed):
        images = 2 * image.dense_bytes  # A picture's few channels are read as they are.
    total = images + blocked(result) + weights * 2 + _per_thread(weights * is_backward)
    on_cpu = kind_of(image.device) == "cpu"
    one_dnn = on_cpu and torch.backends.mkldnn.is_available()
    if one_dnn and image.dtype is torch.float32 and torch.backends.mkldnn.enabled:
        return total + min(_per_thread(unfolded), 2 * batch * unfolded)
    if on_cpu:
        return 2 * total + 2 * batch * unfolded * image.dtype.itemsize // (2 if is_half else 4)
    return 2 * total


def _per_thread(nbytes: int) -> int:
    return nbytes * torch.get_num_threads()
