"""Each export, read back by something other than the code that wrote it."""

import csv
import gzip
import io
import json
import os
import pty
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from click.testing import CliRunner
from google.protobuf import descriptor_pb2, message_factory
from markdown_it import MarkdownIt
from places import ROOT

from leakhunt._internal.cli.report import report
from leakhunt._internal.errors import UsageError
from leakhunt._internal.report.formats import FORMATS

HERE = Path(__file__).parent
PUBLISHED_SCHEMA = ROOT / "docs" / "result.schema.json"
SPEEDSCOPE_SCHEMA = HERE / "vendor" / "speedscope-1.25.0.schema.json"
OUTCOMES = ["leaking", "mended", "clean", "descriptors", "failed_setup", "crashed"]

# The fields of pprof's profile.proto that are written: number, type, and `*` if repeated.
PPROF_MESSAGES = {
    "ValueType": {"type": "1 int64", "unit": "2 int64"},
    "Label": {"key": "1 int64", "str": "2 int64"},
    "Sample": {"location_id": "1 uint64*", "value": "2 int64*", "label": "3 Label*"},
    "Mapping": {"id": "1 uint64", "filename": "5 int64", "has_functions": "7 bool"},
    "Line": {"function_id": "1 uint64", "line": "2 int64"},
    "Location": {"id": "1 uint64", "mapping_id": "2 uint64", "line": "4 Line*"},
    "Function": {"id": "1 uint64", "name": "2 int64", "filename": "4 int64"},
    "Profile": {
        "sample_type": "1 ValueType*",
        "sample": "2 Sample*",
        "mapping": "3 Mapping*",
        "location": "4 Location*",
        "function": "5 Function*",
        "string_table": "6 string*",
        "default_sample_type": "14 int64",
    },
}


@pytest.fixture(scope="module")
def read_pprof():
    file = descriptor_pb2.FileDescriptorProto(name="profile.proto", package="pp", syntax="proto3")
    for message_name, fields in PPROF_MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, description in fields.items():
            number, kind = description.rstrip("*").split()
            label = "LABEL_REPEATED" if description.endswith("*") else "LABEL_OPTIONAL"
            field = message.field.add(name=name, number=int(number), label=label)
            if kind in PPROF_MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".pp.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    profile_type = message_factory.GetMessages([file])["pp.Profile"]
    return lambda content: profile_type.FromString(gzip.decompress(content))


def invoke(*arguments):
    return CliRunner().invoke(report, list(map(str, arguments)), catch_exceptions=False)


def export(outcome, format_name, *options):
    done = invoke(outcome.folder, "--format", format_name, *options)
    assert done.exit_code == 0, done.output
    return done.stdout_bytes


def folded(outcome, *options):
    lines = export(outcome, "folded", *options).decode().splitlines()
    return {stack: int(amount) for stack, amount in (line.rsplit(" ", 1) for line in lines)}


def table(outcome, *options):
    return list(csv.DictReader(io.StringIO(export(outcome, "csv", *options).decode())))


def test_the_published_schema_is_current():
    printed = json.loads(invoke("--schema").stdout)
    jsonschema.Draft202012Validator.check_schema(printed)
    remedy = "Run: leakhunt report --schema > docs/result.schema.json"
    assert json.loads(PUBLISHED_SCHEMA.read_text()) == printed, remedy


def test_a_gates_result_passes_the_schema_and_a_wrong_one_does_not(command, leaking):
    validator = jsonschema.Draft202012Validator(json.loads(PUBLISHED_SCHEMA.read_text()))
    result = json.loads(command("gate", leaking.folder, "--json").stdout)
    assert result["gate"]
    assert list(validator.iter_errors(result)) == []
    result["runs"][0]["findings"][0]["kind"] = "other"
    assert not validator.is_valid(result)


@pytest.mark.parametrize("name", OUTCOMES)
def test_every_kind_of_run_exports_in_every_format(request, read_pprof, name):
    outcome = request.getfixturevalue(name)
    exported = {each: export(outcome, each) for each in FORMATS}
    for format_name, schema in (("json", PUBLISHED_SCHEMA), ("speedscope", SPEEDSCOPE_SCHEMA)):
        jsonschema.validate(json.loads(exported[format_name]), json.loads(schema.read_text()))
    assert len(read_pprof(exported["pprof"]).sample_type) == 3
    assert ElementTree.fromstring(exported["svg"]).tag.endswith("svg")
    assert exported["html"] == (outcome.folder / "report.html").read_bytes()
    assert exported["json"] == (outcome.folder / "result.json").read_bytes()


def test_pprof_has_the_leaks_stack_innermost_first_with_its_line_and_stage(read_pprof, leaking):
    profile = read_pprof(export(leaking, "pprof"))
    text, finding = profile.string_table, leaking.result.runs[0].findings[0]
    assert text[0] == ""
    assert text[profile.default_sample_type] == "growth_space"
    locations = {each.id: each for each in profile.location}
    functions = {each.id: text[each.name] for each in profile.function}
    assert {each.mapping_id for each in profile.location} == {each.id for each in profile.mapping}
    largest = max(profile.sample, key=lambda sample: sample.value[0])
    lines = [locations[number].line[0] for number in reversed(largest.location_id)]
    assert [(functions[each.function_id], each.line) for each in lines] == [
        (frame.function, frame.line or 0) for frame in finding.stack
    ]
    assert {text[each.key]: text[each.str] for each in largest.label}["stage"] == "infer"


