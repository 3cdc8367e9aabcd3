"""Names the judge's thresholds, by subject, each with its reason.

Halves, thirds and quarters by which a rule divides a run are part of its method, and are not here.
The thresholds that only one framework needs are in its file under `runtimes/`, and those
of one kind of memory are in `model/domains.py`.
"""

from ..model.units import KIB, MIB


class Span:
    """Parts of a run, as shares of its length."""

    # Growth that stops within this first part is start-up, and is not reported.
    START_UP_SHARE = 0.05
    # Growth that began later may be a one-off that has not finished yet.
    LEAST_GROWING_SHARE = 0.08
    LEAST_QUIET_SHARE = 0.05  # A shorter silence at the end may be a pause.
    STEADY_FROM_SHARE = 0.75  # Steady levels are medians from here on, when warm-up is over.
    WARM_SHARE = 0.9  # Warm-up ends at this share of its rise, since the rest has a long tail.
    LEAST_CHECKPOINTS = 3  # Fewer cannot show whether a rise bends.
    BATCHES = 12  # A rate's interval comes from this many, each long enough to be independent.


class Sensitivity:
    """What a run could have seen, and how long a run to advise."""

    # What is expected this many times fails to happen in 5% of runs, which is e to the minus 3.
    EXPECTED_STRIKES = 3
    SMALLEST_BLOCK_BYTES = 16  # No allocator's smallest block is larger.
    ADVISED_ITERATIONS = 1000  # Enough to show a leak that strikes in one iteration of twelve.
    LONGER_FACTOR = 3  # With no better estimate, advise a run that is clearly longer.


class Quiet:
    """When growth has stopped for good."""

    SILENCE_FACTOR = 3  # The silence must be this many times the longest gap between two rises.
    # Where leakhunt chooses the length, a steady leak may fall silent so early only this rarely.
    MOST_CHANCE = 0.001
    LEAST_STRIKES = 2  # What happened once may well be a lazy start.
    YOUNG_FIRST_LOOKS = 10  # A slight sign holds a run only up to this many first looks.
    NOTABLE_BYTES = 64 * KIB  # Less growth after start-up goes into the bound that a pass states.
    NOTABLE_RESOURCES = 4  # The same, for descriptors and threads.


class Age:
    """Live blocks by when they were allocated. An event is an iteration that left some."""

    CONVINCING_EVENTS = 16  # A clean program has stragglers, but not this many.
    DOUBTFUL_EVENTS = 7  # From here up, events spread over the run leave a doubt.
    CLOCKWORK_EVENTS = 5  # Evenly spaced events are no coincidence, so fewer prove a leak.
    CLOCKWORK_TOLERANCE = 0.05  # Gaps count as even within this share of their mean.
    MOST_CLOCKWORK_FACTOR = 4  # This many times CONVINCING_EVENTS can be tested for a fade instead.
    MOST_SAMPLES_FACTOR = 10  # Caps an event at this many medians, or it would hide any fade.
    BURST_GAP_FACTOR = 4  # A gap within this factor of the longest separates two bursts.
    MOST_BURST_TIME_SHARE = 0.25  # Bursts take little of the time...
    MOST_BURST_START_SHARE = 0.2  # ...and each has several events.
    STEADY_STATISTIC = 1.8  # Kolmogorov's. A steady random leak exceeds it 3 times in 1,000.
    STEADY_DEVIATION = 0.012  # With very many events, a real leak strays this far from a line.
    ONSETS_TRIED = 48  # Dates the start of a steady stretch to 2% of the run.
    SIGMAS = 2.6  # A fade must be this many standard errors, which is 99% confidence.
    SURE_SIGMAS = 3.1  # To be cleared it must be this many, which chance gives once in 1,000.
    FEW_EVENTS_SIGMAS = 1.7  # A fade is hard to prove on few events, so a hint is enough.
    MANY_EVENTS_FACTOR = 3  # Events are few below this many times CONVINCING_EVENTS.
    MOST_STEADY_FALL = 0.1  # A real leak's pace drifts by this share over a run.
    STEADY_PACE_SHARE = 0.93  # A quarter that keeps this much of an earlier pace has not slowed.
    LEAST_STEADY_SHARE = 0.25  # Of the run. Any fade looks straight over a shorter stretch.
    MEASURED_SHARE = 0.75  # Rates use this last part of the steady stretch, to skip its lead-in.
    KEPT_AGE_FACTOR = 1.25  # Memory counts as kept at this many times the oldest released age.
    LONGEST_LIFE_SHARE = 0.5  # Of the run. If blocks live longer, too few can be judged by age.
    LEAST_ALLOCATIONS_PER_SURVIVOR = 20  # Allocations measure work only if few are the leak's own.


