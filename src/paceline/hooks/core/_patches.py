"""Puts our code around a framework's, so that the script cannot tell.

Whatever goes through here keeps three rules. A fault in it becomes a notice. It does nothing
unless this process is recording. And the framework's compiler does not see it.
"""

import functools
import operator
import os
from collections.abc import Callable, Generator
from contextlib import ExitStack
from types import BuiltinFunctionType
from typing import Any

from paceline._native import spans as native
from paceline.recorder import notice, notice_fault, observe_steps

Watch = Generator[None, Any, None]
Watcher = Callable[..., Watch]
"""Takes the arguments of a call, and yields once to let it run.

The `yield` gives the call's result, or raises `GeneratorExit` if the call failed. A watcher that
returns without yielding ignores the call. It can alter neither arguments nor result.
"""

_FAILED = object()
_HOOKS = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Patches:
    """Changes to one framework, which `undo` takes back when it closes.

    `is_traced` says whether the framework's compiler is tracing the caller.
    """

    def __init__(
        self, undo: ExitStack, name: str, version: str, is_traced: Callable[[], bool]
    ) -> None:
        self.undo = undo
        self.activity = f"observing {name}"
        self._release = f"{name} {version}"
        self._is_traced = is_traced
        self._undone = False
        self._step_actions: list[Callable[[int], None]] = []
        self._originals: dict[int, tuple[Any, Any]] = {}
        """By the `id` of each function that `watch` has made: what it watches, and itself."""
        undo.callback(setattr, self, "_undone", True)
        # The mark goes on a function's code, which all callbacks share.
        for function in (
            _begin,
            _end,
            _drop_our_frames,
            self.callback(print),
            _NativeMethod.__get__,
        ):
            self.never_compile(function)

    def find(self, root: object, path: str, *, what: str | None) -> Any:
        """Return the attribute at the dotted `path` below `root`, or None if it is missing.

        A notice then says that `what` is not recorded.
        """
        try:
            return operator.attrgetter(path)(root)
        except AttributeError:
            if what is not None:
                notice(f"{what} is not recorded: {self._release} has no {path}")
            return None

    def watch(
        self,
        root: object,
        path: str,
        watcher: Watcher | None,
        *,
        what: str | None,
        alias: bool = False,
        only_if: Callable[..., bool] | None = None,
        on_error: Callable[[BaseException], None] | None = None,
        shortcut: Callable[..., Callable[..., Any]] | None = None,
    ) -> None:
        """Run `watcher` around each call of the function at the dotted `path` below `root`.

        It takes the place of an earlier watcher of that function.

        Args:
            what: If the function is missing, a notice says that this is not recorded.
            alias: Whether `root` exports the function too.
            only_if: A quick test of the arguments, for a function that is called very often.
            on_error: Takes what a watched call raises, once `watcher` has ended.
            shortcut: Makes what is called instead. It takes the function, its watched form, and
                the class for which it must act as a `_NativeMethod`.
        """
        if (original := self.find(root, path, what=what)) is None:
            return
        parent, _, name = path.rpartition(".")
        owner: Any = operator.attrgetter(parent)(root) if parent else root
        original = self._originals.get(id(original), (original,))[0]
        observed = self.wrap(original, watcher, only_if, on_error)
        self._originals[id(observed)] = original, observed
        is_native = isinstance(owner, type) and isinstance(original, BuiltinFunctionType)
        if shortcut is not None:
            self.replace(owner, name, shortcut(original, observed, owner if is_native else None))
        elif is_native:
            self.replace(owner, name, _NativeMethod(owner, vars(owner)[name], observed))
        elif isinstance(vars(owner)[name], staticmethod):
            self.replace(owner, name, staticmethod(observed))
        else:
            self.replace(owner, name, observed)
        if alias and getattr(root, name, None) is original:
            self.replace(root, name, observed)

    def callback(self, action: Callable[..., None], *first: object) -> Callable[..., None]:
        """Return `partial(action, *first)` in a form that is safe to register as a hook."""
        is_traced, activity = self._is_traced, self.activity

        def hook(*args: Any) -> None:
            if not is_traced() and native.active():
                try:
                    action(*first, *args)
                except Exception as error:
                    notice_fault(activity, error)

        return hook

    def each_step(self, action: Callable[[int], None]) -> None:
        """Call `action` with the number of each step that ends."""
        if not self._step_actions:
            self.undo.callback(observe_steps(self.callback(self._on_step)))
        self._step_actions.append(action)

    def _on_step(self, ended: int) -> None:
        for action in self._step_actions:
            try:
                action(ended)
            except Exception as error:
                notice_fault(self.activity, error)

    def never_compile(self, function: Callable[..., Any], *, nor_callees: bool = True) -> None:
        """Keep a compiler that intercepts Python's frames off those of `function`."""

    def replace(self, owner: object, name: str, value: object) -> None:
        original = vars(owner)[name]

        def restore() -> None:
            if vars(owner).get(name) is value:  # Otherwise the script has built on ours.
                setattr(owner, name, original)

        setattr(owner, name, value)
        self.undo.callback(restore)

    def wrap(
        self,
        original: Callable[..., Any],
        watcher: Watcher | None,
        only_if: Callable[..., bool] | None = None,
        on_error: Callable[[BaseException], None] | None = None,
    ) -> Callable[..., Any]:
        """Return a function that runs `watcher` around `original`."""
        is_traced, activity = self._is_traced, self.activity
        if only_if is not None:
            self.never_compile(only_if)
        failed = on_error and self.callback(on_error)

        # A native function may have None for its qualified name, and a Python one may not.
        known = (n for n in functools.WRAPPER_ASSIGNMENTS if getattr(original, n, None) is not None)

        @functools.wraps(original, list(known))
        def observed(*args: Any, **kwargs: Any) -> Any:
            if is_traced():
                return original(*args, **kwargs)
            wanted = not self._undone and (only_if is None or only_if(*args, **kwargs))
            watch = _begin(watcher, args, kwargs, activity) if wanted and watcher else None
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                # A bare `raise` does not put this frame back in the traceback.
                _drop_our_frames(error)
                if watch is not None:
                    _end(watch, _FAILED, activity)
                if failed and wanted and (watch or not watcher):
                    failed(error)
                raise
            if watch is not None:
                _end(watch, result, activity)
            return result

        self.never_compile(observed, nor_callees=False)
        return observed


class _NativeMethod:
    """A watched method of a C++ class, which instances of Python subclasses do not get.

    pybind11 would take it for their override, and call it from the original without end.
    """

    def __init__(self, owner: type, original: Any, observed: Any) -> None:
        self._owner = owner
        self._original = original
        self._observed = observed

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        method = self._observed if type(instance) is self._owner else self._original
        return method.__get__(instance, kind)


def _drop_our_frames(error: BaseException) -> None:
    while (entry := error.__traceback__) and entry.tb_frame.f_code.co_filename.startswith(_HOOKS):
        error.__traceback__ = entry.tb_next


# These run many times a step, so they use `try`, which is free, and not `guarded`.
def _begin(
    watcher: Watcher, args: tuple[Any, ...], kwargs: dict[str, Any], activity: str
) -> Watch | None:
    if native.active():
        try:
            watch = watcher(*args, **kwargs)
            if next(watch, _FAILED) is None:
                return watch
        except Exception as error:
            notice_fault(activity, error)
    return None


def _end(watch: Watch, result: object, activity: str) -> None:
    try:
        if result is _FAILED:
            watch.close()
        else:
            native.finish(watch, result)
    except Exception as error:
        notice_fault(activity, error)
