"""Build a wheel from the sdist for each supported Python, and run the tests outside the lab on it.

They run away from the checkout, so that nothing but the wheel can be imported. Without --all, only
the first Python has an optimized wheel, and runs the tests that take most of the time. The sdist
and the optimized wheels are left in dist/. With --lab, the checkout's tests in the lab come first,
and the builds use the processor time that the lab leaves.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
VERSIONS = ["3.11", "3.12", "3.13"]
NEEDED = ["tests", "examples", "docs", "_native", "README.md", "pyproject.toml", "setup.py"]
# What depends most on the interpreter, for the Pythons after the first.
FEW = ["test_channels", "test_containment", "test_data_path", "test_trio_internals", "test_values"]
AS_USERS_DO = {"GENERATED_C": ""}
QUICKLY = {"CFLAGS": "-O0 -Werror"}
# Unlike a process that is merely nice, it gives way at once, and its core counts as free.
WHEN_IDLE = ["chrt", "--idle", "0"]


def copy_source(target):
    """A clean copy, so that no earlier build can hide a missing file."""
    litter = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    return shutil.copytree(ROOT, target, symlinks=True, ignore=litter)


def run(*command, **options):
    """Return its output. It yields the processor to any tests that are running."""
    command = [*WHEN_IDLE, *command]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def pip(python):
    return [sys.executable, "-m", "pip", "--python", python]


def build_sdist(folder, target):
    source = copy_source(folder / "source")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", target, source, cwd=folder)
    return next(target.glob("*.tar.gz"))


def build_wheel(python, sdist, folder, variables):
    command = [*pip(python), "wheel", "--verbose", "--no-deps", "--no-cache-dir", sdist]
    output = run(*command, cwd=folder, env=os.environ | variables)
    assert "[-W" not in output, f"the compiler warned:\n{output}"
    return next(folder.glob("*.whl"))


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


def is_thorough(version):
    return version == VERSIONS[0] or "--all" in sys.argv


def prepare(version, sdist, folder):
    """Return a Python that has its wheel installed, or None if there is no such Python."""
    folder.mkdir()
    if not (python := find_python(version, folder / "python")):
        return None
    for name in NEEDED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    run(python, "-m", "venv", "--without-pip", "venv", cwd=folder)
    own = folder / "venv/bin/python"
    wheel = build_wheel(own, sdist, folder, AS_USERS_DO if is_thorough(version) else QUICKLY)
    run(*pip(own), "install", wheel, "--group", "test", cwd=folder)
    if is_thorough(version):
        shutil.copy(wheel, sdist.parent)
        # Now, so that it counts against no test's timeout. Those tests report any failure.
        sanitize = "from tests.standin.build import *; sanitizer_environment()"
        subprocess.run([*WHEN_IDLE, own, "-c", sanitize], cwd=folder)
    return own


def check(version, python, folder):
    """Return whether all is well."""
    print(f"The wheel on Python {version}:", flush=True)
    if not python:
        print(f"PYTHON {version} WAS NOT FOUND, AND IS SKIPPED")
        return os.environ.get("CI") != "true"
    left_out = "lab or packaging or release"
    pytest = [python, "-m", "pytest", "-q", "-n", "2", "--dist", "worksteal"]
    if not is_thorough(version):
        left_out += " or standin or netns or hypothesis or slow"
        pytest += ["tests/rpc", *(f"tests/{name}.py" for name in FEW)]
    commands = [
        [*pytest, "-m", f"not ({left_out})"],
        [*pytest, "-m", f"interpreted and not ({left_out})", "-p", "tests.interpreted"],
    ]
    env = ({} if "--all" in sys.argv else {"SWEEP_SHARE": "0.25"}) | dict(os.environ)
    return not any(subprocess.run(command, cwd=folder, env=env).returncode for command in commands)


def check_in_the_lab():
    print("The checkout in the lab:", flush=True)
    return not subprocess.run([sys.executable, "-m", "pytest", "-m", "lab"], cwd=ROOT).returncode


def main():
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    # Each Python is prepared while the lab runs, or the one before it is tested.
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as background:
        sdist = build_sdist(folder := Path(name), ROOT / "dist")
        pythons = background.map(
            lambda version: prepare(version, sdist, folder / version), VERSIONS
        )
        passed = [check_in_the_lab()] if "--lab" in sys.argv else []
        passed += [
            check(version, python, folder / version)
            for version, python in zip(VERSIONS, pythons, strict=True)
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
