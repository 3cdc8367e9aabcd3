"""Reads the files of --requests: JSON Lines with a request on each line, or a HAR file."""

import base64
import functools
import io
import json
import math
import os
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from ..errors import UsageError
from ..model.traffic import InputFile, Source
from ..user_files import decode_text, nearest
from .bodies import JSON_TYPE, Allowance, RequestBody, digest_of, whole_body
from .headers import checked_method, headers_to_replay

_EXAMPLE = '{"path": "/embed", "json": {"text": "a"}}'
_BODY_KEYS = ("json", "body", "body_file")
_KEYS = ("path", "method", "headers", *_BODY_KEYS)
_WEB_ADDRESS = re.compile(r"https?://", re.IGNORECASE)
_HAR_START = re.compile(r'\s*\{\s*"log"\s*:\s*\{')
_FORM_TYPE = "application/x-www-form-urlencoded"
# A HAR file holds a body as it was before compression. And a browser asks whether its copy is
# still fresh, which a server may answer without running the route.
_NOT_FROM_HAR = ("content-encoding", "if-none-match", "if-modified-since")


class RecordedRequest(NamedTuple):
    method: str | None
    target: str  # the path, with any query
    had_host: bool  # its path is whole, and may begin with that of --url
    headers: dict[str, str]
    body: bytes | None
    source: Source | None = None


def _recorded(
    method: str | None, address: str, headers: dict[str, str], body: RequestBody | None
) -> RecordedRequest:
    """Keep only the path and the query of an address, so that no file can choose the host."""
    had_host = bool(_WEB_ADDRESS.match(address := address.strip()))
    try:
        if had_host:
            parts = urlsplit(address)
            address = (parts.path or "/") + f"?{parts.query}" * bool(parts.query)
        target = quote(address.partition("#")[0], safe="!$%&'()*+,/:;=?@[]|")
    except ValueError:
        raise UsageError('its address is malformed. Write it like "/embed?size=2".') from None
    if body and body.content_type:
        headers = {"Content-Type": body.content_type} | headers
    method = checked_method(method, "its method") if method else None
    return RecordedRequest(method, target, had_host, headers, body.content if body else None)


def _typed(content: object, shape: Any) -> Any:
    try:
        return msgspec.convert(content, shape)
    except msgspec.ValidationError as error:
        raise UsageError(f"{error}. Correct that value.") from None


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class _Line(msgspec.Struct):
    path: str
    method: str | None = None
    headers: dict[str, str | int | float] | None = None
    json: Any = None
    body: str | None = None
    body_file: str | None = None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        raise UsageError("a key is given twice. Remove one.")
    return table


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise UsageError("a number is too large for a float. To send it as written, use body.")
    return number


def _parse_line(text: str) -> _Line:
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"it is not JSON ({getattr(error, 'msg', error)}). Put one whole request on each line, "
            f"as in {_EXAMPLE}."
        ) from None
    if not isinstance(content, dict) or "path" not in content:
        raise UsageError(
            f'it is not an object with a "path". Write each line like {_EXAMPLE}, or give a file '
            "of bodies to --input."
        )
    for key in content.keys() - _KEYS:
        raise UsageError(f"{key[:40]!r} is an unknown key. Did you mean {nearest(key, _KEYS)}?")
    if len(given := [key for key in _BODY_KEYS if content.get(key) is not None]) > 1:
        raise UsageError(f"it has both {given[0]} and {given[1]}. Keep one.")
    line: _Line = _typed(content, _Line)
    return line


def _from_line(text: str, read_body: Callable[[str], RequestBody]) -> RecordedRequest:
    line, body = _parse_line(text), None
    if line.json is not None:
        body = RequestBody(json.dumps(line.json).encode(), JSON_TYPE)
    elif line.body is not None:
        body = RequestBody(_encoded(line.body), "text/plain; charset=utf-8")
    elif line.body_file is not None:
        body = read_body(line.body_file)
    headers = headers_to_replay((name, str(each)) for name, each in (line.headers or {}).items())
    return _recorded(line.method, line.path, headers, body)


class _HarPair(msgspec.Struct):
    name: str
    value: str = ""


class _HarBody(msgspec.Struct, rename="camel"):
    mime_type: str | None = None
    text: str | None = None
    params: list[_HarPair] | None = None
    encoding: str | None = None


class _HarRequest(msgspec.Struct, rename="camel"):
    method: str
    url: str
    headers: list[_HarPair] = []
    post_data: _HarBody | None = None
    body_size: float | None = None


class _HarEntry(msgspec.Struct):
    request: _HarRequest


def _not_saved() -> UsageError:
    return UsageError(
        "its body was not saved whole. Remove the entry, or write the request as a line of JSON "
        "with a body_file. If you shortened the body yourself, remove its Content-Length."
    )


