"""A job as the analysis sees it, whatever recorded it.

Times are milliseconds from the profile's origin. Each rank has its own clock, which may disagree
with the others'.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from paceline.analysis.findings import Call, Cause, Caveat, Dimension
from paceline.journal import Exit, Frame, Note, Raised, Stopping
from paceline.profile import COMPUTE, PHASES
from paceline.proto import Inventory

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]

_N = TypeVar("_N", bound=Note, covariant=True)

MS_PER_NS = 1e-6
NONE = -1
"""In a column of phases, names, groups or sequence numbers: the span has none."""


def sums_by(index: Ints, values: Floats, size: int) -> Floats:
    return np.asarray(np.bincount(index, values, minlength=size), float)


def medians_by(index: Ints, values: Floats) -> tuple[Ints, Floats]:
    """Return the distinct indexes, and the median of the values of each."""
    distinct, counts = np.unique(index, return_counts=True)
    ordered, firsts = values[np.lexsort((values, index))], np.cumsum(counts) - counts
    return distinct, (ordered[firsts + (counts - 1) // 2] + ordered[firsts + counts // 2]) / 2


@dataclass(frozen=True)
class Segments:
    """A thread's time, cut wherever a span starts or ends. The innermost span wins."""

    edges: Floats
    """One more than there are segments."""
    name: Ints
    phase: Ints

    def time_by_phase(self, start: Floats, end: Floats) -> Floats:
        """Return [interval, phase]: how each interval was spent."""
        spent = np.zeros((len(start), len(PHASES)))
        lengths = np.diff(self.edges)
        for phase in np.unique(self.phase[self.phase != COMPUTE]):
            so_far = np.concatenate([[0], np.cumsum(lengths * (self.phase == phase))])
            at_start, at_end = np.interp([start, end], self.edges, so_far)
            spent[:, phase] = at_end - at_start
        spent[:, COMPUTE] = np.maximum(end - start - spent.sum(axis=1), 0)
        return spent


@dataclass(frozen=True)
class Spans:
    """What held up a rank's stepping thread, as columns. By start, and parents first."""

    start: Floats
    end: Floats
    name: Ints
    """An index into `RecordedJob.names`."""
    phase: Ints

    def __getitem__(self, rows: Ints | Bools) -> "Spans":
        return Spans(*(column[rows] for column in vars(self).values()))

    def joined(self, other: "Spans") -> "Spans":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Spans(*map(np.concatenate, pairs)).in_order()

    def in_order(self) -> "Spans":
        return self[np.lexsort((-self.end, self.start))]

    def segments(self) -> Segments:
        edges = np.unique(np.concatenate([self.start, self.end]))
        left = edges[:-1]
        name, phase = np.full(len(left), NONE), np.full(len(left), COMPUTE)
        lasting = self[self.end > self.start]
        ended = np.searchsorted(np.sort(lasting.end), lasting.start, side="right")
        depth = np.arange(len(ended)) - ended
        for level in np.unique(depth):
            layer = lasting[depth == level]
            latest = np.searchsorted(layer.start, left, side="right") - 1
            covered = (latest >= 0) & (layer.end[latest] > left)
            name = np.where(covered, layer.name[latest], name)
            phase = np.where(covered & (layer.phase[latest] != NONE), layer.phase[latest], phase)
        return Segments(edges, name, phase)

    def steps(self, number: Ints, start: Floats, end: Floats) -> "RankSteps":
        """Return these steps, with the totals that the spans give them."""
        spent = self.segments().time_by_phase(start, end)
        return RankSteps(number, start, end, spent, np.full(len(number), np.nan))


class Op(IntEnum):
    """Who waits for whom in an operation. Messages come last."""

    SYMMETRIC = 0  # No member leaves before all have arrived.
    ROOTED = 1  # Some may, as the root of a broadcast does.
    SEND = 2
    RECEIVE = 3
    MESSAGE = 4  # A send, a receive or both.


