"""Hangs, from the dumps of PyTorch's Flight Recorder."""

import os
import pickle
import random
import subprocess
import sys

import pytest

from paceline import report
from paceline.analysis.dumps import _files
from paceline.errors import PacelineError
from support import SHARED, needs
from support.dumps import dump, encoded, entry

CORPUS = SHARED / "corpus/jobs/flight_recorder"
WORLD = {0: range(4)}
WAITING = [entry(0, 3)]
DONE = [entry(0, seq, state="completed") for seq in (1, 2)]


@pytest.fixture
def judge(tmp_path):
    def verdict(dumps, form="pickle"):
        for rank, content in dumps.items():
            (tmp_path / f"trace_{rank}").write_bytes(encoded(content, form))
        return report.of_sources([tmp_path]).verdict

    return verdict


def blame(verdict):
    assert verdict.status == "hung", verdict.reason
    return verdict.findings[0].reason, verdict.findings[0].ranks


def world(odd=(), *, last=WAITING, **options):
    """Rank 2's buffer ends with `odd`, and the others' with `last`."""
    return {r: dump(WORLD, [*DONE, *(odd if r == 2 else last)], **options) for r in range(4)}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gpu_error_1st", ("device", [12, 14])), ("lock_gil_1st", ("stuck", [9, 14]))],
)
def test_public_hangs_of_megatron_give_their_planted_ranks(name, expected):
    if not CORPUS.exists():
        pytest.skip("the public dumps are not here")
    assert blame(report.of_sources([CORPUS / name]).verdict) == expected


@pytest.mark.parametrize(("form", "only_active"), [("pickle", True), ("json", False)])
@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        ([], ("stuck", [2])),
        ([entry(0, 3)], ("link_or_device", [])),
        ([entry(0, 3, size=(2, 4))], ("link_or_device", [])),
        ([entry(0, 3, size=(9,))], ("shapes", [2])),
        ([entry(0, 3, input_dtypes=["Half"])], ("shapes", [2])),
    ],
)
def test_the_rank_that_differs_is_named(judge, odd, expected, form, only_active):
    assert blame(judge(world(odd, only_active=only_active), form)) == expected


def test_a_barrier_of_one_rank_is_shown_with_its_line(judge):
    verdict = judge(world([entry(0, 3, "all_reduce_barrier"), entry(0, 4)]))
    assert verdict.reason == "Only rank 2 called barrier at /job/train.py:41."


@pytest.mark.parametrize(
    ("state", "expected"), [("scheduled", ("device", [2])), ("started", ("link", []))]
)
def test_start_events_tell_a_dead_gpu_from_a_dead_link(judge, state, expected):
    dumps = world([entry(0, 3, state=state)], last=[entry(0, 3, state="started")])
    assert blame(judge(dumps)) == expected


def test_a_missing_dump_is_evidence_unless_another_rank_explains_the_hang(judge, tmp_path):
    dumps = world()
    del dumps[1]
    assert blame(judge(dumps)) == ("stuck", [2])
    assert blame(judge({2: dumps[0]})) == ("no_dump", [1])
    (tmp_path / "trace_3").unlink()
    assert "only 2 of 4 ranks" in judge({}).reason


def test_members_of_a_finished_batch_are_no_waits_though_they_have_no_state(judge):
    batches = [entry(0, 3), entry(0, 3, "coalesced", "completed"), entry(0, 1, "send 0->1")]
    batches.append(entry(0, 3, "coalesced", "completed", p2p_seq_id=1, is_p2p=True))
    assert blame(judge(world(batches, last=[*batches, entry(0, 4)]))) == ("stuck", [2])


def test_dumps_without_a_wait_are_not_called_healthy(judge):
    assert judge(world(last=[])).status == "unknown"


def test_ranks_that_use_their_groups_in_another_order_deadlock(judge):
    groups, calls = {0: [0, 1], 1: [0, 1]}, [entry(0, 1), entry(1, 1)]
    assert blame(judge({0: dump(groups, calls), 1: dump(groups, calls[::-1])})) == ("deadlock", [])


