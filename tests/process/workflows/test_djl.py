"""DJL Serving's Python models, soaked as they are."""

import json
import os
import textwrap
from pathlib import Path

import pytest
from long_cases import long_case
from places import STAND_INS

from leakhunt._internal.errors import UsageError
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.workflows.soak import soak

DJL = os.environ.get("LEAKHUNT_TEST_DJL", str(STAND_INS))
HEAD = """
import asyncio, json, os
from djl_python import Output

def postprocess(item):
    faults.allocate(208, "LEAK" not in os.environ)
    return {"scores": [0.5, item.get_as_json()["x"]]}
"""
PLAIN = """
def handle(inputs):
    return None if inputs.is_empty() else Output().add_as_json(postprocess(inputs))
"""
BATCH = """
def handle(inputs):
    output = Output()
    for index, item in enumerate([] if inputs.is_empty() else inputs.get_batches()):
        output.add_as_json(postprocess(item), batch_index=index if inputs.is_batch() else None)
    return output
"""
# It leaks unless each reply is finalised.
STREAM = """
OPEN = {}

def chunks(inputs):
    yield "first"
    yield postprocess(inputs)

def handle(inputs):
    if not inputs.is_empty():
        OPEN[inputs] = bytearray(500)
        return Output().add_stream_content(chunks(inputs)).finalize(OPEN.pop, inputs)
"""
ASYNC = """
def chunk(**fields):
    return Output().add(Output.binary_encode(fields))

async def chunks(inputs):
    yield chunk(data="first", last=False)
    await asyncio.sleep(0)
    try:
        yield chunk(data=json.dumps(postprocess(inputs)), last=True)
    except KeyError as error:
        yield chunk(data="", last=True, code=424, error=error)

async def handle(inputs):
    return None if inputs.is_empty() else chunks(inputs)
"""
STYLES = {
    "plain": (PLAIN, ""),
    "batch": (BATCH, "batch_size=4"),
    "stream": (STREAM, ""),
    "async": (ASYNC, "option.async_mode=true"),
}


@pytest.fixture
def write_model(tmp_path, write_scenario):
    def write(source, properties="", requests=({"x": 1.0}, {"x": 2.0}), name="model.py"):
        (tmp_path / "my model").mkdir()
        write_scenario(HEAD + textwrap.dedent(source), f"my model/{name}")
        (tmp_path / "my model/serving.properties").write_text(f"engine=Python\n{properties}")
        (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))

    return write


@pytest.fixture
def soak_model(tmp_path):
    def run(iterations=1500, environment=(), **options):
        defaults = {"inputs": (tmp_path / "requests.jsonl",), "stall_seconds": 60}
        return soak(
            SoakOptions(
                scenario=str(tmp_path / "my model"),
                iterations=iterations,
                environment={"PYTHONPATH": DJL, **dict(environment)},
                out=tmp_path / "run",
                **defaults | options,
            )
        ).result.runs

    return run


@pytest.mark.parametrize(
    ("style", "allocators", "requests_per_call"),
    [
        ("plain", ("system", "jemalloc", "mimalloc"), 1),
        ("batch", (), 3.7),
        ("stream", (), 1),
        ("async", (), 1),
    ],
)
def test_a_leak_in_post_processing_is_named(
    write_model, soak_model, style, allocators, requests_per_call
):
    write_model(*STYLES[style])
    runs = soak_model(environment={"LEAK": "1"}, allocators=allocators)
    assert [run.allocator for run in runs] == list(allocators or ["system"])
    for run in runs:
        (finding,) = run.findings
        assert (Path(finding.place.file).name, finding.place.line) == ("model.py", 6)
        assert finding.per_iteration == pytest.approx(208 * requests_per_call, rel=0.1)
        assert (run.replies.count, run.replies.errors) == (1500, 0)


@pytest.mark.parametrize(
    ("style", "first_error", "errors", "where"),
    [
        ("plain", "KeyError: 'x'", 1000, "reply['scores'][1]"),
        ("stream", "the stream broke off: 'x'", 500, "reply[1]['outputs']['scores'][1]"),
        ("async", "424 'x'", 500, "reply[1]['scores'][1]"),
    ],
)
def test_errors_and_bad_numbers_are_counted_and_are_no_leak(
    write_model, soak_model, style, first_error, errors, where
):
    write_model(*STYLES[style], requests=[{"x": 1.0}, {}, {"x": float("inf")}])
    (run,) = soak_model(check_finite=True)
    assert (run.status, run.verdict) == ("completed", "clean")
    assert (run.replies.count, run.replies.errors) == (1500, errors)
    assert (run.replies.first_error.iteration, run.replies.first_error.message) == (1, first_error)
    first = run.finiteness.first
    assert (first.iteration, first.where, first.value) == (2, where, "inf")
    assert run.finiteness.not_finite == 500


def test_arrays_in_a_reply_are_checked(write_model, soak_model):
    source = """
        import numpy as np

        def handle(inputs):
            if not inputs.is_empty():
                return Output().add_as_npz([np.arange(3), np.float16([[1, inputs.get_as_json()]])])
        """
    write_model(source, requests=[1, float("nan")])
    (run,) = soak_model(10, check_finite=True)
    assert (run.finiteness.first.iteration, run.finiteness.first.where) == (1, "reply[1][0, 1]")


def test_requests_that_the_model_keeps_are_blamed_on_the_model(write_model, soak_model):
    write_model("SEEN = []\ndef handle(inputs):\n    SEEN.append(inputs)")
    (run,) = soak_model(4000)
    (finding,) = run.findings
    assert (finding.place.source, finding.stage) == ("SEEN.append(inputs)", "step")
    assert finding.holder[0] == "model.SEEN (list)"