def _body_in_har(request: _HarRequest, headers: dict[str, str]) -> RequestBody | None:
    # A browser leaves out a large body, and the files of a form. Its header still counts them.
    length = headers.get("content-length", "")
    sent_bytes = int(length) if re.fullmatch(r"[0-9]{1,18}", length) else 0
    saved = request.post_data or _HarBody()
    content_type = saved.mime_type or ""
    if saved.text and saved.encoding == "base64":
        try:
            return RequestBody(base64.b64decode(saved.text), content_type)
        except ValueError:
            raise UsageError("its body is not valid base64. Remove the entry.") from None
    if saved.text:
        if len(content := _encoded(saved.text)) < sent_bytes and "content-encoding" not in headers:
            raise _not_saved()
        return RequestBody(content, content_type)
    if saved.params and content_type.startswith(_FORM_TYPE):
        fields = [(_encoded(each.name), _encoded(each.value)) for each in saved.params]
        return RequestBody(urlencode(fields).encode(), content_type)
    if saved.params or sent_bytes or (request.body_size or 0) > 0:
        raise _not_saved()
    return None


def _from_har_entry(entry: object) -> RecordedRequest | None:
    request: _HarRequest = _typed(entry, _HarEntry).request
    headers = {each.name.lower(): each.value.strip().lower() for each in request.headers}
    is_http = _WEB_ADDRESS.match(request.url) or request.url.startswith("/")
    # A browser also lists WebSockets and data: addresses, and a proxy lists its tunnels.
    if not is_http or request.method.upper() == "CONNECT" or headers.get("upgrade") == "websocket":
        return None
    body = _body_in_har(request, headers)
    pairs = [(it.name, it.value) for it in request.headers if it.name.lower() not in _NOT_FROM_HAR]
    if body and body.content_type and "content-type" not in headers:
        pairs.append(("Content-Type", body.content_type))
    return _recorded(request.method, request.url, headers_to_replay(pairs), body)


def _har_entries(path: Path, text: str) -> list[object]:
    remedy = "Save it again from the browser or the proxy."
    try:
        match json.loads(text):
            case {"log": {"entries": list(entries)}}:
                return entries
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a whole HAR file ({error}). {remedy}") from None
    raise UsageError(f"{path} is not a HAR file, since it has no log.entries. {remedy}")


def _readers(
    path: Path, allowance: Allowance
) -> Iterator[tuple[Source, Callable[[], RecordedRequest | None]]]:
    """Yield the place of each request in the file, and a function that reads it."""

    @functools.cache
    def read_body(name: str) -> RequestBody:
        if not name.isprintable():
            raise UsageError("its body_file has a control code. Write / between folders.")
        body_file = path.parent / os.path.expanduser(name)
        return whole_body(body_file, allowance.read(body_file))

    text = decode_text(path, content := allowance.read(path))
    file = InputFile(path, digest_of(content), "requests", "line")
    if path.suffix.lower() == ".har" or _HAR_START.match(text):
        file = file._replace(unit="entry")
        for number, entry in enumerate(_har_entries(path, text), start=1):
            yield Source(file, number), functools.partial(_from_har_entry, entry)
        return
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.strip():
            yield Source(file, number), functools.partial(_from_line, line, read_body)


def copy_requests(path: Path, lines: Container[int]) -> Iterator[dict[str, Any]]:
    """Yield some of a file's requests as lines for --requests, which hold in any folder."""
    texts = io.StringIO(decode_text(path, Allowance().read(path)), newline=None).readlines()
    for each in read_recorded_requests(path, Allowance()):
        assert each.source is not None
        if each.source.line not in lines:
            continue
        if each.source.file.unit == "line":
            line = json.loads(texts[each.source.line - 1])
            if name := line.get("body_file"):
                line["body_file"] = os.path.abspath(path.parent / os.path.expanduser(name))
            yield line
            continue
        # Its path is whole, which a host says. No request goes to that host.
        line = {"method": each.method, "path": "http://localhost" * each.had_host + each.target}
        try:
            body = {} if each.body is None else {"body": each.body.decode()}
        except UnicodeDecodeError:
            raise UsageError(
                f"{path}, entry {each.source.line} leaks, but its body is binary and cannot be "
                "written on a line. Copy the entries that leak into a HAR file of their own."
            ) from None
        yield line | {"headers": each.headers} | body


def read_recorded_requests(path: Path, allowance: Allowance) -> list[RecordedRequest]:
    requests = []
    for source, read in _readers(path, allowance):
        allowance.take(path, requests=1)
        try:
            if request := read():
                requests.append(request._replace(source=source))
        except UsageError as error:
            raise UsageError(f"{path}, {source.file.unit} {source.line}: {error}") from None
    if not requests:
        raise UsageError(f"{path} holds no HTTP request. Write one on each line, as in {_EXAMPLE}.")
    return requests
