"""A journal's collectives and messages: a span for each call, and one for the wait for it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from paceline import journal
from paceline.analysis import thresholds
from paceline.analysis.findings import Caveat, Topic
from paceline.analysis.model import (
    MS_PER_NS,
    NONE,
    Calls,
    Floats,
    Group,
    Ints,
    Op,
    RecordedJob,
    Timed,
)
from paceline.analysis.read._groups import dimension_of, ops_of
from paceline.analysis.read._table import Table
from paceline.journal import Stat, Via
from paceline.profile import COLLECTIVE

_UNSEEN = {Via.STREAM: Topic.UNSEEN_STREAM_WAITS, Via.GRAPH: Topic.UNSEEN_GRAPH_WAITS}


class JournalCalls:
    """Reads the calls of each rank, and then knows the groups.

    Attributes:
        seq: By event, the number of its operation in its group, or `NONE`.
    """

    def __init__(self, table: Table) -> None:
        events = table.events
        self._table = table
        self._collective = events.phase == COLLECTIVE
        self.seq = np.where(self._collective, events.ints(Stat.SEQ, default=NONE), NONE)
        group, self._names = events.texts(Stat.GROUP)
        self._group = group + 1
        self._index = {name: index for index, name in enumerate(self._names, 1)}
        self._notes: dict[str, journal.Group] = {}
        self._is_async = events.ints(Stat.ASYNC, default=0) == 1
        # Only collectives have these, so keeping just their rows saves most of the memory.
        self._rows = np.flatnonzero(self._collective)
        self._stats = {
            stat: events.ints(stat, default=NONE)[self._rows]
            for stat in (Stat.BYTES, Stat.RECEIVED_BYTES, Stat.AHEAD_NS)
        }

    def of(self, rank: int, lane: Ints, notes: Iterable[Timed[journal.Note]]) -> Calls:
        """Return the calls among `lane`, the events of the rank's stepping thread or device."""
        groups = {note.group: note for _, note in notes if isinstance(note, journal.Group)}
        self._notes.update(groups)
        first, last = self._first_and_last_spans(lane[self._collective[lane]])
        (issued, _), (wait_start, wait_end) = self._table.times(first), self._table.times(last)
        is_async = self._is_async[first]
        waited = ~is_async | (first != last)
        wait_start = np.where(is_async, wait_start, issued)
        name, group = self._table.events.name[last], self._group[first]
        op, peer = ops_of(self._table.events.names, name), np.full(len(first), NONE, np.int32)
        for note in groups.values():
            if note.sender is not None and note.receiver is not None:
                its = group == self._index.get(note.group, NONE)
                sends = note.sender == rank
                op[its], peer[its] = (
                    (Op.SEND, note.receiver) if sends else (Op.RECEIVE, note.sender)
                )
        blocked = ~is_async | (wait_end - wait_start > thresholds.MIN_BLOCKED_MS)
        calls = Calls(
            issued=issued - np.nan_to_num(self._stat(Stat.AHEAD_NS, first)) * MS_PER_NS,
            wait_start=np.where(waited, wait_start, np.nan),
            wait_end=np.where(waited, wait_end, np.nan),
            completed=np.where(waited & blocked & (op == Op.SYMMETRIC), wait_end, np.nan),
            name=name,
            op=op,
            group=group,
            seq=self.seq[first],
            peer=peer,
            bytes=self._stat(Stat.BYTES, first),
            received_bytes=self._stat(Stat.RECEIVED_BYTES, first),
        )
        return calls[np.argsort(calls.issued, kind="stable")]

    def groups(self, world_size: int) -> list[Group]:
        """Return those that calls refer to, and then the others that were declared."""
        names = [*self._names, *(name for name in self._notes if name not in self._index)]
        return [Group(), *(_group(name, self._notes.get(name), world_size) for name in names)]

    def _first_and_last_spans(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return two rows for each call. A span without a number is a call by itself."""
        parent = self._table.events.parent[rows]
        rows = rows[(self.seq[rows] != NONE) | (parent < 0) | ~self._collective[parent]]
        seq = np.where(self.seq[rows] == NONE, NONE - np.arange(len(rows)), self.seq[rows])
        # A side stream may reach a call after the training stream has begun to wait for it.
        start, is_wait = self._table.events.start_ps[rows], ~self._is_async[rows]
        order = np.lexsort((start, is_wait, seq, self._group[rows]))
        rows, seq = rows[order], seq[order]
        begins = np.ones(len(rows), bool)
        begins[1:] = (np.diff(seq) != 0) | (np.diff(self._group[rows]) != 0)
        return rows[begins], rows[np.roll(begins, -1)]

    def _stat(self, stat: Stat, rows: Ints) -> Floats:
        values = self._stats[stat][np.searchsorted(self._rows, rows)]
        return np.where(values < 0, np.nan, values).astype(np.float32)


def _group(name: str, note: journal.Group | None, world_size: int) -> Group:
    if note is None:
        return Group(name)
    dimension = dimension_of(note.dimension, note.description) if note.sender is None else None
    return Group(name, note.members(world_size), dimension)


def without_doubtful_numbers(job: RecordedJob) -> RecordedJob:
    """Drop those of a group whose members did not all miss the same operations."""
    missed: dict[str, dict[int, journal.Missed]] = defaultdict(dict)
    for rank in job.ranks:
        for _, note in rank.noted(journal.Missed):
            missed[note.group][rank.number] = note
    doubtful = {
        group: notes
        for group, notes in missed.items()
        if len(notes) < len(job.by_number.keys() & job.members.get(group, job.by_number))
        or len({(note.step, note.theirs - note.ours) for note in notes.values()}) > 1
    }
    if not doubtful:
        return job
    groups = [index for index, group in enumerate(job.groups) if group.name in doubtful]

    def unnumbered(calls: Calls) -> Calls:
        return replace(calls, seq=np.where(np.isin(calls.group, groups), NONE, calls.seq))

    notes = next(iter(doubtful.values()))
    note = next(iter(notes.values()))
    part = note.ours, note.theirs
    return replace(
        job,
        ranks=[replace(rank, calls=unnumbered(rank.calls)) for rank in job.ranks],
        blind_spot=Caveat(Topic.UNCOUNTED_CALLS, list(notes), part=part, text=note.group),
        misnumbered=True,
    )


def unseen_waits(job: RecordedJob) -> Caveat | None:
    """Return what the recording says that it missed."""
    for kind in (journal.Uncounted, journal.UnseenWaits):
        if ranks := [rank for rank in job.ranks if rank.noted(kind)]:
            numbers, note = [rank.number for rank in ranks], ranks[0].noted(kind)[0].note
            if isinstance(note, journal.Uncounted):
                part = note.ours, note.theirs
                return Caveat(Topic.UNCOUNTED_CALLS, numbers, part=part, text=note.group)
            assert isinstance(note, journal.UnseenWaits)
            return Caveat(_UNSEEN.get(note.via, Topic.UNSEEN_WAITS), numbers, text=note.group)
    return None
