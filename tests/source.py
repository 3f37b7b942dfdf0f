"""The package's own source, for the tests that read it."""

import ast
import os
from functools import cached_property
from pathlib import Path

import messenger


class Module:
    def __init__(self, name, text, *, is_package=False):
        self.name, self.text = name, text
        self._package = name if is_package else name.rpartition(".")[0]

    @cached_property
    def tree(self):
        return ast.parse(self.text)

    def nodes(self, kind):
        """Wherever they are: in functions and under `TYPE_CHECKING` too."""
        return [node for node in ast.walk(self.tree) if isinstance(node, kind)]

    def imports(self, known):
        """The absolute name of every module that it imports. `known` tells modules from names."""
        found = {alias.name for node in self.nodes(ast.Import) for alias in node.names}
        for node in self.nodes(ast.ImportFrom):
            base = self._package.rsplit(".", node.level - 1)[:1] if node.level else []
            source = ".".join(base + ([node.module] if node.module else []))
            names = (f"{source}.{alias.name}" for alias in node.names)
            found.update(name if name in known else source for name in names)
        return found


def _read(package):
    for folder, _, files in os.walk(package, followlinks=True):
        for path in (Path(folder, name) for name in files if name.endswith((".py", ".pyi"))):
            parts = path.relative_to(package.parent).with_suffix("").parts
            is_package = parts[-1] == "__init__"
            name = ".".join(parts[:-1] if is_package else parts)
            yield name, Module(name, path.read_text(), is_package=is_package)


MODULES = dict(sorted(_read(Path(messenger.__file__).parent)))


def compiled_sources():
    """The Python files that are compiled."""
    for folder, _, files in os.walk(Path(messenger.__file__).parent, followlinks=True):
        for name in files:
            if name.endswith(".pxd") and f"{name[:-4]}.py" in files:
                yield Path(folder, name).with_suffix(".py")
