import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from moe import plugins, registry
from tests.ranks import Ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def offline(tmp_path_factory):
    """No test, and no process that one starts, has credentials or an address for wandb's servers."""
    home = tmp_path_factory.mktemp("wandb-home")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    os.environ.update(
        MOE_CACHE=str(tmp_path_factory.mktemp("token-cache")),
        NETRC=str(home / "netrc"),
        WANDB_BASE_URL="http://127.0.0.1:9",
        WANDB_ERROR_REPORTING="false",
        WANDB_CONFIG_DIR=str(home),
        WANDB_CACHE_DIR=str(home),
        WANDB_DATA_DIR=str(home),
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def own_parts():
    """Forgets the parts that the test registers, and the plug-in files that it loads."""
    yield
    for parts in (each for each in vars(registry).values() if isinstance(each, registry.Registry)):
        parts._parts = {name: part for name, part in parts._parts.items() if name in parts.built_in}
    while plugins._files:
        sys.modules.pop(plugins._files.popitem()[0], None)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="module")  # idle gloo groups keep polling, and would slow the other files
def on_ranks(tmp_path_factory):
    """`on_ranks(4, function, *arguments)` calls it on each of four ranks, and returns their results."""
    groups = {}

    def run(size, function, *arguments):
        if size not in groups or not groups[size].alive:
            groups[size] = Ranks(size, tmp_path_factory.mktemp("ranks"))
        return groups[size].run(function, *arguments)

    yield run
    for group in groups.values():
        group.close()


def pytest_collection_finish():
    gc.freeze()  # every run ends with a collection, which would otherwise walk all that the tests import


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
