"""The entry point. Exit 0 is fine, 1 is over budget, and 2 is bad usage or input."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from memfit.cli.demo import demo
from memfit.cli.diff import diff
from memfit.cli.export import export
from memfit.cli.replay import replay
from memfit.cli.run import run
from memfit.cli.show import show
from memfit.errors import BudgetError, UsageError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)
app.command(context_settings={"allow_interspersed_args": False})(run)
for command in (show, diff, replay, export):
    app.command()(command)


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
    """See where a PyTorch training step's memory goes, and make it fit a budget in bytes."""


def main() -> None:
    # A user's program runs out here, where nothing catches its exceptions or its Ctrl-C.
    programs: list[Callable[[], None]] = []
    try:
        app(obj=programs)
    except (BudgetError, UsageError) as error:
        print(f"memfit: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, BudgetError) else 2)
    except SystemExit:
        if not programs:
            raise
    programs[0]()
