"""The forward pass of a model under neither DDP nor FSDP2.

No class marks such a model, so the call of every module is watched for the outermost one. Only a
script that needs this pays for it: it begins after a backward pass, and ends for good as soon as
the script uses DDP or FSDP2. Once it uses `torch.compile`, only compiled modules are watched.
"""

import sys
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from paceline.hooks.core import Watch, span_here
from paceline.hooks.torch._loop import Loop
from paceline.hooks.torch._patches import TorchPatches
from paceline.journal import FORWARD

_ANY_MODULE, _COMPILED_MODULE = "nn.Module._call_impl", "_dynamo.OptimizedModule.__call__"


class PlainModels:
    def __init__(self, patches: TorchPatches, loop: Loop) -> None:
        self._loop = loop
        self._patches = patches
        self._torch = patches.torch
        self._undo = patches.undo.enter_context(ExitStack())
        self._call: str | None = _ANY_MODULE
        self._is_watching = self._in_forward = False
        self._escape = partial(loop.failures.note_escape, FORWARD)
        patches.watch(patches.torch, "nn.Module.compile", self.see_compiler, what=None)

    def begin(self) -> None:
        if self._call and not self._is_watching:
            self._is_watching = True
            TorchPatches(self._torch, self._undo).watch(
                self._torch,
                self._call,
                self._forward,
                what="the forward pass of a plain model",
                only_if=self._is_outermost,
                on_error=self._escape,
            )

    def end(self) -> None:
        self._call = None
        self._undo.close()

    def watch_deepspeed(self, engine: ModuleType) -> None:
        """Its engine is watched by name, since importing it counts as using `torch.compile`."""
        self._patches.watch(
            engine,
            "DeepSpeedEngine.forward",
            self._forward,
            what="DeepSpeed's forward",
            only_if=self._is_outermost,
            on_error=self._escape,
        )

    def see_compiler(self, *args: object, **kwargs: object) -> Watch:
        if self._call == _ANY_MODULE:
            self.end()
            # Where a release has no such method, its compiled models get no span.
            compiled = getattr(sys.modules.get("torch._dynamo"), "OptimizedModule", None)
            if compiled and "__call__" in vars(compiled):
                self._call, self._is_watching = _COMPILED_MODULE, False
        yield

    def _is_outermost(self, /, *args: object, **kwargs: object) -> bool:
        return not self._in_forward

    def _forward(self, module: Any, /, *args: object, **kwargs: object) -> Watch:
        # Checkpointing runs forward passes within backward. Losses and transforms have no weights.
        in_loop = not self._loop.steps.backward_depth and self._loop.is_blocked_by_caller()
        if not in_loop or next(module.parameters(), None) is None:
            return
        if self._torch.is_grad_enabled():  # Without, it may be a teacher's.
            self._loop.evaluation.see_forward(module)
        self._loop.see_batch(args or kwargs)
        self._in_forward = True
        try:
            with span_here(FORWARD, None):  # A model that a dataset runs is part of the input.
                yield
        finally:
            self._in_forward = False
