"""Streams, events and graphs, beneath PyTorch's own Python classes for them."""

import inspect
import itertools
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.distributed as dist

DEVICE = torch.device("cuda", 0)

state = SimpleNamespace(timeline=None, queue_depth=0, default=None, capturing=None)
_thread = threading.local()
_stream_ids = itertools.count()


@dataclass(eq=False)
class Launch:
    """Work for a stream. In a graph, it gets a new place at each replay."""

    stream: int
    seconds: float = 0.0
    after: list = field(default_factory=list)
    meet: object = None
    """Of a collective: returns its meeting, and the place of the one before."""
    place: tuple | None = None

    def submit(self):
        if state.capturing:
            state.capturing.launches.append(self)
        else:
            self.run(self.stream)
        return self

    def run(self, stream):
        timeline = state.timeline
        if not timeline.advancing:  # A garbage collector's hook would wait for its own caller.
            timeline.wait(timeline.last(stream, state.queue_depth))
        after = [launch.place for launch in self.after if launch and launch.place]
        if self.meet:
            self.place = self.meet(lambda more, meeting: self._run(stream, after + more, meeting))
        else:
            self.place = self._run(stream, after, None)

    def _run(self, stream, after, meeting):
        return state.timeline.launch(stream, self.seconds, after, meeting)


def current_stream(device=None):
    return getattr(_thread, "stream", state.default)


@contextmanager
def on_stream(stream):
    previous, _thread.stream = current_stream(), stream or current_stream()
    try:
        yield
    finally:
        _thread.stream = previous


def kernel(seconds):
    Launch(current_stream().stream_id, seconds).submit()


def item():
    """Wait for the current stream, as `loss.item()` does, in a way that Python cannot observe."""
    _ask().wait(state.timeline.last(current_stream().stream_id))


def _synchronize(device=None):
    for stream in _ask().streams():
        state.timeline.wait(state.timeline.last(stream))


def _ask():
    if state.capturing:
        state.capturing.invalidated = True
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    return state.timeline


class _Stream:
    device, device_index = DEVICE, DEVICE.index

    def __new__(cls, *args, **kwargs):
        stream = object.__new__(cls)
        stream.stream_id = stream.cuda_stream = next(_stream_ids)
        return stream

    def __init__(self, *args, **kwargs):
        pass

    def __eq__(self, other):
        return self is other

    def query(self):
        return _ask().is_over(state.timeline.last(self.stream_id))

    def synchronize(self):
        _ask().wait(state.timeline.last(self.stream_id))

    def is_capturing(self):
        return state.capturing is not None


class _Event:
    def __new__(cls, device=None, *, enable_timing=False, external=False, **kwargs):
        event = object.__new__(cls)
        event.launch, event.timed, event.external = None, enable_timing, external
        return event

    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        self.launch = Launch((stream or current_stream()).stream_id).submit()
        self.only_in_graph = state.capturing and not self.external

    def wait(self, stream=None):
        Launch((stream or current_stream()).stream_id, after=[self.launch]).submit()

    def query(self):
        return _ask().is_over(_place(self))

    def synchronize(self):
        _ask().wait(_place(self))

    def elapsed_time(self, end):
        if not (self.timed and end.timed and _place(self) and _place(end)):
            raise ValueError("Both events must be recorded, with timing enabled")
        if not (self.query() and end.query()):
            raise RuntimeError("CUDA error: device not ready")
        return 1000 * (state.timeline.end(_place(end)) - state.timeline.end(_place(self)))


def _place(event):
    if event.launch and event.only_in_graph:
        raise RuntimeError("CUDA error: the event was last recorded in a capturing stream")
    return event.launch and event.launch.place


class _Graph:
    def __new__(cls, *args, **kwargs):
        return object.__new__(cls)

    def __init__(self, *args, **kwargs):
        pass

    def capture_begin(self, *args, **kwargs):
        if current_stream() is state.default:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self.launches, self.origin, self.invalidated = [], current_stream().stream_id, False
        state.capturing = self

    def capture_end(self):
        state.capturing = None
        if self.invalidated:
            raise RuntimeError("CUDA error: operation failed due to a previous error in capture")

    capture_end_pre = capture_end  # PyTorch 2.14 ends a capture in steps.
    _has_graph_exec = True

    def capture_end_post(self):
        pass

    instantiate = capture_end_post

    def replay(self):
        for launch in self.launches:
            on_origin = launch.stream == self.origin
            launch.run(current_stream().stream_id if on_origin else launch.stream)


def _rebase(package, name, base):
    """Replace one of PyTorch's classes by a copy that has `base` in place of the one in C++."""
    public = getattr(package, name)
    members = {k: v for k, v in vars(public).items() if k not in ("__dict__", "__weakref__")}
    copy = type(public.__name__, (base,), members)
    method = inspect.unwrap(public.__new__)  # All methods share the cell that `super()` reads.
    method.__closure__[method.__code__.co_freevars.index("__class__")].cell_contents = copy
    for module in (package, sys.modules[public.__module__]):
        setattr(module, public.__name__, copy)


def install(timeline, queue_depth, uuid):
    cuda = torch.cuda
    for name, base in (("Stream", _Stream), ("Event", _Event), ("CUDAGraph", _Graph)):
        _rebase(cuda, name, base)
    if hasattr(torch.accelerator, "Graph"):  # PyTorch 2.9 lacks it.
        _rebase(torch.accelerator, "Graph", _Graph)
    cuda.Stream.__new__ = _Stream.__new__
    state.timeline, state.queue_depth, state.default = timeline, queue_depth, cuda.Stream()
    torch.Event = _Event

    properties = SimpleNamespace(uuid=uuid or f"simulated-{dist.get_rank()}")
    shared = {"current_stream": current_stream, "synchronize": _synchronize}
    # FSDP takes the streams for tensors on the CPU from `torch.cpu`.
    vars(torch.cpu).update(shared, stream=on_stream, Stream=cuda.Stream, Event=cuda.Event)
    vars(cuda).update(
        shared,
        stream=on_stream,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: state.capturing is not None,
        memory_allocated=lambda device=None: 1 << 30,
        get_device_properties=lambda device=None: properties,
        empty_cache=lambda: None,
    )
    torch._C._host_emptyCache = lambda: None
    vars(torch.accelerator).update(
        shared,
        # Libraries that would move tensors to an accelerator first check that it is available.
        current_accelerator=lambda check_available=False: None if check_available else DEVICE,
        is_available=lambda: False,
        device_count=lambda: 1,
        set_device_index=lambda device: None,
        empty_cache=lambda: None,
        empty_host_cache=lambda: None,
    )
