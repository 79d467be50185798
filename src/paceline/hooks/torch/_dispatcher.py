"""Watches operators in PyTorch's dispatcher, through which every caller's collectives pass.

A kernel under the key `BackendSelect` sits below autograd, tensor subclasses and compiled graphs,
and above every back end. It also sees calls from C++, such as DDP's.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from paceline.hooks.core import Watch, Watcher
from paceline.hooks.torch._patches import TorchPatches
from paceline.journal import RECV, SEND

WAIT_TENSOR = "wait_tensor"
BUCKET = "allreduce_"
"""The operator that DDP calls for its buckets."""
# For each operator of `c10d`: its span's name, and the positions of its input and its output.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce", 0, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather", 1, 0),
    "allgather_coalesced_": ("all_gather", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all", 1, 0),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "gather_": ("gather", 1, 0),
    "gather_into_tensor_": ("gather", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "barrier": ("barrier", None, 0),
    "monitored_barrier_": ("barrier", None, 0),
    "send": (SEND, 0, 0),
    "recv_": (RECV, 0, 0),
    "recv_any_source_": (RECV, 0, 0),
}
_SINCE_2_14 = {"gather_into_tensor_"}
SEQUENCES = list, tuple


class Call(NamedTuple):
    """A collective or a message. Its input and output are tensors, or nested lists of them."""

    name: str
    group: Any
    input: Any
    output: Any
    """None if that is its result."""
    is_async: bool
    work_of: Callable[[Any], object] | None
    """Finds the `Work` in its result."""
    peer: int | None = None
    """The root, sender or receiver, as a rank within the group."""
    received_bytes: int | None = None
    """Of an all-to-all whose output is its result."""


@dataclass(frozen=True, slots=True)
class _Positions:
    input: int | None
    output: int
    group: int
    peer: int | None
    async_op: int | None
    returns_work: bool

    def is_async(self, args: tuple[Any, ...]) -> bool:
        # The dispatcher leaves out last arguments that have their defaults.
        if self.async_op is None or len(args) <= self.async_op:
            return self.returns_work
        return bool(args[self.async_op])


class Kernels:
    """Our kernels, by the names of their operators.

    Attributes:
        out: Those that are taken out of the dispatcher for now.
    """

    def __init__(self, patches: TorchPatches) -> None:
        self.out: set[str] = set()
        self._patches = patches
        self._torch = torch = patches.torch
        self._key, self._meta = torch._C.DispatchKey.BackendSelect, torch._C.DispatchKey.Meta
        self._unbox_group = torch.distributed.ProcessGroup.unbox
        self._unbox_work = torch.distributed.Work.unbox
        self._kernels: dict[str, tuple[Any, Callable[..., Any]]] = {}
        self._libraries: dict[str, Any] = {}
        self._retired: dict[str, object] = {}
        self._kept: set[str] = set()
        patches.undo.callback(self._unregister_all)

    def watch_collectives(self, watcher: Callable[[str, Call], Watch]) -> None:
        """Run `watcher(operator, call)` around each collective and message."""
        for name, (span, input, output) in _OPERATORS.items():
            what = None if name in _SINCE_2_14 else span
            if (
                op := self._patches.find(self._torch, f"ops.c10d.{name}.default", what=what)
            ) is None:
                continue
            at = {argument.name: index for index, argument in enumerate(op._schema.arguments)}
            positions = _Positions(
                input,
                output,
                group=at["process_group"],
                peer=next((at[peer] for peer in ("root_rank", "src", "dst") if peer in at), None),
                async_op=at.get("async_op"),
                returns_work=bool(op._schema.returns),
            )
            self._add(name, op, partial(self._call, partial(watcher, name), span, positions))

    def watch_tensor_waits(self, watcher: Watcher) -> None:
        """Run `watcher(tensor)` around each wait for a functional collective's result."""
        path = f"ops._c10d_functional.{WAIT_TENSOR}.default"
        if op := self._patches.find(self._torch, path, what="the wait for a functional collective"):
            self._add(WAIT_TENSOR, op, lambda keyset, tensor: watcher(tensor))

    def take_out(self, operators: Iterable[str]) -> None:
        for name in (self._libraries.keys() & operators) - self._kept:
            # Another thread may be about to run the kernel, which PyTorch would free at once.
            self._retired[name] = self._torch.library.get_kernel(self._kernels[name][0], self._key)
            self._libraries.pop(name)._destroy()
            self.out.add(name)

    def put_back(self, operators: Iterable[str]) -> set[str]:
        """Return those of them that were out."""
        for name in (were_out := self.out.intersection(operators)):
            self.out.remove(name)
            self._register(name)
        return were_out

    def keep(self, operators: Collection[str]) -> None:
        """Have these in the dispatcher from now on."""
        self._kept.update(operators)
        self.put_back(operators)

    def _call(
        self, watcher: Watcher, name: str, at: _Positions, keyset: Any, *args: Any, **kwargs: Any
    ) -> Watch:
        if keyset.has(self._meta):  # A graph is being traced.
            return unrecorded()
        call = Call(
            name,
            self._unbox_group(args[at.group]),
            None if at.input is None else args[at.input],
            args[at.output],
            at.is_async(args),
            self._work_of if at.returns_work else None,
            None if at.peer is None else args[at.peer],
        )
        return watcher(call)

    def _work_of(self, result: Any) -> object:
        return self._unbox_work(result[-1] if type(result) is tuple else result)

    def _add(self, name: str, op: Any, watcher: Watcher) -> None:
        key, redispatch = self._key, op._handle.redispatch_boxed

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            return redispatch(keyset.remove(key), *args, **kwargs)

        self._patches.never_compile(kernel)
        self._kernels[name] = op, self._patches.wrap(kernel, watcher)
        self._register(name)

    def _register(self, name: str) -> None:
        op, kernel = self._kernels[name]
        library = self._libraries[name] = self._torch.library.Library(op.namespace, "IMPL")
        library.impl(op, kernel, self._key.name, with_keyset=True)

    def _unregister_all(self) -> None:
        self.out.clear()
        self._retired.clear()
        while self._libraries:
            self._libraries.popitem()[1]._destroy()


def operators_of(span: str | None = None) -> list[str]:
    """Return the operators whose calls have this name, or all that have calls."""
    return [operator for operator, (name, _, _) in _OPERATORS.items() if span in (name, None)]


def listed(tensors: Any) -> Any:
    """Return a call's input or output as a sequence, also if it is a single tensor."""
    return tensors if isinstance(tensors, SEQUENCES) else (tensors,)


def unrecorded() -> Watch:
    yield