class Level:
    """A total that goes both up and down."""

    LEAST_CHECKPOINTS = 8  # Fewer give no usable standard error.
    RISE_SIGMAS = 5.0  # High, because thousands of series are tested in each run.
    LATE_SHARES = (0.5, 0.25, 0.125)  # A rise is sought in these last parts, to catch a late onset.
    SLOWING_SIGMAS = 2.0  # Low, because a hint of slowing only withholds the verdict.
    TIP_SHARE = 0.05  # Of the run. This last part shows a rise that has only just stopped.
    TIP_SIGMAS = 3  # So short a part is noisy, and gets this much benefit of the doubt.
    STOPPED_SHARE = 0.1  # A rise that ends below this share of its rate has stopped...
    TAIL_SHARE = 0.6  # ...and one that ends below this share is in doubt.
    PRECISE_SHARE = 0.03  # With an error this small, two equal quarters rule out a fade.
    ONSET_SHARE = 0.1  # The rate skips this first part of a rise, which may be gradual.
    LEAST_GAINED_SHARE = 0.05  # A full cache drifts this much as its entries are replaced.
    PLATEAU_SIGMAS = 2  # A level within this much noise of the plateau has reached it.
    LEAST_NOISE_SHARE = 0.03  # Of the rise. The last of a cache fills very slowly.
    MOST_NOISE_SHARE = 0.15  # Of the rise. A saw's teeth must not date its plateau too early.


class Steps:
    """A buffer that is replaced by a larger one when it is full."""

    SLOPES_NEEDED = 3  # Two steps can keep time by chance.
    SLOPE_TOLERANCE = 1.3  # A dict's widening index bends its staircase by up to a fifth.
    LEAST_GROWTH_FACTOR = 1.05  # Steps that grow by less are equal, and need twice as many.
    LEAST_DOUBLING_FACTOR = 1.5  # A cache's steps are only a little higher each.
    LEAST_BUFFER_BYTES = KIB  # Smaller blocks come from free lists, and climb by chance.
    OVERDUE_FACTOR = 1.2  # A buffer whose next step is this late has stopped filling.
    LEAST_COVERED_SHARE = 0.2  # Of the run. A shorter staircase may be a warm-up.
    LOW_RATE_SHARE = 0.95  # Widens the interval, because the growth factor is an estimate.
    MOST_STAIRCASE_BLOCKS = 64  # More blocks that rise together are judged by their size.


class Size:
    """A fixed number of blocks that each get larger."""

    LEAST_RISES = 6  # A high-water mark sets this many late records once in 10,000 runs.
    MANY_BLOCKS = 8  # So many do not set records together by chance, so fewer leave a doubt.
    LEAST_LATE_SHARE = 0.25  # Steady growth adds half of the final size in the second half.
    LAST_QUARTER_SHARE = 0.6  # Of the mean gain. A last quarter that adds less is a fade.
    STEADY_COUNT_FACTOR = 1.6  # Sampling alone moves a fixed count by up to this factor.
    USED_SHARE = 0.88  # Growable buffers keep up to an eighth in hand, which has not leaked.


