"""Fuzzes target.py with libFuzzer, under ASan and UBSan: `make fuzz`. It needs clang.

The arguments are libFuzzer's. The corpus and any input that fails are kept in build/fuzz/. To try
one input again, name its file.
"""

import os
import sys
from pathlib import Path
from random import Random

import atheris

from ..standin.build import ROOT, SANITIZED, built_copy, environment_for

RUNTIME = Path(atheris.path(), "asan_with_fuzzer.so")
KEPT = ROOT / "build/fuzz"


def restart_with_an_instrumented_copy():
    ignored = Path(__file__).with_name("ignored.txt")
    flags = " ".join([*SANITIZED, "-fsanitize=fuzzer-no-link", f"-fsanitize-ignorelist={ignored}"])
    folder = built_copy("instrumented", CC="clang", LDSHARED="clang -shared", CFLAGS=flags)
    environment = environment_for(folder, RUNTIME)
    environment["ASAN_OPTIONS"] += ":malloc_context_size=0:quarantine_size_mb=16"  # for speed
    os.execve(sys.executable, sys.orig_argv, os.environ | environment)


def fuzz(arguments):
    with atheris.instrument_imports(include=["messenger.protocols"]):  # what is not compiled
        from . import mutation, target

    def mutate(data, limit, seed):
        if seed % 2:
            return atheris.Mutate(data, limit)
        return mutation.mutate(data, Random(seed))[:limit]

    if all(argument.startswith("-") for argument in arguments):
        (corpus := KEPT / "corpus").mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target.seeds()):
            (corpus / f"seed-{number}").write_bytes(seed)
        arguments = [*arguments, str(corpus)]
    options = ["-max_len=2048", "-timeout=20", "-print_final_stats=1", f"-artifact_prefix={KEPT}/"]
    atheris.Setup([sys.argv[0], *options, *arguments], target.run, custom_mutator=mutate)
    atheris.Fuzz()


if os.environ.get("LD_PRELOAD") != str(RUNTIME):
    restart_with_an_instrumented_copy()
fuzz(sys.argv[1:])
