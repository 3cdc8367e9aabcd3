"""A process under the probe: its environment, its spool, its output and its end."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from leakhunt._errors import LeakhuntError
from leakhunt._files import PACKAGE, bundled
from leakhunt.agent._channel import message_name
from leakhunt.allocators._catalogue import Allocator
from leakhunt.capture._interpreter import Interpreter
from leakhunt.capture._journal import Journal, printable
from leakhunt.capture._spool import Spool
from leakhunt.capture._tables import Tables

PROBE_LIBRARY = bundled("allocators/build/libleakhunt-probe.so")

# A workload that prints without end keeps its first and its last this many bytes.
_OUTPUT_BYTES = 1 << 20


def agent_command(interpreter: Interpreter, module: str, argument: str) -> list[str]:
    return [interpreter.executable, str(PACKAGE / "agent/_boot.py"), module, argument]


class Output:
    """The workload's standard output and error, bounded."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self.total_bytes = 0

    def add(self, data: bytes) -> None:
        room = _OUTPUT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-_OUTPUT_BYTES]
        self.total_bytes += len(data)

    def content(self) -> bytes:
        left_out = self.total_bytes - len(self._head) - len(self._tail)
        gap = f"\n[leakhunt left out {left_out:,} bytes here]\n".encode() if left_out else b""
        return bytes(self._head + gap + self._tail)


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _without_surrogates(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_surrogates(each) for each in value]
    return printable(value) if isinstance(value, str) else value


class Target:
    """Use it in a `with`, which ends the process and all that it started."""

    def __init__(self, allocator: Allocator, environment: Mapping[str, str]) -> None:
        if not PROBE_LIBRARY.is_file():
            raise LeakhuntError(f"{PROBE_LIBRARY} is missing. Reinstall leakhunt to build it.")
        self.output = Output()
        self.tables: Tables | None = None
        self._spool = Spool()
        self.spool = self._spool.path
        self._received = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._output_is_open = True
        self.environment = {**os.environ, **environment, **allocator.environment}
        # The user's own preloads stay, behind the allocator.
        preloads = [self._preloadable(allocator.library)] if allocator.library else []
        self.preload = " ".join([*preloads, self.environment.get("LD_PRELOAD", "")]).strip()
        self.environment["LD_PRELOAD"] = f"{self._preloadable(PROBE_LIBRARY)} {self.preload}"
        self.environment["LEAKHUNT_SPOOL"] = str(self.spool)
        # onnxruntime's upload queue would be part of the measurement.
        self.environment.setdefault("ORT_DISABLE_TELEMETRY", "1")

    def _preloadable(self, library: Path) -> str:
        """The loader splits LD_PRELOAD at spaces and colons, and has no way to quote them."""
        if not re.search(r"[\s:$]", str(library)):
            return str(library)
        link = self.spool / re.sub(r"[\s:$]", "_", library.name)
        link.symlink_to(library)
        return str(link)

    def start(self, command: list[str]) -> None:
        # In a session of its own, Ctrl-C reaches only the supervisor, which then stops it in order.
        self._process = process = subprocess.Popen(
            command,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = process.pid
        self._stem = self.spool / f"{self.pid}-0"
        self.journal = Journal(self._stem)

    def __enter__(self) -> "Target":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            with self._process:  # closes the pipe, and reaps
                self.kill()
        self._spool.remove()

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal. The process is not reaped, so its id cannot yet be reused."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def follow(self, seconds: float) -> None:
        """Waits, draining the output, then reads what the probe has written."""
        assert self._process is not None
        assert self._process.stdout is not None
        pipe = self._process.stdout.fileno()
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if select.select([pipe] if self._output_is_open else [], [], [], left)[0]:
                data = os.read(pipe, 1 << 16)
                self._output_is_open = bool(data)
                self.output.add(data)
        tables_file = self._stem.with_suffix(".tables")
        if self.tables is None and tables_file.exists():
            self.tables = Tables.open_if_ready(tables_file)
        self.journal.catch_up()

    def messages(self) -> Iterator[dict[str, Any]]:
        while (path := self.spool / message_name(self._received)).exists():
            self._received += 1
            yield _without_surrogates(json.loads(path.read_bytes()))

    def send(self, name: str, content: object) -> None:
        partial = self.spool / f"{name}.partial"
        partial.write_text(json.dumps(content))
        partial.rename(self.spool / name)
