"""Prices the suspected faults by replay, and keeps those that cost enough.

Faults come first. What is left once they are fixed is uneven work, and after that the schedule.
"""

from typing import NamedTuple

import numpy as np

from paceline.analysis import thresholds
from paceline.analysis.detect._fault import Fault
from paceline.analysis.detect._measure import Measurer
from paceline.analysis.detect._suspects import local_faults
from paceline.analysis.detect._transfers import Transfers
from paceline.analysis.findings import Kind, Pattern, Slowness
from paceline.analysis.graph import Evening, Fix, Matched, Replay, StepMatrix, explain_waits
from paceline.analysis.model import Ints, RecordedJob
from paceline.profile import COLLECTIVE, COMPUTE


class Priced(NamedTuple):
    findings: list[Slowness]
    replay: Replay | None
    blames_cores: bool = False
    """Whether uneven work would be a finding, had the ranks not waited for cores."""


def find_slowness(
    job: RecordedJob, matrix: StepMatrix, matched: Matched | None, stages: Ints
) -> Priced:
    waits = explain_waits(matched) if matched else None
    replay = Replay(job, matrix, matched, waits, stages)
    on_host = thresholds.ON_HOST_WITHOUT_CPU_WAIT if matrix.cpu_wait is None else thresholds.ON_HOST
    floors = thresholds.ON_DEVICE if job.on_device else on_host
    transfers = Transfers(job, matrix, matched, waits, floors)
    measurer = Measurer(job, matrix, matched, stages, transfers, replay)
    # However little the stages differ, the waiting for the heaviest is not the schedule's.
    min_loss = thresholds.MIN_COST * matrix.step_times.sum()
    faults = [
        fault
        for fault in (*local_faults(job, matrix, matched, stages, floors), *transfers.faults())
        if fault.kind == Kind.IMBALANCE or fault.excess.max(axis=0).sum() >= min_loss
    ]

    findings, blames_cores = [], False
    # Where work varies all the time, its peaks are no faults of their own.
    evening = replay.evening(_fixes(faults))
    varies = evening is not None and evening.variation >= thresholds.MIN_VARIATION
    peaks = [fault for fault in faults if varies and _is_peaks_of_compute(fault)]
    rest = [fault for fault in faults if fault not in peaks or measurer.has_own_line(fault)]
    if unpeaked := replay.evening(_fixes(rest)):
        cost = replay.further_saving(_fixes(rest), unpeaked)
        if cost >= _min_uneven_cost(job, matrix, faults):
            faults, evening = rest, unpeaked
            findings.append(measurer.uneven_work(cost, unpeaked.variation))
        elif matrix.cpu_wait is not None and job.unseen_waits is None:
            blames_cores = cost >= thresholds.MIN_UNEVEN_COST

    all_fixed = replay.saving(_fixes(faults))
    for fault in faults:
        # One slow rank can hide behind another, so each fault is priced with the rest fixed.
        cost = all_fixed - replay.saving([other.fix for other in faults if other is not fault])
        if cost >= _min_cost(fault):
            alone = replay.saving([fault.fix]) if len(faults) > 1 else cost
            findings.append(measurer.finding(fault, cost, alone))
    findings.sort(key=lambda finding: -finding.cost)

    if evening and stages.any():
        fixes: list[Fix | Evening] = [*_fixes(faults), evening]
        if (bubble := replay.bubble(fixes)) >= thresholds.MIN_COST:
            findings.append(measurer.bubble(bubble, replay.bubble(fixes, halved=True)))
    return Priced(findings, replay, blames_cores)


def _fixes(faults: list[Fault]) -> list[Fix]:
    return [fault.fix for fault in faults]


def _is_peaks_of_compute(fault: Fault) -> bool:
    straggles = fault.kind == Kind.STRAGGLER and fault.phase == COMPUTE
    return straggles and fault.pattern != Pattern.STEADY


def _min_uneven_cost(job: RecordedJob, matrix: StepMatrix, faults: list[Fault]) -> float:
    """Waiting for a core looks like uneven work too, and so does unseen waiting for a rank."""
    if job.unseen_waits:
        return np.inf
    if matrix.cpu_wait is None and not job.on_device:
        # The cause is in doubt, so this only keeps a large loss from passing for health.
        return np.inf if faults else thresholds.MIN_DOUBTFUL_UNEVEN_COST
    queued = 0 if matrix.cpu_wait is None else matrix.cpu_wait.max(axis=0).sum()
    noise = float(queued / matrix.step_times.sum())
    return max(thresholds.MIN_UNEVEN_COST, thresholds.MIN_COST + noise)


def _min_cost(fault: Fault) -> float:
    exposed = fault.phase == COLLECTIVE and fault.compared is None
    return thresholds.MIN_EXPOSED_COST if exposed else thresholds.MIN_COST
