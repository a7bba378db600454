"""`memfit plan`: will it fit, and at what cost, before anything is run."""

import contextlib
import enum
import sys
from typing import Annotated

import typer

from memfit.cli.files import bad_input, emit
from memfit.cli.options import AsJson, HostBudget, Offload, budget_in, host_budget_in
from memfit.gc_utils import without_searching_the_heap
from memfit.report.progress import progress

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
OptimizerName = enum.StrEnum(
    "OptimizerName",
    ["adamw", "adamw-fused", "adamw-8bit", "adam", "adafactor", "sgd", "sgd-momentum", "none"],
)
Quantize = enum.StrEnum("Quantize", ["nf4", "fp4", "none"])


def _dtype_in(text: str | None) -> str | None:
    name = text and _DTYPES.get(text.lower(), text.lower())
    if name is not None and name not in _DTYPES.values():
        raise typer.BadParameter(f"{text!r} is not one of {', '.join(_DTYPES.values())}.")
    return name


def _half_in(text: str | None) -> str | None:
    if (name := _dtype_in(text)) == "float32":
        raise typer.BadParameter("Autocast goes to bfloat16 or float16. Leave it out for float32.")
    return name


def plan(
    model: Annotated[
        str,
        typer.Argument(
            help="A Hugging Face name, a folder with a config.json, or module:function."
        ),
    ],
    batch: Annotated[
        int | None, typer.Option(min=1, help="Rows on each device.", show_default="1")
    ] = None,
    seq: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Tokens in a row, a picture's side, or samples of sound.",
            show_default="the config's, at most 2048 tokens",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            callback=_dtype_in,
            help="Of the weights: float32, bfloat16 or float16.",
            show_default="the config's",
        ),
    ] = None,
    autocast: Annotated[
        str | None,
        typer.Option(
            callback=_half_in,
            metavar="DTYPE",
            help="Compute in bfloat16 or float16, over float32 weights unless --dtype is given.",
        ),
    ] = None,
    quantize: Annotated[
        Quantize | None,
        typer.Option(
            case_sensitive=False, help="4-bit weights, as in QLoRA.", show_default="the config's"
        ),
    ] = None,
    optimizer: Annotated[
        OptimizerName | None, typer.Option(case_sensitive=False, show_default="adamw")
    ] = None,
    lora: Annotated[
        int | None,
        typer.Option(min=1, metavar="RANK", help="Train only adapters."),
    ] = None,
    lora_targets: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="The layers that get adapters, as in q_proj,v_proj.",
            show_default="every linear layer",
        ),
    ] = None,
    shards: Annotated[int, typer.Option(min=1, help="Ranks under FSDP2.")] = 1,
    budget: Annotated[
        str | None, typer.Option(help="A size such as 20GiB, or a ratio such as 0.5.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="A GPU such as H100, a GPU's size such as 24GiB, cuda or cpu.",
            show_default="this machine's",
        ),
    ] = None,
    offload: Annotated[
        Offload, typer.Option(case_sensitive=False, help="What the plan may move to the host.")
    ] = Offload["none"],
    host_budget: HostBudget = "auto",
    as_json: AsJson = False,
) -> None:
    """Say whether a training step will fit, and fetch no weights. Exits with 1 if it will not."""
    # The user's own code may print, and stdout is for the answer.
    with bad_input(), contextlib.redirect_stdout(sys.stderr), without_searching_the_heap():
        limit = None if budget is None else budget_in(budget)
        host_limit = host_budget_in(host_budget)
        with progress("Building the model, without weights"):
            from memfit.planner.jit_warmup import start_compiling

            start_compiling()
            import torch

            import memfit
            from memfit.forecast.targets import target_of
            from memfit.integrations.sources import Recipe, build
            from memfit.report.forecast import describe_forecast

            target_of(device or "cpu")
            recipe = Recipe(batch, seq, dtype, optimizer, lora, lora_targets, quantize, autocast)
            workload = build(model, recipe)
        # The fakes are on the CPU, whichever device they stand for.
        with torch.autocast("cpu", getattr(torch, autocast or "bfloat16"), enabled=bool(autocast)):
            forecast = memfit.plan(
                workload.model,
                workload.args,
                workload.kwargs,
                optimizer=workload.optimizers,
                budget=limit,
                device=device,
                shards=shards,
                offload=offload.value,
                host_budget=host_limit,
            )
    step = workload.description + f", {shards} shards" * (shards > 1)
    summary = {"step": step, **forecast.summary()}
    summary["notes"] += workload.notes
    emit(summary, as_json, describe_forecast)
    raise typer.Exit(forecast.fits is False)
