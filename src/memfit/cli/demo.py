"""`memfit demo`: measures a real architecture, fits it, and measures again."""

import importlib.util
import re
import statistics
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from memfit.cli.files import bad_input
from memfit.errors import UsageError
from memfit.sizes import format_size

_SHARE = 1 / 3
_PAIRS = 5


def demo(
    budget: Annotated[
        str | None,
        typer.Option(
            help="A size such as 200MiB, or a ratio such as 0.5.",
            show_default="a third of the peak",
        ),
    ] = None,
    backend: Annotated[str, typer.Option(help="eager or inductor.")] = "eager",
    out: Annotated[
        Path, typer.Option("--out", "-o", help="A folder or .svg file for the plot.")
    ] = Path("memfit-plots"),
) -> None:
    """Fit a small Llama, compare it with the plain one, and plot its frontier. No download."""
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("The demo needs Hugging Face Transformers: pip install transformers")
    import memfit
    from memfit.compiler.costs import seconds_of
    from memfit.report.plan import svg_file
    from memfit.runtime import gauge

    model, optimizer, batch = _llama()
    device = batch["input_ids"].device
    given: str | float | None = (
        float(budget) if budget and re.fullmatch(r"\d*\.\d+", budget) else budget
    )
    with bad_input():
        plot = svg_file(out)
        memfit.fit(model, given, optimizer=optimizer, backend=backend)
    memfit.unfit(model)

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    _say(f"Measuring a {model.num_parameters() / 1e6:.1f}M-parameter Llama on {device}")
    step()
    before_bytes, gradients = gauge.peak_bytes(device, step), _gradients(model, batch)
    plain_forward = model.forward
    _say("Fitting it")
    memfit.fit(
        model,
        int(before_bytes * _SHARE) if given is None else given,
        optimizer=optimizer,
        backend=backend,
    )
    step()
    step()
    after_bytes, plan = gauge.peak_bytes(device, step), memfit.plan_of(model)
    difference = max(
        abs(a - b).max() / abs(b).max()
        for a, b in zip(_gradients(model, batch), gradients, strict=True)
    )

    _say("Timing both in turn")
    forwards = (plain_forward, model.forward)
    times: tuple[list[float], ...] = ([], [])
    for _ in range(_PAIRS):
        for model.forward, seconds in zip(forwards, times, strict=True):
            seconds.append(seconds_of(device, step))
    before_seconds, after_seconds = map(statistics.median, times)

    print(plan, end="\n\n")
    print(f"measured  {'peak':>10}  {'step':>7}")
    print(f"before    {format_size(before_bytes):>10}  {before_seconds:5.2f} s")
    print(f"after     {format_size(after_bytes):>10}  {after_seconds:5.2f} s", end="  ")
    print(
        f"({after_bytes / before_bytes:.0%} of the memory, "
        f"{after_seconds / before_seconds:.2f}x the time)"
    )
    print(f"largest relative difference in a gradient: {difference:.0e}")
    with bad_input():
        print(f"plot: {plan.save_svg(plot)}")


def _llama() -> tuple[Any, Any, dict[str, Any]]:
    import torch
    import transformers

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=6,
        num_attention_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    tokens = torch.randint(config.vocab_size, (256 if device == "cuda" else 16, 192), device=device)
    # At a rate of zero the weights stay, so that gradients before and after can be compared.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    return model, optimizer, {"input_ids": tokens, "labels": tokens}


def _gradients(model: Any, batch: dict[str, Any]) -> list[Any]:
    """As NumPy arrays, which take nothing from the budget."""
    model(**batch).loss.backward()
    arrays = [parameter.grad.cpu().numpy().copy() for parameter in model.parameters()]
    model.zero_grad()
    return arrays


def _say(message: str) -> None:
    print(f"{message} ...", file=sys.stderr)
