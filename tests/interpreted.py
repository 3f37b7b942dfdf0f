"""A pytest plugin that runs the compiled modules from their source: `-p tests.interpreted`.

Compiled code cannot be patched or traced, so the tests that break it on purpose need this. It also
tries a change with no build.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path


class SourceFirst:
    @staticmethod
    def find_spec(name, path, target=None):
        if name.startswith("messenger.") and (spec := PathFinder.find_spec(name, path)):
            source = Path(spec.origin).with_name(f"{name.rpartition('.')[2]}.py")
            if spec.origin.endswith(".so") and source.exists():
                return spec_from_file_location(name, source)
        return None


assert "messenger" not in sys.modules
sys.meta_path.insert(0, SourceFirst)
