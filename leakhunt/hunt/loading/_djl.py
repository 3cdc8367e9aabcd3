"""Makes a DJL model's folder and its requests into a scenario."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from leakhunt._errors import LeakhuntError, UsageError
from leakhunt.agent._djl_file import write_model_file
from leakhunt.agent._scenario import MODEL_SUFFIX
from leakhunt.capture._djl_model import DEFAULT_ENTRY_POINT, PROPERTIES, read_model
from leakhunt.capture.traffic._request_bodies import read_request_bodies
from leakhunt.hunt._options import SoakOptions
from leakhunt.hunt.loading._scenarios import Located, find_ready_made_model, is_onnx_model

_READY_MADE_REQUESTS = "requests.jsonl"


class PreparedModel(NamedTuple):
    path: str  # for `load_scenario`
    environment: dict[str, str]  # the model's own variables, and over them the user's
    handler: Located  # its file may declare what it needs


def _check_options(options: SoakOptions, folder: Path) -> None:
    if not options.inputs:
        raise UsageError(
            f"{folder} is a DJL model, which needs requests. Add --input FILE, with one request's "
            "body, or a .jsonl file with one on each line."
        )
    if is_onnx_model(folder):
        raise UsageError(f"Give {folder} its arrays with --param inputs=FILE.npz, and not --input.")
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise UsageError(
            f"--input is for a DJL model, and {folder} {problem}. Give the folder that holds "
            f"{DEFAULT_ENTRY_POINT}, or leave --input out."
        )
    if options.parameters:
        raise UsageError(f"A DJL model has its options in {PROPERTIES}. Leave --param out.")
    if options.threads > 1:
        raise UsageError("DJL calls a model's handler from one thread. Leave --threads out.")


@contextlib.contextmanager
def prepared_model(options: SoakOptions) -> Iterator[PreparedModel | None]:
    """None if the scenario is no DJL model."""
    ready_made = find_ready_made_model(options.scenario)
    folder = ready_made or Path(options.scenario)
    if ready_made and not options.inputs:
        options = replace(options, inputs=(folder / _READY_MADE_REQUESTS,))
    is_package = os.path.isfile(folder / "__init__.py")
    has_model = any(os.path.isfile(folder / name) for name in (PROPERTIES, DEFAULT_ENTRY_POINT))
    if not options.inputs and (is_package or not has_model):
        yield None
        return
    _check_options(options, folder)
    settings, variables = read_model(folder, {**os.environ, **options.environment})
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(
                tempfile.NamedTemporaryFile(prefix="leakhunt-", suffix=MODEL_SUFFIX)
            )
            write_model_file(file, settings, read_request_bodies(options.inputs))
        except OSError as error:
            raise LeakhuntError(
                f"Cannot store the requests in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR."
            ) from error
        handler = Located(str(folder / settings.entry_points[0]), None, bool(ready_made))
        yield PreparedModel(file.name, {**variables, **options.environment}, handler)
