"""Chooses where calls are seen: in the dispatcher, or where Python enters PyTorch.

PyTorch takes 10 µs to pass a call to a kernel in Python and back. So in a job with many calls, the
entry points get native shortcuts, which record the same spans. An operator's kernel is taken out
after a step in which it had no other caller. If a group then counts a call that we did not see, the
kernels come back for good, and a note warns that ranks which did see it have other numbers.
"""

from collections import Counter
from typing import Any

from paceline.hooks.core import Watch
from paceline.hooks.torch._collectives import Collectives
from paceline.hooks.torch._dispatcher import BUCKET, WAIT_TENSOR, Call, operators_of, unrecorded
from paceline.hooks.torch._entry_points import EntryPoints
from paceline.hooks.torch._groups import Groups
from paceline.hooks.torch._loop import Loop
from paceline.hooks.torch._patches import TorchPatches
from paceline.journal import Missed
from paceline.recorder import note

_MIN_CALLS = 32  # In a step. Fewer take a millisecond or two.
# Of one operator. That of DDP's buckets needs `_MIN_CALLS`, as it comes back for each backward.
_MIN_CALLS_OF_OPERATOR = 8


class Shortcuts:
    def __init__(
        self, patches: TorchPatches, loop: Loop, groups: Groups, collectives: Collectives
    ) -> None:
        self._patches = patches
        self._loop, self._groups, self._collectives = loop, groups, collectives
        self._kernels, self._ledger = collectives.kernels, collectives.ledger
        self._calls = 0
        self._are_on = self._was_out = self._has_buckets = False
        # The operators of this step, by who has called them.
        self._by_entry_points: Counter[str] = Counter()
        self._by_others: set[str] = set()
        self._kernels.watch_collectives(self._in_kernel)
        self._kernels.watch_tensor_waits(self._in_wait_kernel)
        patches.each_step(self._on_step)

    def _on_step(self, ended: int) -> None:
        if short := self._collectives.check.end_step(ended):
            self._kernels.keep([*operators_of(), WAIT_TENSOR])
            for each in short if self._was_out else ():
                note(Missed(each.group, each.ours, each.theirs, ended))
        if self._are_on:
            busy = (op for op, calls in self._by_entry_points.items() if calls >= self._least(op))
            self._kernels.take_out({*busy, WAIT_TENSOR} - self._by_others)
            self._was_out = bool(self._kernels.out - {WAIT_TENSOR})
            self._by_entry_points.clear()
            self._by_others.clear()
        elif self._calls >= _MIN_CALLS:
            self._are_on = True
            self._collectives.check.read_in_every_step()
            EntryPoints(self._patches, self._loop, self._collectives)
        self._calls = 0

    def _least(self, operator: str) -> int:
        return _MIN_CALLS if self._has_buckets and operator == BUCKET else _MIN_CALLS_OF_OPERATOR

    def _in_kernel(self, operator: str, call: Call) -> Watch:
        if self._ledger.inside:
            self._by_entry_points[operator] += 1
            return unrecorded()
        self._calls += 1
        if self._are_on:
            self._see_other_caller(operator, call)
        return self._collectives.watch(call)

    def _see_other_caller(self, operator: str, call: Call) -> None:
        if not self._loop.is_blocked_by_caller():
            self._kernels.keep([operator])  # The dispatcher must not change under that thread.
        elif operator == BUCKET and (its := self._groups.channel(call.group)) and its.reducing:
            self._has_buckets = True
        else:
            self._by_others.add(operator)

    def _in_wait_kernel(self, tensor: Any) -> Watch:
        if self._are_on and self._collectives.waits.expects(tensor):
            self._by_others.add(WAIT_TENSOR)
        return self._collectives.waits.for_tensor(tensor)
