"""Builds messenger._native. It needs a C compiler and nothing else."""

import re
from pathlib import Path

from cffi import FFI

HERE = Path(__file__).parent
# What Python may call. These headers keep to the C that cffi can parse.
PUBLIC_HEADERS = ["bytes.h", "rdma.h"]


def files(pattern: str) -> list[str]:
    return sorted(f"_native/{path.name}" for path in HERE.glob(pattern))


builder = FFI()
for header in PUBLIC_HEADERS:
    builder.cdef(re.sub(r"^#.*", "", (HERE / header).read_text(), flags=re.MULTILINE))
builder.set_source(
    "messenger._native",
    "\n".join(f'#include "{header}"' for header in PUBLIC_HEADERS),
    sources=files("*.c"),
    depends=files("*.h"),
    include_dirs=["_native"],
    libraries=["dl", "pthread"],
    extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
)