class Counters:
    """The exact counters, which check the samples and see what they miss."""

    LEAST_CONFIRMED_SHARE = 0.35  # Sampling error cannot explain counters that show less.
    MOST_WOBBLE_FACTOR = 2  # A counter that swings by more could hide the claimed growth.
    LEAST_CHECKPOINTS = 6  # Two for each third of the stretch that is compared.
    LEAST_WINDOW_SAMPLES = 4  # A window with fewer makes too rough a claim to check.
    LEAST_TELLING_WINDOWS = 8  # A majority of fewer windows could be chance.
    STILL_SHARE = 0.5  # Samples are overruled if the counter stood still in most windows.
    ROUNDING_ERROR_SHARE = 0.05  # A total is in rounded sizes, so it gives a rate no better.
    DRIFT_CLASSES = 2  # glibc may round a request up by this many size classes.
    DESCRIPTOR_HEADROOM = 8  # This near its limit, a leak stops because opening fails.


class Sites:
    """Sites taken together."""

    MOST_JUDGED_ALONE = 128  # A line has thousands of sites only when it runs a compiler.
    THIN_EVENTS_FACTOR = 2  # Sites under this many times CONVINCING_EVENTS are also pooled.
    LEAST_SCATTERED_SECONDS = 60.0  # Imports can last this long. The probe waits as long for them.
    MOST_MODULE_BODIES = 2  # The program's own and one for its loop. More are imports.


class Causes:
    """Who holds growing blocks, and which of them are one fault."""

    MOST = 0.7  # A clear majority. Free lists lend some of any line's blocks to others.
    HELD_SHARE = 0.9  # Every block that is held has a pointer to it.
    BOOKKEEPING_SHARE = 0.05  # A binding's index of the objects that a holder keeps is smaller.
    KEPT_SHARE = 0.5  # of native blocks, above which what leads to them is their holder.
    LOST_SHARE = 0.6  # Lost blocks have stale pointers in freed memory: a fifth, under an arena.
    GARBAGE_SHARE = 0.5  # A leak is garbage if most of it is in unreachable cycles.
    LEAST_OWNERS_SHARE = 0.3  # Objects for each block. With fewer, one object's native side grows.
    LEAST_OWNED_BLOCKS = 10  # Fewer pointers from one site to another may be stale.
    LEAST_ROOT_SHARE = 0.02  # Of a structure's rate. A smaller member is not its root.
    SIDE_EFFECT_SHARE = 0.002  # Unheld objects this far below a Python leak are its side effect.
    MOST_COMPANION_BYTES = 16384  # A thread or an open file comes with some kilobytes...
    MOST_COMPANION_OBJECTS = 20  # ...and some objects.
    TABLE_LAG_FACTOR = 2.5  # A table's last step comes up to a doubling after its cache is full.
    LEAST_CACHE_BLOCKS = 50  # Fewer blocks are not a cache that needs a table.
    LONG_STEP_FACTOR = 1.3  # With shorter steps, a full table soon shows as overdue by itself.


class Caches:
    """Caches that state a bound."""

    CACHED_SHARE = 0.8  # Stale pointers hide some blocks' owners, as of 1 in 20 behind a tensor.
    MOST_STRAY_BLOCKS = 3  # A few of its objects may be kept elsewhere too, such as the best yet.
    # A Poisson count with this mean exceeds MOST_STRAY_BLOCKS in 95% of runs.
    SURE_STRAY_BLOCKS = 7.75
    LEEWAY_FACTOR = 1.25  # Entries differ and samples are noisy, so an estimate may be passed.
    ARENA_FACTOR = 4  # An arena doubles and rounds up, so it grows by more than it lends.
    APART_SHARE = 0.05  # Of a site's span. Blocks born so far apart are not one request's.
    LEAST_TELLING_BLOCKS = 8  # A few from a free list may be far older than their entry.
    EDGE_SHARE = 0.1  # The oldest blocks may be start-up's, and the newest may be in use.


