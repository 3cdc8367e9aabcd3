"""Checks that a running process can be entered, loads the probe into it, and starts that."""

import contextlib
import functools
import os
import platform
import re
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ...errors import UsageError
from ...sources import procfs
from ...sources.outside.access import reading_refusal, status_of, tracing_refusal
from ...sources.probe.layout import Attachment
from ..preload import PROBE_LIBRARY
from .detours import Call, Landmarks, send_on_detour
from .images import Image, Memory, file_name
from .loader_locks import LOADER, BusyLoaderError, LoaderLocks
from .loading import PATIENCE_SECONDS, Loading, NoHelperError
from .safe_points import NoSafePointError, at_safe_point

# The probe knows by this name that it was not preloaded.
INJECTED_NAME = "libleakhunt-attached.so"
# A probe whose leakhunt was killed a moment ago is about to let go.
_LEAVING_SECONDS = 2.0
_POLL_SECONDS = 0.002
_GLIBC = re.compile(r"libc\.so\.6|libc-2\.\d+\.so")
_LIBPTHREAD = re.compile(r"libpthread(\.so\.0|-2\.\d+\.so)")  # part of libc from glibc 2.34
_VERSION = re.compile(rb"GLIBC_2\.(\d+)")
_SIGRETURN = rb"(\x48\xc7\xc0|\xb8)\x0f\x00\x00\x00\x0f\x05"
# `__errno_location` begins by loading errno's offset from a place that is relative to the code.
_ERRNO_LOAD = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?(?:\x55)?\x48\x8b\x05(....)", re.S)
_IDENTIFYING_BYTES = 1024  # the headers, and the note with the build's id
_RESTART = "Restart it as `leakhunt monitor -- COMMAND`"
_FROM_OUTSIDE = "Without --probe, `leakhunt attach` watches it from outside."


def _filter_count(status: dict[str, str]) -> int:
    return int(status.get("Seccomp_filters") or status.get("Seccomp") or 0)


def _obstacle_in_status(pid: int) -> str | None:
    statuses = [each for it in procfs.thread_names(pid) if (each := status_of(f"{pid}/task/{it}"))]
    for status in statuses:
        if tracer := int(status["TracerPid"]):
            name = procfs.read_text(f"/proc/{tracer}/comm").strip()
            return f"is already traced by process {tracer} ({name}). Detach that one first."
        if status["State"].startswith(("T", "t")):
            return f"is stopped. Resume it with `kill -CONT {pid}`, and try again."
        # A container's own filter, which leakhunt is under too, allows all that the probe does.
        if status.get("Seccomp") == "1" or _filter_count(status) > _filter_count(status_of("self")):
            return (
                "has a seccomp filter that leakhunt itself is not under, which could kill it for "
                "the probe's system calls. If the filter is its container's, run leakhunt in that "
                f"container or in a debug container beside it. {_FROM_OUTSIDE}"
            )
        if status["State"].startswith("Z") and status["Pid"] == str(pid) and len(statuses) > 1:
            return f"cannot be entered, since its main thread has ended. {_RESTART}."
        if "shstk" in status.get("x86_Thread_features", ""):
            return (
                f"has a shadow stack, which prevents leakhunt from loading the probe. {_RESTART}."
            )
    return None


def _newest_glibc(names: bytes) -> int:
    return max(map(int, _VERSION.findall(names)), default=0)