def test_the_model_is_called_as_djl_calls_it(tmp_path, write_model, soak_model):
    source = """
        def serve(inputs):
            items = [] if inputs.is_empty() else inputs.get_batches()
            call = [inputs.get_properties(), [item.get_as_json() for item in items]]
            with open(os.environ["CALLS"], "a") as file:
                print(json.dumps(call), file=file)
        """
    properties = (
        "batch_size=2\noption.entryPoint=service.py\noption.handler=serve\n"
        "option.task=rank\noption.env=CALLS=calls.jsonl"
    )
    write_model(source, properties, requests=range(5), name="service.py")
    (run,) = soak_model(11, {"OPTION_DTYPE": "fp16"})
    lines = (tmp_path / "my model/calls.jsonl").read_text().splitlines()
    (first, nothing), *calls = map(json.loads, lines)
    assert nothing == []
    wanted = {"task": "rank", "dtype": "fp16", "handler": "serve", "device_id": "-1"}
    assert (wanted | {"model_dir": str(tmp_path / "my model")}).items() <= first.items()
    assert [bodies for _, bodies in calls[:3]] == [[0, 1], [2, 3], [4, 0]]
    assert [bodies for _, bodies in calls[8:]] == [[1, 2], [3], [4, 0]]
    assert calls[0][0]["batch_001.Content-Type"] == "application/json"
    assert calls[9][0]["Content-Type"] == "application/json"
    # No content is a fair answer to the lone request, and not to a batch.
    assert (run.replies.count, run.replies.errors) == (11, 10)
    assert "a batch of 2 needs a part for each request" in run.replies.first_error.message


def test_headers_reach_lone_and_batched_requests_and_are_not_stored(
    tmp_path, write_model, soak_model
):
    source = """
        def handle(inputs):
            output = Output()
            for index, item in enumerate([] if inputs.is_empty() else inputs.get_batches()):
                print(item.get_properties())
                assert item.get_properties()["Accept"] == "text/" + "yranac"[::-1]
                output.add("fine", batch_index=index if inputs.is_batch() else None)
            return output
        """
    write_model(source, "batch_size=2")
    (run,) = soak_model(20, headers=("accept: text/canary",))
    assert (run.replies.count, run.replies.errors) == (20, 0)
    for path in filter(Path.is_file, (tmp_path / "run").rglob("*")):
        assert b"canary" not in path.read_bytes(), path


@pytest.mark.parametrize("reply", ["Output().add_as_json([1])", "None"])
def test_an_async_reply_outside_the_envelope_is_an_error(write_model, soak_model, reply):
    write_model(f"async def handle(inputs):\n    return None if inputs.is_empty() else {reply}")
    (run,) = soak_model(100)
    assert (run.status, run.replies.errors) == ("failed", run.replies.count)
    assert "binary envelope" in run.replies.first_error.message


def test_nothing_but_errors_is_not_clean(tmp_path, write_model, cli):
    write_model(
        "def handle(inputs):\n"
        "    return None if inputs.is_empty() else Output().error(os.environ['API_TOKEN'], 401)"
    )
    options = ("--input", "requests.jsonl", "--iterations", 300, "--out", "run", "--json")
    done = cli("gate", "my model", *options, "--env", f"PYTHONPATH={DJL}", API_TOKEN="hunter2")
    (run,) = json.loads(done.stdout)["runs"]
    assert (done.returncode, run["status"], run["verdict"]) == (3, "failed", "inconclusive")
    assert run["replies"]["first_error"]["message"].startswith("401 ")
    assert "hunter2" not in done.stdout
    page = (tmp_path / "run/report.html").read_text()
    assert "Errors in 300 of 300 replies" in page
    assert "--input requests.jsonl" in page


def test_an_error_reply_to_the_first_call_ends_the_soak(write_model, soak_model):
    write_model("def handle(inputs):\n    return Output().error('no weights')")
    (run,) = soak_model()
    assert (run.status, run.failure.stage, run.iterations) == ("failed", "setup", 0)
    assert "no weights" in run.failure.message


@pytest.mark.parametrize(
    ("source", "options", "complaint"),
    [
        (PLAIN, {"inputs": ()}, "needs requests. Add --input FILE"),
        (PLAIN, {"threads": 2}, "from one thread"),
        (PLAIN, {"environment": {"PYTHONPATH": ""}}, r"(?s)pip install .*git\+.*--env PYTHONPATH="),
        ("", {}, "model.py has no function `handle`"),
    ],
)
def test_wrong_use_is_refused(tmp_path, write_model, soak_model, source, options, complaint):
    write_model(source)
    with pytest.raises(UsageError, match=complaint):
        soak_model(**options)
    assert not (tmp_path / "run").exists()


def test_a_scenario_takes_no_requests(write_scenario):
    path = write_scenario("def step(state, i): pass")
    with pytest.raises(UsageError, match="--input is for a DJL model"):
        soak(SoakOptions(scenario=str(path), inputs=(path,)))


@pytest.mark.parametrize("style", ["batch", long_case("async")])
def test_the_input_lines_that_leak_are_named_and_can_be_written_out(
    write_model, soak_model, cli, style
):
    source, properties = STYLES[style]
    source += """
def postprocess(item):
    faults.allocate(208, "rare" not in item.get_as_json())
    return {}
"""
    requests = [{"x": line} | ({"rare": 1} if line in (5, 22) else {}) for line in range(1, 31)]
    write_model(source, properties, requests)
    (run,) = soak_model()
    assert run.findings[0].trigger.text == (
        "2 of the 30 inputs leak: lines 5 and 22, 208 B each. Only they have the field rare."
    )
    written = cli("report", "run", "--format", "requests").stdout
    assert list(map(json.loads, written.splitlines())) == [requests[4], requests[21]]
