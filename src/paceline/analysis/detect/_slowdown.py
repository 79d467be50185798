"""Explains a rise of the step time: by a fault that set in, or else as a slowdown."""

from dataclasses import replace

import numpy as np

from paceline.analysis import thresholds
from paceline.analysis.detect._fault import Fault
from paceline.analysis.detect._measure import Measurer
from paceline.analysis.detect._pricing import find_slowness
from paceline.analysis.detect._rise import Rise
from paceline.analysis.detect._script import sees_model
from paceline.analysis.detect._transfers import Transfers
from paceline.analysis.findings import (
    Cause,
    Caveat,
    Kind,
    Pattern,
    SlowMeasurements,
    Slowness,
    Topic,
)
from paceline.analysis.frames import runs_model
from paceline.analysis.graph import Replay, StepMatrix, match_calls
from paceline.analysis.model import Ints, RecordedJob
from paceline.journal import Phase


def with_rise(
    findings: list[Slowness], rise: Rise, job: RecordedJob, matrix: StepMatrix, stages: Ints
) -> tuple[list[Slowness], Caveat | None]:
    """Return the findings with those that `rise` adds, and a doubt if it stays unexplained."""
    steady_speed = job.on_device or rise.duration >= thresholds.LASTING_RISE_MS
    proven = steady_speed or rise.factor >= thresholds.CPU_SLOWDOWN_FACTOR
    since = matrix.numbers >= rise.since_step
    if not since.all() and since.sum() >= thresholds.MIN_RISE_STEPS:
        recent = matrix[since]
        for found in find_slowness(job, recent, match_calls(job, recent), stages).findings:
            noise = found.cause == Cause.COMPUTE and not proven
            if noise or found.pattern == Pattern.ROTATING or not _explains(found, rise):
                continue
            others = [f for f in findings if (f.kind, f.cause) != (found.kind, found.cause)]
            if len(others) == len(findings) or since.mean() < thresholds.LATE_SHARE:
                measured = replace(found.measurements, since_step=rise.since_step)
                findings = [*others, replace(found, measurements=measured)]
    causes = [found for found in findings if _explains(found, rise)]
    # Time that all ranks have come to lose is a slowdown, but a slow link has its own finding.
    shared = [f for f in causes if f.kind == Kind.BOTTLENECK and f.cause != Cause.COLLECTIVE]
    if causes and not shared:
        return findings, None
    if shared or proven:
        growth = rise.phase_now - rise.phase_before
        slowdown = _slowdown(rise, job, matrix, stages)
        # One growing function may have been found in parts, of which none explains the rise.
        shared += [f for f in findings if f.kind == Kind.BOTTLENECK and _same_function(f, slowdown)]
        same = [id(found) for found in shared if found.measurements.phase_ms <= 2 * growth]
        rest = [found for found in findings if id(found) not in same]
        return [*rest, slowdown], None
    doubt = Caveat(Topic.SLOWER, count=rise.since_step, share=rise.now / rise.before - 1)
    return findings, doubt if rise.factor >= thresholds.CPU_DOUBT_FACTOR else None


def _same_function(one: Slowness, other: Slowness) -> bool:
    if one.cause != other.cause or one.line is None or other.line is None:
        return False
    return len({(f.file, f.function) for f in (one.line.frame, other.line.frame)}) == 1


def _explains(found: Slowness, rise: Rise) -> bool:
    """Whether it is of the ranks and the phase that grew, and loses about as much."""
    cause = Cause.COMPUTE if found.cause == Cause.SCRIPT else found.cause
    measured = found.measurements
    if found.kind == Kind.BUBBLE or cause != rise.cause:
        return False
    of_all = found.kind == Kind.BOTTLENECK and (measured.peers is None or cause == Cause.COLLECTIVE)
    diluted = rise.cost * min(rise.steps / measured.judged_steps, 1)
    return of_all == rise.shared and found.cost >= thresholds.RISE_EXPLAINED * diluted


def _slowdown(rise: Rise, job: RecordedJob, matrix: StepMatrix, stages: Ints) -> Slowness:
    cost = round(rise.cost, 3)
    measured = SlowMeasurements(
        slow_steps=rise.steps,
        judged_steps=rise.steps,
        since_step=rise.since_step,
        since_ms=rise.since_ms,
        phase_ms=rise.phase_now,
        peers_ms=rise.phase_before,
        step_ms=rise.now,
        earlier_step_ms=rise.before,
        cost_alone=cost,
    )
    found = Slowness(
        kind=Kind.SLOWDOWN,
        ranks=[rank.number for rank in job.ranks],
        cause=rise.cause,
        pattern=Pattern.STEADY,
        cost=cost,
        measurements=measured,
        anomalies=[],
        gradual=rise.gradual,
    )
    if (place := _place(rise, job, matrix, stages)) is None:
        return found
    line, computes = place.line, rise.cause == Cause.COMPUTE
    if computes and line and not place.span and sees_model(job) and not runs_model(line.frames):
        found = replace(found, cause=Cause.SCRIPT)
    measured = replace(measured, batch_ratio=place.measurements.batch_ratio)
    found = replace(found, batches=place.batches, measurements=measured)
    return replace(found, span=place.span, source=place.source, line=line)


def _place(rise: Rise, job: RecordedJob, matrix: StepMatrix, stages: Ints) -> Slowness | None:
    """Compare the latest steps' spans and stacks with those of the earlier ones."""
    late = matrix.numbers >= rise.since_step + rise.gradual * rise.steps // 2
    # If the earlier steps are gone, the largest part is what grew only where the phase is new.
    if not late.any() or (late.all() and rise.phase_now < thresholds.NEW_PHASE * rise.phase_before):
        return None
    phase, cells = Phase(rise.cause).code, np.broadcast_to(late, matrix.start.shape)
    kind = Kind.BOTTLENECK if late.all() else Kind.SLOWDOWN
    excess = (rise.phase_now - rise.phase_before) * cells
    fault = Fault(kind, phase, Pattern.STEADY, np.arange(len(job.ranks)), excess, cells)
    transfers = Transfers(job, matrix, None, None, thresholds.ON_HOST)
    replay = Replay(job, matrix, None, None, stages)
    return Measurer(job, matrix, None, stages, transfers, replay).finding(fault, rise.cost, 0)