@pytest.mark.parametrize("seed", range(6))
def test_stuck_hosts_are_found_through_groups_and_stages(judge, seed):
    """Hosts queue three steps, and devices run them in order until each is blocked."""
    rng, stages, width = random.Random(seed), 3, 3
    groups = {stage + 1: range(stage * width, (stage + 1) * width) for stage in range(stages)}
    groups |= {10 + column: range(column, stages * width, width) for column in range(width)}
    stage = rng.randrange(stages)
    stuck = sorted(rng.sample(groups[stage + 1], rng.randint(1, 2)))
    queues = {}
    for rank in range(stages * width):
        at, column = divmod(rank, width)
        queues[rank] = []
        for step in range(1, 2 if rank in stuck else 4):
            line = groups[10 + column]
            if at:
                queues[rank].append(
                    (10 + column, step, f"recv {at}<-{at - 1}", line[at - 1 : at + 1])
                )
            queues[rank].append((at + 1, step, "all_reduce", groups[at + 1]))
            if at < stages - 1:
                queues[rank].append((10 + column, step, f"send {at}->{at + 1}", line[at : at + 2]))
    done = dict.fromkeys(queues, 0)

    def head(rank):
        return [(group, step, ends) for group, step, _, ends in queues[rank][done[rank] :][:1]]

    while ready := [
        r for r in queues if head(r) and all(head(m) == head(r) for m in head(r)[0][2])
    ]:
        for member in head(ready[0])[0][2]:
            done[member] += 1
    dumps = {}
    for rank, queue in queues.items():
        entries = [
            entry(g, step if g < 10 else at + 1, name, ["scheduled", "completed"][at < done[rank]])
            for at, (g, step, name, _) in enumerate(queue)
        ]
        its = {group: ranks for group, ranks in groups.items() if rank in ranks}
        dumps[rank] = dump(its, entries, only_active=seed % 2)
    assert blame(judge(dumps)) == ("stuck", stuck)


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


# Each tuple holds the one before twice, so hashing the last takes 2**80 steps.
ENDLESS_HASH = b"\x80\x02})" + b"2\x86" * 80 + b"Ns."
# Later Pythons keep a tuple's hash and a sparse memo, and so get far enough to find no dump.
TOO_MUCH = "too much" if sys.version_info < (3, 14) else "not a sound"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pickle.dumps({"version": Runs()}), "mkdir, which is refused"),
        (b"", "it is empty"),
        (encoded(world()[0])[:300], "not a sound"),
        (encoded({"version": "2.10", "entries": [{"pg_id": 1}]}), "process_group"),
        (encoded(dump({0: [0, 2]}, [])), "other ranks"),
        (encoded(dump({5: [2**40]}, [])), "ranks of group 5"),
        (b"\x80\x02}r\xff\xff\xff\x7f.", TOO_MUCH),
        (ENDLESS_HASH, TOO_MUCH),
    ],
    ids=range(8),
)
def test_a_bad_dump_is_refused_by_name(judge, tmp_path, monkeypatch, data, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_files, "_MAX_CPU_S", 0.3)
    dumps = world()
    del dumps[1]
    (tmp_path / "trace_1").write_bytes(data)
    with pytest.raises(PacelineError, match=f"trace_1: .*{words}"):
        judge(dumps)
    assert not (tmp_path / "ran").exists()


GLOO_JOB = """
import datetime, os, pickle, time, torch, torch.distributed as dist

def job(rank, fault):
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/{fault}.store", timeout, 4, rank)
    pair, data = dist.new_subgroups(2)[0], torch.ones(4)
    for _ in range(3):
        dist.all_reduce(data, group=pair)
        dist.all_reduce(data)
    c10d = torch._C._distributed_c10d
    # Gloo retires an operation after it has woken the caller. A real hang gives it time for that.
    while not all(entry["retired"] for entry in pickle.loads(c10d._dump_fr_trace())["entries"]):
        time.sleep(0.01)
    if rank != 3:
        group = pair if (rank, fault) == (2, "stuck") else None
        work = dist.all_reduce(data, group=group, async_op=True)
    elif fault == "barrier":
        work = dist.barrier(async_op=True)
    with open(f"{fault}/{rank}.tmp", "wb") as file:
        file.write(c10d._dump_fr_trace_json() if rank % 2 else c10d._dump_fr_trace())
    os.rename(file.name, f"{fault}/trace_{rank}")
    while len([name for name in os.listdir(fault) if name.startswith("trace")]) < 4:
        time.sleep(0.05)

for fault in ("stuck", "barrier"):
    os.mkdir(fault)
    for rank in range(4):
        if not os.fork():
            try:
                job(rank, fault)
            finally:
                os._exit(0)
    for rank in range(4):
        os.wait()
"""


@needs("torch")
def test_real_dumps_of_gloo_in_both_forms(tmp_path):
    subprocess.run([sys.executable, "-c", GLOO_JOB], cwd=tmp_path, check=True, timeout=300)
    assert blame(report.of_sources([tmp_path / "stuck"]).verdict) == ("stuck", [3])
    assert blame(report.of_sources([f"{tmp_path}/barrier/*"]).verdict) == ("lone_collective", [3])
