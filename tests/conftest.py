import logging
import os
import signal
import sys
import tempfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import messenger

from .release.install import install
from .source import compiled_sources

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if "tests.interpreted" not in sys.modules:
        config.hook.pytest_deselected(items=[i for i in items if "interpreted" in i.keywords])
        items[:] = [item for item in items if "interpreted" not in item.keywords]


def pytest_sessionstart():
    """Or a test would pass over a change that has not been built."""
    package = Path(messenger.__file__).parent
    if "tests.interpreted" not in sys.modules and (package.parent / "setup.py").exists():
        for source in compiled_sources():
            built = source.with_suffix(EXTENSION_SUFFIXES[0])
            if source.stat().st_mtime > built.stat().st_mtime:
                pytest.exit(f"{source} has changed since it was compiled. Run `make build`.")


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


@pytest.fixture(autouse=True)
def _ctrl_c():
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
