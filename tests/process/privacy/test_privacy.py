"""Planted secrets reach no file of a run folder and no report, unless the user asks for that."""

import gzip
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import leakhunt
from leakhunt._internal.judge.gate.gate import Budgets, apply_gate
from leakhunt._internal.options.soak import AttachOptions
from leakhunt._internal.privacy.quotes import QUOTE_NOTICE
from leakhunt._internal.report.exports.ci import render_annotations, render_junit
from leakhunt._internal.report.formats import FORMATS, Request
from leakhunt._internal.report.markdown import render_gate_summary
from leakhunt._internal.workflows.outcome import open_run
from leakhunt._internal.workflows.run import attach

both_ways = pytest.mark.parametrize("keeps_private", [False, True])

# It repeats all that it was given in its log, a thread's name and a file's name.
SERVER = """
import http.server, os, subprocess, sys, threading, time

print(sys.argv, os.environ["API_TOKEN"], os.environ["TENANT"], flush=True)
threading.Thread(target=time.sleep, args=[60], name=sys.argv[-1], daemon=True).start()
kept = open(f"session-{sys.argv[-1]}", "w")
child = [sys.executable, "-c", "import time; time.sleep(60) # " + os.environ["TENANT"]]
subprocess.Popen([*child, "--user", "".join(["child", "canary"])])
subprocess.Popen(["".join(["title", "canary"]), "60"], executable="sleep")

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        print(self.headers["X-Tenant"], flush=True)
        self.send_response(200)
        self.end_headers()

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
ARGUMENTS = (
    *("--config", '{"api_key": "jsoncanary"}', "-u", "admin:usercanary", "-pshortcanary"),
    *("--db=equalscanary", "-Ddb.url=javacanary", "--token", "-dashcanary", "4012888888881881"),
    "bare7Qx2canary",
)
IN_ARGUMENTS = {
    *("jsoncanary", "usercanary", "shortcanary", "equalscanary", "javacanary", "dashcanary"),
    *("4012888888881881", "bare7Qx2canary"),
}
SCENARIO = """
    import os, sys
    PARAMS = {"account": None, "mode": "fast"}  # or careful
    def setup():
        print(PARAMS, os.environ["TENANT"])
        if PARAMS["mode"] == "refuse":
            sys.exit("No such account.")
    def step(state, i):
        if PARAMS["mode"] == "careful" and i == 50:
            raise ValueError(f"{PARAMS['account']} of {os.environ['TENANT']} is locked")
"""
SETTINGS = ("--env", "TENANT=envcanary", "--param", "account=paramcanary")
IN_SETTINGS = {"envcanary", "paramcanary"}


def reports_of(folder):
    outcome = open_run(folder)
    outcome.result.gate = gate = apply_gate(outcome.result, Budgets())
    request = Request(outcome.run, outcome.result)
    reports = {name: each.render(request) for name, each in FORMATS.items()}
    return reports | {
        "pprof": gzip.decompress(reports["pprof"]).decode("latin-1"),
        "junit": render_junit(outcome.result),
        "annotations": render_annotations(gate, folder),
        "summary": render_gate_summary(outcome.result),
    }


def found_in(folder, canaries):
    """Search each file's name and content, and every report of each run in the folder."""
    texts = [str(folder.name)]
    for path in filter(Path.is_file, folder.rglob("*")):
        texts += [str(path.relative_to(folder)), path.read_text(errors="replace")]
    for manifest in folder.rglob("run.json"):
        texts += reports_of(manifest.parent).values()
    return {each for each in canaries if any(each in text for text in texts)}


def kept_flags(folder):
    return {
        each.keeps_private
        for manifest in folder.rglob("run.json")
        for each in open_run(manifest.parent).run.recordings
    }


@both_ways
def test_a_server_started_by_a_script(cli, tmp_path, free_port, keeps_private):
    (tmp_path / "service").mkdir()
    (tmp_path / "service/app.py").write_text(SERVER)
    script = f'export API_TOKEN=scriptcanary; cd service; {sys.executable} app.py "$@"; true'
    done = cli(
        *("run", "--json", "--duration", "2s", "--env", "TENANT=envcanary"),
        *("--url", f"http://127.0.0.1:{free_port}/v1/pathcanary/predict?id=querycanary"),
        *("--header", "X-Tenant: headercanary", *["--keep-private"] * keeps_private),
        *("--", "bash", "-ec", script, "bash", free_port, *ARGUMENTS),
    )
    assert done.returncode == 0, done.stderr
    canaries = IN_ARGUMENTS | {"scriptcanary", "envcanary", "headercanary", "childcanary"}
    canaries |= {"pathcanary", "querycanary", "titlecanary"}
    (folder,) = (tmp_path / "leakhunt-runs").iterdir()
    assert found_in(folder, canaries) == (canaries if keeps_private else set())
    assert kept_flags(folder) == {keeps_private}
    result = json.loads(done.stdout)
    commands = {run["name"]: " ".join(run["command"][1:]) for run in result["runs"]}
    assert {"bash -c", "app.py", f"{Path(sys.executable).name} -c"} < commands.keys()
    assert "sleep" in commands  # named by its executable, and not by its title
    if not keeps_private:
        assert "canary" not in done.stdout + done.stderr
        assert commands["app.py"].replace("[redacted]", "*") == (
            f"app.py {free_port} --config * -u * -p* --db=* -Ddb.url=* --token * * *"
        )
        assert result["commands"][0]["requests"]["url"].endswith("/v1/[redacted]/predict")


