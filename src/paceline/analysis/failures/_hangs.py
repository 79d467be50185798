"""Which ranks a stalled job is waiting for, and why.

Whoever is waited for, and waits for nobody, is at fault. Where ranks disagree, or all wait alike,
nobody is named unless the evidence sets some apart.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from paceline.analysis import thresholds
from paceline.analysis.failures import _stacks
from paceline.analysis.failures._mismatches import explain_cycle, find_mismatch
from paceline.analysis.failures._partings import find_earlier_parting
from paceline.analysis.failures._waits import WaitGraph
from paceline.analysis.findings import Cause, FailureMeasurements, Hang, Parting, Reason, Root, Side
from paceline.analysis.frames import source_of
from paceline.analysis.model import MS_PER_NS, OpenSpan, Rank, RecordedJob
from paceline.journal import Exit, Heartbeat, Role, Stall, State

_Suspects = dict[int, Reason]


def find_hang(job: RecordedJob, aborted: Sequence[int] = ()) -> Hang:
    dead = _dead_ranks(job)
    graph = WaitGraph(job, dead)
    return _hang(job, graph, _explain(job, graph, dead) or _judge_by_stacks(job), aborted)


def find_hang_in_dumps(job: RecordedJob) -> Hang | None:
    """Return None if no rank waits for another."""
    graph = WaitGraph(job)
    if not (found := _explain(job, graph, {})):
        return None
    if job.unseen_waits and not isinstance(found, Parting) and len(job.ranks) > 2:
        # A rank that seems idle may be waiting for a message.
        found = Parting(Reason.UNDECIDED, [], [])
    return _hang(job, graph, found, ())


def hang_of_stacks(job: RecordedJob, suspects: _Suspects) -> Hang:
    """Describe a hang of which only stacks are known. Without suspects, show where ranks stand."""
    stuck = (number for number, reason in suspects.items() if reason == Reason.STUCK)
    found = suspects | {number: _state(job.by_number[number]) for number in stuck}
    undecided = Parting(Reason.UNDECIDED, [], _sides_by_line(job, job.ranks))
    return _hang(job, WaitGraph(job), found or undecided, ())


def idle_ms(rank: Rank) -> float:
    """Return how long the rank had made no progress, at its last heartbeat."""
    beat = rank.last(Heartbeat)
    return (beat.note.idle_ns or 0) * MS_PER_NS if beat else 0


def _dead_ranks(job: RecordedJob) -> _Suspects:
    """Return those whose heartbeats ended well before the others', or that a signal stopped."""
    beats = {r.number: b.time for r in job.ranks if not r.last(Exit) and (b := r.last(Heartbeat))}
    latest = max((beat.time for r in job.ranks if (beat := r.last(Heartbeat))), default=0)
    dead = {n: Reason.SILENT for n, time in beats.items() if time < latest - thresholds.SILENCE_MS}
    for rank in job.ranks:
        if any(thread.state == State.STOPPED for thread in _stacks.main_threads(rank, Role.RANK)):
            dead[rank.number] = Reason.STOPPED
    return dead


def _explain(job: RecordedJob, graph: WaitGraph, dead: _Suspects) -> _Suspects | Parting | None:
    if job.from_journals and job.never_started:
        return dict.fromkeys(job.never_started, Reason.NEVER_JOINED)
    idle = graph.idle_roots()
    suspects = {n: _state(job.by_number[n]) for n in idle if n in job.by_number}
    suspects |= {n: _state(job.by_number[n], left_behind=True) for n in graph.left_behind()}
    # A stalled disk or a wrong clock also looks like silence, so that is not named beside others.
    silent: _Suspects = {n: reason for n, reason in dead.items() if reason == Reason.SILENT}
    suspects = {n: reason for n, reason in (suspects | dead).items() if n not in silent} or silent
    if mismatch := find_mismatch(job, beside_roots=bool(suspects)):
        return mismatch
    if suspects:
        ran_on = set(suspects.values()) <= {Reason.FINISHED, Reason.BLOCKED_EXIT}
        return (find_earlier_parting(job, [list(suspects)]) if ran_on else None) or suspects
    if cycle := graph.cycle():
        return explain_cycle(job, {number: graph.waits[number][0] for number in cycle})
    if ready := graph.ready():
        positions = [job.by_number[number].position for each in ready for number in each.entered]
        started = all(position.sees_starts or not position.queues for position in positions)
        sides = [replace(_side(job, each.entered), call=each.call) for each in ready]
        return Parting(Reason.LINK if started else Reason.LINK_OR_DEVICE, [], sides)
    # A rank that left nothing may be waiting like the others, so it is the last suspect.
    return dict.fromkeys(idle, Reason.SILENT if job.from_journals else Reason.NO_DUMP)


def _state(rank: Rank, *, left_behind: bool = False) -> Reason:
    if rank.finished:
        return Reason.FINISHED
    if rank.position.device_stopped or (left_behind and rank.position.queues):
        return Reason.DEVICE
    return Reason.BLOCKED_EXIT if _stacks.is_exiting(rank) else Reason.STUCK


