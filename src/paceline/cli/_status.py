import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec
from rich.console import Console
from rich.live import Live

from paceline import journal
from paceline._common import redact
from paceline.cli._output import json_option, print_json
from paceline.cli._status_screen import Screen
from paceline.runner import DEFAULT_OUTPUT, JobView, read_status

_PIPED_WIDTH = 80
_VERDICT_WAIT_S = 15  # The final verdict comes a few seconds after a job's end.


@click.command("status")
@click.argument("folder", metavar="[DIR]", type=click.Path(path_type=Path), default=DEFAULT_OUTPUT)
@click.option(
    "--follow/--once",
    default=None,
    help="Show it each second until the job ends. That is the default on a terminal.",
)
@json_option
def command(folder: Path, follow: bool | None, as_json: bool) -> None:
    """Show a running job's verdict, step time and throughput, and its worst ranks.

    DIR is the job's output folder, by default paceline-out.
    """
    terminal = sys.stdout.isatty()
    console = Console(force_terminal=terminal, width=None if terminal else _PIPED_WIDTH)
    if follow is None:
        follow = terminal and not as_json
    views = _views(folder, follow)
    if follow and terminal and console.is_interactive and not as_json:
        view = next(views)
        try:
            with Live(Screen(view), console=console, screen=True, auto_refresh=False) as live:
                for view in views:
                    live.update(Screen(view), refresh=True)
        finally:
            console.print(Screen(view))  # The last frame stays, also after Ctrl-C.
        return
    for view in views:
        if as_json:
            verdict = view.verdict and view.verdict.to_dict()
            print_json(msgspec.to_builtins(view.status) | {"verdict": verdict})
        else:
            with console.capture() as shown:
                console.print(Screen(view))
            click.echo(shown.get(), nl=False, color=True)


def _views(folder: Path, follow: bool) -> Iterator[JobView]:
    """Yield the job as it is now, and with `follow` each second until its final verdict."""
    waited_s = _VERDICT_WAIT_S
    while True:
        status = read_status(folder)
        status.reason = status.reason and redact(status.reason)  # Version 1 files are not masked.
        yield (view := JobView.read(journal.find_run(folder) or folder, status))
        waited_s = waited_s + 1 if status.state == "ended" else 0
        over = status.state == "ended" and (view.concluded or waited_s > _VERDICT_WAIT_S)
        if not follow or over or status.state == "lost":
            return
        time.sleep(1)
