"""Gives the stored form of a run's command lines, settings, URL and quoted text.

An allow-list decides what is kept of a command line or a setting. The workload's own text cannot be
treated that way, and may repeat a withheld value, so those values are searched for and removed.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote_plus

from msgspec.structs import replace

from ..model.names import as_on_disk, printable
from ..model.recording import Recording
from ..model.traffic import Request
from .commands import SafeCommand, safe_command
from .routes import named_in_source, route_names, spelt_in_source
from .values import (
    REDACTED,
    Surroundings,
    Withheld,
    is_plain_name,
    is_safe_number,
    is_safe_parameter,
    is_safe_value,
    is_safe_variable,
    is_secret_name,
    safe_url,
    withheld_from_url,
    withheld_variables,
)

# A shorter value would match by chance, and could not be much of a secret.
_SHORTEST_VALUE = 6
_THREAD_NAME_LETTERS = 15  # the kernel cuts a longer name short
_SHORTEST_CUT_VALUE = 4
_ORDINARY_WORD = re.compile(r"[A-Za-z]{1,15}")
# A user's name with no password after it is most often a token.
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+|[^@\s]{1,256})@|://([^/\s:@]{16,})@")
# `name=value`, `"name": "value"`, `Name: Bearer value` or `--name value`, even inside another.
_INNER_SETTING = re.compile(
    r"""(?<![\w.-])(?=(-[\w.-]+(?= [^-])|[\w.-]+(?=["']?\s?[=:]))["']?\s?[=: ]\s*"""
    r"""(?:"([^"]*)"|'([^']*)'|(?:(?:Bearer|Basic) +)?([^\s&;'"]{1,4096})))""",
    re.I,
)

# A build or a script may run any number of commands.
_MOST_REMEMBERED_COMMANDS = 1024
# Each value is searched for in every log, and a file may hold a hundred thousand requests.
_MOST_VALUES_OF_REQUESTS = 500


def _inner_settings(text: str) -> Iterator[Withheld]:
    for groups in _URL_PASSWORD.findall(text):
        yield Withheld("password", "".join(groups))
    for name, *values in _INNER_SETTING.findall(text):
        yield Withheld("password" if name.lower() == "pwd" else name, "".join(values))


def _random_pieces(text: str) -> Iterator[str]:
    """Find the parts of a script or a document that are neither words nor ordinary numbers."""
    for piece in re.findall(r"[\w+-]+", text):
        runs = re.findall(r"[A-Za-z\d]{8,}", piece)
        if not all(is_plain_name(each) or is_safe_number(each) or each.istitle() for each in runs):
            yield piece


def _forms(value: str) -> set[str]:
    """List a value as it may be repeated: decoded, line by line, or without a scheme or a user."""
    forms = {value, unquote_plus(value), *map(str.strip, value.splitlines())}
    if last := re.fullmatch(r"(?:\w+ |[\w.@-]+:)([^\s/]\S*)", value):
        forms.add(last[1])
    return forms


def _longest_first(values: Iterable[str]) -> list[str]:
    long_enough = (each for each in values if len(each) >= _SHORTEST_VALUE)
    return sorted(long_enough, key=lambda each: (-len(each), each))


def _scrubbed_keys(tally: Mapping[str, int], scrub: Callable[[str], str]) -> dict[str, int]:
    scrubbed: Counter[str] = Counter()
    for name, count in tally.items():
        scrubbed[scrub(name)] += count
    return dict(scrubbed)


class Scrubber:
    """Removes withheld values from text, in two grades.

    A secret has a secret's name or a random look, and is removed wherever it appears. Any other
    withheld value may be an ordinary word, so it is removed from logs and paths, but not from code.
    """

    def __init__(
        self,
        inherited: Mapping[str, str],
        given: Mapping[str, str],
        withheld: Iterable[Withheld] = (),
    ) -> None:
        """Take the variables that the workload inherits, and those that the user gave it."""
        self._seen: set[Withheld] = set()
        self._secrets: list[str] = []
        self._values: list[str] = []  # with the secrets, and without the ordinary words
        self._words: list[str] = []
        self.learn_inherited(inherited)
        self.learn(withheld_variables(given))
        self.learn(withheld)

    def _add_secrets(self, settings: Iterable[Withheld], more: Iterable[str] = ()) -> None:
        named = {
            form
            for name, value in settings
            if is_secret_name(name) and not is_safe_value(name, value)
            for form in _forms(value)
        }
        self._secrets = _longest_first({*self._secrets, *named, *more})
        self._values = _longest_first({*self._values, *self._secrets})

    def learn_inherited(self, environment: Mapping[str, str]) -> None:
        """Learn only the secrets of an environment, since most of it is ordinary text."""
        inner = [each for value in environment.values() for each in _inner_settings(value)]
        self._add_secrets([*map(Withheld._make, environment.items()), *inner])

    def learn(self, withheld: Iterable[Withheld], spares_words: bool = False) -> None:
        """Learn values. With `spares_words`, a plain word is removed only where it stands alone."""
        if not (new := set(withheld) - self._seen):
            return
        self._seen |= new
        inner = [each for _, value in new for each in _inner_settings(value)]
        pieces = [each for _, value in new for each in _random_pieces(value)]
        self._add_secrets([*new, *inner], (each for each in pieces if not os.path.exists(each)))
        # A script's `export NAME=value` is treated as `--env` is.
        exported = [each for each in inner if each.name.isupper() and not is_safe_variable(*each)]
        forms = {form for _, value in (*new, *exported) for form in _forms(value)}
        forms = {each for each in forms if not is_safe_value("", each)}
        words = {each for each in forms if spares_words and _ORDINARY_WORD.fullmatch(each)}
        self._words = _longest_first({*self._words, *words})
        self._values = _longest_first({*self._values, *(forms - words)})

    def code(self, text: str) -> str:
        """Scrub source lines and names from code. Baselines match on them, so words stay."""
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        return text

    def text(self, text: str) -> str:
        """Scrub a log, an exception's message or a path."""
        for value in self._values:
            text = text.replace(value, REDACTED)
        if words := [each for each in self._words if each in text]:
            # In `model.predict(x)` or `src/predict.py`, the word is part of something else.
            alone = rf"(?<![\w./])(?:{'|'.join(words)})(?![\w(/]|\.\w)"
            text = re.sub(alone, REDACTED, text)
        return text

    def output(self, content: bytes) -> bytes:
        return os.fsencode(self.text(os.fsdecode(content)))

    def thread_name(self, name: str) -> str:
        """Scrub a thread's name, which may end in a value that the kernel has cut short."""
        scrubbed = self.text(name)
        if len(name) == _THREAD_NAME_LETTERS:
            for at in range(len(scrubbed) - _SHORTEST_CUT_VALUE + 1):
                if any(each.startswith(scrubbed[at:]) for each in (*self._values, *self._words)):
                    return scrubbed[:at] + REDACTED
        return scrubbed

    def recording(self, recording: Recording) -> Recording:
        for site in recording.sites:
            site.targets = _scrubbed_keys(site.targets, self.text)
            site.threads = _scrubbed_keys(site.threads, self.thread_name)
            if site.keeper:
                site.keeper.holder = list(map(self.code, site.keeper.holder))
            if site.inspection:
                site.inspection.holder = list(map(self.code, site.inspection.holder))
                for cache in site.inspection.caches:
                    cache.holder = list(map(self.code, cache.holder))
        if failure := recording.failure:
            is_ours = failure.message == recording.stop_reason
            message = failure.message if is_ours else self.text(failure.message)
            failure = replace(failure, message=message, details=self.text(failure.details))
        return replace(
            recording,
            failure=failure,
            descriptors=_scrubbed_keys(recording.descriptors, self.text),
            threads=_scrubbed_keys(recording.threads, self.thread_name),
            sources={
                file: {number: self.code(line) for number, line in lines.items()}
                for file, lines in recording.sources.items()
            },
        )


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


def _withheld_from(requests: Sequence[Request], may_store: Callable[[str], bool]) -> list[Withheld]:
    """List the values of the requests' headers, their queries, and their private paths."""
    headers = dict.fromkeys(pair for each in requests for pair in each.headers.items())
    paths = dict.fromkeys(each.path for each in requests)
    queries = (each.target.partition("?")[2] for each in requests)
    fields = dict.fromkeys(field for query in queries for field in query.split("&"))
    return [
        *(Withheld(*each.split("=", 1)) if "=" in each else Withheld("", each) for each in fields),
        *(Withheld("", path) for path in paths if not all(map(may_store, path.split("/")))),
        *(Withheld(*each) for each in headers if not each[0].startswith(("Accept", "Content-"))),
    ]


def surroundings_of(pid: int) -> Surroundings:
    """Read a process's surroundings from /proc. They are valid for as long as it lives."""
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

    def notice_headers(self, headers: Mapping[str, str]) -> None:
        if not self.keeps_private:
            self.scrubber.learn(map(Withheld._make, headers.items()))

    def routes(self, requests: Sequence[Request], command: Sequence[str]) -> list[str]:
        """Return each request's route. A server may log what is left out, so that is looked for."""
        if self.keeps_private:
            return route_names(requests, lambda _: True)
        may_store = spelt_in_source(command)
        withheld = sorted(
            _withheld_from(requests, may_store), key=lambda each: not is_secret_name(each.name)
        )
        self.scrubber.learn(withheld[:_MOST_VALUES_OF_REQUESTS], spares_words=True)
        return route_names(requests, may_store)

    def field_test(self, command: Sequence[str]) -> Callable[[str], bool]:
        """Return a test of whether the name of a request's field may be stored."""
        return str.isprintable if self.keeps_private else named_in_source(command)

    def recordings(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Return the stored forms. All commands are reduced first, since one may quote another."""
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