class Tables:
    """Native tables of fixed size."""

    POINTED_SHARE = 0.9  # A table points at nearly all of its blocks.
    LEAST_BLOCKS = 10  # Fewer may seem to hang from a table, or to be scattered, by chance.
    MOST_ORDERED_SHARE = 0.75  # At random, a block lies after the one before half of the time.
    MOST_DOUBTED_SLOTS = 1 << 17  # A larger one would not be seen to fill, and is likely reserved.
    REPLACED_AGE_SHARE = 0.1  # Of the run. A block that dies younger was only a temporary.
    FADED_PACE_SHARE = 0.85  # One that fills at random slows. One that will be enlarged does not.
    STALE_FACTOR = 2  # Once its blocks have doubled, it may have been enlarged.


class Findings:
    """How a leak is divided, described and ranked."""

    LEAST_PART_BLOCKS = 80  # A part with fewer blocks shows in one run and not in the next...
    LEAST_PART_SHARE = 0.05  # ...unless it has this share of the rate.
    MOST_PARTS = 32  # More are one structure's pieces, and slow to compare.
    HOLDER_LINKS = 2  # A module and one variable. The longer chains of one structure differ.
    ARENA_MARGIN = 0.08  # What an arena's objects hold is a mean over a few hundred.
    BYTES_PER_RESOURCE = 1 << 20  # Ranks a descriptor or a thread by its share of a usual limit.
    ONE_STAGE_SHARE = 0.6  # A stage is blamed for a library's thread only if it has most of it.
    LEAST_NAME_SHARE = 0.1  # Rarer targets and threads are noise.
    LEAST_MENTIONED_SHARE = 0.01  # A smaller part with a holder of its own is left to the report.
    LEAST_NATIVE_SHARE = 0.1  # of a Python leak, above which the headline tells the two apart.
    LEAST_TYPE_SHARE = 0.01  # So are rarer types.


class Trials:
    """The search for the inputs that set a leak off. A strike is one request that leaks."""

    ENOUGH_STRIKES = 3  # Fewer say too little of how often it strikes.
    CLEARING_STRIKES = 5  # What is expected this many times fails to come in under 1% of trials.
    CERTAIN_CYCLES = 2  # An input that always leaks shows in one, unless its block comes late.
    COMPARED_STRIKES = 20  # Enough to tell a rate from its half.
    GUILTY_GAINS = 3  # A cache's first entry, or a late block of another input, comes only once.
    MOST_CHANCE = 0.002  # That the strikes fell on failed requests by luck.
    EXCESS_FACTOR = 2  # Inputs that keep this much more apart than together depend on each other.
    OVERLAPPING_ROUNDS = 4  # Requests for each connection, before they surely overlap.
    LEAST_LAG_SECONDS = 0.002  # A server tidies up for about this long after its reply.
    LEAST_PAUSE_SECONDS = 0.02  # A busy machine may keep it from doing so for this long.
    PAUSE_FACTOR = 1.5  # The longest lag that was seen need not be the longest.
    LONG_PAUSE_SECONDS = 1.0  # Enough for a task in the background or a batch.
    IDLE_SECONDS = (0.3, 0.6, 1.2, 2.4)  # Growth through all of these is no request's backlog.
    TIMED_SHARE = 0.5  # If less of the growth goes on while idle, requests cause the most of it.
    OUTLASTING_FACTOR = 1.25  # The longest life that was seen in a cache need not be the longest.
    IDLE_SHARE = 0.08  # Of the time left, the most that one of those waits may take...
    REPRODUCING_SHARE = 0.3  # ...and the most for making it leak again.
    CHEAP_COUNT = 100  # If this many requests clear an input, inputs are simply tried in turn.
    SAMPLED_INPUTS = 20  # If they all leak, so do at least six in seven of a route's...
    SAMPLING_SECONDS = 2.0  # ...and a fast server has this long to show more.
    LEAST_HALVED_INPUTS = 4  # Fewer, or a group in which more leak, are quicker tried one by one.
    MOST_ROUNDS = 4  # Each round names at least one more input, and the rest still leak.
    PATIENCE_FACTOR = 3  # An input that was missed may leak only sometimes, so it is sent more.
    USUAL_STRIKE_SHARE = 0.8  # A late block may fall into the next trial, though all requests leak.
    EVEN_FACTOR = 1.1  # Amounts this close are one amount.


