"""A model without weights, its batch and its optimizer, from what `memfit plan` is given."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn, optim

from memfit.errors import UsageError
from memfit.forecast.fake_step import first_line
from memfit.forecast.fakes import tensors_in, with_tensors
from memfit.integrations import configs, quantising

_USUAL_RANK, _ALL = 16, "all-linear"


def _adamw_8bit(parameters: Any) -> optim.Optimizer:
    _require("bitsandbytes", "An 8-bit optimizer")
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(parameters)


_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": optim.AdamW,
    "adamw-fused": functools.partial(optim.AdamW, fused=True),
    "adamw-8bit": _adamw_8bit,
    "adam": optim.Adam,
    "adafactor": optim.Adafactor,
    "sgd": optim.SGD,
    "sgd-momentum": functools.partial(optim.SGD, momentum=0.9),
}
_FUNCTION = re.compile(r"(.+):([A-Za-z_][\w.]*)")
_FORMS = (
    "Return (model, batch), where the batch is a tensor, a tuple of arguments or a dict of "
    "keywords. An optimizer may follow."
)


@dataclass(frozen=True)
class Recipe:
    """The command's options. None is not given."""

    batch: int | None
    seq: int | None
    dtype: str | None
    optimizer: str | None
    lora: int | None
    lora_targets: str | None
    quantize: str | None
    autocast: str | None


@dataclass
class Workload:
    model: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    optimizers: list[optim.Optimizer] = field(default_factory=list)
    description: str = ""
    notes: list[str] = field(default_factory=list)


def build(source: str, recipe: Recipe) -> Workload:
    name = recipe.dtype or ("float32" if recipe.autocast else None)
    dtype = getattr(torch, name) if name else None
    if (named := _FUNCTION.fullmatch(source)) and not Path(source).exists():
        workload = _from_function(named[1], named[2], recipe)
        workload.model.to(dtype)
    else:
        _require("transformers", "A Hugging Face model")
        workload = Workload(configs.model_of(source, dtype))
        workload.notes += configs.notes_on(workload.model, recipe.seq)
    if not (workload.args or workload.kwargs):
        workload.kwargs = configs.batch_for(workload.model, recipe.batch or 1, recipe.seq)
    if dtype:
        workload.args, workload.kwargs = with_tensors(
            lambda it: it.to(dtype) if it.is_floating_point() else it,
            (workload.args, workload.kwargs),
        )
    facts = _facts(workload)
    facts += [f"autocast to {recipe.autocast}"] * bool(recipe.autocast)
    rank = recipe.lora or (_USUAL_RANK if recipe.lora_targets else None)
    if bits := _quantise(workload, recipe):
        facts.append(f"{bits}-bit weights")
        workload.notes += [f"{bits}-bit weights cannot be trained, so LoRA is assumed"] * (not rank)
        rank = rank or _USUAL_RANK
    if rank:
        workload.model = _with_lora(workload.model, rank, recipe.lora_targets)
        facts.append(f"LoRA of rank {rank}")
    if recipe.optimizer or rank or not workload.optimizers:
        workload.optimizers = _optimizers(recipe.optimizer or "adamw", workload.model.train())
    facts += [recipe.optimizer or type(own).__name__ for own in workload.optimizers]
    workload.description = ", ".join(facts)
    return workload


def _quantise(workload: Workload, recipe: Recipe) -> int | None:
    """Returns the bits of each weight, or None if it has left the model as it is."""
    bits, settings, notes = quantising.quantisation_of(workload.model, recipe.quantize)
    if any(getattr(workload.model, f"is_loaded_in_{own}bit", False) for own in (4, 8)):
        return None
    workload.notes += notes
    if bits == 4:
        _require("bitsandbytes", "A 4-bit model")
        computed = (
            getattr(torch, recipe.autocast or "", None) or next(workload.model.parameters()).dtype
        )
        quantising.quantise_to_four_bits(workload.model, settings, computed)
    elif bits == 8:
        quantising.quantise_to_bytes(workload.model)
    return bits