@dataclass(frozen=True)
class Calls:
    """A rank's parts in collectives and messages, as columns, by issue."""

    issued: Floats
    wait_start: Floats
    wait_end: Floats
    """When the rank stood still for it. NaN if it never did."""
    completed: Floats
    """NaN unless that was seen."""
    name: Ints
    op: Ints
    group: Ints
    """An index into `RecordedJob.groups`."""
    seq: Ints
    """The same on all members of the group, or `NONE`."""
    peer: Ints
    """The rank at the other end of a message, or `NONE`."""
    bytes: Floats
    received_bytes: Floats
    """Of an all-to-all. Both sizes are NaN if unknown."""

    def __getitem__(self, rows: Ints | Bools) -> "Calls":
        return Calls(*(column[rows] for column in vars(self).values()))

    @staticmethod
    def concatenated(each: Sequence["Calls"]) -> "Calls":
        columns = zip(*(vars(calls).values() for calls in each), strict=True)
        return Calls(*map(np.concatenate, columns))


@dataclass(frozen=True)
class Group:
    """A process group, or the messages from one rank to another."""

    name: str = ""
    ranks: Sequence[int] = ()
    """Empty if they are not known."""
    dimension: Dimension | None = None


@dataclass(frozen=True)
class RankSteps:
    """A rank's finished steps, by number. Old ones may have outlived their spans."""

    number: Ints
    start: Floats
    end: Floats
    spent: Floats
    """[step, phase]."""
    cpu_wait: Floats
    """How long the thread was ready to run but had no core; NaN if not recorded."""

    def __getitem__(self, rows: Ints | Bools) -> "RankSteps":
        return RankSteps(*(column[rows] for column in vars(self).values()))

    def during(self, start: Floats, end: Floats) -> list[int]:
        """Return the numbers of the steps that overlap any of these intervals."""
        begun = np.searchsorted(np.sort(start), self.end)
        over = np.searchsorted(np.sort(end), self.start)
        return list(map(int, self.number[begun > over]))


class Timed(NamedTuple, Generic[_N]):
    time: float
    note: _N


@dataclass(frozen=True)
class OpenSpan:
    """A span that was open at the rank's last heartbeat."""

    name: str
    cause: Cause
    source: str | None


class Operation(NamedTuple):
    """A rank's part in one collective or message."""

    call: Call
    shape: str = ""
    """Its input's dtype and shape, as `float32[4, 23]`, if all members must pass the same."""
    source: str | None = None
    step: int | None = None


@dataclass(frozen=True)
class Position:
    """How far a rank had got with its collectives and messages when the job failed."""

    entered: Mapping[str, int] = field(default_factory=dict)
    """By group: the number of the last operation that its host issued."""
    waits: Sequence[Call] = ()
    """The operations in which it is known to stand."""
    history: Sequence[Operation] = ()
    """Its last operations, oldest first."""
    queues: bool = False
    """Whether its host only queues operations, which a device then runs in order."""
    completed: Mapping[str, int] | None = None
    """By group: the last operation that its device finished, if that is known."""
    sees_starts: bool = False
    """Whether its device is known to have started `waits`, and not just to have them next."""
    device_stopped: bool = False
    """Whether its device has work queued, and stands in no operation."""
    awaits_result: bool = False
    """Whether a computation that may hold compiled collectives is unfinished."""
    frames: tuple[Frame, ...] = ()
    """Where it issued the first of `waits`, for when no stack was taken."""


