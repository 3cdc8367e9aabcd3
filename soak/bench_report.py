"""Times the HTML report of a run with very many stacks: writing it, opening it, and using it.

    python soak/bench_report.py [--stacks 50000] [--repeats 5]

Needs the dev dependencies and `chromium` on PATH. Exits with 1 if the page opens too slowly.
"""

import argparse
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from leakhunt._internal.model.recording import (
    FORMAT,
    Frame,
    History,
    Levels,
    Manifest,
    Recording,
    Run,
    Site,
    Survivors,
)
from leakhunt._internal.model.result import Finding, Result, RunResult
from leakhunt._internal.report.html import render_html

OPENING_BUDGET_SECONDS = 2.0
ITERATIONS = 100_000
CHECKPOINTS = 200
PYTHON_FRAMES, NATIVE_FRAMES = 1000, 4000
STAGES = ("preprocess", "infer", "postprocess")
# The flamegraph's labels are set a frame after its boxes, and are painted in the next.
AFTER_PAINT = """() => new Promise((done) => requestAnimationFrame(() =>
    requestAnimationFrame(() => setTimeout(() => done(performance.now() / 1000)))))"""


def distinct_stacks(count: int, chance: random.Random) -> list[tuple[int, ...]]:
    """Each branches off an earlier one, as real stacks do, and is 10 to 40 frames deep."""
    stacks: list[tuple[int, ...]] = []
    seen: set[tuple[int, ...]] = set()
    while len(stacks) < count:
        depth = chance.randint(10, 40)
        stack = chance.choice(stacks)[: chance.randrange(depth)] if stacks else ()
        while len(stack) < depth:
            native = PYTHON_FRAMES + chance.randrange(NATIVE_FRAMES)
            stack += (chance.randrange(PYTHON_FRAMES) if len(stack) < 8 else native,)
        if stack not in seen:
            seen.add(stack)
            stacks.append(stack)
    return stacks


def large_run(stack_count: int) -> tuple[Run, Result]:
    """Every stack is part of one leak, so the view that the page opens on has them all."""
    chance = random.Random(0)
    frames = [
        Frame(f"handler_{n}", f"/app/module_{n % 50}.py", n + 1, own=n % 4 == 0)
        for n in range(PYTHON_FRAMES)
    ] + [
        Frame(f"engine::Kernel{n}::Compute(engine::Context*)", library=f"libengine{n % 20}.so")
        for n in range(NATIVE_FRAMES)
    ]
    sites = []
    for number, stack in enumerate(distinct_stacks(stack_count, chance)):
        born, size = sorted(chance.sample(range(ITERATIONS), 4)), chance.randrange(16, 4096)
        levels = Levels([CHECKPOINTS], [4 * size], [4], [4 * size], [born[-1]])
        survivors = Survivors(born, [size] * 4, [1] * 4, [0] * 4)
        site = Site(number, "native", chance.choice(STAGES), list(stack), levels, survivors)
        site.live_at_peak, site.threads = 4 * size, {f"worker-{number % 8}": 4}
        sites.append(site)
    leaked = sum(site.live_at_peak for site in sites)
    shares = [index / CHECKPOINTS for index in range(CHECKPOINTS + 1)]
    live, zeros = [round(leaked * share) for share in shares], [0] * len(shares)
    history = History(
        iteration=[round(ITERATIONS * share) for share in shares],
        seconds=shares,
        cpu_seconds=shares,
        rss=live,
        rss_anonymous=live,
        pymalloc_pools=zeros,
        mappings_resident=zeros,
        stacks_resident=zeros,
        allocator_held=live,
        stage_seconds=dict.fromkeys(STAGES, shares),
        class_bytes={0: live},
    )
    rate = leaked / ITERATIONS
    finding = Finding(
        kind="native",
        per_iteration=rate,
        interval=(rate, rate),
        per_hour=leaked * 3600,
        stage=None,
        stack=[frames[index] for index in sites[0].stack],
        sites=[site.id for site in sites],
    )
    judged = RunResult(
        allocator="system",
        pid=1,
        status="completed",
        iterations=ITERATIONS,
        verdict="leak",
        peak_rss=leaked,
        findings=[finding],
    )
    recording = Recording("system", 1, history=history, frames=frames, sites=sites)
    run = Run(Manifest(FORMAT, "", "benchmark", ""), [recording])
    return run, Result(format=1, verdict="leak", scenario="benchmark", runs=[judged])


def time_page(browser: Browser, path: Path) -> dict[str, float]:
    """In a fresh context, so that no script is already compiled."""
    with browser.new_context(offline=True, viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.goto(path.as_uri())
        seconds = {"open": page.evaluate(AFTER_PAINT)}
        if page.locator("#flame g").count() < 2:
            sys.exit("The page drew no flamegraph.")
        actions: dict[str, Callable[[], None]] = {
            "search": lambda: page.fill("#search", "Kernel12"),
            "invert": lambda: page.check("#invert"),
            "change view": lambda: page.check("[name=view][value=end]"),
        }
        for name, action in actions.items():
            started = time.perf_counter()
            action()
            page.evaluate(AFTER_PAINT)
            seconds[name] = time.perf_counter() - started
        return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description="Times the HTML report of a very large run.")
    parser.add_argument("--stacks", type=int, default=50_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        sys.exit("This needs chromium on PATH. On Debian: apt-get install chromium.")
    run, result = large_run(options.stacks)
    started = time.perf_counter()
    content = render_html(run, result).encode()
    written_in = time.perf_counter() - started
    print(f"{options.stacks:,} stacks: {len(content) / 1e6:.1f} MB, written in {written_in:.2f} s")
    timings = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "report.html")
        path.write_bytes(content)
        browser = playwright.chromium.launch(executable_path=chromium)
        for _ in range(options.repeats):
            for name, seconds in time_page(browser, path).items():
                timings[name].append(seconds)
    for name, each in timings.items():
        print(f"{name:<12} {statistics.median(each):.2f} s  ({min(each):.2f} to {max(each):.2f})")
    return int(statistics.median(timings["open"]) > OPENING_BUDGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