def _require(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(
            f"{purpose} needs the {package} package, which is in memfit's extra `plan`. "
            f"Run: pip install {package}"
        )


def _facts(workload: Workload) -> list[str]:
    parameters = list(workload.model.parameters())
    count = sum(parameter.numel() for parameter in parameters)
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    shapes = [
        "x".join(map(str, it.shape))
        for it in tensors_in((workload.args, workload.kwargs))
        if it.dim()
    ]
    return [
        f"{type(workload.model).__name__} with {size} parameters",
        *(str(it.dtype).removeprefix("torch.") for it in parameters[:1]),
        *(f"batch {shape}" for shape in shapes[:1]),
    ]


def _optimizers(name: str, model: nn.Module) -> list[optim.Optimizer]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [_OPTIMIZERS[name](trained)] if trained and name != "none" else []


def _with_lora(model: Any, rank: int, targets: str | None) -> nn.Module:
    _require("peft", "--lora")
    import peft

    names = re.findall(r"[^\s,]+", targets) if targets and targets != _ALL else _ALL
    try:
        with torch.device("meta"):
            return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=names))
    except ValueError as error:
        raise UsageError(
            f"PEFT cannot add LoRA to this model ({first_line(error)}). Check --lora-targets, or "
            "add the adapters in a function of your own and give that as module:function."
        ) from error


def _from_function(module: str, name: str, recipe: Recipe) -> Workload:
    function = _imported(module, name)
    takes = inspect.signature(function).parameters
    sizes = {"batch": recipe.batch, "seq": recipe.seq}
    given = {key: size for key, size in sizes.items() if size is not None}
    try:
        made = _without_weights(function, {key: given[key] for key in given if key in takes})
    except Exception as error:
        raise UsageError(
            f"{name}() failed ({first_line(error)}). It is called with no arguments but `batch` "
            "and `seq`, where it has those and --batch or --seq is given."
        ) from error
    workload = _as_workload(made, name)
    if unused := [key for key in given if key not in takes and (workload.args or workload.kwargs)]:
        raise UsageError(
            f"{name}() makes its own batch, and has no parameter `{unused[0]}`. Add one, or leave "
            f"--{unused[0]} out."
        )
    return workload


def _imported(module: str, name: str) -> Callable[..., Any]:
    try:
        found: Any = _module(module)
    except Exception as error:
        raise UsageError(
            f"Cannot import {module} ({first_line(error)}). Give a module on Python's path, or a "
            f"file, as in train.py:{name}."
        ) from error
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found) or isinstance(found, nn.Module):
        raise UsageError(f"{module} has no function {name}. Name one that builds the model.")
    return found


def _module(name: str) -> ModuleType:
    """As for `python -m` or `python file.py`, its neighbours can be imported."""
    is_file = name.endswith(".py")
    if is_file and not Path(name).is_file():
        raise FileNotFoundError("there is no such file")
    sys.path.insert(0, str(Path(name).resolve().parent if is_file else Path.cwd()))
    importlib.invalidate_caches()
    return importlib.import_module(Path(name).stem if is_file else name)


def _without_weights(function: Callable[..., Any], sizes: Mapping[str, int]) -> Any:
    """Some code reads values as it builds, and then only its parameters can go to meta."""
    with contextlib.suppress(RuntimeError, TypeError), torch.device("meta"):
        return function(**sizes)
    with nn.modules.module.register_module_parameter_registration_hook(_on_meta):
        return function(**sizes)


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    is_there = parameter.is_meta
    return None if is_there else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _as_workload(made: Any, name: str) -> Workload:
    model, *rest = made if isinstance(made, tuple | list) and made else (made,)
    if not isinstance(model, nn.Module):
        raise UsageError(f"{name}() gave a {type(model).__name__} for the model. {_FORMS}")
    workload = Workload(model)
    for part in rest:
        if isinstance(part, optim.Optimizer):
            workload.optimizers.append(part)
        elif isinstance(part, Mapping):
            workload.kwargs |= part
        else:
            workload.args += tuple(part) if isinstance(part, tuple | list) else (part,)
    if not (workload.args or workload.kwargs or hasattr(model, "main_input_name")):
        raise UsageError(f"{name}() gave no batch. {_FORMS}")
    return workload
