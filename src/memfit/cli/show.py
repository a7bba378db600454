"""`memfit show`: what a file says."""

from memfit.cli.files import show_file
from memfit.cli.options import AsJson, File


def show(file: File, as_json: AsJson = False) -> None:
    """Show the peak and its owners, out-of-memory events, leaks, and what to do next."""
    show_file(file, as_json)
