import pytest

from tests.support.servers import EXACT, Server, start


@pytest.fixture(scope="package")
def defaults():
    """`baton serve` without a model. Its memory is given back after this folder's tests."""
    with start(*EXACT) as process:
        yield Server(process)
