"""Starts the agent in an interpreter that need not have leakhunt installed."""

import importlib
import importlib.util
import os
import sys

if __name__ == "__main__":
    folder = os.path.dirname(os.path.abspath(__file__))
    if sys.path[0] == folder:
        del sys.path[0]
    spec = importlib.util.spec_from_file_location(
        "_leakhunt_agent", os.path.join(folder, "__init__.py")
    )
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module, argument = sys.argv[1:]
    importlib.import_module(f"{spec.name}.{module}").main(argument)