@dataclass(frozen=True)
class Rank:
    number: int
    steps: RankSteps
    spans: Spans
    calls: Calls
    host: str | None = None
    inventory: Inventory | None = None
    clock_uncertainty: float | None = None
    notes: list[Timed[Note]] = field(default_factory=list)
    """By time."""
    unfinished: list[OpenSpan] = field(default_factory=list)
    """Outermost first."""
    raised: Timed[Raised] | None = None
    """The exception that ended it."""
    position: Position = Position()
    """Empty if the job ended well."""
    spent_before: Floats = field(default_factory=lambda: np.zeros(len(PHASES)))
    spent_after: Floats = field(default_factory=lambda: np.zeros(len(PHASES)))
    """By phase: its recorded time before the first of `steps`, and after the last."""
    suspended_steps: list[int] = field(default_factory=list)
    """The steps in which it was suspended, together with its supervisor."""
    device_idle: float | None = None
    """How long in a usual step its GPU had nothing to do, as the host was still computing."""
    idle_by_step: tuple[Ints, Floats] | None = None
    """The same for each step: its number, and that time."""
    host_spans: Spans | None = None
    """If `spans` are its device's."""
    running: bool = False
    """Whether it was still running when the profile was read."""

    @staticmethod
    def blank(number: int) -> "Rank":
        """Return a rank of which no step, span or call was recorded."""
        none, never = np.zeros(0, int), np.zeros(0)
        steps = RankSteps(none, never, never, np.zeros((0, len(PHASES))), never)
        calls = Calls(**{column.name: none for column in fields(Calls)})
        return Rank(number, steps, Spans(never, never, none, none), calls)

    def noted(self, kind: type[_N]) -> list[Timed[_N]]:
        return [Timed(time, note) for time, note in self.notes if isinstance(note, kind)]

    def last(self, kind: type[_N]) -> Timed[_N] | None:
        return next(reversed(self.noted(kind)), None)

    def current(self, kind: type[_N]) -> list[_N]:
        """Return the notes from its last step on. Steps during its teardown do not count."""
        teardown = min((time for time, _ in self.noted(Stopping)), default=np.inf)
        since = self.steps.start[self.steps.start < teardown].max(initial=-np.inf)
        return [note for time, note in self.noted(kind) if time >= since]

    @property
    def steps_done(self) -> int:
        return int(self.steps.number.max(initial=-1)) + 1

    @property
    def exit_status(self) -> int | None:
        """Minus the signal, if one killed it."""
        exit = self.last(Exit)
        return exit.note.status if exit else None

    @property
    def finished(self) -> bool:
        """Whether it ran to its end, without being told to stop."""
        return self.exit_status == 0 and not self.last(Stopping)


@dataclass(frozen=True)
class RecordedJob:
    world_size: int
    ranks: list[Rank]
    """The recorded ones, by number."""
    names: list[str]
    sources: Mapping[str, str] = field(default_factory=dict)
    """`file:line` by the name of a span."""
    groups: Sequence[Group] = (Group(),)
    """The first is for the calls that name none."""
    attempt: int | None = None
    origin: float = 0
    """When its times are 0, since the epoch. It is 0 if that is not known."""
    from_journals: bool = False
    """Journals number steps from 0 and record how ranks end. Traces are excerpts."""
    on_device: bool = False
    """Whether times were taken on accelerators, which no scheduler disturbs."""
    unseen_waits: Caveat | None = None
    """Why some of what looks like work may be waiting for other ranks."""
    misnumbered: bool = False
    """Whether the members of some group may give one operation different numbers."""
    blind_spot: Caveat | None = None
    """What could slow all ranks alike, unseen. What is found stands, but `healthy` does not."""
    caveats: list[Caveat] = field(default_factory=list)
    mismatch: Caveat | None = None
    """Why the ranks' traces cannot be taken for those of one job."""

    @cached_property
    def by_number(self) -> dict[int, Rank]:
        return {rank.number: rank for rank in self.ranks}

    @cached_property
    def members(self) -> dict[str, Sequence[int]]:
        """By the name of a group. A group that is not listed holds every rank."""
        return {group.name: group.ranks for group in self.groups if group.ranks}

    @cached_property
    def absent(self) -> list[int]:
        return sorted(set(range(self.world_size)) - self.by_number.keys())

    @cached_property
    def never_started(self) -> list[int]:
        """The absent ranks, unless the others got through a step, which shows that they ran."""
        return [] if any(len(rank.steps.number) for rank in self.ranks) else self.absent

    @cached_property
    def unread_steps(self) -> int:
        """How many steps of a long run came before those that were loaded."""
        first = max((int(number) for r in self.ranks for number in r.steps.number[:1]), default=0)
        # Step 0 is not recorded if nothing marked its start.
        return first if self.from_journals and first > 1 else 0

    def common_host(self, numbers: list[int]) -> str | None:
        """Return the one host of these ranks, unless it is the whole job's."""
        chosen = set(numbers)
        theirs = {rank.host for rank in self.ranks if rank.number in chosen}
        everyones = {rank.host for rank in self.ranks}
        return theirs.pop() if len(theirs) == 1 < len(everyones) else None