@pytest.mark.parametrize(
    ("view", "index", "column"),
    [("growth", 0, "growth"), ("end", 1, "live_at_end"), ("peak", 2, "live_at_peak")],
)
def test_the_formats_agree_on_each_views_total(read_pprof, leaking, view, index, column):
    options = "--process", "jemalloc", "--view", view
    total = sum(folded(leaking, *options).values())
    assert total > 640 * 5000
    pprof = read_pprof(export(leaking, "pprof", *options))
    assert sum(sample.value[index] for sample in pprof.sample) == total
    speedscope = json.loads(export(leaking, "speedscope", *options))
    assert sum(speedscope["profiles"][speedscope["activeProfileIndex"]]["weights"]) == total
    rows = table(leaking, "--process", "jemalloc")
    assert sum(int(row[column]) for row in rows if row["unit"] == "bytes") == total


def test_speedscope_has_every_process_and_opens_on_the_leak(leaking):
    document = json.loads(export(leaking, "speedscope"))
    assert len({each["name"] for each in document["profiles"]}) == 6
    first = document["profiles"][0]
    _, stack = max(zip(first["weights"], first["samples"], strict=True))
    assert document["shared"]["frames"][stack[0]]["name"].startswith("infer (service.py:")


def test_the_timeline_in_csv_explains_all_of_rss(leaking):
    rows = table(leaking, "--timeline")
    assert len(rows) == sum(len(each.history.iteration) for each in leaking.run.recordings)
    parts = leaking.result.runs[0].memory.__struct_fields__
    for row in rows:
        assert sum(int(row[part]) for part in parts) == pytest.approx(int(row["rss"]), abs=7)


def test_the_svg_draws_the_leak_widest(leaking):
    groups = ElementTree.fromstring(export(leaking, "svg")).findall("{*}g")
    widths = {
        each.findtext("{*}title").split()[0]: float(each.find("{*}rect").get("width"))
        for each in groups
    }
    assert widths["infer"] > 0.7 * widths["All"]
    assert widths["infer"] + widths["postprocess"] == pytest.approx(widths["All"], abs=1)


def test_the_markdown_has_what_a_maintainer_asks_for(leaking):
    tokens = MarkdownIt("commonmark").parse(export(leaking, "markdown").decode())
    code = "".join(token.content for token in tokens if token.type == "fence")
    prose = "".join(child.content for token in tokens for child in token.children or [])
    run = leaking.result.runs[0]
    for expected in ("engine.lose(640)", "lose (libengine.so)", "leakhunt soak"):
        assert expected in code
    for expected in (run.summary, "service.KEPT", leaking.run.recordings[0].python_version):
        assert expected in prose


def test_a_difference_of_growth_is_by_rate_and_has_the_base_first(leaking, mended):
    lines = export(mended, "folded", "--against", leaking.folder).decode().splitlines()
    infer = [line.split()[-2:] for line in lines if line.startswith("infer ")]
    assert sum(int(base) for base, _ in infer) == pytest.approx(640 * 4000, rel=0.15)
    assert {new for _, new in infer} == {"0"}
    assert b"All stacks \xc2\xb7 -" in export(mended, "svg", "--against", leaking.folder)


def test_code_that_has_only_moved_is_no_difference(leaking, moved):
    assert b"No stack differs" in export(leaking, "svg", "--against", moved, "--view", "end")


def test_two_processes_of_one_run_can_be_compared(leaking):
    assert b"against jemalloc" in export(leaking, "svg", "--against-process", "jemalloc")


def test_with_no_growth_it_says_that_it_shows_the_end(clean):
    done = invoke(clean.folder, "--format", "folded")
    assert "Nothing grew" in done.stderr
    assert "setup (service.py:1)" in done.stdout
    assert folded(clean, "--view", "growth") == {}


def test_the_unit_is_the_leaks_unless_it_is_chosen(descriptors):
    assert sum(folded(descriptors).values()) == pytest.approx(300, rel=0.1)
    assert sum(folded(descriptors, "--unit", "bytes", "--view", "end").values()) > 10_000


@pytest.mark.parametrize(
    ("file", "format_name"),
    [("a.json", "json"), ("a.speedscope.json", "speedscope"), ("A.PB.GZ", "pprof")],
)
def test_the_outputs_name_chooses_the_format(clean, tmp_path, file, format_name):
    invoke(clean.folder, "--output", tmp_path / file)
    assert (tmp_path / file).read_bytes() == export(clean, format_name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--output", "report.pdf"], "Add --format"),
        (["--format", "svg", "--process", "tcmalloc"], "Choose one of: system, jemalloc"),
        (["--format", "json", "--view", "peak"], "--view does not apply to json"),
        (["--against", "elsewhere"], "html, folded, svg"),
        (["--format", "svg", "--against", "elsewhere"], "does not exist"),
        (["--format", "svg", "--against-process", "system"], "compared with itself"),
    ],
)
def test_what_cannot_be_honoured_is_refused(leaking, monkeypatch, tmp_path, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        invoke(leaking.folder, *options)
    assert list(tmp_path.iterdir()) == []


def test_pprof_is_not_written_to_a_terminal(command, clean):
    reader, terminal = pty.openpty()
    try:
        done = command("report", clean.folder, "--format", "pprof", stdout=terminal)
    finally:
        os.close(reader)
        os.close(terminal)
    assert done.returncode == 2
    assert b"--output" in done.stderr
