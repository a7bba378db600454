"""Predicts a kernel's time and workspace from its sizes alone, for any accelerator.

Time follows the roofline model (Williams, Waterman and Patterson, 2009), except that it adds
arithmetic and memory traffic instead of taking the larger. The rates are nominal, which is enough,
because a plan depends only on the ratios between operators.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.flop_counter import bmm_flop, conv_flop_count

from memfit._torch import op_traits
from memfit._torch.layout import Layout, dense_bytes_of
from memfit._torch.op_traits import Trait
from memfit._torch.tensors import is_operator, named_arguments

_NANOSECONDS = {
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
    "cross_entropy": 0.8,
    "apply_mask": 0.8,
    "index": 1.5,
    **dict.fromkeys(("exp", "log", "tanh", "gelu", "silu", "sigmoid", "erf", "sin", "cos"), 0.45),
}
"""What one CPU core takes for an element beyond moving its bytes, by the first key in the name."""
_FUSED_NANOSECONDS = 1.2
"""The most that generated code takes for an element, even where PyTorch's kernel is slower."""
_SOFTMAX_FLOPS = 64
"""Attention's softmax takes about as long as this many operations for each score."""


class Rates(NamedTuple):
    flops: float
    bytes_per_second: float
    launch_seconds: float


class Convolution(NamedTuple):
    """The operands of a convolution, whether it runs forward or backward."""

    image: Layout
    weight: Layout
    result: Layout
    settings: Sequence[Any]
    """Its stride, padding, dilation, transposed, output_padding and groups."""
    gradients: Sequence[bool]
    """Whether the image's gradient and the weight's are computed. It is empty going forward."""

    @property
    def is_transposed(self) -> bool:
        return self.settings[3]

    @property
    def groups(self) -> int:
        return self.settings[5]

    @property
    def has_strided_image_gradient(self) -> bool:
        return any(self.gradients[:1]) and max(self.settings[0]) > 1


@dataclass(frozen=True)
class KernelCall:
    """One call of an operator, with layouts for its tensors."""

    name: str
    target: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inputs: Sequence[Layout]
    """The tensors among the arguments, in order."""
    outputs: Sequence[Layout]
    """The new tensors among the results."""
    is_random: bool

    @property
    def layouts(self) -> list[Layout]:
        return [*self.inputs, *self.outputs]

    @property
    def is_half(self) -> bool:
        return any(layout.is_half for layout in self.layouts)

    def has(self, traits: Trait) -> bool:
        return op_traits.has(self.name, traits)

    def argument(self, name: str) -> Any:
        """The argument with this name in the schema, or None if it was not given."""
        if not is_operator(self.target):
            return None
        return named_arguments(self.target, self.args, dict(self.kwargs)).get(name)

    @property
    def convolution(self) -> Convolution:
        if self.name == "convolution":
            return Convolution(self.inputs[0], self.inputs[1], self.outputs[0], self.args[3:9], ())
        result, image, weight = self.inputs[:3]
        return Convolution(image, weight, result, self.args[4:10], self.args[10][:2])

    @property
    def unpacked_weight(self) -> Layout | None:
        """The weight that a product makes of a packed one, for the time that it runs."""
        shape = self.argument("shapeB") if self.has(Trait.DEQUANTISES) else None
        return shape and self.inputs[0]._replace(shape=tuple(shape), stride=(shape[1], 1))

    @property
    def attention(self) -> Sequence[Layout]:
        """The query, the key and the value."""
        first = int(self.name.endswith("backward"))
        return self.inputs[first : first + 3]


