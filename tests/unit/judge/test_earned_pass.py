"""What a pass needs: totals that balance, a long enough silence, and work that was covered."""

import numpy as np
import pytest
from msgspec.structs import replace
from scripted import (
    SIZE_CLASS,
    Blocks,
    leak,
    look_at,
    record,
    replaced_buffer,
    ring,
    sawtooth,
    vocabulary,
)

from leakhunt._internal.judge.gate.gate import Budgets, GateStopper, apply_gate
from leakhunt._internal.judge.stopping import Stopper
from leakhunt._internal.model.recording import Failures, Frame, Inspection, Manifest, Run, Work
from leakhunt._internal.report.exports.ci import render_junit
from leakhunt._internal.report.text import limit_text
from leakhunt._internal.verdict.process import judge
from leakhunt._internal.verdict.run import judge_run

N = 12_000
MB = 10**6
FIRST_LOOK = 3000
PASSES = ("clean", "bounded")


def soak_until_decided(*sites, seed=0, most_looks=11):
    """Judge at each look, as a soak with no length does. Return the last verdict's run."""
    stopper = Stopper()
    for length in (FIRST_LOOK * 1.4 ** np.arange(most_looks)).astype(int):
        run = judge(record(int(length), *sites, seed=seed, is_open_ended=True))
        if look_at(stopper, run):
            break
    return run


def gated(recording, **budgets):
    result = judge_run(Run(Manifest(1, "", "app.py", ""), [recording]))
    result.gate = apply_gate(result, Budgets(**budgets))
    return result


@pytest.mark.parametrize("size", [48, 10 * MB])
def test_no_leak_passes_that_struck_twice_before_the_first_look(size):
    verdicts = []
    for seed in range(60):
        generator = np.random.default_rng(seed)
        born = np.cumsum(generator.exponential(FIRST_LOOK / generator.uniform(1, 6), 300)).round()
        if born[1] < FIRST_LOOK:
            verdicts.append(soak_until_decided(Blocks(born, size=size), seed=seed).verdict)
    assert len(verdicts) > 40
    assert set(verdicts).isdisjoint(PASSES)
    assert verdicts.count("leak") > 0.9 * len(verdicts)


def test_one_late_step_is_cleared_after_three_times_the_wait_for_it():
    run = soak_until_decided(Blocks([2000], size=30 * MB))
    assert run.verdict == "bounded"
    assert 8000 <= run.iterations < 1.4 * 8000
    assert run.rarest_visible_every_iterations == (run.iterations - 2000) / 3


def test_a_few_losses_on_different_lines_are_added_up():
    lines = [Blocks([at], size=40_000) for at in (700, 1900, 2600)]
    assert judge(record(3000, *lines, is_open_ended=True)).verdict == "inconclusive"


