"""Reads a DJL Serving model's folder as the server does, and makes it a scenario."""

import codecs
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...agent.djl import ModelSettings, iterations_to_send, write_model_file
from ...agent.scenario import MODEL_SUFFIX
from ...errors import LeakhuntError, UsageError
from ...model.recording import Work
from ...model.traffic import Input
from ...options.bodies import read_request_bodies
from ...options.headers import parse_headers
from ...options.soak import SoakOptions
from ...user_files import MOST_TYPED_BYTES, read_bytes
from .scenarios import DEFAULT_ENTRY_POINT, Located, find_ready_made_model, is_onnx_model

if TYPE_CHECKING:
    from javaproperties import KeyValue

PROPERTIES = "serving.properties"

# A request's place in a batch is written with three digits.
_LARGEST_BATCH = 1000
_BATCH_KEYS = ("batch_size", "max_dynamic_batch_size")
# These keys decide what is soaked, so a misspelling of one is refused and not ignored.
_KEYS = (*_BATCH_KEYS, "engine", "option.entryPoint", "option.handler", "option.async_mode")
_SKLEARN_SUFFIXES = (".skops", ".joblib", ".pkl", ".pickle", ".cloudpkl")
_SOAK_THE_SERVER = "Soak the whole server with `leakhunt run`."
_READY_MADE_REQUESTS = "requests.jsonl"


def _elements(path: Path) -> Iterator[tuple[int, "KeyValue"]]:
    """Yield each property with the number of its line."""
    import javaproperties  # which would add a tenth of a second to every command

    content = read_bytes(path, MOST_TYPED_BYTES).removeprefix(codecs.BOM_UTF8)
    if b"\0" in content:
        raise UsageError(f"{path} is UTF-16 or binary, which DJL cannot read. Save it as ASCII.")
    line = 1
    try:
        for element in javaproperties.parse(content):
            if isinstance(element, javaproperties.KeyValue):
                yield line, element
            line += len(re.findall(r"\r\n?|\n", element.source))
    except javaproperties.InvalidUEscapeError as error:
        raise UsageError(
            f"{path}:{line}: {error.escape} is not a Unicode escape. Write a backslash as \\\\."
        ) from None


def _letters(name: str) -> str:
    return re.sub(r"[^a-z\d]", "", name.lower())


def _check(place: str, name: str, value: str) -> None:
    alike = (key for key in _KEYS if _letters(key) == _letters(name))
    meant = next(alike, re.sub(r"(?i)^option\.", "option.", name))
    if meant != name:
        raise UsageError(f"{place}: DJL would pass over {name!r}. Write {meant}.")
    text = value.strip()
    if name == "engine" and text != "Python" and _letters(text) in ("python", ""):
        raise UsageError(f"{place}: DJL has no engine {text!r}. Write engine=Python.")
    if name in _BATCH_KEYS and not (
        re.fullmatch(r"\+?[0-9]{1,9}", text) and 1 <= int(text) <= _LARGEST_BATCH
    ):
        raise UsageError(f"{place}: {name} is {text!r}. Give 1 to {_LARGEST_BATCH}.")


def read_properties(path: Path) -> dict[str, str]:
    """Read the optional file as Java does: in Latin-1, with escapes and continued lines."""
    if os.access(path.parent, os.X_OK) and not path.exists():
        return {}
    last = {each.key: (line, each.value) for line, each in _elements(path)}
    for name, (line, value) in last.items():
        _check(f"{path}:{line}", name, value)
    # Java sends half of a surrogate pair as a question mark.
    return {
        name.encode(errors="replace").decode(): value.encode(errors="replace").decode()
        for name, (_, value) in last.items()
    }


def _options_in(environment: Mapping[str, str]) -> dict[str, str]:
    options = {}
    for variable, value in environment.items():
        if variable.startswith("OPTION_") and value:
            name = variable.removeprefix("OPTION_")
            name = name.lower() if re.fullmatch(r"[A-Z_\d]+", name) else name
            options["entryPoint" if name == "entrypoint" else name] = value
    return options


def _is_true(value: str | None) -> bool:
    return (value or "").strip().lower() == "true"


def _check_servable(folder: Path, engine: str, properties: Mapping[str, str]) -> None:
    engine = engine.strip()
    if engine == "MPI" or _is_true(properties.get("mpi_mode")):
        problem = "runs under MPI, in several processes"
    elif engine != "Python":
        problem = f"has engine={engine}, and only engine=Python has a worker of its own"
    elif (folder / "MAR-INF").is_dir():
        problem = "is a TorchServe archive"
    elif properties.get("rolling_batch", "disable").strip() != "disable" and not _is_true(
        properties.get("async_mode")
    ):
        problem = "uses option.rolling_batch, whose requests the Java side schedules"
    else:
        return
    raise UsageError(f"The model in {folder} {problem}. {_SOAK_THE_SERVER}")


