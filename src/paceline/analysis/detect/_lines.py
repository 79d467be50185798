"""Names the line that holds the lost time, from the stacks of slow steps less those of usual ones.

A *suspect* is a function outside the frameworks, with all that it calls. Of those that hold nearly
as much of the loss as any, the innermost is named. The loop that runs the whole step would hold
everything, so of such a function only single lines are suspects.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from paceline.analysis import thresholds
from paceline.analysis.detect._stacks import Sampled, Steps, Tally, sampled
from paceline.analysis.findings import Line, Stack
from paceline.analysis.frames import is_framework, is_own, runs_model
from paceline.analysis.model import RecordedJob
from paceline.journal import Frame
from paceline.profile import EVALUATION, INPUT

_WAITING = re.compile(
    r"/python3[.\d]+t?/(threading|queue|selectors|socket|concurrent/futures/\w+|multiprocessing/\w+)"
    r"\.py$|/paceline/_common/_read_ahead"
)
_LOADING = re.compile(r"/(paceline/loader|grain|torch/utils/data|concurrent/futures)/")
_ANY_LINE = -1


@dataclass
class _Suspect:
    ms: float = 0
    usual_ms: float = 0
    variance: float = 0
    most_lost: tuple[float, int] = (-math.inf, 0)
    """Its largest loss in one stack, and its depth there. It may lie deeper where it loses none."""

    @property
    def lost(self) -> float:
        return self.ms - self.usual_ms


def _never(_: object) -> bool:
    return False


def find_line(
    job: RecordedJob,
    slow: Steps,
    usual: Steps,
    phase: int | None = None,
    *,
    min_share: float = thresholds.MIN_LINE_SHARE,
    ignore: Callable[[Stack], bool] = _never,
) -> Line | None:
    """Return the line that holds `min_share` of what the `slow` steps take longer in `phase`."""
    there, elsewhere = sampled(job, slow, phase), sampled(job, usual, phase)
    if phase == EVALUATION:  # The model is as fast as ever: the line is the one that calls it.
        there.own, elsewhere.own = _up_to_model(there.own), _up_to_model(elsewhere.own)
    own = _compare(there.own, elsewhere.own, min_share, _encloser(there), ignore)
    own = own and replace(own, stacks=_side_by_side(there.step, elsewhere.step))
    if phase == EVALUATION and own and not is_own(own.frame):
        return None
    if phase != INPUT:
        return own
    waiting = sum(ms for stack, ms in there.own.ms.items() if _waits(stack))
    if waiting >= there.own.total / 2 and (line := _in_helpers(there, elsewhere, min_share)):
        return line
    return None if own and _only_asks(own, there) else own


def workers_busy_share(job: RecordedJob, steps: Steps) -> float:
    """Return how much of these steps a loader's worker was at work, or 0 if few samples show it."""
    side = sampled(job, steps, INPUT)
    workers: list[int | None] = [worker for worker in side.helpers if worker is not None]
    busy, whole = _busy(side, workers), len(workers) * side.step.total
    is_proven = whole and busy.samples.total() >= thresholds.MIN_WORKER_SAMPLES
    return busy.total / whole if is_proven else 0


def _up_to_model(tally: Tally) -> Tally:
    callers = Tally()
    for stack, ms in tally.ms.items():
        outside = tuple(takewhile(lambda frame: not runs_model([frame]), stack))
        callers.add(outside, ms, tally.samples[stack])
    return callers


def _only_asks(line: Line, there: Sampled) -> bool:
    """Whether it is the training loop's call for the next batch, which explains nothing."""
    function = _function_of(line.frame)
    computes = any(function in map(_function_of, stack) for stack in there.spans)
    return computes and line.frames[-1] != line.frame


def _in_helpers(there: Sampled, elsewhere: Sampled, min_share: float) -> Line | None:
    """Look at the workers that the rank waits for, or else at its loader's threads."""
    workers: list[int | None] = [worker for worker in there.helpers if worker is not None]
    threads: list[int | None] = [None]
    for helpers in (workers, threads):
        slow, usual = (_busy(side, helpers) for side in (there, elsewhere))
        line = _compare(slow, usual, min_share)
        if line is None and (line := _compare(slow, Tally(), min_share)):
            # The others' are just as busy, and only have a head start.
            usual_ms = _time_at(line.frame, usual)
            line = replace(line, ms=max(line.ms - usual_ms, 0), usual_ms=usual_ms)
        if line:
            holds = {worker: _time_at(line.frame, there.helpers[worker]) for worker in helpers}
            most = max(holds, key=holds.__getitem__)
            alone = holds[most] >= thresholds.ONE_WORKER_SHARE * sum(holds.values())
            stacks = _side_by_side(slow, usual)
            return replace(line, stacks=stacks, in_loader=True, worker=most if alone else None)
    return None


