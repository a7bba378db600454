"""The one table of what memfit knows about each operator, by its name without an overload.

It lists ATen's operators, memfit's own, and the 4-bit ones of bitsandbytes. An operator that is not
listed has no trait, and every user of the table then takes its most cautious course.
"""

import enum
import functools


class Trait(enum.Flag):
    """A fact about an operator that its schema and tags do not give."""

    NONE = 0

    # What the operator computes.
    ROWWISE = enum.auto()
    """Each element of the output depends on the same element of the inputs, and on no other."""
    PRODUCT = enum.auto()
    """It is a matrix product."""
    DEQUANTISES = enum.auto()
    """It is a pure function of a packed weight, whose shape is among its arguments."""
    REDUCTION = enum.auto()
    """It reduces over dimensions with PyTorch's common reduction kernel."""
    SELECTS = enum.auto()
    """It picks elements, so a recomputed input that differs in its last bit may change the pick."""
    TAKES_ZEROS = enum.auto()
    """Any integer input may be all zeros, which is what a trial run gives it."""

    # How its eager kernel uses memory.
    IN_PLACE = enum.auto()
    """The output may be written over an input of the same layout."""
    ONE_LOOP = enum.auto()
    """It is one TensorIterator loop, which at most converts its operands first."""
    NO_WORKSPACE = enum.auto()
    """It allocates nothing but its outputs."""
    PACKS_INPUTS = enum.auto()
    """It starts by making each input contiguous."""
    ONE_BACKWARD_KERNEL = enum.auto()
    """Autograd's formula for it is one kernel, with no large intermediate result."""

    # Which layouts it takes.
    EITHER_IMAGE_LAYOUT = enum.auto()
    """It takes images with channels first or last, if all are alike, and returns that layout."""
    KEEPS_LAYOUT = enum.auto()
    """The output has its dimensions in the order that the inputs have."""
    IGNORES_LAYOUT = enum.auto()
    """The output's layout is the same whatever the layout of the inputs."""
    TAKES_GAPS = enum.auto()
    """It reads a strided input with gaps correctly. Other kernels may assume a dense one."""

    # What Inductor does with it.
    FUSES = enum.auto()
    """It joins the kernels of both its producers and its consumers."""
    FUSES_WITH_CONSUMER = enum.auto()
    """Its last stage joins the kernel of the operator that reads it."""
    FUSES_WITH_PRODUCERS = enum.auto()
    """Its inputs are computed inside its kernel, and its output is written to memory."""


_T = Trait
_LOOP = _T.ONE_LOOP | _T.FUSES | _T.TAKES_ZEROS
_ELEMENTWISE = _LOOP | _T.ROWWISE | _T.KEEPS_LAYOUT | _T.IN_PLACE
_COPY = _T.NO_WORKSPACE | _T.TAKES_ZEROS
_PACKED = _T.PACKS_INPUTS | _T.ONE_BACKWARD_KERNEL | _T.TAKES_ZEROS
_REDUCTION = _T.REDUCTION | _T.TAKES_ZEROS
_PRODUCT = _T.PRODUCT | _T.ONE_BACKWARD_KERNEL | _T.TAKES_ZEROS
_COMBINES = _T.TAKES_GAPS | _T.FUSES_WITH_PRODUCERS | _T.ONE_BACKWARD_KERNEL

