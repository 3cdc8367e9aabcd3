"""The one way by which a run's command lines, settings, URL and quoted text come to be stored."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from leakhunt._internal.model.names import as_on_disk, printable
from leakhunt._internal.model.recording import Recording
from leakhunt._internal.privacy.commands import SafeCommand, safe_command
from leakhunt._internal.privacy.scrubber import Scrubber as Scrubber
from leakhunt._internal.privacy.values import (
    REDACTED,
    Surroundings,
    Withheld,
    is_safe_parameter,
    is_safe_variable,
    safe_url,
    withheld_from_url,
    withheld_variables,
)

# A build or a script may run any number of commands.
_MOST_REMEMBERED_COMMANDS = 1024


def stored_variables(variables: Mapping[str, str], keeps_private: bool) -> dict[str, str]:
    return {
        name: printable(value) if keeps_private or is_safe_variable(name, value) else REDACTED
        for name, value in variables.items()
    }


def stored_settings(
    environment: Mapping[str, str], prefixes: tuple[str, ...], keeps_private: bool = False
) -> dict[str, str]:
    """Pick out the variables that tune an allocator."""
    names = (name for name in environment if name.startswith((*prefixes, "PYTHONMALLOC")))
    return stored_variables({name: environment[name] for name in names}, keeps_private)


def secrets_in_parameters(
    parameters: Mapping[str, str] | None, scenario_file: str | None = None
) -> list[Withheld]:
    return [
        Withheld(name, value)
        for name, value in (parameters or {}).items()
        if not is_safe_parameter(name, value, scenario_file)
    ]


def stored_parameters(
    parameters: Mapping[str, str] | None, scenario_file: str | None, keeps_private: bool
) -> dict[str, str]:
    withheld = {} if keeps_private else dict(secrets_in_parameters(parameters, scenario_file))
    return {
        name: REDACTED if name in withheld else printable(value)
        for name, value in (parameters or {}).items()
    }


def surroundings_of(pid: int) -> Surroundings:
    """Read them from /proc. They can be used for as long as the process lives."""
    try:
        variables = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
        executable = os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
    except OSError:  # it has ended, or is another user's
        return Surroundings()
    environment = dict(each.partition("=")[::2] for each in variables if "=" in each)
    return Surroundings(environment, f"/proc/{pid}/cwd", f"/proc/{pid}/root", executable)


class Privacy:
    """Gives the stored form of each thing, and has the scrubber look for what it withheld.

    With `keeps_private`, as under `--keep-private`, everything is stored as it is.
    """

    def __init__(
        self,
        keeps_private: bool,
        given: Mapping[str, str],
        withheld: Iterable[Withheld] = (),
    ) -> None:
        """Take the variables that the user gave the workload, and any values already withheld."""
        self.keeps_private = keeps_private
        self.scrubber = Scrubber({}, {}) if keeps_private else Scrubber(os.environ, given, withheld)
        self._surroundings = Surroundings({**os.environ, **given})
        self._commands: dict[tuple[str, ...], SafeCommand] = {}

    def _reduced(self, command: Sequence[str], pid: int | None) -> SafeCommand:
        """Decide once for each command line, so that it reads the same in every save."""
        key = tuple(map(printable, command))
        if (reduced := self._commands.pop(key, None)) is None:
            surroundings = self._surroundings if pid is None else surroundings_of(pid)
            reduced = safe_command(list(map(as_on_disk, key)), surroundings)
        self._commands[key] = reduced
        if len(self._commands) > _MOST_REMEMBERED_COMMANDS:
            del self._commands[next(iter(self._commands))]
        return reduced

    def notice_inherited(self, environment: Mapping[str, str]) -> None:
        if not self.keeps_private:
            self.scrubber.learn_inherited(environment)

    def notice_variables(self, variables: Mapping[str, str]) -> None:
        if not self.keeps_private:
            self.scrubber.learn(withheld_variables(variables))

    def notice_command(self, command: Sequence[str], pid: int) -> None:
        """Look up a process's paths now, while its working folder can still be read."""
        if not self.keeps_private:
            self._reduced(command, pid)

    def command(self, command: Sequence[str], pid: int | None = None) -> list[str]:
        if self.keeps_private:
            return list(map(printable, command))
        reduced = self._reduced(command, pid)
        self.scrubber.learn(reduced.withheld, spares_words=True)
        # The workload may have made a file that is named after a secret.
        return [printable(self.scrubber.code(word)) for word in reduced.words]

    def url(self, url: str) -> str:
        if self.keeps_private:
            return url
        for each in withheld_from_url(url):
            # A route is often named like the function that serves it.
            self.scrubber.learn([each], spares_words=not each.name)
        return safe_url(url)

    def headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        if self.keeps_private:
            return dict(headers)
        self.scrubber.learn(map(Withheld._make, headers.items()))
        return dict.fromkeys(headers, REDACTED)

    def recordings(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Reduce every command line first, since one process may quote another's."""
        commands = [self.command(each.command) for each in recordings]
        return [
            replace(
                self.scrubber.recording(recording),
                command=command,
                allocator=printable(recording.allocator),
                allocator_library=printable(recording.allocator_library),
                allocator_preload=printable(recording.allocator_preload),
                notes=list(map(printable, recording.notes)),
            )
            for recording, command in zip(recordings, commands, strict=True)
        ]
