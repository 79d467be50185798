"""Watches the places where Python calls PyTorch's usual collectives, and waits for them.

Each gets a native shortcut. It records a call that is like one before it in the step, and leaves
the others to the watchers here. Messages have none, as NCCL's count would not show a missed one.
"""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from paceline._native.spans import CallShortcut, Ledger, WaitShortcut
from paceline.hooks.core import Watch, span_here
from paceline.hooks.torch._collectives import Collectives, describe
from paceline.hooks.torch._dispatcher import (
    BUCKET,
    WAIT_TENSOR,
    Call,
    listed,
    operators_of,
    unrecorded,
)
from paceline.hooks.torch._loop import Loop
from paceline.hooks.torch._patches import TorchPatches
from paceline.journal import Phase, Stat
from paceline.recorder import notice_fault

# By span: the position of the input, and the methods of `ProcessGroup` under all releases' names.
# Their group and output come first, and their options last.
_METHODS = {
    "all_reduce": (1, "allreduce allreduce_coalesced"),
    "broadcast": (1, "broadcast"),
    "reduce": (1, "reduce"),
    "all_gather": (
        2,
        "allgather _allgather_base all_gather_single "
        "allgather_into_tensor_coalesced all_gather_single_coalesced",
    ),
    "reduce_scatter": (
        2,
        "_reduce_scatter_base reduce_scatter_single "
        "reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced",
    ),
    "all_to_all": (2, "alltoall_base all_to_all_single"),
}
_ROOTED = ("broadcast", "reduce")
# The functional collectives. Their input comes first, and then a root or the rows to receive.
_FUNCTIONS = {
    "all_reduce": "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_",
    "all_gather": "all_gather_into_tensor all_gather_into_tensor_out "
    "all_gather_into_tensor_coalesced",
    "reduce_scatter": "reduce_scatter_tensor reduce_scatter_tensor_out "
    "reduce_scatter_tensor_coalesced",
    "all_to_all": "all_to_all_single",
    "broadcast": "broadcast broadcast_",
}


@dataclass(frozen=True)
class Shared:
    """All that the native shortcuts use."""

    ledger: Ledger
    tensor: type
    strided: object
    has_override: Callable[[Any], bool]
    count_modes: Callable[[], int]
    address_of: Callable[[Any], int]
    on_fault: Callable[[Exception], None]
    describe: object = describe
    stats: type = Stat


@dataclass(frozen=True)
class _Entry:
    """An entry point. `group` and `input` are positions of arguments."""

    number: int
    name: str
    group: int
    input: int
    is_functional: bool

    def shortcut(self, shared: Shared) -> Callable[..., CallShortcut]:
        return partial(
            CallShortcut,
            shared=shared,
            entry=self.number,
            kind=span_here(self.name, Phase.COLLECTIVE, source=""),
            group=self.group,
            input=self.input,
            is_functional=self.is_functional,
            is_rooted=self.name in _ROOTED,
            notes_received=self.name == "all_to_all",
        )


