"""Gives a process its verdict: each rule may add an opinion, and `decide` weighs them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import get_args

import numpy as np

from ..model.axis import axis_of
from ..model.domains import DOMAINS, is_bytes
from ..model.recording import Recording
from ..model.result import Figure, Growth, Opinion, RunResult, Verdict
from ..model.units import format_amount, format_size
from .advice import where
from .thresholds import Idle, Rss, Sensitivity, Workers
from .tree.commands import Tree, allocations_of, is_idle
from .tree.roster import least_iterations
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


def _doubt(rule: str, text: str, advice: str, *figures: Figure) -> Opinion:
    return Opinion(rule, _COVERAGE, "inconclusive", text, advice, list(figures))


def _blind_spot(rule: str, text: str, advice: str, *figures: Figure) -> Opinion:
    return Opinion(rule, _SIGHT, "inconclusive", text, advice, list(figures))


def _growth_text(growth: Growth) -> str:
    return f"{format_amount(growth.kind, growth.amount)}{where(growth)} {growth.reason}."


def _settling_advice(run: RunResult) -> str:
    return f"Soak for {axis_of(run).length(run.settle_iterations or 0)} to settle it."


def _leak(evidence: Evidence) -> Opinion | None:
    if not (findings := evidence.run.findings):
        return None
    top, axis = findings[0], axis_of(evidence.run)
    noun = f" of {DOMAINS[top.kind].name}" if is_bytes(top.kind) else ""
    more = f", and {len(findings) - 1} more" if len(findings) > 1 else ""
    amount, count = axis.amount(top.kind, top.per_iteration), Figure("leaks found", len(findings))
    text = f"Leaks {amount}{noun} {axis.period}{where(top)}{more}."
    return Opinion("leak", "growth", "leak", text, top.advice, [count])


def _fragmentation(evidence: Evidence) -> Opinion | None:
    run = evidence.run
    if not run.fragmentation_bytes or evidence.recording.is_unseen:
        return None
    text = "The" if run.findings else "Nothing leaks, but the"
    text += f" allocator holds {format_size(run.fragmentation_bytes)} that the program has freed."
    advice = " ".join(
        [*run.suggestions[:1], "To measure each cure, add --allocator all --repeat 3."]
    )
    gain = Figure("slack gained", run.fragmentation_bytes, Rss.LEAST_FRAGMENTATION_BYTES, "bytes")
    return Opinion("fragmentation", "slack", "fragmentation", text, advice, [gain])


def _unseen_heap(evidence: Evidence) -> Opinion | None:
    if evidence.unread_heap:
        return _blind_spot("unseen-heap", *evidence.unread_heap)
    if not evidence.recording.is_unseen:
        return None
    advice = evidence.recording.unseen_remedy or (
        "Run a build that takes malloc from glibc, or watch it from outside with `leakhunt attach`."
    )
    return _blind_spot("unseen-heap", "This process's heap could not be measured.", advice)


def _seen_from_outside(evidence: Evidence) -> Opinion | None:
    """Never clear an attached process, since a leak fills freed memory before RSS moves."""
    if evidence.run.mode != "attached" or evidence.run.findings:
        return None
    return _doubt("seen-from-outside", *summarise_watch(evidence.recording, evidence.run))


def _too_short(evidence: Evidence) -> Opinion | None:
    recording, run, axis = evidence.recording, evidence.run, axis_of(evidence.run)
    if run.mode == "attached" or run.smallest_visible_per_iteration is not None:
        return None
    judged = max(0, run.iterations - (recording.warmup_iterations or 0))
    length = axis.figure("length after warm-up", judged, least_iterations(recording))
    if run.mode == "child":
        text = f"This child was measured for only {axis.length(run.iterations)}, too few to judge."
        advice = (
            "A child is measured once it has started up, so soak for longer, or give no length."
        )
        return _doubt("too-short", text, advice, length)
    text = f"A run of {axis.length(run.iterations)} is too short to judge."
    return _doubt("too-short", text, _settling_advice(run), length)


def _undecided(evidence: Evidence) -> Opinion | None:
    if not (run := evidence.run).undecided:
        return None
    text = f"Too early to say: {_growth_text(run.undecided[0])}"
    advice = _settling_advice(run) if run.settle_iterations else ""
    return Opinion("undecided", "growth", "inconclusive", text, advice)


def _full_tables(evidence: Evidence) -> Opinion | None:
    if not (dropped := evidence.recording.late_samples_dropped):
        return None
    shown = "A leak showed, and" if evidence.run.findings else "No leak showed, but"
    return _blind_spot(
        "full-tables",
        f"{shown} the probe's tables were full, so one could have been missed.",
        "Soak with fewer blocks or mappings live at once, as with a smaller cache or batch.",
        Figure("samples dropped after start-up", dropped),
    )


def _only_errors(evidence: Evidence) -> Opinion | None:
    replies, launch = evidence.recording.replies, evidence.tree and evidence.tree.launch
    if replies and 0 < replies.count <= replies.errors:
        failed = replies.count
    elif launch and launch.requests and launch.requests.sent and launch.requests.have_all_failed:
        failed = launch.requests.sent
    else:
        return None
    text = "Only the path of errors was soaked"
    text += "." if evidence.run.findings else ", and it does not leak."
    advice = "Give at least one request that succeeds."
    return _blind_spot("only-errors", text, advice, Figure("requests, all of which failed", failed))


def _idle(evidence: Evidence) -> Opinion | None:
    tree = evidence.tree
    if evidence.run.mode == "attached" or not tree or not is_idle(tree.recordings):
        return None
    most = max(map(allocations_of, tree.recordings), default=0)
    return _doubt(
        "idle",
        "It did next to nothing after it had started, so no leak could show.",
        "Give it work, as with --url, or a --duration that reaches its work.",
        Figure("allocations of the busiest process", most, Idle.LEAST_ALLOCATIONS),
    )


def _more_processes(evidence: Evidence) -> Opinion | None:
    """Doubt a scenario whose children multiply, since each of them alone may be level."""
    if evidence.run.mode != "scenario" or not evidence.tree:
        return None
    counts = [each.processes for each in evidence.tree.launch.readings]
    # A pool that is started once, or again for each epoch, does not raise the floor twice.
    _, *floors = (int(min(each, default=0)) for each in np.array_split(counts, 4))
    if (gain := floors[2] - floors[0]) < Workers.LEAST_MULTIPLIED or min(np.diff(floors)) <= 0:
        return None
    return _doubt(
        "more-processes",
        f"Its processes kept multiplying, to {counts[-1]:,}.",
        "End and wait for each process that it starts. If they are a pool, soak until it is full.",
        Figure("processes gained late in the run", gain, Workers.LEAST_MULTIPLIED),
    )


def _levelled(evidence: Evidence) -> Opinion | None:
    if not (run := evidence.run).levelled:
        return None
    text = "" if run.findings else f"No leak in {axis_of(run).length(run.iterations)}. "
    advice = "Nothing to fix, if you can afford that much. Leave room for it in the memory limit."
    return Opinion("levelled", "growth", "bounded", text + _growth_text(run.levelled[0]), advice)


def _no_growth(evidence: Evidence) -> Opinion | None:
    run, axis = evidence.run, axis_of(evidence.run)
    if not run.rarest_visible_every_iterations or run.findings or run.undecided or run.levelled:
        return None
    rarest = max(1, int(run.rarest_visible_every_iterations))
    every = axis.length(rarest) if axis.is_clock else f"{rarest:,}"
    length = axis.length(run.iterations)
    text = f"No leak in {length}: one block lost in every {every} would have shown."
    advice = "If production still grows, soak for longer, with its real inputs and its error paths."
    figures = [
        axis.figure("length", run.iterations, least_iterations(evidence.recording)),
        Figure("lost blocks that would surely have shown", Sensitivity.SURELY_SEEN_BLOCKS),
    ]
    return Opinion("no-growth", "growth", "clean", text, advice, figures)


# Of the rules that reach the same verdict, the first gives the summary and the advice.
RULES: tuple[Callable[[Evidence], Opinion | None], ...] = (
    _leak,
    _fragmentation,
    _unseen_heap,
    _seen_from_outside,
    _too_short,
    _undecided,
    _full_tables,
    _only_errors,
    _idle,
    _more_processes,
    _levelled,
    _no_growth,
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


def is_led_by_leak(run: RunResult) -> bool:
    return bool(run.findings)


def apply_rules(evidence: Evidence) -> None:
    """Give the run its opinions and its verdict, and the words of the opinion that decided."""
    run = evidence.run
    opinions = [opinion for rule in RULES if (opinion := rule(evidence))]
    run.verdict = decide(opinions)
    run.opinions = sorted(opinions, key=lambda each: each.conclusion != run.verdict)
    run.summary, run.advice = run.opinions[0].text, run.opinions[0].advice
    # A leak that was found stands. With it excused, a gate still cannot vouch for the rest.
    if any(each.about in (_COVERAGE, _SIGHT) for each in opinions):
        run.smallest_visible_per_iteration = run.rarest_visible_every_iterations = None
