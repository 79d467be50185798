"""Learns from tracing what each jitted function does, and times its compilation."""

import inspect
import reprlib
import threading
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from paceline.hooks.core import Patches, Watch, span_here
from paceline.hooks.jax._loop import Function, Loop, Shapes
from paceline.journal import BACKWARD, FORWARD, OPTIMIZER, Compiled, Phase
from paceline.recorder import Span, note, user_source

_PMAP = "jax._src.pmap"
_LIKE_A_SCRIPT = _PMAP, "jax.experimental.multihost_utils", "jax.example_libraries"
_RAW_KEY = (2,), "uint32"


@cache
def is_operation(module: str | None) -> bool:
    """Whether the jitted functions of a module are JAX's own, as every eager operation is."""
    name = f"{module}."
    return name.startswith(("jax.", "jaxlib.")) and not name.startswith(_LIKE_A_SCRIPT)


@dataclass(frozen=True)
class _Trace:
    function: Function
    arguments: dict[str, Any]
    """By name: an array's abstract value, or a static argument as text."""


class _Tracing(threading.local):
    def __init__(self) -> None:
        self.functions: list[Function] = []
        """Those that the thread is tracing, outermost first."""


class Functions:
    def __init__(self, patches: Patches, jax: ModuleType, loop: Loop) -> None:
        self._loop = loop
        self._known: WeakKeyDictionary[object, dict[object, Function]] = WeakKeyDictionary()
        self._traces: WeakKeyDictionary[object, _Trace] = WeakKeyDictionary()
        """By the jaxpr, by what that was lowered to, and by the executable."""
        self._last_compiled: dict[tuple[str, str], _Trace] = {}
        self._tracing = _Tracing()
        for path, watcher, what in (
            ("pjit._trace_for_jit", self._trace, "which function trains"),
            ("interpreters.ad.linearize", self._differentiate, "which function trains"),
            ("interpreters.ad.backward_pass3", self._transpose, None),
            ("interpreters.pxla.lower_sharding_computation", self._lower, "compilation"),
            ("interpreters.pxla.MeshComputation.compile", self._compile, "compilation"),
        ):
            patches.watch(jax._src, path, watcher, what=what)

    def of(self, fun: Any, info: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function:
        """Return what a call runs. A static flag, such as `train`, makes it another function."""
        flags: tuple[object, ...] = ()
        if info.static_argnums or info.static_argnames:
            values = _static_arguments(info, args, kwargs).values()
            flags = tuple(value for value in values if isinstance(value, bool | str))
        variants = self._known.setdefault(fun, {})
        if flags not in variants:
            variants[flags] = _described(fun, info)
        return variants[flags]

    def of_executable(self, executable: Any) -> Function:
        if executable not in self._traces:  # It was compiled elsewhere, and loaded.
            self._traces[executable] = _Trace(Function(executable.unsafe_call.name, ""), {})
        return self._traces[executable].function

    def see_inner_call(self, inner: Function) -> None:
        """JAX traces a function once, however many others call it."""
        for outer in self._tracing.functions:
            outer.differentiates |= inner.differentiates
            outer.updates |= inner.updates

    def see_update(self, *args: object, **kwargs: object) -> Watch:
        for function in self._tracing.functions:
            function.updates = True
        with self._eager(OPTIMIZER):
            yield
        if not self._tracing.functions:
            self._loop.steps.see_update(self)

    def _differentiate(self, *args: object, **kwargs: object) -> Watch:
        for function in self._tracing.functions:
            function.differentiates = True
        if self._tracing.functions:
            return
        self._loop.expects_gradients = True
        self._loop.end_evaluation()
        self._loop.steps.enter_backward()
        try:
            with self._eager(FORWARD):
                yield
        finally:
            self._loop.steps.leave_backward(final=not self._loop.steps.updates)

    def _transpose(self, *args: object, **kwargs: object) -> Watch:
        with self._eager(BACKWARD):
            yield

    def _eager(self, name: str) -> Span | nullcontext[None]:
        return nullcontext() if self._tracing.functions else span_here(name, None)

    def _trace(self, fun: Any, info: Any, *rest: Any) -> Watch:
        tracing, (args, kwargs) = self._tracing.functions, rest[-2:]
        if not is_operation(getattr(fun, "__module__", None)):
            function = self.of(fun, info, args, kwargs)
        elif tracing:
            return
        else:
            function = Function(getattr(fun, "__name__", "an operation"), user_source())
        with nullcontext() if tracing else _compiling():
            tracing.append(function)
            try:
                traced = yield
            finally:
                tracing.pop()
        jaxpr = traced.params["jaxpr"]
        function.takes, function.gives = shapes_of(traced.in_avals), shapes_of(jaxpr.out_avals)
        names = [name or f"argument {index}" for index, name in enumerate(traced.arg_names)]
        static = {k: reprlib.repr(v) for k, v in _static_arguments(info, args, kwargs).items()}
        arguments = dict(zip(names, traced.in_avals, strict=False)) | static
        result = dict(zip(["its result"], jaxpr.out_avals, strict=False))
        self._traces[jaxpr] = _Trace(function, arguments | result)

    def _lower(self, jaxpr: Any, *args: object, **kwargs: object) -> Watch:
        with _compiling():
            lowered = yield
        if trace := self._traces.get(jaxpr):
            self._traces[lowered] = trace

    def _compile(self, lowered: Any, *args: object, **kwargs: object) -> Watch:
        if lowered._executable is not None:
            return
        with _compiling():
            executable = yield
        trace = self._traces.get(lowered) or _Trace(Function(lowered._name, user_source()), {})
        self._traces[executable] = trace
        key = trace.function.name, trace.function.source
        last, self._last_compiled[key] = self._last_compiled.get(key), trace
        note(Compiled(*key, _what_changed(last, trace) if last else ""))


def _compiling() -> Span:
    return span_here("jax compile", Phase.COMPILE, grace=True)


def _described(fun: Any, info: Any) -> Function:
    described = info.fun_sourceinfo
    if is_pmap := getattr(fun, "__module__", None) == _PMAP:
        mapped = inspect.getclosurevars(inspect.unwrap(fun)).nonlocals.get("fun")
        described = mapped.debug_info.func_src_info if mapped else described
    name, _, source = described.partition(" at ")
    return Function(name, source, is_pmap)


def _static_arguments(info: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(info.fun_signature.parameters) if info.fun_signature else []
    given = (index % len(args) for index in info.static_argnums if -len(args) <= index < len(args))
    found = {names[i] if i < len(names) else f"argument {i}": args[i] for i in given}
    return found | {name: kwargs[name] for name in info.static_argnames if name in kwargs}


def shapes_of(values: Iterable[Any]) -> Shapes:
    arrays = (value for value in values if getattr(value, "shape", ()))
    return frozenset(a.shape for a in arrays if (a.shape, str(a.dtype)) != _RAW_KEY)


def _what_changed(last: _Trace, now: _Trace) -> str:
    for name in now.arguments | last.arguments:
        before, after = (_spelled(each.arguments.get(name, "absent")) for each in (last, now))
        if before != after:
            return f"{name}: {before} -> {after}"
    if not now.arguments:
        return "its arguments"
    if last.function is now.function:
        return "the sharding or the layout of an argument"
    return "it is a new function each time"


def _spelled(argument: Any) -> str:
    if isinstance(argument, str):
        return argument
    return f"{'weak ' if getattr(argument, 'weak_type', False) else ''}{argument.str_short()}"