class Entrance:
    """A process that may be entered. Making one only reads it, and raises if it may not."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        if platform.machine() != "x86_64":
            raise self._refusal(f"cannot be entered, since that needs x86-64. {_RESTART}.")
        if obstacle := _obstacle_in_status(pid):
            raise self._refusal(obstacle)
        try:
            self._memory = Memory(pid)
        except PermissionError:
            is_readable = bool(procfs.regions(pid))
            yama = is_readable and tracing_refusal()
            refused = f"Permission to trace process {pid} was refused: {yama}"
            raise UsageError(refused if yama else reading_refusal(pid)) from None
        except OSError:
            raise self._refusal("has just ended. Give one that is running.") from None
        with self._failing_plainly(on_failure=self.close):
            self._regions = procfs.regions(pid)
            self._glibc = self._find_glibc()
            self._landmarks = self._find_landmarks()
            self._locks = LoaderLocks(self._memory, self._images(LOADER.fullmatch))
            self._check_for_other_probes()

    def close(self) -> None:
        self._memory.close()

    def _refusal(self, predicate: str) -> UsageError:
        return UsageError(f"Process {self.pid} {predicate}")

    @contextlib.contextmanager
    def _failing_plainly(self, on_failure: Callable[[], None] = lambda: None) -> Iterator[None]:
        with contextlib.ExitStack() as failure:
            failure.callback(on_failure)
            try:
                yield
            except NoSafePointError:
                raise self._refusal(
                    "never reached a point at which it was safe to load the probe, and has been "
                    "left unchanged. Its threads were all inside glibc or the allocator, or on "
                    "stacks with too little room. If it was busy, try again when it is less so. "
                    f"{_FROM_OUTSIDE}"
                ) from None
            except NoHelperError:
                raise self._refusal(
                    "could not start, or did not keep, the thread that loads the probe. It may be "
                    "at its limit of threads or of memory, or may have called setuid just then. "
                    f"Try again. {_FROM_OUTSIDE}"
                ) from None
            except BusyLoaderError:
                raise self._refusal(
                    "was using the dynamic loader for as long as leakhunt waited, so the probe "
                    "was not loaded. Try again once it has loaded its libraries. "
                    f"{_FROM_OUTSIDE}"
                ) from None
            except PermissionError:
                refusal = _obstacle_in_status(self.pid)
                raise (
                    self._refusal(refusal) if refusal else UsageError(reading_refusal(self.pid))
                ) from None
            except OSError:
                raise self._refusal(
                    "ended, or ran another program, while it was being read. Give its pid again."
                ) from None
            failure.pop_all()

    def _images(self, is_wanted: Callable[[str], object]) -> list[Image]:
        paths = dict.fromkeys(it.path for it in self._regions if is_wanted(file_name(it)))
        return [Image(self._memory, self._regions, path) for path in paths]

    def _find_glibc(self) -> Image:
        if not (found := self._images(_GLIBC.fullmatch)):
            is_musl = self._images(lambda name: name.startswith("ld-musl"))
            cause = "is built on musl" if is_musl else "is statically linked"
            raise self._refusal(
                f"{cause}, so the probe cannot be loaded into it. Use a build that is linked "
                f"dynamically with glibc. {_FROM_OUTSIDE}"
            )
        glibc = found[0]
        if not glibc.is_64_bit:
            raise self._refusal(f"is a 32-bit program, and the probe is 64-bit. {_FROM_OUTSIDE}")
        own, needed = _newest_glibc(glibc.names), _newest_glibc(PROBE_LIBRARY.read_bytes())
        if own < needed:
            raise self._refusal(
                f"has glibc 2.{own}, and this build of the probe needs 2.{needed}. Install "
                "leakhunt from a wheel of `make dist`, or build it in that process's image."
            )
        return glibc

    def _find_landmarks(self) -> Landmarks:
        glibc = self._glibc
        sigreturn, swab = glibc.find_code(_SIGRETURN), glibc.address_of("swab")
        function = glibc.address_of("__errno_location")
        load = _ERRNO_LOAD.match(self._memory.read(function, 16)) if function else None
        if not (sigreturn and swab and function and load):
            raise self._refusal(f"has a build of glibc that leakhunt cannot enter. {_RESTART}.")
        place = function + load.end() + struct.unpack("i", load[1])[0]
        return Landmarks(sigreturn, swab, struct.unpack("q", self._memory.read(place, 8))[0])

    def _state_of(self, probe: Image) -> int:
        address = probe.address_of("leakhunt_attachment")
        return int.from_bytes(self._memory.read(address, 4), "little") if address else 0

    def _check_for_other_probes(self) -> None:
        if self._images(PROBE_LIBRARY.name.__eq__):
            raise self._refusal(
                "was started under leakhunt, and has the probe already. Read that run's folder "
                "with `leakhunt report`."
            )
        probes, deadline = self._images(INJECTED_NAME.__eq__), time.monotonic() + _LEAVING_SECONDS
        while any(self._state_of(each) == Attachment.ATTACHED for each in probes):
            if time.monotonic() > deadline:
                raise self._refusal("has another leakhunt attached. End that one first.")
            time.sleep(_POLL_SECONDS)

    @functools.cached_property
    def _allocator_paths(self) -> set[str]:
        """The program itself, and its libraries, where they have a malloc of their own."""
        program = os.readlink(f"/proc/{self.pid}/exe")
        environment = procfs.read_text(f"/proc/{self.pid}/environ")
        preloads = "".join(re.findall(r"LD_PRELOAD=([^\0]*)", environment))
        paths = {it.path for it in self._regions if it.path[:1] == "/" and "x" in it.permissions}
        named = {each for each in paths if re.search(r"alloc", os.path.basename(each))}
        preloaded = {it for it in paths if os.path.basename(it).partition(".so")[0] in preloads}
        unsure = (Image(self._memory, self._regions, it) for it in paths & {program, *preloaded})
        return named | {each.regions[0].path for each in unsure if each.address_of("malloc")}

    def _own_probe(self) -> Image | None:
        """Return this build's probe, if it has finished loading."""
        self._regions, own = procfs.regions(self.pid), PROBE_LIBRARY.read_bytes()
        for probe in self._images(INJECTED_NAME.__eq__):
            is_own = self._memory.read(probe.start, _IDENTIFYING_BYTES) == own[:_IDENTIFYING_BYTES]
            with contextlib.suppress(OSError, KeyError, StopIteration):  # it is half mapped
                if is_own and self._state_of(probe) != Attachment.LOADING:
                    return probe
        return None

    def _load(self, library: Path, is_called_off: Callable[[], bool]) -> Image:
        glibc = [self._glibc, *self._images(_LIBPTHREAD.fullmatch)]
        loading = Loading(self.pid, self._memory, glibc, self._landmarks, library)
        at_safe_point(self.pid, self._allocator_paths, self._locks, loading.begin, is_called_off)
        loading.finish(self._locks, is_called_off)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (probe := self._own_probe()):
            if not self._regions:
                raise ProcessLookupError
            if time.monotonic() > deadline:
                raise self._refusal(
                    f"did not load {library}. It may be out of descriptors or memory, or AppArmor "
                    f"or SELinux may forbid it. {_RESTART}."
                )
            time.sleep(_POLL_SECONDS)
        return probe

    def enter(self, library: Path, spool: Path, is_called_off: Callable[[], bool]) -> None:
        """Start the probe. Both paths are as the process sees them."""
        with self._failing_plainly():
            probe = self._own_probe() or self._load(library, is_called_off)
            function = probe.address_of("leakhunt_attach")
            assert function is not None
            calls = [Call(function, (os.fsencode(spool) + b"\0",))]
            act = functools.partial(
                send_on_detour, memory=self._memory, calls=calls, glibc=self._landmarks
            )
            at_safe_point(self.pid, self._allocator_paths, self._locks, act, is_called_off)


def has_active_probe(pid: int) -> bool:
    return "leakhunt" in procfs.thread_names(pid).values()
