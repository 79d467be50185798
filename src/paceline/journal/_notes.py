"""Notes: what a journal says about its rank besides spans. A note's time is its event's."""

import os
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum
from typing import Annotated, Any, ClassVar, Self

from msgspec import Meta, Struct

from paceline._common import redact
from paceline.journal._values import MAX_TEXT_LENGTH

_MAX_FRAMES = 200

Rank = Annotated[int, Meta(ge=0, lt=2**31)]


class Note(Struct, frozen=True, tag_field="note"):
    lasting: ClassVar[bool] = False
    """Whether it is repeated in each file of its series, so that it outlives old files."""

    @classmethod
    def name_of(cls) -> str:
        """Return the name of its events."""
        return str(cls.__struct_config__.tag)


class Start(Note, frozen=True, tag="start"):
    """Who writes the journal."""

    lasting = True
    rank: Rank | None = None
    world_size: int | None = None
    hostname: str = ""
    pid: int = 0
    clock_id: str = ""
    wall_ns: int | None = None

    @classmethod
    def here(cls, rank: int, world_size: int, pid: int) -> Self:
        """Describe a rank on this host. Write it at once: it ties the wall clock to its time."""
        return cls(rank, world_size, os.uname().nodename, pid, clock_id(), time.time_ns())


class Inventory(Note, frozen=True, tag="inventory"):
    """The rank's devices, as `devices.as_stats` gives them."""

    lasting = True
    stats: dict[str, Any]


class Gpu(Note, frozen=True, tag="gpu"):
    """The device on which the rank trains."""

    lasting = True
    index: int
    """As its process counts."""
    uuid: str


class GpuHealth(Note, frozen=True, tag="gpu_health"):
    """A sample from `devices.sample_health`. It holds until the next."""

    index: int | None = None
    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    throttle: str | None = None
    temperature_c: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    ecc_errors: int | None = None
    xid: int | None = None


class Group(Note, frozen=True, tag="group"):
    """A group of ranks, or the messages from one to another. The last note of a name holds."""

    lasting = True
    group: str
    runs: tuple[tuple[Rank, int, Annotated[int, Meta(ge=1)]], ...]
    """The arguments of `range`, for each run of members."""
    description: str | None = None
    dimension: str | None = None
    """Its name in a device mesh."""
    parent: str | None = None
    """Of messages: the group in which they are sent."""
    sender: Rank | None = None
    receiver: Rank | None = None

    @classmethod
    def of(cls, group: str, ranks: Iterable[int]) -> Self:
        runs: list[range] = []
        for rank in sorted(set(ranks)):
            if runs and (len(runs[-1]) == 1 or rank == runs[-1][-1] + runs[-1].step):
                runs[-1] = range(runs[-1].start, rank + 1, rank - runs[-1][-1])
            else:
                runs.append(range(rank, rank + 1))
        return cls(group, tuple((run.start, run.stop, run.step) for run in runs))

    def members(self, world_size: int) -> list[int]:
        """Return them in order, without any that a job of this size cannot have."""
        runs = (range(start, min(stop, world_size), step) for start, stop, step in self.runs)
        return sorted(set().union(*runs))


class Uncounted(Note, frozen=True, tag="uncounted"):
    """In one step, a process group counted more operations than the recording saw."""

    lasting = True
    group: str
    ours: int
    theirs: int


class Missed(Note, frozen=True, tag="missed"):
    """The same while kernels were out. Members that saw those operations have numbered them."""

    lasting = True
    group: str
    ours: int
    theirs: int
    step: int


class Via(StrEnum):
    FUTURE = "future"
    POLLING = "polling"
    STREAM = "stream"
    GRAPH = "graph"


class UnseenWaits(Note, frozen=True, tag="unseen_waits"):
    """The script waits for a group's operations in a way that gives no span."""

    lasting = True
    group: str
    via: Via


class Notice(Note, frozen=True, tag="notice"):
    """A caveat for the verdict, such as something that was not recorded."""

    lasting = True
    text: str
    gap: bool = False
    """Whether the recording lacks something for it, so that it cannot show a job to be healthy."""


