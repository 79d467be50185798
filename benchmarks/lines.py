"""How often a finding names the function at fault, in real PyTorch and JAX jobs.

    python benchmarks/lines.py [--seed 1] [--faults 102] [--fixes 10] [--healthy 50] [--jobs 2]

A fault is named when the first finding has the right ranks and cause, and its summary and `source`
name the planted function (and worker). Each job runs beside a twin without the fault; the true cost
is 1 - (the twin's time) / (its own). For some, the advice is then followed. Ranks are forks of this
process, with the usual hooks and journal but no supervisor. Recordings are kept, so a second call
only diagnoses them again.
"""

import argparse
import gc
import itertools
import json
import multiprocessing
import os
import runpy
import shutil
import socket
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import lines_jax
import lines_torch
from diagnosis_forks import journalled
from harness import DATA, machine, print_table
from lines_cases import Case, faulty_cases, following, healthy_cases

from paceline import diagnosis, profile

FORKS = multiprocessing.get_context("fork")
SCRIPTS = {"PyTorch": lines_torch, "JAX": lines_jax}
SECONDS = "seconds.json"
TOLERANCE = 5  # Points.
TIMEOUT_S = 120


def planter(case: Case, rank: int, folder: Path) -> Callable[..., None]:
    fault = runpy.run_path(str(folder / "helpers.py"))[case.function] if case.site else None
    background = ThreadPoolExecutor(8)

    def at(site: str, step: int, worker: int | None = None) -> None:
        if case.strikes(site, rank, step, worker):
            background.submit(fault, case.ms) if case.in_background else fault(case.ms)

    return at


def start(case: Case, folder: Path, *, recorded: bool = True) -> Callable[[], float]:
    """Start a job, and return a function that waits for the time of its steps after the third."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    results = FORKS.SimpleQueue()

    def as_rank(rank: int) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Gloo prints there.
        with journalled(folder, rank, case.ranks) if recorded else nullcontext():
            ends = SCRIPTS[case.framework].train(case, rank, port, planter(case, rank, folder))
        if rank == 0:
            results.put(ends[-1] - ends[2])
        leaving.wait(TIMEOUT_S)  # JAX ends a process whose peer has gone.
        os._exit(0)

    def wait() -> float:
        for rank in ranks:
            rank.join(TIMEOUT_S)
            rank.kill()
        if results.empty():
            raise RuntimeError(f"{case} ended with {[rank.exitcode for rank in ranks]}")
        return results.get()

    leaving = FORKS.Barrier(case.ranks)
    ranks = [FORKS.Process(target=as_rank, args=(rank,)) for rank in range(case.ranks)]
    for rank in ranks:
        rank.start()
    return wait


@dataclass(frozen=True)
class Outcome:
    case: Case
    verdict: diagnosis.Verdict
    gain: float | None
    """What the twin saves."""

    @property
    def named(self) -> bool:
        if not self.verdict.findings:
            return False
        first, case = self.verdict.findings[0], self.case
        return (
            (first.ranks, first.cause) == (case.blamed, case.cause)
            and f"`{case.function}` at helpers.py:" in first.summary
            and "/helpers.py:" in first.source
            and case.slow_worker in (None, first.measurements.get("worker"))
        )

    @property
    def error(self) -> float:
        """In points."""
        return 100 * abs(self.verdict.findings[0].cost - self.gain)


def run(folder: Path, case: Case, twin: Case | None) -> Outcome:
    if not (folder / SECONDS).exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "helpers.py").write_text(case.source() if case.site else "")
        waits = [start(case, folder), *([start(twin, folder, recorded=False)] if twin else [])]
        (folder / SECONDS).write_text(json.dumps([wait() for wait in waits]))
    own, *twins = json.loads((folder / SECONDS).read_text())
    verdict = diagnosis.diagnose(profile.load(folder))
    outcome = Outcome(case, verdict, 1 - twins[0] / own if twins else None)
    if (not outcome.named or outcome.error > TOLERANCE) if twin else verdict.findings:
        print(f"{folder} ({case}; gain {outcome.gain}): {verdict.reason}", file=sys.stderr)
    return outcome


def by_kind(outcomes: Iterable[Outcome]) -> dict[tuple[str, str], list[Outcome]]:
    kinds = defaultdict(list)
    for outcome in (everything := list(outcomes)):
        kinds[outcome.case.framework, outcome.case.name].append(outcome)
    return {**dict(sorted(kinds.items(), key=lambda item: item[0][0])), ("", "all"): everything}


def fault_row(kind: tuple[str, str], found: list[Outcome]) -> list[object]:
    errors = [outcome.error for outcome in found if outcome.named]
    spread = [f"{of(errors):.1f}" if errors else "" for of in (statistics.median, max)]
    return [*kind, len(found), len(errors), sum(error <= TOLERANCE for error in errors), *spread]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=102)
    parser.add_argument("--fixes", type=int, default=10)
    parser.add_argument("--healthy", type=int, default=50)
    parser.add_argument("--jobs", type=int, default=2, help="cases side by side")
    parser.add_argument("--only", choices=SCRIPTS)
    parser.add_argument("--device-ms", type=int, default=40, help="more for a busy machine")
    options = parser.parse_args()
    root = DATA / f"lines-seed{options.seed}-{options.device_ms}ms"
    cases = faulty_cases(options.seed, options.device_ms)
    gc.freeze()  # Else a full collection in a rank copies every page that it shares with us.

    def run_all(prefix: str, pairs: Iterable[tuple[Case, Case | None]], count: int):
        started = [
            pool.submit(run, root / f"{prefix}{number}", case, twin)
            for number, (case, twin) in enumerate(itertools.islice(pairs, count))
            if options.only in (None, case.framework)
        ]
        return [future.result() for future in started]

    print(machine())
    with ProcessPoolExecutor(options.jobs, FORKS) as pool:
        faulty = run_all("fault", ((c, c.twin) for c in cases), options.faults)
        print_table(
            [
                "script",
                "fault",
                "jobs",
                "named",
                "and cost within 5 points",
                "median error",
                "worst",
            ],
            [fault_row(*each) for each in by_kind(faulty).items()],
        )
        fixes = [
            (outcome, *fix)
            for outcome in faulty
            if outcome.named
            and (fix := following(outcome.case, outcome.verdict.findings[0].advice))
        ]
        fixed = run_all("fix", ((each.case, job) for each, _, job in fixes), options.fixes)
        rows = [
            [
                *(before.case.framework, before.case.name, fix),
                *(f"{share:.1%}" for share in (before.verdict.findings[0].cost, after.gain)),
            ]
            for (before, fix, _), after in zip(fixes, fixed, strict=False)
        ]
        print_table(["script", "fault", "advice followed", "promised", "gained"], rows)
        healthy = run_all(
            "healthy", ((case, None) for case in healthy_cases(options.device_ms)), options.healthy
        )
        print_table(
            ["script", "healthy job", "runs", "with a finding"],
            [
                [*kind, len(found), sum(bool(each.verdict.findings) for each in found)]
                for kind, found in by_kind(healthy).items()
            ],
        )


if __name__ == "__main__":
    main()
