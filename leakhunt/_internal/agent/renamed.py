"""Names the module of a scenario whose file's own name is taken, or cannot be imported.

A process that multiprocessing spawns has to import it by that name, or its pool would hang.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader


def other_name(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0].replace(".", "_") + "_scenario"


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Find the scenario's file, from the arguments and import path that a child inherits."""
        if name != other_name(sys.argv[0]):
            return None
        files = (os.path.join(folder, os.path.basename(sys.argv[0])) for folder in sys.path)
        for file in filter(os.path.isfile, files):
            loader = SourceFileLoader(name, file)
            return importlib.util.spec_from_file_location(name, file, loader=loader)
        return None


def main() -> None:
    sys.meta_path.append(_Finder())
