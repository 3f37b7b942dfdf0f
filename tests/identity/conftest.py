import pytest

from ..authority import Authority


@pytest.fixture
def ca():
    return Authority()


@pytest.fixture
def ends(ca, tmp_path):
    """The options of two messengers, `a` and `b`."""
    return {name: ca.files(tmp_path, name) for name in "ab"}
