"""The search for a trigger, against simulated servers whose faults are known."""

import heapq
import random
from pathlib import Path

import numpy as np
import pytest

from leakhunt._internal.judge.triggers.likeness import describe_likeness
from leakhunt._internal.judge.triggers.search import Search
from leakhunt._internal.judge.triggers.trials import SearchEndedError, Trial
from leakhunt._internal.judge.triggers.wording import describe_trigger
from leakhunt._internal.model.traffic import Input, InputFile, Sent, Source

ROUTES = ("POST /embed", "POST /classify", "POST /rerank")
FILE = InputFile(Path("traffic.jsonl"), "", "requests", "line")
BLOCK_BYTES = 3000
SEEDS = range(8)


class Server:
    """Calls `serve(server, line)` for each request, on a clock of its own. True is a failure."""

    def __init__(self, serve, seed, per_second=200, budget_seconds=60, tick=None, longest_life=0):
        self.longest_life = longest_life
        self.concurrency, self.random = 4, random.Random(seed)
        self.now = self.count = 0
        self.previous = self.overlaps = None
        self.blocks = {}
        self._serve, self._tick, self._budget = serve, tick, budget_seconds
        self._latency = self.concurrency / per_second
        self._level = self._ticks = 0

    @property
    def seconds_left(self):
        return self._budget - self.now

    def keep(self, key=None, after_seconds=0.0):
        self.blocks[object() if key is None else key] = self._moment + after_seconds

    def watch_all_sizes(self):
        pass

    def _serve_all(self, inputs, is_in_turn, pause_seconds):
        sent = []
        free = [self.now] * (1 if is_in_turn else self.concurrency)
        for number in inputs:
            start = heapq.heappop(free)
            end = start + self._latency * self.random.uniform(0.5, 1.5)
            self._moment, self.overlaps = (
                self.random.uniform(start, end),
                max(free, default=0) > start,
            )
            self.count += 1
            failure = "500 Internal Server Error" if self._serve(self, number + 1) is True else None
            self.previous = number + 1
            sent.append(Sent(number, int(start * 1e9), int(end * 1e9), failure))
            heapq.heappush(free, end + (pause_seconds if failure and is_in_turn else 1e-4))
        self.now = max(free) + pause_seconds
        return sent

    def send(self, inputs, is_in_turn, pause_seconds, later):
        began, sent = self.now, self._serve_all(inputs, is_in_turn, pause_seconds)
        ended = self.now
        born = sum(began <= each < ended for each in self.blocks.values())
        self._serve_all(later, False, 0)
        while self._tick and self._ticks * self._tick < self.now:
            self.blocks[object()] = self._ticks * self._tick
            self._ticks += 1
        if self.seconds_left < 0:
            raise SearchEndedError("ran out of time")
        live = [each for each in self.blocks.values() if each < self.now]
        births = np.sort([int(each * 1e9) for each in live if began <= each < ended]).astype(
            np.int64
        )
        gain, self._level = len(live) - self._level, len(live)
        gain = len(births) if later else gain
        return Trial(sent, births, len(births), gain, gain * BLOCK_BYTES, born - len(births))


def search(serve, seed, lines=180, routes=ROUTES, **settings):
    inputs = [
        Input(route=routes[at % len(routes)], source=Source(FILE, at + 1)) for at in range(lines)
    ]
    server = Server(serve, seed, **settings)
    found = Search(server, [each.route for each in inputs], 3000).run()
    return found.basis and describe_trigger(found, inputs, "native", 1.0, str.isalpha)


def lines_of(trigger):
    return [each.line for each in trigger.inputs]


def leaking(guilty, chance=1.0, after_seconds=0.0):
    def serve(server, line):
        if line in guilty and server.random.random() < chance:
            server.keep(after_seconds=after_seconds)

    return serve


