"""Runs the manual's commands, in a project that has each file that they name.

Only lengths and addresses are changed. Those that take minutes or build environments are marked
`long`, and run by `make check-manual`.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import dask_cluster
import numpy as np
import onnx
import pytest
from live_services import leakhunt, wait_until
from places import ROOT
from ports import unused_port

from leakhunt._internal.cli.main import command_line
from leakhunt._internal.workflows.starting.small_model import write_small_model

PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/tutorial.md"})]
NOT_RUN = {
    r"^make ": "It is what runs this test, or is as long.",
    r"^pip install|-m venv": "test_wheel.py installs the project.",
    r"^docker |^kubectl |^go tool |^npm |onnxruntime-web": "It needs a tool that is not here.",
    r"provider=cuda": "It needs a GPU.",
}
LONG = (
    r"compare (?!runs/)|bisect|pytest|java|tcp://|--allocator all|--jobs|--metrics-port"
    r"|soak (text|image|djl|tabular|wasm)-(?!model)"
)
# Beside 0. One side may be slower, and a run too noisy, too short, idle or without a GPU.
OTHER_STATUSES = {r"compare": (1, 4), r"--max-gpu|/h\b|worker\.jar": (4,)}
SAVED_RUNS = ("leakhunt-runs/monday", "runs/monday", "runs/friday", "RUN", "OLD", "NEW")
ENDLESS = r"leakhunt (soak|gate) (?!\S*monday|plan)\w|leakhunt attach| -- "


def commands_of(page):
    blocks = re.findall(r"```(?:sh|console)\n(.*?)```", page.read_text(), re.DOTALL)
    lines = [
        line.removeprefix("$ ")
        for block in blocks
        for line in block.splitlines()
        if line.startswith("$ ") or not block.startswith("$ ")
    ]
    return [re.sub(r"\s+#.*", "", line) for line in lines]


def cases():
    for page in PAGES:
        commands = [
            each for each in commands_of(page) if not any(re.search(form, each) for form in NOT_RUN)
        ]
        if quick := [each for each in commands if not re.search(LONG, each)]:
            yield pytest.param(quick, id=page.stem)
        if slow := [each for each in commands if each not in quick]:
            yield pytest.param(slow, id=f"{page.stem}-long", marks=pytest.mark.long)


def shortened(command):
    command = re.sub(r"--duration \S+", "--duration 2s", command)
    if re.search(ENDLESS, command) and not re.search(r"--duration|--iterations|monitor", command):
        is_counted = "--url" in command or not re.search(r" -- |attach", command)
        length = "--iterations 600" if is_counted else "--duration 2s"
        command = re.sub(r"(leakhunt \w+)", rf"\1 {length}", command, count=1)
    return command


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = shutil.copytree(
        ROOT / "tests/manual_project", tmp_path_factory.mktemp("m") / "project"
    )
    model = onnx.load(write_small_model(folder.parent) / "onnx/model.onnx")
    for each in model.graph.input:
        each.type.tensor_type.shape.dim[1].dim_param = "length"
    onnx.save(model, folder / "model.onnx")
    ones = np.ones((1, 8), np.int64)
    np.savez(folder / "real.npz", **{each.name: ones for each in model.graph.input})
    texts = {
        "request.json": '{"text": "one"}',
        "traffic.jsonl": '{"path": "/embed", "json": {"text": "one"}}\n',
        "photo.jpg": "not decoded",
        "reviews.csv": "text\nA good film\nA long and dull one\n",
        "texts.txt": "A good film\nA long and dull one\n",
        "pyproject.toml": "[tool.leakhunt]\n" + (folder / "plan.toml").read_text(),
        "test_app.py": "def test_it():\n    assert sorted([2, 1]) == [1, 2]\n",
        "server": f"#!/bin/sh\nexec {sys.executable} app.py\n",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    (folder / "server").chmod(0o755)
    build = ["cc", "-pthread", ROOT / "tests/programs/ticking.c", "-o", folder / "worker"]
    subprocess.run(build, check=True)
    soak = ["soak", "scenario.py", "--iterations", "600", "--out", folder.parent / "saved"]
    subprocess.run([sys.executable, "-m", "leakhunt", *soak], cwd=folder, check=True)
    for name in SAVED_RUNS:
        shutil.copytree(folder.parent / "saved", folder / name)
    for name, target in {
        **dict.fromkeys((".venv", "old", "new"), sys.prefix),
        **dict.fromkeys(("before.py", "after.py"), "scenario.py"),
        "quantised.onnx": "model.onnx",
        "requests.jsonl": "texts.jsonl",
        "djl-model": "my_model",
    }.items():
        (folder / name).symlink_to(target)
    return folder


def start_what_is_named(text, folder, stack):
    """Gives the real thing for each made-up process or address."""
    if ".jar" in text:
        build = "javac Echo.java && jar cfe server.jar Echo Echo*.class && cp server.jar worker.jar"
        subprocess.run(build, shell=True, cwd=folder, check=True)
    if "4711" in text:
        yield "4711", str(stack.enter_context(dask_cluster.running(["./worker"], folder)).pid)
    if "tcp://" in text:
        address = stack.enter_context(dask_cluster.scheduler(folder.parent / "scheduler"))
        worker = dask_cluster.worker_command(address)
        stack.enter_context(dask_cluster.running(worker, folder.parent / "worker"))
        yield r"dask worker \S+", shlex.join(worker)
        yield r"tcp://10\.0\.0\.5:8786", address


@contextlib.contextmanager
def monitoring(command, folder, environment):
    """A monitored service does not end, so the page's next commands run beside it."""
    words = shlex.split(command)
    out = folder / words[words.index("--out") + 1]
    # A later command of the page may start a server too.
    environment = environment | {
        "GUNICORN_CMD_ARGS": f"--bind 127.0.0.1:{unused_port()} --no-control-socket"
    }
    with subprocess.Popen(words, cwd=folder, env=environment) as service:
        try:
            wait_until(lambda: "is still running" in leakhunt("report", out).stdout)
            yield
            assert service.poll() is None
        finally:
            service.terminate()


