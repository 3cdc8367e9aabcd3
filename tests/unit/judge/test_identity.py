"""The same leak is recognised after a rebuild or an edit, and a different one never is."""

import pytest

from leakhunt._internal.judge.identity import is_same_leak, library_stem, pair_findings
from leakhunt._internal.model.recording import Frame
from leakhunt._internal.model.result import Finding, Place


def leak(
    source="out = lib.run(batch)",
    native=("run", "decode"),
    *,
    library="libfoo.so",
    file="/a/app.py",
    line=10,
    function="step",
    kind="native",
    **fields,
):
    frames = [Frame(name.replace("?", f"{library}+"), library=library) for name in native]
    return Finding(
        kind=kind,
        per_iteration=64.0,
        interval=(60.0, 68.0),
        per_hour=1e6,
        stage="step",
        stack=[Frame(function, file, line, own=True), *frames],
        place=Place(file, line, function, source),
        **fields,
    )


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("libfoo-1a2b3c4d.so.3.1", "libfoo"),
        ("libfoo-3.1.so", "libfoo"),
        ("libopenblas64_p-r0-15028c96.3.21.so", "libopenblas64_p"),
        ("_message.abi3.so", "_message"),
        ("_message.cpython-311-x86_64-linux-gnu.so", "_message"),
        ("libxml2.so.2", "libxml2"),
    ],
)
def test_a_library_is_known_without_its_version(name, stem):
    assert library_stem(name) == stem


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (leak(), leak(file="/ci/checkout/app.py", line=42)),
        (leak(), leak(function="handle")),
        (leak(), leak("out=lib.run( batch, )  # slow")),
        (leak(), leak("out = lib.run(")),
        (leak("keep(lib.run(batch))"), leak("lib.run(batch),")),
        (leak("lib.run('a')"), leak('lib.run("a")')),
        (leak(), leak("out = lib.run(texts)")),
        (leak("lib.run(16)"), leak("lib.run(64)")),
        (leak(), leak(native=("run", "decode.isra.0"))),
        (leak(), leak(native=("run",))),
        (leak(), leak(native=("run", "dispatch", "decode", "std::vector<int>::reserve(long)"))),
        (leak(), leak(native=("?0x10", "?0x20"))),
        (leak(native=("a::b::h0123456789abcdef",)), leak(native=("a::b::hfedcba9876543210",))),
        (leak(native=("?0x10",)), leak(native=("?0x99",), library="libfoo-0badf00d.so.2")),
    ],
)
def test_the_same_leak(old, new):
    assert is_same_leak(old, new)
    assert is_same_leak(new, old)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (leak(), leak(kind="mmap")),
        (leak(native=("run", "a", "inlined code")), leak(native=("run", "b", "inlined code"))),
        (leak(), leak(native=("run", "encode"))),
        (leak(native=("decode", "xmalloc")), leak(native=("encode", "xmalloc"))),
        (leak(native=("decode", "new_buffer")), leak(native=("encode", "new_buffer"))),
        (leak(native=("decode", "?0x10")), leak(native=("encode", "?0x20"))),
        (leak(native=("?0x10",)), leak(native=("?0x10",), library="libbar.so")),
        (leak(), leak("out = lib.warm(batch)", line=11)),
        (leak(), leak("other = lib.run(texts)", line=11)),
        (leak(kind="python", types={"dict": 1}), leak(kind="python", types={"bytes": 1})),
    ],
)
def test_different_leaks(old, new):
    assert not is_same_leak(old, new)
    assert not is_same_leak(new, old)


def test_debug_information_changes_nothing():
    plain, detailed = leak(native=("decode",)), leak(native=("decode",))
    for name in ("grow", "reserve"):
        detailed.stack.append(Frame(name, "foo.cc", 3, "libfoo.so", inlined=True))
    assert is_same_leak(plain, detailed)


def test_in_unchanged_code_another_line_is_another_leak():
    assert not is_same_leak(leak("lib.run(a)"), leak("lib.run(b)", line=11), same_code=True)
    assert is_same_leak(leak(), leak(file="/b/app.py"), same_code=True)


def test_a_known_leak_does_not_cover_its_new_neighbour():
    known, fixed = leak("lib.run(a)"), leak(native=("load",))
    neighbour, moved = leak("lib.run(b)"), leak("lib.run(a)", line=11)
    pairing = pair_findings([known, fixed], [neighbour, moved])
    assert (pairing.pairs, pairing.gone, pairing.added) == ([(known, moved)], [fixed], [neighbour])


def test_native_memory_is_the_same_leak_whether_or_not_its_python_owner_was_found():
    assert is_same_leak(leak(), leak(kind="python"))
    assert not is_same_leak(leak(), leak(kind="python", native=()))
    assert not is_same_leak(leak(), leak(kind="mmap"))
