"""Turns the probe's addresses into stacks that people can read."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ...model.names import NAMELESS, printable
from ...model.recording import JVM_ITSELF, Frame
from ...paths import AGENT_FOLDER
from ...runtimes.java_frames import UNNAMED_FRAME, java_frame
from .. import procfs
from ..probe.layout import CONSTANTS
from ..probe.process import ProbedProcess
from .elf import Library, SourceLine, demangle, open_library

MODULE_SHIFT, PYTHON_FRAME_BIT = CONSTANTS["MODULE_SHIFT"], CONSTANTS["PYTHON_FRAME_BIT"]
# A process that was entered runs a copy of the agent, under the same last three names.
_AGENT_FOLDER = os.sep.join(["", *AGENT_FOLDER.parts[-3:], ""])
# These only carry a call from Python to native code, or start a process or a thread.
_CALL_MACHINERY = ("_ctypes.", "libffi.", "libffi-", "_cffi_backend.", "_asyncio.", "libpython3")
_STARTERS = ("libc.so", "libpthread.so", "libstdc++.so", "ld-linux")


class FrameNumbering:
    """Numbers the frames of a recording, and remembers each site's stack from save to save."""

    def __init__(self) -> None:
        self.frames: dict[Frame, int] = {}
        self.stacks: dict[int, list[int]] = {}

    def number(self, stack: list[Frame]) -> list[int]:
        return [self.frames.setdefault(frame, len(self.frames)) for frame in stack]


class StackReader:
    def __init__(self, process: ProbedProcess, is_python: bool) -> None:
        self.program: str | None = None  # the executable's name, if it has debug information
        self._journal = process.journal
        self._pid = process.pid
        self._file_at = process.file_at
        self._is_python = is_python
        self._libraries: dict[int, Library] = {}
        self._frames: dict[int, tuple[Frame, ...]] = {}
        self._stacks: dict[int, list[Frame]] = {}
        self._numbering = FrameNumbering()
        self._named_late: set[int] = set()

    def _library(self, module: int) -> Library:
        if module not in self._libraries:
            path = self._journal.modules[module] or self._journal.program
            if not os.path.isabs(path):
                # It was loaded relative to a working directory that may since have changed.
                mapped = (region.path for region in procfs.regions(self._pid))
                name = os.path.basename(path)
                path = next((each for each in mapped if os.path.basename(each) == name), path)
            self._libraries[module] = open_library(self._file_at(path))
        return self._libraries[module]

    def _resolve(self, word: int) -> tuple[Frame, ...]:
        if word == CONSTANTS["JVMS_OWN_FRAME"]:
            return (JVM_ITSELF,)
        if word in self._journal.java_frames:
            return java_frame(*self._journal.java_frames[word])
        if word & PYTHON_FRAME_BIT:
            known = self._journal.python_frames.get(word)
            return (Frame(*known) if known else UNNAMED_FRAME,)
        module, offset = divmod(word, 1 << MODULE_SHIFT)
        if module not in self._journal.modules:  # a thread met it during an earlier recording
            return ()
        is_program = not self._journal.modules[module]
        if is_program and self._is_python:
            return ()  # the interpreter's own program
        library = self._library(module)
        name = printable(library.path.name)
        if name.startswith(_CALL_MACHINERY):
            return ()
        function, start = library.function_at(offset)
        if is_program and library.debug_file:
            self.program = name
        if not function and word in self._journal.symbols:
            symbol, distance = self._journal.symbols[word]
            function, start = demangle(symbol), offset - distance
        label = function or f"{name}+{start:#x}"
        return (Frame(label, library=name, offset=start, build_id=library.build_id),)

    def _forget_if_named_since(self) -> None:
        """Forget frames that have since been named, as a JVM's are some time after their site."""
        journal = self._journal
        if len(journal.java_frames) + len(journal.symbols) > len(self._named_late):
            for word in (journal.java_frames.keys() | journal.symbols.keys()) - self._named_late:
                self._named_late.add(word)
                self._frames.pop(word, None)
            self._forget_stacks()

    def _forget_stacks(self) -> None:
        self._stacks, self._numbering = {}, FrameNumbering()

    def numbering(self) -> FrameNumbering:
        """Return the numbering that `numbered_stack_of` goes by, until the journal is next read."""
        self._forget_if_named_since()
        if len(self._stacks) > 2 * len(self._stacks.keys() & self._journal.sites.keys()):
            self._forget_stacks()  # most were those of sites that have been given back
        return self._numbering

    def numbered_stack_of(self, site: int) -> list[int]:
        if site not in self._numbering.stacks:
            self._numbering.stacks[site] = self._numbering.number(self.stack_of(site))
        return self._numbering.stacks[site]

    def stack_of(self, site: int) -> list[Frame]:
        """Return its frames, outermost first, without the interpreter's or leakhunt's."""
        self._forget_if_named_since()
        if site not in self._stacks:
            stack: list[Frame] = []
            for word in self._journal.sites[site].frames:
                if word not in self._frames:
                    self._frames[word] = self._resolve(word)
                for frame in self._frames[word]:
                    if frame.library and stack:  # by far the commonest case
                        stack.append(frame)
                    elif frame.library is None and _AGENT_FOLDER in (frame.file or ""):
                        stack.clear()
                    elif not _is_plumbing(frame, is_outermost=not stack):
                        stack.append(frame)
            self._stacks[site] = stack
        return self._stacks[site]

    def add_source_lines(self, sites: Iterable[int]) -> None:
        """Read debug information, which is slow, for the native frames of these sites."""
        offsets: dict[int, set[int]] = defaultdict(set)
        for site in sites:
            shown = set(self.stack_of(site))
            for word in self._journal.sites[site].frames:
                if not word & PYTHON_FRAME_BIT and shown.intersection(self._frames[word]):
                    module, offset = divmod(word, 1 << MODULE_SHIFT)
                    offsets[module].add(offset)
        for module, wanted in offsets.items():
            for offset, calls in self._library(module).lines_at(wanted).items():
                word = module << MODULE_SHIFT | offset
                self._frames[word] = tuple(_frames_of(calls, self._frames[word][0]))
                self._forget_stacks()


def _frames_of(calls: list[SourceLine], plain: Frame) -> Iterator[Frame]:
    """Yield a function's frame with its line, and then a frame for each call inlined into it."""
    yield replace(plain, file=calls[0].file, line=calls[0].line)
    for name, file, line in calls[1:]:
        # With no linkage, addr2line repeats the outer function's name.
        function = NAMELESS if name is None or name == plain.function else name
        yield replace(plain, function=function, file=file, line=line, inlined=True)


def _is_plumbing(frame: Frame, is_outermost: bool) -> bool:
    if frame.library:
        return is_outermost and (frame.library.startswith(_STARTERS) or frame.function == "_start")
    # From 3.13, a call of a class goes through a frame of CPython's own, which has no line.
    return frame.line == 0 or (frame.file or "").startswith("<frozen importlib")