@pytest.mark.parametrize("commands", list(cases()))
def test_the_commands_work(commands, template, tmp_path, free_port):
    folder = shutil.copytree(template, tmp_path / "project", symlinks=True)
    stand_ins = str(ROOT / "tests/stand_ins")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, (stand_ins, os.environ.get("PYTHONPATH")))),
        "PORT": str(free_port),
        # Its master would still be importing the code of that socket when a shortened run ends.
        "GUNICORN_CMD_ARGS": f"--bind 127.0.0.1:{free_port} --no-control-socket",
    }
    with contextlib.ExitStack() as stack:
        real = {
            r"127\.0\.0\.1:80\d\d": f"127.0.0.1:{free_port}",
            r"--metrics-port \d+": f"--metrics-port {unused_port()}",
            r"/path/to/djl-serving\S*": stand_ins,
            r"/var/lib/leakhunt": "monitored",
            r"--pyargs \S+": r"\g<0> -k test_ediff1d",
        } | dict(start_what_is_named(" ".join(commands), folder, stack))
        for written in commands:
            command = shortened(written)
            for made_up, replacement in real.items():
                command = re.sub(made_up, replacement, command)
            if command.startswith("leakhunt monitor"):
                stack.enter_context(monitoring(command, folder, environment))
                continue
            done = subprocess.run(
                ["sh", "-c", command],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
                timeout=1800,
                check=False,
            )
            others = [each for form, each in OTHER_STATUSES.items() if re.search(form, command)]
            assert done.returncode in sum(others, (0,)), f"{command}\n{done.stdout}{done.stderr}"


def test_every_command_and_example_has_flags_that_exist():
    written = [each for page in PAGES for each in commands_of(page)]
    written += [each.epilog.partition("Example:")[2] for each in command_line.commands.values()]
    for line in (each for each in written if each.split()[0] == "leakhunt"):
        _, name, *words = shlex.split(line.partition(" -- ")[0])
        command = command_line.commands[name]
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("-")} <= flags, line