class KernelModel:
    """The kernels of an accelerator about which nothing more is known."""

    has_fused_dropout = True
    """Otherwise eager dropout draws a mask and multiplies, and a plan can keep the mask alone."""
    compiles_channels_last = False
    """Whether images are best kept with channels last between Inductor's kernels."""
    input_alignment_bytes = 16
    """Inductor's code copies an input whose address is not a multiple of this."""
    prefers_foreach = True
    """Whether optimizers step all parameters at once by default."""
    attention_tile_keys = 128
    """How many keys attention's kernel takes at once."""
    attention_backward_factor = 2.0
    """How many times as long as its forward kernel attention's backward kernel takes."""
    collectives_copy = False
    """Whether the process group makes a copy of what it gathers or reduces."""
    most_reused_bytes: int | None = None
    """A larger block is asked of the operating system each time, and is slow to write."""

    def rates(self, call: KernelCall | None) -> Rates:
        """`call` decides the precision of the arithmetic, and is None for a fused kernel."""
        return Rates(3e14 if call and call.is_half else 4e13, 1.5e12, 5e-6)

    def seconds(self, call: KernelCall) -> float:
        flops = self.flops(call)
        nanoseconds = 0.0 if flops else _nanoseconds(call.name) * _elements(call)
        unpacked = [weight] * 2 if (weight := call.unpacked_weight) else []
        return self.roofline(self.rates(call), [*call.layouts, *unpacked], flops, nanoseconds)

    def fused_seconds(self, calls: Sequence[KernelCall], layouts: Sequence[Layout]) -> float:
        """The time of one generated kernel that does all of `calls` and moves only `layouts`."""
        each = (min(_nanoseconds(c.name), _FUSED_NANOSECONDS) * _elements(c) for c in calls)
        return self.roofline(self.rates(None), layouts, 0, sum(each))

    def roofline(
        self, rates: Rates, layouts: Sequence[Layout], flops: float, nanoseconds: float
    ) -> float:
        """`nanoseconds` is what one CPU core would need for work other than products."""
        seconds = traffic_bytes(layouts) / rates.bytes_per_second + flops / rates.flops
        # An accelerator is about 1,000 cores, and such kernels pass over their data twice at most.
        return rates.launch_seconds + seconds + min(1e-12 * nanoseconds, seconds)

    def flops(self, call: KernelCall) -> float:
        shapes = [layout.shape for layout in call.inputs]
        if call.has(Trait.PRODUCT):
            left, right = shapes[1:3] if "add" in call.name else shapes[:2]
            return bmm_flop((1, math.prod(left[:-1]), left[-1]), (1, *right[-2:]))
        if weight := call.unpacked_weight:
            return 2 * math.prod(shapes[0]) * weight.shape[0]
        if op_traits.is_convolution(call.name):
            # PyTorch's formula for the backward pass counts a grouped weight once for each group.
            image, weight, result, _, gradients = convolution = call.convolution
            sizes = list(image.shape), list(weight.shape), list(result.shape)
            passes = sum(gradients) if gradients else 1
            return passes * conv_flop_count(*sizes, convolution.is_transposed)
        if op_traits.is_attention(call.name):
            query, key, value = (layout.shape for layout in call.attention)
            scores = math.prod(query[:-1]) * key[-2] * self.visited_share(call)
            forward = scores * (2 * query[-1] + 2 * value[-1] + _SOFTMAX_FLOPS)
            return forward * (
                self.attention_backward_factor if call.name.endswith("backward") else 1
            )
        if "_rnn" in call.name:
            weights = sum(math.prod(shape) for shape in shapes[1:] if len(shape) == 2)
            return 2 * math.prod(shapes[0][:-1]) * weights
        return 0

    def visited_share(self, call: KernelCall) -> float:
        """The share of attention's scores that are computed. A causal kernel skips whole tiles."""
        if not call.argument("is_causal"):
            return 1.0
        rows = max(call.attention[0].shape[-2], 1)
        return min((rows + self.attention_tile_keys) / (2 * rows), 1.0)

    def most_workspace_bytes(self, call: KernelCall) -> int:
        """An upper bound. It decides whether a trial run fits, and stands in where none does."""
        return 0 if call.has(Trait.NO_WORKSPACE) else 2 * dense_bytes_of(call.layouts)

    def likely_workspace_bytes(self, call: KernelCall) -> int:
        """The best guess, for `plan`, which can measure nothing."""
        return 0

    def scales_with_batch(self, call: KernelCall, smaller: KernelCall) -> bool:
        """Whether this convolution's workspace is at most twice that of half its batch."""
        return False


def traffic_bytes(layouts: Sequence[Layout]) -> int:
    return sum(min(layout.dense_bytes, layout.span_bytes) for layout in layouts)


def repacked_bytes(call: KernelCall) -> int:
    """The bytes of the inputs that a kernel which wants dense ones has to copy first."""
    images = [layout for layout in call.layouts if len(layout.shape) == 4]
    are_channels_last = all(image.is_channels_last for image in images)
    return copied_bytes(call.inputs, call.has(Trait.EITHER_IMAGE_LAYOUT) and are_channels_last)


def copied_bytes(inputs: Sequence[Layout], takes_channels_last: bool) -> int:
    """The bytes of the inputs that are neither contiguous nor, if that will do, channels-last."""
    strided = (layout for layout in inputs if not layout.is_contiguous)
    return dense_bytes_of(x for x in strided if not (takes_channels_last and x.is_channels_last))


def rnn_layers(call: KernelCall) -> int:
    hidden = call.outputs[1].shape
    return hidden[0] if len(hidden) == 3 else 1


def is_fused_optimizer_kernel(call: KernelCall) -> bool:
    return call.name.startswith(("_foreach", "_fused_adam", "_fused_sgd"))


def _elements(call: KernelCall) -> int:
    return max(layout.numel for layout in call.layouts)


@functools.cache
def _nanoseconds(name: str) -> float:
    return next((each for word, each in _NANOSECONDS.items() if word in name), 0.0)
