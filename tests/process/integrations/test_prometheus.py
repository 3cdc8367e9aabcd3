"""`--metrics-port`, the alert rules and the dashboard, with Debian's Prometheus."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.parse
import urllib.request

import pytest
from live_services import LEAKHUNT, LOOP, line_of
from places import ROOT
from stand_in_gpu import LOAD_CUDA, install_driver

MONITORING = ROOT / "monitoring"
TOOLS = ROOT / ".tools/prometheus/usr/bin"  # `make test-tools` unpacks them
PPROF = ROOT / ".tools/pprof"  # `make check-long` builds it
PATIENCE_SECONDS = 240
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

LEAKY = f"""
    import time
    {LOAD_CUDA}

    def step(state, i):
        faults.allocate(640, 0)
        cuda.hold(0, 500)
        time.sleep(0.002)
"""
CLEAN_SERVER = """
    import socket, sys, time

    server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    while True:
        with server.accept()[0] as connection:
            connection.recv(4096)
            time.sleep(0.002)
            connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
"""


def fetch(url):
    with OPENER.open(url, timeout=60) as reply:
        return reply.read()


def wait_for(ask):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (answer := ask()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return answer


@pytest.fixture
def start(tmp_path):
    """Starts a server, and gives the address that it announces. All are stopped afterwards."""

    def stop(process):
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(120)
        finally:
            process.kill()

    def run(name, *command, **environment):
        log = tmp_path / f"{name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=tmp_path,
                env=os.environ | environment,
                stdout=file,
                stderr=file,
            )
        stack.callback(stop, process)

        def address():
            assert process.poll() is None, log.read_text()
            announced = r'(?:metrics at http://|"Listening on" address=)(127.0.0.1:\d+)\D'
            return re.search(announced, log.read_text())

        return wait_for(address)[1]

    with contextlib.ExitStack() as stack:
        yield run


def dashboard_queries():
    """With Grafana's variables filled in. A variable's own query gives its selector."""
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"]:
        queries += re.findall(r"label_values\((.*), \w+\)", variable["query"])
    return [re.sub(r"\$\w+", ".*", each.replace("$__rate_interval", "1m")) for each in queries]


def start_prometheus(start, folder, targets):
    """Gives a function that queries it."""
    # With no wait, the rules fire on anything that is exported, even once.
    rules = re.sub(r"for: \w+", "for: 0s", (MONITORING / "alerts.yml").read_text())
    (folder / "alerts.yml").write_text(rules)
    configuration = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["alerts.yml"],
        "scrape_configs": [{"job_name": "soak", "static_configs": [{"targets": targets}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(configuration))
    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
    prometheus = start(
        "prometheus", TOOLS / "prometheus", *flags, "--web.listen-address=127.0.0.1:0"
    )
    wait_for(lambda: "ready to receive" in (folder / "prometheus.log").read_text())

    def query(text):
        reply = fetch(f"http://{prometheus}/api/v1/query?{urllib.parse.urlencode({'query': text})}")
        return json.loads(reply)["data"]["result"]

    return query


def test_prometheus_alerts_on_a_leaking_soak_and_not_on_a_clean_one(
    start, write_scenario, tmp_path, free_port
):
    leakhunt, port = (sys.executable, "-m", "leakhunt"), free_port
    options = ("--duration", "10m", "--metrics-port", 0)
    (tmp_path / "server.py").write_text(textwrap.dedent(CLEAN_SERVER))
    server = ("--url", f"http://127.0.0.1:{port}/", "--", sys.executable, "server.py", port)
    clean = start("clean", *leakhunt, "run", *options, "--concurrency", 1, *server)
    scenario = write_scenario(LEAKY)
    leaky = start("leaky", *leakhunt, "soak", scenario, *options, **install_driver(tmp_path))

    query = start_prometheus(start, tmp_path, [clean, leaky])
    (alert,) = wait_for(lambda: query('ALERTS{alertname="LeakhuntLeak", alertstate="firing"}'))
    named = {"process": "scenario", "kind": "native", "place": "scenario.py:6"}
    assert alert["metric"].items() >= named.items()
    (rate,) = query(f'leakhunt_leak_bytes_per_iteration{{instance="{leaky}", kind="native"}}')
    assert float(rate["value"][1]) == pytest.approx(640, rel=0.1)

    wait_for(lambda: query(f'leakhunt_verdict{{instance="{clean}", verdict=~"clean|bounded"}} > 0'))
    assert not query(
        f'count_over_time(ALERTS{{instance="{clean}", alertname=~"LeakhuntLeak.*"}}[1h])'
    )

    for text in dashboard_queries():
        # Not every machine has a cgroup, or a limit on it.
        assert query(text) or "cgroup" in text, text
    for address in (clean, leaky):
        exposed = fetch(f"http://{address}/metrics")
        subprocess.run([TOOLS / "promtool", "check", "metrics"], input=exposed, check=True)


@pytest.mark.long
def test_a_leak_in_all_replicas_is_told_from_one_in_a_single_replica(start, tmp_path):
    def replica(name, *faults):
        options = ("--out", name, "--metrics-port", 0)
        return start(name, LEAKHUNT, "monitor", *options, "--", sys.executable, LOOP, *faults)

    replicas = [replica("a", "python"), replica("b", "python"), replica("c", "python", "native")]
    query = start_prometheus(start, tmp_path, replicas)
    in_all, in_one = (f"live_loop.py:{line_of(f'# {kind} leak')}" for kind in ("python", "native"))
    (everywhere,) = wait_for(lambda: query('ALERTS{alertname="LeakhuntLeakInAllReplicas"}'))
    assert everywhere["metric"]["place"] == in_all
    (alone,) = wait_for(
        lambda: query(f'ALERTS{{alertname="LeakhuntLeakInOneReplica", place="{in_one}"}}')
    )
    assert alone["metric"]["instance"] == replicas[2]

    for index in ("inuse_space", "growth_space"):
        url = f"http://{replicas[2]}/debug/pprof/heap"
        command = [PPROF, "-top", "-lines", "-symbolize=none", f"-sample_index={index}", url]
        variables = os.environ | {"PPROF_TMPDIR": str(tmp_path), "NO_PROXY": "*"}
        top = subprocess.check_output(command, env=variables, text=True)
        assert (in_all in top, in_one in top) == (True, True), top


def test_the_alert_rules():
    subprocess.run(
        [TOOLS / "promtool", "test", "rules", MONITORING / "alerts_test.yml"], check=True
    )


@pytest.mark.parametrize("command", [("soak", "app.py"), ("gate", "app.py"), ("run", "true")])
def test_a_port_in_use_is_refused_before_the_soak(cli, tmp_path, command):
    (tmp_path / "app.py").write_text("def step(state, i): pass")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = cli(command[0], "--metrics-port", port, "--out", "run", command[1])
    assert done.returncode == 2
    assert f"127.0.0.1:{port} (Address already in use). Choose another port" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("port", "words"), [("70000", "is not a port"), ("0", "`prometheus` extra")]
)
def test_wrong_input_is_explained(cli, tmp_path, port, words):
    (tmp_path / "prometheus_client.py").write_text("raise ImportError")
    done = cli("run", "--metrics-port", port, "true")
    assert done.returncode == 2
    assert words in done.stderr


def test_a_saved_run_has_nothing_to_serve(cli):
    done = cli("gate", ROOT / "tests/stored/format-1", "--metrics-port", 0)
    assert (done.returncode, "is a saved run" in done.stderr) == (2, True)