class Observed:
    """Triggers that are read from the survivors alone, and requests that a framework counted."""

    LEAST_STRIKES = 3  # Fewer may be a first request, a last one, or one that began a lasting task.
    STRAY_SHARE = 0.02  # A route with fewer of the births has only work in hand, if it is busy.
    LEAST_LABELLED_SHARE = 0.1  # With less, the leak lies outside the routes, as in a middleware.
    MOST_IDLE_SHARE = 0.2  # Of a leak. If more of it comes between requests, it goes by the clock.
    LEAST_RATE_SHARE = 0.5  # Of the clock's. The two differ by their last half's pace, and no more.
    MOST_PLACES = 8  # In a cycle. More are not read, and are likely two cycles or a sampler's beat.
    LONGEST_CYCLE = 1024  # Of inputs in a scenario. Each length is tried in turn.
    LEAST_CYCLES = 3  # Two births are always some distance apart.
    MOST_CHANCE = 1e-7  # It is small because every length of cycle gets its chance.
    MOST_TELLING_SHARE = 0.5  # If more iterations leak, examples of them say nothing.


class Plateau:
    """Growth that has stopped or is fading."""

    SETTLED_SHARE = 0.05  # A fade is over when its pace is under this share of its mean...
    BENT_SHARE = 0.6  # ...or under this share...
    NEGLIGIBLE_BYTES = 256 * KIB  # ...and twice the run would add less than this.
    SETTLE_FACTORS = (2, 20)  # Bound the advised length, which is a rough extrapolation.
    TOP_QUANTILE = 0.9  # The top of a sawtooth, without its outliers.


class Rss:
    """Resident memory that live blocks do not explain."""

    LEAST_FRAGMENTATION_BYTES = 64 * MIB  # Every allocator caches some megabytes.
    LEAST_FRAGMENTATION_SHARE = 0.5  # Of live bytes. Large heaps have large slack.
    LEAST_UNSEEN_GROWTH_BYTES = 4 * MIB  # Any process touches a few more pages as it goes.
    UNSEEN_BESIDE_LEAK_FACTOR = 4  # A leak makes a pool grow by at most twice its own rate.
    LEAST_PEAK_HOLDER_SHARE = 0.02  # A line that held less did not cause the peak.
    LEAST_GARBAGE_BYTES = MIB  # Any program has some young garbage, which is soon collected.
    WORTHWHILE_BYTES = 16 * MIB  # A smaller saving is not worth a change of settings...
    WORTHWHILE_SHARE = 0.15  # ...and nor is a smaller share of RSS.
    MANY_THREADS = 6  # With fewer, glibc's arena for each thread costs little.


class Staircase:
    """Bytes of which only a total is known, such as a GPU's."""

    LEAST_COVERED_SHARE = 0.25  # Of the run. A series that began later is still warming up.
    WINDOWS = 32  # The level is the least of each, which leaves out what a request borrows.
    CONVINCING_LATE_STEPS = 12  # A fragmenting cache has several steps in the second half too.
    SAME_ONSET_SHARE = 0.15  # Leaks that began this near each other may have one cause.
    LEAST_POOLED_LIVES = 8  # So many short-lived workers fill each other's gaps in readings.
    MOST_OVERLAID_READINGS = 200  # More add time and no evidence.


class Attached:
    """A process that is seen only from outside."""

    LEAST_SECONDS = 2.0  # A shorter watch has too few readings to show anything.
    LEAST_READINGS = 4  # One for each quarter.
    LATEST_ONSET_SHARE = 0.6  # A rise that is steady only at the end may be a burst.
    OVERDUE_FACTOR = 1.5  # Bursts are over only after a pause this much longer than any before.
    RECENT_SHARE = 0.2  # Of the watch. A shorter pause is never an end.
    HIGHS = 20  # A gain is cut into this many steps, so that a trickle sets no new high.
    LATE_FROM_SHARE = 0.85  # The last floor is sought from here, to span a tooth of a saw.
    LEAST_LEAD_BYTES = 512 * KIB  # Any process touches a few more pages as it goes.
    LEAST_LEAD_SHARE = 0.001  # The same, as a share of RSS.
    LEAST_LEAD_COUNT = 5  # Fewer descriptors, threads or mappings come and go by themselves.
    LEAST_SAMPLES = 3  # A line that py-spy saw less often may be chance.
    LEAST_EXCESS_SHARE = 0.05  # A line must have run this much more while memory grew.
    LEAST_KEPT_SHARE = 0.02  # A line that memray saw keep less is not the cause.


