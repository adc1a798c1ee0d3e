import functools

import pytest

from tests.kernels.interpreter import fusing_on_cpu, seeded, start_interpreter


@pytest.fixture(scope="session")
def interpreted():
    """`interpreted(function, *arguments)` calls it where Triton's kernels run on the CPU."""
    pytest.importorskip("triton", minversion="3.7")  # earlier interpreters fail on NumPy 2.4
    with start_interpreter() as process:
        yield lambda function, *arguments: process.submit(seeded, function, *arguments).result()


@pytest.fixture
def on_kernels(device, request):
    """`on_kernels(check, *arguments)` calls `check(device, *arguments)`, on the CPU in the interpreter."""
    if device.type == "cuda":
        return lambda check, *arguments: check(device, *arguments)
    interpreted = request.getfixturevalue("interpreted")
    return lambda check, *arguments: interpreted(fusing_on_cpu, functools.partial(check, device, *arguments))
