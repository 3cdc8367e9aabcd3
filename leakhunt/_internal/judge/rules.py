"""Gives a process its verdict: each rule may add an opinion, and `decide` weighs them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import get_args

import numpy as np

from ..model.axis import axis_of
from ..model.domains import DOMAINS, is_bytes
from ..model.recording import Recording
from ..model.result import Figure, Finding, Growth, Opinion, RunResult, Verdict
from ..model.units import format_amount, format_size
from .advice import holder_name, where
from .coverage import covered_text, find_gaps
from .findings import gravity
from .garbage import GARBAGE_ADVICE
from .plateaus import length_to_settle
from .proof import bound_text, length_text, rarity_text
from .thresholds import Findings, Quiet, Rss, Workers
from .tree.commands import Tree
from .tree.roster import is_chosen, least_iterations
from .watched import summarise_watch

# An opinion about either of these says that a leak could have gone unseen, whatever else was found.
# More work may mend the first, but never the second.
_COVERAGE, _SIGHT = "coverage", "sight"


@dataclass(frozen=True)
class Evidence:
    recording: Recording
    run: RunResult  # all that was measured and found, with no verdict yet
    tree: Tree | None
    unread_heap: tuple[str, str] | None = None  # as a runtime names it, with the remedy


def _blind_spot(rule: str, text: str, advice: str, *figures: Figure) -> Opinion:
    return Opinion(rule, _SIGHT, "inconclusive", text, advice, list(figures))


def _growth_text(growth: Growth) -> str:
    return f"{format_amount(growth.kind, growth.amount)}{where(growth)} {growth.reason}."


def is_led_by_leak(run: RunResult) -> bool:
    """Say whether a leak matters more than any growth that is still undecided."""
    return bool(run.findings) and gravity(run.findings[0]) >= max(
        map(gravity, run.undecided), default=0
    )


def _advise_on_undecided(recording: Recording, run: RunResult) -> str:
    held = f"It is kept by {holder_name(top)}. " if (top := run.undecided[0]).holder else ""
    if top.opinions and top.opinions[0].rule == "uncollected":
        when = (
            "Python's next full garbage collection will free it, but that may not come for a long "
            "time."
        )
        return f"{when} {GARBAGE_ADVICE}"
    if recording.is_monitored:
        return (
            f"{held}Leave the monitor on.{' `leakhunt inspect` says what holds it.' * (not held)}"
        )
    verb = "Attach" if recording.is_live_service else "Soak"
    return f"{held}{verb} for {axis_of(run).length(length_to_settle(run))} to settle it."


def _rate_and_place(leak: Finding) -> str:
    axis = axis_of(leak)
    if not is_bytes(leak.kind):
        return axis.rate(leak.kind, leak.per_iteration) + where(leak)
    amount = axis.amount(leak.kind, leak.per_iteration)
    return f"{amount} of {DOMAINS[leak.kind].name} {axis.period}{where(leak)}"


def _other_leaks_text(findings: list[Finding]) -> str:
    """Count the leaks after the first. Memory is always named, since it is what people came for."""
    top, *others = findings
    text = ""
    if not is_bytes(top.kind) and (memory := [each for each in others if is_bytes(each.kind)]):
        text = f" It also leaks {_rate_and_place(memory[0])}."
        others.remove(memory[0])
    if len(others) == 1:
        return f"{text} There is 1 more leak."
    return f"{text} There are {len(others)} more leaks." if others else text


def _leak(evidence: Evidence) -> Opinion | None:
    run = evidence.run
    if not (findings := run.findings):
        return None
    top, axis = findings[0], axis_of(run)
    count, advice = Figure("leaks found", len(findings)), top.advice
    text = f"{_rate_and_place(top)}."
    if top.native_share > Findings.LEAST_NATIVE_SHARE:
        objects, buffers = (
            axis.amount(top.kind, share * top.per_iteration)
            for share in (1 - top.native_share, top.native_share)
        )
        kept = f"{objects} of Python objects, and {buffers} of native memory that they keep"
        if (1 - top.native_share) * top.per_iteration < 1:
            kept = "native memory that grows inside one Python object"
        text = f"{axis.rate(top.kind, top.per_iteration)}{where(top)}: {kept}."
    if top.cause:
        text += f" The likely cause is {top.cause}."
    text += _other_leaks_text(findings)
    if more_processes := _more_processes(evidence):  # each of them outweighs most leaks
        text = f"{more_processes.text} Beside that, it leaks {text}"
        return Opinion("leak", "growth", "leak", text, more_processes.advice, [count])
    if is_led_by_leak(run):
        return Opinion("leak", "growth", "leak", f"Leaks {text}", advice, [count])
    text = f"{_growth_text(run.undecided[0])} Beside that, it leaks {text}"
    return Opinion(
        "leak", "growth", "leak", text, _advise_on_undecided(evidence.recording, run), [count]
    )


def _fragmentation(evidence: Evidence) -> Opinion | None:
    run = evidence.run
    if not run.fragmentation_bytes or evidence.recording.is_unseen:
        return None
    text = "The" if run.findings else "Nothing leaks, but the"
    text += f" allocator holds {format_size(run.fragmentation_bytes)} that the program has freed."
    advice = " ".join(
        [
            *run.suggestions[:1],
            "To compare allocators and their settings, run again with --allocator all --repeat 3.",
        ]
    )
    gain = Figure("slack gained", run.fragmentation_bytes, Rss.LEAST_FRAGMENTATION_BYTES, "bytes")
    return Opinion("fragmentation", "slack", "fragmentation", text, advice, [gain])


def _out_of_sight(evidence: Evidence) -> Opinion | None:
    """Doubt a process in which no length of run could have shown every leak."""
    recording, run = evidence.recording, evidence.run
    if evidence.unread_heap:
        return _blind_spot("unseen-heap", *evidence.unread_heap)
    if recording.is_unseen:
        advice = recording.unseen_remedy or (
            "Run a build that takes malloc from glibc, or watch it from outside with "
            "`leakhunt attach`."
        )
        return _blind_spot("unseen-heap", "This process's heap could not be measured.", advice)
    if run.mode == "attached" and not run.findings:  # a leak fills freed memory before RSS moves
        return _blind_spot("seen-from-outside", *summarise_watch(recording, run))
    if dropped := recording.late_samples_dropped:
        shown = "A leak showed, and" if run.findings else "No leak showed, but"
        return _blind_spot(
            "full-tables",
            f"{shown} the probe's tables were full, so one could have been missed.",
            "Soak with fewer blocks or mappings live at once, as with a smaller cache or batch.",
            Figure("samples dropped after start-up", dropped),
        )
    replies, requests = recording.replies, evidence.tree and evidence.tree.launch.requests
    if replies and 0 < replies.count <= replies.errors:
        failed = replies.count
    elif requests and requests.sent and requests.have_all_failed:
        failed = requests.sent
    else:
        return None
    text = "Every request failed, so only the handling of errors was tested" + (
        "." if run.findings else ", and it does not leak."
    )
    advice = "Give at least one request that succeeds."
    return _blind_spot("only-errors", text, advice, Figure("requests, all of which failed", failed))


def _uncovered(evidence: Evidence) -> Opinion | None:
    recording, run = evidence.recording, evidence.run
    if run.mode == "attached" or not (gaps := list(find_gaps(recording, run, evidence.tree))):
        return None
    rule, text, advice, _ = gaps[0]
    return Opinion(rule, _COVERAGE, "inconclusive", text, advice, [each.figure for each in gaps])


def _undecided(evidence: Evidence) -> Opinion | None:
    if not (run := evidence.run).undecided:
        return None
    text = f"Too early to say: {_growth_text(run.undecided[0])}"
    return Opinion(
        "undecided", "growth", "inconclusive", text, _advise_on_undecided(evidence.recording, run)
    )


def _more_processes(evidence: Evidence) -> Opinion | None:
    """Doubt a tree whose processes multiply, since each of them alone may be level."""
    recording, tree = evidence.recording, evidence.tree
    # A command that is not driven may be a build, which starts as many jobs as it likes.
    is_driven = tree and (tree.launch.mode == "scenario" or tree.launch.requests)
    if not (tree and is_driven) or recording.pid != tree.recordings[0].pid:
        return None
    launch = tree.launch
    readings = [
        each
        for each in launch.readings
        if each.seconds >= launch.readings[-1].seconds - launch.seconds  # since the work began
    ]
    counts = [each.processes + each.zombies for each in readings]
    # A pool that is started once, or again for each epoch, does not raise the floor twice.
    _, *floors = (int(min(each, default=0)) for each in np.array_split(counts, 4))
    least = Quiet.LEAST_STRIKES if recording.is_open_ended else Workers.LEAST_MULTIPLIED
    if (gain := floors[2] - floors[0]) < least or min(np.diff(floors)) <= 0:
        return None
    zombies = f", of which {count:,} are zombies" if (count := readings[-1].zombies) > 1 else ""
    return Opinion(
        "more-processes",
        _COVERAGE,
        "inconclusive",
        f"Its processes kept multiplying, to {counts[-1]:,}{zombies}.",
        "End and wait for each process that it starts. If they are a pool, soak until it is full.",
        [Figure("processes gained late in the run", gain, least)],
    )


def _none_chosen(evidence: Evidence) -> Opinion | None:
    if not (tree := evidence.tree) or any(is_chosen(tree.launch, it) for it in tree.recordings):
        return None
    names = ", ".join(dict.fromkeys(each.name for each in tree.recordings))
    return Opinion(
        "none-chosen",
        _COVERAGE,
        "inconclusive",
        "No process that --judge names ran for long enough to be judged.",
        f"Give a pattern that matches one of these, or run for longer: {names}.",
    )


def _advise_on_pass(run: RunResult) -> str:
    if garbage := [each for each in run.suggestions if each.endswith(GARBAGE_ADVICE)]:
        return garbage[0]
    if not run.levelled:
        return (
            "If memory still grows in production, soak for longer, with real inputs and some "
            "requests that fail."
        )
    much = format_size(full) if (full := run.levelled[0].full_amount) else "that much"
    advice = (
        f"There is nothing to fix, if you can afford {much}. Leave room for it in the memory limit."
    )
    if full and full > run.levelled[0].amount:
        advice += " To check that the cache frees what it evicts, soak until it is full."
    return advice


def _passed(evidence: Evidence) -> Opinion | None:
    """State what was proved. Any other opinion is graver, so this decides only if there is none."""
    run, axis = evidence.run, axis_of(evidence.run)
    if not (rarest := run.rarest_visible_every_iterations) or run.findings or run.undecided:
        return None
    levelled = f" {_growth_text(run.levelled[0])}" if run.levelled else ""
    text = (
        f"No leak in {length_text(run)}: any that was missed adds {bound_text(run)}.{levelled} "
        f"{rarity_text(run)}"
    )
    figures = [
        axis.figure("length", run.iterations, least_iterations(evidence.recording)),
        axis.figure("longest gap of a leak that would show", rarest),
    ]
    return Opinion(
        "levelled" if run.levelled else "no-growth",
        "growth",
        "bounded" if run.levelled else "clean",
        text + covered_text(evidence.recording.work, run),
        _advise_on_pass(run),
        figures,
    )


# Of the rules that reach the same verdict, the first gives the summary and the advice.
RULES: tuple[Callable[[Evidence], Opinion | None], ...] = (
    _leak,
    _fragmentation,
    _none_chosen,
    _out_of_sight,
    _undecided,
    _uncovered,
    _more_processes,
    _passed,
)


def decide(opinions: Iterable[Opinion]) -> Verdict:
    """Return the gravest conclusion. With no opinion, nothing has been shown."""
    conclusions = {each.conclusion for each in opinions}
    verdicts: tuple[Verdict, ...] = get_args(Verdict)
    return next((each for each in verdicts if each in conclusions), "inconclusive")


def is_blind(run: RunResult) -> bool:
    return any(each.about == _SIGHT for each in run.opinions)


def needs_more_time(run: RunResult) -> bool:
    return any(each.conclusion == "inconclusive" and each.about != _SIGHT for each in run.opinions)


def apply_rules(evidence: Evidence) -> None:
    """Give the run its opinions and its verdict, and the words of the opinion that decided."""
    run = evidence.run
    opinions = [opinion for rule in RULES if (opinion := rule(evidence))]
    run.verdict = decide(opinions)
    run.opinions = sorted(opinions, key=lambda each: each.conclusion != run.verdict)
    run.summary, run.advice = run.opinions[0].text, run.opinions[0].advice
    # A leak that was found stands. With it excused, a gate still cannot vouch for the rest.
    if any(each.about in (_COVERAGE, _SIGHT) for each in opinions):
        run.smallest_visible_per_iteration = run.smallest_visible_per_hour = None
        run.rarest_visible_every_iterations = None
