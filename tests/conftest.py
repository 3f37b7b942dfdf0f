import logging
import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from .release.install import install

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, _status_dir):
    for name in list(os.environ):
        if name.startswith("MESSENGER_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MESSENGER_STATUS_DIR", _status_dir)


@pytest.fixture(scope="session")
def _status_dir():
    with tempfile.TemporaryDirectory() as folder:
        yield folder


@pytest.fixture
def ctrl_c():
    """trio takes over the signal only from Python's own handler, which a background job lacks."""
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, former)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return install(tmp_path_factory.mktemp("release"))


@pytest.fixture(autouse=True)
def _no_internal_errors():
    """A bug in one connection is logged and contained, so a test could pass over it."""
    errors = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = errors.append
    logging.getLogger("messenger").addHandler(handler)
    yield
    logging.getLogger("messenger").removeHandler(handler)
    ours = [record for record in errors if record.name == "messenger"]
    assert not [record.getMessage() for record in ours if record.getMessage().endswith("failed")]
