"""The ready-made scenarios. Those that need a heavy environment are soaked by the nightly plan."""

import ast
import json
import os
import re
import runpy
import sys
import tomllib

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from PIL import Image
from places import ROOT

from leakhunt._internal.workflows.starting.small_model import write_small_model

SCENARIOS = ROOT / "scenarios"
DJL_MODEL = SCENARIOS / "djl_embedding"
SOURCES = {path.stem: path for path in SCENARIOS.glob("*.py")} | {
    DJL_MODEL.name: DJL_MODEL / "model.py"
}
DJL = os.environ.get("LEAKHUNT_TEST_DJL", str(ROOT / "tests/stand_ins"))
TEXTS = ["Hello, café", 'He said "no"']


def load(name, **params):
    scenario = runpy.run_path(str(SOURCES[name]))
    scenario["PARAMS"].update(params)
    return scenario


def answers(scenario, state, count):
    stages = [scenario[name] for name in ("preprocess", "infer", "postprocess")]
    return [stages[2](state, stages[1](state, stages[0](state, i))) for i in range(count)]


def inline_metadata(path):
    (block,) = re.findall(r"(?ms)^# /// script\n(.*?)^# ///$", path.read_text())
    return tomllib.loads(re.sub(r"(?m)^# ?", "", block))


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return str(write_small_model(tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("name", sorted(SOURCES))
def test_each_keeps_the_convention(name):
    source = SOURCES[name].read_text()
    tree = ast.parse(source, feature_version=(3, 10))
    assert ast.get_docstring(tree).splitlines()[0].endswith((".", "?"))
    metadata = inline_metadata(SOURCES[name])
    assert "3.10" in SpecifierSet(metadata["requires-python"])
    assert [Requirement(each) for each in metadata["dependencies"]]
    assert not {"leakhunt", *SOURCES} & set(re.findall(r"(?m)^ *(?:import|from) (\w+)", source))
    if name != DJL_MODEL.name:
        (params,) = re.findall(r"(?ms)^PARAMS[^=]*= (\{\n.*?^\})", source)
        assert list(ast.literal_eval(params)) == re.findall(r'(?m)^ +"(\w+)": .*  # .+', params)


def test_each_is_in_the_nightly_plan_and_the_manual():
    plan = tomllib.loads((ROOT / "soak/nightly.toml").read_text())
    assert {entry["scenario"].replace("-", "_") for entry in plan["scenarios"]} == set(SOURCES)
    manual = (ROOT / "docs/scenarios.md").read_text()
    assert [name for name in SOURCES if f"`{name}`".replace("_", "-") not in manual] == []


def test_djl_serving_would_install_what_the_handler_declares():
    listed = (DJL_MODEL / "requirements.txt").read_text().split()
    assert listed == inline_metadata(DJL_MODEL / "model.py")["dependencies"]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("text_embedding", ["--param", "model={model}", "--param", "pretokenised=true"]),
        ("operators_onnxruntime", ["--param", "size=32"]),
        ("wasm_compile", ["--iterations", "300"]),
        (
            "djl_embedding",
            ["--env", f"PYTHONPATH={DJL}", "--env", "OPTION_EMBEDDING_MODEL={model}"],
        ),
    ],
)
def test_the_light_ones_soak_by_name_without_an_alarm(cli, small_model, name, arguments):
    arguments = [each.replace("{model}", small_model) for each in arguments]
    done = cli("soak", name, "--python", sys.executable, "--iterations", 2000, "--json", *arguments)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["verdict"] in ("clean", "bounded")


def test_a_first_pass_over_texts_with_accents_is_no_leak(cli, tmp_path, small_model):
    (tmp_path / "texts.txt").write_text("un café et deux thés\n" * 5000)
    options = ["--param", "texts=texts.txt", "--param", f"model={small_model}", "--json"]
    done = cli("soak", "text-embedding", "--iterations", 2000, *options)
    assert json.loads(done.stdout)["verdict"] in ("clean", "bounded")


