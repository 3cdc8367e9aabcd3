"""Real JVMs: what the program leaks is named, and what the JVM does for itself is cleared."""

import itertools
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from long_cases import long_case
from places import PROGRAMS

from leakhunt._internal.options.soak import RunOptions
from leakhunt._internal.workflows.run import run

SOURCES = PROGRAMS / "jvm"
SERVICE_LINES = (SOURCES / "Service.java").read_text().splitlines()
REQUESTS_PER_HOUR = 500 * 3600
CLEARED = ("clean", "bounded")
MIB = 1 << 20


@pytest.fixture(scope="module")
def java(tmp_path_factory):
    """The start of a command that runs the service."""
    javac = shutil.which("javac")
    assert javac, "These tests need a JDK. Run: make test-tools"
    folder, home = tmp_path_factory.mktemp("jvm"), Path(javac).resolve().parents[1]
    library = folder / "libtokenizer.so"
    includes = [f"-I{home}/include", f"-I{home}/include/linux"]
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", *includes, SOURCES / "tokenizer.c", "-o", library],
        check=True,
    )
    subprocess.run([javac, "-d", folder, SOURCES / "Service.java"], check=True)
    return (f"{home}/bin/java", "-cp", str(folder), f"-Dlibrary={library}")


@pytest.fixture
def run_service(java, tmp_path):
    numbers = itertools.count()

    def run_it(*faults, flags=(), allocator="system", **options):
        outcome = run(
            RunOptions(
                command=(*java, *flags, "acme.Service", *faults),
                allocators=(allocator,),
                out=tmp_path / f"run-{next(numbers)}",
                logs_output=True,
                **{"duration_seconds": 4} | options,
            )
        )
        (result,) = outcome.result.runs
        assert result.status == "completed", result.failure
        return result, outcome

    return run_it


def by_fault(result):
    """Each finding, under the name of the fault on its line."""
    return {SERVICE_LINES[each.place.line - 1].split('"')[1]: each for each in result.findings}


@pytest.mark.parametrize("allocator", ["system", "jemalloc", "mimalloc"])
def test_jni_leaks_and_kept_direct_buffers_are_named(run_service, allocator):
    result, _ = run_service("jni", "chars", "buffers", allocator=allocator)
    found = by_fault(result)
    assert sorted(found) == ["buffers", "chars", "jni"]
    assert len(result.findings) == 3
    assert "keeps direct buffers" in result.summary
    assert "survived full garbage collections" in result.advice
    assert result.jvm.direct_buffers_kept > MIB
    assert found["buffers"].per_hour == pytest.approx(4096 * REQUESTS_PER_HOUR, rel=0.3)
    assert found["jni"].per_hour == pytest.approx(200 * REQUESTS_PER_HOUR, rel=0.3)
    # The library was deleted as soon as it was loaded.
    method, function = found["jni"].stack[-2:]
    assert method.function == "acme.Service.tokenize"
    assert (function.function, function.library) == (
        "Java_acme_Service_tokenize",
        "libtokenizer.so",
    )
    assert "Java_acme_Service_measure in libtokenizer.so" in found["chars"].advice
    assert "GetStringUTFChars" in found["chars"].advice


@pytest.mark.parametrize(
    ("collector", "allocator"), [("G1", "system"), ("Serial", "jemalloc"), ("Parallel", "mimalloc")]
)
def test_churn_is_cleared(run_service, collector, allocator):
    flags = [f"-XX:+Use{collector}GC", "-XX:+DisableExplicitGC"]
    result, _ = run_service(flags=flags, allocator=allocator)
    assert result.verdict in CLEARED, result.summary
    assert "only awaited a collection" in result.advice
    assert result.jvm.direct_buffers_kept < 64 << 10 < result.jvm.direct_buffers_collected
    assert not result.notes


def test_a_growing_java_heap_is_a_leak_with_its_class_and_line(run_service, cli):
    result, outcome = run_service("objects", flags=["-XX:+UseG1GC", "-Xmx256m"])
    assert [(name, each.kind) for name, each in by_fault(result).items()] == [("objects", "java")]
    assert result.findings[0].types["byte[]"] > 0.9
    assert result.findings[0].per_hour == pytest.approx((16 << 10) * REQUESTS_PER_HOUR, rel=0.2)
    assert result.findings[0].limit == pytest.approx(256 * MIB, rel=0.001)
    assert "Python heap" not in cli("report", outcome.folder).stdout
    jvm = result.jvm
    assert jvm.java_heap > jvm.live_objects > 16 * MIB
    assert 0 < jvm.metaspace < 16 * MIB
    assert 0 < jvm.code_cache < 16 * MIB
    areas = jvm.java_heap + jvm.metaspace + jvm.code_cache
    assert areas == pytest.approx(result.memory.mappings, abs=MIB)
    stored = cli("report", outcome.folder, "--format", "markdown")
    assert re.search(r"Java heap [\d.]+ MiB.*metaspace.*code cache", stored.stdout), stored.stderr