def test_a_few_small_stragglers_hold_only_a_young_run():
    def verdict(length):
        stragglers = Blocks([length // 5, length // 2], size=1000)
        return judge(record(length, stragglers, is_open_ended=True)).verdict

    assert (verdict(20_000), verdict(100_000)) == ("inconclusive", "clean")


def test_a_doubling_buffer_never_seems_to_have_stopped():
    steps = 100 * 2 ** np.arange(12)
    for length in range(3300, 13_000, 700):
        run = judge(record(length, replaced_buffer(steps, 500 * steps), is_open_ended=True))
        assert run.verdict not in PASSES


def scattered(length, lines=30, every=50):
    generator = np.random.default_rng(2)
    born = np.flatnonzero(generator.random(length) < 1 / every)
    line, size = generator.integers(lines, size=len(born)), 2 ** generator.uniform(4, 16, len(born))
    sites = [Blocks(born[line == at], size=size[line == at].round()) for at in range(lines)]
    recording = record(length, *sites)
    for number, site in enumerate(recording.sites):  # each line's blocks are of its own size class
        site.survivors.size_class = [10 + number] * len(site.survivors.size_class)
        at = np.array(recording.history.iteration)
        recording.history.class_blocks[10 + number] = (
            sites[number].live(np.ones(len(sites[number].born)), at)[at].tolist()
        )
        recording.history.class_bytes[10 + number] = (
            sites[number].live(sites[number].size, at)[at].tolist()
        )
    del recording.history.class_blocks[4], recording.history.class_bytes[4]
    return recording, size.sum() / length


@pytest.mark.parametrize("length", [7000, 25_000, 100_000])
def test_all_of_a_leak_from_many_lines_is_found_at_any_length(length):
    recording, rate = scattered(length)
    run = judge(recording)
    assert sum(each.per_iteration for each in run.findings) == pytest.approx(rate, rel=0.3)
    assert gated(recording, leak_bytes_per_iteration=rate / 2).gate.exit_status != 0


def test_a_total_that_rises_with_no_stack_withholds_the_pass():
    recording, _ = scattered(7000)
    recording.sites.clear()
    assert judge(recording).verdict not in PASSES


def test_the_bound_holds_in_19_runs_of_20():
    wrong = 0
    for seed in range(150):
        generator = np.random.default_rng(seed)
        every, size = N / generator.uniform(0.3, 12), int(2 ** generator.uniform(4, 24))
        born = np.cumsum(generator.exponential(every, 60)).round()
        run = judge(record(N, Blocks(born, size=size), sawtooth(N, 700), seed=seed))
        if run.verdict in PASSES:
            is_rarer = every > run.rarest_visible_every_iterations
            wrong += not is_rarer and size / every > run.smallest_visible_per_iteration
    assert wrong <= 0.05 * 150


def test_a_pass_says_what_it_proved():
    work = Work(done=4200, inputs=300, cycle=300)
    result = gated(record(4200, work=work, counted_by="own-requests", notes=["It was slow."]))
    assert result.runs[0].summary == (
        "No leak in 4,200 requests: any that was missed adds at most 0.012 B a request, or "
        "1,015 KiB a day at this pace. A "
        "leak rarer than 1 request in 1,330 could have been missed. All 300 inputs were sent."
    )
    assert result.runs[0].summary in render_junit(result)
    assert "It was slow." in render_junit(result)


@pytest.mark.parametrize(
    ("work", "rule"),
    [
        (Work(done=N, inputs=20_000, cycle=20_000), "inputs"),
        (Work(done=N, failures=[Failures(2, last=9000)]), "failures"),
        (Work(done=N, failures=[Failures(2, last=3)]), "no-growth"),
        (Work(done=N, failures=[Failures(40)]), "no-growth"),
        (Work(done=N, failures=[Failures(400, "422"), Failures(1, "400", 700)]), "failures"),
        (Work(done=N, concurrency=64, most_in_flight=32), "concurrency"),
    ],
)
def test_work_that_was_not_covered_is_named(work, rule):
    assert judge(record(N, work=work)).opinions[0].rule == rule


def test_growth_from_the_first_inputs_has_not_stopped_until_they_are_sent_again():
    first_inputs = Blocks(np.arange(2000), size=3000)
    work = Work(done=N, inputs=11_000, cycle=11_000)
    assert judge(record(N, first_inputs, work=work)).verdict == "inconclusive"
    assert judge(record(N, first_inputs, work=replace(work, cycle=9000))).verdict == "bounded"


def test_growth_that_comes_again_with_the_same_inputs_is_a_leak():
    born = np.flatnonzero(np.arange(N) % 5000 >= 4500)
    run = judge(record(N, Blocks(born, size=3000), work=Work(done=N, inputs=5000, cycle=5000)))
    assert [each.per_iteration for each in run.findings] == [pytest.approx(300)]
    assert judge(record(N, Blocks(born, size=3000))).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("busy", "allocations_each", "heartbeat", "verdict"),
    [
        (10_000, 200, 0, "leak"),
        (10_000, 200, 5, "leak"),
        (3000, 200, 5, "inconclusive"),
        (10_000, 2, 0, "inconclusive"),
        (3000, 2, 0.1, "bounded"),
    ],
    ids=["idle", "a heartbeat", "little work", "only loading", "light work after loading"],
)
def test_growth_that_stops_with_the_work_has_not_stopped(
    busy, allocations_each, heartbeat, verdict
):
    recording = record(16_000, leak(busy, size=700), counted_by="clock", mode="command")
    at = np.array(recording.history.iteration)
    recording.history.cpu_seconds = (at / 10**6).tolist()
    made = allocations_each * np.minimum(at, busy) + heartbeat * at
    recording.history.allocations = made.astype(int).tolist()
    run = judge(recording)
    assert run.verdict == verdict
    assert [each.per_iteration for each in run.findings] == [pytest.approx(700, rel=0.05)] * (
        verdict == "leak"
    )


def test_the_headline_is_what_matters_most_decided_or_not():
    memo = vocabulary(N, 2 * N, np.random.default_rng(0), size=1000)
    run = judge(record(N, leak(N, every=300, size=16), memo))
    assert run.verdict == "leak"
    assert run.summary.startswith("8.99 MiB")
    assert "at app.py:2 is still growing, but more slowly. Beside that, it leaks" in run.summary
    stopper = Stopper()
    assert [look_at(stopper, run), look_at(stopper, run)] == [None, None]


def held_by(name, examined):
    return Inspection(examined=examined, reachable=examined, owners=examined, holder=[name])


def test_a_leaking_container_takes_its_own_table_with_it():
    steps = np.array([700, 2800, 7000])
    recording = record(N, leak(N), replaced_buffer(steps, 100 * steps))
    recording.sites[1].stack = recording.sites[0].stack
    run = judge(recording)
    assert (len(run.findings), run.levelled, run.undecided) == (1, [], [])


def test_a_thin_part_of_an_undecided_memo_is_no_leak_of_its_own():
    memo = vocabulary(N, 2 * N, np.random.default_rng(0), size=1000)
    recording = record(N, leak(N, every=300, size=16), memo)
    for site in recording.sites:
        site.inspection = held_by("app.MEMO (dict)", 40)
    run = judge(recording)
    assert run.verdict == "inconclusive"
    assert "kept by app.MEMO" in run.advice


def test_untouched_memory_is_not_given_as_room_to_leave():
    recording = record(N, Blocks([2000], size=1000 * MB))
    for column in (recording.history.rss, recording.history.rss_anonymous):
        column[:] = [column[0] + MB * (each > column[0]) for each in column]
    (growth,) = judge(recording).levelled
    assert growth.amount == pytest.approx(MB, rel=0.1)


def test_the_limit_that_is_reached_first_stands_beside_its_leak():
    recording = record(N, leak(N, size=5 * MB), leak(N, every=100), memory_limit=10**15)
    recording.sites[1].kind, recording.descriptor_limit = "fd", 1024
    recording.sites[1].survivors.amount = [1] * (N // 100)
    recording.sites[1].survivors.size_class = [418] * (N // 100)
    recording.history.class_blocks[418] = [at // 100 for at in recording.history.iteration]
    run = judge(recording)
    memory, descriptors = run.findings
    assert run.seconds_to_limit == descriptors.seconds_to_limit == pytest.approx(90.4, rel=0.02)
    assert limit_text(run, memory) is None
    assert limit_text(run, descriptors).startswith("1,024 descriptors would be reached in")


@pytest.mark.parametrize(
    ("budgets", "limit", "status"),
    [
        ({}, 1000 * MB, 0),
        ({}, 200 * MB, 1),
        ({"peak_rss_bytes": 400 * MB}, 1000 * MB, 0),
        ({"steady_rss_bytes": 200 * MB}, 1000 * MB, 1),
    ],
)
def test_a_cache_fails_a_gate_only_if_its_full_size_does(budgets, limit, status):
    result = judge_run(Run(Manifest(1, "", "", ""), [record(N, ring(N, 3000), memory_limit=limit)]))
    (growth,) = result.runs[0].levelled
    growth.full_amount = 300 * MB
    assert apply_gate(result, Budgets(**budgets)).exit_status == status


def test_a_model_that_is_loaded_late_is_no_part_of_a_scattered_leak():
    born = np.arange(0, N, 100)
    lines = [Blocks(born[line::30], size=1000) for line in range(30)]
    (finding,) = judge(record(N, Blocks([1000], size=30 * MB), *lines)).findings
    assert finding.place.line > 1
    assert finding.per_iteration == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize("early", [[60], range(30)], ids=["a stray", "a warm-up"])
def test_the_quiet_before_a_late_leak_is_no_part_of_its_rate(early):
    (finding,) = judge(record(1300, Blocks([*early, *range(850, 1300)], size=2000))).findings
    assert finding.per_iteration == pytest.approx(2000, rel=0.05)


@pytest.mark.parametrize("size", [200, 20_000])
@pytest.mark.parametrize(
    "leaking_inputs",
    [range(340, 400), range(120), range(200, 400), {*range(100, 220), *range(0, 400, 20)}],
    ids=["the last", "the first", "half", "over a trickle"],
)
def test_a_leak_that_comes_and_goes_is_not_judged_by_one_burst_or_pause(leaking_inputs, size):
    true_rate, rates = size * len(leaking_inputs) / 400, []
    for length in range(830, 2600, 65):
        born = [at for at in range(length) if at % 400 in leaking_inputs]
        run = judge(record(length, Blocks(born, size=size), is_open_ended=True))
        assert run.verdict in ("leak", "inconclusive"), length
        rates += [each.per_iteration for each in run.findings]
    assert true_rate / 2 < min(rates) <= max(rates) < 2 * true_rate


def thinly_scattered(length, strikes, **facts):
    """Each strike is on a line of its own, and every other line is sampled one time in two."""
    born = np.linspace(length / 10, length - 10, strikes).round() + np.arange(strikes) ** 2 % 9
    born[1::2] -= length // strikes // 3
    recording = record(length, *(Blocks([each], size=200) for each in born), **facts)
    for site in recording.sites[::2]:
        site.survivors.weight[0] = 2
    return recording


def test_a_scattered_leak_that_is_short_of_proof_holds_a_young_run():
    assert judge(thinly_scattered(3000, 12, is_open_ended=True)).verdict == "inconclusive"
    assert judge(thinly_scattered(3000, 4, is_open_ended=True)).verdict == "clean"
    assert judge(thinly_scattered(100_000, 12, is_open_ended=True)).verdict == "clean"
    assert judge(thinly_scattered(3000, 12)).verdict == "clean"


def test_a_fall_in_one_size_class_does_not_end_the_wait_for_a_scattered_leak():
    recording = thinly_scattered(3000, 12, is_open_ended=True)
    history, other = recording.history, SIZE_CLASS + 10
    history.class_blocks[other] = [1000 if at < 1500 else 1 for at in history.iteration]
    history.class_bytes[other] = [200 * each for each in history.class_blocks[other]]
    recording.sites[3].survivors.size_class[0] = other
    assert judge(recording).verdict == "inconclusive"


@pytest.mark.parametrize(
    "bystander",
    [Blocks(np.arange(500, 1500, 70), size=500), Blocks([N - 1], size=20_000)],
    ids=["filled early", "of the last iteration"],
)
def test_a_scattered_leak_is_not_shown_at_a_larger_bystander(bystander):
    born = np.arange(0, N, 100)
    lines = [Blocks(born[line::30], size=1000) for line in range(30)]
    recording = record(N, bystander, *lines)
    recording.sites[0].stage = "preprocess"
    (finding,) = judge(recording).findings
    assert finding.place.line > 1
    assert finding.stage == recording.sites[1].stage != "preprocess"


@pytest.mark.parametrize("is_gate", [False, True])
def test_a_leak_with_no_stack_is_given_time_to_be_sampled(is_gate):
    recording = record(N, leak(N, every=100, size=3000), is_open_ended=True)
    recording.sites.clear()
    run, stopper = judge(recording), GateStopper(Budgets()) if is_gate else Stopper()
    assert run.verdict == "leak"
    assert [bool(look_at(stopper, run, each)) for each in (10, 14, 70, 98)] == [0, 0, 0, 1]


def test_a_weak_pass_is_given_twice_the_length():
    def look(stopper, length):
        recording = record(length, Blocks([length // 4 * 3], size=40_000), is_open_ended=True)
        recording.sites.clear()
        return look_at(stopper, judge(recording))

    stopper = Stopper()
    assert [bool(look(stopper, length)) for length in (500, 700, 1000)] == [False, False, True]


def test_the_counters_convict_a_rare_loss_that_few_samples_caught():
    (finding,) = judge(record(N, leak(N, every=100, size=20_000, period=12))).findings
    assert finding.place.line == 1
    assert finding.per_iteration == pytest.approx(200, rel=0.05)


def test_a_pool_that_doubles_is_one_leak_whichever_stack_extends_it():
    steps = 700 * 2 ** np.arange(5)
    sites = [Blocks(each, size=100 * each) for each in (steps[[0, 1, 3, 4]], steps[[2]])]
    recording = record(N, *sites)
    recording.sites[1].stack = recording.sites[0].stack
    assert len(judge(recording).findings) == 1


def test_an_arena_that_kept_objects_borrow_from_neither_hides_them_nor_counts_again():
    recording = record(N, leak(N, size=100), Blocks([4000, 8500], size=np.array([4, 8]) * MB))
    objects, arena = recording.sites
    objects.inspection = replace(held_by("app.KEPT (list)", 40), arena_bytes=900, arena_sites=[1])
    arena.inspection = held_by("app.KEPT (list)", 2)
    run = judge(recording)
    assert ([round(each.per_iteration) for each in run.findings], run.undecided) == ([1000], [])


def test_the_exact_total_corrects_a_rate_that_a_few_large_samples_decide():
    born = np.arange(0, N, 10)
    size = (2 ** np.random.default_rng(0).uniform(4, 16, len(born))).round()
    late_rate = size[born >= N / 2].sum() / (N / 2)
    for seed in range(20):
        (finding,) = judge(record(N, Blocks(born, size=size, period=6), seed=seed)).findings
        assert finding.per_iteration == pytest.approx(late_rate, rel=0.12)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("length", [N, N * 11 // 10, N * 3 // 2])
@pytest.mark.parametrize("lines", [range(5), range(N // 10), range(N - 5, N)])
def test_leaking_inputs_do_not_pass_wherever_they_are_in_a_long_file(lines, length, workers):
    born = [at for at in range(length) if at % N in lines]
    work = Work(done=length, inputs=N, cycle=N)
    run = judge(record(length, Blocks(born, size=20_000), work=work, workers=workers))
    assert run.verdict not in PASSES


def test_a_leak_that_a_librarys_thread_shares_is_shown_at_the_users_line():
    born = np.sort(np.random.default_rng(0).choice(N, 24, replace=False))
    recording = record(N, Blocks(born[::2], size=9000), Blocks(born[1::2], size=7000))
    recording.frames[0] = Frame("worker", library="libgomp.so")
    recording.frames.append(Frame("grow", library="libblas.so"))
    for site in recording.sites:
        site.stack.append(2)
    (finding,) = judge(recording).findings
    assert (finding.place.line, len(finding.sites)) == (2, 2)


def test_a_worker_advises_a_length_in_all_the_services_requests():
    def advised(all_requests):
        late = leak(3000, start=2900, size=5000)
        recording = record(3000, late, counted_by="own-requests", work=Work(done=all_requests))
        return judge(recording).settle_iterations

    assert advised(12_000) == pytest.approx(4 * advised(3000), rel=0.1)
