"""Notes what can make ranks part ways long before they hang, and the allocator's peak."""

import sys
from collections import Counter
from functools import partial
from typing import Any

from paceline.hooks.torch._patches import TorchPatches
from paceline.journal import BACKWARD, AllocatorPeak, Escaped, Exhausted, Raised
from paceline.recorder import note, user_source

_MAX_NOTES = 1000  # Of each kind, since a script may catch an error or end a loader in every step.
_MAX_FRAMES = 32
_PEAK_PERIOD = 64  # Steps. Reading the allocator's statistics takes about 0.1 ms.
_PEAK_GROWTH = 1.01


class Failures:
    def __init__(self, patches: TorchPatches) -> None:
        self._torch = patches.torch
        self._escapes = self._peak = 0
        self._passes: Counter[str] = Counter()
        # Not the engine, which misses a loss of the wrong shape and also serves `autograd.grad`.
        escape = partial(self.note_escape, BACKWARD)
        patches.watch(patches.torch, "autograd.backward", None, what=None, on_error=escape)
        patches.each_step(self._on_step)

    def note_escape(self, span: str, error: BaseException | None) -> None:
        if error is not None and self._escapes < _MAX_NOTES:
            self._escapes += 1
            raised = Raised.of(error)
            note(Escaped(span, raised.error, raised.frames[-_MAX_FRAMES:]))
            self._note_peak()

    def see_failed_fetch(self, batches: Any) -> None:
        """Call this once `GeneratorExit` is dealt with, and the script's error is current."""
        if isinstance(sys.exception(), StopIteration) and self._passes.total() < _MAX_NOTES:
            source = user_source()
            note(Exhausted(source, self._passes[source], batches._num_yielded))
            self._passes[source] += 1

    def _on_step(self, ended: int) -> None:
        if ended % _PEAK_PERIOD == 1:
            self._note_peak()

    def _note_peak(self) -> None:
        cuda = self._torch.cuda
        if cuda.is_initialized() and (peak := cuda.max_memory_allocated()) > self._peak:
            self._peak = peak * _PEAK_GROWTH
            note(AllocatorPeak(peak))
