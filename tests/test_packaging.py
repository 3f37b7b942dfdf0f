import json
import subprocess
import sys
import zipfile

import pytest

from .on_wheel import build, copy_source

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    sdist, wheel = build(folder)
    clone = copy_source(folder / "clone")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in ["init", "-q"], ["add", "."], ["commit", "-qm", "all"]:
        subprocess.run([*git, *arguments], cwd=clone, check=True)
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{clone}"}


def test_the_wheel_holds_one_typed_package_for_every_python(sources):
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    assert "cp311-abi3" in sources["wheel"].name
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"messenger"}
    assert {"messenger/py.typed", "messenger/protocols/connection/core.py"} <= set(names)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_bench_runs_once_installed(sources, source, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "bin/python"]
    subprocess.run([*pip, "install", "-q", sources[source]], cwd=tmp_path, check=True)
    command = [tmp_path / "bin/messenger", "bench", "--seconds", "0.2", "--json"]
    report = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert report["mb_per_s"] > 0 and report["rails"][0]["transport"] == "tcp"
    extensions = tmp_path.glob("lib/*/site-packages/messenger/*.so")
    linked = subprocess.check_output(["ldd", *extensions], text=True)
    assert "libc.so" in linked and "verbs" not in linked and "rdma" not in linked
