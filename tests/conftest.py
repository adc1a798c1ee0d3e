import os

import pytest
import torch
from hypothesis import HealthCheck, settings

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
