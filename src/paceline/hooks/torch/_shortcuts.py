"""Chooses where calls are seen: in the dispatcher, or where Python enters PyTorch.

PyTorch takes 10 µs to pass a call to a kernel in Python and back. So in a job with many calls, the
usual entry points get native shortcuts, which record the same spans. An operator's kernel is taken
out after a step in which it had no other caller. If one turns up, the group's own count shows it.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from paceline._native.spans import CallShortcut, Ledger, WaitShortcut
from paceline.hooks.core import Watch, span_here
from paceline.hooks.torch._collectives import Collectives, describe
from paceline.hooks.torch._counts import count_of
from paceline.hooks.torch._dispatcher import WAIT_TENSOR, Call, unrecorded
from paceline.hooks.torch._groups import Groups, Reducing
from paceline.hooks.torch._loop import Loop
from paceline.hooks.torch._patches import TorchPatches
from paceline.journal import Phase, Stat
from paceline.recorder import notice_fault

# In a step. Fewer take about a millisecond, and the first of them need Python for their lines.
_MIN_CALLS = 32
_MIN_CALLS_OF_OPERATOR = 8  # With fewer, its kernel stays, and shows each of DDP's buckets.

# The methods of `ProcessGroup`, under the names of all releases. Their group and output come first.
_METHODS = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_gather": (
        "_allgather_base",
        "all_gather_single",
        "allgather_into_tensor_coalesced",
        "all_gather_single_coalesced",
    ),
    "reduce_scatter": (
        "_reduce_scatter_base",
        "reduce_scatter_single",
        "reduce_scatter_tensor_coalesced",
        "reduce_scatter_single_coalesced",
    ),
    "all_to_all": ("alltoall_base", "all_to_all_single"),
}
# The functional collectives. Their input comes first.
_FUNCTIONS = {
    "all_reduce": ("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_"),
    "all_gather": (
        "all_gather_into_tensor",
        "all_gather_into_tensor_out",
        "all_gather_into_tensor_coalesced",
    ),
    "reduce_scatter": (
        "reduce_scatter_tensor",
        "reduce_scatter_tensor_out",
        "reduce_scatter_tensor_coalesced",
    ),
}


@dataclass(frozen=True)
class Shared:
    """All that the native shortcuts use."""

    ledger: Ledger
    tensor: type
    has_override: Callable[[Any], bool]
    count_modes: Callable[[], int]
    address_of: Callable[[Any], int]
    count_of: Callable[[Any], int]
    on_fault: Callable[[Exception], None]
    describe: object = describe
    stats: type = Stat


@dataclass(frozen=True)
class _Entry:
    """An entry point, with its span's name and the positions of its arguments."""

    number: int
    name: str
    group: int
    input: int
    output: int | None

    def shortcut(self, shared: Shared) -> Callable[..., CallShortcut]:
        return partial(
            CallShortcut,
            shared=shared,
            entry=self.number,
            kind=span_here(self.name, Phase.COLLECTIVE, source=""),
            group=self.group,
            input=self.input,
            output=self.output,
            notes_received=self.name == "all_to_all",
        )


