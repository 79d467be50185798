"""Collectives and messages: a span for each call, with its number in its group.

Only those of the stepping thread, and of autograd on its behalf, are recorded: other threads delay
no step, and would make the numbering a race.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from paceline._native import spans as native
from paceline.hooks.core import Watch, span_here
from paceline.hooks.torch._counts import CountCheck
from paceline.hooks.torch._dispatcher import SEQUENCES, Call, Kernels, unrecorded
from paceline.hooks.torch._groups import Channel, Groups, Reducing
from paceline.hooks.torch._loop import Loop
from paceline.hooks.torch._patches import TorchPatches
from paceline.hooks.torch._waits import Waits
from paceline.journal import RECV, SEND, Phase, Stat

# Finding the script's line costs more than all the rest. So a step's later calls go without, as
# do shortcuts, except in a sample of steps that is the same on all ranks.
_MAX_SOURCES_PER_STEP = 16
_ALL_SOURCES_EVERY = 256

_OF_COVERED_CALLS = "allgather_", "broadcast_"  # What DDP calls within `as_one`.

# These are read for each call, where an enum's attribute is slow.
_GROUP, _SEQ, _BYTES, _ASYNC = Stat.GROUP, Stat.SEQ, Stat.BYTES, Stat.ASYNC
_COLLECTIVE, _SHAPE = Phase.COLLECTIVE, Stat.SHAPE


@dataclass(slots=True)
class _Cover:
    name: str
    span: native.Span | None = None


class Collectives:
    def __init__(self, patches: TorchPatches, loop: Loop, groups: Groups) -> None:
        dist = patches.torch.distributed
        self.kernels = Kernels(patches)
        self.ledger = native.Ledger()
        self.waits = Waits(patches, loop, self.ledger)
        self.check = CountCheck(dist, groups)
        self._loop = loop
        self._groups = groups
        self._batch: list[native.Issued] | None = None
        self._cover: _Cover | None = None
        self._sources_left: float = _MAX_SOURCES_PER_STEP
        for name, watcher in (("start", self._start_batch), ("end", self._end_batch)):
            patches.watch(
                dist, f"ProcessGroup._{name}_coalescing", watcher, what="a batch of messages"
            )
        patches.each_step(self._on_step)
        patches.undo.callback(self.ledger.close_routes)

    def watch(self, call: Call) -> Watch:
        if not self._loop.is_blocked_by_caller():
            return self.check.around(call.group, unrecorded())
        watch = self._issue(call) if self._cover is None else self._covered(self._cover, call.group)
        return self.check.around(call.group, watch)

    def as_one(self, name: str, /, *args: object, **kwargs: object) -> Watch:
        """Watch a call that waits for its collectives in C++, and record them all as one."""
        if self._cover is not None or not self._loop.is_blocked_by_caller():
            return
        self.kernels.keep(_OF_COVERED_CALLS)
        cover = self._cover = _Cover(name)
        try:
            yield
        finally:
            self._cover = None
            if cover.span is not None:
                cover.span._close()

    def open_route(self, entry: int, call: Call, group_name: str | None) -> None:
        """Leave further calls like this one to a shortcut, unless they need more than that."""
        is_plain = self._sources_left < math.inf and self._batch is None
        if is_plain and (channel := self._groups.channel(call.group)):
            tally = self.check.tally(call.group)
            self.ledger.open_route(
                *(entry, call.group, group_name, channel, tally),
                adds=tally.last_added,
                thread=self._loop.thread,
                on_cpu=_first(call.input).is_cpu,
            )

    def _on_step(self, ended: int) -> None:
        self.ledger.close_routes()
        self.ledger.release_work()
        self._sources_left = _MAX_SOURCES_PER_STEP if ended % _ALL_SOURCES_EVERY else math.inf

    def _covered(self, cover: _Cover, group: object) -> Watch:
        if cover.span is None and (channel := self._groups.channel(group)):
            identity = {_GROUP: channel.name, _SEQ: channel.counter.enter(cover.name)}
            cover.span = native.Span(span_here(cover.name, _COLLECTIVE), identity)
            cover.span._open(self._loop.thread)
        yield

    def _issue(self, call: Call) -> Watch:
        """`stats_of` in shortcuts.cpp must give the same stats."""
        self._sources_left -= 1
        kind = span_here(call.name, _COLLECTIVE, source=None if self._sources_left >= 0 else "")
        channel = self._groups.channel(call.group)
        identity = _numbered(call, channel) if channel else {}
        stats = identity.copy()
        if channel and call.peer is not None and 0 <= call.peer < len(channel.ranks):
            stats[Stat.PEER] = channel.ranks[call.peer]
        stats[_BYTES] = _size(call.input)
        if call.name == "all_to_all":
            stats[Stat.RECEIVED_BYTES] = call.received_bytes or _size(call.output)
        elif stats[_BYTES]:
            stats[_SHAPE] = describe((first := _first(call.input)).dtype, first.shape)
        if call.is_async:
            stats[_ASYNC] = 1
        span = native.Span(kind, stats)
        span._open(self._loop.thread)
        try:
            result = yield
        finally:
            span._close()
        issued = native.Issued(kind, identity, channel)
        if channel and call.name == RECV and call.peer is None:
            issued.receiver = call.group.rank()
        if self._batch is not None:
            self._batch.append(issued)
        if call.work_of is not None:
            self.waits.expect(call.work_of(result), issued)
        if call.is_async:
            self.waits.expect_tensors(result if call.output is None else call.output, issued)

    def _start_batch(self, group: object, *args: object, **kwargs: object) -> Watch:
        if self._loop.is_blocked_by_caller():
            self._batch = []
            self.ledger.close_routes()
        return self.check.around(group, unrecorded())

    def _end_batch(self, group: object, *args: object, **kwargs: object) -> Watch:
        return self.check.around(group, self._expect_batch())

    def _expect_batch(self) -> Watch:
        """NCCL gives one `Work` for all of `batch_isend_irecv`."""
        if self._batch is None or not self._loop.is_blocked_by_caller():
            yield
        else:
            members, self._batch = self._batch, None
            self.waits.expect((yield), *members)


def _numbered(call: Call, whole: Channel) -> dict[Stat, Any]:
    """Count an operation on its channel. Returns its group and number, if it gets them."""
    channel: Channel | None = whole
    if call.name == SEND and call.peer is not None:
        channel = whole.between(call.group.rank(), call.peer)
    elif call.name == RECV:
        channel = None if call.peer is None else whole.between(call.peer, call.group.rank())
    elif call.is_async and whole.reducing:
        is_bucket = whole.reducing is Reducing.BUCKETS
        channel, whole.last_bucket = (whole, whole.counter.seq + 1) if is_bucket else (None, None)
    return {_GROUP: channel.name, _SEQ: channel.counter.enter(call.name)} if channel else {}


def _first(tensors: Any) -> Any:
    while isinstance(tensors, SEQUENCES):
        tensors = tensors[0]
    return tensors


@lru_cache(maxsize=4096)
def describe(dtype: object, shape: Sequence[int]) -> str:
    """As `float32[4, 23]`."""
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def _size(tensors: Any) -> int:
    """Return the bytes in a tensor, or in nested lists of them."""
    if tensors is None:
        return 0
    if isinstance(tensors, SEQUENCES):
        return _size(tensors[0]) if len(tensors) == 1 else sum(map(_size, tensors))
    return int(tensors._values().nbytes if tensors.is_sparse else tensors.nbytes)
