"""We declare the verbs ABI ourselves, and load the libraries only at run time."""

import os
import re
import subprocess
import sys
from pathlib import Path

from pycparser import CParser, c_ast

import messenger._native
from tests.standin.build import CC

HEADER = Path(__file__).parents[2] / "_native/verbs_abi.h"
TYPES = "typedef int size_t, uint8_t, uint16_t, uint32_t, uint64_t;"


def members(node, prefix=""):
    """Yields each member's path, and whether it is whole. Padding is judged by what follows it."""
    for member in node.decls:
        if member.name.endswith("_"):
            continue
        inner = getattr(member.type, "type", None)
        if isinstance(inner, c_ast.Struct | c_ast.Union) and inner.decls:
            yield prefix + member.name, is_whole(inner)
            yield from members(inner, f"{prefix}{member.name}.")
        else:
            yield prefix + member.name, True


def is_whole(node):
    return node.decls[-1].name != "rest_"


def expressions():
    source = re.sub(r"/\*.*?\*/|^#[^\n]*", "", HEADER.read_text(), flags=re.DOTALL | re.MULTILINE)
    for declaration in CParser().parse(TYPES + source).ext:
        node = declaration.type
        if isinstance(node, c_ast.Enum):
            yield from (value.name for value in node.values.enumerators)
        elif isinstance(node, c_ast.Struct | c_ast.Union) and node.decls:
            name = f"{type(node).__name__.lower()} {node.name}"
            if is_whole(node):
                yield from (f"sizeof({name})", f"_Alignof({name})")
            for path, whole in members(node):
                yield f"offsetof({name}, {path})"
                if whole:
                    yield f"sizeof((({name} *)0)->{path})"


def evaluate(folder, headers, expressions):
    lines = [f"#include <{header}>" for header in ["stdio.h", *headers]]
    prints = [f'printf("%ld\\n", (long)({expression}));' for expression in expressions]
    (folder / "probe.c").write_text("\n".join([*lines, "int main(void) {", *prints, "}"]))
    subprocess.run([*CC, "-o", folder / "probe", folder / "probe.c"], check=True)
    values = subprocess.check_output([folder / "probe"], text=True).split()
    return dict(zip(expressions, values, strict=True))


def test_every_size_offset_and_constant_matches_the_real_headers(rdma_headers, tmp_path):
    wanted = list(expressions())
    assert {"IBV_QP_DEST_QPN", "offsetof(struct ibv_send_wr, wr.rdma.rkey)"} <= set(wanted)
    real = evaluate(tmp_path, ["infiniband/verbs.h", "rdma/rdma_cma.h"], wanted)
    assert evaluate(tmp_path, [HEADER], wanted) == real


def test_the_extension_links_no_rdma_library():
    dynamic = subprocess.check_output(
        ["readelf", "--wide", "--dynamic", "--dyn-syms", messenger._native.__file__], text=True
    )
    assert "libc.so" in dynamic
    assert not re.search(r"libibverbs|librdmacm|UND _?(ibv|rdma)_", dynamic)


def test_a_library_that_is_too_old_is_named(tmp_path):
    library = tmp_path / "libibverbs.so.1"
    subprocess.run([*CC, "-shared", "-o", library, "-xc", "-"], input=b"int unused;", check=True)
    script = "from messenger.fabric.devices import read_ports; print(read_ports())"
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    for words in ("older than rdma-core 32", "too short"):
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert output.startswith("([], [Reason(code='no_library'")
        assert words in output
        library.write_bytes(b"")
