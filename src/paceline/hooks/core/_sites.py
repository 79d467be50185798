"""Spans that know which line of the script they come from."""

import sys
from types import CodeType

from paceline.journal import Phase
from paceline.recorder import Span, new_span, user_frame

# Kinds of span are never freed, and generated code can have any number of lines.
_MAX_SITES = 4096

_sites: dict[tuple[str, Phase | None, str], Span] = {}
# Walking the stack is most of a span's cost. So the script's frame is first looked for where it
# lay the last time: by the span's name its depth, and by depth, code and instruction its line.
# If the script has a frame further in as well, that gives a caller's line.
_depths: dict[str, int] = {}
_lines: dict[tuple[int, int, int], tuple[str, CodeType]] = {}


def span_here(
    name: str, phase: Phase | None, *, source: str | None = None, grace: bool = False
) -> Span:
    """Return the span `name` for `source`, which is by default the script's current line."""
    site = name, phase, source_of(name) if source is None else source
    if (known := _sites.get(site)) is None:
        if len(_sites) >= _MAX_SITES and site[2]:
            return span_here(name, phase, source="", grace=grace)
        known = _sites[site] = new_span(name, phase, source=site[2], grace=grace)
    return known


def source_of(name: str) -> str:
    """Return the script's current line, for a span of this name."""
    try:
        frame = sys._getframe(depth := _depths[name])
        return _lines[depth, id(frame.f_code), frame.f_lasti][0]
    except (KeyError, ValueError):
        found, depth = user_frame()
    if found is None:
        return ""
    source = f"{found.f_code.co_filename}:{found.f_lineno}"
    if len(_lines) < _MAX_SITES:
        _depths[name] = depth
        _lines[depth, id(found.f_code), found.f_lasti] = source, found.f_code
    return source
