"""What is stored of a command line, a URL and the text that repeats them. No process is run."""

import shlex
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.privacy.commands import is_former_name, process_name, safe_command
from leakhunt._internal.privacy.stored import Privacy
from leakhunt._internal.workflows.fingerprints import KEY_FILE, with_sealed_values
from leakhunt._internal.workflows.loading.environments import with_safe_urls

SECRETS = ("swordfish", "hunter22", "Zk3jF9aQx7LmW2pT", "40128888888818", "dG9rZW4x+Zk9/Qq==")


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("app.py", "admin.py", "src/shop/wsgi.py", "lib/a.jar", "key.pem"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("application = create_app()\n")


def stored(line):
    return " ".join(Privacy(False, {}).command(shlex.split(line)))


@pytest.mark.parametrize(
    "line",
    [
        "gunicorn -w 2 -b 127.0.0.1:8000 --max-requests 100000 -k gthread app:application",
        "gunicorn --chdir src shop.wsgi:application --keyfile=key.pem --log-level debug",
        "uvicorn app:create_app() --host 0.0.0.0 --port=8000 --no-auth --workers 2",
        "python3.12 -u -X dev -m pkg.server serve --max-tokens 512 --rate 1e-4 --fp16 -vvv",
        "java -Xmx512m -XX:+UseG1GC -XX:MaxRAMPercentage=75 -Dai.djl.threads=2 -cp lib/*:. a.Main",
        "java -jar target/service-1.0.jar --server.port=8080",
        "env OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=0,1 sh app.py --bytes 67108864 -j4",
        "celery -A app worker --size 224x224 -- -",
    ],
)
def test_an_ordinary_command_is_stored_whole(line):
    assert stored(line) == line


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("bash -ec 'export API_TOKEN=%s; python app.py'", "bash -ec *"),
        ("bash -o pipefail -c %s", "bash -o * -c *"),
        ("sh -s %s", "sh -s *"),
        ("python -Bc 'login(\"%s\")'", "python -Bc *"),
        ("python -c%s", "python -c*"),
        ("python - %s", "python - *"),
        ("node -e %s", "node -e *"),
        ("node --title %s app.py", "node --title * app.py"),
        ("java @options %s", "java * *"),
        ("java -Ddb.url=%s a.Main", "java -Ddb.url=* a.Main"),
        ("""serve --config '{"api_key": "%s"}'""", "serve --config *"),
        ("serve -u admin:%s", "serve -u *"),
        ("serve -p%s", "serve -p*"),
        ("serve %s", "serve *"),
        ("serve --db=postgresql://user:%s@db/x", "serve --db=*"),
        ("serve -H 'Authorization: Bearer %s'", "serve -H *"),
        ("serve --token --%s", "serve --token *"),
        ("serve --out /no/such/%s", "serve --out *"),
        ("env A=%s sh", "env A=* sh"),
        ("'gunicorn: worker [%s]' '' ''", "gunicorn: worker *"),
        ("'tenant-%s acme'", "* *"),
    ],
)
def test_all_else_is_a_placeholder_and_in_no_name(line, expected, secret):
    assert stored(line % secret) == expected.replace("*", "[redacted]")
    assert secret not in process_name(shlex.split(line % secret))


def test_a_title_that_looks_like_a_path_is_not_taken_for_the_program():
    assert process_name(["./jobs/swordfish"], executable="/opt/bin/worker") == "worker"
    assert process_name(["./env/bin/python", "app.py"], executable="/bin/python3.12") == "app.py"


@pytest.mark.parametrize(
    "word", ["--Zk3jF9aQx7Lm", "-9k3jF9aQ", "482913", "4111-1111-1111-1111", "ZK3JF9AQ=="]
)
def test_a_secret_that_resembles_a_flag_a_number_or_a_variable_is_withheld(word):
    assert stored(f"serve {word}") == "serve [redacted]"


def test_a_secret_name_withholds_even_a_small_number_or_an_ordinary_word():
    assert (
        stored("serve --pin 1234 --password=test") == "serve --pin [redacted] --password=[redacted]"
    )


@given(st.lists(st.text(string.printable + "\udc80é", max_size=12), min_size=1, max_size=5))
def test_any_command_line_is_reduced_and_named(words):
    for command in (words, ["python", *words], ["java", *words]):
        assert 1 <= len(safe_command(command).words) <= len(command)
        assert isinstance(process_name(command), str)