@pytest.mark.parametrize("seed", SEEDS)
def test_three_lines_of_one_route_are_named(seed):
    trigger = search(leaking({30, 90, 150}), seed)
    assert trigger.text == (
        "Only POST /rerank leaks: 3 of its 60 inputs, lines 30, 90 and 150, 2.93 KiB each."
    )
    assert (trigger.routes, trigger.on_failure, trigger.is_complete) == ([ROUTES[2]], False, True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("routes", [ROUTES, ROUTES[:1]])
def test_three_lines_in_a_thousand_take_under_a_minute_at_200_a_second(seed, routes):
    guilty = sorted(random.Random(seed).sample(range(1, 1001), 3))
    trigger = search(leaking(guilty), seed, 1000, routes)
    assert (lines_of(trigger), trigger.is_complete) == (guilty, True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("guilty", "chance", "after_seconds"),
    [
        ({7}, 1, 0),
        (set(range(1, 180, 6)), 1, 0),
        ({*range(1, 181, 3), 30}, 1, 0),
        ({30, 90, 150}, 0.5, 0),
        ({30, 90, 150}, 1, 0.015),
        ({30, 90, 150}, 1, 0.4),
        (set(range(3, 180, 12)), 1, 0.1),
    ],
)
def test_the_guilty_lines_are_named_and_no_others(seed, guilty, chance, after_seconds):
    trigger = search(leaking(guilty, chance, after_seconds), seed, budget_seconds=120)
    assert set(lines_of(trigger)) <= guilty
    assert len(trigger.inputs) >= len(guilty) - (chance < 1)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("chance", [1, 0.3, 0.02])
@pytest.mark.parametrize("routes", [ROUTES[:1], ROUTES])
def test_a_route_that_leaks_for_any_input_names_no_line(seed, chance, routes):
    guilty = [line for line in range(1, 181) if ROUTES[(line - 1) % 3] in routes]
    trigger = search(leaking(set(guilty), chance), seed, budget_seconds=300)
    assert (trigger.routes, trigger.inputs, trigger.is_complete) == (list(routes), [], True)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_count_that_falls_in_step_with_the_file_blames_no_line(seed):
    trigger = search(lambda it, _: it.count % 90 or it.keep(), seed, routes=ROUTES[:1])
    assert (trigger.inputs, trigger.is_complete) == ([], True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("leaks_on_failure", [True, False])
def test_whether_only_failures_leak_is_told_where_any_input_may_fail(seed, leaks_on_failure):
    def serve(server, _):
        has_failed = server.random.random() < 0.05
        if has_failed if leaks_on_failure else server.random.random() < 0.05:
            server.keep()
        return has_failed

    trigger = search(serve, seed, 1, ["GET /"])
    assert (trigger.routes, trigger.on_failure) == (["GET /"], leaks_on_failure)


@pytest.mark.parametrize("seed", SEEDS)
def test_results_that_are_kept_only_for_a_while_blame_nobody(seed):
    def serve(server, line):
        server.keep(key=server.count % 40)
        leaking({30, 90})(server, line)

    assert lines_of(search(serve, seed)) == [30, 90]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("capacity", [1, 4, 100])
def test_a_cache_that_holds_the_leaked_block_for_a_while_blames_no_later_input(seed, capacity):
    guilty_counts = set()

    def serve(server, line):
        server.keep(key=server.count)
        if line in (30, 90):
            guilty_counts.add(server.count)
        if (oldest := server.count - capacity) not in guilty_counts:
            server.blocks.pop(oldest, None)

    trigger = search(serve, seed, longest_life=capacity)
    assert (lines_of(trigger), trigger.is_complete) == ([30, 90], True)


def after_another(first, second):
    return lambda it, line: (it.previous, line) == (first, second) and it.keep()


def opening_and_closing(server, line):
    if line % 3 == 1:
        server.keep(key=(line, server.count))
    elif line % 3 == 2 and line != 50:
        server.blocks.pop((line - 1, server.count - 1), None)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("serve", "routes", "basis", "words"),
    [
        (after_another(29, 30), ROUTES, "combination", "POST /classify and POST /rerank follow"),
        (after_another(29, 30), ROUTES[:1], "combination", "different requests to POST /embed"),
        (opening_and_closing, ROUTES, "combination", "others release"),
        (
            lambda it, line: line % 3 == 0 and it.overlaps and it.keep(),
            ROUTES,
            "overlap",
            "/rerank",
        ),
    ],
)
def test_a_sequence_or_an_overlap_names_no_input(seed, serve, routes, basis, words):
    trigger = search(serve, seed, routes=routes, budget_seconds=120)
    assert (trigger.basis, trigger.inputs) == (basis, [])
    assert trigger.text.startswith("No single input explains it")
    assert words in trigger.text


@pytest.mark.parametrize("tick", [0.01, 0.5])
def test_a_leak_on_a_timer_is_put_down_to_no_request(tick):
    trigger = search(lambda *_: None, 0, tick=tick)
    assert (trigger.basis, trigger.routes) == ("no-request", [])


def test_a_timer_that_is_a_small_part_of_the_leak_is_not_called_all_of_it():
    assert "hides which requests" in search(leaking(set(range(1, 60))), 0, tick=0.2).text


def test_a_leak_that_does_not_come_again_has_no_trigger():
    assert search(lambda *_: None, 0) is None


@pytest.mark.parametrize("budget_seconds", range(1, 40, 3))
def test_a_search_that_is_cut_short_claims_no_more_than_it_has_shown(budget_seconds):
    guilty = set(range(3, 180, 9))
    if trigger := search(leaking(guilty), 0, per_second=40, budget_seconds=budget_seconds):
        assert set(lines_of(trigger)) <= guilty
        assert trigger.routes == [ROUTES[2]]
        assert trigger.is_complete == ("Only" in trigger.text) != ("ran out" in trigger.text)


def body(text):
    return Input(body=text.encode())


@pytest.mark.parametrize(
    ("guilty", "innocent", "sentence"),
    [
        ([body("a" * 900)] * 3, [body("a"), body("a" * 90)], "They are the three longest."),
        ([body("")], [body("abc")], "It is the shortest."),
        ([Input(headers={"X-Trace": "1"})], [Input()], "Only it has the X-Trace header."),
        (
            [Input(query="a=1")] * 2,
            [Input(query="a=1&top=2")],
            "Only they lack the query parameter top.",
        ),
        (
            [
                body('{"id": 1, "opt": {"lang": "secret"}}'),
                body('{"id": 3, "opt": {"lang": "secret", "a": 1}}'),
            ],
            [body('{"id": 2, "opt": {"lang": "en"}}')],
            "Only they have a certain value of the field opt.lang.",
        ),
        (
            [body('{"k": 9}'), body('{"k": 8}')],
            [body(f'{{"k": {k}}}') for k in range(3)],
            "They have the highest values of the field k.",
        ),
        ([body('{"k": 9}')], [body('{"k": 3}'), body('{"k": 4}')], None),
        ([body('{"ann@example.org": 1}')], [body('{"bob@example.org": 1}')], None),
        ([body("abc")], [body("ab"), body("abcd")], None),
    ],
)
def test_what_the_guilty_inputs_share_is_said_without_a_value(guilty, innocent, sentence):
    assert describe_likeness(guilty, innocent, str.isalpha) == sentence
