"""Every number that decides a verdict, with its reason. Times are milliseconds.

benchmarks/layouts.py measures the effect of changing one.
"""

from dataclasses import dataclass

from paceline.journal import HEARTBEAT_S

# What is reported.
MIN_COST = 0.05  # Of the wall time. Smaller costs are close to the replay's own error.
MIN_EXPOSED_COST = 0.1  # For communication that nothing shows to be slow: every job has some.
MIN_UNEVEN_COST = 0.1  # For work that varies without spikes: no batching removes all jitter.
MIN_DOUBTFUL_UNEVEN_COST = 0.2  # The same where waiting for a core, unrecorded, may explain some.
MIN_STEPS = 5  # After warm-up. With fewer, one rank is often last in all of them by chance.
WARNING_SHARE = 0.2  # Of the wall time. Leaving out or discounting this much can hide a fault.
HIDDEN_COST = 0.02  # A cost this much lower when fixed alone is worth saying; less is rounding.

# Warm-up: the first step, and the slow steps straight after it.
WARM_UP_FACTOR = 2  # Times the median step. Jitter stays below it; allocation and tuning do not.
MAX_WARM_UP_SHARE = 0.1  # Of the steps, so that a fault early in a run stays in view.
LIKE_STEP = 0.2  # Of a step's time. Later steps that differ by less have the same cause.

# Pauses.
MIN_COMPILATIONS = 5  # Steps. Dynamic shapes, last batches, eval mode, CUDA graphs: one each.
MIN_EVALUATION_COST = 0.25  # On all ranks. A pass over a usual held-out set takes less.
MIN_PAUSE_PART = 0.1  # Of the rank's that pauses longest. With less, a rank only looks on.
STALL_FACTOR = 5  # Times the usual step. What a step takes beyond that one is then `stalled` ...
MIN_STALL_MS = 2000  # ... if it is this much.

# A job against its own past.
MIN_RISE = 0.1  # Of the earlier step time. Healthy jobs on GPUs wander by a few percent.
MIN_RISE_STEPS = 10  # Fewer slow steps in a row happen by chance.
MIN_RISE_SHARE = 0.1  # Of the steps. A shorter rise is one of very many that chance could make ...
MIN_RISE_MS = 500  # ... so it must have lost this much.
SETTLING_STEPS = 8, 500  # The same share, within these bounds, must come before a cliff.
CPU_SLOWDOWN_FACTOR = 1.4  # A shared CPU's speed changes by less ...
CPU_DOUBT_FACTOR = 1.25  # ... but seldom by this much, so the job is then not called healthy ...
LASTING_RISE_MS = 120_000  # ... and not for this long.
UNSEEN_CPU_WAIT = 3  # Times a rank's added wait for a core: what the step may grow by for that.
RISE_EXPLAINED = 0.5  # Of its cost. From here on a fault is the main cause.
NEW_PHASE = 3  # Times what it took before. Its largest part is then one that grew.
LATE_SHARE = 0.25  # Of the steps. A fault that set in later is priced from there on.


@dataclass(frozen=True)
class Floors:
    """What healthy jobs lose too."""

    gap: float
    """Between ranks, step after step."""
    spike: float
    """Between ranks, in one step."""
    shared: float
    """On every rank, in a phase such as input: handing over a ready batch takes up to this."""
    transfer: float
    """In a step's first collective."""


ON_DEVICE = Floors(gap=0.1, spike=0.5, shared=0.2, transfer=1)  # No scheduler disturbs a device.
ON_HOST = Floors(gap=1, spike=3, shared=2, transfer=8)  # About one time slice of the scheduler.
# Higher, because waiting for a core cannot be subtracted.
ON_HOST_WITHOUT_CPU_WAIT = Floors(gap=2, spike=5, shared=2, transfer=10)

# GPUs.
MAX_DEVICE_IDLE = 0.2  # Of a step. A GPU that waits longer for its host shows the host's noise.
IDLE_EXPLAINS = 0.5  # Of a rank's extra compute. From here on its host is the main cause.
MIN_THROTTLED_SHARE = 0.25  # Of the time. Every busy GPU touches its limits now and then.
MIN_POWER_THROTTLE = 0.1  # Below the other GPUs' clocks. At full load, all are held by power.

