import pytest

from tests.lab.install import is_required
from tests.standin import Fabric, Unavailable
from tests.standin.build import require_headers


@pytest.fixture(scope="session")
def rdma_headers():
    try:
        require_headers()
    except Unavailable as error:
        (pytest.fail if is_required() else pytest.skip)(f"VERBS TESTS ARE SKIPPED: {error}")


@pytest.fixture
def fabric(rdma_headers):
    with Fabric() as fabric:
        yield fabric
