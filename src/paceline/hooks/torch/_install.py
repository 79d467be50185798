"""Puts each hook on when the script imports what it watches."""

import sys
import threading
from contextlib import ExitStack
from functools import cached_property
from types import ModuleType

from paceline.hooks.core import on_collection, on_import
from paceline.hooks.torch import _pauses
from paceline.hooks.torch._backward import Backward
from paceline.hooks.torch._collectives import Collectives
from paceline.hooks.torch._groups import Groups
from paceline.hooks.torch._loop import Loop, watch_loader_starts, watch_loaders
from paceline.hooks.torch._models import DataParallel, watch_fully_sharded
from paceline.hooks.torch._optimizers import Optimizers
from paceline.hooks.torch._patches import TorchPatches
from paceline.hooks.torch._plain_models import PlainModels
from paceline.hooks.torch._shortcuts import Shortcuts
from paceline.recorder import guarded


def install(undo: ExitStack) -> None:
    """Observe PyTorch until `undo` closes, with the calling thread as the one that trains."""
    hooks = _Hooks(undo)
    on_import(
        undo,
        {
            "torch": hooks.watch_torch,
            "torch._dynamo": hooks.watch_dynamo,
            "torch.distributed.checkpoint": lambda dcp: _pauses.watch_dcp(hooks.patches, dcp),
            "torch.distributed.fsdp": hooks.watch_fsdp,
            "torchdata.stateful_dataloader.stateful_dataloader": hooks.watch_stateful_loader,
            "deepspeed.runtime.engine": hooks.watch_deepspeed,
            "safetensors.torch": lambda module: _pauses.watch_safetensors(hooks.patches, module),
        },
    )


class _Hooks:
    """Its parts are made on first use, as torch imports some of the other modules itself."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._thread = threading.get_ident(), threading.get_native_id()

    @cached_property
    def patches(self) -> TorchPatches:
        return TorchPatches(sys.modules["torch"], self._undo)

    @cached_property
    def _loop(self) -> Loop:
        return Loop(self.patches, *self._thread)

    @cached_property
    def _plain(self) -> PlainModels:
        return PlainModels(self.patches, self._loop)

    def watch_torch(self, torch: ModuleType) -> None:
        patches, loop = self.patches, self._loop
        patches.never_compile(on_collection)
        with guarded("observing the DataLoader"):
            watch_loaders(patches, loop)
        with guarded("observing optimizers"):
            Optimizers(patches, loop)
        with guarded("observing torch.save"):
            _pauses.watch_torch_save(patches)
        with guarded("observing backward passes and collectives"):
            backward = Backward(patches, loop, self._plain)
            if torch.distributed.is_available():
                groups = Groups(patches)
                collectives = Collectives(patches, loop, groups)
                Shortcuts(patches, loop, groups, collectives)
                DataParallel(patches, loop, backward, groups, collectives)

    def watch_dynamo(self, dynamo: ModuleType) -> None:
        _pauses.watch_compilation(self.patches, dynamo)
        self.patches.watch(
            dynamo,
            "variables.optimizer.OptimizerVariable.__init__",
            self._loop.see_compiled_update,
            what="the step of a compiled optimizer",
        )
        compiler = "eval_frame.OptimizeContext.__init__"
        self.patches.watch(dynamo, compiler, self._plain.see_compiler, what=None)

    def watch_stateful_loader(self, module: ModuleType) -> None:
        watch_loader_starts(self.patches, self._loop, module, "Stateful")

    def watch_deepspeed(self, engine: ModuleType) -> None:
        self._plain.watch_deepspeed(engine)

    def watch_fsdp(self, fsdp: ModuleType) -> None:
        watch_fully_sharded(self.patches, self._loop, self._plain, fsdp)
