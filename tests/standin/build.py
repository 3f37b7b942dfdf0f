"""Builds the stand-in, and messenger under the sanitizers, once for each run."""

import atexit
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CC = [os.environ.get("CC", "cc"), "-std=gnu11", "-g", "-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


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
            *(*CC, *(SANITIZERS if sanitize else ["-O2"]), "-shared", "-fPIC", "-pthread"),
            f"-Wl,-soname,libibverbs.so.1,--version-script={HERE / 'verbs.map'}",
            *("-o", folder / "libibverbs.so.1", *HERE.glob("*.c")),
        ],
        check=True,
    )
    return folder


@functools.cache
def sanitizer_environment():
    """Variables under which Python imports a copy of messenger whose C is sanitized."""
    runtime = subprocess.check_output([CC[0], "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        raise Unavailable("the compiler has no libasan")
    folder = _new_folder()
    package = Path(importlib.util.find_spec("messenger").origin).parent
    shutil.copytree(package, folder / "messenger", ignore=shutil.ignore_patterns("*.so"))
    emit = (
        "import runpy, sys; runpy.run_path('_native/build.py')['builder'].emit_c_code(sys.argv[1])"
    )
    subprocess.check_output([sys.executable, "-c", emit, folder / "glue.c"], cwd=ROOT)
    for name, sources in {
        "_native": [folder / "glue.c", *ROOT.glob("_native/*.c")],
        "_bytes": ROOT.glob("_native/bytes/*.c"),
    }.items():
        subprocess.run(
            [
                *(*CC, *SANITIZERS, "-shared", "-fPIC", "-pthread"),
                *(f"-I{ROOT / '_native'}", f"-I{sysconfig.get_path('include')}"),
                *("-o", folder / f"messenger/{name}.abi3.so", *sources, "-ldl"),
            ],
            check=True,
        )
    return {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",  # Python leaks. The cards count verbs objects instead.
        "PYTHONMALLOC": "malloc",
        "PYTHONSAFEPATH": "1",
        "PYTHONPATH": f"{folder}{os.pathsep}{ROOT}",
    }
