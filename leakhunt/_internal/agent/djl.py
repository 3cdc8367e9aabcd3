"""Serves a DJL Python model as DJL's worker does, with the real `djl_python` and no socket.

The supervisor hands over the model's settings and requests in one file: a line of JSON, a table of
offsets, and then each request's type and body. Requests are read as they are needed, so that they
are no part of the memory that is measured.
"""

import contextlib
import importlib
import inspect
import io
import json
import logging
import os
import re
import shlex
import struct
import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate
from types import AsyncGeneratorType, ModuleType
from typing import IO, Any, NamedTuple

from .outputs import ReplyCounter
from .scenario import InvalidScenarioError, Scenario, load_file, load_module

_OFFSET = struct.Struct("q")
_SPAN = struct.Struct("2q")

_COUNT = struct.Struct(">h")
_LENGTH = struct.Struct(">i")
_REPOSITORY = "https://github.com/deepjavalibrary/djl-serving.git"
_FOLDER_IN_REPOSITORY = "engines/python/setup"
_FIRST_ERROR_CODE = 300
_BATCH_KEY = re.compile(r"batch_\d+\.")
# When traffic is light DJL sends a request unbatched, which takes another path through a model.
_LONE_REQUEST_EVERY = 10
_NOT_ENVELOPED = (
    "an async handler's reply is not in DJL's binary envelope. Return "
    'Output().add(Output.binary_encode({"data": text, "last": True}))'
)


class ModelSettings(NamedTuple):
    folder: str
    entry_points: list[str]  # files or modules: the first that has the handler is served
    handler: str
    is_async: bool
    batch_size: int
    properties: dict[str, str]  # of the first call
    headers: dict[str, str]  # of every request


