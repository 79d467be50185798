"""Tells faults from noise, in each phase's times by rank and step.

A phase is searched in a fixed order, and what one search finds is taken out before the next: ranks
that are always slower than their peers, then ranks that are in some steps, then what all ranks
lose alike. Whether a fault matters is for the replay to say.
"""

from collections.abc import Iterator

import numpy as np

from paceline.analysis import thresholds
from paceline.analysis.detect._fault import Fault, beyond_pauses, lower_quartile, pattern_of, recurs
from paceline.analysis.findings import Kind, Pattern
from paceline.analysis.graph import StepMatrix
from paceline.analysis.model import Bools, Floats
from paceline.profile import COMPUTE, INPUT

_QUARTILE_SIGMAS = 0.675  # From the median to a quartile of a normal distribution.


class Search:
    """Finds a job's faults. Its searches take `times`: one phase's, by [rank, step]."""

    def __init__(self, matrix: StepMatrix, floors: thresholds.Floors) -> None:
        self._matrix = matrix
        self._floors = floors
        self._everyone = np.arange(len(matrix.start))
        known = matrix.cpu_wait is not None
        self._cpu_wait = np.zeros_like(matrix.start) if matrix.cpu_wait is None else matrix.cpu_wait
        self._max_noise = thresholds.MAX_NOISE * matrix.typical_step if known else np.inf

    def faults(self, phase: int, times: Floats) -> Iterator[Fault]:
        # A search leaves out ranks that lose far less than the worst, so it runs again.
        for search in (self.steady, self.steady, self._spikes, self._spikes, self._shared):
            if times.any() and (fault := search(phase, times)):
                times = times - fault.excess
                yield fault

    def steady(self, phase: int, times: Floats) -> Fault | None:
        """Find ranks that trail their peers in most steps, by more than chance would."""
        behind = times - lower_quartile(times)
        gap = np.median(behind, axis=1)
        usual = lower_quartile(gap)
        noise = np.maximum(_spread(behind), _spread(lower_quartile(times)))
        shown = behind > usual + (gap[:, None] - usual) * thresholds.GAP_SHOWN
        always = shown.mean(axis=1) >= thresholds.STEADY_SHARE
        gap = gap - usual
        least = max(self._floors.gap, thresholds.MIN_GAP * self._matrix.typical_step)
        clear = gap > np.maximum(least, thresholds.SIGMAS * noise / np.sqrt(times.shape[1] / 2))
        slow = always & clear & ~self._explained_by_cpu_wait(gap)
        if not slow.any():
            return None
        slow &= gap >= thresholds.MINOR_LOSS * gap[slow].max()
        affected = np.outer(slow, _while_it_lasted(shown[slow].any(axis=0)))
        excess = np.maximum(times - np.median(times[~slow], axis=0), 0) * affected
        return Fault(Kind.STRAGGLER, phase, Pattern.STEADY, np.flatnonzero(slow), excess, affected)

    def _explained_by_cpu_wait(self, gap: Floats) -> Bools:
        """By rank: whether all ranks queue for cores, and its longer queue explains its gap."""
        typical = np.median(self._cpu_wait, axis=1)
        least = lower_quartile(self._cpu_wait.mean(axis=1))
        explains = typical - lower_quartile(typical) > thresholds.CPU_WAIT_EXPLAINS * gap
        return np.asarray(explains & (least > thresholds.SHARED_CPU_WAIT * typical))

    def _spike_limit(self, phase: int, times: Floats, base: Floats) -> float:
        """Return how far a healthy rank may trail `base` in one step."""
        between_steps = float(_spread(base))
        between_ranks = 0.0
        if len(times) >= thresholds.MIN_RANKS_FOR_SPREAD:
            between_ranks = float(np.median(np.median(times, axis=0) - base)) / _QUARTILE_SIGMAS
        noise = min(thresholds.SIGMAS * max(between_steps, between_ranks), self._max_noise)
        return max(self._floors.spike, noise) + self._workers_cpu_wait(phase)

    def _spikes(self, phase: int, times: Floats) -> Fault | None:
        """Find ranks that are far slower than their peers in some steps, or take turns at it."""
        base = lower_quartile(times)
        limit = self._spike_limit(phase, times, base)
        own = times - base - self._cpu_wait
        # Outside compute, it must also have taken twice as long as its peers.
        affected = own > limit + (0 if phase == COMPUTE else base)
        lost = np.sum(own * affected, axis=1)
        if not lost.any():
            return None
        main = lost >= thresholds.MINOR_LOSS * lost.max()
        slow_steps = affected[main].any(axis=0).sum()
        many = main.sum() > min(2, len(times) / 2)
        most_turns = affected[main].sum(axis=1).max()
        rotating = many and most_turns < thresholds.MAX_TURN_SHARE * slow_steps
        blamed = lost >= thresholds.MINOR_ROTATING_LOSS * lost.max() if rotating else main
        affected &= blamed[:, None]
        losses = np.max(own * affected, axis=0)
        if not recurs(losses, phase):
            return None
        if phase == COMPUTE:
            pauses = np.maximum(np.max(own * ~affected, axis=0), base - np.median(base))
            if not beyond_pauses(losses, self._matrix, pauses if main.sum() == 1 else None):
                return None
        # The fault is proven. Add the steps, and if it rotates the ranks, where it looks alike.
        peers = np.nanmedian(np.where(times - base > limit, np.nan, times), axis=0)
        alike = times - peers > thresholds.SIMILAR_LOSS * np.median((times - peers)[affected])
        named = affected.any(axis=1)
        if rotating:
            named |= alike.sum(axis=1) > np.median(alike[named].sum(axis=1)) / 2
        rows = np.flatnonzero(named)
        affected[rows] |= alike[rows]
        pattern = Pattern.ROTATING if rotating else pattern_of(affected.sum(axis=0) > 0)
        excess = np.maximum(times - peers, 0) * affected
        if phase != COMPUTE and not rotating and not named.all():
            # A fix also takes the delays that are too small to prove anything by themselves.
            behind = (times[rows] - np.median(times[~named], axis=0)) * ~affected[rows]
            excess[rows] += _net_loss(behind)
        return Fault(Kind.STRAGGLER, phase, pattern, rows, excess, affected)

    def _shared(self, phase: int, times: Floats) -> Fault | None:
        """Find time that all ranks lose alike, in every step or else in some."""
        if phase == COMPUTE:  # That is what the job is for.
            return None
        base = lower_quartile(times)
        floor = self._floors.shared
        # On a busy machine even a ready batch takes long, but not in the best steps.
        best = np.quantile(times, thresholds.BEST_STEPS_QUANTILE)
        certain = max(np.median(times - self._cpu_wait), best)
        if floor < np.median(base) < thresholds.MAX_CPU_WAIT_INFLATION * certain:
            return self._bottleneck(phase, times, base > floor)
        own = lower_quartile(times - self._cpu_wait)
        slow = own > floor + self._workers_cpu_wait(phase)
        if not recurs(own[slow], phase):
            return None
        return self._bottleneck(phase, np.maximum(times - np.median(base), 0), base > floor)

    def _workers_cpu_wait(self, phase: int) -> float:
        """Guess how long the phase's workers and threads queue for cores, which nothing records."""
        if phase not in (INPUT, COMPUTE):
            return 0
        return float(np.quantile(self._cpu_wait, thresholds.WORKERS_CPU_WAIT_QUANTILE))

    def _bottleneck(self, phase: int, excess: Floats, slow: Bools) -> Fault:
        affected = np.broadcast_to(slow, self._matrix.start.shape)
        return Fault(
            Kind.BOTTLENECK, phase, pattern_of(slow), self._everyone, excess * affected, affected
        )


def _net_loss(behind: Floats) -> Floats:
    """Return each rank's losses, scaled down by what it gains in other steps, which is jitter."""
    lost = np.maximum(behind, 0)
    net = np.maximum(behind.sum(axis=1), 0) / np.maximum(lost.sum(axis=1), np.finfo(float).tiny)
    return np.asarray(lost * net[:, None])


def _while_it_lasted(shown: Bools) -> Bools:
    """By step: all but a stretch at either end in which a steady fault mostly does not show."""
    lasted = np.ones(len(shown), bool)
    for its, seen in ((lasted, shown), (lasted[::-1], shown[::-1])):
        balance = np.cumsum(np.where(seen, 1, -1))
        if balance.min() <= -thresholds.MIN_STRETCH:
            its[: balance.argmin() + 1] = False
    return lasted


def _spread(times: Floats) -> Floats:
    """Return the standard deviation over the steps, in a form that outliers do not move."""
    spread: Floats = np.median(abs(times - np.median(times, axis=-1, keepdims=True)), axis=-1)
    return 1.48 * spread  # Sigmas per median absolute deviation, in a normal distribution.
