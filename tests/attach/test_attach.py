"""`paceline attach`, on real jobs."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from paceline.attach._ranks import find_ranks
from paceline.errors import PacelineError
from support import PACELINE, cli, eventually, needs, program
from support.hosts import cluster
from support.jobs import TORCHRUN, background, family, script, verdict

JOB = Path(__file__).with_name("job.py")
SLEEP = [sys.executable, "-c", "import time; print(flush=True); time.sleep(600)"]


def line_of(fault):
    lines = JOB.read_text().splitlines()
    return f"{JOB}:{next(at for at, text in enumerate(lines, 1) if text.endswith(f'# {fault}'))}"


def plant(folder, fault):
    """Return the ranks' PIDs, once both have seen the fault."""
    (folder / "next").write_text(fault)
    (folder / "next").replace(folder / "fault")
    seen = [folder / f"{rank}.{fault}" for rank in range(2)]
    return [int(eventually(lambda p=path: p.exists() and p.read_text(), 200)) for path in seen]


def attach(pid, *options, seconds=1, **how):
    return json.loads(cli("attach", pid, "--seconds", seconds, "--json", *options, **how).stdout)


def blame(found):
    return found["status"], *(f[key] for f in found["findings"] for key in ("ranks", "source"))


@contextmanager
def started(folder, *launcher):
    (folder / "fault").write_text("none")
    environ = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with background([*launcher, JOB, folder], folder / "log", env=environ) as process:
        yield process


@pytest.mark.slow
@needs("torch")
def test_a_job_under_torchrun_is_judged_and_goes_on(tmp_path):
    with started(tmp_path, *TORCHRUN, "--standalone", "--nproc-per-node", 2) as torchrun:
        ranks = plant(tmp_path, "slow")
        slow = attach(torchrun.pid, seconds=3)
        assert blame(slow) == ("slow", [1], line_of("slow"))
        assert slow["findings"][0]["cause"] == "input"
        plant(tmp_path, "stuck")
        hung = attach(ranks[0], "-o", tmp_path / "out")
        assert blame(hung) == ("hung", [1], line_of("stuck"))
        assert hung == verdict(tmp_path / "out")
        assert line_of("stuck") in (tmp_path / "out/report.html").read_text()
        assert plant(tmp_path, "over") == ranks


@pytest.mark.slow
@needs("torch")
def test_spawned_ranks_are_found_from_their_parent_and_from_each_other(tmp_path):
    with started(tmp_path, sys.executable) as parent:
        ranks = plant(tmp_path, "stuck")
        assert [each.process.pid for each in find_ranks(ranks[1])] == ranks
        assert blame(attach(parent.pid)) == ("hung", [1], line_of("stuck"))


@pytest.mark.slow
def test_ranks_of_mpirun_are_found_inside_their_wrappers(tmp_path):
    mpirun = [program("mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", 2]
    with cluster(tmp_path, 1) as (host,):
        launcher = host.start(*mpirun, "sh", "-c", 'MASTER_PORT=1 "$@"; true', "", *SLEEP)
        eventually(lambda: host.log().count("\n") >= 2)
        found = find_ranks(launcher.pid)
        assert [each.placement.rank for each in found] == [0, 1]
        assert all(each.process.cmdline() == SLEEP for each in found)
        assert find_ranks(found[1].process.ppid()) == find_ranks(found[1].process.pid) == found


@contextmanager
def by_hand(folder, *variables):
    """Start a sleeper with each of these assignments, from one shell."""
    shell = " ".join(f'{each} "$@" &' for each in variables)
    with background(["sh", "-c", f"{shell} wait", "", *SLEEP], folder / "log") as process:
        eventually(lambda: (folder / "log").read_text().count("\n") == len(variables))
        yield [each.pid for each in sorted(family(process.pid), key=psutil.Process.create_time)]


def test_two_jobs_of_one_shell_are_kept_apart(tmp_path):
    ranks = [f"RANK={rank} WORLD_SIZE=2 MASTER_PORT={port}" for port in (1, 2) for rank in (0, 1)]
    with by_hand(tmp_path, *ranks) as (shell, *pids):
        with pytest.raises(PacelineError, match="several jobs"):
            find_ranks(shell)
        port = psutil.Process(pids[0]).environ()["MASTER_PORT"]
        found = [(each.placement.rank, each.environ["MASTER_PORT"]) for each in find_ranks(pids[0])]
        assert found == [(0, port), (1, port)]


@pytest.mark.slow
def test_a_secret_of_the_jobs_environment_is_masked(tmp_path):
    secret = "correct4horse7battery"
    (folder := tmp_path / secret).mkdir()
    train = script(folder, "import time\nprint(flush=True)\ntime.sleep(600)")
    environ = {**os.environ, "STORAGE_TOKEN": secret, "RANK": "0", "WORLD_SIZE": "1"}
    with background([sys.executable, train], tmp_path / "log", env=environ) as process:
        eventually((tmp_path / "log").read_text)
        found = attach(process.pid, "-o", tmp_path / "out")
    assert blame(found) == ("hung", [0], f"{tmp_path}/***/train.py:3")
    assert not any(secret in file.read_text() for file in (tmp_path / "out").iterdir())


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="dropping capabilities needs root")
def test_where_reading_is_forbidden_the_error_says_what_to_do(tmp_path):
    with by_hand(tmp_path, "") as (_, pid):
        command = [program("setpriv"), "--bounding-set=-sys_ptrace", *PACELINE, "attach", str(pid)]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert all(words in done.stderr for words in ("sudo", "SYS_PTRACE", "ptrace_scope"))


@pytest.mark.slow
@needs("torch")
def test_children_of_multiprocessing_are_ranks_and_their_workers_are_not(tmp_path):
    code = """
        import multiprocessing, time, torch

        def load():
            print(flush=True)
            time.sleep(600)

        def train(size, rank):
            multiprocessing.Process(target=load).start()
            time.sleep(600)

        for rank in (1, 0):
            multiprocessing.Process(target=train, args=(2, rank)).start()
    """
    with background([sys.executable, script(tmp_path, code)], tmp_path / "log") as parent:
        eventually(lambda: (tmp_path / "log").read_text() == "\n\n", 200)
        found = find_ranks(family(parent.pid)[-1].pid)
        places = [(each.placement.rank, each.process.ppid()) for each in found]
        assert places == [(0, parent.pid), (1, parent.pid)]


@pytest.mark.slow
def test_an_idle_program_that_shows_no_sign_of_training_is_not_called_hung(tmp_path):
    server = script(tmp_path, "import time\nprint(flush=True)\ntime.sleep(600)")
    with background([sys.executable, server], tmp_path / "log") as process:
        eventually((tmp_path / "log").read_text)
        found = attach(process.pid)
    assert blame(found) == ("unknown",)
    assert "no training job" in found["reason"]
    assert f"{server}:3" in found["reason"]


def test_a_process_that_is_no_job_is_refused(tmp_path):
    with background(["sleep", 600], tmp_path / "log") as process:
        assert "runs no Python" in cli("attach", process.pid, status=2).stderr
    assert "is not running" in cli("attach", process.pid, status=2).stderr
