"""Stack samples and the shapes of batches, which the stepping thread journals every few seconds."""

import dataclasses
import functools
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

from paceline import journal
from paceline._native import spans, stacks
from paceline.recorder._notices import guarded, notice

_PERIOD_S = 2.0  # Each note repeats the names that it uses, so a shorter period takes more room.
_MAX_WAITING_WORKERS = 256
_MAX_NESTING, _MAX_MEMBERS = 3, 8
_TOKEN_KEYS = ("input_ids", "tokens")

_Size = tuple[int, int, int, str]  # Samples, tokens, elements, and the dtype with the shape.


class _Details:
    def __init__(self) -> None:
        self.due = 0.0
        self.started = False
        self.workers: deque[tuple[int, int]] = deque(maxlen=_MAX_WAITING_WORKERS)
        """Those that began before the sampler."""
        self.size: _Size | None = None
        self.seen_by = False, False
        """Of the open step's batches: their size, according to the best of those who saw them."""
        self.runs: list[list[Any]] = []


_details = _Details()


def sample_workers(pids: Iterable[int], first: int = 0) -> None:
    """Sample a loader's worker processes too, numbered from `first`, until they end."""
    for number, pid in enumerate(pids if spans.active() else (), first):
        if _details.started:
            stacks.add_worker(pid, number)
        else:
            _details.workers.append((pid, number))


def see_batch(batch: object, *, loaded: bool = True, outermost: bool = True) -> None:
    """Count a nest of arrays towards the open step, by the shape of its first.

    What is not `loaded`, such as a model's arguments, counts only in a step with nothing that is.
    The same holds for a loader that another may wrap, and that is then not `outermost`.
    """
    seen_by = loaded, outermost
    if _details.seen_by > seen_by or not spans.active():
        return
    try:
        if (array := _first_array(batch, _MAX_NESTING)) is None:
            return
        size = _size_of(tuple(array.shape), array.dtype)
    except Exception:  # A batch is the user's own object. It may be ragged, or stranger.
        return
    if (before := _details.size) is not None and seen_by == _details.seen_by:
        size = before[0] + size[0], before[1] + size[1], before[2] + size[2], size[3]
    _details.size, _details.seen_by = size, seen_by


def _first_array(batch: Any, depth: int) -> Any:
    if hasattr(type(batch), "__dlpack__"):  # The usual kinds of array, without the tests below.
        return batch if len(batch.shape) else None
    if dataclasses.is_dataclass(batch) and not hasattr(batch, "dtype"):
        batch = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    if isinstance(batch, tuple | list):
        members: Iterable[Any] = batch
    elif isinstance(batch, Mapping):
        members = [batch[key] for key in _TOKEN_KEYS if key in batch] or batch.values()
    else:
        return batch if hasattr(batch, "dtype") and len(batch.shape) else None
    for _, member in zip(range(_MAX_MEMBERS if depth else 0), members, strict=False):
        if (array := _first_array(member, depth - 1)) is not None:
            return array
    return None


@functools.lru_cache(maxsize=1024)
def _size_of(shape: tuple[int, ...], dtype: object) -> _Size:
    """A table of wide integers is taken for sequences of tokens. Bytes are pixels."""
    name, elements = str(dtype).rpartition(".")[2], math.prod(shape)
    has_tokens = (
        len(shape) == 2 and shape[1] > 1 and name.removeprefix("u") in ("int16", "int32", "int64")
    )
    return int(shape[0]), elements * has_tokens, elements, f"{name}{list(shape)}"


def end_step(number: int) -> None:
    details = _details
    if (size := details.size) is not None:
        details.size, details.seen_by = None, (False, False)
        last = details.runs[-1] if details.runs else None
        if last and last[0] + last[1] == number and last[2] == size:
            last[1] += 1
        else:
            details.runs.append([number, 1, size])
    if (now := time.monotonic()) >= details.due:
        details.due = now + _PERIOD_S
        with guarded("sampling stacks"):
            if details.started:
                write_details(threading.get_native_id())
            else:
                _start()


def _start() -> None:
    """Begin after the first step, as nothing before it is judged."""
    _details.started = True
    caller = sys._getframe(1)
    known = [(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)]
    try:
        stacks.start(threading.get_native_id(), id(CodeType), lambda read: read[1:2] == known)
    except (OSError, RuntimeError) as error:
        notice(f"findings name no lines, as stacks cannot be sampled: {error}", quiet=True)
    while _details.workers:
        stacks.add_worker(*_details.workers.pop())


def write_details(stepping_thread: int = 0) -> None:
    now_ns, strings, nodes, rows = stacks.take(stepping_thread)
    if rows:
        spans.detail(*journal.encode(journal.Samples(tuple(strings), nodes, rows)), now_ns)
    runs, _details.runs = _details.runs, []
    if runs:
        batches = journal.Batches(tuple((first, count, *size) for first, count, size in runs))
        spans.detail(*journal.encode(batches), now_ns)
    if error := stacks.refusal():
        notice(f"the loader's workers are not sampled: {os.strerror(error)}", quiet=True)


def forget_details() -> None:
    """End the sampling, and prepare for a new recording."""
    global _details
    stacks.stop()
    _details = _Details()
