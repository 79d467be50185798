"""Finds time that is lost in the script's own code, between the model's passes.

The spans say how long the stepping thread is in none of them. That alone is no fault: it also holds
the loss, and any model that is not observed. So one function must be shown to hold enough of it.
"""

from collections.abc import Callable, Iterator

import numpy as np

from paceline import journal
from paceline.analysis import thresholds
from paceline.analysis.detect._fault import Fault, lower_quartile, pattern_of, some_of, typical_loss
from paceline.analysis.detect._lines import find_line
from paceline.analysis.detect._stacks import SCRIPT, script_time
from paceline.analysis.findings import Kind, Line, Stack
from paceline.analysis.frames import runs_model
from paceline.analysis.graph import StepMatrix
from paceline.analysis.model import NONE, Bools, Floats, Rank, RecordedJob, Segments
from paceline.profile import COMPUTE

_SAMPLED_RANKS = 8


def sees_model(job: RecordedJob) -> bool:
    """Whether the model's work has spans."""
    return journal.WAIT_FOR in job.names or {journal.FORWARD, journal.BACKWARD} <= set(job.names)


def script_faults(
    job: RecordedJob, matrix: StepMatrix, floors: thresholds.Floors
) -> Iterator[Fault]:
    """Yield what the script takes in some steps, and then what it takes in all."""
    if not sees_model(job):
        return
    rows = some_of(range(len(job.ranks)), _SAMPLED_RANKS)
    times = np.array([_times(job, job.ranks[row], matrix, row) for row in rows])
    if (known := ~np.isnan(times).any(axis=0)).sum() < thresholds.MIN_STEPS:
        return
    took = lower_quartile(times[:, known])
    queued = 0 if matrix.cpu_wait is None else matrix.cpu_wait[rows][:, known]
    certain, step = lower_quartile(times[:, known] - queued), matrix.step_times[known].mean()
    numbers = matrix.numbers[known]

    def line_of(slow: Bools, usual: Bools, min_share: float) -> Line | None:
        there, elsewhere = (
            {job.ranks[row].number: numbers[each] for row in rows} for each in (slow, usual)
        )
        return find_line(
            job, there, elsewhere, SCRIPT, min_share=min_share, ignore=_model_test(job)
        )

    usual = float(np.quantile(took, thresholds.USUAL_WORK_QUANTILE))
    slow = certain > usual + max(floors.spike, usual)
    slow &= took - usual >= thresholds.RECURRENCE_SIZE * typical_loss((took - usual) * slow)
    excess = (took - usual) * slow
    if slow.sum() >= thresholds.MIN_RECURRENCES and excess.mean() >= thresholds.MIN_COST * step:
        if line := line_of(slow, ~slow, thresholds.MIN_LINE_SHARE):
            yield _fault(matrix, known, slow, excess * min(line.ms / excess[slow].mean(), 1), line)
        took, certain = took[~slow], certain[~slow]
    else:
        slow = np.zeros_like(slow)
    least = thresholds.MIN_SCRIPT_COST * step
    # On a busy machine any code takes long, but not in the best steps.
    always = max(np.median(certain), np.quantile(took, thresholds.BEST_STEPS_QUANTILE))
    if always > floors.shared and took.mean() >= least:
        whole = times[:, known][:, ~slow].mean()  # As the samples have it, with any straggler's.
        line = line_of(~slow, np.zeros_like(slow), least / whole)
        if line and (ms := line.ms - (whole - took.mean())) >= least:
            excess = np.full(len(slow), ms)
            excess[~slow] *= took / took.mean()
            yield _fault(matrix, known, np.ones_like(slow), excess, line)


