"""Secrets on a command line, in the forms that people write them."""

import shlex

import pytest

from leakhunt.capture._secrets import Scrubber, secrets_in_command


def stored(line):
    words = shlex.split(line)
    return shlex.join(Scrubber({}, {}, secrets_in_command(words)).command(words))


@pytest.mark.parametrize(
    "arguments",
    [
        "--password %s",
        "--db-pass %s",
        "--db postgresql://user:%s@db/x",
        "'--db=jdbc:postgresql://db/x?user=a&password=%s&ssl=true'",
        "'-Ddb=Server=db;Pwd=%s;'",
        "https://%s@host/repository",
        "-H 'Authorization: Bearer %s'",
        "'--header=X-Api-Key: %s'",
        """-c "serve --header 'Authorization: %s'" """,
    ],
)
def test_a_secret_is_removed(arguments):
    line = f"serve {arguments} --workers 2"
    assert stored(line % "hunter2hunter2hunter2") == shlex.join(shlex.split(line % "[redacted]"))


@pytest.mark.parametrize(
    "line",
    ["gunicorn auth:application", "serve --bypass everything", "get 'http://h/?page=second'"],
)
def test_what_is_no_secret_is_kept(line):
    assert stored(line) == line
