import gc
import os

import pytest
import torch
from support import meter  # noqa: F401  Must start before any tensor is made.


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["MEMFIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Tests collect garbage often, and need not search the imported modules for it.


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    yield
    torch.compiler.reset()
    gc.collect()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
