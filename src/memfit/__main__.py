"""The entry point. Exit 0 is fine, 1 is over budget, and 2 is bad usage or input."""

import sys
from pathlib import Path

from memfit.errors import BudgetError, UsageError


def main() -> None:
    try:
        match sys.argv[1:]:
            # Loading the parser of arguments takes longer than showing most files.
            case ["show", file] | ["show", file, "--json"] if not file.startswith("-"):
                from memfit.cli.files import show_file

                show_file(Path(file), as_json=len(sys.argv) > 3)
                sys.exit(0)
        from memfit.cli.main import dispatch

        program = dispatch()
    except (BudgetError, UsageError) as error:
        print(f"memfit: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, BudgetError) else 2)
    except BrokenPipeError:  # As after `| head`.
        sys.stdout = None
        sys.exit(0)
    program()  # Out here nothing catches its exceptions or its Ctrl-C.


if __name__ == "__main__":
    main()