class EntryPoints:
    def __init__(self, patches: TorchPatches, loop: Loop, collectives: Collectives) -> None:
        self._patches, self._torch = patches, patches.torch
        self._loop, self._collectives = loop, collectives
        self._resolve = patches.torch._C._distributed_c10d._resolve_process_group
        dist, shared, numbers = patches.torch.distributed, self._shared(), itertools.count()
        patches.never_compile(describe.__wrapped__)
        for name, (input, methods) in _METHODS.items():
            for method in methods.split():
                entry = _Entry(next(numbers), name, 0, input, is_functional=False)
                watcher, shortcut = partial(self._in_method, entry), entry.shortcut(shared)
                patches.watch(dist, f"ProcessGroup.{method}", watcher, what=None, shortcut=shortcut)
        for name, functions in _FUNCTIONS.items():
            for packet in filter(None, map(self._functional, functions.split())):
                group = [each.name for each in packet.default._schema.arguments].index("group_name")
                entry = _Entry(next(numbers), name, group, 0, is_functional=True)
                self._watch(packet, partial(self._in_function, entry), entry.shortcut(shared))
        wait = partial(WaitShortcut, shared=shared, for_tensor=False)
        patches.watch(dist, "Work.wait", collectives.waits.for_work, what=None, shortcut=wait)
        if packet := self._functional(WAIT_TENSOR):
            self._watch(packet, self._in_wait, partial(wait, for_tensor=True))

    def _functional(self, name: str) -> Any:
        return self._patches.find(self._torch, f"ops._c10d_functional.{name}", what=None)

    def _watch(self, packet: Any, watcher: Callable[..., Watch], shortcut: Any) -> None:
        for op in (packet, packet.default):
            self._patches.watch(op, "_op", watcher, what=None, shortcut=shortcut)
        # TorchScript knows an operator by the `id` of this object.
        if table := self._patches.find(self._torch, "jit._builtins._get_builtin_table", what=None):
            table()[id(packet.op)] = packet._qualified_op_name
            self._patches.undo.callback(table().pop, id(packet.op), None)

    def _shared(self) -> Shared:
        torch = self._torch
        return Shared(
            self._collectives.ledger,
            tensor=torch.Tensor,
            strided=torch.strided,
            has_override=torch.overrides.has_torch_function_unary,
            count_modes=torch._C._len_torch_dispatch_stack,
            address_of=torch._C._storage_address,
            on_fault=self._patches.callback(partial(notice_fault, self._patches.activity)),
        )

    def _in_method(self, entry: _Entry, /, *args: Any, **kwargs: Any) -> Watch:
        options = kwargs.get("opts", args[-1])
        is_usual = len(args) > entry.input and hasattr(options, "asyncOp")
        if not is_usual or not self._goes_straight(input := args[entry.input]):
            return self._left_to_kernels(entry)
        root = options.rootRank if entry.name in _ROOTED else None
        call = Call(entry.name, args[0], input, args[1], options.asyncOp, _itself, root)
        return self._entered(entry, call, None)

    def _in_function(self, entry: _Entry, /, *args: Any, **kwargs: Any) -> Watch:
        has_rows = entry.name == "all_to_all"
        if len(args) <= entry.group or (has_rows and not isinstance(args[1], list | tuple)):
            return self._left_to_kernels(entry)
        if not self._reaches_back_end(input := args[0]):
            return unrecorded()
        name = group if isinstance(group := args[entry.group], str) else None
        with suppress(RuntimeError):
            group = self._resolve(name) if name else group
        if not isinstance(group, self._torch.distributed.ProcessGroup):
            return unrecorded()  # The call will tell the script that there is no such group.
        root = args[1] if entry.name in _ROOTED else None
        call = Call(entry.name, group, input, None, True, None, root)
        if has_rows:
            row = math.prod(input.shape[1:]) * input.element_size()
            call = call._replace(received_bytes=sum(args[1]) * row)
        return self._entered(entry, call, name)

    def _in_wait(self, /, tensor: Any) -> Watch:
        waits = self._collectives.waits
        return waits.for_tensor(tensor) if self._reaches_back_end(tensor) else unrecorded()

    def _left_to_kernels(self, entry: _Entry) -> Watch:
        self._collectives.kernels.put_back(operators_of(entry.name))
        return unrecorded()

    def _entered(self, entry: _Entry, call: Call, group_name: str | None) -> Watch:
        ledger = self._collectives.ledger
        ledger.inside = is_recorded = self._loop.is_blocked_by_caller()
        if not is_recorded and entry.name == "all_reduce":
            self._collectives.kernels.keep([BUCKET])  # It must not come and go under this thread.
        try:
            yield from self._collectives.watch(call)
        finally:
            ledger.inside = False
        if is_recorded and len(listed(call.input)) == 1:
            self._collectives.open_route(entry.number, call, group_name)

    def _reaches_back_end(self, tensors: Any) -> bool:
        """If a functional call does not, whatever takes it calls again with plain tensors."""
        has_override = self._torch.overrides.has_torch_function(listed(tensors))
        return not has_override and self._goes_straight(tensors)

    def _goes_straight(self, tensors: Any) -> bool:
        """Whether these are real tensors, which no mode and no subclass takes in the dispatcher."""
        tensor = self._torch.Tensor
        if not listed(tensors) or self._torch._C._len_torch_dispatch_stack():
            return False
        return all(
            isinstance(each, tensor)
            and type(each).__torch_dispatch__ is tensor.__torch_dispatch__
            and not each.is_meta
            for each in listed(tensors)
        )


def _itself(work: object) -> object:
    return work
