"""Lets a stored fingerprint depend on private values without letting anyone test a guess at them.

A plain hash of a weak password can be searched. Each private value is therefore replaced by its
HMAC, under a random key that stays in the user's cache and never enters a run folder.
"""

import contextlib
import hmac
import os
import secrets
import tempfile
from dataclasses import dataclass, replace

from ..options.soak import SoakOptions, fingerprint_text
from ..paths import user_cache
from ..privacy.values import is_safe_parameter, is_safe_variable

KEY_FILE = "fingerprint-key"
_KEY_BYTES = 32


def _user_key() -> bytes:
    """Make the key on first use. If it cannot be kept, no later fingerprint will match."""
    path, fresh = user_cache() / KEY_FILE, secrets.token_bytes(_KEY_BYTES)
    with contextlib.suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
                file.write(fresh)
                os.link(file.name, path)  # this fails if another leakhunt came first
    with contextlib.suppress(OSError):
        if len(key := path.read_bytes()) == _KEY_BYTES:
            return key
    return fresh


def _sealed(value: str) -> str:
    return hmac.new(_user_key(), value.encode(errors="backslashreplace"), "sha256").hexdigest()


def with_sealed_values(options: SoakOptions, scenario_file: str | None) -> SoakOptions:
    """Return options that are fit to be hashed, whatever the order of their settings."""
    return replace(
        options,
        headers=tuple(map(_sealed, options.headers)),
        environment={
            name: value if is_safe_variable(name, value) else _sealed(value)
            for name, value in sorted(options.environment.items())
        },
        parameters={
            name: value if is_safe_parameter(name, value, scenario_file) else _sealed(value)
            for name, value in sorted((options.parameters or {}).items())
        },
    )


@dataclass(frozen=True)
class HashedOptions:
    """Stands for a soak's options among the facts whose `repr` is hashed."""

    options: SoakOptions
    scenario_file: str | None

    def __repr__(self) -> str:
        return fingerprint_text(with_sealed_values(self.options, self.scenario_file))
