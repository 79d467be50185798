"""Spans: named stretches of a thread's time."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import FrameType
from typing import Any, TypeVar, cast

from paceline._native import spans as native
from paceline.journal import PHASES, Phase, Stat, stored_stats, stored_text

# Names last for the life of the process. Past this many per phase, a span is called `_OTHER` and
# its name becomes a stat, so that names such as f"batch {i}" cannot grow without bound.
_MAX_NAMES = 4096
_OTHER = "(other)"

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(os.__file__) + os.sep, "<frozen ")

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Span(native.Span):
    """A context manager and decorator. It holds no state, so threads may share and nest it."""

    __slots__ = ()

    def __call__(self, function: _Function) -> _Function:
        if inspect.iscoroutinefunction(function):
            wrap = _time_coroutine
        elif inspect.isgeneratorfunction(function):
            wrap = _time_generator
        else:
            wrap = _time_call
        return cast(_Function, functools.wraps(function)(wrap(self, function)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Let a decorated function travel by value, as Ray sends it to a worker."""
        name, code, stats = self._describe()
        phase = None if code is None else str(PHASES[code])
        return functools.partial(span, name, phase=phase, stats=stats or None), ()


def _when_compiled(stand_in: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Have `torch.compile` trace `stand_in` in place of a function, at no cost to other callers.

    A span would break the graph, and has nothing to time while one is being traced.
    """

    def mark(function: _Function) -> _Function:
        vars(function)["_torchdynamo_inline"] = stand_in
        return function

    return mark


@_when_compiled(lambda: True)
def _is_compiled() -> bool:
    return False


def _time_call(timed: Span, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_compiled():
            return function(*args, **kwargs)
        with timed:
            return function(*args, **kwargs)

    return call


def _time_coroutine(timed: Span, function: Callable[..., Any]) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with timed:
            return await function(*args, **kwargs)

    return call


def _time_generator(timed: Span, function: Callable[..., Any]) -> Callable[..., Any]:
    """Time the making of each item, and not what the consumer does between items."""

    def call(*args: Any, **kwargs: Any) -> Any:
        items = function(*args, **kwargs)
        resume, argument = items.send, None
        while True:
            try:
                with timed:
                    item = resume(argument)
            except StopIteration as stop:
                return stop.value
            try:
                resume, argument = items.send, (yield item)
            except BaseException as thrown:
                resume, argument = items.throw, thrown

    return call


_known: dict[str | None, dict[str, Span]] = {phase: {} for phase in (None, *map(str, Phase))}


@_when_compiled(lambda name, phase=None, stats=None: nullcontext())
def span(name: str, *, phase: str | None = None, stats: Mapping[str, object] | None = None) -> Span:
    """Time a `with` block or, as a decorator, each call. It does nothing unless recording.

    Args:
        name: What the code does. Put what varies from call to call in `stats`.
        phase: What the time counts as: "input", "compute", "collective", "checkpoint", "gc",
            "compile" or "evaluation". The default is the enclosing span's phase, or compute.
        stats: Numbers or text to keep with this span. Other values are kept as their `str`.
    """
    try:
        known = _known[phase][name]
    except KeyError:
        if len(_known.get(phase, ())) >= _MAX_NAMES and name != _OTHER:
            return span(_OTHER, phase=phase, stats={"name": name, **(stats or {})})
        known = _first_use(name, phase)
    if stats is None:
        return known
    return Span(known, stored_stats(stats))


def _first_use(name: str, phase: str | None) -> Span:
    if phase not in _known:
        raise ValueError(f"phase must be one of {', '.join(map(repr, _known))}, not {phase!r}")
    kind = new_span(str(name), None if phase is None else Phase(phase), source=user_source())
    return _known[phase].setdefault(name, kind)


def new_span(name: str, phase: Phase | None, *, source: str = "", grace: bool = False) -> Span:
    """Make a kind of span, which is never freed. With `grace`, a long one is not a hang."""
    grace = grace or phase is Phase.CHECKPOINT
    stats = {Stat.PHASE: phase, Stat.SOURCE: source, Stat.GRACE: grace}
    return Span(
        stored_text(name),
        phase.code if phase else None,
        stored_stats({key: value for key, value in stats.items() if value}),
        grace,
        progress=phase is not Phase.GC,  # A thread that spins for ever still collects garbage.
    )


def user_source() -> str:
    """Return `file:line` of the innermost caller that is not in a library, if there is one."""
    frame, _ = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def user_frame() -> tuple[FrameType | None, int]:
    """Return that caller's frame, and how far out it lies from the caller of this function."""
    frame: FrameType | None = sys._getframe(1)
    depth = 0
    while frame is not None and _is_library(frame.f_code.co_filename):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


@functools.lru_cache(maxsize=1024)
def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or f"-packages{os.sep}" in file
