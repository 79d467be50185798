"""Reads the ranks that paceline recorded. docs/formats/journal.md says what they hold."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from paceline import journal
from paceline.analysis.findings import Cause, Caveat, Topic
from paceline.analysis.model import (
    MS_PER_NS,
    NONE,
    Floats,
    Ints,
    OpenSpan,
    Rank,
    RankSteps,
    RecordedJob,
    Spans,
    Timed,
)
from paceline.analysis.read import _same_job
from paceline.analysis.read._device_lanes import DeviceLanes
from paceline.analysis.read._hidden_waits import with_hidden_waits
from paceline.analysis.read._journal_calls import (
    JournalCalls,
    unseen_waits,
    without_doubtful_numbers,
)
from paceline.analysis.read._liveness import is_running
from paceline.analysis.read._pauses import with_usual_work_as_compute
from paceline.analysis.read._positions import with_positions
from paceline.analysis.read._table import Recording, Table
from paceline.journal import Phase, Stat
from paceline.profile import COMPUTE, PHASES


def is_journal(recording: Recording) -> bool:
    return any(line.plane == journal.NOTES_PLANE for line in recording.lines)


class JournalReader:
    def __init__(self, table: Table) -> None:
        _same_job.refuse_repeated_journals(table)
        events = table.events
        self._table = table
        self._events = events
        self._unfinished = events.ints(Stat.UNFINISHED, default=0) == 1
        self._calls = JournalCalls(table)
        self._source, self._sources = events.texts(Stat.SOURCE)
        self._step = events.named(journal.STEP) & (table.step_number != NONE)
        self._devices = DeviceLanes(table, self._step)
        self._noted = ~events.named(journal.Clock.name_of())
        self._host_rows: dict[int, Ints] = {}
        # Only steps have totals, so keeping just their rows saves most of the memory.
        self._step_rows = np.flatnonzero(events.is_step)
        self._totals = {
            phase.code: events.ints(phase.total, default=NONE)[self._step_rows]
            for phase in Phase
            if phase != Phase.COMPUTE
        }
        self._cpu_wait = events.ints(Stat.CPU_WAIT_NS, default=NONE)[self._step_rows]

    def rank(self, number: int, recording: Recording) -> Rank:
        rows = self._table.stepping_line(recording, self._events.is_step)
        open_rows = rows[self._unfinished[rows] & ~self._events.is_step[rows]]
        self._host_rows[number] = rows
        on_device = self._devices.lane(number)
        lane = rows if on_device is None else on_device
        steps = self._host_steps(rows)
        notes = sorted(self._notes(recording), key=lambda each: each.time)
        raised = _unhandled_exception(notes, steps)
        rank = Rank(
            number,
            steps,
            self._spans(lane),
            self._calls.of(number, lane, notes),
            notes=notes,
            unfinished=[self._open_span(row) for row in open_rows],
            raised=raised,
            spent_after=self._spent_after(rows, steps),
        )
        if on_device is not None:
            rank = self._devices.with_steps(rank, self._finished_steps(on_device))
            rank = replace(rank, host_spans=self._spans(rows))
            # A device's times may begin within a step, as JAX's do once it has compiled that.
            first = steps.number <= rank.steps.number.min(initial=len(steps.number))
            untimed = steps.spent[first].sum(axis=0) - rank.steps.spent[:1].sum(axis=0)
            rank = replace(rank, spent_before=np.maximum(untimed, 0))
        rank = with_usual_work_as_compute(rank, self._events.names)
        return replace(rank, running=is_running(rank), suspended_steps=_suspended_steps(rank))

    def completed(self, job: RecordedJob) -> RecordedJob:
        rows = np.flatnonzero(self._source != NONE)
        names, firsts = np.unique(self._events.name[rows], return_index=True)
        if not all(rank.finished for rank in job.ranks):
            on_device = {n for n in self._host_rows if self._devices.lane(n) is not None}
            job = with_positions(job, self._table, self._host_rows, on_device)
        job = with_hidden_waits(_same_job.check_journals(job, self._table))
        job = replace(
            job,
            sources={
                job.names[name]: self._sources[code]
                for name, code in zip(names, self._source[rows[firsts]], strict=True)
            },
            groups=self._calls.groups(job.world_size),
            unseen_waits=unseen_waits(job),
            from_journals=True,
            caveats=[*job.caveats, *_caveats(job)],
        )
        return self._devices.completed(without_doubtful_numbers(job))

    def _spans(self, rows: Ints) -> Spans:
        rows = rows[~self._step[rows]]
        return self._table.spans(rows, self._events.phase[rows]).in_order()

    def _spent_after(self, rows: Ints, steps: RankSteps) -> Floats:
        last, ends = steps.end.max(initial=0), self._table.times(rows)[1]
        segments = self._spans(rows[ends > last]).segments()
        interval = np.array([[last], [ends.max(initial=last)]])
        return np.asarray(segments.time_by_phase(*interval)[0])

    def _finished_steps(self, rows: Ints) -> Ints:
        rows = rows[self._step[rows] & ~self._unfinished[rows]]
        return np.take(rows, np.unique(self._table.step_number[rows], return_index=True)[1])

    def _host_steps(self, rows: Ints) -> RankSteps:
        rows = self._finished_steps(rows[self._events.is_step[rows]])
        start, end = self._table.times(rows)
        index = np.searchsorted(self._step_rows, rows)
        spent = np.zeros((len(rows), len(PHASES)))
        for phase, totals in self._totals.items():
            spent[:, phase] = np.maximum(totals[index], 0) * MS_PER_NS
        spent[:, COMPUTE] = np.maximum(end - start - spent.sum(axis=1), 0)
        cpu_wait = self._cpu_wait[index]
        cpu_wait_ms = np.where(cpu_wait == NONE, np.nan, cpu_wait * MS_PER_NS)
        return RankSteps(self._table.step_number[rows], start, end, spent, cpu_wait_ms)

    def _notes(self, recording: Recording) -> Iterator[Timed[journal.Note]]:
        for line in recording.lines:
            if line.plane == journal.NOTES_PLANE:
                for row in line.rows[self._noted[line.rows]]:
                    if note := journal.decode(self._name(row), self._events.stats_of(row)):
                        yield Timed(float(self._table.times(row)[0]), note)

    def _open_span(self, row: int) -> OpenSpan:
        source = self._sources[self._source[row]] if self._source[row] != NONE else None
        cause = Cause(PHASES[self._events.phase[row]])
        return OpenSpan(self._name(row), cause, source)

    def _name(self, row: int) -> str:
        return self._events.names[int(self._events.name[row])]


def _unhandled_exception(
    notes: list[Timed[journal.Note]], steps: RankSteps
) -> Timed[journal.Raised] | None:
    """Return the last exception, unless the rank went on to another step or exited with 0.

    A script may show an exception that it has caught through `sys.excepthook`.
    """
    raised = None
    for time, note in notes:
        if isinstance(note, journal.Raised):
            raised = Timed(time, note)
        elif isinstance(note, journal.Exit) and note.status == 0:
            return None
    return None if raised is None or (steps.start > raised.time).any() else raised


def _suspended_steps(rank: Rank) -> list[int]:
    notes = rank.noted(journal.Suspended)
    began = np.array([time for time, _ in notes])
    return rank.steps.during(began, began + [note.duration_ns * MS_PER_NS for _, note in notes])


def _caveats(job: RecordedJob) -> Iterator[Caveat]:
    noticed = defaultdict(list)
    dropped = {}
    for rank in job.ranks:
        for _, notice in rank.noted(journal.Notice):
            noticed[notice.text, notice.gap].append(rank.number)
        if (beat := rank.last(journal.Heartbeat)) and beat.note.dropped:
            dropped[rank.number] = beat.note.dropped
    for (text, gap), ranks in noticed.items():
        topic = Topic.RECORDING_GAP if gap else Topic.NOTICE
        yield Caveat(topic, [] if len(set(ranks)) == len(job.ranks) else ranks, text=text)
    if dropped:
        yield Caveat(Topic.DROPPED_SPANS, list(dropped), count=sum(dropped.values()))
