"""The entry point. Exit 0 is fine, 1 is over budget, and 2 is bad usage or input."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from memfit.cli.demo import demo
from memfit.errors import BudgetError, UsageError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"memfit {version('memfit')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Fit a PyTorch training step in a byte budget, with training unchanged."""


def main() -> None:
    try:
        app()
    except (BudgetError, UsageError) as error:
        print(f"memfit: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, BudgetError) else 2)
