"""Which rank the others wait for.

Ranks move in lock step, so the time that one spends on work of its own beyond the others is
their wait. Samples show no steps and no groups, and so they never prove a job healthy.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from statistics import median_low

from paceline.analysis import thresholds
from paceline.analysis.failures import cause_of, hang_of_stacks
from paceline.analysis.findings import Cause, Hang, Kind, Reason
from paceline.analysis.frames import runs_model, source_of
from paceline.analysis.model import Rank, RecordedJob, Timed
from paceline.analysis.sampled._samples import Activity, Frames, SampledJob, SampledRank
from paceline.journal import Role, Stack, State


@dataclass(frozen=True)
class Excess:
    """Time that some ranks spend on work of their own, and others or all wait for."""

    kind: Kind
    ranks: list[int]
    cause: Cause | None
    source: str | None
    frames: Frames
    share: float
    peers_share: float
    """Of the samples, at `source`."""
    cost: float
    hidden_by_device: bool
    hidden_by_others: bool
    """Whether a device's queue, or ranks on other hosts, may make that time harmless."""


@dataclass(frozen=True)
class Sighting:
    job: RecordedJob
    found: Hang | Excess | None
    still: list[int]
    """The ranks that did not move."""
    waiting: list[int]
    """Those of them that may be waiting for another."""
    wait_shares: dict[int, float]
    """By rank: the share of its samples in which it waits, or may."""
    source: str | None
    """The first rank's usual line."""


def judge_samples(sampled: SampledJob) -> Sighting:
    ranks = sampled.ranks
    job = RecordedJob(sampled.world_size, list(map(_as_recorded, ranks)), names=[])
    still = [rank for rank in ranks if rank.stands_still]
    waiting = [rank for rank in still if rank.activity(rank.usual) != Activity.WORKS]
    found: Hang | Excess | None = None
    # Any other program may be idle by design.
    if sampled.trains and (suspects := _suspects(sampled, job, waiting)) is not None:
        found = hang_of_stacks(job, suspects)
    elif all(rank.trainer.stacks for rank in ranks):
        found = _straggler(sampled) or _shared_input(sampled)
    shares = {rank.number: 1 - rank.shares[Activity.WORKS] for rank in ranks}
    source = source_of(ranks[0].usual)
    return Sighting(job, found, _numbers(still), _numbers(waiting), shares, source)


def _suspects(
    sampled: SampledJob, job: RecordedJob, waiting: list[SampledRank]
) -> dict[int, Reason] | None:
    """Return None unless the job stands still. Empty if the samples cannot say for whom."""
    ranks = sampled.ranks
    stopped = [r for r in ranks if any(s.state == State.STOPPED for s in r.last_stacks[:1])]
    if stopped:
        return dict.fromkeys(_numbers(stopped), Reason.STOPPED)
    rest = [rank for rank in ranks if rank not in waiting]
    if not waiting:
        if not all(rank.stands_still and rank.is_idle for rank in ranks):
            return None
        alike = len({source_of(rank.usual) for rank in ranks}) == 1
        return dict.fromkeys(_numbers(ranks), Reason.STUCK) if alike and sampled.all_here else {}
    if any(map(_may_have_waited, rest)):
        return None
    # A device may be busy for long, and so may a core inside backward().
    sure = any(r.shares[Activity.WAITS] or (r.is_idle and not r.queues) for r in waiting)
    if not rest:
        gone = job.absent if sampled.all_here else ()
        return dict.fromkeys(gone, Reason.FINISHED) if sure else None
    on_host = all(rank.activity(rank.usual) == Activity.WORKS for rank in rest)
    if sure or (on_host and len(rest) <= len(waiting)):
        return dict.fromkeys(_numbers(rest), Reason.STUCK)
    return None


def _may_have_waited(rank: SampledRank) -> bool:
    """Whether a rank that moved still communicates, or came to wait while it was sampled."""
    stacks = rank.trainer.stacks
    if rank.shares[Activity.WAITS] or not stacks:
        return True
    return rank.activity(rank.usual) == Activity.MAY_WAIT and 2 * stacks[rank.usual] > rank.attempts


