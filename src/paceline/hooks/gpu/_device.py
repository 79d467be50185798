"""Finds the device that a rank trains on, and times it from then on."""

import atexit
import threading
import time
from collections.abc import Callable
from typing import Any

from paceline._native import spans as native
from paceline.hooks.core import Patches, StepInference
from paceline.hooks.gpu._graphs import Graphs
from paceline.hooks.gpu._health import watch_health
from paceline.hooks.gpu._lanes import Lanes
from paceline.hooks.gpu._stream_waits import StreamWaits
from paceline.recorder import guarded, notice

_TYPES = ("cuda", "xpu")  # ROCm's is `cuda` too. The other accelerators lack timed events.
_POLL_S = 0.5
_STANDSTILL_NS = 1_000_000_000
_STOP_TIMEOUT_S = 1.0


class Device:
    """It touches no device before the script has tensors there, so it never creates a context.

    `is_stepping` says whether the caller is the stepping thread, or works on its behalf.
    """

    def __init__(
        self, patches: Patches, torch: Any, steps: StepInference, is_stepping: Callable[[], bool]
    ) -> None:
        self._patches = patches
        self._torch = torch
        self._is_stepping = is_stepping
        self._module: Any = None
        self._lanes: Lanes | None = None
        self._may_start = True
        self._stopped = threading.Event()
        self._graphs = Graphs(patches, torch, steps, self.follow)
        patches.each_step(self._on_step)

    def follow(self) -> Lanes | None:
        """Take the current stream for the one that trains, if the script uses a device."""
        if self._is_capturing():
            return None
        if self._lanes is not None:
            self._lanes.follow()
        elif self._may_start and (index := self._find()) is not None:
            self._may_start = False  # Even if this fails.
            self._start(index)
        return self._lanes

    def _find(self) -> int | None:
        """Return the device with the most tensors. The current one may be any that is unused."""
        accelerator = self._torch.accelerator.current_accelerator()
        if accelerator is None or accelerator.type not in _TYPES:
            self._may_start = False
            return None
        self._module = getattr(self._torch, accelerator.type)
        if not self._module.is_initialized():
            return None
        indexes = range(self._torch.accelerator.device_count())
        used = [self._module.memory_allocated(index) for index in indexes]
        return used.index(max(used)) if any(used) else None

    def _start(self, index: int) -> None:
        notice("GPU times come from a method that has run only on a simulator", quiet=True)
        patches, lanes = self._patches, Lanes(self._torch, self._module, index)
        self._lanes = lanes
        StreamWaits(patches, self._torch, self._module, lanes, self._is_timed)
        native.set_observer(patches.callback(self._on_span, lanes))
        poller = threading.Thread(
            target=self._poll, args=(lanes, index), name="paceline-device", daemon=True
        )
        poller.start()
        stop = patches.callback(self._stop, lanes, poller)
        atexit.register(stop)
        patches.undo.callback(atexit.unregister, stop)
        patches.undo.callback(stop)
        watch_health(index, str(self._module.get_device_properties(index).uuid), self._stopped)

    def _stop(self, lanes: Lanes, poller: threading.Thread) -> None:
        native.set_observer(None)
        self._stopped.set()
        poller.join(_STOP_TIMEOUT_S)
        if not self._is_capturing():
            lanes.clock.read()

    def _on_span(self, lanes: Lanes, span: native.Span, opened: bool) -> None:
        if self._is_capturing():
            lanes.skip()
            self._graphs.see_captured(lanes, span, opened)
        else:
            lanes.on_span(span, opened)

    def _on_step(self, number: int) -> None:
        if lanes := self.follow():
            lanes.on_step(number)
        elif self._lanes is not None:
            self._lanes.skip()

    def _is_capturing(self) -> bool:
        return self._graphs.capture is not None

    def _is_timed(self) -> bool:
        return not self._is_capturing() and self._is_stepping()

    def _poll(self, lanes: Lanes, index: int) -> None:
        """Read the events while the stepping thread does not, as when it waits for the device."""
        with guarded("following the device"):
            self._torch.accelerator.set_device_index(index)  # A thread begins on device 0.
            while not self._stopped.wait(_POLL_S):
                with self._graphs.lock:
                    now = time.monotonic_ns()
                    if self._is_capturing() or now - lanes.clock.read_ns < _POLL_S * 1e9 / 2:
                        continue
                    lanes.clock.read()
                if now - lanes.clock.moved_ns > _STANDSTILL_NS:
                    lanes.progress.note_standstill()
