"""A suspected fault, and the tests that tell one from an accident."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from paceline.analysis import thresholds
from paceline.analysis.findings import Kind, Line, Pattern
from paceline.analysis.graph import Fix, StepMatrix
from paceline.analysis.model import Bools, Floats, Ints
from paceline.profile import CHECKPOINT

_Rows = TypeVar("_Rows", Ints, list[int], range)


def some_of(rows: _Rows, most: int) -> _Rows:
    """Return at most this many, evenly spread, so that work does not grow with the job's size."""
    return rows[:: max(math.ceil(len(rows) / most), 1)]


@dataclass(frozen=True, eq=False)
class Fault:
    kind: Kind
    phase: int
    pattern: Pattern
    rows: Ints
    """Its ranks, as rows of the matrix."""
    excess: Floats
    """[rank, step]: the time that a fix would take out of the phase."""
    affected: Bools
    """[rank, step]: where it showed."""
    faster: Floats | None = None
    """Of transfers, by wait: the share that a fix would take out."""
    compared: tuple[float, float] | None = None
    """Of a slow link: the time of its transfers, and that of like ones."""
    by_load: bool = False
    """Of an imbalance: whether it is between experts, and not between stages."""
    line: Line | None = None
    """Of the script's code, if the samples found it: the line that proves it."""

    @cached_property
    def fix(self) -> Fix:
        return Fix(self.phase, self.excess, self.kind == Kind.STRAGGLER, self.faster)

    @property
    def slow_steps(self) -> Bools:
        return np.asarray(self.affected.any(axis=0))


def lower_quartile(times: Floats) -> Floats:
    """Return what a healthy rank takes. Up to three in four may be slow."""
    index = (len(times) - 1) // 4
    quartile: Floats = np.partition(times, index, axis=0)[index]
    return quartile


def recurs(losses: Floats, phase: int) -> bool:
    """Whether losses by step are more than an accident."""
    if not losses.any():
        return False
    enough = thresholds.MIN_CHECKPOINTS if phase == CHECKPOINT else thresholds.MIN_RECURRENCES
    count = np.sum(losses >= thresholds.RECURRENCE_SIZE * typical_loss(losses))
    return bool(count >= enough or losses.max() > thresholds.LONG_DELAY_MS)


def typical_loss(losses: Floats) -> float:
    """Return the size from which on losses make up half of their sum."""
    ordered = np.sort(losses)
    return float(ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() / 2)])


def pattern_of(slow: Bools) -> Pattern:
    """A fault that sets in during the run and then stays is steady too."""
    since = slow[np.argmax(slow) :]
    lasting = len(since) >= min(2 * thresholds.MIN_STRETCH, thresholds.STEADY_SHARE * len(slow))
    return (
        Pattern.STEADY
        if lasting and since.mean() >= thresholds.STEADY_SHARE
        else Pattern.INTERMITTENT
    )


def beyond_pauses(losses: Floats, matrix: StepMatrix, elsewhere: Floats | None = None) -> bool:
    """Whether losses by step are more than a virtual machine's pauses would cause.

    Nothing records those. They strike any rank, mostly in its longest phases, so a fault there
    must recur often. One of a single rank need only outnumber its likes `elsewhere`.
    """
    count = np.sum(losses >= typical_loss(losses) / 2)
    if elsewhere is not None:
        enough = thresholds.MIN_RECURRENCES + min(
            int(np.sum(elsewhere >= typical_loss(losses) / 2)), thresholds.MIN_RECURRENCES
        )
    elif losses.sum() > thresholds.MAX_PAUSE_COST * matrix.step_times.sum():
        enough = 2 * thresholds.MIN_RECURRENCES
    else:
        enough = max(2 * thresholds.MIN_RECURRENCES, round(thresholds.PAUSE_SHARE * len(losses)))
    return bool(count >= enough or losses.max() > thresholds.LONG_DELAY_MS)