def test_the_djl_model_is_not_taken_for_a_scenario_file(cli):
    done = cli("compare", "djl-embedding", "--new-allocator", "jemalloc")
    assert done.returncode == 2
    assert "For a DJL model, soak each side" in done.stderr


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("t.txt", 'Hello, café\r\n\r\nHe said "no"', "utf-16"),
        ("t.csv", 'id,text\n1,"Hello, café"\n2,"He said ""no"""\n3\n', "utf-8"),
        ("T.CSV", 'Export\n\nText ;id\nHello, café;1\n;\n"He said ""no""";2\n', "utf-8-sig"),
        ("t.csv", 'text\nHello, café\n"He said ""no"""\n', "utf-8"),
        ("t.tsv", 'id\ttext\n1\tHello, café\n2\tHe said "no"\n', "utf-8"),
        ("t.jsonl", '{"text": "Hello, café"}\n\n{"text": null}\n"He said \\"no\\""', "utf-8-sig"),
    ],
)
def test_own_texts_are_read_as_people_save_them(tmp_path, small_model, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    scenario = load("text_embedding", texts=str(tmp_path / name), model=small_model)
    scenario["setup"]()
    assert scenario["TEXTS"] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.csv", b"id,body\n1,a\n", "--param column=NAME"),
        ("t.csv", b"id,text\n1,a\n2,b, c\n", "line 3 has too many cells"),
        ("t.jsonl", b'"a"\n{"body": "b"}\n', "line 2 has no text"),
        ("t.jsonl", b'"a"\n{"text": \n', "line 2 is not JSON"),
        ("t.txt", b"caf\xe9", "Save it as UTF-8"),
        ("t.txt", b"\n \n", "has no texts"),
    ],
)
def test_texts_that_cannot_be_read_are_explained(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=words):
        load("text_embedding", texts=str(tmp_path / name))["setup"]()


@pytest.mark.parametrize(
    ("name", "params", "words"),
    [
        ("text_embedding", {"texts": "missing.txt"}, "missing.txt: No such file"),
        ("text_embedding", {"model": str(SCENARIOS)}, "has no tokenizer.json"),
        ("image_classification", {"images": str(SCENARIOS)}, "not a folder with images"),
        ("image_classification", {"model": "missing.onnx"}, "missing.onnx is not a file"),
        ("operators_onnxruntime", {"operator": "conv"}, "Choose dot, relu, dropout, broadcast"),
        ("wasm_compile", {"module": __file__}, "Give a .wasm or .wat file"),
    ],
)
def test_a_wrong_parameter_is_explained(name, params, words):
    with pytest.raises(SystemExit, match=words):
        load(name, **params)["setup"]()


def test_pretokenising_changes_no_embedding_and_needs_no_tokenizer(small_model):
    plain = load("text_embedding", model=small_model)
    ahead = load("text_embedding", model=small_model, pretokenised=True)
    _, session = ahead["setup"]()
    expected = answers(plain, plain["setup"](), 70)
    assert np.array_equal(answers(ahead, (None, session), 70), expected)


def test_quantising_moves_the_embeddings_a_little(tmp_path, capsys):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    scenario = load(
        "text_embedding", texts=str(tmp_path / "texts.txt"), quantised=True, min_similarity=0.9999
    )
    with pytest.raises(ValueError, match="Cosine to fp32 over 2 texts"):
        scenario["teardown"](scenario["setup"]())
    assert float(re.search(r"lowest ([\d.]+)", capsys.readouterr().out)[1]) > 0.9


def test_corrupt_images_are_refused_and_the_rest_classified():
    scenario = load("image_classification", largest=64, size=32, corrupt_every=2)
    labels = answers(scenario, scenario["setup"](), 42)
    assert labels[1::2] == [None] * 21
    assert all(label in range(1000) for label in labels[::2])


def test_a_soak_of_only_corrupt_images_fails(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.PNG")
    scenario = load("image_classification", images=str(tmp_path), corrupt_every=1)
    state = scenario["own_images"](tmp_path), None
    answers(scenario, state, 3)
    with pytest.raises(ValueError, match="no image could be decoded"):
        scenario["teardown"](state)


def test_the_operators_compute_what_they_are_named_for():
    def run(operator):
        scenario = load("operators_onnxruntime", operator=operator, size=64)
        state = scenario["setup"]()
        return scenario["step"](state, 0), *state[1].values()

    product, a, b, row = run("dot")
    assert np.allclose(product, a @ b, atol=1e-4)
    assert np.array_equal(run("relu")[0], np.maximum(a, 0))
    assert np.array_equal(run("broadcast")[0], a + row)
    dropped = run("dropout")[0]
    assert np.mean(dropped == 0) == pytest.approx(0.5, abs=0.1)
