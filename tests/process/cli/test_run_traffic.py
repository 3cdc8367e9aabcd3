"""Several routes, recorded requests and odd replies, against a real server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from places import PROGRAMS
from ports import unused_port

import leakhunt

SERVER = (sys.executable, PROGRAMS / "routes_server.py")


@pytest.fixture
def drive(run_json, free_port, tmp_path):
    def run(*lines, flags=(), iterations=100, scheme="http", arguments=()):
        (tmp_path / "traffic.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return run_json(
            *("--url", f"{scheme}://127.0.0.1:{free_port}", "--requests", "traffic.jsonl"),
            *("--iterations", iterations, *flags, "--", *SERVER, free_port, *arguments),
        )

    return run


def routes_of(result):
    return {each["route"]: each for each in result["commands"][0]["requests"]["routes"]}


def test_a_leak_behind_the_first_of_several_urls_fails_the_gate(
    cli, free_port, tmp_path, open_page
):
    urls = [f"--url=http://127.0.0.1:{free_port}/{path}" for path in ("leaky", "status", "fine")]
    done = cli("gate", *urls, "--iterations", 1500, "--out", "out", "--", *SERVER, free_port)
    assert done.returncode == 1, done.stderr
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["runs"][0]["findings"][0]["per_iteration"] == pytest.approx(400 / 3, rel=0.05)
    assert {name: (each["sent"], each["failures"]) for name, each in routes_of(result).items()} == {
        "GET /leaky": (500, {}),
        "GET /status": (500, {"404 Not Found": 500}),
        "GET /fine": (500, {}),
    }
    warnings = [it["message"] for it in result["gate"]["checks"] if it["outcome"] == "warning"]
    assert any(each.startswith("Every request to GET /status failed") for each in warnings)
    row = "GET /status 500 500 (404 Not Found)".replace(" ", "")
    markdown = cli("report", "out", "--format", "markdown").stdout
    html = (tmp_path / "out/report.html").read_text()
    page = open_page(html).get_by_label("Requests by route").inner_text()
    for text in (done.stdout, markdown.replace("|", "").replace("\\", ""), page):
        assert row in "".join(text.split())


def test_the_server_gets_what_the_file_says_and_the_folder_keeps_no_value(
    drive, tmp_path, free_port
):
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\r\n\0")
    status, result = drive(
        {"path": "/fine?token=querycanary", "headers": {"cookie": "id=cookiecanary", "X-A": "1"}},
        {"path": "http://elsewhere.invalid/fine", "json": {"a": "bodycanary"}},
        {"path": "/items/pathcanary", "method": "put", "body_file": "photo.png"},
        flags=("--header", "X-A: 2", "--concurrency", 1),
    )
    assert status in (0, 4)
    _, *received = map(json.loads, (tmp_path / "received.jsonl").read_text().splitlines())
    assert [
        (method, path, it.get("Content-Type"), body) for method, path, it, body in received[:3]
    ] == [
        ("GET", "/fine?token=querycanary", None, ""),
        ("POST", "/fine", "application/json", '{"a": "bodycanary"}'),
        ("PUT", "/items/pathcanary", "image/png", "\x89PNG\r\n\0"),
    ]
    wanted = {"Cookie": "id=cookiecanary", "X-A": "2", "Host": f"127.0.0.1:{free_port}"}
    assert wanted.items() <= received[0][2].items()
    assert list(routes_of(result)) == ["GET /fine", "POST /fine", "PUT /items/[redacted]"]
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        assert b"canary" not in path.read_bytes(), path


def test_only_a_whole_and_final_reply_is_a_success(drive):
    failures = {
        "/fine": None,
        "/stream": None,
        "/hinted": None,
        "/hinted-failure": "500 Internal Server Error",
        "/short": "200 OK, but cut short",
        "/broken-stream": "200 OK, but cut short",
        "/babble": "Malformed reply",
        "/silent": "RemoteDisconnected",
    }
    _, result = drive(*({"path": each} for each in failures), iterations=80)
    routes = routes_of(result)
    assert {name[4:]: each["failures"] for name, each in routes.items()} == {
        path: {words: 10} if words else {} for path, words in failures.items()
    }
    assert routes["GET /stream"]["p50_seconds"] > 0.035


def test_a_bad_line_is_refused_before_the_server_starts(cli, tmp_path):
    (tmp_path / "traffic.jsonl").write_text('{"path": "/a"}\n\n{"path": "/b", "jsno": 1}\n')
    flags = ("--url", "http://127.0.0.1:1", "--requests", "traffic.jsonl")
    done = cli("run", *flags, "--", "touch", "started")
    assert (done.returncode, [each.name for each in tmp_path.iterdir()]) == (2, ["traffic.jsonl"])
    assert "traffic.jsonl, line 3: 'jsno' is an unknown key. Did you mean json?" in done.stderr


def test_every_server_must_be_ready(run_json, free_port):
    absent = unused_port()
    urls = [f"--url=http://127.0.0.1:{port}/fine" for port in (free_port, absent)]
    status, result = run_json(*urls, "--ready-timeout", "6s", "--", *SERVER, free_port)
    assert status == 3
    assert "was not ready" in result["commands"][0]["stop_reason"]
    assert result["commands"][0]["requests"]["sent"] == 0


@pytest.fixture
def certificate(tmp_path):
    path = tmp_path / "server.pem"
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-nodes", "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", tmp_path / "key.pem", "-out", path),
        ],
        check=True,
        capture_output=True,
    )
    path.write_text(path.read_text() + (tmp_path / "key.pem").read_text())
    return path


def test_an_untrusted_certificate_is_named_at_once(drive, certificate):
    status, result = drive({"path": "/fine"}, scheme="https", arguments=[certificate])
    reason = result["commands"][0]["stop_reason"]
    assert status == 3
    assert "certificate is not trusted (self" in reason
    assert "SSL_CERT_FILE" in reason


def test_the_remedy_for_an_untrusted_certificate_works(drive, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    _, result = drive({"path": "/fine"}, scheme="https", arguments=[certificate])
    requests = result["commands"][0]["requests"]
    assert (requests["sent"], requests["failures"]) == (100, {})


def test_a_server_without_tls_is_named_at_once(drive):
    status, result = drive({"path": "/fine"}, scheme="https")
    assert (status, "does not speak TLS" in result["commands"][0]["stop_reason"]) == (3, True)


def test_a_plan_gates_commands_beside_a_scenario(cli, tmp_path, free_port, write_scenario):
    (tmp_path / "plans").mkdir()
    write_scenario("def step(state, i): pass", "plans/steady.py")
    for route in ("fine", "leaky"):
        (tmp_path / f"plans/{route}.jsonl").write_text(json.dumps({"path": f"/{route}"}))
    command = [*map(str, SERVER), free_port]
    (tmp_path / "plans/plan.toml").write_text(f"""
        iterations = 600
        url = "http://127.0.0.1:{free_port}"
        repeat = 1
        scenarios = [
            "steady.py",
            {{ command = {json.dumps(command)}, requests = "leaky.jsonl" }},
            {{ command = "{" ".join(map(str, command))}", requests = "fine.jsonl", name = "fine" }},
        ]
    """)
    done = cli("gate", "plans/plan.toml", "--out", "out", "--junit", "junit.xml")
    cells = json.loads((tmp_path / "out/result.json").read_text())["cells"]
    assert [(each["name"], each["exit_status"]) for each in cells] == [
        ("steady", 0),
        ("routes_server", 1),
        ("fine", 0),
    ]
    assert (done.returncode, "libc.malloc(400)" in done.stdout) == (1, True)


def test_the_api_runs_a_command_and_gates_it_against_that_run(tmp_path, free_port, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("traffic.jsonl").write_text('{"path": "/leaky"}\n{"path": "/fine"}')
    settings = {"url": f"http://127.0.0.1:{free_port}", "requests": "traffic.jsonl"}
    result = leakhunt.run([*SERVER, free_port], iterations=600, **settings)
    assert [round(each.per_iteration, -1) for each in result.findings] == [200]
    assert not leakhunt.gate(result.folder)
    assert leakhunt.gate([*SERVER, free_port], iterations=600, baseline=result.folder, **settings)