@pytest.mark.parametrize(
    ("command", "executable", "name"),
    [
        (["bash", "-ec", "exit"], "", "bash -c"),
        (["nginx: worker process"], "", "nginx: worker process"),
        (["postgres: alice shop 10.0.0.7(5432) idle"], "", "postgres"),
        (["ray::Tenant"], "/usr/bin/python3.12", "python3.12"),
        (["bin/engine"], "/opt/bin/engine", "engine"),
        (["python", "-c", "from multiprocessing.spawn import x"], "", "multiprocessing.spawn"),
    ],
)
def test_a_name_is_as_telling_as_is_safe(command, executable, name):
    assert process_name(command, executable) == name


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize(
    "arguments",
    [
        "%s",
        "-p%s",
        "-u admin:%s",
        "--db postgresql://user:%s@db/x",
        "'--db=jdbc:postgresql://db/x?user=a&password=%s&ssl=true'",
        "'-Ddb=Server=db;Pwd=%s;'",
        "'--header=X-Api-Key: %s'",
        """--config '{"api_key": "%s", "workers": 2}'""",
        """-c "serve --header 'Authorization: Bearer %s'" """,
        "-c 'serve --password %s'",
        "-c 'export TENANT=%s; serve'",
    ],
)
def test_a_withheld_value_is_removed_from_the_log(arguments, secret):
    privacy = Privacy(False, {})
    privacy.command(shlex.split(f"serve {arguments % secret}"))
    assert privacy.scrubber.text(f"Refused '{secret}'.") == "Refused '[redacted]'."


@pytest.mark.parametrize(
    ("stored_name", "command", "name", "is_same"),
    [
        ("gunicorn: master [a:b] worker", ["gunicorn: master [a:b]"], "gunicorn: master worker", 1),
        ("gunicorn: master [a:b]", ["gunicorn: master [a:b]"], "gunicorn: master worker", 0),
        ("gunicorn: master [a:b] worker", ["gunicorn: master [a:b]"], "app.py worker", 0),
        ("[celeryd: a@b] worker", ["[celeryd: a@b]", ""], "python3.13 worker", 1),
        ("server.js", ["node", "--watch", "server.js"], "node", 1),
        ("pipefail", ["bash", "-euo", "pipefail", "-c", "[redacted]"], "bash -c", 1),
        ("app.py", ["python", "app.py"], "other.py", 0),
        ("python3.13", ["[redacted]"], "app.py", 0),
        ("", [], "app.py", 0),
    ],
)
def test_a_baseline_of_an_older_release_is_matched_by_todays_names(
    stored_name, command, name, is_same
):
    assert is_former_name(stored_name, command, name) == is_same


def test_ordinary_words_and_code_are_not_mangled():
    privacy = Privacy(False, {})
    privacy.command(
        ["sh", "-c", "echo starting; python resnet50.py --level warning", "encode", "forward"]
    )
    log = "starting resnet50.py: warning: src/encode.py, in reencode: model.forward(text.encode())"
    assert privacy.scrubber.text(log) == log
    assert privacy.scrubber.text("mode: encode") == "mode: [redacted]"
    assert privacy.scrubber.code("KEPT.append(encode)") == "KEPT.append(encode)"


def test_a_thread_name_that_the_kernel_cut_short_keeps_no_part_of_a_secret():
    privacy = Privacy(False, {})
    privacy.command(["serve", SECRETS[2]])
    assert privacy.scrubber.thread_name(f"pool {SECRETS[2]}"[:15]) == "pool [redacted]"


def test_a_url_keeps_its_host_and_its_ordinary_words():
    url = "https://me:pw@index.example:8443/v1/Zk3jF9aQ/simple/?key=a#b"
    safe = "https://index.example:8443/v1/[redacted]/simple/"
    assert Privacy(False, {}).url(url) == safe
    assert (
        with_safe_urls(f"Failed to fetch `{url}` ({url}).") == f"Failed to fetch `{safe}` ({safe})."
    )


def test_a_fingerprint_follows_a_private_value_only_for_whoever_has_the_key(tmp_path, monkeypatch):
    def sealed(cache, password):
        monkeypatch.setenv("LEAKHUNT_CACHE", str(tmp_path / cache))
        settings = {"WORKERS": "2", "DB": password}
        options = SoakOptions(scenario="app.py", environment=settings, parameters=settings)
        options = with_sealed_values(options, "app.py")
        assert options.environment == options.parameters
        return options.environment

    first = sealed("mine", "swordfish")
    assert first == sealed("mine", "swordfish") != sealed("mine", "marlin")
    assert first["DB"] not in ("swordfish", sealed("theirs", "swordfish")["DB"])
    assert first["WORKERS"] == "2"
    assert (tmp_path / "mine" / KEY_FILE).stat().st_mode & 0o077 == 0
