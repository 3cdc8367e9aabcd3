"""`leakhunt soak model.onnx`, and the inputs that it makes."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

from leakhunt._internal.paths import bundled
from leakhunt._internal.workflows.starting.small_model import write_small_model

ZOO = Path(onnx.__file__).parent / "backend/test/data/light"
TEXT = """(int64[B, T] ids, int64[B] ids_lengths, int64[B, T] pad_mask) => (float[B, T] y)
    <float[2] table = {1, 2}> { kept = Mul(ids, pad_mask)  y = Gather(table, kept) }"""
# Like a vision transformer, it takes one size only, and does not say so.
RIGID = """(float[batch, num_channels, height, width] pixels) => (float[batch, 1] y)
    <int64[2] rows = {0, 442368}> { y = Reshape(pixels, rows) }"""
ODD = """(float[?, ?] wave, float[?, ?] other) => (float[?, 77] y)
    <int64[2] rows = {0, 77}> { y = Reshape(wave, rows) }"""


@pytest.fixture
def feeds_for(tmp_path):
    def make(graph, **parameters):
        model = graph
        if isinstance(graph, str):
            header = '<ir_version: 8, opset_import: ["" : 17]> graph '
            onnx.save(onnx.parser.parse_model(header + graph), model := tmp_path / "model.onnx")
        scenario = runpy.run_path(str(bundled("scenarios/onnx_model.py")))
        scenario["PARAMS"].update(model=str(model), **parameters)
        return scenario["setup"]()[1]

    return make


def shapes(feeds, name):
    return {feed[name].shape for feed in feeds}


def test_a_healthy_model_is_no_leak_though_its_shapes_vary(tmp_path, cli):
    write_small_model(tmp_path)
    options = ("--param", "axes=length=1..2000", "--iterations", 1500, "--out", "run", "--json")
    done = cli("gate", "onnx/model.onnx", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["runs"][0]["findings"] == []
    (log,) = tmp_path.glob("run/**/*.log")
    assert log.read_text().count("input_ids int64") == 8


def test_inputs_agree_with_each_other_and_stay_within_a_table(feeds_for):
    feeds = feeds_for(TEXT)
    assert len(shapes(feeds, "ids")) == 8
    for feed in feeds:
        assert feed["pad_mask"].shape == feed["ids"].shape
        assert list(feed["ids_lengths"]) == [len(row) for row in feed["ids"]]


def test_axes_are_set_by_name_kind_or_place(feeds_for):
    assert shapes(feeds_for(TEXT, axes=["batch=3", "T=10..30/10"]), "ids") == {
        (3, 10),
        (3, 20),
        (3, 30),
    }
    assert shapes(feeds_for(ODD, axes=["wave:1=77"]), "wave") == {(1, 77), (2, 77)}


def test_trials_find_the_size_that_a_model_needs(feeds_for):
    assert shapes(feeds_for(RIGID), "pixels") == {(1, 3, 384, 384), (2, 3, 384, 384)}
    assert shapes(feeds_for(ZOO / "light_squeezenet.onnx"), "data_0") == {(1, 3, 224, 224)}


def test_arrays_may_supply_some_inputs(feeds_for, tmp_path):
    for length in (5, 9):
        np.savez(tmp_path / f"{length}.npz", ids=np.ones((3, length), np.int32))
    assert shapes(feeds_for(TEXT, inputs=str(tmp_path)), "pad_mask") == {(3, 5), (3, 9)}
    with pytest.raises(SystemExit, match="holds ids, and the model's inputs are wave, other"):
        feeds_for(ODD, inputs=str(tmp_path / "5.npz"))


@pytest.mark.parametrize(
    "graph",
    [
        """(float[B, 2] x, optional(float[B, 2]) extra) => (bool y, float[B, 2] z)
        { y = OptionalHasElement(extra)  z = Identity(x) }""",
        """(float[B, 2] x, float[B, 2] extra) => (float[B, 2] y)
        <float[1, 2] extra = {0, 0}> { y = Add(x, extra) }""",
    ],
    ids=["of an optional type", "with a default"],
)
def test_an_optional_input_is_left_out_unless_it_is_supplied(feeds_for, tmp_path, graph):
    assert [set(feed) for feed in feeds_for(graph)] == [{"x"}, {"x"}]
    np.savez(tmp_path / "given.npz", extra=np.ones((1, 2)))
    (feed,) = feeds_for(graph, inputs=str(tmp_path / "given.npz"))
    assert feed["extra"].tolist() == [[1, 1]]
    assert feed["x"].shape == (1, 2)


@pytest.mark.parametrize(
    ("graph", "parameters", "message"),
    [
        (ODD, {}, "Supply wave, other with --param inputs=FILE.npz"),
        (RIGID, {"axes": ["height=384..400"]}, r"refused pixels float32\[., 3, 3[89]\d|400"),
        (TEXT, {"axes": ["S=3"]}, "no dynamic axis is S. There are: B, T, batch"),
        (TEXT, {"axes": ["T=9..3"]}, "NAME=LOW..HIGH"),
        (TEXT, {"provider": "cuda"}, "no provider cuda, only .*cpu"),
        (TEXT, {"inputs": __file__}, "Cannot use"),
        (Path(__file__), {}, "cannot load"),
        ("(seq(float[2]) many) => (int64 y) { y = SequenceLength(many) }", {}, "input many is a"),
    ],
    ids=range(8),
)
def test_what_is_wrong_is_named(feeds_for, graph, parameters, message):
    with pytest.raises(SystemExit, match=message):
        feeds_for(graph, **parameters)


def test_the_shapes_that_leak_are_named(tmp_path, run_json):
    write_small_model(tmp_path)
    fault = "    kept.extend([bytes(900)] if feed['input_ids'].shape[1] == 12 else [])\n"
    source = bundled("scenarios/onnx_model.py").read_text() + "kept = []\n"
    line = "    return session.run(None, feed)"
    (tmp_path / "faulty.py").write_text(source.replace(line, fault + line))
    _, result = run_json(
        *("faulty.py", "--param", "model=onnx/model.onnx", "--iterations", 3000),
        *("--param", "axes=batch=1,length=10..17"),
        command="soak",
    )
    (guilty,) = result["runs"][0]["findings"][0]["trigger"]["inputs"]
    assert guilty["name"].startswith("input_ids int64[1, 12]")
