"""From a profile to a job's status and findings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from paceline.analysis import machines, thresholds
from paceline.analysis.detect import Speed, measure_speed
from paceline.analysis.dumps import read_dumps
from paceline.analysis.failures import find_ending, find_hang_in_dumps, find_missing_end
from paceline.analysis.findings import (
    Anomaly,
    Caveat,
    Difference,
    Ending,
    Hang,
    Status,
    Stop,
    Topic,
)
from paceline.analysis.history import Activity, History, is_stall, split_time
from paceline.analysis.model import RecordedJob
from paceline.analysis.read import read_job
from paceline.profile import Profile

# Other caveats say which steps were judged, or how the recording was read.
_HIDES_FAULTS = {Topic.BUSY_MACHINE, Topic.DROPPED_SPANS, Topic.RECORDING_GAP}


@dataclass(frozen=True)
class Analysis:
    job: RecordedJob
    status: Status
    obstacle: Caveat | None = None
    """Why the status is `unknown`."""
    ending: Ending | None = None
    """Why it is `hung`, `crashed` or `stopped`."""
    speed: Speed | None = None
    anomalies: list[Anomaly] = field(default_factory=list)
    caveats: list[Caveat] = field(default_factory=list)
    history: History | None = None
    started: float | None = None
    """When `time` began, in milliseconds since the epoch."""
    time: dict[Activity, float] = field(default_factory=dict)


def analyze(profile: Profile, past: History | None = None, *, excerpt: bool = False) -> Analysis:
    """Judge a job, or a window of its steps.

    Args:
        past: The `history` of the window before.
        excerpt: Whether the job went on after these steps, so that no end is to be expected.
    """
    job = read_job(profile)
    if not job.ranks:
        return Analysis(job, Status.UNKNOWN, Caveat(Topic.NOTHING_RECORDED), history=past)
    speed, anomalies = measure_speed(job, past), list(machines.anomalies(job))
    ending = None if excerpt else find_ending(job)
    no_end = None if excerpt or ending else find_missing_end(job)
    started, time = split_time(speed.history, job, speed.matrix, ending, excerpt=excerpt)
    doubts = [] if ending else list(filter(None, (no_end, speed.obstacle, *speed.doubts)))
    caveats = list(_caveats(job, speed, is_alone=past is None and not excerpt))
    if ending or speed.findings:
        # What was found stands, though the job may be running and parts of it unseen.
        obstacle = no_end if no_end and no_end.topic != Topic.STILL_RUNNING else None
    else:
        obstacle = next(chain(doubts, _contradictions(speed, caveats, anomalies)), None)
    status = _status(ending, obstacle, speed)
    if job.absent and status != Status.UNKNOWN:
        caveats.insert(0, Caveat(Topic.UNRECORDED_RANKS, job.absent))
    caveats = [caveat for caveat in (*doubts, *caveats) if caveat is not obstacle]
    known_start = started if job.origin else None
    return Analysis(
        job, status, obstacle, ending, speed, anomalies, caveats, speed.history, known_start, time
    )


def analyze_dumps(paths: Sequence[str]) -> Analysis:
    """Find the cause of a hang in the files of PyTorch's Flight Recorder."""
    job = read_dumps(paths)
    if len(job.absent) >= max(len(job.ranks), 2):  # As from one of two hosts.
        too_few = Caveat(Topic.TOO_FEW_DUMPS, part=(len(job.ranks), job.world_size))
        return Analysis(job, Status.UNKNOWN, too_few)
    caveats = [Caveat(Topic.UNRECORDED_RANKS, job.absent)] if job.absent else []
    if hang := find_hang_in_dumps(job):
        return Analysis(job, Status.HUNG, ending=hang, caveats=caveats)
    return Analysis(job, Status.UNKNOWN, Caveat(Topic.NO_WAIT_IN_DUMPS), caveats=caveats)


def _status(ending: Ending | None, obstacle: Caveat | None, speed: Speed) -> Status:
    match ending:
        case None if obstacle:
            return Status.UNKNOWN
        case None:
            return Status.SLOW if speed.findings else Status.HEALTHY
        case Hang():
            return Status.HUNG
        case Stop():
            return Status.STOPPED
        case _:
            return Status.CRASHED


def _caveats(job: RecordedJob, speed: Speed, *, is_alone: bool) -> Iterator[Caveat]:
    yield from job.caveats
    if job.unread_steps and is_alone:
        yield Caveat(Topic.EARLIER_STEPS, count=job.unread_steps)
    if speed.suspended_steps:
        yield Caveat(Topic.SUSPENDED, count=speed.suspended_steps, ms=speed.suspended_ms)
    if speed.cpu_wait_share >= thresholds.BUSY_CPU_WAIT or speed.blames_cores:
        yield Caveat(Topic.BUSY_MACHINE, share=speed.cpu_wait_share)


def _contradictions(
    speed: Speed, caveats: list[Caveat], anomalies: list[Anomaly]
) -> Iterator[Caveat]:
    """Yield what `healthy` could not stand beside, although nothing was found."""
    yield from (caveat for caveat in caveats if caveat.topic in _HIDES_FAULTS)
    hindered = [each.ranks for each in anomalies if not isinstance(each, Difference)]
    if hindered:
        yield Caveat(Topic.HINDERED_DEVICES, sorted(set(chain(*hindered))))
    times, usual = speed.matrix.step_times, speed.matrix.typical_step
    pauses = speed.matrix.pauses
    stalled = (times - pauses - usual)[is_stall(times - pauses, usual)].sum()
    if stalled >= thresholds.WARNING_SHARE * times.sum():
        yield Caveat(Topic.STALLED, share=float(stalled / times.sum()))
