"""The training loop: its thread, evaluation, and which jitted call ends a step."""

import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.hooks.core import StepInference, span_here
from paceline.journal import EVALUATION, Phase
from paceline.recorder import Span, infer_step

Shapes = frozenset[tuple[int, ...]]


@dataclass(eq=False)
class Function:
    """A jitted function, with what tracing it and calling it have shown."""

    name: str
    source: str
    """Where it is defined."""
    is_pmap: bool = False
    differentiates: bool = False
    updates: bool = False
    """Whether it applies an optimizer's update."""
    carries: int = 0
    """The bytes of its result, if the script feeds that back to it as state."""
    takes: Shapes = frozenset()
    gives: Shapes = frozenset()
    is_local: bool = False
    """Whether it runs on this process's devices alone, in a job of several."""
    last_step: int = -2
    """In which it was last called."""
    calls: int = 0
    last_result: Mapping[int, object] = field(default_factory=dict)
    """Its arrays by `id`, held weakly. These two are kept only until `carries` is known."""
    batch: list[int] | None = None
    """Which of its arguments make the batch."""
    timed: tuple[int, int] | None = None
    """Which array of its result is timed: the part of the tuple, and the leaf."""
    last_timed: Callable[[], Any] = field(default=lambda: None)
    is_donated: bool = False
    """A weak reference to that array, and whether the script has donated one."""


class Loop:
    """A step ends with an update that follows gradients, as under PyTorch.

    A script that takes no gradients ends its steps with the function that carries the most state.
    """

    def __init__(self) -> None:
        self.expects_gradients = False
        self.steps = StepInference(self._end_step)
        self._thread = threading.get_ident()
        self._step = 0
        self._most_carried = 0
        self._states: list[Shapes] = []
        self._evaluation: Span | None = None

    def is_caller(self, *args: object, **kwargs: object) -> bool:
        """Whether the calling thread is the one that trains."""
        return threading.get_ident() == self._thread

    def trains(self, function: Function) -> bool:
        if function.differentiates or function.updates:
            return True
        # Beside PyTorch, a function that carries state is likelier to be a simulator.
        by_state = not self.expects_gradients and "torch" not in sys.modules
        return by_state and 0 < function.carries >= self._most_carried

    def see_call(self, function: Function) -> None:
        if self.trains(function):
            self.end_evaluation()
        elif self._evaluation is None and self._evaluates(function):
            self._evaluation = span_here(EVALUATION, Phase.EVALUATION)
            self._evaluation._open()
        function.last_step = self._step

    def after_training(self, function: Function) -> None:
        self._thread, self._states = threading.get_ident(), [function.gives]
        if function.is_pmap:  # Scripts often evaluate one device's replica.
            self._states.append(frozenset(shape[1:] for shape in function.gives if shape[1:]))
        self._most_carried = function.carries
        self.end_evaluation()
        if function.differentiates:
            self.expects_gradients = True
            self.steps.enter_backward()
            self.steps.leave_backward(final=not function.updates and not self.steps.updates)
        if function.updates:
            self.steps.see_update(function)
        elif not function.differentiates:
            self._end_step()

    def end_evaluation(self) -> None:
        if self._evaluation is not None:
            self._evaluation._close()
            self._evaluation = None

    def _evaluates(self, function: Function) -> bool:
        """Whether it takes most of what is trained and a batch, and is no part of every step."""
        return function.last_step < self._step - 1 and any(
            2 * len(function.takes & state) >= max(len(state), 1) and not function.takes <= state
            for state in self._states
        )

    def _end_step(self) -> None:
        self._step += 1
        infer_step()
