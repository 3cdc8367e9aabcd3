"""Starts the agent in an interpreter that need not have leakhunt installed."""

import importlib
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def start(module: str, *arguments: object) -> None:
    spec = importlib.util.spec_from_file_location(
        "_leakhunt_agent", os.path.join(_FOLDER, "__init__.py")
    )
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{spec.name}.{module}").main(*arguments)


if __name__ == "__main__":
    if sys.path[0] == _FOLDER:
        del sys.path[0]
    start(*sys.argv[1:])
elif __name__ == "__mp_main__":
    start("renamed")
