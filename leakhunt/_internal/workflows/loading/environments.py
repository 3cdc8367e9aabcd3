"""Builds virtual environments in leakhunt's cache with uv, from the user's own package index.

uv = Uv(base.executable)
python = provide_environment(uv, base, resolve(uv, ["numpy<2"]))
"""

import configparser
import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import UsageError, refusing_os_errors
from ...launch.interpreter import Interpreter
from ...paths import user_cache
from ...privacy.stored import Scrubber
from ...privacy.values import safe_url

# This is long enough to compile a large package from its source.
_PATIENCE_SECONDS = 3600
# Whatever the user's settings add to a resolution, it must be one requirement a line.
BARE_OUTPUT = ("--no-header", "--no-annotate", "--no-generate-hashes", "--no-universal")
_UNCONFIGURED_INDEX = "https://pypi.org/simple"
_PIP_SOURCES = ("index-url", "extra-index-url", "find-links")
_OWN_INDEX = re.compile(r"-i|--index-url|--no-index")
_WEB_URL = re.compile(r"""https?://[^\s`"]*[^\s`"'.,:)]""")
_FINISHED = "leakhunt-finished"
_EXACT = re.compile(r"([\w.-]+)==([^\s;]+)")


class UvError(UsageError):
    """uv could not do it. The message is uv's own, without credentials."""


def without_credentials(text: str) -> str:
    return Scrubber(os.environ, {}).text(re.sub(r"(?<=://)[^/\s]*@", "", text))


def with_safe_urls(text: str) -> str:
    """Make a message fit to be stored. Some indexes take a token in the URL's path or query."""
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
    """Read pip's files in pip's own order, since pip itself may not be installed."""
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
            raise UsageError(f"Cannot read pip's settings in {file}. Correct that file.") from None
    settings = [
        *(parser.items("global") if "global" in parser else []),
        *(parser.items("install") if "install" in parser else []),
        *((name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")),
    ]
    return {name.lower().replace("_", "-"): value for name, value in settings if value}


@contextlib.contextmanager
def _in_memory(lines: Sequence[str]) -> Iterator[int]:
    """Yield the descriptor of a file in memory, so that credentials never reach a disk."""
    with open(os.memfd_create("requirements"), "wb") as file:
        file.write(os.fsencode("\n".join([*lines, ""])))
        file.flush()
        yield file.fileno()


class Uv:
    """Runs uv against the index that the user has configured, for uv or else for pip.

    `options` are lines of a requirements file, such as `--index-url URL`.
    """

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
        """Return the indexes in the order in which uv searches them."""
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
        """Run uv and return its output. `held_lock` stays held until uv ends, even if we die."""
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


def versions_in(pins: Sequence[str]) -> dict[str, str]:
    """Map each package to its version, leaving out those that come from a path or a URL."""
    return {match[1]: match[2] for match in map(_EXACT.match, pins) if match}


def resolve(
    uv: Uv,
    requirements: Sequence[str],
    constraints: Sequence[str] = (),
    preferred: Mapping[str, str] | None = None,
) -> list[str]:
    """Pin each package, at its `preferred` version if the requirements allow that."""
    with tempfile.TemporaryDirectory() as folder:
        # uv prefers what its output file already holds.
        earlier = Path(folder, "requirements.txt")
        earlier.write_text("".join(f"{name}=={each}\n" for name, each in (preferred or {}).items()))
        hushed = ["--no-emit-index-url", "--no-emit-find-links", "--no-emit-build-options"]
        command = ["pip", "compile", *BARE_OUTPUT, *hushed, "--output-file", str(earlier)]
        printed = uv.run(command, requirements, constraints)
    return [line for line in map(str.strip, printed.splitlines()) if line and line[0] != "#"]


def _folder_for(uv: Uv, base: Interpreter, pins: Sequence[str], is_compiled: bool) -> Path:
    # Indexes may hold different builds of one version, and a path depends on the working folder.
    places = [without_credentials(source.location) for source in uv.sources]
    is_portable = len(versions_in(pins)) == len(pins) and all("://" in each for each in places)
    program = os.path.realpath(base.executable)
    key = (program, base.version, sorted(pins), places, is_compiled, is_portable or Path.cwd())
    return user_cache() / "environments" / hashlib.sha256(repr(key).encode()).hexdigest()[:16]


def is_finished(python: Path) -> bool:
    return python.exists() and (python.parent.parent / _FINISHED).exists()


def provide_environment(
    uv: Uv, base: Interpreter, pins: Sequence[str], *, is_compiled: bool = False
) -> Path:
    """Return the interpreter of an environment that holds just `pins`, building it if need be.

    `is_compiled` writes the bytecode now, so that the first soak does not pay for it in memory.
    """
    folder = _folder_for(uv, base, pins, is_compiled)
    python = folder / "bin/python"
    remedy = "Set LEAKHUNT_CACHE to a folder of your own."
    with refusing_os_errors(f"Cannot write in {folder.parent}", remedy):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o666)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # An environment's scripts hold its path, so it is built in place and then marked as whole.
        is_whole = is_finished(python)
        if not is_whole:
            shutil.rmtree(folder, ignore_errors=True)
            uv.run(["venv", "--no-project", str(folder)], held_lock=lock)
        # What comes from a path may have changed since, and uv can tell.
        if not is_whole or len(versions_in(pins)) < len(pins):
            install = ["pip", "install", "--no-deps", *["--compile-bytecode"] * is_compiled, "-r"]
            uv.run(install, pins, python=str(python), held_lock=lock)
        (folder / _FINISHED).touch()
    finally:
        os.close(lock)
    return python
