"""Adds up the sampled stacks of chosen steps. docs/formats/journal.md says how they are stored."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline import journal
from paceline.analysis.detect._fault import some_of
from paceline.analysis.findings import Stack
from paceline.analysis.model import NONE, Bools, Floats, Ints, Rank, RecordedJob, Segments
from paceline.journal import Frame
from paceline.profile import COMPUTE

Steps = Mapping[int, Ints]
"""By rank: the numbers of some steps."""

SCRIPT = -2
"""In place of a phase: the part of compute that is in no span."""

# With these, the work does not grow with the size of the job or the length of the run.
_MAX_RANKS, _MAX_NOTES = 16, 192
_MAX_FRAMES = 200
_LEFT_OUT = ("/paceline/hooks/", "/paceline/recorder/", "<frozen runpy>")


@dataclass
class Tally:
    """The time that some threads spent in each stack, in a mean step."""

    ms: defaultdict[Stack, float] = field(default_factory=lambda: defaultdict(float))
    samples: Counter[Stack] = field(default_factory=Counter)

    def add(self, stack: Stack, ms: float, samples: int) -> None:
        self.ms[stack] += ms
        self.samples[stack] += samples

    def scale(self, factor: float) -> None:
        for stack in self.ms:
            self.ms[stack] *= factor

    @property
    def total(self) -> float:
        return sum(self.ms.values())


@dataclass
class Sampled:
    own: Tally = field(default_factory=Tally)
    """The stepping thread, in the phase that was asked for."""
    step: Tally = field(default_factory=Tally)
    """The same in all phases."""
    helpers: defaultdict[int | None, Tally] = field(default_factory=lambda: defaultdict(Tally))
    """By the loader's worker. None stands for the rank's other threads."""
    spans: defaultdict[Stack, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    """For all of the stepping thread's compute: the samples, by the name of the innermost span."""


def sampled(job: RecordedJob, steps: Steps, phase: int | None) -> Sampled:
    """Return what the ranks did in these steps. The spans, not the samples, give a phase's time."""
    found = Sampled()
    numbers = [number for number, chosen in steps.items() if len(chosen)]
    numbers = some_of(numbers, _MAX_RANKS)
    step_ms, phase_ms = [], []
    for rank in (job.by_number[number] for number in numbers):
        if not (notes := rank.noted(journal.Samples)):
            continue
        view = _View(rank, steps[rank.number], phase)
        batches = [(note, rows) for time, note in notes if (rows := view.rows(time, note))]
        for note, rows in batches[:: len(batches) * len(numbers) // _MAX_NOTES + 1]:
            view.add(found, note, *rows)
        step_ms.append(view.step_ms)
        phase_ms.append(view.phase_ms)
    if total := found.own.total:
        found.own.scale(float(np.concatenate(phase_ms).mean()) / total)
    covered = found.step.total
    for tally in (found.step, *found.helpers.values()):
        tally.scale(float(np.concatenate(step_ms).mean()) / covered if covered else 0)
    return found


def script_time(segments: Segments, start: Floats, end: Floats, counted: Bools) -> Floats:
    """Return how much of each interval the `counted` segments take."""
    so_far = np.concatenate([[0], np.cumsum(np.diff(segments.edges) * counted)])
    at_start, at_end = np.interp([start, end], segments.edges, so_far)
    return np.asarray(at_end - at_start)


class _View:
    """One rank's chosen steps. On a device's lane, a sample counts while the host is there too."""

    def __init__(self, rank: Rank, numbers: Ints, phase: int | None) -> None:
        self._phase = phase
        self._lanes = [
            each.segments() for each in (rank.spans, rank.host_spans) if each is not None
        ]
        lane, steps = self._lanes[0], rank.steps[np.isin(rank.steps.number, numbers)]
        if phase == SCRIPT:  # Only steps with spans show it.
            steps = steps[steps.end > lane.edges.min(initial=np.inf)]
        self._steps = steps
        self.step_ms: Floats = steps.end - steps.start
        self.phase_ms: Floats = self.step_ms
        if phase == SCRIPT and len(steps.number):
            self.phase_ms = script_time(lane, steps.start, steps.end, lane.name == NONE)
        elif phase not in (None, SCRIPT):
            self.phase_ms = steps.spent[:, phase]

    def rows(self, noted: float, note: journal.Samples) -> tuple[Any, Floats] | None:
        """Return the samples that lie in the steps, and their times."""
        rows = _table(note.rows, journal.SAMPLE_COLUMNS)
        times = noted - rows["age_us"] / 1000
        inside = np.searchsorted(self._steps.start, times) > np.searchsorted(self._steps.end, times)
        return (rows[inside], times[inside]) if inside.any() else None

    def add(self, found: Sampled, note: journal.Samples, rows: Any, times: Floats) -> None:
        stacks, ms = _stacks(note), rows["weight_us"] / 1000
        node = np.where(rows["node"] < len(stacks), rows["node"], 0)
        steps = rows["thread"] == journal.STEPPING_THREAD
        chosen = steps.copy()
        for lane in self._lanes:  # The host's comes last.
            name, phase = _at(lane, times)
            if self._phase is not None:
                chosen &= name == NONE if self._phase == SCRIPT else phase == self._phase
        for tally, counted in ((found.own, chosen), (found.step, steps)):
            for _, at, took, count in _sums(rows["thread"], node, ms, counted):
                tally.add(stacks[at], took, count)
        for span, at, _, count in _sums(name, node, ms, steps & (phase == COMPUTE)):
            found.spans[stacks[at]][span] += count
        for thread, at, took, count in _sums(rows["thread"], node, ms, ~steps):
            worker = thread - journal.FIRST_WORKER
            found.helpers[worker if worker >= 0 else None].add(stacks[at], took, count)


def _table(data: bytes, columns: list[tuple[str, str]]) -> Any:
    return np.frombuffer(data, columns, len(data) // np.dtype(columns).itemsize)


def _at(segments: Segments, times: Floats) -> tuple[Ints, Ints]:
    """Return the name and the phase of the innermost span at each time."""
    index = np.searchsorted(segments.edges, times, side="right")
    name = np.pad(segments.name, 1, constant_values=NONE)
    return name[index], np.pad(segments.phase, 1, constant_values=COMPUTE)[index]


def _sums(key: Ints, node: Ints, ms: Floats, rows: Bools) -> Iterator[tuple[int, int, float, int]]:
    """Yield each key and node among the rows, with its time and its number of samples."""
    pairs, index, counts = np.unique(
        key[rows].astype(int) << 16 | node[rows], return_inverse=True, return_counts=True
    )
    for pair, took, count in zip(pairs.tolist(), np.bincount(index, ms[rows]), counts, strict=True):
        yield pair >> 16, pair & 0xFFFF, float(took), int(count)


def _stacks(note: journal.Samples) -> list[Stack]:
    """Return the stack of each node, up to the first that is malformed."""
    stacks: list[Stack] = [()]
    for line, caller, file, function, _ in _table(note.nodes, journal.NODE_COLUMNS).tolist():
        if caller >= len(stacks) or max(file, function) >= len(note.strings):
            break
        frame = Frame(note.strings[file], line, note.strings[function])
        if frame.function == "_bootstrap" and frame.file.endswith("multiprocessing/process.py"):
            stacks.append(())  # A forked worker has inherited the frames of its rank.
        elif any(part in frame.file for part in _LEFT_OUT):
            stacks.append(stacks[caller])
        else:
            stacks.append((*stacks[caller][1 - _MAX_FRAMES :], frame))
    return stacks
