"""Runs uv against the index that the user has configured, for uv or else for pip."""

import configparser
import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from leakhunt._internal.errors import UsageError
from leakhunt._internal.privacy.scrubber import Scrubber
from leakhunt._internal.privacy.values import safe_url

# Long enough to compile a large package from its source.
_PATIENCE_SECONDS = 3600
# Whatever the user's settings add to a resolution, it must be one requirement a line.
BARE_OUTPUT = ("--no-header", "--no-annotate", "--no-generate-hashes", "--no-universal")
_UNCONFIGURED_INDEX = "https://pypi.org/simple"
_PIP_SOURCES = ("index-url", "extra-index-url", "find-links")
_OWN_INDEX = re.compile(r"-i|--index-url|--no-index")
_WEB_URL = re.compile(r"""https?://[^\s`"]*[^\s`"'.,:)]""")


class UvError(UsageError):
    """uv could not do it. The message is uv's own, without credentials."""


def without_credentials(text: str) -> str:
    return Scrubber(os.environ, {}).text(re.sub(r"(?<=://)[^/\s]*@", "", text))


def with_safe_urls(text: str) -> str:
    """Prepare a message to be stored. Some indexes take a token in the URL's path or query."""
    return without_credentials(_WEB_URL.sub(lambda url: safe_url(url[0]), text))


@dataclass(frozen=True)
class Source:
    location: str  # may hold credentials
    is_flat: bool  # a page or a folder of files, and not an index


def _find_uv() -> str:
    if found := shutil.which("uv"):
        return found
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        raise UsageError("This needs uv, to build environments. Run: pip install uv") from None


def _pip_settings() -> dict[str, str]:
    """Read from its files, in pip's order, since pip itself may not be installed."""
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    personal = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    files = [*(f"{folder}/pip/pip.conf" for folder in shared), "/etc/pip.conf"]
    if not os.path.exists(chosen):
        files += [os.path.expanduser("~/.pip/pip.conf"), f"{personal}/pip/pip.conf"]
    parser = configparser.RawConfigParser(strict=False)
    for file in [] if chosen == os.devnull else [*files, f"{sys.prefix}/pip.conf", chosen]:
        try:
            parser.read(file)
        except (configparser.Error, UnicodeError):
            # The parser's message quotes the line, which may hold a password.
            raise UsageError(f"Cannot read pip's settings in {file}. Mend that file.") from None
    settings = [
        *(parser.items("global") if "global" in parser else []),
        *(parser.items("install") if "install" in parser else []),
        *((name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")),
    ]
    return {name.lower().replace("_", "-"): value for name, value in settings if value}


@contextlib.contextmanager
def _in_memory(lines: Sequence[str]) -> Iterator[int]:
    """A file that is never on a disk, for lines that may hold credentials."""
    with open(os.memfd_create("requirements"), "wb") as file:
        file.write(os.fsencode("\n".join([*lines, ""])))
        file.flush()
        yield file.fileno()


class Uv:
    """`options` are lines of a requirements file, such as `--index-url URL`."""

    def __init__(self, python: str, options: Sequence[str] = ()) -> None:
        self.python = python
        self._program = _find_uv()
        self._environment = os.environ | {"UV_NO_WRAP": "1", "NO_COLOR": "1"}
        self._options: list[str] = []
        self.sources = self._ask_sources()
        if self.sources == [Source(_UNCONFIGURED_INDEX, is_flat=False)]:
            self._adopt_pip_settings(any(map(_OWN_INDEX.match, options)))
        self._options += options
        if self._options:
            self.sources = self._ask_sources()

    @property
    def uses_every_index(self) -> bool:
        """As pip does. By default, uv takes a package from the first index that has it."""
        return self._environment.get("UV_INDEX_STRATEGY", "").startswith("unsafe")

    def _adopt_pip_settings(self, has_own_index: bool) -> None:
        settings = _pip_settings()
        if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            self._options.append("--no-index")
            settings.pop("extra-index-url", None)
            has_own_index = True
        if has_own_index:
            settings.pop("index-url", None)
        for name in _PIP_SOURCES:
            self._options += [
                f"--{name} {each}"
                for each in settings.get(name, "").split()
                # pip passes over a folder that is not there, and uv would stop.
                if re.match("https?:", each) or Path(each.removeprefix("file://")).exists()
            ]
        for name, variable in (("cert", "SSL_CERT_FILE"), ("trusted-host", "UV_INSECURE_HOST")):
            if name in settings:
                self._environment.setdefault(variable, settings[name].replace("\n", " ").strip())
        if "extra-index-url" in settings:
            self._environment.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")

    def _ask_sources(self) -> list[Source]:
        """In the order in which uv looks at them."""
        asking = ["--offline", "--emit-index-url", "--emit-find-links"]
        lines = self.run(["pip", "compile", *BARE_OUTPUT, *asking], []).splitlines()
        return [
            Source(line.removeprefix(option), is_flat=option == "--find-links ")
            for option in ("--find-links ", "--extra-index-url ", "--index-url ")
            for line in lines
            if line.startswith(option)
        ]

    def run(
        self,
        arguments: Sequence[str],
        requirements: Sequence[str] | None = None,
        constraints: Sequence[str] = (),
        *,
        python: str | None = None,
        held_lock: int | None = None,
    ) -> str:
        """Returns what it printed. `held_lock` stays held until uv ends, even if we die first."""
        with (
            _in_memory([*self._options, *(requirements or [])]) as wanted,
            _in_memory(constraints) as limits,
        ):
            command = [self._program, *arguments]
            command += [] if requirements is None else [f"/dev/fd/{wanted}"]
            command += ["--constraint", f"/dev/fd/{limits}"] if constraints else []
            command += ["--python", python or self.python]
            try:
                done = subprocess.run(
                    command,
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    pass_fds=[wanted, limits, *([] if held_lock is None else [held_lock])],
                    timeout=_PATIENCE_SECONDS,
                    check=False,
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                raise UvError(f"uv did not finish: {error}") from None
        if done.returncode:
            raise UvError(_complaint(done.stderr) or f"uv ended with status {done.returncode}.")
        return done.stdout


def _complaint(printed: str) -> str:
    start = re.search(r"^\s*(error:|×)", printed, re.MULTILINE)  # noqa: RUF001
    text = printed[start.end() if start else 0 :]
    return with_safe_urls(re.sub(r"`?/dev/fd/\d+`?", "the requirements", text)).strip()
