"""Starts the user's script as a recorded rank."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from paceline.runner._journal import Journal
from paceline.runner._plan import Plan
from paceline.runner._processes import ENDING_SIGNALS, ProcessGroup, on_signals
from paceline.runner._supervisor import Supervisor

_BOOT_FOLDER = str(Path(__file__).with_name("_boot"))


def supervise_script(
    plan: Plan,
    journal: Journal,
    arguments: Sequence[str],
    environ: Mapping[str, str],
    stdout: int | None = None,
) -> Supervisor:
    """Run `python -u ARGUMENTS`, as torchrun does, and pass it the signals that we get."""
    early: list[int] = []
    on_signals(early.append)
    rank = ProcessGroup(
        [sys.executable, "-u", *arguments],
        {**environ, **plan.venue.variables(), **_boot_variables(journal, environ)},
        journal.setup.descriptors(),
        stdout,
    )
    supervisor = Supervisor(plan, journal, rank)

    def forward(number: int) -> None:
        if number in ENDING_SIGNALS:
            supervisor.stop("signal", number, kill_after_s=None)
        else:
            rank.send_signal(number)

    on_signals(forward)
    for received in early:
        forward(received)
    return supervisor


def _boot_variables(journal: Journal, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make Python run `_boot`, which takes them away again."""
    variables = {"PYTHONPATH": _BOOT_FOLDER, "PACELINE_RANK_SETUP": journal.setup.to_json()}
    if (users_path := environ.get("PYTHONPATH")) is not None:
        variables["PACELINE_PYTHONPATH"] = users_path
    if users_path:  # An empty entry would mean the current folder.
        variables["PYTHONPATH"] += os.pathsep + users_path
    return variables
