"""Build the wheel, and run the tests outside the lab against it on each supported Python.

They run away from the checkout, so that nothing but the wheel can be imported. Without --all, the
tests that take most of the time run on the first Python only.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
VERSIONS = ["3.11", "3.12", "3.13"]
NEEDED = ["tests", "examples", "docs", "_native", "README.md", "pyproject.toml"]


def copy_source(target):
    """A clean copy, so that no earlier build can hide a missing file."""
    litter = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    return shutil.copytree(ROOT, target, symlinks=True, ignore=litter)


def build(folder):
    """The sdist, and the wheel that is built from it."""
    command = [sys.executable, "-m", "build", "--outdir", folder, copy_source(folder / "source")]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def find_python(version, folder):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in [
        shutil.which(f"python{version}"),
        *pyenv.glob(f"versions/{version}.*/bin/python"),
    ]:
        if (
            python
            and not subprocess.run(
                [python, "-c", "import ensurepip"], capture_output=True
            ).returncode
        ):
            return python
    if shutil.which("micromamba"):
        create = [
            "micromamba",
            "create",
            "-qy",
            "-p",
            folder,
            "-c",
            "conda-forge",
            f"python={version}",
        ]
        if not subprocess.run(create).returncode:
            return folder / "bin/python"
    return None


def check(version, wheel, folder):
    """Return whether all is well."""
    print(f"The wheel on Python {version}:", flush=True)
    folder.mkdir()
    if not (python := find_python(version, folder / "python")):
        print(f"PYTHON {version} WAS NOT FOUND, AND IS SKIPPED")
        return os.environ.get("CI") != "true"
    for name in NEEDED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    left_out = "lab or packaging or release"
    if version != VERSIONS[0] and "--all" not in sys.argv:
        left_out += " or standin or netns or hypothesis or slow"
    own = folder / "venv/bin/python"
    pytest = [own, "-m", "pytest", "-q", "-n", "2", "--dist", "worksteal"]
    commands = [
        [python, "-m", "venv", "--without-pip", "venv"],
        [sys.executable, "-m", "pip", "--python", own, "install", "-q", wheel, "--group", "test"],
        [*pytest, "-m", f"not ({left_out})"],
        [*pytest, "-m", f"interpreted and not ({left_out})", "-p", "tests.interpreted"],
    ]
    return not any(subprocess.run(command, cwd=folder).returncode for command in commands)


def main():
    with tempfile.TemporaryDirectory() as name:
        _, wheel = build(folder := Path(name))
        passed = [check(version, wheel, folder / version) for version in VERSIONS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
