"""How a job ended, if not well: by a crash, in a hang, or stopped from outside.

One failure brings on others, and the order in which they were noted proves little: a victim can
report a closed connection before anyone sees the culprit die. So failures are sorted by kind
first, and by time only within a kind.
"""

import math
import re
import signal
from dataclasses import dataclass
from enum import IntEnum

from paceline.diagnosis import _stacks
from paceline.diagnosis._hangs import EVEN_OUT_THE_STEPS, SILENCE_MS, find_hang
from paceline.diagnosis._job import Job, Rank
from paceline.diagnosis._verdict import Finding
from paceline.diagnosis._words import counted, name_ranks, sentence

_LOST_PEER = re.compile(
    r"(?i)gloo/transport|Dist(Network|Store)Error|StoreError|ncclRemoteError|remote process exited"
    r"|communicator was aborted|failed to recv|connection was likely closed"
)
_LOST_CONNECTION = re.compile(r"(?i)connection (closed|reset|refused)|broken ?pipe|socket closed")
_JOINS_RANKS = re.compile(r"(?i)gloo|nccl|c10d|torch.distributed|(jax|xla)RuntimeError")
_TIMED_OUT = re.compile(
    r"(?i)timed out waiting|collective operation timeout|StoreTimeoutError|wait timeout after"
)
_ASKS_TO_STOP = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_ADVICE_BY_SIGNAL: dict[int, str] = {
    signal.SIGKILL: "Look in the host's kernel log (dmesg) for the out-of-memory killer, the "
    "usual sender of SIGKILL.",
    signal.SIGABRT: "Read the end of this rank's output. Native code gave up, as gloo does when "
    "ranks' collectives differ, and NCCL's watchdog when one times out.",
}
_NATIVE_FAULT = "Native code failed. Run that rank under gdb, or load its core dump, to see where."
_CHECK_THE_HOST = "Check whether its host went down, lost its network or killed the whole task."


class _Blame(IntEnum):
    """How surely a failure is the rank's own."""

    OWN = 0
    LIKELY = 1  # An abort or a broken connection, which a peer's failure can also bring on.
    VICTIM = 2


@dataclass(frozen=True)
class _Failure:
    rank: Rank
    blame: _Blame
    time: float
    what: str
    advice: str


@dataclass(frozen=True)
class Ending:
    status: str
    reason: str
    finding: Finding | None = None


def find_ending(job: Job) -> Ending | None:
    failures = sorted(filter(None, map(_failure, job.ranks)), key=lambda f: (f.blame, f.time))
    first = failures[0] if failures else None
    stop = min(filter(None, map(_stop, job.ranks)), default=None)
    stalls = [note for rank in job.ranks for note in rank.noted("stall")]
    fatal = [stall.time for stall in stalls if stall.fields.get("fatal")]
    # What fails once the job is being ended is no crash. Clock error is held against the failure.
    ended_at = min([*fatal, stop[0] if stop else math.inf])
    error = 2 * max(rank.clock_uncertainty or 0 for rank in job.ranks)
    stuck = bool(stalls) and _stuck_since(job, max(stall.time for stall in stalls))
    if first and first.blame != _Blame.VICTIM and first.time <= ended_at + error:
        # NCCL's watchdog ends a hang by aborting a rank that waits.
        if first.blame == _Blame.LIKELY and stuck and first.rank.number not in find_hang(job).ranks:
            return _hung(job)
        return _crashed(job, first, failures)
    timed_out = any(_TIMED_OUT.search(_stacks.traceback_of(f.rank)) for f in failures)
    if fatal or stuck or timed_out or (first and job.never_started):
        return _hung(job)
    if gone := _gone(job, failures, stop[0] if stop else None):
        return _crashed(job, gone, failures)
    if first and job.absent and not (stop and stop[0] < first.time):
        return _vanished(job, first, failures)
    if stop:
        return Ending("stopped", f"The job was stopped from outside, by {_signal_name(stop[1])}.")
    return _crashed(job, first, failures) if first else None


def _stop(rank: Rank) -> tuple[float, int] | None:
    """Return when, and by which signal, the rank was told from outside to stop."""
    for note in rank.noted("stopping")[:1]:
        outside = note.fields.get("why") == "signal"
        return (note.time, note.fields.get("signal", signal.SIGTERM)) if outside else None
    if _stacks.error_of(rank).startswith("KeyboardInterrupt"):
        return rank.noted("exception")[-1].time, signal.SIGINT
    for note in rank.noted("exit"):
        status = note.fields.get("status", 0)
        for number in _ASKS_TO_STOP:
            if status in (-number, 128 + number):
                return note.time, number
    return None


