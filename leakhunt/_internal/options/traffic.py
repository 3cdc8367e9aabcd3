"""What requests a command is to be sent."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from leakhunt._internal.errors import UsageError
from leakhunt._internal.model.traffic import Traffic
from leakhunt._internal.options.bodies import read_request_bodies

DEFAULT_CONCURRENCY = 4
_MOST_CONCURRENCY = 512
# With the few that are always sent, common servers take 100.
_MOST_HEADERS = 90
_TOKEN = r"[\w!#$%&'*+.^`|~-]+"


def _check_url(url: str) -> None:
    example = "Write it like http://127.0.0.1:8000/predict."
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole:
        raise UsageError(f"--url needs a scheme, a host and a valid port. {example}")
    if parts.username or parts.password:
        raise UsageError('--url cannot hold a password. Use --header "Authorization: ...".')
    if not re.fullmatch(r"[!-~]+", url):
        raise UsageError("--url has a space or a letter outside ASCII. Percent-encode it.")


def plan_traffic(
    url: str,
    method: str | None,
    headers: Sequence[str],
    inputs: Sequence[Path],
    concurrency: int | None,
) -> Traffic:
    _check_url(url)
    if len(headers) > _MOST_HEADERS:
        raise UsageError(f"--header is given {len(headers)} times. Give up to {_MOST_HEADERS}.")
    # A header is not quoted back, since it may be a secret.
    matches = [re.fullmatch(rf"({_TOKEN}):\s*([ -~]*)", each.strip(), re.ASCII) for each in headers]
    if not all(matches):
        raise UsageError('--header takes a name and a value in ASCII, as in "Accept: text/plain".')
    if method and not re.fullmatch(_TOKEN, method, re.ASCII):
        raise UsageError(f"--method is {method!r}. Give one such as GET, POST or PUT.")
    if concurrency is not None and not 1 <= concurrency <= _MOST_CONCURRENCY:
        raise UsageError(f"--concurrency is {concurrency}. Give 1 to {_MOST_CONCURRENCY}.")
    return Traffic(
        url=url,
        method=(method or ("POST" if inputs else "GET")).upper(),
        headers={match[1].title(): match[2] for match in matches if match},
        bodies=[(body.content, body.content_type) for body in read_request_bodies(inputs)],
        concurrency=concurrency or DEFAULT_CONCURRENCY,
    )
