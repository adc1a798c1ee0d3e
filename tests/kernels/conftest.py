import pytest

from tests.kernels.interpreter import seeded, start_interpreter


@pytest.fixture(scope="session")
def interpreted():
    """`interpreted(function, *arguments)` calls it where Triton's kernels run on the CPU."""
    pytest.importorskip("triton", minversion="3.7")  # earlier interpreters fail on NumPy 2.4
    with start_interpreter() as process:
        yield lambda function, *arguments: process.submit(seeded, function, *arguments).result()