def _straggler(sampled: SampledJob) -> Excess | None:
    ranks = sampled.ranks
    work = {rank.number: rank.shares[Activity.WORKS] for rank in ranks}
    usual, most = median_low(work.values()), max(work.values())
    noise = math.sqrt((usual * (1 - usual) + most * (1 - most)) / min(r.attempts for r in ranks))
    least = max(thresholds.MIN_SAMPLED_GAP, thresholds.SAMPLED_SIGMAS * noise, (most - usual) / 2)
    if not (slow := [rank for rank in ranks if work[rank.number] - usual >= least]):
        return None
    worst = max(slow, key=lambda rank: work[rank.number])
    peers = [rank for rank in ranks if rank not in slow]
    at_most = most + worst.trainer.busy
    if not worst.queues and any(peer.trainer.busy > at_most for peer in peers):
        return None  # That one is slower still, in native code that looks like a wait.
    busier = 0 if worst.queues else worst.trainer.busy - median_low(r.trainer.busy for r in peers)
    cost = max(most - max(work[peer.number] for peer in peers), busier)
    waits = max(worst.shares[Activity.WAITS], 1 - at_most)
    elsewhere = not sampled.all_here and waits > thresholds.MIN_SAMPLED_GAP
    excess = _excess(Kind.STRAGGLER, slow, worst, peers)
    return replace(excess, cost=min(cost, 1), hidden_by_others=elsewhere)


def _shared_input(sampled: SampledJob) -> Excess | None:
    ranks = sampled.ranks
    least = min(sum(_lines(rank, Cause.INPUT).values()) for rank in ranks)
    if least < thresholds.MIN_SAMPLED_INPUT:
        return None
    return replace(_excess(Kind.BOTTLENECK, ranks, ranks[0], [], Cause.INPUT), cost=least)


def _excess(
    kind: Kind,
    slow: list[SampledRank],
    worst: SampledRank,
    peers: list[SampledRank],
    cause: Cause | None = None,
) -> Excess:
    """Find the line at which `worst` exceeds its peers most."""
    own, theirs = _lines(worst, cause), [_lines(peer, cause) for peer in peers]
    usual = {line: median_low([each.get(line, 0) for each in theirs] or [0]) for line in own}
    line = max(own, key=lambda line: own[line] - usual[line], default=None)
    stacks = (stack for stack, _ in worst.trainer.stacks.most_common() if source_of(stack) == line)
    frames = next((stack for stack in stacks if worst.activity(stack) == Activity.WORKS), ())
    shares = own.get(line, 0), usual.get(line, 0)
    if (cause := cause_of(frames)) == Cause.COMPUTE and not runs_model(frames):
        cause = Cause.SCRIPT if any(map(runs_model, worst.trainer.stacks)) else cause
    return Excess(kind, _numbers(slow), cause, line, frames, *shares, 0, worst.queues, False)


def _lines(rank: SampledRank, cause: Cause | None) -> dict[str | None, float]:
    """Return the share of its samples that it works at each of the user's lines."""
    counts: Counter[str | None] = Counter()
    for stack, count in rank.trainer.stacks.items():
        if rank.activity(stack) == Activity.WORKS and cause in (None, cause_of(stack)):
            counts[source_of(stack)] += count
    total = max(rank.attempts, rank.trainer.stacks.total())
    return {line: count / total for line, count in counts.items()}


def _as_recorded(rank: SampledRank) -> Rank:
    """Give it the stacks that a supervisor would have noted, with its usual one as the main."""
    others = (s for s in rank.last_stacks if s.role != Role.RANK or not s.main)
    stacks = [Stack(rank.pid, main=True, frames=rank.usual), *others]
    return replace(Rank.blank(rank.number), notes=[Timed(0, stack) for stack in stacks])


def _numbers(ranks: list[SampledRank]) -> list[int]:
    return [rank.number for rank in ranks]