# Stragglers.
STEADY_SHARE = 0.8  # Of the steps. Noise hides even a constant fault in some of them.
MIN_GAP = 0.03  # Of a step. A smaller steady gap cannot reach MIN_COST.
GAP_SHOWN = 1 / 3  # Of a rank's median gap. A step with less does not count towards `steady`.
SIGMAS = 5  # Outside the noise. A large job has millions of chances to pass a lower bar.
MAX_NOISE = 0.4  # Of a step. Larger jitter is uneven work, once waiting for a core is ruled out.
MIN_RANKS_FOR_SPREAD = 5  # With fewer, one slow rank sets the spread between ranks.
MINOR_LOSS = 0.3  # Of the worst rank's loss. Naming a rank that loses less would be a distraction.
MINOR_ROTATING_LOSS = 0.1  # The same where ranks take turns, since turns fall unevenly.
SIMILAR_LOSS = 0.7  # Of a proven fault's median loss. Steps that lose as much belong to it.
MAX_TURN_SHARE = 0.7  # Of the slow steps. If one rank has more, the fault does not rotate.

# One-off delays, which no fix would prevent.
MIN_RECURRENCES = 3  # One or two slow steps occur in most healthy runs.
MIN_CHECKPOINTS = 2  # Checkpoints are rare, and never happen by accident.
RECURRENCE_SIZE = 0.25  # Of the typical loss. A smaller loss is not the same fault again.
LONG_DELAY_MS = 500  # No scheduler delays a thread this long, so one such step is enough.
PAUSE_SHARE = 0.15  # Of the steps. A virtual machine's unrecorded pauses hit fewer.
MAX_PAUSE_COST = 0.25  # Of the wall time. Such pauses cost less.

# Waiting for a core.
BUSY_CPU_WAIT = 0.1  # Of the wall time. Discounting it can hide a fault of about twice as much.
CPU_WAIT_EXPLAINS = 0.5  # Of a rank's loss. From here on it is the main cause.
SHARED_CPU_WAIT = 0.05  # Of a rank's wait. If its peers wait less, it alone lacks a core.
WORKERS_CPU_WAIT_QUANTILE = 0.75  # Loader workers' waits are unrecorded; the rank's stand in.
BEST_STEPS_QUANTILE = 0.05  # On a busy machine, these steps show what a phase really takes.
MAX_CPU_WAIT_INFLATION = 1.5  # A phase that takes longer than that by more is mostly queueing.

# The line, from sampled stacks.
MIN_LINE_SHARE = 0.5  # Of the lost time. A fix to a function that holds less would disappoint.
LINE_SIGMAS = 2.5  # Outside the error of sampling, which takes seven samples at the least.
INNER_SHARE = 0.7  # Of a function's loss. A callee that holds this much is named in its place.
ONE_SPAN_SHARE = 0.8  # Of a function's samples. With fewer in any one span, it is the loop itself.
ONE_WORKER_SHARE = 0.8  # Of a line's time. With less, other workers run it too.
SATURATED_SHARE = 0.8  # Of the workers' time. Even those at their limit hand batches over.
MIN_WORKER_SAMPLES = 50  # With fewer, workers that rest a third of the time could pass for that.
NEW_LINE = 0.25  # Of a line's time in a slow step. A slower processor would not add the rest.
MIN_SCRIPT_COST = 0.1  # For one function in every step of all ranks: each script has some.
LARGER_BATCH = 1.1  # Times the usual one. Padding to the longest sequence varies by less.

# Slow links.
MIN_STRETCH = 5  # Steps in a row. A busy machine delays some transfers, and a slow link all.
EXTRA_COLLECTIVE = 0.25  # Of the floor, for each further collective, as most of them are small.
SLOW_TRANSFER_FACTOR = 3  # Times a normal transfer. Healthy ones vary by less.
FAST_TRANSFER_QUANTILE = 0.2  # Taken as normal, so a link may be slow in four steps of five.
MIN_NORMAL_SHARE = 0.1  # Of the steps. Fewer do not show what a fixed link would take ...
FIXED_TRANSFER = 1 / 8  # ... which is then this much of the floor, as the floor allows for noise.
SAME_BYTES = 1.1  # Steps that send up to this much more than others still have like transfers.
MIN_COVERAGE = 0.8  # Of all waits' time. If less was matched, they do not show the transfers.

