import warnings

import pytest

from . import install
from .machine import open_lab

# Installing, waiting for another lab and booting all count against the first test.
TIMEOUT = 1200


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker(pytest.mark.lab)
            item.add_marker(pytest.mark.timeout(TIMEOUT))


@pytest.fixture(scope="session")
def lab(request):
    try:
        install.install()
    except install.LabUnavailable as error:
        message = f"THE RDMA LAB IS SKIPPED, so nothing has run on real verbs: {error}"
        if install.is_required():
            pytest.fail(message)
        warnings.warn(message, stacklevel=1)
        pytest.skip(message)
    # Jobs may be defined beside their tests, so the agents import those modules just once.
    users = [item for item in request.session.items if "lab" in item.fixturenames]
    with open_lab(sorted({item.module.__name__ for item in users})) as lab:
        yield lab


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (lab := getattr(item, "funcargs", {}).get("lab")):
        lab.distrust_fabric()
    return report


@pytest.fixture(autouse=True)
def _no_job_outlives_its_test(request):
    lab = request.getfixturevalue("lab") if "lab" in request.fixturenames else None
    yield
    if lab:
        lab.kill_jobs()
