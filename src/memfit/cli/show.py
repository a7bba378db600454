"""`memfit show`: what a file says."""

from memfit.cli.common import AsJson, File, emit, read


def show(file: File, as_json: AsJson = False) -> None:
    """Show the peak and its owners, out-of-memory events, leaks, and what to do next."""
    from memfit.recording import Recording
    from memfit.report.text import describe

    emit(Recording(read(file)).summary(), as_json, describe)
