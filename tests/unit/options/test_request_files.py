"""What the files of --requests are read as, and what their routes are called."""

import base64
import json

import pytest

import leakhunt
from leakhunt._internal.errors import UsageError
from leakhunt._internal.options.traffic import TrafficOptions, plan_traffic
from leakhunt._internal.privacy.stored import Privacy

URL = "http://127.0.0.1:8000"
LENGTH = {"name": "content-length", "value": "5000"}


@pytest.fixture
def plan(tmp_path):
    def read(content, *urls, name="traffic.jsonl", **options):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_bytes(text.encode(options.pop("encoding", "utf-8")))
        given = TrafficOptions(urls=urls or (URL,), request_files=(tmp_path / name,), **options)
        return plan_traffic(given).requests

    return read


def har(*requests):
    entries = [{"request": {"method": "GET", **each}, "response": {}} for each in requests]
    return json.dumps({"log": {"version": "1.2", "entries": entries}}, indent=2)


@pytest.mark.parametrize(
    ("url", "path", "target"),
    [
        ("", "/embed?a=1", "/embed?a=1"),
        ("/", "embed", "/embed"),
        ("/api/", "/embed", "/api/embed"),
        ("/api?key=1", "/embed?a=2#top", "/api/embed?key=1&a=2"),
        ("/api", "?a=2", "/api?a=2"),
        ("/api", "/api/embed", "/api/api/embed"),
        ("/api", "https://prod.invalid/api/embed", "/api/embed"),
        ("/api", "https://user:word@prod.invalid/apiary", "/api/apiary"),
        ("", "//prod.invalid/embed", "//prod.invalid/embed"),
        ("", "/caf\u00e9 au lait/%41\r\nHost: x", "/caf%C3%A9%20au%20lait/%41%0D%0AHost:%20x"),
    ],
)
def test_a_path_is_joined_to_the_url_and_never_chooses_the_host(plan, url, path, target):
    (request,) = plan([{"path": path, "headers": {"Host": "prod.invalid"}}], URL + url)
    assert (request.origin, request.target, request.headers) == (
        ("http", "127.0.0.1", 8000),
        target,
        {},
    )


def test_bodies_give_the_method_and_the_type(plan, tmp_path):
    (tmp_path / "a.npz").write_bytes(b"PK\0")
    lines = [
        {"path": "/", "json": None, "body": None},
        {"path": "/", "json": []},
        {"path": "/", "body": ""},
        {"path": "/", "body": "\u00e9", "headers": {"content-type": "text/csv"}, "method": "put"},
        {"path": "/", "body_file": "a.npz"},
    ]
    assert [(it.method, it.headers.get("Content-Type"), it.body) for it in plan(lines)] == [
        ("GET", None, None),
        ("POST", "application/json", b"[]"),
        ("POST", "text/plain; charset=utf-8", b""),
        ("PUT", "text/csv", b"\xc3\xa9"),
        ("POST", "tensor/npz", b"PK\0"),
    ]
    assert [each.method for each in plan(lines[2:4], method="patch")] == ["PATCH", "PUT"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_from_any_editor_reads_the_same(plan, encoding, end):
    text = end.join(["", '{"path": "/a", "body": "\u00e9\u2028"} ', "", '\t{"path": "/b"}', ""])
    requests = plan(text, encoding=encoding)
    assert [(it.target, it.body) for it in requests] == [
        ("/a", "\u00e9\u2028".encode()),
        ("/b", None),
    ]


def test_each_request_goes_to_each_url(plan):
    requests = plan([{"path": "/a"}, {"path": "/b"}], f"{URL}/v1", "https://[::1]/v2")
    assert [(each.origin.port, each.target) for each in requests] == [
        (8000, "/v1/a"),
        (443, "/v2/a"),
        (8000, "/v1/b"),
        (443, "/v2/b"),
    ]


@pytest.mark.parametrize("name", ["saved.har", "saved.json"])
def test_a_har_file_is_replayed_without_what_belongs_to_its_connections(plan, name):
    headers = [
        {"name": name, "value": value}
        for name, value in (
            *((":authority", "prod.invalid"), ("content-length", "0"), ("if-none-match", "x")),
            *(("cookie", "a=1"), ("cookie", "b=2"), ("Connection", "keep-alive")),
        )
    ]
    post = {"method": "POST", "url": "https://prod.invalid/b"}
    form = "application/x-www-form-urlencoded"
    content = har(
        {"url": "https://prod.invalid/a?q=1", "headers": headers, "bodySize": -1},
        {"url": "/relative"},
        {"url": "wss://prod.invalid/socket"},
        {
            "url": "https://prod.invalid/live",
            "headers": [{"name": "Upgrade", "value": "WebSocket"}],
        },
        {"url": "data:image/png;base64,AAAA"},
        {"url": "https://prod.invalid:443", "method": "CONNECT"},
        {**post, "postData": {"mimeType": "application/json", "text": "{}"}},
        {**post, "postData": {"mimeType": form, "params": [{"name": "a b", "value": "&"}]}},
        {**post, "postData": {"text": base64.b64encode(b"\xff").decode(), "encoding": "base64"}},
    )
    assert [each[1:5] for each in plan(content, name=name)] == [
        ("GET", "/a?q=1", {"Cookie": "a=1; b=2"}, None),
        ("GET", "/relative", {}, None),
        ("POST", "/b", {"Content-Type": "application/json"}, b"{}"),
        ("POST", "/b", {"Content-Type": form}, b"a+b=%26"),
        ("POST", "/b", {}, b"\xff"),
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"path": "/swordfish"', "it is not JSON"),
        ('{"text": "swordfish"}', "give a file of bodies to --input"),
        ('["swordfish"]', 'not an object with a "path"'),
        ('{"path": "/", "header": {}}', "Did you mean headers"),
        ('{"path": "/", "path": "/swordfish"}', "a key is given twice"),
        ('{"path": "/", "json": 1, "body": "swordfish"}', "both json and body"),
        ('{"path": "/", "body": {"a": "swordfish"}}', r"Expected `str \| null`, got `object`"),
        ('{"path": "/", "body_file": "gone.png"}', "gone.png: No such file"),
        ('{"path": "/", "body_file": "a\\u0000"}', "control code"),
        ('{"path": "/", "method": "GET swordfish"}', "is not a method"),
        ('{"path": "/", "headers": {"A: swordfish": ""}}', "bad name"),
        ('{"path": "/", "headers": {"A": "swordfish\\nB: c"}}', "line break"),
        ('{"path": "http://[swordfish/"}', "address is malformed"),
    ],
)
def test_a_bad_line_is_named_and_no_value_is_quoted(plan, line, words):
    with pytest.raises(UsageError, match=f"traffic.jsonl, line 3: .*{words}") as refused:
        plan(f'{{"path": "/"}}\r\n\r\n{line}')
    assert "swordfish" not in str(refused.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (har({"url": URL})[:-9], "is not a whole HAR file"),
        ("{}", "no log.entries"),
        (har({"url": "data:,"}), "holds no HTTP request"),
        (har({"url": URL}, {}), "entry 2: Object missing required field `url`"),
        (har({"url": URL, "bodySize": 70}), "entry 1: its body was not saved"),
        (har({"url": URL, "bodySize": -1, "headers": [LENGTH]}), "its body was not saved"),
        (har({"url": URL, "headers": [LENGTH], "postData": {"text": "--x"}}), "not saved whole"),
    ],
)
def test_a_bad_har_file_is_explained(plan, content, words):
    with pytest.raises(UsageError, match=words):
        plan(content, name="saved.har")


