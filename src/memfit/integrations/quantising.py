"""Gives a model on the meta device the quantised layers that `from_pretrained` would."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from memfit.errors import UsageError

_GROUPED = ("awq", "gptq", "hqq")
"""With four bits, these take about as much memory as bitsandbytes' NF4."""
_ONE_BYTE = ("eetq", "fbgemm_fp8", "fp8")


class Quantisation(NamedTuple):
    """How a model's linear layers keep their weights."""

    bits: int | None
    """It is None for plain weights."""
    settings: Mapping[str, Any]
    """For four bits, the arguments of a `BitsAndBytesConfig`."""
    notes: tuple[str, ...] = ()


def quantisation_of(model: Any, asked: str | None) -> Quantisation:
    given = getattr(getattr(model, "config", None), "quantization_config", None)
    given = given if isinstance(given, Mapping | None) else given.to_dict()
    usual = {"bnb_4bit_quant_type": asked or "nf4", "bnb_4bit_use_double_quant": True}
    if asked or not given:
        return Quantisation(None if asked in (None, "none") else 4, usual)
    method = str(given.get("quant_method", "bitsandbytes")).lower().rpartition(".")[2]
    if given.get("load_in_4bit"):
        known = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_skip_modules")
        return Quantisation(4, {key: given[key] for key in known if key in given})
    bits = given.get("bits", 4) if method in _GROUPED else None
    if bits == 4:
        note = f"the config's {method} weights are counted as bitsandbytes' NF4"
        return Quantisation(4, usual, (note,))
    if bits == 8 or method in _ONE_BYTE or given.get("load_in_8bit"):
        note = (
            f"the config's {method} weights are counted at a byte each, and as unpacked for each "
            "product; what the library's own kernels hold is not modelled"
        )
        return Quantisation(8, {}, (note,))
    note = (
        f"the config is for {method} weights, which are not modelled, so these are plain ones; "
        "`memfit run --emulate` runs the real library"
    )
    return Quantisation(None, {}, (note,))


def quantise_to_bytes(model: Any) -> None:
    """Every linear layer but the head gets 8-bit weights, as the libraries' defaults have it."""
    head = model.get_output_embeddings()
    for layer in model.modules():
        if type(layer) is nn.Linear and layer is not head:
            layer.__class__ = _ByteLinear
            layer.register_buffer("scales", layer.weight.new_empty(layer.out_features, 1))
            packed = torch.empty_like(layer.weight, dtype=torch.int8)
            layer.weight = nn.Parameter(packed, requires_grad=False)


class _ByteLinear(nn.Linear):
    scales: torch.Tensor

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        product = _UnpackingProduct.apply(features, self.weight, self.scales)
        return product if self.bias is None else product + self.bias


class _UnpackingProduct(torch.autograd.Function):
    """Unpacks the weight in each pass, so that only the packed one is kept."""

    @staticmethod
    def forward(ctx: Any, features: Any, weight: Any, scales: Any) -> Any:
        ctx.save_for_backward(weight, scales)
        return nn.functional.linear(features, weight * scales.to(features.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        weight, scales = ctx.saved_tensors
        return gradients[0] @ (weight * scales.to(gradients[0].dtype)), None, None


def quantise_to_four_bits(model: Any, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
    """`dtype` is the one in which the layers compute."""
    import bitsandbytes as bnb
    import transformers
    from transformers.quantizers import AutoHfQuantizer

    if not isinstance(model, transformers.PreTrainedModel):
        raise UsageError(
            "--quantize is for Hugging Face models. Build the 4-bit layers in the function itself."
        )
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **settings
    )
    AutoHfQuantizer.from_config(config, pre_quantized=False).preprocess_model(
        model, device_map=None
    )
    # bitsandbytes keeps this table on the device of its first use, which must not be meta.
    with torch.device("cpu"):
        bnb.functional.name2qmap.setdefault("dynamic", bnb.functional.create_dynamic_map())
    for layer in (own for own in model.modules() if isinstance(own, bnb.nn.Linear4bit)):
        layer.weight = _packed(layer, dtype)
        if layer.bias is not None:
            layer.bias.data = layer.bias.data.to(model.dtype)
    vars(model)["is_loaded_in_4bit"] = True


def _packed(layer: Any, dtype: torch.dtype) -> Any:
    import bitsandbytes as bnb

    weight = layer.weight
    data, state = bnb.functional.quantize_4bit(
        weight.data.to(dtype),
        compress_statistics=weight.compress_statistics,
        quant_type=weight.quant_type,
    )
    return bnb.nn.Params4bit(data, quant_state=state, module=layer, bnb_quantized=True)