def _judge_by_stacks(job: RecordedJob) -> _Suspects | Parting:
    """No recorded operation waits for a rank, as before the first or after the last."""
    ranks = [rank for rank in job.ranks if not rank.finished] or job.ranks
    sides = _sides_by_line(job, ranks)
    positions = [rank.position for rank in ranks]
    working = [rank for rank in ranks if not _in_collective(rank)]
    if plain := [r for r in ranks if _state(r) in (Reason.DEVICE, Reason.BLOCKED_EXIT)]:
        ranks = plain
    elif job.misnumbered and any(p.queues for p in positions):
        return Parting(Reason.UNDECIDED, [], sides)
    elif len(ranks) > 1 and (
        any(p.queues and p.entered and not p.sees_starts for p in positions)
        or (len(sides) == 1 and all(p.awaits_result for p in positions))
    ):
        return Parting(Reason.LINK_OR_DEVICE, [], sides)
    elif not working and len(ranks) > 1:
        all_arrived = len(sides) == 1 and not job.misnumbered
        return Parting(Reason.LINK if all_arrived else Reason.UNDECIDED, [], sides)
    elif 0 < len(working) < len(ranks):
        ranks = working
    elif not any(p.entered for p in positions) and all(rank.steps_done for rank in ranks):
        ranks = _odd_ones_out(ranks)
    elif len(sides) > 1:
        return Parting(Reason.UNDECIDED, [], sides)
    return {rank.number: _state(rank) for rank in ranks}


def _odd_ones_out(ranks: list[Rank]) -> list[Rank]:
    """Where collectives are compiled into the step, victims look alike, or got further."""
    places = {
        rank.number: (*_stacks.seen_at(rank), *(span.name for span in rank.unfinished))
        for rank in ranks
    }
    ranks_at = Counter(places.values())
    rare = _lowest(ranks, lambda rank: (ranks_at[places[rank.number]],))
    return _lowest(rare, _progress) if len({places[rank.number] for rank in rare}) > 1 else rare


def _hang(
    job: RecordedJob, graph: WaitGraph, found: _Suspects | Parting, aborted: Sequence[int]
) -> Hang:
    if isinstance(found, Parting):
        parting, roots, ranks = found, [], found.ranks
        side = found.sides[0] if found.ranks else Side([])
        cause = None if found.reason == Reason.UNDECIDED else Cause.COLLECTIVE
        span = side.call.name if side.call else found.span
        first = Root(ranks, found.reason, cause, span, side.source)
    else:
        parting, roots, ranks = None, _roots(job, found), sorted(found)
        first = roots[0]
    stalls = [stall.idle_ns * MS_PER_NS for rank in job.ranks for stall in rank.current(Stall)]
    return Hang(
        ranks=ranks,
        reason=first.reason,
        cause=first.cause,
        span=first.span,
        source=first.source,
        host=job.common_host(ranks),
        roots=roots,
        parting=parting,
        pending=graph.nearest(ranks),
        aborted=list(aborted),
        measurements=FailureMeasurements(
            steps_done=min(rank.steps_done for rank in job.ranks) if job.from_journals else None,
            idle_ms=max(stalls, default=min(map(idle_ms, job.ranks)) if aborted else None),
        ),
    )


def _roots(job: RecordedJob, suspects: Mapping[int, Reason]) -> list[Root]:
    alike: dict[tuple[Reason, str | None], Root] = {}
    for number, reason in sorted(suspects.items()):
        root = _root(job.by_number[number], reason) if number in job.by_number else Root([], reason)
        alike.setdefault((reason, root.source), root).ranks.append(number)
    return list(alike.values())


def _root(rank: Rank, reason: Reason) -> Root:
    if reason == Reason.DEVICE:  # Its host ran on, so its stack does not show the fault.
        return Root([], reason, Cause.COMPUTE)
    frames = _stacks.seen_at(rank) or _stacks.raised_at(rank)
    span = _stuck_in(rank)
    threads = _stacks.lingering_threads(rank) if reason == Reason.BLOCKED_EXIT else []
    source = source_of(frames) or (span.source if span else None)
    if reason == Reason.BLOCKED_EXIT:
        source = source_of(threads[0][1]) if threads else None
    cause = span.cause if span else _stacks.cause_of(frames)
    workers = _stacks.workers_of(rank)
    return Root([], reason, cause, span.name if span else None, source, frames, workers, threads)


def _sides_by_line(job: RecordedJob, ranks: list[Rank]) -> list[Side]:
    places = _grouped(ranks, lambda rank: source_of(_stacks.seen_at(rank)))
    return [_side(job, numbers) for numbers in sorted(places, key=len)]


def _side(job: RecordedJob, numbers: list[int]) -> Side:
    rank = job.by_number[numbers[0]]
    frames = _stacks.seen_at(rank) or _stacks.raised_at(rank)
    return Side(numbers, source=source_of(frames), frames=frames)


def _stuck_in(rank: Rank) -> OpenSpan | None:
    """Return the innermost open span, unless the last heartbeat still saw the rank moving."""
    stood_still = idle_ms(rank) > thresholds.HEARTBEAT_MS
    return rank.unfinished[-1] if stood_still and rank.unfinished else None


def _in_collective(rank: Rank) -> bool:
    causes = [span.cause for span in rank.unfinished] + [_stacks.cause_of(_stacks.seen_at(rank))]
    return Cause.COLLECTIVE in causes or rank.position.awaits_result


def _progress(rank: Rank) -> tuple[int, float]:
    """Return the steps that the rank has finished, and the time of its last progress."""
    beat = rank.last(Heartbeat)
    return rank.steps_done, beat.time - idle_ms(rank) if beat else -math.inf


def _lowest(ranks: list[Rank], key: Callable[[Rank], tuple[float, ...]]) -> list[Rank]:
    lowest = min(map(key, ranks))
    return [rank for rank in ranks if key(rank) == lowest]


def _grouped(ranks: Iterable[Rank], key: Callable[[Rank], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank.number)
    return list(groups.values())
