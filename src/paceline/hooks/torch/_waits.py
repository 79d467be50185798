"""A span for the first wait for each operation: `Work.wait`, or `wait_tensor` on its result."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import ref

from paceline._native.spans import Issued, Ledger
from paceline.hooks.core import Watch
from paceline.hooks.torch._dispatcher import SEQUENCES, listed
from paceline.hooks.torch._groups import Channel
from paceline.hooks.torch._loop import Loop
from paceline.hooks.torch._patches import TorchPatches
from paceline.journal import RECV, UnseenWaits, Via
from paceline.recorder import note

# An operation that is found unfinished this often is being waited for in a loop.
_MAX_POLLS = 16


class Waits:
    def __init__(self, patches: TorchPatches, loop: Loop, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_storage = ledger.by_storage
        self._loop = loop
        self._storage_address = patches.torch._C._storage_address
        self._unseen: set[UnseenWaits] = set()
        for path, watcher, what in (
            ("Work.wait", self.for_work, "the wait for a collective"),
            ("Work.get_future", self._see_future, None),
            ("Work.is_completed", self._see_poll, None),
        ):
            patches.watch(patches.torch.distributed, path, watcher, what=what)
        patches.undo.callback(self._ledger.release_work)

    def expect(self, work: object, *issued: Issued) -> None:
        if work is not None:  # NCCL gives none for a blocking call, or for a member of a batch.
            self._ledger.add_work(work, issued)

    def expect_tensors(self, outputs: Any, issued: Issued) -> None:
        for tensor in listed(outputs):
            if not isinstance(tensor, SEQUENCES) and not tensor.is_sparse:
                self._by_storage[self._storage_address(tensor)] = issued
        if len(self._by_storage) >= Ledger.MAX_UNWAITED:
            unwaited = [item for item in self._by_storage.items() if not item[1].waited]
            self._by_storage.clear()
            self._by_storage.update(unwaited[-Ledger.MAX_UNWAITED // 2 :])

    def expects(self, tensor: Any) -> bool:
        return self._storage_address(tensor) in self._by_storage

    def for_work(self, work: Any, *args: object, **kwargs: object) -> Watch:
        return self._wait(self._ledger.by_work.pop(ref(work), ()), work)

    def for_tensor(self, tensor: Any) -> Watch:
        issued = self._by_storage.pop(self._storage_address(tensor), None)
        return self._wait(() if issued is None else (issued,), None)

    def _wait(self, operations: Sequence[Issued], work: Any) -> Watch:
        if not operations or not self._loop.is_blocked_by_caller():
            return
        self._ledger.release_work()
        spans = [issued for issued in operations if not issued.waited]
        for issued in spans:
            issued.waited = True
            issued._open(self._loop.thread)
        try:
            yield
        finally:
            for span in reversed(spans):
                span._close()
        if operations[0].receiver is not None and work is not None:
            _count_message(operations[0].channel, work._source_rank(), operations[0].receiver)

    def _see_future(self, work: object) -> Watch:
        self._note_unseen(self._ledger.by_work.get(ref(work), ()), Via.FUTURE)
        yield

    def _see_poll(self, work: object) -> Watch:
        if (operations := self._ledger.by_work.get(ref(work))) and not (yield):
            operations[0].polls += 1
            if operations[0].polls == _MAX_POLLS:
                self._note_unseen(operations, Via.POLLING)

    def _note_unseen(self, operations: Iterable[Issued], via: Via) -> None:
        for issued in operations:
            if issued.channel is None or issued.channel.reducing:
                continue  # DDP's own wait covers whatever a comm hook leaves to it.
            if (unseen := UnseenWaits(issued.channel.name, via)) not in self._unseen:
                self._unseen.add(unseen)
                note(unseen)


def _count_message(whole: Channel | None, sender: int, receiver: int) -> None:
    if whole is not None and (pair := whole.between(sender, receiver)):
        pair.counter.enter(RECV)