class Compiled(Note, frozen=True, tag="compiled"):
    """A function was compiled."""

    function: str
    source: str = ""
    reason: str = ""
    """What had changed since it was last compiled. Empty the first time."""
    abandoned: bool = False
    """Whether the compiler had reached its limit, and leaves new cases uncompiled instead."""


class Clock(Note, frozen=True, tag="clock"):
    """A sample of the store's clock. Its event lasts for the round trip."""

    reference_ns: int
    reference_id: int | str = 0


class Heartbeat(Note, frozen=True, tag="heartbeat"):
    steps: int = 0
    dropped: int = 0
    idle_ns: int | None = None
    """The time since the last progress, or None before the first."""


class Open(Note, frozen=True, tag="open"):
    """A span or step that was open at a heartbeat, with its own stats."""

    name: str
    line: int
    open_ns: int
    stats: dict[str, Any]


class Entered(Note, frozen=True, tag="entered"):
    """The last collective that the rank had entered in a group, at a heartbeat."""

    group: str
    seq: int
    name: str = ""


class Frame(Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def __str__(self) -> str:
        return f"{self.place} in {self.function}"


class Raised(Note, frozen=True, tag="exception"):
    """An exception that reached the top of the script."""

    text: str
    """The traceback as Python prints it, with its causes."""
    type: str = ""
    error: str = ""
    """The type and the first line of the message."""
    frames: tuple[Frame, ...] = ()
    """Outermost first."""

    @classmethod
    def of(cls, exception: BaseException) -> Self:
        """Describe `exception`, or the first member of a group of them."""
        text = redact("".join(traceback.format_exception(exception)))[-MAX_TEXT_LENGTH:]
        calls = list(traceback.walk_tb(exception.__traceback__))
        while isinstance(exception, BaseExceptionGroup):
            exception = exception.exceptions[0]
            calls = list(traceback.walk_tb(exception.__traceback__)) or calls
        frames = (Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in calls)
        error = first_unindented_line(redact("".join(traceback.format_exception_only(exception))))
        return cls(text, error.partition(":")[0], error, tuple(frames)[-_MAX_FRAMES:])


class Role(StrEnum):
    RANK = "rank"
    WORKER = "worker"
    """A child process of the rank."""


class State(StrEnum):
    RUNNING = "running"
    SLEEPING = "sleeping"
    STOPPED = "stopped"


class Stack(Note, frozen=True, tag="stack"):
    """One thread of a stalled or crashed rank."""

    pid: int = 0
    role: Role = Role.RANK
    thread: str = ""
    main: bool = False
    state: State = State.SLEEPING
    frames: tuple[Frame, ...] = ()
    """Outermost first."""


class Stall(Note, frozen=True, tag="stall"):
    """The job made no progress."""

    idle_ns: int = 0
    fatal: bool = False
    """Whether it was ended for that."""


class Suspended(Note, frozen=True, tag="suspended"):
    """The rank's supervisor did not run from the note's time on, as after Ctrl-Z."""

    duration_ns: int


class Why(StrEnum):
    PEER = "peer"
    """Another rank failed."""
    HANG = "hang"
    SIGNAL = "signal"
    """From outside the job."""


class Stopping(Note, frozen=True, tag="stopping"):
    """The supervisor began to end the rank."""

    why: Why
    signal: int = 15


class Exit(Note, frozen=True, tag="exit"):
    status: int | None = None
    """Minus the signal, if one killed the rank. None if it died and nobody learnt how."""


def clock_id() -> str:
    """Name this process's monotonic clock, which starts at boot and a time namespace shifts."""
    name = os.uname().nodename
    with suppress(OSError):
        with open("/proc/sys/kernel/random/boot_id") as file:
            name = file.read().strip()
        name += f"/{os.readlink('/proc/self/ns/time')}"
    return name


def first_unindented_line(text: str) -> str:
    return next((line for line in text.splitlines() if line[:1].strip()), "")