def _failure(rank: Rank) -> _Failure | None:
    error = _stacks.error_of(rank)
    exception, ended, stopping = map(rank.last, ("exception", "exit", "stopping"))
    if exception and not error.startswith(("KeyboardInterrupt", "SystemExit")):
        provoked = stopping is not None and stopping.time < exception.time
        blame = _Blame.VICTIM if provoked else _blame_for(_stacks.traceback_of(rank))
        advice = "Start from this rank's traceback. The errors of the others follow from it."
        return _Failure(rank, blame, exception.time, f"raised {error}", advice)
    status = rank.exit_status
    if not ended or not status or (not stopping and _stop(rank)):
        return None
    if stopping and (status > 0 or -status in (*_ASKS_TO_STOP, signal.SIGKILL, signal.SIGABRT)):
        return None
    if status > 0:
        advice = "Read the end of this rank's output: it chose to exit."
        return _Failure(rank, _Blame.OWN, ended.time, f"exited with status {status}", advice)
    return _Failure(
        rank,
        _Blame.LIKELY if -status == signal.SIGABRT else _Blame.OWN,
        ended.time,
        f"was killed by {_signal_name(-status)}",
        _ADVICE_BY_SIGNAL.get(-status, _NATIVE_FAULT),
    )


def _blame_for(traceback: str) -> _Blame:
    if _LOST_PEER.search(traceback) or _TIMED_OUT.search(traceback):
        return _Blame.VICTIM
    if _LOST_CONNECTION.search(traceback):  # The script may have its own, as to a file server.
        return _Blame.VICTIM if _JOINS_RANKS.search(traceback) else _Blame.LIKELY
    return _Blame.OWN


def _gone(job: Job, failures: list[_Failure], stopped_at: float | None) -> _Failure | None:
    """Return a rank that left without failing, or without a word, before the others ended."""
    ends = [failure.time for failure in failures] + ([] if stopped_at is None else [stopped_at])
    if not ends:
        return None
    failed = {failure.rank.number for failure in failures}
    rest = [rank for rank in job.ranks if rank.number not in failed and rank.notes]
    for rank in sorted(rest, key=lambda rank: rank.notes[-1].time):
        last = rank.notes[-1].time
        lost_first = bool(failures) and (stopped_at is None or failures[0].time < stopped_at)
        if rank.finished and lost_first:
            what = "finished while the others went on"
            return _Failure(rank, _Blame.OWN, last, what, EVEN_OUT_THE_STEPS)
        silent = rank.exit_status is None and not rank.last("stopping") and not _stop(rank)
        if silent and (lost_first or last < min(ends) - SILENCE_MS):
            return _Failure(rank, _Blame.OWN, last, "went silent", _CHECK_THE_HOST)
    return None


def _stuck_since(job: Job, time: float) -> bool:
    if all(rank.finished for rank in job.ranks):
        return False
    return not any(len(rank.steps.end) and rank.steps.end.max() > time for rank in job.ranks)


def _hung(job: Job) -> Ending:
    finding = find_hang(job)
    return Ending("hung", finding.summary, finding)


def _crashed(job: Job, first: _Failure, failures: list[_Failure]) -> Ending:
    rank = first.rank
    frames = _stacks.raised_at(rank) or _stacks.seen_at(rank)
    error = _stacks.error_of(rank)
    source = _stacks.users_line(frames)
    evidence = [f"it had finished {counted(rank.steps_done, 'step')}"]
    if alike := [f.rank.number for f in failures[1:] if f.what == first.what]:
        evidence.append(f"{name_ranks(alike)} then failed in the same way")
    if others := {f.rank.number for f in failures} - {rank.number, *alike}:
        evidence.append(f"{name_ranks(others)} failed in its wake")
    finding = Finding(
        kind="crash",
        ranks=[rank.number],
        summary=f"Rank {rank.number} {first.what.rstrip('.')}.",
        evidence=" ".join(map(sentence, evidence)),
        advice=first.advice,
        source=source,
        host=job.common_host([rank.number]),
        stack=[*frames, error] if error else frames,
    )
    return Ending("crashed", finding.summary, finding)


def _vanished(job: Job, first: _Failure, victims: list[_Failure]) -> Ending:
    """All who failed had lost a peer, and only the ranks without a journal can be that peer."""
    finding = Finding(
        kind="crash",
        ranks=job.absent,
        summary=sentence(f"{name_ranks(job.absent)} vanished, and left no journal"),
        evidence=f"The connection to a peer broke on {name_ranks(v.rank.number for v in victims)}. "
        f"First, rank {first.rank.number} {first.what.rstrip('.')}.",
        advice=_CHECK_THE_HOST,
        stack=[],
    )
    return Ending("crashed", finding.summary, finding)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
