"""How paceline warns: library code calls `warn`, and our own programs `print_warning`."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from paceline._common._secrets import redact

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(text: str) -> None:
    """Issue a `RuntimeWarning`, with secrets masked, at the innermost caller outside paceline."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(redact(text), RuntimeWarning, stacklevel=level)


def warning_line(text: str) -> str:
    """Return `text` as we print it: with secrets masked and control characters escaped."""
    safe = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in redact(text))
    return f"paceline: {''.join(safe)}\n"


def print_warning(text: str) -> None:
    """Print `paceline: text` on standard error. It never raises, whatever the warning filters."""
    line = warning_line(text)
    with suppress(AttributeError, OSError, ValueError):  # A script's own stream may lack `flush`.
        if sys.stderr is not None and sys.stderr is not sys.__stderr__:
            print(line, end="", file=sys.stderr, flush=True)
        elif os.get_inheritable(2):  # A file that was opened after 2 was closed is not.
            # Unbuffered, as a buffer that cannot be flushed changes Python's exit status.
            os.write(2, line.encode())


@contextmanager
def printing_warnings() -> Iterator[None]:
    """Show Python's warnings through `print_warning`, as a command should."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print_warning(str(message))
        yield