def queued_stragglers(
    job: RecordedJob, matrix: StepMatrix, floors: thresholds.Floors, blamed: set[int]
) -> Iterator[Fault]:
    """Yield the ranks of a small job whose script the wait for a core hid from the usual search.

    That wait strikes all ranks and lines alike, so it cannot explain a line that one alone runs.
    """
    if matrix.cpu_wait is None or not 1 < len(job.ranks) <= _SAMPLED_RANKS or not sees_model(job):
        return
    times = np.array([_times(job, rank, matrix, row) for row, rank in enumerate(job.ranks)])
    times = np.nan_to_num(times)
    usual = lower_quartile(times)
    for row in sorted(set(range(len(times))) - blamed):
        excess = times[row] - usual
        slow = excess > np.maximum(floors.spike, usual)
        slow &= excess >= thresholds.RECURRENCE_SIZE * typical_loss(excess * slow)
        least = thresholds.MIN_SCRIPT_COST * matrix.step_times.sum()
        if slow.sum() < 2 * thresholds.MIN_RECURRENCES or excess[slow].sum() < least:
            continue
        there = {job.ranks[row].number: matrix.numbers[slow]}
        peers = {r.number: matrix.numbers[slow] for r in job.ranks if r.number not in there}
        line = find_line(job, there, peers, SCRIPT, ignore=_model_test(job))
        if line and line.is_new:
            affected = np.outer(np.arange(len(times)) == row, slow)
            cut = affected * excess * min(line.ms / excess[slow].mean(), 1)
            pattern, rows = pattern_of(slow), np.array([row])
            yield Fault(Kind.STRAGGLER, COMPUTE, pattern, rows, cut, affected, line=line)


def _model_test(job: RecordedJob) -> Callable[[Stack], bool]:
    """Return a test of whether a stack in no span is the model's work nevertheless.

    So are the loop's lines from the forward pass to the update, which make the loss and treat the
    gradients, if the spans show much time there. The functions that they call are not.
    """
    segments, later = job.ranks[0].spans.segments(), (journal.BACKWARD, journal.OPTIMIZER)
    lengths = np.diff(segments.edges)
    between = lengths[(segments.name == NONE) & _before(job, segments, *later)].sum()
    first, *others = (
        job.sources.get(name, "").rpartition(":") for name in (journal.FORWARD, *later)
    )
    file = first[0]
    lines = [int(line) for at, _, line in (first, *others) if at == file and line.isdecimal()]
    if not lines or between < thresholds.MIN_COST * lengths.sum():
        return runs_model
    return lambda stack: (
        runs_model(stack)
        or any(frame.file == file and lines[0] <= frame.line <= max(lines) for frame in stack[-1:])
    )


def _before(job: RecordedJob, segments: Segments, *names: str) -> Bools:
    """By segment: whether a span of one of these names comes next."""
    wanted = [at for at, name in enumerate(job.names) if name in names]
    return np.append(np.isin(segments.name[1:], wanted), False)[: len(segments.name)]


def _times(job: RecordedJob, rank: Rank, matrix: StepMatrix, row: int) -> Floats:
    """Return the time in no span by step, or NaN where the spans are gone."""
    segments, start, end = rank.spans.segments(), matrix.start[row], matrix.end[row]
    if not len(segments.name):
        return np.full(len(start), np.nan)
    counted = segments.name == NONE
    if rank.idle_by_step:
        # A host that waits for the loss's kernels cannot be told from one that holds them up.
        counted &= ~_before(job, segments, journal.BACKWARD)
    times = script_time(segments, start, end, counted)
    if rank.idle_by_step:
        times = np.minimum(times, np.interp(matrix.numbers, *rank.idle_by_step))
    return np.where(start >= segments.edges[0], times, np.nan)


def _fault(matrix: StepMatrix, known: Bools, slow: Bools, excess: Floats, line: Line) -> Fault:
    """Steps without spans are taken to lose the mean."""
    lost, steps = np.full(len(known), excess.mean()), np.full(len(known), slow.all())
    lost[known], steps[known] = excess, slow
    cut, affected = (np.broadcast_to(each, matrix.start.shape) for each in (lost, steps))
    cut = np.minimum(cut, matrix.spent[COMPUTE])
    rows = np.arange(len(cut))
    return Fault(Kind.BOTTLENECK, COMPUTE, pattern_of(steps), rows, cut, affected, line=line)
