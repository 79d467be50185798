"""The steps that all ranks finished, side by side."""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np

from paceline.analysis import thresholds
from paceline.analysis.model import NONE, Bools, Floats, Ints, RankSteps, RecordedJob
from paceline.profile import CHECKPOINT, COLLECTIVE, COMPILE, EVALUATION


@dataclass(frozen=True)
class StepMatrix:
    """Arrays of [rank, step]. A row is an index into `RecordedJob.ranks`."""

    numbers: Ints
    start: Floats
    end: Floats
    spent: Floats
    """[phase, rank, step]."""
    cpu_wait: Floats | None
    finished: int
    """How many steps there were, with those left out."""
    first_warm_step: int = 0
    """The number of the step that follows warm-up."""
    suspended_ms: Floats = field(default_factory=lambda: np.zeros(0))
    """The time of each step left out because the whole job was suspended."""

    def __getitem__(self, steps: Bools) -> "StepMatrix":
        return replace(
            self,
            numbers=self.numbers[steps],
            start=self.start[:, steps],
            end=self.end[:, steps],
            spent=self.spent[:, :, steps],
            cpu_wait=None if self.cpu_wait is None else self.cpu_wait[:, steps],
        )

    @property
    def own_time(self) -> Floats:
        """The time outside collectives."""
        time: Floats = self.spent.sum(axis=0) - self.spent[COLLECTIVE]
        return time

    @property
    def pauses(self) -> Floats:
        """By step: the longest that a rank spent on checkpoints, compilation and evaluation."""
        time: Floats = self.spent[[CHECKPOINT, COMPILE, EVALUATION]].sum(axis=0).max(axis=0)
        return time

    @cached_property
    def step_times(self) -> Floats:
        times: Floats = np.mean(self.end - self.start, axis=0)
        return times

    @cached_property
    def typical_step(self) -> float:
        return float(np.median(self.step_times))

    def steps_at(self, row: int, start: Floats, end: Floats) -> Ints:
        """Return the column of the step in which each of a rank's intervals starts, or `NONE`.

        An empty one at a step's end is in that step, as the slowest rank's last wait can be.
        """
        times = np.where(end == start, np.nextafter(start, -np.inf), start)
        step = np.searchsorted(self.start[row], times, side="right") - 1
        return np.where((step >= 0) & (times < self.end[row, step]), step, NONE).astype(np.int32)


def side_by_side(by_rank: list[RankSteps]) -> StepMatrix:
    """Return all the steps that every rank finished."""
    common = reduce(np.intersect1d, (each.number for each in by_rank))
    steps = [each[np.searchsorted(each.number, common)] for each in by_rank]
    cpu_wait = np.array([each.cpu_wait for each in steps])
    return StepMatrix(
        numbers=common,
        start=np.array([each.start for each in steps]),
        end=np.array([each.end for each in steps]),
        spent=np.stack([each.spent.T for each in steps], axis=1),
        cpu_wait=None if np.isnan(cpu_wait).all() else np.nan_to_num(cpu_wait),
        finished=len(common),
    )


def step_matrix(job: RecordedJob) -> StepMatrix:
    """Return the steps to judge: no warm-up, no suspension, and no compilation unless repeated."""
    steps = side_by_side([rank.steps for rank in job.ranks])
    numbers, times = steps.numbers, steps.step_times
    suspended = np.all([_near(numbers, rank.suspended_steps) for rank in job.ranks], axis=0)
    warm_up = 0 if job.unread_steps else _warm_up(numbers, times - steps.pauses)
    kept = ~suspended & (np.arange(len(numbers)) >= warm_up)
    compiles = steps.spent[COMPILE] > 0
    if (compiles & kept).sum(axis=1).max() < thresholds.MIN_COMPILATIONS:
        # The other ranks may wait for it in the step after.
        later = numbers[compiles.any(axis=0) & kept]
        kept &= ~np.isin(numbers, [later, later + 1])
    return replace(
        steps[kept],
        finished=min(rank.steps_done for rank in job.ranks) if job.unread_steps else len(numbers),
        first_warm_step=int(numbers[warm_up - 1]) + 1 if warm_up else 0,
        suspended_ms=times[suspended],
    )


def _near(numbers: Ints, steps: list[int]) -> Bools:
    """At any moment, ranks may be one step apart."""
    return np.isin(numbers, np.add.outer(steps, [-1, 0, 1]))


def _warm_up(numbers: Ints, times: Floats) -> int:
    if len(numbers) < 2:
        return 0
    skip = int(numbers[0] == 0)
    usual = np.median(times)
    longest = max(2, thresholds.MAX_WARM_UP_SHARE * len(times))
    while skip < longest and times[skip] > thresholds.WARM_UP_FACTOR * usual:
        skip += 1
    # A step like those that come again later is a fault that struck early.
    while skip > int(numbers[0] == 0) and _recurs(times[skip - 1], times[skip:]):
        skip -= 1
    return skip


def _recurs(time: float, later: Floats) -> bool:
    return bool(np.sum(abs(later / time - 1) < thresholds.LIKE_STEP) >= thresholds.MIN_RECURRENCES)