def iterations_to_send(requests: int, settings: ModelSettings) -> int:
    """Return how many iterations are sure to send this many requests, counting the lone ones."""
    batch_size = 1 if settings.is_async else settings.batch_size
    in_round = (_LONE_REQUEST_EVERY - 1) * batch_size + 1
    return min(requests, -(-requests // in_round) * _LONE_REQUEST_EVERY)


def write_model_file(
    file: IO[bytes], settings: ModelSettings, requests: Sequence[tuple[bytes, str]]
) -> None:
    file.write(json.dumps([settings, len(requests)]).encode() + b"\n")
    first = file.tell() + _OFFSET.size * (len(requests) + 1)
    lengths = (len(content_type) + 1 + len(body) for body, content_type in requests)
    file.writelines(map(_OFFSET.pack, accumulate(lengths, initial=first)))
    for body, content_type in requests:
        file.writelines((content_type.encode("ascii"), b"\n", body))
    file.flush()


class ModelFile:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            line = file.readline()
        fields, self.count = json.loads(line)
        self.settings = ModelSettings(*fields)
        self._table_offset = len(line)
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        self._identity = os.fstat(self._descriptor)

    def _reopen_if_closed(self) -> None:
        """Reopen the file if a handler has closed it. Its descriptor may now be another file's."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self._descriptor), self._identity):
                return
        self._descriptor = os.open(self._path, os.O_RDONLY)

    def request(self, number: int) -> tuple[bytes, str]:
        """Return a request's body and content type. After the last comes the first again."""
        self._reopen_if_closed()
        entry = self._table_offset + _OFFSET.size * (number % self.count)
        start, end = _SPAN.unpack(os.pread(self._descriptor, _SPAN.size, entry))
        content_type, _, body = os.pread(self._descriptor, end - start, start).partition(b"\n")
        return body, content_type.decode()


class Request:
    """Stands in for the socket from which `Input.read` takes one request."""

    def __init__(self, properties: Mapping[str, str], content: Mapping[str, bytes]) -> None:
        message = io.BytesIO()
        for pairs in ({name: text.encode() for name, text in properties.items()}, content):
            message.write(_COUNT.pack(len(pairs)))
            for name, value in pairs.items():
                for field in (name.encode(), value):
                    message.writelines((_LENGTH.pack(len(field)), field))
        message.seek(0)
        self.recv = message.read


class ReplySink:
    """Stands in for the socket that `Output.send` writes a head and a stream's chunks to."""

    def __init__(self, keeps_chunks: bool) -> None:
        self.chunks: list[bytes] = []
        self.stream_error = ""
        self._keeps_chunks = keeps_chunks
        self._has_head = False

    def sendall(self, message: bytes) -> None:
        if not self._has_head:
            self._has_head = True
        elif not message[0]:  # no more follows, and any text says what broke the stream
            self.stream_error = message[1 + _LENGTH.size :].decode(errors="replace")
        elif self._keeps_chunks:
            self.chunks.append(message[1 + _LENGTH.size :])


def read_envelope(content: bytes) -> dict[str, bytes]:
    """Return an async reply's `data`, `last`, `code` and `error`, or {} for any other content."""
    message, fields = io.BytesIO(content), []
    try:
        for _ in range(2 * _COUNT.unpack(message.read(_COUNT.size))[0]):
            (length,) = _LENGTH.unpack(message.read(_LENGTH.size))
            fields.append(message.read(length))
            if len(fields[-1]) != length:
                return {}
    except struct.error:
        return {}
    pairs = zip(fields[::2], fields[1::2], strict=True)
    return {name.decode(errors="replace"): value for name, value in pairs}


class ErrorReplyError(Exception):
    """The model answered its first call with an error, so DJL would not serve it."""


def _import_service_loader() -> Any:
    try:
        return importlib.import_module("djl_python.service_loader")
    except ModuleNotFoundError as error:
        pip = f"{shlex.quote(sys.executable)} -m pip install"
        missing = (error.name or "").partition(".")[0]
        if missing != "djl_python":
            raise InvalidScenarioError(
                f"djl_python needs {missing}, which is missing. Install it: {pip} {missing}"
            ) from None
        raise InvalidScenarioError(
            f"A DJL model needs djl_python, which {sys.executable} cannot import. It is not on "
            "PyPI. Install it from DJL Serving's repository:\n"
            f"    {pip} numpy 'git+{_REPOSITORY}#subdirectory={_FOLDER_IN_REPOSITORY}'\n"
            "or use a checkout of that as it is, by adding:\n"
            f"    --env PYTHONPATH=/path/to/djl-serving/{_FOLDER_IN_REPOSITORY}\n"
            "or choose an interpreter that has it, with --python."
        ) from None


def _load_entry_point(label: str, settings: ModelSettings) -> ModuleType:
    """Load the handler's module under its own name. DJL would use an unreadable hash instead."""
    for name in settings.entry_points:
        if name.endswith(".py"):
            module = load_file(os.path.join(settings.folder, name), os.path.join(label, name))
        else:
            module = load_module(name)
        if callable(getattr(module, settings.handler, None)):
            return module
    raise InvalidScenarioError(
        f"In {label}, {settings.entry_points[0]} has no function `{settings.handler}`. "
        f"Define `{settings.handler}(inputs)`, or name the handler with option.handler."
    )


def _error_in(output: Any) -> str | None:
    if output.code < _FIRST_ERROR_CODE:
        return None
    body = b" ".join(output.content.get_values()).decode(errors="replace")
    return " ".join(f"{output.code} {output.message} {body}".split())


class _Worker:
    """Builds requests and sends replies. Subclasses call the handler, as DJL's two engines do."""

    def __init__(self, file: ModelFile, module: ModuleType, loader: Any) -> None:
        self.replies = ReplyCounter()
        self._file = file
        self._is_batching = True
        self._settings = settings = file.settings
        self._djl: Any = sys.modules["djl_python"]
        self._service = loader.ModelService(module, settings.folder)
        self._additions = {
            "cluster_size": 1,
            "device_id": settings.properties.get("device_id", "-1"),
        }
        # Each of these runs model.py again, and what that keeps is part of a real worker's memory.
        for name in ("output_formatter", "input_formatter"):
            if formatter := loader.get_annotated_function(settings.folder, f"is_{name}"):
                self._additions[name] = formatter

    def stop_batching(self) -> None:
        """From now on, let iteration i send request i alone."""
        self._is_batching = False

    def _input(self, properties: dict[str, str], content: dict[str, bytes]) -> Any:
        inputs = self._djl.Input()
        inputs.read(Request({**properties, "handler": self._settings.handler}, content))
        for name, value in self._additions.items():
            inputs.properties.setdefault(name, value)
        return inputs

    def _request(self, number: int) -> tuple[bytes, dict[str, str]]:
        body, content_type = self._file.request(number)
        return body, {"Content-Type": content_type, **self._settings.headers}

    def _lone_input(self, number: int, **properties: str) -> Any:
        body, headers = self._request(number)
        return self._input(headers | properties, {"data": body})

    def _as_output(self, outcome: Any) -> Any:
        if outcome is None:
            return self._djl.Output(code=204, message="No content")
        if isinstance(outcome, self._djl.Output):
            return outcome
        return self._djl.Output().error(f"The handler returned {type(outcome)}, not an Output")

    def _accept_first(self, outcome: Any) -> None:
        if complaint := _error_in(self._as_output(outcome)):
            raise ErrorReplyError(f"the empty first call was answered with {complaint}")

    def _send(self, outcome: Any) -> Any:
        """Send a reply, which drains it if it is a stream, and count any error in it."""
        output, sink = self._as_output(outcome), ReplySink(self.replies.keeps_content)
        output.send(sink)
        if complaint := _error_in(output):
            self.replies.fail(complaint)
        elif sink.stream_error:
            self.replies.fail(f"the stream broke off: {sink.stream_error}")
        self.replies.add(*sink.chunks)
        return output

    def _count_exception(self, error: Exception) -> None:
        if not self.replies.tally["errors"]:
            logging.exception("The handler raised. Further exceptions are only counted")
        self.replies.fail(f"{type(error).__name__}: {error}", error)


class _SyncWorker(_Worker):
    def _invoke(self, inputs: Any) -> Any:
        return self._service.invoke_handler(self._settings.handler, inputs)

    def _batch_input(self, first: int, size: int) -> Any:
        properties, content = {"batch_size": str(size)}, {}
        for index in range(size):
            content[f"batch_{index:03}.data"], headers = self._request(first + index)
            properties |= {f"batch_{index:03}.{name}": text for name, text in headers.items()}
        return self._input(properties, content)

    def _check_batch(self, output: Any, size: int) -> None:
        keys = output.content.get_keys() if output.stream_content is None else []
        if len(keys) != size or not all(_BATCH_KEY.match(key or "") for key in keys):
            self.replies.fail(
                f"a batch of {size} needs a part for each request, added with batch_index"
            )

    def setup(self) -> None:
        self._accept_first(self._invoke(self._input(self._settings.properties, {})))

    def step(self, _state: None, i: int) -> None:
        full = self._settings.batch_size if self._is_batching else 1
        lone_so_far, turn = divmod(i, _LONE_REQUEST_EVERY)
        first = lone_so_far + (i - lone_so_far) * full
        size = 1 if turn == _LONE_REQUEST_EVERY - 1 else full
        inputs = self._batch_input(first, size) if size > 1 else self._lone_input(first)
        self.replies.begin(i)
        try:
            outcome = self._invoke(inputs)
        except Exception as error:
            self._count_exception(error)
        else:
            output = self._send(outcome)
            self.replies.add(*output.content.get_values())
            if size > 1:
                self._check_batch(output, size)
            try:
                output.execute_finalize()
            except Exception:  # the client already has its reply
                logging.exception("The reply's finalize function failed")
        self.replies.end()


class _AsyncWorker(_Worker):
    """Serves as DJL's async engine does, which never calls a reply's finalize function."""

    def _invoke(self, inputs: Any) -> Any:
        return self._service.invoke_handler_async(self._settings.handler, inputs)

    def _send_enveloped(self, outcome: Any) -> None:
        # DJL reads only the first part of a reply.
        content = next(iter(self._send(outcome).content.get_values()), b"")
        if not (envelope := read_envelope(content)):
            self.replies.fail(_NOT_ENVELOPED)
        code = envelope.get("code", b"")
        if code.isdigit() and int(code) >= _FIRST_ERROR_CODE:
            self.replies.fail(f"{int(code)} {envelope.get('error', b'').decode(errors='replace')}")
        self.replies.add(envelope.get("data", content))

    async def setup(self) -> None:
        outcome = await self._invoke(self._input(self._settings.properties, {}))
        if isinstance(outcome, AsyncGeneratorType):
            async for output in outcome:
                self._accept_first(output)
        else:
            self._accept_first(outcome)

    async def step(self, _state: None, i: int) -> None:
        tracking_id = f"00000000-0000-4000-8000-{i:012x}"  # unique, and in the form of a UUID
        inputs = self._lone_input(i, request_tracking_id=tracking_id)
        self.replies.begin(i)
        try:
            outcome = await self._invoke(inputs)
            if isinstance(outcome, AsyncGeneratorType):
                async for output in outcome:
                    self._send_enveloped(output)
            else:
                self._send_enveloped(outcome)
        except Exception as error:
            self._count_exception(error)
        self.replies.end()


def load_model(label: str, path: str) -> Scenario:
    file = ModelFile(path)
    settings = file.settings
    loader = _import_service_loader()
    os.chdir(settings.folder)
    sys.path.insert(0, settings.folder)
    logging.basicConfig(stream=sys.stdout, format="%(levelname)s::%(message)s", level=logging.INFO)
    module = _load_entry_point(label, settings)
    # Async mode is often set by a container's environment, and no other can serve a coroutine.
    is_async = settings.is_async or inspect.iscoroutinefunction(getattr(module, settings.handler))
    worker = (_AsyncWorker if is_async else _SyncWorker)(file, module, loader)
    scenario = Scenario(module, label, functions=worker)
    scenario.replies = worker.replies
    scenario.input_count, scenario.before_trials = file.count, worker.stop_batching
    return scenario
