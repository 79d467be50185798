"""Chooses where calls are seen: in the dispatcher, or where Python enters PyTorch.

PyTorch takes 10 µs to pass a call to a kernel in Python and back. So in a job with many calls, the
entry points get native shortcuts, which record the same spans. An operator's kernel is taken out
after a step in which it had no other caller. If one turns up, the group's own count shows it.
"""

from collections import Counter
from typing import Any

from paceline.hooks.core import Watch
from paceline.hooks.torch._collectives import Collectives
from paceline.hooks.torch._counts import count_of
from paceline.hooks.torch._dispatcher import WAIT_TENSOR, Call, unrecorded
from paceline.hooks.torch._entry_points import EntryPoints
from paceline.hooks.torch._groups import Groups, Reducing
from paceline.hooks.torch._loop import Loop
from paceline.hooks.torch._patches import TorchPatches

_MIN_CALLS = 32  # In a step. Fewer take a millisecond or two.
_MIN_CALLS_OF_OPERATOR = 8  # With fewer, its kernel stays, and shows each of DDP's buckets.


class Shortcuts:
    def __init__(
        self, patches: TorchPatches, loop: Loop, groups: Groups, collectives: Collectives
    ) -> None:
        self._patches = patches
        self._loop, self._groups, self._collectives = loop, groups, collectives
        self._kernels, self._ledger = collectives.kernels, collectives.ledger
        self._calls = 0
        self._are_on = False
        # The operators of this step, by who has called them.
        self._by_entry_points: Counter[str] = Counter()
        self._by_others: set[str] = set()
        self._kernels.watch_collectives(self._in_kernel)
        self._kernels.watch_tensor_waits(self._in_wait_kernel)
        patches.each_step(self._on_step)

    def _on_step(self, ended: int) -> None:
        if self._collectives.check.has_fallen_short:
            self._kernels.put_back(for_good=True)
        elif self._are_on:
            busy = (op for op, n in self._by_entry_points.items() if n >= _MIN_CALLS_OF_OPERATOR)
            self._kernels.take_out({*busy, WAIT_TENSOR} - self._by_others)
            self._by_entry_points.clear()
            self._by_others.clear()
        elif self._calls >= _MIN_CALLS:
            self._are_on = True
            self._collectives.check.read_in_every_step()
            EntryPoints(self._patches, self._loop, self._collectives)
        self._calls = 0

    def _in_kernel(self, operator: str, call: Call) -> Watch:
        if self._ledger.inside:
            self._by_entry_points[operator] += 1
            return unrecorded()
        self._calls += 1
        watch = self._collectives.watch(call)
        return self._from_another_caller(operator, call, watch) if self._are_on else watch

    def _from_another_caller(self, operator: str, call: Call, watch: Watch) -> Watch:
        """DDP's buckets need no kernel, if the group's count tells their numbers."""
        if not self._loop.is_blocked_by_caller():
            self._kernels.keep(operator)  # The dispatcher must not change under that thread.
            yield from watch
            return
        channel = self._groups.channel(call.group)
        is_bucket = channel and channel.reducing is Reducing.BUCKETS and operator == "allreduce_"
        before = count_of(call.group) if is_bucket and call.is_async else None
        yield from watch
        if before is None or count_of(call.group) != before + 1:
            self._by_others.add(operator)

    def _in_wait_kernel(self, tensor: Any) -> Watch:
        if self._are_on and self._collectives.waits.expects(tensor):
            self._by_others.add(WAIT_TENSOR)
        return self._collectives.waits.for_tensor(tensor)