def _built_in_handlers(folder: Path, properties: Mapping[str, str]) -> list[str]:
    names = ("model", folder.resolve().name)
    if any((folder / (name + end)).is_file() for name in names for end in _SKLEARN_SUFFIXES):
        return ["djl_python.sklearn_handler"]
    is_hugging_face = "model_id" in properties or (folder / "config.json").is_file()
    return ["djl_python.huggingface"] if is_hugging_face else []


def _entry_points(folder: Path, properties: Mapping[str, str], default: str | None) -> list[str]:
    if not (named := properties.get("entryPoint", default or "").strip()):
        own = [DEFAULT_ENTRY_POINT] if (folder / DEFAULT_ENTRY_POINT).is_file() else []
        if found := own + _built_in_handlers(folder, properties):
            return found
        raise UsageError(
            f"{folder} has no {DEFAULT_ENTRY_POINT}. Give a DJL model's folder, or name the "
            f"handler's file with option.entryPoint in its {PROPERTIES}."
        )
    if "://" in named:
        raise UsageError(
            f"The entry point of {folder} is a URL, and leakhunt downloads no code. "
            "Put the file in that folder, and name it with option.entryPoint."
        )
    is_module = not named.endswith(".py") and all(map(str.isidentifier, named.split(".")))
    if not (is_module or (named.endswith(".py") and (folder / named).is_file())):
        raise UsageError(
            f"The entry point of {folder} is {named!r}, which is neither a .py file in it nor a "
            f"module's name. Correct option.entryPoint in its {PROPERTIES}."
        )
    return [named]


def read_model(
    folder: Path, environment: Mapping[str, str]
) -> tuple[ModelSettings, dict[str, str]]:
    """Return the model's settings, and the variables that `option.env` gives its worker."""
    written = read_properties(folder / PROPERTIES)
    batch_size = next((int(written[name]) for name in _BATCH_KEYS if name in written), 1)
    options = _options_in(environment) | {
        name.removeprefix("option."): value
        for name, value in written.items()
        if name.startswith("option.")
    }
    for_server = {name: value for name, value in written.items() if not name.startswith("option.")}
    if "max_dynamic_batch_size" in for_server:
        for_server["batch_size"] = str(batch_size)
    _check_servable(folder, for_server.get("engine", options.get("engine", "Python")), options)
    pairs = (setting.partition("=") for setting in options.pop("env", "").split(","))
    variables = {
        name.strip(): value.strip() for name, sign, value in pairs if sign and name.strip()
    }
    settings = ModelSettings(
        folder=str(folder.resolve()),
        entry_points=_entry_points(folder, options, environment.get("DJL_ENTRY_POINT")),
        handler=options.get("handler", "handle").strip(),
        is_async=_is_true(options.get("async_mode")),
        batch_size=batch_size,
        properties=for_server | options,
        headers={},
    )
    return settings, variables


class PreparedModel(NamedTuple):
    path: str  # for `load_scenario`
    environment: dict[str, str]  # the model's own variables, and over them the user's
    handler: Located  # its file may declare what it needs
    work: Work
    inputs: list[Input]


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
    """Write a DJL model's settings and requests for the agent. Yield None for other scenarios."""
    ready_made = find_ready_made_model(options.scenario)
    folder = ready_made or Path(options.scenario)
    if ready_made and not options.inputs:
        options = replace(options, inputs=(folder / _READY_MADE_REQUESTS,))
    is_package = os.path.isfile(folder / "__init__.py")
    has_model = any(os.path.isfile(folder / name) for name in (PROPERTIES, DEFAULT_ENTRY_POINT))
    if not options.inputs and (is_package or not has_model):
        if options.headers:
            raise UsageError("--header is for a DJL model's or a server's requests. Leave it out.")
        yield None
        return
    _check_options(options, folder)
    settings, variables = read_model(folder, {**os.environ, **options.environment})
    settings = settings._replace(headers=parse_headers(options.headers))
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(
                tempfile.NamedTemporaryFile(prefix="leakhunt-", suffix=MODEL_SUFFIX)
            )
            bodies = read_request_bodies(options.inputs)
            write_model_file(file, settings, [(it.content, it.content_type) for it in bodies])
        except OSError as error:
            raise LeakhuntError(
                f"Cannot store the requests in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR."
            ) from error
        handler = Located(str(folder / settings.entry_points[0]), None, bool(ready_made))
        work = Work(inputs=len(bodies), cycle=iterations_to_send(len(bodies), settings))
        inputs = [Input(source=each.source, body=each.content) for each in bodies]
        yield PreparedModel(file.name, {**variables, **options.environment}, handler, work, inputs)
