"""How commands print: results on standard output, progress and warnings on standard error."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape what a terminal would obey or cannot show, so that a name from a file stays text."""
    text = _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    if text.isascii() or encoding == "ascii":  # click writes UTF-8 in place of ASCII.
        return text
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, numbers to the right. No cell is cut or wrapped."""
    values = list(rows)
    lines = [list(header), *([_cell(value) for value in row] for row in values)]
    columns = range(len(header))
    widths = [max(len(line[column]) for line in lines) for column in columns]
    numeric = [any(isinstance(row[column], int | float) for row in values) for column in columns]
    for line in lines:
        cells = zip(line, widths, numeric, strict=True)
        padded = (cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells)
        click.echo("  ".join(padded).rstrip())


def _cell(value: object) -> str:
    return "" if value is None else printable(str(value))


def warn(message: str) -> None:
    click.echo(f"paceline: {printable(message)}", err=True)


@contextmanager
def progress(label: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a progress bar, which is drawn only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(label)), total=total)
        yield lambda amount: bar.advance(task, amount)
