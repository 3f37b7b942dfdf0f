"""Installs the released commit from this repository's history."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ..lab.install import is_required

ROOT = Path(__file__).parents[2]
COMMIT = "11f8dbcfa53a62dffda3bfb0a9fdbf09e8bbe664"


def install(folder):
    """Return its `source`, and the `site` that holds the package. Its dependencies are ours."""
    source, site = folder / "source", folder / "site"
    if subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT).returncode:
        message = f"NOTHING HAS RUN AGAINST THE RELEASE: this is no full clone, and lacks {COMMIT}"
        (pytest.fail if is_required() else pytest.skip)(message)
    subprocess.run(["git", "clone", "-q", "--no-checkout", ROOT, source], check=True)
    subprocess.run(["git", "checkout", "-q", "--detach", COMMIT], cwd=source, check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source]
    subprocess.run(pip, check=True)
    return SimpleNamespace(source=source, site=site)
