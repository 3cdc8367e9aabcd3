"""`--metrics-port`, the alert rules and the dashboard, with Debian's Prometheus."""

import re
import time

import numpy as np
from msgspec.structs import replace
from places import ROOT
from scripted import Blocks, leak, record

from leakhunt._internal.integrations.prometheus.metrics import HELP, MOST_NAMES, Exporter
from leakhunt._internal.integrations.prometheus.server import parse_address
from leakhunt._internal.model.launch import CgroupReading, Launch, TreeReading
from leakhunt._internal.model.recording import Manifest, Run
from leakhunt._internal.model.series import Series
from leakhunt._internal.session.listener import Listener

MONITORING = ROOT / "monitoring"


def test_rules_dashboard_and_manual_name_the_metrics_that_exist():
    def named_in(path):
        # A name with a colon is the result of a recording rule.
        names = re.findall(r"(?<!:)leakhunt_(\w+)", path.read_text())
        return {each.removesuffix("_bucket") for each in names}

    for path in MONITORING.iterdir():
        assert named_in(path) <= HELP.keys()
    assert named_in(ROOT / "docs/prometheus.md") == HELP.keys()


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
