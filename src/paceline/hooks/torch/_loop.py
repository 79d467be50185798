"""The training loop: its thread, batches, evaluation, and where one step ends."""

import threading
from contextlib import nullcontext
from typing import Any

from paceline.hooks.core import StepInference, Watch, span_here
from paceline.hooks.gpu import Device
from paceline.hooks.torch._evaluation import Evaluation
from paceline.hooks.torch._failures import Failures
from paceline.hooks.torch._patches import TorchPatches
from paceline.journal import FETCH, WORKER_START, Phase
from paceline.recorder import Span, infer_step, sample_workers, see_batch


class Loop:
    """What all the hooks know about the thread that trains."""

    def __init__(self, patches: TorchPatches, ident: int, native_id: int) -> None:
        self._torch = patches.torch
        self._ident = ident
        self.thread = native_id
        """The system's id of the stepping thread."""
        self.steps = StepInference(infer_step)
        self.evaluation = Evaluation(patches)
        self.failures = Failures(patches)
        self.accumulates = False
        """Whether the latest forward pass was under `no_sync`."""
        self._updates_are_compiled = False
        self.device = Device(patches, self._torch, self.steps, self.is_blocked_by_caller)

    def is_blocked_by_caller(self) -> bool:
        """Whether the caller is the stepping thread, or runs a backward pass on its behalf."""
        return threading.get_ident() == self._ident or self._in_autograd()

    def see_batch(self, batch: object, *, loaded: bool = False) -> None:
        """Count a loader's batch or a model's arguments, unless they are for evaluation."""
        if self._torch.is_grad_enabled() and not self.evaluation.is_open:
            see_batch(batch, loaded=loaded)

    def enter_backward(self) -> None:
        if threading.get_ident() != self._ident and not self._in_autograd():
            self._ident, self.thread = threading.get_ident(), threading.get_native_id()
        self.steps.enter_backward()

    def leave_backward(self, *, trained: bool) -> None:
        """`trained` says that the pass succeeded, and left gradients on parameters."""
        may_be_final = trained and not self.steps.updates and not self.accumulates
        self.steps.leave_backward(final=may_be_final and self._updates_go_unseen())

    def see_compiled_update(self, *args: object, **kwargs: object) -> Watch:
        self._updates_are_compiled = True
        yield

    def _updates_go_unseen(self) -> bool:
        return self._updates_are_compiled or not _was_instantiated(self._torch.optim.Optimizer)

    def _in_autograd(self) -> bool:
        return bool(self._torch._C._current_graph_task_id() != -1)


def _was_instantiated(optimizer: Any) -> bool:
    """Whether the script has made an optimizer of this class, or of one derived from it."""
    hooked = getattr(optimizer.step, "hooked", False)
    return hooked or any(map(_was_instantiated, optimizer.__subclasses__()))


def watch_loader_starts(patches: TorchPatches, loop: Loop, module: object, kind: str = "") -> None:
    """`kind` is the first word in the names of the module's classes."""

    def start(loader: Any) -> Watch:
        with (
            span_here("DataLoader start", _phase_of(loop, loader.dataset, fetches=False)),
            _new_workers(loader.num_workers, loader.persistent_workers),
        ):
            yield

    def spawn(batches: object, *args: object) -> Watch:
        yield
        sample_workers(worker.pid for worker in getattr(batches, "_workers", ()))

    name, workers = f"{kind}DataLoader", f"_{kind}MultiProcessingDataLoaderIter"
    patches.watch(module, f"{name}.__iter__", start, what=f"the start of a {name}")
    patches.watch(module, f"{workers}.__init__", spawn, what=f"what a {name}'s workers do")


def watch_loaders(patches: TorchPatches, loop: Loop) -> None:
    def fetch(batches: Any) -> Watch:
        workers = 0 if batches._num_yielded else batches._num_workers
        try:
            with (
                span_here(FETCH, _phase_of(loop, batches._dataset, fetches=True)),
                _new_workers(workers, batches._persistent_workers),
            ):
                batch = yield
            if loop.is_blocked_by_caller():
                loop.see_batch(batch, loaded=True)
            return
        except GeneratorExit:  # It has no more batches.
            if loop.is_blocked_by_caller():
                loop.evaluation.see_last_batch()
        loop.failures.see_failed_fetch(batches)

    data = patches.torch.utils.data
    watch_loader_starts(patches, loop, data.dataloader)
    patches.watch(data, "dataloader._BaseDataLoaderIter.__next__", fetch, what="the DataLoader")


def _phase_of(loop: Loop, dataset: object, *, fetches: bool) -> Phase | None:
    if not loop.is_blocked_by_caller():
        return Phase.INPUT
    return loop.evaluation.see_loader(dataset, fetches=fetches)


def _new_workers(count: int, persistent: bool) -> Span | nullcontext[None]:
    return span_here(WORKER_START, None) if count and not persistent else nullcontext()
