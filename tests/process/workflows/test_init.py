"""What `leakhunt init` writes runs, here and as its CI job would run it."""

import importlib.metadata
import json
import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from places import ROOT

from leakhunt._internal.errors import UsageError
from leakhunt._internal.workflows.gate.plan import DEFAULT_PLAN, read_plan
from leakhunt._internal.workflows.starting.init import initialise
from leakhunt._internal.workflows.starting.small_model import write_small_model

WORKFLOW = ".github/workflows/leaks.yml"


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


def test_the_github_job_passes_actionlint_and_finds_a_leak_in_a_function(tmp_path, monkeypatch):
    package = tmp_path / "the service/src/app"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("KEPT = []")
    (package / "model.py").write_text(
        "from . import KEPT\n"
        "async def predict(texts: list[str], *, top: int, unused=None):\n"
        "    KEPT.append(texts[0].encode() * top)\n"
    )
    (tmp_path / ".gitattributes").write_text("*.onnx filter=lfs")
    monkeypatch.chdir(tmp_path / "the service")
    initialise("app.model:predict")
    path = f"{ROOT / '.tools/actionlint/bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    subprocess.run(["actionlint"], cwd=tmp_path, env=environment, check=True)
    steps = yaml.safe_load((tmp_path / WORKFLOW).read_text())["jobs"]["leaks"]["steps"]
    assert steps[0]["with"] == {"lfs": True}
    DEFAULT_PLAN.write_text(DEFAULT_PLAN.read_text() + "iterations = 3000\n")
    gate = steps[-2]["run"].replace("/tmp/leakhunt/bin/leakhunt", "python -m leakhunt")
    done = subprocess.run(["sh", "-ec", gate], cwd=tmp_path, env=environment, check=False)
    assert done.returncode == 1
    result = json.loads((tmp_path / steps[-1]["with"]["path"] / "result.json").read_text())
    assert result["runs"][0]["findings"][0]["place"]["function"] == "predict"


def test_a_model_gets_a_scenario_that_runs_from_anywhere(tmp_path, cli, monkeypatch):
    write_small_model(tmp_path / "small")
    (tmp_path / ".gitlab-ci.yml").write_text("theirs")
    done = cli("init", "small/onnx/model.onnx")
    assert done.stdout.endswith("Next: leakhunt gate leakhunt.toml\n")
    assert "- local: .gitlab/leaks.yml" in done.stdout
    assert (tmp_path / ".gitlab-ci.yml").read_text() == "theirs"
    job = yaml.safe_load((tmp_path / ".gitlab/leaks.yml").read_text())["leaks"]
    assert f"--junit {job['artifacts']['reports']['junit']}" in job["script"][0]
    assert "--python" not in job["script"][0]
    monkeypatch.chdir("small")
    (cell,) = read_plan(tmp_path / DEFAULT_PLAN, {}, {}, print).cells
    _, feeds = runpy.run_path(cell.options.scenario)["setup"]()
    assert "input_ids" in feeds[0]


@pytest.mark.parametrize(
    ("file", "source", "returned"),
    [
        ("my-app.py", "def step(body: bytes):\n    yield len(body)", "[5]"),
        ("lib/app.py", "def step(x: 'np.ndarray', n): return x.shape, n", "((1, 1), 1)"),
        ("app.py", "from os.path import basename as step", "word "),
    ],
)
def test_the_scenario_calls_the_function(tmp_path, file, source, returned):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(source)
    initialise(f"{file}:step")
    call = "import leak_scenario as it; print(it.step(getattr(it, 'setup', dict)(), 0))"
    assert subprocess.check_output([sys.executable, "-c", call], text=True) == f"{returned}\n"