_TABLE = {
    "add gelu mul neg relu sigmoid silu sub tanh": _ELEMENTWISE | _T.ONE_BACKWARD_KERNEL,
    """abs addcdiv addcmul bitwise_and bitwise_not bitwise_or clamp clamp_max clamp_min cos div elu
    elu_backward erf exp expm1 gelu_backward hardsigmoid hardsigmoid_backward hardswish
    hardtanh_backward leaky_relu leaky_relu_backward log log1p masked_fill mish pow reciprocal rsqrt
    sigmoid_backward silu_backward sin softplus_backward sqrt tanh_backward
    threshold_backward""": _ELEMENTWISE,
    """eq ge gt le lerp logical_and logical_not logical_or lt maximum minimum mse_loss_backward ne
    where""": _LOOP,
    "hardtanh": _LOOP | _T.ROWWISE | _T.KEEPS_LAYOUT,
    "rsub": _LOOP | _T.ROWWISE,
    "hardswish_backward mish_backward": _T.ROWWISE,
    "native_dropout_backward": _T.FUSES,
    # Copies and factories.
    "_to_copy": _COPY | _T.ROWWISE | _T.KEEPS_LAYOUT | _T.FUSES | _T.ONE_BACKWARD_KERNEL,
    "apply_mask relayout": _COPY | _T.ROWWISE | _T.IGNORES_LAYOUT | _T.FUSES,
    "scaled": _COPY | _T.FUSES,
    "label_weight": _T.TAKES_ZEROS,
    "clone": _COPY | _T.FUSES | _T.ONE_BACKWARD_KERNEL,
    "copy": _COPY | _T.ROWWISE | _T.ONE_BACKWARD_KERNEL,
    "cat": _COPY | _COMBINES | _T.KEEPS_LAYOUT,
    "stack": _COPY | _T.ONE_BACKWARD_KERNEL,
    "select_backward slice_backward": _COPY | _T.FUSES,
    "empty_like fill full_like ones_like zeros_like": _COPY | _T.ROWWISE,
    """arange constant_pad_nd copy_ empty empty_strided expand_copy fill_ full lift_fresh_copy
    new_empty new_empty_strided new_full new_ones new_zeros ones scalar_tensor select_scatter
    slice_scatter snapshot zero_ zeros""": _COPY,
    # Reductions, and operators that pick or index.
    "mean sum": _REDUCTION | _COMBINES | _T.ONE_LOOP | _T.IGNORES_LAYOUT,
    "amax amin": _REDUCTION | _T.ONE_LOOP | _T.FUSES_WITH_PRODUCERS,
    "all any linalg_vector_norm max min prod std var var_mean": _REDUCTION,
    "argmax argmin": _REDUCTION | _T.SELECTS,
    "argsort kthvalue multinomial sort topk": _T.SELECTS | _T.TAKES_ZEROS,
    """_unsafe_index _unsafe_index_put cumsum flip gather index index_add index_copy index_fill
    index_put index_select repeat roll scatter scatter_add scatter_reduce tril
    triu""": _T.TAKES_ZEROS,
    # Products and convolutions.
    "addmm baddbmm bmm mm": _PRODUCT | _T.TAKES_GAPS,
    "_int_mm _scaled_mm addmm_": _PRODUCT,
    "bitsandbytes::dequantize_4bit bitsandbytes::gemm_4bit": _T.DEQUANTISES,
    "convolution": _T.EITHER_IMAGE_LAYOUT | _T.ONE_BACKWARD_KERNEL,
    "convolution_backward": _T.EITHER_IMAGE_LAYOUT,
    # Attention. Its integer inputs are the seed and offset of its dropout.
    """_scaled_dot_product_cudnn_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention_backward""": _T.TAKES_ZEROS,
    # Norms, softmax, losses, pooling and upsampling.
    """_adaptive_avg_pool2d _adaptive_avg_pool2d_backward _log_softmax _softmax embedding
    embedding_dense_backward native_layer_norm_backward nll_loss_backward
    nll_loss_forward""": _PACKED,
    "cross_entropy_gradient": _T.PACKS_INPUTS | _T.TAKES_ZEROS | _T.FUSES,
    "_log_softmax_backward_data _softmax_backward_data native_layer_norm": _PACKED
    | _T.FUSES_WITH_CONSUMER,
    """_native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_batch_norm
    native_group_norm""": _PACKED | _T.EITHER_IMAGE_LAYOUT | _T.FUSES_WITH_CONSUMER,
    """avg_pool2d avg_pool2d_backward max_pool2d_with_indices max_pool2d_with_indices_backward
    native_group_norm_backward""": _PACKED | _T.EITHER_IMAGE_LAYOUT,
    "library_batch_norm library_batch_norm_backward": _T.EITHER_IMAGE_LAYOUT | _T.TAKES_ZEROS,
    "native_batch_norm_backward upsample_nearest2d_backward": _T.EITHER_IMAGE_LAYOUT,
    "upsample_nearest2d": _T.EITHER_IMAGE_LAYOUT | _T.FUSES_WITH_CONSUMER,
    """adaptive_max_pool2d_backward max_pool3d_with_indices_backward nll_loss2d_backward
    nll_loss2d_forward""": _T.TAKES_ZEROS,
}
_TRAITS = {name: traits for names, traits in _TABLE.items() for name in names.split()}


@functools.cache
def has(name: str, traits: Trait) -> bool:
    """Whether the operator has any of the traits."""
    return bool(_TRAITS.get(name, Trait.NONE) & traits)


def is_attention(name: str) -> bool:
    return name.startswith("_scaled_dot_product")


def is_convolution(name: str) -> bool:
    return name in ("convolution", "convolution_backward")


def is_empty_factory(name: str) -> bool:
    """Whether it only allocates, and leaves the contents undefined."""
    return name.startswith(("empty", "new_empty"))
