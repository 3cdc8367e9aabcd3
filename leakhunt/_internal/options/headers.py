"""Checks the methods and headers of requests. No value is quoted back, since it may be a secret."""

import re
from collections.abc import Iterable, Sequence

from ..errors import UsageError

# Common servers take 100 headers, and the client adds a few of its own.
_MOST_HEADERS = 90
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
# The client works these out from each request's body.
_OF_A_BODY = ("Content-Length", "Transfer-Encoding")
# These describe the connection on which a request was recorded, and not the request.
_OF_A_CONNECTION = re.compile(
    r":.*|Host|Connection|Keep-Alive|Content-Length|Transfer-Encoding|Te|Upgrade|Expect|Proxy-.*"
)


def checked_method(method: str, label: str) -> str:
    if not _TOKEN.fullmatch(method := method.strip()):
        raise UsageError(f"{label} is not a method. Give one such as GET, POST or PUT.")
    return method.upper()


def _add(headers: dict[str, str], name: str, value: str) -> None:
    """Add a header, joining the values of a repeated one."""
    separator = "; " if name == "Cookie" else ", "
    headers[name] = f"{headers[name]}{separator}{value}" if name in headers else value


def parse_headers(texts: Sequence[str]) -> dict[str, str]:
    """Read the values of --header."""
    if len(texts) > _MOST_HEADERS:
        raise UsageError(f"--header is given {len(texts)} times. Give up to {_MOST_HEADERS}.")
    form = re.compile(rf"({_TOKEN.pattern}):\s*([ -~]*)", re.ASCII)
    matches = [form.fullmatch(each.strip()) for each in texts]
    if not all(matches):
        raise UsageError('--header takes a name and a value in ASCII, as in "Accept: text/plain".')
    headers: dict[str, str] = {}
    for match in filter(None, matches):
        # Cookies add up. Of any other header the last stands, so that a script can override it.
        if (name := match[1].title()) == "Cookie":
            _add(headers, name, match[2])
        elif name not in _OF_A_BODY:
            headers[name] = match[2]
    return headers


def headers_to_replay(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return a recorded request's headers, with the values of a repeated one joined."""
    headers: dict[str, str] = {}
    for spelt, value in pairs:
        if _OF_A_CONNECTION.fullmatch(name := spelt.strip().title()):
            continue
        if not _TOKEN.fullmatch(name):
            raise UsageError(
                'a header has a bad name. Write it like "Content-Type", with no colon.'
            )
        if re.search(r"[\0-\x08\n-\x1f\x7f\ud800-\udfff]", value := value.strip()):
            raise UsageError(f"the header {name} has a line break or a control code. Remove that.")
        _add(headers, name, value)
    if len(headers) > _MOST_HEADERS:
        raise UsageError(f"it has {len(headers)} headers. Give up to {_MOST_HEADERS}.")
    return headers