def test_a_djl_model_gets_requests(tmp_path):
    (tmp_path / "handler").mkdir()
    (tmp_path / "handler/model.py").write_text("def handle(inputs): ...")
    initialise("handler")
    (cell,) = read_plan(DEFAULT_PLAN, {}, {}, print).cells
    assert (cell.options.scenario, *cell.options.inputs) == ("handler", Path("leak_requests.jsonl"))
    assert "djl-serving" in (tmp_path / WORKFLOW).read_text()


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (None, "leakhunt-profiler==1.2"),
        ({"url": "file:///nowhere/leakhunt.whl"}, "${{ vars.LEAKHUNT_SOURCE }}"),
        (
            {
                "url": "https://me:pass@example.com/it",
                "vcs_info": {"vcs": "git", "commit_id": "ab"},
            },
            "git+https://example.com/it@ab",
        ),
    ],
)
def test_ci_installs_leakhunt_from_where_it_came(tmp_path, monkeypatch, origin, source):
    record = tmp_path / "site/leakhunt_profiler-1.2.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: leakhunt-profiler\nVersion: 1.2\n")
    if origin:
        (record / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(record.parent)
    assert importlib.metadata.version("leakhunt-profiler") == "1.2"
    initialise()
    job = yaml.safe_load((tmp_path / WORKFLOW).read_text())["jobs"]["leaks"]
    assert job["env"] == {"LEAKHUNT_SOURCE": source}


def test_nothing_is_overwritten(tmp_path):
    DEFAULT_PLAN.write_text("theirs")
    with pytest.raises(UsageError, match=r"leakhunt\.toml already exists"):
        initialise()
    assert sorted(os.listdir()) == [".git", "leakhunt.toml"]
    (tmp_path / WORKFLOW).parent.mkdir(parents=True)
    DEFAULT_PLAN.rename(WORKFLOW)
    assert "left as it is" in initialise()[1][-2]
    assert (tmp_path / WORKFLOW).read_text() == "theirs"
    assert tomllib.loads(DEFAULT_PLAN.read_text())["scenarios"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("app.py:predct", r"Did you mean predict\?"),
        ("app.py", "is not a model or a function"),
        ("gone.onnx", "does not exist"),
        ("gone:predict", "module gone was not found"),
    ],
)
def test_a_wrong_target_writes_nothing(tmp_path, target, message):
    (tmp_path / "app.py").write_text("def predict(): ...")
    with pytest.raises(UsageError, match=message):
        initialise(target)
    assert sorted(os.listdir()) == [".git", "app.py"]


def test_the_blank_scenario_does_not_pass_its_gate(cli):
    initialise()
    done = cli("gate", "leakhunt.toml")
    assert done.returncode not in (0, 1)
    assert "soaks nothing yet" in done.stdout


SERVICE = """
from fastapi import FastAPI
from pydantic import BaseModel

app = FastAPI()
KEPT = []

class Query(BaseModel):
    texts: list[str]
    top: int
    lang: str = "en"

@app.get("/healthz")
def health(): ...

@app.get("/items/{number}")
def item(number: int): ...

@app.post("/rerank")
def rerank(query: Query):
    KEPT.append(bytes(500 * query.top))

@app.delete("/items")
def clear(): ...
"""


def test_a_service_is_gated_by_the_suggested_command_in_its_own_environment(
    cli, tmp_path, free_port
):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/shop.py").write_text(SERVICE)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    suggested = cli("init", "shop:app").stdout.rpartition("Next: leakhunt ")[2].split()
    assert suggested == ["gate", "leakhunt.toml", "--python", ".venv/bin/python"]
    assert list(map(json.loads, Path("leak_requests.jsonl").read_text().splitlines())) == [
        {"method": "POST", "path": "/rerank", "json": {"texts": ["A short text."] * 2, "top": 1}},
    ]
    assert "pip install uvicorn" in Path(WORKFLOW).read_text()
    plan = DEFAULT_PLAN.read_text().replace("18000", str(free_port))
    DEFAULT_PLAN.write_text(f"{plan}iterations = 1000\n")
    done = cli(*suggested, PATH="/usr/bin:/bin")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "POST /rerank leaks: in every request" in done.stdout


def test_any_servers_command_gets_a_plan_that_cannot_pass_without_requests(cli):
    cli("init", "--url", "http://127.0.0.1:9", "--", "sh", "-c", 'echo "a b"')
    (entry,) = tomllib.loads(DEFAULT_PLAN.read_text())["scenarios"]
    assert (entry["command"], entry["url"]) == (["sh", "-c", 'echo "a b"'], "http://127.0.0.1:9")
    done = cli("gate", "leakhunt.toml")
    assert (done.returncode, "holds no HTTP request" in done.stderr) == (2, True)


def test_a_factory_is_served_and_its_routers_and_models_are_followed(tmp_path):
    (tmp_path / "shop.py").write_text(
        "class Base(BaseModel):\n    top: int\n"
        "class Query(Base):\n    text: str\n"
        "router = APIRouter(prefix='/v1')\n"
        "@router.post('/models/{name}')\ndef predict(name, query: Query): ...\n"
        "def create():\n    app = FastAPI()\n    app.include_router(router, prefix='/api')\n"
    )
    initialise("shop:create")
    (entry,) = tomllib.loads(DEFAULT_PLAN.read_text())["scenarios"]
    assert entry["command"][3:] == ["shop:create", "--port", "18000", "--factory"]
    assert json.loads(Path("leak_requests.jsonl").read_text()) == {
        "method": "POST",
        "path": "/api/v1/models/1",
        "json": {"top": 1, "text": "A short text."},
    }


def test_an_application_from_elsewhere_is_not_called_as_a_function(tmp_path):
    (tmp_path / "shop.py").write_text("from parts import build\napp = build()")
    with pytest.raises(UsageError, match="leakhunt init --url"):
        initialise("shop:app")