class Service:
    """A live service, under `attach --probe` or `monitor`."""

    LEAST_GARBAGE_SAMPLES = 3  # A free list lends a block or two of any line to a cycle.
    GARBAGE_SHARE = 0.25  # Only part of the garbage is examined, so this much stands for all.
    LEAST_OBJECTS_PER_BUFFER = 0.25  # Fewer garbage objects are not the owners of a line's blocks.
    # The shortest leaves time to name a leak in three minutes, and each is eight times the last.
    SPANS_SECONDS = tuple(160.0 * 8**power for power in range(5))
    LEAST_SECONDS = 100.0  # Loading a model, or a worker's warm-up, is over sooner.
    LEAST_GAIN_BYTES = MIB  # In that time. It doubles for growth that takes eight times as long.
    BYTES_PER_RESOURCE = 32 * KIB  # So it takes 32 descriptors or threads.
    LEAST_RECYCLED_WORKERS = 3  # One or two brief lives may have been a rollout, or a batch job.
    USUAL_LEVEL_FACTOR = 1.5  # Two workers differ this much by their traffic, and by sampling.
    CYCLES_SECONDS = 3 * 86400.0  # A span of several days shows a daily cycle for what it is.
    SILENCE_FACTOR = 3  # Chance all but never makes a pause this many times the longest so far.
    FLOOR_CHECKPOINTS = 4  # The least of so many leaves out what requests borrow.


class Workers:
    """Which of a tree's processes are judged, alone or together."""

    LEAST_ITERATIONS = 50  # In a shorter run, start-up cannot be told from a trend.
    LEAST_ITERATIONS_TOGETHER = 20  # Many lives give more evidence, but start-up is no shorter.
    LEAST_TOGETHER = 2  # One worker that ended shows no habit of recycling.
    MOST_TOGETHER = 32  # More add little evidence, and take time to lay over each other.
    LEAST_SHARE_OF_USUAL = 0.7  # The mean is as long as its shortest part.
    ELDER_FACTOR = 4  # A sibling that lives this many times as long is something else.
    LEAST_SHARE_OF_SIBLING = 0.1  # One that has only just been born is all warm-up.
    LASTING_SHARE = 0.5  # Of the run. A process that lives so long is no brief helper.
    LEAST_UNSEEN_SHARE = 0.1  # Brief unmeasured processes may do the work, one after another.
    LEAST_BYTES_PER_LIFE = MIB  # A recycled child's caches fill anew, and end with it.
    LEAST_MULTIPLIED = 4  # A pool that starts its workers on demand may add fewer, late.
    LEAST_EVENTS_PER_LIFE = 3  # Rarer ones, at no fixed age, would add up to a steady rise.


class Idle:
    """A tree that did no work. The probe's own thread does a little."""

    LEAST_ALLOCATIONS = 200  # More than the probe makes.
    LEAST_CPU_SHARE = 0.05  # More than the probe takes.


class Stopping:
    """When a run with no given length is judged and stopped."""

    LEAST_SECONDS = 9.0  # Any sooner, a cache that fills steadily would often pass for a leak.
    LEAST_ITERATIONS = 500  # The same, for a slow workload.
    MOST_SECONDS = 300.0  # A CI job must get an answer, if only `inconclusive`.
    LOOK_FACTOR = 1.4  # Looks are far apart, so that two in a row are separate evidence.
    STALE_POINTERS_SHARE = 0.25  # Of lost blocks. If more have pointers, it takes a second look.
    HASTY_USED_SHARE = 0.3  # Of the room under the memory limit. Look before a leak fills it.
    SWEEP_MOST_SECONDS = 30.0  # A sweep soaks every test of a suite.
    FIRST_GLANCE_SECONDS = 0.3  # A sweep asks whether each call leaks...
    FIRST_GLANCE_ITERATIONS = 300  # ...and a few hundred calls answer that.
    SLOW_GLANCE_SECONDS = 3.0  # A test that has taken this long...
    SLOW_GLANCE_ITERATIONS = 80  # ...is judged on the fewest calls that the counters need.


