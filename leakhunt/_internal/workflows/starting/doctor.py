"""Proves the set-up: under each allocator, a known leak must be found at its rate and line."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...errors import LeakhuntError
from ...launch.interpreter import find_interpreter
from ...model.result import RunResult
from ...options.soak import SoakOptions
from ...sources.symbols.elf import can_read_lines
from ..allocators import survey_allocators
from ..soak import soak

_LEAKED_BYTES = 48
_LEAKING_LINE = 4
_SCENARIO = f"""import ctypes
libc = ctypes.CDLL(None)
def step(state, i):
    libc.malloc({_LEAKED_BYTES})
"""


@dataclass(frozen=True)
class Diagnosis:
    state: Literal["ok", "missing", "broken"]  # "missing" is for what is optional
    subject: str
    detail: str


def _soak_known_leak(allocator: str, python: str | None) -> RunResult:
    with tempfile.TemporaryDirectory() as folder:
        scenario = Path(folder, "known_leak.py")
        scenario.write_text(_SCENARIO)
        options = SoakOptions(
            scenario=str(scenario),
            allocators=(allocator,),
            iterations=5000,
            python=python,
            out=Path(folder, "run"),
        )
        return soak(options).result.runs[0]


def _is_right(run: RunResult) -> bool:
    if len(run.findings) != 1 or not (place := (leak := run.findings[0]).place):
        return False
    is_near = abs(leak.per_iteration / _LEAKED_BYTES - 1) < 0.2
    return leak.kind == "native" and place.line == _LEAKING_LINE and is_near


def examine(python: str | None) -> list[Diagnosis]:
    interpreter = find_interpreter(python)
    found = [Diagnosis("ok", "Python", f"{interpreter.version_text} at {interpreter.executable}")]
    could_scan = True
    for allocator in survey_allocators(python):
        name = allocator.name
        if allocator.state != "usable":
            found.append(
                Diagnosis("broken" if name == "system" else "missing", name, allocator.detail)
            )
            continue
        try:
            run = _soak_known_leak(name, python)
        except LeakhuntError as error:
            found.append(Diagnosis("broken", name, str(error)))
            continue
        if run.status == "interrupted":
            raise KeyboardInterrupt
        if _is_right(run):
            found.append(
                Diagnosis("ok", name, f"Found the planted {_LEAKED_BYTES} B leak and its line.")
            )
            could_scan &= run.findings[0].retention is not None
        else:
            said = run.failure.message if run.failure else run.summary
            detail = f"The planted leak was misread ({said}). Reinstall leakhunt, or report this."
            found.append(Diagnosis("broken", name, detail))
    if not could_scan:
        remedy = (
            "leakhunt cannot tell whether anything still points to leaked memory. Allow ptrace, "
            "for example with --cap-add SYS_PTRACE."
        )
        found.append(Diagnosis("missing", "memory scan", remedy))
    if can_read_lines():
        found.append(Diagnosis("ok", "addr2line", "Native frames get files and lines."))
    else:
        remedy = "Native frames get names but no lines. Install binutils."
        found.append(Diagnosis("missing", "addr2line", remedy))
    return found
