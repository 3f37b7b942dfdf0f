"""Builds the stand-in, and copies of messenger under the sanitizers."""

import atexit
import fcntl
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CC = [os.environ.get("CC", "cc"), "-std=gnu11", "-g", "-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Optimizing would take minutes. An object on a free list would hide a use after free.
SANITIZED = [*SANITIZERS, "-O0", "-g1", "-DCYTHON_USE_FREELISTS=0"]
# pytest puts the checkout first on the path, so a copy must be imported before it starts.
PYTEST = "import messenger, pytest; print(messenger.__file__); raise SystemExit(pytest.main())"


class Unavailable(Exception):
    """This machine lacks something that the build needs."""


def require_headers():
    source = b"#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n"
    if subprocess.run([CC[0], "-E", "-"], input=source, capture_output=True).returncode:
        raise Unavailable("it needs libibverbs-dev and librdmacm-dev: python -m tests.lab.install")


def _new_folder():
    folder = Path(tempfile.mkdtemp(prefix="standin-build-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def library_folder(sanitize):
    """Where libibverbs.so.1 is. It uses the real headers, so it checks our ABI as well."""
    require_headers()
    folder = _new_folder()
    subprocess.run(
        [
            *(
                *CC,
                *(["-O1", *SANITIZERS] if sanitize else ["-O2"]),
                "-shared",
                "-fPIC",
                "-pthread",
            ),
            f"-Wl,-soname,libibverbs.so.1,--version-script={HERE / 'verbs.map'}",
            *("-o", folder / "libibverbs.so.1", *HERE.glob("*.c")),
        ],
        check=True,
    )
    return folder


def built_copy(name, **variables):
    """A folder to import messenger from, which setup.py has built with these variables.

    Processes share it, and so do runs until a source changes.
    """
    package = Path(importlib.util.find_spec("messenger").origin).parent
    sources = {"setup.py": (ROOT / "setup.py").read_bytes()}
    for top in package, ROOT / "_native":
        for parent, _, files in os.walk(top, followlinks=True):
            for path in (Path(parent, file) for file in files):
                if path.suffix not in (".so", ".pyc"):
                    sources[str(path.relative_to(top.parent))] = path.read_bytes()
    key = hashlib.sha256(repr((sys.version, variables, sorted(sources.items()))).encode())
    home = ROOT / "build" / name
    folder = home / key.hexdigest()[:16]
    home.parent.mkdir(exist_ok=True)
    with open(f"{home}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(home, ignore_errors=True)
            stage = home / "stage"
            for path, content in sources.items():
                (stage / path).parent.mkdir(parents=True, exist_ok=True)
                (stage / path).write_bytes(content)
            command = [sys.executable, "setup.py", "--quiet", "build_ext", "--build-lib", "."]
            subprocess.run(command, cwd=stage, env=os.environ | variables, check=True)
            (stage / "setup.py").unlink()  # it is no checkout
            stage.rename(folder)
    return folder


def environment_for(folder, runtime):
    """Variables under which Python imports that copy, with a sanitizer's runtime."""
    return {
        "LD_PRELOAD": str(runtime),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python leaks. The cards count verbs objects instead.
        "PYTHONMALLOC": "malloc",
        "PYTHONSAFEPATH": "1",
        "PYTHONPATH": f"{folder}{os.pathsep}{ROOT}",
    }


@functools.cache
def sanitizer_environment():
    """Variables under which Python imports a copy of messenger whose every module is sanitized."""
    runtime = subprocess.check_output([CC[0], "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        raise Unavailable("the compiler has no libasan")
    return environment_for(built_copy("sanitized", CFLAGS=" ".join(SANITIZED)), runtime)