class Shortcuts:
    def __init__(
        self, patches: TorchPatches, loop: Loop, groups: Groups, collectives: Collectives
    ) -> None:
        self._patches, self._torch = patches, patches.torch
        self._loop, self._groups, self._collectives = loop, groups, collectives
        self._calls = 0
        self._are_on = False
        self._ledger = collectives.ledger
        # Operators, by who has called them: in this step, and ever for other threads.
        self._by_entry_points: Counter[str] = Counter()
        self._by_others: set[str] = set()
        self._by_other_threads: set[str] = set()
        collectives.kernels.watch_collectives(self._in_kernel)
        collectives.kernels.watch_tensor_waits(self._in_wait_kernel)
        patches.each_step(self._on_step)

    def _on_step(self, ended: int) -> None:
        if self._collectives.check.has_fallen_short:
            self._collectives.kernels.put_back(for_good=True)
        if self._are_on:
            needed = self._by_others | self._by_other_threads
            busy = (op for op, n in self._by_entry_points.items() if n >= _MIN_CALLS_OF_OPERATOR)
            self._collectives.kernels.take_out({*busy, WAIT_TENSOR} - needed)
            self._by_entry_points.clear()
            self._by_others.clear()
        elif self._calls >= _MIN_CALLS:
            self._are_on = True
            self._collectives.check.read_in_every_step()
            self._install()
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
            self._by_other_threads.add(operator)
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

    def _install(self) -> None:
        watch, shared = partial(self._patches.watch, what=None), self._shared()
        self._patches.never_compile(describe.__wrapped__)
        dist, numbers = self._torch.distributed, itertools.count()
        for name, methods in _METHODS.items():
            for method in methods:
                entry = _Entry(next(numbers), name, 0, 1 if name == "all_reduce" else 2, 1)
                watcher = partial(self._in_method, entry)
                watch(dist, f"ProcessGroup.{method}", watcher, shortcut=entry.shortcut(shared))
        for name, functions in _FUNCTIONS.items():
            for packet in filter(None, map(self._functional, functions)):
                group = [each.name for each in packet.default._schema.arguments].index("group_name")
                entry = _Entry(next(numbers), name, group, 0, None)
                for op in (packet, packet.default):
                    watch(
                        op,
                        "_op",
                        partial(self._in_function, entry),
                        shortcut=entry.shortcut(shared),
                    )
        wait = partial(WaitShortcut, shared=shared, for_tensor=False)
        watch(dist, "Work.wait", self._collectives.waits.for_work, shortcut=wait)
        for op in (packet, packet.default) if (packet := self._functional(WAIT_TENSOR)) else ():
            watch(op, "_op", self._in_wait, shortcut=partial(wait, for_tensor=True))

    def _functional(self, name: str) -> Any:
        return self._patches.find(self._torch, f"ops._c10d_functional.{name}", what=None)

    def _shared(self) -> Shared:
        torch = self._torch
        return Shared(
            self._ledger,
            tensor=torch.Tensor,
            has_override=torch.overrides.has_torch_function_unary,
            count_modes=torch._C._len_torch_dispatch_stack,
            address_of=torch._C._storage_address,
            count_of=torch.distributed.ProcessGroup._get_sequence_number_for_group,
            on_fault=self._patches.callback(partial(notice_fault, self._patches.activity)),
        )

    def _in_method(self, entry: _Entry, /, *args: Any, **kwargs: Any) -> Watch:
        if len(args) > entry.input and self._goes_straight(args[entry.input]):
            is_async = getattr(kwargs.get("opts", args[-1]), "asyncOp", True)
            call = Call(
                entry.name, args[0], args[entry.input], args[1], is_async, lambda work: work
            )
            return self._entered(entry, call, None)
        self._collectives.kernels.put_back(for_good=False)
        return unrecorded()

    def _in_function(self, entry: _Entry, /, *args: Any, **kwargs: Any) -> Watch:
        if len(args) <= entry.group:
            self._collectives.kernels.put_back(for_good=False)
        elif self._reaches_back_end(args[0]):
            group, name = args[entry.group], None
            if isinstance(group, str):
                try:
                    group, name = (
                        self._torch._C._distributed_c10d._resolve_process_group(group),
                        group,
                    )
                except RuntimeError:  # The call will tell the script so.
                    return unrecorded()
            return self._entered(entry, Call(entry.name, group, args[0], None, True, None), name)
        return unrecorded()

    def _in_wait(self, /, tensor: Any) -> Watch:
        waits = self._collectives.waits
        return waits.for_tensor(tensor) if self._reaches_back_end(tensor) else unrecorded()

    def _entered(self, entry: _Entry, call: Call, group_name: str | None) -> Watch:
        self._ledger.inside = is_recorded = self._loop.is_blocked_by_caller()
        try:
            yield from self._collectives.watch(call)
        finally:
            self._ledger.inside = False
        if is_recorded:
            self._collectives.open_route(entry.number, call.group, group_name)

    def _reaches_back_end(self, tensors: Any) -> bool:
        """If a functional call does not, whatever takes it calls again with plain tensors."""
        listed = tensors if isinstance(tensors, list | tuple) else (tensors,)
        return not self._torch.overrides.has_torch_function(listed) and self._goes_straight(tensors)

    def _goes_straight(self, tensors: Any) -> bool:
        """Whether these are real tensors, which no mode and no subclass takes in the dispatcher."""
        tensor = self._torch.Tensor
        return not self._torch._C._len_torch_dispatch_stack() and all(
            isinstance(each, tensor)
            and type(each).__torch_dispatch__ is tensor.__torch_dispatch__
            and not each.is_meta
            for each in (tensors if type(tensors) is list else (tensors,))
        )
