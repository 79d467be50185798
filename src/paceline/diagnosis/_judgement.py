"""From a job to its verdict."""

from dataclasses import dataclass

from paceline.diagnosis import _machines, _slowness
from paceline.diagnosis._collectives import Calls, match_collectives
from paceline.diagnosis._endings import find_ending
from paceline.diagnosis._job import Job
from paceline.diagnosis._ledger import Ledger, ledger_of
from paceline.diagnosis._verdict import Finding, Verdict
from paceline.diagnosis._words import name_ranks, sentence

_NOTABLE = 0.2  # The share of the time from which on something earns a warning.


@dataclass(frozen=True)
class Judgement:
    """A verdict with what it was drawn from, which the report shows."""

    verdict: Verdict
    job: Job
    ledger: Ledger | None = None
    calls: Calls | None = None


def judge(job: Job) -> Judgement:
    if not job.ranks:
        reason = "Nothing was recorded."
        return Judgement(Verdict(status="unknown", reason=reason, world_size=0, steps=0), job)
    ledger = ledger_of(job)
    calls = match_collectives(job, ledger)
    obstacle = _slowness.obstacle(job, ledger, calls)
    findings = [] if obstacle else _slowness.find_slowness(job, ledger, calls)
    status, reason = _status_by_speed(findings, obstacle)
    if ending := find_ending(job):
        status, reason = ending.status, ending.reason
        findings = [ending.finding, *findings] if ending.finding else findings
    warnings = _warnings(job, ledger, healthy=status == "healthy")
    if ending and job.absent:
        warnings.insert(0, f"nothing was recorded of {name_ranks(job.absent)}")
    verdict = Verdict(
        status=status,
        reason=reason,
        world_size=job.world_size,
        steps=ledger.finished,
        step_ms=round(ledger.typical_step, 3) if len(ledger.numbers) else None,
        findings=findings,
        warnings=[sentence(text.rstrip(".")) for text in warnings if text],
        clock_uncertainty_ms=_clock_uncertainty(job),
        attempt=job.attempt,
    )
    return Judgement(verdict, job, ledger, calls)


def _clock_uncertainty(job: Job) -> float | None:
    """Return the worst rank's, unless some rank's clock was never compared with the others'."""
    known = [rank.clock_uncertainty for rank in job.ranks if rank.clock_uncertainty is not None]
    return round(max(known), 3) if len(known) == len(job.ranks) else None


def _status_by_speed(findings: list[Finding], obstacle: str | None) -> tuple[str, str]:
    if obstacle:
        return "unknown", sentence(obstacle)
    if findings:
        return "slow", findings[0].summary
    return "healthy", f"No rank and no phase wastes {_slowness.LEAST_COST:.0%} of the time."


def _warnings(job: Job, ledger: Ledger, *, healthy: bool) -> list[str]:
    warnings = [*_machines.warnings(job), *job.caveats]
    if ledger.interlude_time:
        share = ledger.interlude_time / (ledger.interlude_time + ledger.step_times.sum())
        if share >= _NOTABLE:
            warnings.append(
                f"steps with evaluation or compilation, {share:.0%} of the time, are left out"
            )
    if ledger.cpu_wait is not None:
        starved = ledger.cpu_wait.mean(axis=0).sum() / ledger.step_times.sum()
        if starved >= (_slowness.LEAST_COST if healthy else _NOTABLE):
            warnings.append(
                f"the machine is busy: ranks spent {starved:.0%} of their time waiting for a "
                "core, which is taken as noise and can hide a small fault"
            )
    return warnings
