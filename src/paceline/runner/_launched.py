"""The main module of a supervisor that `paceline run` started.

Arguments: the plan, the descriptor of a socket to the launcher, and Python's arguments. The
supervisor writes a line `STATUS [WHY]` to the socket as soon as the rank has ended. The launcher
writes `WHY SIGNAL SECONDS` to have the rank ended; if it vanishes, the rank is killed at once.
"""

import os
import signal
import socket
import sys
import threading
from contextlib import suppress

from paceline.runner._journal import Journal
from paceline.runner._plan import Plan
from paceline.runner._script import supervise_script
from paceline.runner._supervisor import Supervisor


def _obey(launcher: socket.socket, supervisor: Supervisor) -> None:
    with suppress(OSError):
        for line in launcher.makefile():
            why, number, seconds = line.split()
            supervisor.stop(why, int(number), kill_after_s=float(seconds))
    supervisor.stop("signal", signal.SIGKILL, kill_after_s=None)


def _main(plan_json: str, descriptor: str, *arguments: str) -> None:
    plan = Plan.from_json(plan_json)
    launcher = socket.socket(fileno=int(descriptor))
    journal = Journal.create(plan.run.journal(plan.attempt, plan.placement.rank))
    supervisor = supervise_script(plan, journal, arguments, os.environ)
    threading.Thread(target=_obey, args=(launcher, supervisor), daemon=True).start()

    def tell(status: int) -> None:
        with suppress(OSError):
            launcher.sendall(f"{status} {supervisor.stopping or ''}\n".encode())

    supervisor.wait(on_exit=tell)


if __name__ == "__main__":
    _main(*sys.argv[1:])
