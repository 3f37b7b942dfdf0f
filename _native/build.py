"""Builds messenger._native, the RDMA transport's C. It needs a C compiler and nothing else."""

import re
from pathlib import Path

from cffi import FFI

HERE = Path(__file__).parent


def files(pattern: str) -> list[str]:
    return sorted(f"_native/{path.name}" for path in HERE.glob(pattern))


builder = FFI()
# rdma.h is what Python may call, so it keeps to the C that cffi can parse.
builder.cdef(re.sub(r"^#.*", "", (HERE / "rdma.h").read_text(), flags=re.MULTILINE))
builder.set_source(
    "messenger._native",
    '#include "rdma.h"',
    sources=files("*.c"),
    depends=files("*.h"),
    include_dirs=["_native"],
    libraries=["dl", "pthread"],
    extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
)