@both_ways
def test_a_command_that_fails_is_quoted_under_a_notice(cli, tmp_path, keeps_private):
    script = "import sys; sys.exit(f'cannot use {sys.argv[1:]}'.replace('c', 'C', 1))"
    done = cli(
        *("gate", "--json", "--out", "out", "--junit", "out/junit.xml"),
        *(*["--keep-private"] * keeps_private, "--", sys.executable, "-c", script, *ARGUMENTS),
    )
    assert done.returncode == 3, done.stderr
    assert found_in(tmp_path / "out", IN_ARGUMENTS) == (IN_ARGUMENTS if keeps_private else set())
    failure = json.loads(done.stdout)["runs"][0]["failure"]
    assert failure["notice"] == QUOTE_NOTICE
    assert "Cannot use ['--config'" in failure["details"]
    for name, report in reports_of(tmp_path / "out").items():
        assert ("Cannot use" in report) == (name in ("html", "json", "markdown", "junit"))
        assert ("Cannot use" in report) == (QUOTE_NOTICE in report), name
    error = ElementTree.parse(tmp_path / "out/junit.xml").find(".//error")
    assert f"[{QUOTE_NOTICE}]\nCannot use" in error.text


@both_ways
def test_a_scenario_that_raises(write_scenario, tmp_path, keeps_private):
    result = leakhunt.soak(
        write_scenario(SCENARIO),
        env={"TENANT": "envcanary"},
        param={"account": "paramcanary", "mode": "careful"},
        keep_private=keeps_private,
        out=tmp_path / "out",
    )
    assert found_in(result.folder, IN_SETTINGS) == (IN_SETTINGS if keeps_private else set())
    assert kept_flags(result.folder) == {keeps_private}
    page = reports_of(result.folder)["markdown"]
    assert "--param mode=careful" in page
    assert ("--keep-private" in page) == keeps_private
    assert ("[redacted] of [redacted] is locked" in page) != keeps_private
    assert QUOTE_NOTICE in page
    assert QUOTE_NOTICE in str(result)


def test_a_memray_capture_holds_no_parameter(cli, write_scenario, tmp_path):
    import memray

    cli("soak", write_scenario(SCENARIO), *SETTINGS, "--iterations=200", "--memray", "--out=out")
    with memray.FileReader(tmp_path / "out/memray.bin") as capture:
        assert "canary" not in capture.metadata.command_line


def test_a_plan_keeps_private_values_only_where_it_says_so(cli, write_scenario, tmp_path):
    write_scenario(SCENARIO)
    (tmp_path / "plan.toml").write_text(
        """
        iterations = 100
        scenarios = [
            { scenario = "scenario.py", name = "closed" },
            { scenario = "scenario.py", name = "open", keep_private = true },
            { scenario = "scenario.py", name = "refused", param = { mode = "refuse" } },
        ]
        """
    )
    done = cli("soak", "plan.toml", *SETTINGS, "--out", "out", "--json")
    assert found_in(tmp_path / "out/cells/closed", IN_SETTINGS) == set()
    assert found_in(tmp_path / "out/cells/open", IN_SETTINGS) == IN_SETTINGS
    assert json.loads(done.stdout)["cells"][2]["error"] == f"No such account. [{QUOTE_NOTICE}]"
    again = cli("soak", "plan.toml", *SETTINGS, "--out", "out", "--resume")
    assert again.stderr.count("from the earlier run") == 2


@both_ways
def test_a_comparison(cli, write_scenario, tmp_path, keeps_private):
    done = cli(
        *("compare", write_scenario(SCENARIO), *SETTINGS, "--new-param", "mode=careful"),
        *("--iterations", 200, "--out", "out", *["--keep-private"] * keeps_private),
    )
    assert done.returncode == 3, done.stderr
    assert found_in(tmp_path / "out", IN_SETTINGS) == (IN_SETTINGS if keeps_private else set())
    for name in ("result.json", "report.html"):
        assert QUOTE_NOTICE in (tmp_path / "out" / name).read_text()


@both_ways
def test_attaching_to_a_process_that_has_a_title(tmp_path, keeps_private):
    command = ["celery: worker titlecanary", *ARGUMENTS]
    (tmp_path / "wait.c").write_text("#include <stdio.h>\nint main(void) { return getchar(); }\n")
    subprocess.run(["cc", tmp_path / "wait.c", "-o", tmp_path / "wait"], check=True)
    with subprocess.Popen(command, executable=tmp_path / "wait", stdin=subprocess.PIPE) as process:
        options = {"duration_seconds": 0.5, "keeps_private": keeps_private}
        outcome = attach(AttachOptions(pid=process.pid, out=tmp_path / "out", **options))
    canaries = IN_ARGUMENTS | {"titlecanary"}
    assert found_in(outcome.folder, canaries) == (canaries if keeps_private else set())
    assert kept_flags(outcome.folder) == {keeps_private}
    assert outcome.result.runs[0].name == "celery: worker"
