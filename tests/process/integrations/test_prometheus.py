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

import numpy as np
import pytest
from msgspec.structs import replace
from places import ROOT
from scripted import Blocks, leak, record
from stand_in_gpu import LOAD_CUDA, install_driver

from leakhunt._internal.integrations.prometheus.metrics import HELP, MOST_NAMES, Exporter
from leakhunt._internal.integrations.prometheus.server import parse_address
from leakhunt._internal.model.launch import CgroupReading, Launch, TreeReading
from leakhunt._internal.model.recording import Manifest, Run
from leakhunt._internal.model.series import Series
from leakhunt._internal.session.listener import Listener

MONITORING = ROOT / "monitoring"
TOOLS = ROOT / ".tools/prometheus/usr/bin"  # `make test-tools` unpacks them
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

    # With no wait, the rules fire on anything that is exported, even once.
    rules = re.sub(r"for: \w+", "for: 0s", (MONITORING / "alerts.yml").read_text())
    (tmp_path / "alerts.yml").write_text(rules)
    configuration = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["alerts.yml"],
        "scrape_configs": [{"job_name": "soak", "static_configs": [{"targets": [clean, leaky]}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(configuration))
    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
    prometheus = start(
        "prometheus", TOOLS / "prometheus", *flags, "--web.listen-address=127.0.0.1:0"
    )
    wait_for(lambda: "ready to receive" in (tmp_path / "prometheus.log").read_text())

    def query(text):
        reply = fetch(f"http://{prometheus}/api/v1/query?{urllib.parse.urlencode({'query': text})}")
        return json.loads(reply)["data"]["result"]

    (alert,) = wait_for(lambda: query('ALERTS{alertname="LeakhuntLeak", alertstate="firing"}'))
    named = {"instance": leaky, "process": "scenario", "kind": "native", "place": "scenario.py:6"}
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


def test_the_alert_rules():
    subprocess.run(
        [TOOLS / "promtool", "test", "rules", MONITORING / "alerts_test.yml"], check=True
    )


def test_rules_dashboard_and_manual_name_the_metrics_that_exist():
    def named_in(path):
        return {
            each.removesuffix("_bucket") for each in re.findall(r"leakhunt_(\w+)", path.read_text())
        }

    for path in MONITORING.iterdir():
        assert named_in(path) <= HELP.keys()
    assert named_in(ROOT / "docs/prometheus.md") == HELP.keys()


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


def test_only_a_given_host_takes_it_beyond_loopback():
    shown = [str(parse_address(each)) for each in ("9464", "0.0.0.0:1", "[::1]:2", "localhost:3")]
    assert shown == ["127.0.0.1:9464", "0.0.0.0:1", "[::1]:2", "localhost:3"]


class Scraper:
    def __init__(self):
        self._exporter = Exporter(Listener())

    def hear(self, *recordings, launches=()):
        manifest = Manifest(1, "", "app.py", "", launches=list(launches))
        self._exporter.on_snapshot(Run(manifest, list(recordings)))
        return self

    def samples(self, name):
        found = (each for family in self._exporter.collect() for each in family.samples)
        return [each for each in found if each.name == f"leakhunt_{name}"]

    @property
    def alarm(self):
        (verdict,) = (each.labels["verdict"] for each in self.samples("verdict") if each.value)
        rate = sum(each.value for each in self.samples("leak_bytes_per_second"))
        return verdict, round(rate), len(self.samples("leak_info"))


def after(seconds, kept_for_seconds=np.inf, **facts):
    """A scripted recording has 1,000 iterations a second, and this one keeps 64 B in each."""
    kept = Blocks(np.arange(1000 * min(seconds, kept_for_seconds)))
    return record(1000 * seconds, kept, **{"status": None} | facts)


def test_a_leak_is_exported_after_two_looks_and_withdrawn_when_it_stops():
    scraper = Scraper()
    for seconds in (3, 6, 9, 9, 12):
        assert scraper.hear(after(seconds)).alarm == ("inconclusive", 0, 0)
    assert scraper.hear(after(13)).alarm == ("leak", 64_000, 1)
    assert scraper.hear(after(16, kept_for_seconds=13)).alarm == ("bounded", 0, 0)


def test_a_cache_that_is_full_by_the_second_look_is_never_a_leak():
    scraper = Scraper()
    alarms = [scraper.hear(after(seconds, 10)).alarm for seconds in range(3, 30, 3)]
    assert {alarm[1:] for alarm in alarms} == {(0, 0)}


def test_workers_and_names_that_come_and_go_make_a_bounded_set_of_series():
    scraper, brief = Scraper(), record(60, leak(60), status=None, name="worker", mode="command")
    series = set()
    for pid in range(3 * MOST_NAMES):
        ended = replace(brief, pid=pid, status="completed")
        living = [replace(brief, pid=pid + 1), replace(brief, pid=pid + 2)]
        job = replace(brief, pid=10_000 + pid, name=f"job-{pid}.py")
        scraper.hear(ended, *living, job)
        series |= {tuple(each.labels.values()) for each in scraper.samples("iterations_total")}
    assert {worker for _, name, worker in series if name == "worker"} == {"0", "1"}
    assert len(series) == MOST_NAMES + 2


def test_recycled_workers_are_one_series_and_need_new_lives_for_a_second_look(monkeypatch):
    scraper = Scraper()

    def hear(seconds, lives):
        monkeypatch.setattr(time, "monotonic", lambda: seconds)
        merged = record(200, leak(200), name="worker", mode="command", pid=lives, workers=8)
        return scraper.hear(merged, launches=[Launch("system", 1, processes_seen=lives)]).alarm[0]

    assert [hear(0, 10), hear(10, 20), hear(20, 20)] == ["inconclusive"] * 3
    assert hear(30, 30) == "leak"
    assert scraper.samples("leak_info")[0].labels["process"] == "worker (recycled)"
    assert not scraper.samples("iterations_total")


def test_pools_whose_commands_differ_only_in_what_was_withheld_are_told_apart():
    pool = record(
        200, leak(200), name="worker", mode="command", workers=8, command=["worker", "[redacted]"]
    )
    scraper = Scraper().hear(pool, replace(pool, pid=pool.pid + 1))
    assert {each.labels["worker"] for each in scraper.samples("verdict")} == {"0", "1"}


def test_what_is_unknown_is_absent_and_not_zero():
    cgroup = CgroupReading(charge=900, limit=None, page_cache=100, shared_memory=0, oom_kills=0)
    launch = Launch("system", 1, readings=[TreeReading(1.0, 2, 500, 700, cgroup)])
    by_clock = after(1, counted_by="clock", series={"gpu": Series("ticks", unknown="It was lost.")})
    scraper = Scraper().hear(by_clock, launches=[launch])
    for name in ("gpu_memory_bytes", "cgroup_limit_bytes", "iterations_total", "requests_total"):
        assert not scraper.samples(name)
    assert "gpu" not in {each.labels["kind"] for each in scraper.samples("leak_bytes_per_second")}
    assert [each.value for each in scraper.samples("cgroup_charge_bytes")] == [900]
