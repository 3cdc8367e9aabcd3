"""Files of requests, as people save them."""

from unittest.mock import ANY

import pytest

from leakhunt._internal.errors import UsageError
from leakhunt._internal.options import bodies as limits
from leakhunt._internal.options.bodies import read_request_bodies


def read(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return read_request_bodies(folder / name for name in files)


@pytest.mark.parametrize(
    ("name", "content_type"),
    [
        ("malformed.json", "application/json"),
        ("a.txt", "text/plain"),
        ("a.csv", "text/csv"),
        ("A.JPG", "image/jpeg"),
        ("a.npz", "tensor/npz"),
        ("a.ndlist", "tensor/ndlist"),
        ("a.json.gz", "application/octet-stream"),
        ("body", "application/octet-stream"),
    ],
)
def test_a_file_is_one_request_typed_by_its_suffix(tmp_path, name, content_type):
    assert read(tmp_path, {name: b"one\r\ntwo\n"}) == [(b"one\r\ntwo\n", content_type, ANY)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_json_lines_give_a_request_each(tmp_path, encoding, newline):
    lines = ['{"text": "caf\xe9\u2028"}', "", "[2]"]
    bodies = read(tmp_path, {"a.jsonl": newline.join(lines).encode(encoding), "b.txt": b"3"})
    assert [body.content for body in bodies] == [lines[0].encode(), b"[2]", b"3"]
    assert bodies[0].content_type == "application/json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_taken_off_text_alone(tmp_path, encoding):
    content = "caf\xe9\r\n".encode(encoding)
    bodies = read(tmp_path, dict.fromkeys(["a.txt", "a.csv", "a.bin"], content))
    assert [body.content for body in bodies] == [*[b"caf\xc3\xa9\r\n"] * 2, content]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"a.txt": b""}, "a.txt holds no request"),
        ({"a.txt": b"1", "b.jsonl": b"\n \n"}, "b.jsonl holds no request"),
        ({"a.jsonl": b'[1]\n{\n"a": 1}'}, "a.jsonl, line 2 is not JSON"),
        ({"a.json": b'"caf\xe9"'}, "a.json is not UTF-8"),
        ({"a.jsonl": b'1\r\n\r\n"caf\xe9"'}, "a.jsonl is not UTF-8 text, at line 3"),
        ({"a.jsonl": b"1\r\r  [\r"}, "a.jsonl, line 3 is not JSON"),
        ({"a.txt": b"x" * 60, "b.txt": b"x" * 41}, "b.txt, the requests come to more than 100 B"),
        ({"a.jsonl": b"1\n2\n3\n4"}, "more than 3 requests"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, monkeypatch, files, complaint):
    monkeypatch.setattr(limits, "MOST_BYTES", 100)
    monkeypatch.setattr(limits, "MOST_REQUESTS", 3)
    with pytest.raises(UsageError, match=complaint):
        read(tmp_path, files)


def test_what_is_no_file_is_refused(tmp_path):
    for path, cause in ((tmp_path, "Is a directory"), (tmp_path / "none.json", "No such file")):
        with pytest.raises(UsageError, match=cause):
            read_request_bodies([path])
