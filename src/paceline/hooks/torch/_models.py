"""Data-parallel models: their forward passes, and DDP's waits in C++."""

import sys
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, ref

from paceline.hooks.core import Watch, span_here
from paceline.hooks.torch._backward import Backward, Reduction
from paceline.hooks.torch._collectives import Collectives
from paceline.hooks.torch._groups import Groups, Reducing
from paceline.hooks.torch._loop import Loop
from paceline.hooks.torch._patches import TorchPatches
from paceline.hooks.torch._plain_models import PlainModels
from paceline.journal import FORWARD, GRADIENT_WAIT, Phase
from paceline.recorder import Span

_WAITS_IN_CPP = {
    "DDP construction": "distributed._verify_params_across_processes",
    "DDP broadcast": "distributed._broadcast_coalesced",
    "DDP buckets": "distributed.Reducer._rebuild_buckets",
}


class DataParallel:
    """Watches `DistributedDataParallel`. Nothing is kept on a model, which may be pickled."""

    def __init__(
        self,
        patches: TorchPatches,
        loop: Loop,
        backward: Backward,
        groups: Groups,
        collectives: Collectives,
    ) -> None:
        self._torch = patches.torch
        self._loop = loop
        self._backward = backward
        self._groups = groups
        self._kernels = collectives.kernels
        self._by_reducer: WeakKeyDictionary[object, Reduction] = WeakKeyDictionary()
        ddp = "nn.parallel.DistributedDataParallel"
        escape = partial(loop.failures.note_escape, FORWARD)
        patches.watch(self._torch, f"{ddp}.forward", self._forward, what="forward", on_error=escape)
        for path, watcher, what in (
            (f"{ddp}._match_all_reduce_for_bwd_pass", partial(self._join, True), "DDP's join"),
            (f"{ddp}._match_unused_params_allreduce", partial(self._join, False), "DDP's join"),
        ):
            patches.watch(self._torch, path, watcher, what=what)
        for name, path in _WAITS_IN_CPP.items():
            patches.watch(self._torch, path, partial(collectives.as_one, name), what=name)

    def _forward(self, model: Any, /, *args: object, **kwargs: object) -> Watch:
        self._backward.plain.end()
        self._loop.evaluation.see_forward(model)
        self._loop.see_batch(args or kwargs)
        self._loop.accumulates = not model.require_backward_grad_sync
        with span_here(FORWARD, self._loop.evaluation.unless_open(Phase.COMPUTE)):
            output = yield
        reduces = self._torch.is_grad_enabled() and model.require_backward_grad_sync
        if reduces and (reduction := self._reduction(model)):
            self._backward.expect(reduction, output)

    def _reduction(self, model: Any) -> Reduction | None:
        reducer = getattr(model, "reducer", None)
        if reducer is None or getattr(model, "_use_python_reducer", False):
            return None
        if (known := self._by_reducer.get(reducer)) is None:
            channel = self._groups.channel(model.process_group)
            if channel is None:
                return None
            known = self._by_reducer[reducer] = Reduction(channel, ref(model), self._kernels)
        return known

    def _join(self, gradients: bool, model: Any) -> Watch:
        """Under `join`, a rank that has run out of data answers the others' reductions."""
        if reduction := self._reduction(model):
            reduction.begin()
            numbered = gradients and reduction.channel.reducing is Reducing.COMM_HOOK
            try:
                with (
                    reduction.wait_span()
                    if numbered
                    else span_here(GRADIENT_WAIT, Phase.COLLECTIVE)
                ):
                    yield
            finally:
                reduction.end()


def watch_fully_sharded(
    patches: TorchPatches, loop: Loop, plain: PlainModels, fsdp: ModuleType
) -> None:
    """Time the forward pass of FSDP2's root. Its collectives are ordinary ones."""
    forward: list[Span] = []

    def close() -> None:
        while forward:
            forward.pop()._close()

    def finish(*args: object) -> None:
        if forward:  # A forward pass that raised gets no `after`.
            loop.failures.note_escape(FORWARD, sys.exception())
            close()

    def before(state: Any, model: Any, *args: object) -> Watch:
        if state._is_root is None:
            hook = model.register_forward_hook(patches.callback(finish), always_call=True)
            patches.undo.callback(hook.remove)
        # It is None until the first forward pass has found the root.
        if state._is_root is not False:
            close()
            plain.end()
            loop.evaluation.see_forward(model)
            loop.see_batch(args)
            forward.append(span_here(FORWARD, loop.evaluation.unless_open(Phase.COMPUTE)))
            forward[-1]._open()
        yield

    def after(state: Any, *args: object) -> Watch:
        yield
        if state._is_root:
            close()

    # The model's own hooks may have been bound already, but they look these up on each call.
    state = "_fully_shard._fsdp_state.FSDPState"
    patches.watch(fsdp, f"{state}._root_pre_forward", before, what="FSDP's forward")
    patches.watch(fsdp, f"{state}._register_pre_backward_hook", after, what="FSDP's forward")
