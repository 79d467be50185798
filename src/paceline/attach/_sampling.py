"""Samples the stacks of a job's ranks with py-spy, which reads memory and never pauses them."""

import json
import linecache
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from paceline.analysis import SampledJob, SampledRank, SampledThread
from paceline.attach._ranks import SPAWN, Member, find_ranks
from paceline.errors import PacelineError
from paceline.journal import Frame
from paceline.runner import py_spy, read_stacks

_MAX_RATE, _MIN_RATE, _TOTAL_RATE = 100, 10, 400  # Samples a second: of a rank, and of all.
_MAX_SAMPLES = 5000  # Of a rank. More would sharpen nothing.
_GRACE_S = 30  # For py-spy to start, and to catch up on a busy host.

_THREAD = re.compile(r"Thread (\w+)")
_LAUNCHER = re.compile(r"/torch/distributed/elastic/(agent|rendezvous|utils)/|/ray/_private/worker")
_FORBIDDEN = (
    "the system forbids reading process {pid}, and nothing was done to the job. Run this as root: "
    '`sudo env "PATH=$PATH" paceline attach {pid}`. In a container, attach from its host, or '
    "start it with the capability SYS_PTRACE. Without either, have an administrator set "
    "kernel.yama.ptrace_scope to 0, or start the job with `paceline run` or `record`."
)

_Usage = dict[int, tuple[float, int]]
"""By thread: its CPU time, and how often it has gone to sleep."""


def sample_job(pid: int, seconds: int) -> SampledJob:
    """Watch this host's ranks of the job that `pid` belongs to."""
    if sys.platform != "linux":
        raise PacelineError("attaching works only on Linux; start the job with `paceline run`")
    try:
        members = find_ranks(pid)
        launcher = members[0].placement.launcher
        remote = launcher in (SPAWN, None) and any(map(_talks_to_other_hosts, members))
        ranks = _sample(members, seconds)
    except psutil.AccessDenied:
        raise PacelineError(_FORBIDDEN.format(pid=pid)) from None
    except psutil.NoSuchProcess as error:
        gone = "is not running" if error.pid == pid else "of the job ended meanwhile"
        raise PacelineError(f"process {error.pid} {gone}") from None
    if len(ranks) == 1 and any(_LAUNCHER.search(frame.file) for frame in ranks[0].usual[-8:]):
        raise PacelineError(
            f"process {ranks[0].pid} is a launcher, and no ranks of it were found on this host; "
            "it may still be waiting for other hosts, or else give the PID of a rank"
        )
    last = members[-1].placement
    world_size = max(last.world_size, last.rank + 1)
    # A launcher's missing rank has ended. One that is started by hand may run anywhere.
    launched = members[0].starter or launcher in ("mpirun", "srun")
    here = last.local_world_size if launched else 0
    return SampledJob(
        ranks,
        world_size,
        seconds,
        all_here=not remote and world_size <= max(len(ranks), here),
        local_numbers=remote,
        trains=bool(launcher) or members[0].has_framework,
    )


def _sample(members: list[Member], seconds: int) -> list[SampledRank]:
    rate = min(max(_TOTAL_RATE // len(members), _MIN_RATE), _MAX_RATE, _MAX_SAMPLES // seconds)
    command = [py_spy(), "record", "--nonblocking", "--idle", "--full-filenames"]
    command += ["--format", "speedscope", "--rate", str(rate), "--duration", str(seconds)]
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        before, started, spies = [_usage(m.process) for m in members], time.monotonic(), []
        for name in (str(member.process.pid) for member in members):
            spy = subprocess.Popen(
                [*command, "--pid", name, "--output", folder / name],
                stdout=subprocess.DEVNULL,
                stderr=cleanup.enter_context((folder / f"{name}.log").open("wb")),
            )
            spies.append(cleanup.enter_context(spy))
            cleanup.callback(spy.kill)
        for member, spy in zip(members, spies, strict=True):
            with suppress(subprocess.TimeoutExpired):
                spy.wait(max(started + 2 * seconds + _GRACE_S - time.monotonic(), 0))
            _check(member.process, spy.returncode, folder / f"{member.process.pid}.log")
        after, took_s = [_usage(m.process) for m in members], time.monotonic() - started
        profiles = [json.loads((folder / str(m.process.pid)).read_bytes()) for m in members]
    ranks = []
    for member, profile, old, new in zip(members, profiles, before, after, strict=True):
        pid, lasted = member.process.pid, old.keys() & new.keys()
        used = {t: ((new[t][0] - old[t][0]) / took_s, new[t][1] - old[t][1]) for t in lasted}
        threads = _threads(profile, used, pid)
        ranks.append(
            SampledRank(
                member.placement.rank,
                pid,
                threads,
                attempts=rate * seconds,
                code=_code(threads, pid),
                queues=member.queues,
                last_stacks=read_stacks(pid),
            )
        )
    return ranks


def _check(process: psutil.Process, status: int | None, log: Path) -> None:
    if process.status() == psutil.STATUS_ZOMBIE:
        raise psutil.NoSuchProcess(process.pid)
    if status != 0:
        said = log.read_text(errors="replace").strip()
        if re.search(r"(?i)permission denied|not permitted", said):
            raise psutil.AccessDenied(process.pid)
        why = said.partition("\n")[0] or "it did not finish"
        raise PacelineError(f"py-spy cannot read process {process.pid}: {why}")


def _usage(process: psutil.Process) -> _Usage:
    found = {}
    for thread in process.threads():
        with suppress(psutil.NoSuchProcess):
            sleeps = psutil.Process(thread.id).num_ctx_switches().voluntary
            found[thread.id] = thread.user_time + thread.system_time, sleeps
    return found


def _threads(profile: dict[str, Any], used: _Usage, pid: int) -> list[SampledThread]:
    """Return the main thread first. Threads have no names until `threading` is imported."""
    frames = [Frame(f["file"], f["line"] or 0, f["name"]) for f in profile["shared"]["frames"]]
    threads = []
    for each in sorted(profile["profiles"], key=lambda each: '"MainThread"' not in each["name"]):
        counts = Counter(map(tuple, filter(None, each["samples"])))
        stacks = Counter({tuple(frames[at] for at in stack): n for stack, n in counts.items()})
        number = "".join(_THREAD.findall(each["name"])[:1])
        busy, sleeps = used.get(int(number) if number.isdecimal() else pid) or used[pid]
        threads.append(SampledThread(stacks, busy, sleeps))
    return threads


def _code(threads: list[SampledThread], pid: int) -> dict[Frame, str]:
    """Read the lines at which stacks end. The rank may be in a container."""
    ends = {frame for thread in threads for stack in thread.stacks for frame in stack[-2:]}
    roots = {True: f"/proc/{pid}/root", False: f"/proc/{pid}/cwd/"}
    return {f: linecache.getline(roots[f.file.startswith("/")] + f.file, f.line) for f in ends}


def _talks_to_other_hosts(member: Member) -> bool:
    connections = member.process.net_connections("tcp")
    return any(each.raddr and each.raddr.ip != each.laddr.ip for each in connections)
