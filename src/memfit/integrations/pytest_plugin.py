"""`@pytest.mark.memfit_limit("8GiB")` fails a test whose peak is higher, and shows the owners."""

from collections.abc import Generator
from typing import Any

import pytest

_MARKER = "memfit_limit"


def pytest_configure(config: pytest.Config) -> None:
    meaning = "fail if the tensors on a device peak above the size, and show whose they are"
    config.addinivalue_line("markers", f"{_MARKER}(size, device=None): {meaning}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    marker = item.get_closest_marker(_MARKER)
    if marker is None:
        return (yield)
    # Every run of pytest loads this module, so only a marked test pays for these.
    import gc

    from memfit.recorder.api import checked_limit, record
    from memfit.report.text import describe
    from memfit.sizes import format_size

    def settings(size: int | str, device: object = None) -> tuple[int, str | None]:
        return checked_limit(size) or 0, None if device is None else str(device)

    try:
        limit_bytes, device = settings(*marker.args, **marker.kwargs)
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(f'Write {_MARKER}("8GiB"): {error}', pytrace=False) from None
    gc.collect()  # What earlier tests have dropped is not this one's.
    with record() as recording:
        result = yield
    summary = recording.summary()
    names = [name for name in summary["devices"] if device in (None, name, name.partition(":")[0])]
    if device and not names:
        pytest.fail(f"The test allocated nothing on {device}.", pytrace=False)
    for name in names[: None if device else 1]:
        if (peak_bytes := summary["devices"][name]["peak_bytes"]) > limit_bytes:
            owners = describe(
                summary | {"command": item.nodeid, "devices": {name: summary["devices"][name]}}
            )
            sizes = f"{format_size(peak_bytes)}, over the limit of {format_size(limit_bytes)}"
            pytest.fail(f"The peak on {name} is {sizes}.\n\n{owners}", pytrace=False)
    return result
