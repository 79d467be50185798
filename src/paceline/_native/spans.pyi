"""The span buffer. Until `start`, after `stop` and in a forked child, nothing is recorded.

Text is written as it is given, so pass only what `paceline.journal` has made fit to store.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, ClassVar, Final, TypeAlias, overload
from weakref import ref

_Stats: TypeAlias = dict[Any, Any]
_Series: TypeAlias = tuple[str, int, int]
_Event: TypeAlias = tuple[str, Sequence[str]]

class Span:
    @overload
    def __init__(
        self, name: str, phase: int | None, stats: _Stats, grace: bool = ..., progress: bool = ...
    ) -> None:
        """Make a new kind of span, which is never freed. See `Kind` in span.h."""

    @overload
    def __init__(self, like: Span, stats: _Stats) -> None:
        """Make a span of an existing kind, with stats of its own."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def _describe(self) -> tuple[str, int | None, _Stats]:
        """Return its name, its phase and its own stats."""

    def _open(self, thread: int = 0) -> None:
        """Open it on the thread with this native id, or on the calling one."""

    def _close(self) -> None:
        """Close it on whichever thread it is open. If it is not open, nothing happens."""

    def _add_to_device(self, start_ns: int, end_ns: int) -> None:
        """Put it on the `device` line, at these times of `time.monotonic_ns`."""

class Issued(Span):
    """An operation that may still be waited for, as the span of that wait."""

    channel: Final[Any]
    receiver: int | None
    """Of a receive that learns its sender only at the end: its rank within the group."""
    waited: bool
    polls: int

    def __init__(self, like: Span, stats: _Stats, channel: object) -> None: ...

class Counter:
    """Numbers the operations of a group."""

    seq: Final[int]

    def __init__(self, group: str) -> None: ...
    def enter(self, name: str) -> int:
        """Count this rank as having entered the next operation, and return its number."""

class Tally:
    expected: int | None
    """What a group's own count is now, if we have seen every call. None if it keeps none."""

class Ledger:
    """What the PyTorch hooks share with their shortcuts."""

    MAX_UNWAITED: ClassVar[int]
    """Shortcuts add no more to `by_storage`."""
    inside: bool
    """Whether the calling thread is in an entry point that records its call."""
    by_work: Final[dict[ref[Any], Sequence[Issued]]]
    by_storage: Final[dict[int, Issued]]
    """PyTorch finds a functional collective by the storage of its result, and so do we."""

    def add_work(self, work: object, operations: Sequence[Issued]) -> None:
        """Put them in `by_work` for as long as `work` lives.

        The latest is kept alive, so that pybind11 gives its caller that very object.
        """

    def release_work(self) -> None: ...
    def open_route(
        self,
        entry: int,
        group: object,
        name: str | None,
        channel: object,
        tally: Tally,
        *,
        adds: int,
        thread: int,
        on_cpu: bool,
    ) -> None:
        """Let the shortcuts of `entry` record the calling thread's calls in `group`.

        Args:
            name: What the script passes in the group's place.
            channel: It has a `counter`, `ranks` and `reducing`.
            adds: What a call adds to the group's own count.
            thread: The native id of the thread that gets the spans.
            on_cpu: Whether it is for inputs on the CPU, or for the others.
        """

    def close_routes(self) -> None: ...

class CallShortcut:
    """Stands in for an entry point of PyTorch, and records a plain call without Python.

    It has the hash and the attributes of `original`, and gives other calls to `observed`. As a
    method, it passes over the instances of subclasses of `owner`, if that is given.
    """

    def __init__(
        self,
        original: Callable[..., Any],
        observed: Callable[..., Any],
        owner: type | None,
        *,
        shared: object,
        entry: int,
        kind: Span,
        group: int,
        input: int,
        is_functional: bool,
        is_rooted: bool,
        notes_received: bool,
    ) -> None:
        """`shared` is an `_entry_points.Shared`. `group` and `input` are positions of arguments."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

class WaitShortcut:
    """The same for a wait, whose first argument is a tensor or else a `Work`."""

    def __init__(
        self,
        original: Callable[..., Any],
        observed: Callable[..., Any],
        owner: type | None,
        *,
        shared: object,
        for_tensor: bool,
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def start(
    folder: int,
    header: bytes,
    vitals: int,
    warning: str,
    *,
    period_ms: int,
    spans: _Series,
    totals: _Series,
    pulse: _Series,
    host_plane: str,
    notes_plane: str,
    device_line: str,
    phase_totals: Sequence[str],
    step: _Event,
    heartbeat: _Event,
    open: _Event,
    entered: _Event,
) -> None:
    """Begin to record. See `JournalOptions` and `Schema` in journal.h.

    `vitals` is an address that must stay mapped until the process ends.
    """

def flush() -> bool:
    """Write what was recorded. Returns False if that takes over 3 s."""

def stop() -> bool:
    """Flush, and record no more."""

def active() -> bool: ...
def step() -> int:
    """End the calling thread's step and return its number, or -1 when not recording."""

def note(name: str, stats: _Stats, lasting: bool = False) -> None: ...
def detail(name: str, stats: _Stats, time_ns: int) -> None:
    """Add a note that is kept only for as long as the spans."""

def print_warning(line: str) -> None:
    """Have the journal's thread print on the standard error that recording began with."""

def enter_collective(group: str, seq: int, name: str) -> None:
    """Set the counter that heartbeats report for `group`."""

def set_observer(observer: Callable[[Any, bool], None] | None) -> None:
    """Call `observer(span, opened)` after a span opens or closes on a stepping thread."""

def finish(generator: Generator[None, Any], value: object) -> None:
    """Send a generator its last value, without the cost of a `StopIteration`."""

def map_vitals(descriptor: int) -> int:
    """Map the vitals in a file until the process ends, and return their address."""

def note_record(plane: str, name: str, stats: _Stats, start_ns: int, end_ns: int) -> bytes:
    """Return a chunk of one note, as a TFRecord."""

def guard_signal_handlers(
    descriptor: int, fatal: Sequence[int], others: Sequence[int], install: Callable[[], None]
) -> None:
    """See signal_guard.h."""
