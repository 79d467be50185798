"""Finds what slows a job's steps, and what each fix would gain."""

from dataclasses import dataclass

import numpy as np

from paceline.analysis import thresholds
from paceline.analysis.detect._batches import throughput
from paceline.analysis.detect._pauses import abandoned_functions, explained, is_usual
from paceline.analysis.detect._pricing import Priced, find_slowness
from paceline.analysis.detect._rise import can_rise, find_rise
from paceline.analysis.detect._script import sees_model
from paceline.analysis.detect._slowdown import with_rise
from paceline.analysis.findings import Caveat, Dimension, Kind, Slowness, Throughput, Topic, Window
from paceline.analysis.graph import (
    CriticalPath,
    Matched,
    Replay,
    StepMatrix,
    find_layout,
    find_stages,
    match_calls,
    step_matrix,
)
from paceline.analysis.history import History, extended
from paceline.analysis.model import Ints, RecordedJob
from paceline.profile import COLLECTIVE


@dataclass(frozen=True)
class Speed:
    """All that the rest of paceline knows of a job's speed."""

    steps: int
    """How many steps every recorded rank finished."""
    step_ms: float | None
    obstacle: Caveat | None
    """Why the speed cannot be judged."""
    window: Window | None
    findings: list[Slowness]
    """Costliest first, but a bubble last: it is what is left once the faults are fixed."""
    doubts: list[Caveat]
    """Why finding nothing does not show that the job is healthy."""
    layout: dict[Dimension, int]
    throughput: Throughput | None
    replay_error: float | None
    suspended_steps: int
    suspended_ms: float
    history: History
    script_is_judged: bool
    past_is_compared: bool
    """Whether there were enough steps to show a slowdown."""
    cpu_wait_share: float
    blames_cores: bool
    """Whether uneven work was put down to that waiting."""
    matrix: StepMatrix
    stages: Ints
    critical_path: CriticalPath | None
    """These three are for the page's charts."""


def measure_speed(job: RecordedJob, past: History | None = None) -> Speed:
    matrix = step_matrix(job)
    matched = match_calls(job, matrix)
    stages = find_stages(job, matrix, matched)
    obstacle = _obstacle(job, matrix, matched)
    priced = Priced([], None) if obstacle else find_slowness(job, matrix, matched, stages)
    findings, replay = priced.findings, priced.replay
    history, unexplained = extended(past, job, matrix), None
    if replay and (rise := find_rise(history)):
        findings, unexplained = with_rise(findings, rise, job, matrix, stages)
        findings.sort(key=lambda found: (found.kind == Kind.BUBBLE, -found.cost))
    findings = [explained(found, job, matrix) for found in findings if not is_usual(found, history)]
    doubts = [replay and _doubt(job, replay), unexplained, *abandoned_functions(job, findings)]
    wall = float(matrix.step_times.sum())
    cpu_wait = 0 if matrix.cpu_wait is None else float(matrix.cpu_wait.mean(axis=0).sum())
    judged = matrix.numbers
    layout = find_layout(job, matched, stages)
    return Speed(
        steps=matrix.finished,
        step_ms=matrix.typical_step if len(matrix.numbers) else None,
        obstacle=obstacle,
        window=None if obstacle else Window(int(judged[0]), int(judged[-1]), len(judged)),
        findings=findings,
        layout=layout,
        throughput=throughput(job, matrix, layout, stages),
        doubts=[doubt for doubt in doubts if doubt],
        replay_error=replay.error if replay else None,
        suspended_steps=len(matrix.suspended_ms),
        suspended_ms=float(matrix.suspended_ms.sum()),
        history=history,
        script_is_judged=job.from_journals and sees_model(job),
        past_is_compared=can_rise(history),
        cpu_wait_share=cpu_wait / wall if wall else 0,
        blames_cores=priced.blames_cores,
        matrix=matrix,
        stages=stages,
        critical_path=replay.critical_path if replay else None,
    )


def _obstacle(job: RecordedJob, matrix: StepMatrix, matched: Matched | None) -> Caveat | None:
    if job.mismatch:
        return job.mismatch
    if job.absent:
        return Caveat(Topic.ABSENT_RANKS, job.absent)
    if not matrix.finished:
        return Caveat(Topic.NO_STEPS)
    if (steps := len(matrix.numbers)) < thresholds.MIN_STEPS:
        if matched is None or not matched.operations:
            return Caveat(Topic.TOO_FEW_STEPS, count=steps)
        times_last = np.bincount(matched.rank[matched.last_arrival])
        rank, part = job.ranks[times_last.argmax()], (int(times_last.max()), matched.operations)
        return Caveat(Topic.TOO_FEW_STEPS, [rank.number], count=steps, part=part)
    if len(job.ranks) > 1 and not matrix.spent[COLLECTIVE].any():
        return Caveat(Topic.NO_COLLECTIVES)
    return None


def _doubt(job: RecordedJob, replay: Replay) -> Caveat | None:
    if job.unseen_waits or replay.matches:
        return job.unseen_waits or job.blind_spot
    return Caveat(Topic.REPLAY_MISMATCH, share=replay.error or 0)
