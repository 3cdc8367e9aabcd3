"""Keeps secrets in the environment and on the command line out of all that is stored."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from leakhunt.capture.probe._journal import printable
from leakhunt.record._recording import Recording

REDACTED = "[redacted]"

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ)|SECRET|PASSW|PASSPHRASE|(?<![A-Z])PASS$|CREDENTIAL|KEY|AUTH|COOKIE|DSN", re.I
)
# A user's name with no password after it is most often a token.
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@|://([^/\s:@]{16,})@")
# In a URL's query, or a database's connection string.
_INNER_SETTING = re.compile(r"[?&;=]\s*([\w.-]+)=([^&;\s'\"]+)")
_HEADER = re.compile(r"""(?:^|['"=])([\w-]+): *(?:(?:Bearer|Basic) +)?([^'"/][^'"]*)""", re.I)
# A word of a command may itself be a shell's script.
_SHELL_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_TUNING_NAME = re.compile(r"(_RJEM_|MI|TC|PYTHON)?MALLOC|GLIBC_TUNABLES|ARROW_DEFAULT_MEMORY_POOL")
_SWITCH = re.compile(r"\d{0,5}|true|false|on|off|yes|no", re.I)
# A long run of letters and digits, or a URL's query, as keys and signatures are.
_KEY_LIKE = re.compile(r"(?=[A-Za-z]*\d|[A-Za-z]{32})[A-Za-z\d]{20}|://[^/\s]*@|://\S*\?")
# A shorter value would match by chance, and could not be much of a secret.
_SHORTEST_SECRET = 6


def may_be_stored(name: str, value: str) -> bool:
    """Nobody can tell a secret by its name, so a value is stored only if it surely is none."""
    if _TUNING_NAME.match(name):
        return True
    return not _SECRET_NAME.search(name) and bool(_SWITCH.fullmatch(value) or os.path.exists(value))


def _secrets_inside(text: str) -> set[str]:
    found = {"".join(groups) for groups in _URL_PASSWORD.findall(text)}
    return found | {
        value
        for name, value in _INNER_SETTING.findall(text)
        if _SECRET_NAME.search(name) or name.lower() in ("pwd", "sig", "signature")
    }


def secrets_in_command(words: Sequence[str]) -> set[str]:
    """Passwords in URLs, and the values of flags, variables and headers with a secret's name."""
    words = [*words, *(part.strip("'\";") for word in words for part in _SHELL_WORD.findall(word))]
    found = {secret for word in words for secret in _secrets_inside(word)}
    for before, word in zip(["", *words], words, strict=False):
        # Elsewhere, `auth:app` is more likely a module and its attribute.
        if before == "-H" or "header" in f"{before} {word.partition(':')[0]}".lower():
            found.update(
                value for name, value in _HEADER.findall(word) if _SECRET_NAME.search(name)
            )
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, sign, value = word.partition("=")
        if re.fullmatch(r"[\w.-]+", name) and _SECRET_NAME.search(name):
            is_flag = name.startswith("-") and not following.startswith("-")
            found.add(value.strip("'\"") if sign else following * is_flag)
    return {each for each in found if not os.path.exists(each)}


def _is_secret_parameter(name: str, value: str) -> bool:
    if _SWITCH.fullmatch(value) or os.path.exists(value):
        return False
    return bool(_SECRET_NAME.search(name) or _KEY_LIKE.search(value))


def secrets_in_parameters(parameters: Mapping[str, str] | None) -> set[str]:
    return {
        value for name, value in (parameters or {}).items() if _is_secret_parameter(name, value)
    }


def stored_parameters(parameters: Mapping[str, str] | None) -> dict[str, str]:
    """Most are words such as `cuda`, without which a soak cannot be repeated."""
    secrets, scrubber = secrets_in_parameters(parameters), Scrubber(os.environ, {})
    return {
        name: REDACTED if value in secrets else printable(scrubber.text(value))
        for name, value in (parameters or {}).items()
    }


def stored_settings(environment: Mapping[str, str], prefixes: tuple[str, ...]) -> dict[str, str]:
    """The variables that tune an allocator."""
    return {
        name: printable(value) if may_be_stored(name, value) else REDACTED
        for name, value in environment.items()
        if name.startswith((*prefixes, "PYTHONMALLOC"))
    }


def _with_printable_paths(recording: Recording) -> Recording:
    return replace(
        recording,
        allocator=printable(recording.allocator),
        allocator_library=printable(recording.allocator_library),
        allocator_preload=printable(recording.allocator_preload),
        notes=list(map(printable, recording.notes)),
    )


class Scrubber:
    """Removes secrets from the texts that come from the workload, which may quote them."""

    def __init__(
        self, inherited: Mapping[str, str], given: Mapping[str, str], known: Collection[str] = ()
    ) -> None:
        secrets = {value for name, value in given.items() if not may_be_stored(name, value)}
        secrets.update(known)
        for name, value in (*inherited.items(), *given.items()):
            secrets.update(_secrets_inside(value))
            if _SECRET_NAME.search(name) and not os.path.exists(value):
                secrets.update([value, *value.splitlines()])
        longest_first = sorted(secrets, key=len, reverse=True)
        self._short = [each for each in known if 0 < len(each) < _SHORTEST_SECRET]
        self._secrets = [each for each in longest_first if len(each) >= _SHORTEST_SECRET]

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        return text

    def command(self, words: Iterable[str]) -> list[str]:
        """Here a short secret is removed too, where it stands as a whole value."""
        scrubbed = list(map(self.text, words))
        for secret in self._short:
            value = re.compile(rf"(?<![^ =:]){re.escape(secret)}(?![^ @])")
            scrubbed = [value.sub(REDACTED, word) for word in scrubbed]
        return scrubbed

    def output(self, content: bytes) -> bytes:
        return os.fsencode(self.text(os.fsdecode(content))) if self._secrets else content

    def _keys(self, tally: dict[str, int]) -> dict[str, int]:
        return {self.text(name): count for name, count in tally.items()}

    def recording(self, recording: Recording) -> Recording:
        recording = _with_printable_paths(recording)
        if command := recording.command:
            own = Scrubber({}, {}, secrets_in_command(command))
            recording = replace(recording, command=own.command(self.command(command)))
        if not self._secrets:
            return recording
        for site in recording.sites:
            site.targets, site.threads = self._keys(site.targets), self._keys(site.threads)
            if site.inspection:
                site.inspection.holder = list(map(self.text, site.inspection.holder))
        if failure := recording.failure:
            failure = replace(
                failure, message=self.text(failure.message), details=self.text(failure.details)
            )
        return replace(
            recording,
            failure=failure,
            descriptors=self._keys(recording.descriptors),
            threads=self._keys(recording.threads),
            sources={
                file: {number: self.text(line) for number, line in lines.items()}
                for file, lines in recording.sources.items()
            },
        )
