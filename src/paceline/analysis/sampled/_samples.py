"""Samples of stacks, and what a stack says about waiting for other ranks."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from paceline.analysis import thresholds
from paceline.analysis.failures import cause_of
from paceline.analysis.findings import Cause
from paceline.analysis.frames import is_framework
from paceline.journal import Frame, Stack

Frames = tuple[Frame, ...]

_COLLECTIVE = re.compile(
    r"torch/distributed/(distributed_c10d|rendezvous|_functional_collectives)\.py"
    r"|deepspeed/comm/|jax/_src/distributed\.py|jax/experimental/multihost_utils\.py"
)
# Python's own waits have frames, so a `wait` that ends a stack is one in native code.
_CALLS_COLLECTIVE = re.compile(
    r"(?i)(\.wait|wait_tensor|barrier|all_?reduce|all_?gather|bcast|\bcomm\.\w+|store\.get)"
    r"(\.default)?\("
)
# DDP waits for gradients in C++, below backward().
_MAY_COMMUNICATE = re.compile(r"torch/(autograd|distributed|nn/parallel|futures)/|deepspeed/")
_PYTHON = re.compile(r"/python3\.\d+t?/(?!(site|dist)-packages/)|^<frozen ")
_CALLS_THE_SYSTEM = re.compile(r"\b(sleep|open|input|acquire|read|readline|recv|flush|os\.\w+)\(")
_TRAINING = re.compile(r"torch/(autograd|distributed|nn|optim)/")
_POLLING = re.compile(r"init_process_group|/file_baton\.py|/filelock/")


class Activity(Enum):
    WAITS = auto()
    """In a collective or for a message."""
    MAY_WAIT = auto()
    WORKS = auto()
    """Or at least waits for no rank."""


@dataclass(frozen=True)
class SampledThread:
    stacks: Counter[Frames]
    busy: float
    """The share of the time in which it had a core."""
    sleeps: int
    """How often it went to sleep anew."""


@dataclass(frozen=True)
class SampledRank:
    number: int
    pid: int
    threads: Sequence[SampledThread]
    """The main thread comes first."""
    attempts: int
    """How many samples were tried. One fails if the stack changes as it is read."""
    code: Mapping[Frame, str]
    """The text of the lines at which stacks end, or "" where that is unknown."""
    queues: bool = False
    """Whether it queues work for a device, and may then block at nearly any line."""
    last_stacks: Sequence[Stack] = ()
    """Of all its threads and workers, at one moment."""

    @cached_property
    def trainer(self) -> SampledThread:
        """The first thread that is seen to train, or else the main thread."""

        def trains(thread: SampledThread) -> bool:
            return any(_TRAINING.search(frame.file) for stack in thread.stacks for frame in stack)

        if not self.threads:
            return SampledThread(Counter(), 0, 0)
        return next(filter(trains, self.threads), self.threads[0])

    @cached_property
    def usual(self) -> Frames:
        return next((stack for stack, _ in self.trainer.stacks.most_common(1)), ())

    @cached_property
    def shares(self) -> dict[Activity, float]:
        """A sample that failed met a stack on the move, which is work."""
        counts: Counter[Activity] = Counter()
        for stack, count in self.trainer.stacks.items():
            counts[self.activity(stack)] += count
        total = max(self.attempts, counts.total())
        counts[Activity.WORKS] += total - counts.total()
        return {activity: counts[activity] / total for activity in Activity}

    @cached_property
    def stands_still(self) -> bool:
        """Whether it stayed at one place. Samples miss short excursions, but each ends a sleep."""
        stacks = self.trainer.stacks
        if stacks.total() < thresholds.MIN_SAMPLED * self.attempts:
            return False
        if any(_POLLING.search(f"{frame.file} {frame.function}") for frame in self.usual):
            return len({stack[: len(self.usual) - 1] for stack in stacks}) == 1
        return len(stacks) == 1 and (self.queues or self.trainer.sleeps <= thresholds.MAX_SLEEPS)

    @cached_property
    def is_idle(self) -> bool:
        return sum(thread.busy for thread in self.threads) < thresholds.IDLE_CORES

    def activity(self, stack: Frames) -> Activity:
        stack = stack[:-1] if stack[-1].file.endswith("torch/_ops.py") and stack[1:] else stack
        last, code = stack[-1], self.code.get(stack[-1], "")
        own = max((at for at, frame in enumerate(stack) if not is_framework(frame.file)), default=0)
        if any(_COLLECTIVE.search(frame.file) for frame in stack[own:]):
            return Activity.WAITS
        if _PYTHON.search(last.file) or _CALLS_THE_SYSTEM.search(code):
            return Activity.MAY_WAIT if self._helper_waits else Activity.WORKS
        if _CALLS_COLLECTIVE.search(code):
            return Activity.WAITS
        if self.queues:
            # Pinning memory can wait for the device.
            in_loader = cause_of(stack) == Cause.INPUT and "pin_memory" not in last.function
            return Activity.WORKS if in_loader else Activity.MAY_WAIT
        unsure = _MAY_COMMUNICATE.search(last.file) or not code
        return Activity.MAY_WAIT if unsure else Activity.WORKS

    @cached_property
    def _helper_waits(self) -> bool:
        """Whether another thread stands in a collective, as in an asynchronous checkpoint."""
        helpers = (t.stacks for t in self.threads if t is not self.trainer and len(t.stacks) == 1)
        return any(_COLLECTIVE.search(stack[-1].file) for stacks in helpers for stack in stacks)


@dataclass(frozen=True)
class SampledJob:
    ranks: list[SampledRank]
    """Those on this host, by number."""
    world_size: int
    seconds: int
    all_here: bool = True
    """Whether the job is known to have no ranks on other hosts."""
    local_numbers: bool = False
    """Whether the ranks' numbers, and `world_size`, may count only within this host."""
    trains: bool = True
    """Whether a launcher or a framework shows that it is a training job."""