# Roles.
MIN_VARIATION = 0.1  # Between like pieces of work, without their peaks. Jitter stays below it.
USUAL_WORK_QUANTILE = 0.2  # Of a rank's steps, so a rank without peers may be slow in the rest.
MIN_LOAD_SURPLUS = 0.05  # The busiest expert's, over the mean. Less cannot reach MIN_COST.

# The graph.
MAX_REPLAY_ERROR = 0.1  # Scheduling on a busy host explains up to this; more is a wrong edge.
MAX_CLOCK_SKEW_MS = 0.5  # Aligning does no better: members leave a collective this far apart.
MIN_BLOCKED_MS = 0.1  # A shorter wait is the cost of the call: its operation was over.
MAX_MESSAGE_SKEW_MS = 20  # Between a message's two ends. It allows for clocks aligned by gloo.

# Readers.
MAX_LATE_END_MS = 10  # A host's thread may note a collective's end a few time slices late ...
LATE_END_SHARE = 0.25  # ... but work that began earlier in it than this did not wait for it.
RELEASE_OVERLAP = 0.01  # Of a collective. Work that starts this near its end had waited for it.
MAX_LOCK_STEP_DRIFT = 1.04  # Ranks that no collective ties drift further apart if one is slow.
MIN_RESULT_WAIT = 1 / 200  # Of a step's compute. With less, the script had waited already.
MIN_CALLS_AS_STEPS = MIN_STEPS + 1  # Steps lie between the calls.

# Samples that were taken from outside.
MIN_SAMPLED = 0.5  # Of the attempts. Reading a stack that stands still does not fail.
MAX_SLEEPS = 1  # A thread that went to sleep more often has woken in between.
IDLE_CORES = 0.02  # A blocked thread uses no CPU, and one that computes gets more on any host.
MIN_SAMPLED_GAP = 0.1  # Of the time. Ranks of a healthy job on a busy host differ by less.
SAMPLED_SIGMAS = 4  # Outside the noise of sampling. A host has few ranks to pass by chance.
MIN_SAMPLED_INPUT = 0.2  # Of the time. Samples cannot tell the floor that healthy loaders have.

# The rolling verdict. Windows of one scale share no step.
WINDOW_NS = 3 * 10**9  # Three windows and the journals' delay fit into 15 s ...
WINDOW_STEPS = 15  # ... at 200 ms a step. A fault in every fifth step recurs three times in these.
WINDOW_SCALES = (1, 16, 256)  # About 3 s, 1 min and 15 min. A rarer fault needs a longer window.
CONFIRMING_WINDOWS = 2  # A hiccup strikes one window. As many without a fault end it.
CONFIRMING_LOSS_S = 1.0  # So a fault of 6% must last 17 s, which a busy host's bursts do not.
CLEAR_COST = 2 * MIN_COST  # A smaller fault dips below MIN_COST in some windows.
PATIENCE_FACTOR = 4  # Times as many windows end such a fault, one with gaps, or one that returns.
RETURN_S = 60  # A fault that is back this soon after its end was not over.
DOUBTFUL_WINDOWS = 5  # `healthy` outlasts this many windows that are not, but confirm no fault.

# Failures and machines.
HEARTBEAT_MS = 1000 * HEARTBEAT_S
SILENCE_MS = 6 * HEARTBEAT_MS  # A busy host delays a heartbeat, but not six in a row.
WATCHDOG_MS = 4 * HEARTBEAT_MS  # An abort after waiting this long is a timeout, not a fault.
MIN_MEMORY_GROWTH = 0.1  # Of what a killed rank had at the end. Less did not lead to the kill.
RUNNING_MS = 30_000  # A note this recent means that a rank on another host is still running.
SAME_MEMORY = 0.97  # Identical machines report sizes that differ a little.
