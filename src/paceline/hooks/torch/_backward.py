"""The backward pass, apart from DDP's wait for gradients.

DDP's reducer waits in a final callback of the autograd engine, which it queues when the last
gradient is ready. Such callbacks run in order. So one that is queued earlier, when backward
reaches the model's output, runs just before the wait, and one that it queues runs just after.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import ref

from paceline.hooks.core import Watch, source_of, span_here
from paceline.hooks.torch._dispatcher import BUCKET, Kernels
from paceline.hooks.torch._groups import Channel, Reducing
from paceline.hooks.torch._loop import Loop
from paceline.hooks.torch._patches import TorchPatches
from paceline.hooks.torch._plain_models import PlainModels
from paceline.journal import BACKWARD, GRADIENT_WAIT, Phase, Stat
from paceline.recorder import Span

# Outputs are searched for tensors to this depth, which ends cycles too.
_MAX_NESTING = 4


@dataclass(eq=False)
class Reduction:
    """What is known of one DDP model's averaging of gradients."""

    channel: Channel
    model: ref[Any]
    kernels: Kernels
    expected: bool = False
    """Whether a forward pass has prepared the reducer, and no backward pass has used that yet."""
    probed: bool = False
    borrowed: set[str] | None = None
    """The kernel that is in the dispatcher only for its buckets."""

    def begin(self) -> None:
        hooked = getattr(self.model(), "_comm_hooks", None)
        mode = Reducing.COMM_HOOK if hooked else Reducing.BUCKETS
        self.channel.reducing = max(self.channel.reducing, mode)
        if self.kernels.out:
            self.borrowed = self.kernels.put_back([BUCKET])

    def end(self) -> None:
        self.channel.reducing, self.channel.last_bucket = Reducing.NO, None
        if self.borrowed:
            self.kernels.take_out(self.borrowed)
            self.borrowed = None

    def wait_span(self, source: str | None = None) -> Span:
        """Return the wait, as that for the last bucket or else as a collective of its own."""
        channel = self.channel
        seq = channel.last_bucket or channel.counter.enter(GRADIENT_WAIT)
        kind = span_here(GRADIENT_WAIT, Phase.COLLECTIVE, source=source)
        return Span(kind, {Stat.GROUP: channel.name, Stat.SEQ: seq})


@dataclass
class _Pass:
    """One outermost call of `backward`."""

    source: str
    reached: list[Reduction] = field(default_factory=list)
    waits: dict[str, Span] = field(default_factory=dict)
    probes: dict[Reduction, "_Probe"] = field(default_factory=dict)


class _Probe:
    """Finds the parameter whose gradient is ready last, by watching all of them for one pass."""

    def __init__(self, patches: TorchPatches, parameters: Iterable[Any]) -> None:
        self._last: Any = None
        hook = patches.callback(setattr, self, "_last")
        self._handles = [p.register_post_accumulate_grad_hook(hook) for p in parameters]

    def finish(self) -> Any:
        for handle in self._handles:
            handle.remove()
        return self._last


class Backward:
    def __init__(self, patches: TorchPatches, loop: Loop, plain: PlainModels) -> None:
        self._patches = patches
        self.plain = plain
        self._loop = loop
        self._tensor = patches.torch.Tensor
        self._pass: _Pass | None = None
        self._wait_begins = patches.callback(self._begin_wait)
        engine = patches.find(patches.torch, "autograd.Variable._execution_engine", what="backward")
        self._queue_callback: Any = engine and engine.queue_callback
        if engine is not None:
            self._watch_engine(engine)

    def expect(self, reduction: Reduction, output: object) -> None:
        """Time the wait for `reduction` in the backward pass that goes through `output`."""
        reduction.expected = self._queue_callback is not None
        hook = self._patches.callback(self._reach, reduction)
        for node in {tensor.grad_fn for tensor in self._tensors(output, _MAX_NESTING)} - {None}:
            node.register_prehook(hook)

    def _watch_engine(self, engine: Any) -> None:
        """Megatron calls the engine itself. Its class cannot be changed, so we derive one."""

        def run_backward(*args: object, **kwargs: object) -> Any:
            return engine.run_backward(*args, **kwargs)

        self._patches.never_compile(run_backward, nor_callees=False)
        observed = staticmethod(self._patches.wrap(run_backward, self._run))
        derived = type(type(engine).__name__, (type(engine),), {"run_backward": observed})
        self._patches.replace(self._patches.torch.autograd.Variable, "_execution_engine", derived())

    def _run(self, *args: object, accumulate_grad: bool = False, **kwargs: object) -> Watch:
        if self._loop.steps.backward_depth:
            if accumulate_grad:
                self._probe()
            return
        source = source_of(BACKWARD)
        self._loop.enter_backward()
        trained = False
        try:
            self._loop.device.follow()
            if accumulate_grad:  # `autograd.grad` trains nothing, and DDP ignores it.
                self._loop.evaluation.end()
                self._pass = _Pass(source)
            with span_here(BACKWARD, Phase.COMPUTE, source=source):
                try:
                    yield
                finally:
                    self._finish()
            trained = accumulate_grad
            self.plain.begin()
        finally:
            self._loop.leave_backward(trained=trained)

    def _reach(self, reduction: Reduction, *args: object) -> None:
        if self._pass is not None and reduction.expected:
            if reduction not in self._pass.reached:
                self._pass.reached.append(reduction)
                reduction.begin()
            self._queue_callback(partial(self._wait_begins, self._pass, reduction))

    def _begin_wait(self, current: _Pass, reduction: Reduction) -> None:
        if not reduction.expected:
            return
        reduction.expected = False
        channel = reduction.channel
        if channel.name not in current.waits:  # Models in one group share a wait.
            wait = current.waits[channel.name] = reduction.wait_span(current.source)
            wait._open(self._loop.thread)
            self._queue_callback(wait._close)

    def _probe(self) -> None:
        """Prepare for reentrant checkpointing, which runs backward passes within this one.

        The reducer then waits at the end of the pass that has the last gradient. From the next
        step on, a hook on that parameter queues our callback there.
        """
        if self._pass is None:
            return
        for reduction in self._pass.reached:
            model = reduction.model()
            if model is not None and not reduction.probed:
                reduction.probed = True
                trained = (p for p in model.parameters() if p.requires_grad)
                self._pass.probes[reduction] = _Probe(self._patches, trained)

    def _finish(self) -> None:
        ended, self._pass = self._pass, None
        if ended is None:
            return
        for reduction in ended.reached:
            reduction.end()
        for wait in ended.waits.values():
            wait._close()  # It is still open if the wait failed.
        for reduction, probe in ended.probes.items():
            if (last := probe.finish()) is not None:
                hook = self._patches.callback(self._reach, reduction)
                self._patches.undo.callback(last.register_post_accumulate_grad_hook(hook).remove)

    def _tensors(self, value: object, depth: int) -> Iterator[Any]:
        if isinstance(value, self._tensor):
            yield value
        elif depth:
            if not isinstance(value, dict | list | tuple):
                value = getattr(value, "__dict__", ())
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._tensors(item, depth - 1)
