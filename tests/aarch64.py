"""Cross-compile the package for aarch64, and run some tests under QEMU: `make aarch64`.

It needs micromamba, and Debian's gcc-aarch64-linux-gnu and qemu-user.
"""

import os
import subprocess
import sys

from .standin.build import PYTEST, ROOT, built_copy

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
PREFIX = ROOT / f"build/python{VERSION}-aarch64"
CC = "aarch64-linux-gnu-gcc"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
PACKAGES = [
    "cffi",
    "click",
    "cryptography",
    "msgpack",
    "msgspec",
    "pyopenssl",
    "pyroute2",
    "rich",
    "trio",
]
PACKAGES += ["hypothesis", "pytest", "pytest-timeout", "pytest-trio"]
TESTS = [
    *("tests/test_native.py", "tests/fuzz"),
    *("tests/protocols/test_core.py", "tests/protocols/test_golden.py"),
    "tests/test_messages.py::test_every_size_crosses_both_ways",
]


def install_python():
    create = ["micromamba", "create", "-qy", "-p", PREFIX, "--platform", "linux-aarch64"]
    subprocess.run([*create, "-c", "conda-forge", f"python={VERSION}"], check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary", ":all:"]
    pip += [f"--platform=manylinux{libc}_aarch64" for libc in ("2014", "_2_28")]
    subprocess.run([*pip, "--target", PREFIX / "site", *PACKAGES], check=True)


def main():
    if not (PREFIX / "site").exists():
        install_python()
    folder = built_copy(
        "aarch64",
        CC=CC,
        LDSHARED=f"{CC} -shared",
        CFLAGS=f"-Werror -I{PREFIX}/include/python{VERSION}",  # ahead of our own Python's
        SETUPTOOLS_EXT_SUFFIX=".so",
    )
    path = os.pathsep.join(map(str, [folder, PREFIX / "site", ROOT]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
    python = [*QEMU, PREFIX / "bin/python"]

    # QEMU logs each instruction that it translates.
    log, script = folder / "instructions", "import _bytes; _bytes.crc32c(bytes(9999))"
    traced = [*QEMU, "-d", "in_asm", "-D", log, PREFIX / "bin/python", "-S", "-c", script]
    subprocess.run(traced, cwd=folder / "messenger", check=True)
    assert "crc32cx" in log.read_text(), "the processor's CRC instruction was not chosen"
    print("The processor's CRC instruction was chosen.", flush=True)

    pytest = [*python, "-c", PYTEST, "-q", "-m", "not slow", *TESTS]
    return subprocess.run(pytest, cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
