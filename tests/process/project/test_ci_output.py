"""What the gate tells GitHub, and the action and examples that run it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml
from places import ROOT

from leakhunt._internal.judge.gate.gate import Budgets, apply_gate
from leakhunt._internal.report.markdown import render_gate_summary
from leakhunt._internal.workflows.outcome import open_run

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
LEAKING = "import ctypes\nlibc = ctypes.CDLL(None)\ndef step(state, i):\n    libc.malloc(100)\n"


def test_annotations_and_the_summary(cli, tmp_path):
    scenario = tmp_path / "src/100%, a:b.py"
    scenario.parent.mkdir()
    scenario.write_text(LEAKING)
    summary = tmp_path / "summary.md"
    summary.write_text("earlier\n")
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": summary}
    done = cli(
        "gate", scenario, "--iterations", 1000, "--out", "run", **github, GITHUB_WORKSPACE="."
    )
    (line,) = re.findall("^::.*", done.stdout, re.MULTILINE)
    assert line.startswith("::error file=src/100%25%2C a%3Ab.py,line=4,title=")
    assert "Leaks 100 B an iteration at 100%25, a:b.py:4; none allowed.%0A" in line
    assert summary.read_text().startswith("earlier\n## leakhunt gate failed")
    assert "libc.malloc(100)" in summary.read_text()
    done = cli("gate", "run", "--json", **github, GITHUB_WORKSPACE=tmp_path / "elsewhere")
    assert "::error" not in done.stdout
    assert done.stderr.startswith("::error title=")
    assert "::error" not in cli("gate", "run", GITHUB_ACTIONS="").stdout


def test_actionlint_accepts_the_action_and_its_example(tmp_path):
    workflows = tmp_path / ".github/workflows"
    workflows.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    (tmp_path / "action.yml").write_text((ROOT / "action.yml").read_text())
    example = (ROOT / "docs/examples/github-workflow.yml").read_text()
    (workflows / "example.yml").write_text(example.replace("OWNER/leakhunt@main", "./"))
    # actionlint reads an action's metadata but not its steps, so they are given as a job too.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: each["value"] for name, each in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": ACTION["runs"]["steps"]}
    steps = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"gate": job}}
    (workflows / "steps.yml").write_text(yaml.safe_dump(steps))
    tools = ROOT / ".tools/actionlint/bin"
    done = subprocess.run(
        ["actionlint"],
        cwd=tmp_path,
        env={"PATH": f"{tools}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert not any("${{" in step.get("run", "") for step in job["steps"])


def test_a_summary_is_cut_to_what_github_shows(cli, tmp_path):
    (tmp_path / "scenario.py").write_text(LEAKING)
    cli("soak", "scenario.py", "--iterations", 1000, "--out", "run")
    result = open_run(tmp_path / "run").result
    result.gate = apply_gate(result, Budgets())
    result.gate.checks *= 20_000
    text = render_gate_summary(result, 1 << 20)
    assert 1 << 19 < len(text.encode()) <= 1 << 20
    assert "libc.malloc(100)" in text
    assert "was cut to fit" in text
    summary = tmp_path / "summary.md"
    for room_bytes in (600, 50):
        summary.write_text("." * ((1 << 20) - room_bytes))
        cli("gate", "run", GITHUB_ACTIONS="true", GITHUB_STEP_SUMMARY=summary)
        assert summary.stat().st_size <= 1 << 20
        assert ("gate failed" in summary.read_text()) == (room_bytes == 600)


def relocated_python(prefix):
    """Lays out a Python as a container job has it: nothing tells it where its libpython is."""
    library = Path(*sysconfig.get_config_vars("LIBDIR", "INSTSONAME"))
    for folder in ("bin", "lib"):
        (prefix / folder).mkdir(parents=True)
    shutil.copy(library, prefix / "lib")
    name = f"python{sysconfig.get_python_version()}"
    (prefix / f"lib/lib{name}.so").symlink_to(library.name)
    (prefix / "lib" / name).symlink_to(sysconfig.get_path("stdlib"))
    source = b"int Py_BytesMain(int, char **); int main(int n, char **v) { Py_BytesMain(n, v); }"
    compiler = ["cc", "-xc", "-", f"-L{prefix}/lib", f"-l{name}", "-o", prefix / "bin/python"]
    subprocess.run(compiler, input=source, check=True)
    return prefix / "bin/python"


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """Runs a step of the action as GitHub does. leakhunt has been installed by its own."""
    temporary = tmp_path_factory.mktemp("runner temp")
    host_python = relocated_python(temporary / "tool cache")

    def run_step(name, workspace, **inputs):
        (step,) = (each for each in ACTION["runs"]["steps"] if each.get("name") == name)
        values = {key: each["default"] for key, each in ACTION["inputs"].items()} | inputs
        values["python-path"] = host_python
        settings = {
            key: values[re.search(r"([\w-]+) }}", text)[1]] for key, text in step["env"].items()
        }
        settings |= {
            "RUNNER_TEMP": temporary,
            "GITHUB_ACTION_PATH": ROOT,
            "GITHUB_ACTIONS": "true",
            "GITHUB_WORKSPACE": workspace,
            "GITHUB_OUTPUT": workspace / "outputs",
            "GITHUB_STEP_SUMMARY": workspace / "summary",
            # The dependencies come from the tests' own environment, with no network.
            "PYTHONPATH": sysconfig.get_path("purelib"),
            "PIP_NO_INDEX": "1",
            "PIP_LOG": temporary / "pip.log",
            "PIP_NO_BUILD_ISOLATION": "0",
        }
        return subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            cwd=workspace,
            env=os.environ | {key: str(value) for key, value in settings.items()},
            capture_output=True,
            text=True,
            check=False,
        )

    inputs = {"install-allocators": "jemalloc", "extras": "prometheus, gpu"}
    done = run_step("Install leakhunt", temporary, **inputs)
    assert done.returncode == 0, done.stderr
    run_step.temporary = temporary
    return run_step


def test_the_action_installs_extras_for_a_python_that_finds_its_own_library(runner):
    python = runner.temporary / "leakhunt-venv/bin/python"
    maps = subprocess.check_output([python, "-c", "print(open('/proc/self/maps').read())"], env={})
    assert b"tool cache/lib/libpython" in maps
    log = (runner.temporary / "pip.log").read_text()
    assert "satisfied: nvidia-ml-py" in log
    assert "satisfied: unearth" not in log


@pytest.mark.parametrize(
    ("inputs", "status"),
    [
        (
            {"target": "./a $(b).py", "arguments": "--iterations 1000\n", "python": sys.executable},
            1,
        ),
        ({"python": ""}, 0),
    ],
)
def test_the_action_runs_the_gate(runner, tmp_path, inputs, status):
    (tmp_path / "a $(b).py").write_text(LEAKING)
    (tmp_path / "a $(b).py").chmod(0o755)  # it is a scenario all the same
    (tmp_path / "pyproject.toml").write_text(
        '[tool.leakhunt]\nscenarios = ["a $(b).py"]\niterations = 1000\nmax_leak = "1KiB"'
    )
    done = runner("Gate", tmp_path, **inputs)
    assert done.returncode == status, done.stderr
    outputs = dict(line.split("=", 1) for line in (tmp_path / "outputs").read_text().splitlines())
    assert outputs["exit-status"] == str(status)
    assert {"junit.xml", "report.html", "result.json"} <= set(os.listdir(outputs["folder"]))
    assert ("::error file=a $(b).py,line=4," in done.stdout) == bool(status)


def test_the_gitlab_job_leaves_the_files_that_it_names(tmp_path):
    job = yaml.safe_load((ROOT / "docs/examples/gitlab-ci.yml").read_text())["leaks"]
    (tmp_path / "scenario.py").write_text(LEAKING)
    (command,) = job["script"]
    command = command.replace("/tmp/leakhunt/bin/", "python -m ") + " --iterations 1000"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    done = subprocess.run(["sh", "-c", command], cwd=tmp_path, env=environment, check=False)
    assert done.returncode == 1
    assert "<failure" in (tmp_path / job["artifacts"]["reports"]["junit"]).read_text()
    assert (tmp_path / job["artifacts"]["paths"][0] / "report.html").is_file()