def test_a_total_that_counts_garbage_does_not_hide_a_leak(run_service):
    result, _ = run_service("objects", flags=["-XX:+UseZGC", "-Xmx256m"], duration_seconds=6)
    (finding,) = (each for each in result.findings if each.kind == "java")
    assert finding.per_hour == pytest.approx((16 << 10) * REQUESTS_PER_HOUR, rel=0.3)


def test_a_jvm_that_exits_by_itself_is_judged_as_of_its_last_collection(run_service):
    result, _ = run_service("jni", flags=["-Drequests=2000"], duration_seconds=60)
    assert list(by_fault(result)) == ["jni"]
    assert "Java_acme_Service_tokenize in libtokenizer.so" in result.summary
    assert not result.undecided


def test_other_leaks_are_named_in_a_locked_down_jvm_which_prints_nothing(run_service):
    flags = ["-Xrs", "-XX:+DisableAttachMechanism", "-XX:-UsePerfData", "-Xcheck:jni"]
    faults = ("deflaters", "files", "references", "executors", "pool")
    # Even on a busy machine the executors must outnumber any pool, and the pool must not fill.
    result, outcome = run_service(*faults, flags=flags, duration_seconds=8)
    found = by_fault(result)
    found.pop("request ", None)  # the strings that the references pin, if enough were sampled
    assert {name: each.kind for name, each in found.items()} == {
        "deflaters": "native",
        "files": "fd",
        "references": "native",
        "executors": "thread",
    }
    filling = {SERVICE_LINES[each.place.line - 1].split('"')[1] for each in result.undecided}
    assert (result.undecided[0].kind, filling) == ("thread", {"pool"})
    assert "acme.Service.pin" in found["references"].advice  # a tail call hides its C frame
    assert "end()" in found["deflaters"].advice
    assert result.jvm.metaspace is None
    assert any("-XX:-UsePerfData" in note for note in result.notes)
    assert (outcome.folder / "output-system.log").read_text() == ""


def test_with_no_collection_garbage_is_not_called_a_leak(run_service):
    flags = ["-XX:+UnlockExperimentalVMOptions", "-XX:+UseEpsilonGC", "-Xmx512m"]
    result, _ = run_service(flags=flags, duration_seconds=3)
    assert result.verdict == "inconclusive", result.summary
    assert result.jvm.direct_buffers_kept is None
    assert "java" in [each.kind for each in result.undecided]
    assert any("No full collection" in note for note in result.notes)


def test_a_server_counts_its_own_requests(run_service):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    traffic = {"urls": (f"http://127.0.0.1:{port}/",), "concurrency": 2}
    result, _ = run_service(
        "jni", flags=[f"-Dport={port}"], iterations=2000, duration_seconds=None, **traffic
    )
    assert result.counted_by == "own-requests"
    assert result.iterations == pytest.approx(2000, abs=5)
    (finding,) = result.findings
    assert finding.per_iteration == pytest.approx(200, rel=0.1)
    assert finding.stack[-1].function == "Java_acme_Service_tokenize"
    assert (finding.trigger.routes, finding.trigger.on_failure) == (["GET /"], False)


@pytest.mark.parametrize("fault", ["jni", long_case("buffers")])
def test_the_request_that_leaks_is_named(run_service, tmp_path, free_port, fault):
    queries = [f"{fault if line == 7 else 'line'}={line}" for line in range(1, 11)]
    (tmp_path / "traffic.jsonl").write_text("".join(f'{{"path": "/?{it}"}}\n' for it in queries))
    traffic = {
        "urls": (f"http://127.0.0.1:{free_port}",),
        "request_files": (tmp_path / "traffic.jsonl",),
    }
    result, _ = run_service(
        flags=[f"-Dport={free_port}"], iterations=5000, duration_seconds=None, **traffic
    )
    trigger = result.findings[0].trigger
    assert ([each.line for each in trigger.inputs], trigger.is_complete) == ([7], True)
