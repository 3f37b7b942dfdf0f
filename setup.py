"""Builds the C, and compiles each module that has a .pxd beside it."""

import os
import shutil
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

JOBS = len(os.sched_getaffinity(0))
DIRECTIVES = {
    "annotation_typing": False,  # annotations are for mypy, and the .pxd has the C types
    "infer_types": True,
    "nonecheck": True,  # with the next, a bug raises as it would in Python
    "overflowcheck": True,
    "auto_pickle": False,
    "binding": False,  # so that the interpreter calls methods as quickly as built-in ones
}
# CFLAGS comes last, so that a quick or a sanitized build can override these.
FLAGS = ["-O2", "-g0", "-fno-plt", "-Wall", "-Wextra", "-fvisibility=hidden"]
FLAGS += ["-Wno-unused-but-set-variable"]  # Cython leaves one for each `match` on a list
FLAGS += os.environ.get("CFLAGS", "").split()


def extension(declarations: Path) -> Extension:
    stem = declarations.with_suffix("")
    sources = glob(f"{stem}.py") + glob(f"{stem}.pyx")
    native = f"_native/{stem.name.lstrip('_')}"  # any C of its own
    return Extension(
        ".".join(stem.parts),
        sources + sorted(glob(f"{native}/*.c")),
        depends=glob(f"{native}/*.h"),
        include_dirs=glob(native),
        extra_compile_args=FLAGS,
    )


if __name__ == "__main__":
    # The tests build these same sources many times. Cython leaves alone C that is newer than they.
    if generated := os.environ.get("GENERATED_C"):
        shutil.copytree(generated, "build/messenger", copy_function=shutil.copy, dirs_exist_ok=True)
    extensions = [
        extension(Path(each)) for each in sorted(glob("messenger/**/*.pxd", recursive=True))
    ]
    setup(
        cffi_modules=["_native/build.py:builder"],
        ext_modules=cythonize(
            extensions, build_dir="build", nthreads=JOBS, compiler_directives=DIRECTIVES, quiet=True
        ),
        options={"build_ext": {"parallel": JOBS}},
    )