class Timing:
    """Latency, and its budgets."""

    LEAST_THIN_SHARE = 0.2  # Fewer thinly traced iterations are only the warm-up.
    LEAST_TIMED_ITERATIONS = 100  # With fewer, the 99th percentile is just the slowest.
    MOST_TRACING_FACTOR = 2  # Dense tracing adds a third at most, and more to the tail.


class Sameness:
    """Whether two runs show the same leak, for a baseline or a bisect."""

    WORSE_FACTOR = 1.05  # A steady leak's rate moves this much with the inputs that a run reaches.
    LEAST_SHARED_CALLERS = 0.5  # Releases rename a few callers. Another path shares few.
    EDITED_LINE_LIKENESS = 0.25  # An edited line ranks below one that only moved.
    LEAST_FOLLOWED_SHARE = 0.1  # Sampling may miss a smaller part of a finding in another run.
    RENAMED_RATE_FACTOR = 1.3  # A renamed function leaks as much, within the error of sampling.
    NAMELESS_RATE_FACTOR = 4.0  # Without symbols, rates further apart are different leaks.
    CLEARING_STRIKES = 80  # A release is cleared only if the leak had this many chances.
    LEAST_LENGTHENING = 3  # A second soak is long enough to add evidence...
    MOST_LENGTHENING = 10  # ...and short enough to wait for.
    PEAK_NOISE_SHARE = 0.03  # Two soaks of one release differ this much in their peaks.


class Comparing:
    """`compare`."""

    ERROR_RATE = 0.05  # The chance that any interval, at any look, misses its true value.
    LEAST_PROCESSES = 3  # With fewer, the spread between processes is all but unknown.
    ADVISED_REPEATS = 5  # A little over the least, so that the next try can decide.
    ADVICE_FACTOR = 1.5  # Advised counts are this far apart, which leaves some room.
    MOST_ADVISED_PROCESSES = 100  # Nobody would wait for more.
    SURE_SHARE = 0.5  # Of the margin. To demand all of it would never decide a change near it.
    DEFAULT_MARGIN = 0.05  # Smaller changes are within the drift of most machines.
    SAVED_TIMING_MARGIN = 0.25  # Saved runs did not take turns, and include the probe's cost.
    LEAST_SECONDS = 1e-6  # A few Python calls, or the stopwatch itself, cost this much.
    # Of the whole iteration's margin. Nobody feels less in a stage...
    LEAST_PART_OF_ITERATION = 0.2
    LEAST_STAGE_SECONDS = 2e-6  # ...or less than this.
    LEAST_BYTES = 4 * MIB  # One huge page more or less in a heap or two.
    LEAK_MARGIN = 0.2  # Rates come from samples, so two soaks of one leak differ.
    # As a share and in bytes: beyond the usual noise of RSS in single runs.
    LEAST_UNREPEATED_GAP = (0.25, 32 * MIB)


class Allocators:
    """The choice of an allocator."""

    LEAST_LEAD = (0.1, 8 * MIB)  # As a share and in bytes: a smaller saving is not worth a change.
    FEW_REPEATS = 3  # With fewer, the spread means little...
    LEAST_LEAD_UNREPEATED = (0.25, 32 * MIB)  # ...so the lead must be beyond any usual noise.
    ACCEPTABLE_SPEED = 0.7  # A slower allocator wins only if no other saves memory.
    BUSY_MACHINE_FACTOR = 1.25  # Speed that varies this much more than CPU time is the machine's.