def _time_at(frame: Frame, tally: Tally) -> float:
    return sum(ms for stack, ms in tally.ms.items() if frame in stack)


def _side_by_side(slow: Tally, usual: Tally) -> dict[Stack, tuple[float, float]]:
    return {stack: (slow.ms.get(stack, 0), usual.ms.get(stack, 0)) for stack in slow.ms | usual.ms}


def _busy(side: Sampled, helpers: list[int | None]) -> Tally:
    busy = Tally()
    for worker in helpers:
        tally = side.helpers[worker]
        for stack, ms in tally.ms.items():
            loads = worker is not None or any(_LOADING.search(frame.file) for frame in stack)
            has_own = any(map(is_own, stack))
            if loads and (has_own or not _waits(stack)):
                busy.add(stack, ms, tally.samples[stack])
    return busy


def _waits(stack: Stack) -> bool:
    return not stack or bool(_WAITING.search(stack[-1].file))


def _encloser(there: Sampled) -> Callable[[Frame], bool]:
    """Return a test of whether a suspect runs several parts of the step, as the loop does."""
    spans: defaultdict[Frame, Counter[int]] = defaultdict(Counter)
    for stack, counts in there.spans.items():
        for suspect, _ in _suspects_in(stack):
            spans[suspect].update(counts)
    return lambda suspect: (
        max(spans[suspect].values(), default=0) < thresholds.ONE_SPAN_SHARE * spans[suspect].total()
    )


def _suspects_in(stack: Stack) -> Iterator[tuple[Frame, int]]:
    """Yield each line and each function once, with its depth."""
    found = {}
    for depth, frame in enumerate(stack):
        if not is_framework(frame.file) and not frame.function.endswith(("comp>", "<genexpr>")):
            found[frame] = found[_function_of(frame)] = depth
    yield from found.items()


def _function_of(frame: Frame) -> Frame:
    return Frame(frame.file, _ANY_LINE, frame.function)


def _compare(
    slow: Tally,
    usual: Tally,
    min_share: float,
    encloses: Callable[[Frame], bool] = _never,
    ignore: Callable[[Stack], bool] = _never,
) -> Line | None:
    suspects: defaultdict[Frame, _Suspect] = defaultdict(_Suspect)
    for tally in (usual, slow):
        for stack, ms in tally.ms.items():
            for key, depth in () if ignore(stack) else _suspects_in(stack):
                suspect = suspects[key]
                suspect.ms += ms * (tally is slow)
                suspect.usual_ms += ms * (tally is usual)
                suspect.variance += ms**2 / tally.samples[stack]
                here = slow.ms.get(stack, 0) - usual.ms.get(stack, 0), depth
                suspect.most_lost = max(suspect.most_lost, here)
    lost = slow.total - usual.total
    likely = {
        key: suspect
        for key, suspect in suspects.items()
        if suspect.lost > thresholds.LINE_SIGMAS * math.sqrt(suspect.variance)
        and suspect.lost >= min_share * lost > 0
        and not encloses(key)
    }
    if not likely:
        return None
    enough = thresholds.INNER_SHARE * max(suspect.lost for suspect in likely.values())
    named = max(
        (key for key, suspect in likely.items() if suspect.lost >= enough),
        key=lambda key: (is_own(key), likely[key].most_lost[1], likely[key].lost),
    )
    frame = named
    if named.line == _ANY_LINE:
        lines = (key for key in suspects if key != named and _function_of(key) == named)
        frame = max(lines, key=lambda key: suspects[key].lost)
    stacks = _side_by_side(slow, usual)
    frames = max((s for s in stacks if frame in s), key=lambda s: stacks[s][0] - stacks[s][1])
    after = len(frames) - frames[::-1].index(frame)
    if any(map(is_own, frames[after:])):
        frames = frames[:after]  # No one of its callees stands out.
    return Line(frame, frames, likely[named].lost, likely[named].usual_ms, stacks)