def test_too_many_requests_are_refused(plan):
    with pytest.raises(UsageError, match="1,001 requests to each of 100 URLs"):
        plan([{"path": "/"}] * 1001, *[URL] * 100)


@pytest.fixture
def routes(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "service").mkdir()
    source = '@app.get("/orders/{id}/cancel")\npath("baskets/<id>")\nHOOK = "/x7Kq2mZp9w" # alice'
    (tmp_path / "service/app.py").write_text(source)

    def name(*paths, keeps_private=False):
        requests = plan([{"path": each} for each in paths])
        return Privacy(keeps_private, {}).routes(requests, ["server"])

    return name


def test_a_route_keeps_only_the_words_that_are_public_or_in_the_programs_code(routes):
    assert routes("/orders/7/cancel?a=b", "/baskets/alice", "/v1/embed", "/x7Kq2mZp9w") == [
        "GET /orders/7/cancel",
        "GET /baskets/[redacted]",
        "GET /v1/embed",
        "GET /[redacted]",
    ]
    assert routes("/baskets/alice", keeps_private=True) == ["GET /baskets/alice"]


def test_very_many_routes_are_joined(routes):
    assert set(routes(*(f"/orders/{n}/cancel" for n in range(99)), "/embed")) == {
        "GET /orders/{id}/cancel",
        "GET /embed",
    }
    names = routes("/embed", "/embed", *(f"/a{n}" for n in range(99)), keeps_private=True)
    assert (len(set(names)), names[0], names[-1]) == (50, "GET /embed", "other routes")


def test_cookies_add_up_and_the_client_states_the_length():
    given = ["Cookie: a=1", "cookie: b=2", "A: 1", "A: 2", "Content-Length: 5"]
    traffic = plan_traffic(TrafficOptions(urls=(URL,)), given)
    assert traffic.headers == {"Cookie": "a=1; b=2", "A": "2"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"requests": []}, "requests: The list is empty"),
        ({"requests": [{"path": "/swordfish"}]}, "requests: A table is not a text"),
        ({"header": {"A": "swordfish"}}, "header: A table is not a text"),
        ({"max_leak": "1B"}, "Give it to leakhunt.gate"),
    ],
)
def test_the_api_explains_wrong_traffic(settings, words):
    with pytest.raises(UsageError, match=words) as refused:
        leakhunt.run(["true"], url=URL, **settings)
    assert "swordfish" not in str(refused.value)


def test_what_an_access_log_repeats_of_a_request_is_removed(plan):
    headers = {"Referer": "https://shop.invalid/?t=R3f8Ud72", "Accept": "text/plain"}
    privacy = Privacy(False, {})
    privacy.routes(plan([{"path": "/health?B4re83Kd9", "headers": headers}]), ["true"])
    logged = "GET /health?B4re83Kd9 https://shop.invalid/?t=R3f8Ud72 text/plain"
    assert privacy.scrubber.text(logged) == "GET /health?[redacted] [redacted] text/plain"
