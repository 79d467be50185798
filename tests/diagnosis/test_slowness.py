"""Faults planted in simulated jobs, whose true cost is 1 - (time without) / (time with)."""

import numpy as np
import pytest

from support.simulation import Simulation, data_parallel

ALL = slice(None)
EVERYONE = [0, 1, 2, 3]
TURNS = (np.arange(60) % 4, np.arange(60))
PAIRS, COLUMNS = [[0, 1], [2, 3]], [[0, 2], [1, 3]]


def essence(finding):
    return finding.kind, finding.ranks, finding.cause, finding.pattern


def plant(job, stage, where, ms):
    """Return the true cost of the fault."""
    without = job.time()
    job[stage][where] += ms
    return 1 - without / job.time()


@pytest.mark.parametrize("spans_from", [0, 30, 60], ids=["spans", "half", "totals"])
@pytest.mark.parametrize(
    ("stage", "where", "ms", "expected"),
    [
        ("load", np.s_[2], 20, ("straggler", [2], "input", "steady")),
        ("load", np.s_[2], 4, ("straggler", [2], "input", "steady")),
        ("load", np.s_[1:], 20, ("straggler", [1, 2, 3], "input", "steady")),
        ("load", np.s_[1, 25:], 20, ("straggler", [1], "input", "steady")),
        ("load", np.s_[1, 20:35], 20, ("straggler", [1], "input", "intermittent")),
        ("load", np.s_[3, 5::7], 60, ("straggler", [3], "input", "intermittent")),
        ("load", np.s_[3, 17], 900, ("straggler", [3], "input", "intermittent")),
        ("load", np.s_[3, 1:60:12], 200, ("straggler", [3], "input", "intermittent")),
        ("save", np.s_[0, 1::30], 400, ("straggler", [0], "checkpoint", "intermittent")),
        ("load", TURNS, 15, ("straggler", EVERYONE, "input", "rotating")),
        ("backward", np.s_[1], 200, ("straggler", [1], "compute", "steady")),
        ("update", np.s_[:2], 10, ("straggler", [0, 1], "compute", "steady")),
        ("forward", np.s_[0, ::2], 12, ("straggler", [0], "compute", "intermittent")),
        ("forward", TURNS, 8, ("straggler", EVERYONE, "compute", "rotating")),
        ("collect", TURNS, 25, ("straggler", EVERYONE, "gc", "rotating")),
        ("save", np.s_[0, 9::20], 150, ("straggler", [0], "checkpoint", "intermittent")),
        ("load", ALL, 12, ("bottleneck", EVERYONE, "input", "steady")),
        ("load", np.s_[:, ::15], 150, ("bottleneck", EVERYONE, "input", "intermittent")),
        ("save", np.s_[:, 4::5], 50, ("bottleneck", EVERYONE, "checkpoint", "intermittent")),
        ("collect", np.s_[:, ::3], 20, ("bottleneck", EVERYONE, "gc", "intermittent")),
        ("all_reduce", ALL, 25, ("bottleneck", EVERYONE, "collective", "steady")),
        ("all_reduce", np.s_[:, 20:40], 25, ("bottleneck", EVERYONE, "collective", "intermittent")),
    ],
)
def test_a_fault_is_named_and_priced(verdict_of, stage, where, ms, expected, spans_from):
    job = data_parallel()
    cost = plant(job, stage, where, ms)
    verdict = verdict_of(job, spans_from=spans_from)
    (finding,) = verdict.findings
    assert (verdict.status, essence(finding)) == ("slow", expected)
    assert finding.cost == pytest.approx(cost, abs=0.03)
    if not spans_from:
        number = [each.name for each in job.stages].index(stage)
        assert (finding.span, finding.source) == (stage, f"train.py:{number}")


@pytest.mark.parametrize("seed", range(25))
def test_seeded_stragglers_are_found_at_any_size(verdict_of, seed):
    job = data_parallel(ranks=2 + seed % 9, steps=20 + 3 * seed, seed=seed, jitter=0.05)
    rank, every = int(job.random.integers(job.ranks)), int(job.random.integers(1, 5))
    stage, cause = [("load", "input"), ("backward", "compute"), ("collect", "gc")][seed % 3]
    cost = plant(job, stage, np.s_[rank, ::every], job.random.uniform(7, 40) * every)
    (finding,) = verdict_of(job).findings
    assert essence(finding) == ("straggler", [rank], cause, ["intermittent", "steady"][every == 1])
    assert finding.cost == pytest.approx(cost, abs=0.05)


@pytest.mark.parametrize("seed", range(24))
def test_jitter_is_healthy(verdict_of, seed):
    ranks, steps = [1, 2, 3, 8][seed % 4], [7, 20, 100][seed % 3]
    verdict = verdict_of(data_parallel(ranks, steps, seed=seed, jitter=0.1))
    assert (verdict.status, verdict.findings) == ("healthy", [])
    assert (verdict.world_size, verdict.steps) == (ranks, steps)
    assert 27 < verdict.step_ms < 37


def test_a_slow_loaders_small_delays_count_with_its_large_ones(verdict_of):
    job = data_parallel()
    job["load"][:] += job.random.uniform(0, 4, 60)
    cost = plant(job, "load", np.s_[1, 1::2], np.resize([5, 6, 7, 25], 30))
    (finding,) = (each for each in verdict_of(job).findings if each.kind == "straggler")
    assert finding.cost == pytest.approx(cost, abs=0.02)


def test_a_loaders_jitter_is_not_part_of_its_fault(verdict_of):
    job = data_parallel(ranks=2, steps=100)
    job["load"][:] += job.random.uniform(0, 16, (2, 100))
    cost = plant(job, "load", np.s_[1, 5::10], 150)
    finding = verdict_of(job).findings[0]
    assert (finding.ranks, finding.measurements["period_steps"]) == ([1], 10)
    assert finding.cost == pytest.approx(cost, abs=0.03)


def test_warm_up_goes_on_after_a_step_like_later_ones(verdict_of):
    job = data_parallel(steps=200)
    job["forward"][:, [0, 1, 50, 100, 150]] += 60
    job["load"][2, 2] += 2000
    assert verdict_of(job).findings == []


def crowd(job):
    """Make the ranks queue for cores, the first of them most."""
    for stage in ("load", "forward", "all_reduce"):
        shape = job.cpu_wait.shape
        queued = job.random.exponential(8, shape) * (job.random.random(shape) < 0.25)
        job[stage][:] += queued
        job.cpu_wait += queued
    job["backward"][0] += 10
    job.cpu_wait[0] += 10
    return job


@pytest.mark.parametrize("seed", range(5))
def test_queueing_for_cores_is_noise(verdict_of, seed):
    verdict = verdict_of(crowd(data_parallel(seed=seed)))
    assert (verdict.findings, verdict.doubt) == ([], "busy_machine")


def test_workers_that_queue_for_cores_are_no_bottleneck(verdict_of):
    job = data_parallel()
    job.cpu_wait += job.random.uniform(0, 10, job.cpu_wait.shape)
    job["load"][:] += job.cpu_wait
    verdict = verdict_of(job)
    assert verdict.findings == []
    assert "waiting for a core" in verdict.reason.lower()


def test_many_collectives_on_a_busy_machine_are_no_slow_link(verdict_of):
    job = Simulation()
    for layer in range(12):
        job.work(f"layer {layer}", "compute", 5).meet("all_gather", 20)
    job.cpu_wait += 130
    assert verdict_of(job).findings == []


def test_a_fault_shows_through_that_noise(verdict_of):
    job = crowd(data_parallel())
    cost = plant(job, "load", np.s_[2, ::3], 60)
    (finding,) = verdict_of(job).findings
    assert essence(finding) == ("straggler", [2], "input", "intermittent")
    assert finding.cost == pytest.approx(cost, abs=0.05)


def test_so_do_short_collections_in_turn(verdict_of):
    job = crowd(data_parallel())
    plant(job, "collect", TURNS, 12)
    assert essence(verdict_of(job).findings[0]) == ("straggler", EVERYONE, "gc", "rotating")


def test_a_rank_that_alone_lacks_a_core_is_a_straggler(verdict_of):
    job = data_parallel()
    job["backward"][1] += 15
    job.cpu_wait[1] += 15
    (finding,) = verdict_of(job).findings
    assert finding.ranks == [1]
    assert "waiting for a free core" in finding.evidence


@pytest.mark.parametrize(
    ("stage", "where", "ms"),
    [
        pytest.param("forward", np.s_[1, :2], 3000, id="warm-up"),
        pytest.param("load", np.s_[1], 1.2, id="under 5%"),
        pytest.param("collect", np.s_[:, 30], 120, id="one full collection"),
        pytest.param("forward", np.s_[:, ::10], 200, id="evaluation on all ranks"),
        pytest.param("all_reduce", ALL, 5, id="an ordinary all-reduce"),
    ],
)
def test_these_are_no_faults(verdict_of, stage, where, ms):
    job = data_parallel()
    job[stage][where] += ms
    assert verdict_of(job).status == "healthy"


def test_uneven_work_is_a_rotating_straggler(verdict_of):
    job = data_parallel()
    job["forward"][:] = job.random.uniform(5, 80, (4, 60))
    assert essence(verdict_of(job).findings[0]) == ("straggler", EVERYONE, "compute", "rotating")


def test_uneven_work_that_queueing_may_explain_is_not_health(verdict_of):
    job = data_parallel(ranks=8)
    queued = job.random.exponential(2.8, (8, 60))
    job["forward"][:] += queued
    job.cpu_wait += queued
    verdict = verdict_of(job)
    assert queued.mean() < 0.1 * verdict.step_ms
    assert (verdict.findings, verdict.doubt) == ([], "busy_machine")


def test_several_faults_come_costliest_first(verdict_of):
    job = data_parallel()
    job["load"][:] += 8
    job["load"][1] += 40
    job["backward"][3] += 20
    findings = verdict_of(job).findings
    assert [essence(finding)[:3] for finding in findings] == [
        ("straggler", [1], "input"),
        ("straggler", [3], "compute"),
        ("bottleneck", EVERYONE, "input"),
    ]
    assert "alone it would save 0%" in findings[1].evidence


def test_measurements_are_the_numbers_behind_the_evidence(verdict_of):
    job = data_parallel(jitter=0)
    job["load"][2, 21:] += 20
    (finding,) = verdict_of(job).to_dict()["findings"]
    assert finding["measurements"] == {
        "slow_steps": 39,
        "judged_steps": 59,
        "since_step": 21,
        "phase_ms": 20.4,
        "peers_ms": 0.4,
        "step_ms": 50,
        "cost_alone": finding["cost"],
        "arrived_last": 39,
        "collectives": 39,
        "peers": 3,
        "critical_path_share": pytest.approx(1, abs=0.01),
    }
    assert finding["evidence"].startswith("Since step 21, input took 20.4 ms, against 0.4 ms")


@pytest.mark.parametrize(
    ("steps", "slow_steps", "since"), [(np.s_[9:], 51, 9), (np.s_[:52], 51, None)]
)
def test_a_steady_fault_is_not_said_to_be_in_steps_before_or_after_it(
    verdict_of, steps, slow_steps, since
):
    job = data_parallel()
    job["load"][2, steps] += 20
    (finding,) = verdict_of(job).findings
    assert essence(finding) == ("straggler", [2], "input", "steady")
    assert finding.measurements["slow_steps"] == slow_steps
    assert finding.measurements.get("since_step") == since


def two_dimensional():
    job = Simulation().work("load", "input", 0.4).work("forward", "compute", 10)
    job.meet("gather", 0.5, PAIRS).work("backward", "compute", 20).meet("reduce", 0.5, COLUMNS)
    return job.work("update", "compute", 2)


def test_blame_passes_through_sub_groups(verdict_of):
    job = two_dimensional()
    cost = plant(job, "forward", np.s_[3], 30)
    (finding,) = verdict_of(job).findings
    assert essence(finding) == ("straggler", [3], "compute", "steady")
    assert finding.cost == pytest.approx(cost, abs=0.02)
    # Rank 0 waits only for rank 2, which rank 3 held up.
    assert finding.measurements["critical_path_share"] > 0.95


def test_faults_on_either_side_of_a_collective_add_up(verdict_of):
    job = Simulation().work("load", "input", 0.4).meet("gather", 0.5)
    job.work("backward", "compute", 20).meet("reduce", 0.5)
    job["load"][0] += 20
    cost = plant(job, "backward", np.s_[1], 30)
    first, second = verdict_of(job).findings
    assert (first.ranks, second.ranks) == ([1], [0])
    assert first.cost == pytest.approx(cost, abs=0.02)
    assert "alone" not in first.evidence


def test_a_job_of_one_gets_its_bottleneck(verdict_of):
    job = Simulation(ranks=1).work("load", "input", 10).work("train", "compute", 30)
    (finding,) = verdict_of(job).findings
    assert essence(finding) == ("bottleneck", [0], "input", "steady")
    assert finding.cost == pytest.approx(0.25, abs=0.01)


def test_skewed_clocks_change_nothing(verdict_of):
    job = data_parallel()
    job.hosts = ["a", "a", "b", "b"]
    job["load"][2:] += 20
    true = verdict_of(job)
    job.skews = [0, 0, -7000, -7000]
    assert verdict_of(job) == true
    assert true.findings[0].host == "b"
    assert "All of them run on b." in true.findings[0].evidence


def test_the_clocks_uncertainty_is_reported(verdict_of):
    job = data_parallel(ranks=2)
    job.hosts = ["a", "b"]
    for rank in range(2):
        job.note(rank, "clock", lasting=3, reference_ns=1_700_000_002 * 10**9, reference_id="store")
    assert verdict_of(job).clock_uncertainty_ms == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("job", "options", "reason"),
    [
        (data_parallel(steps=4), {}, "3 steps after warm-up"),
        (data_parallel(), {"absent": [1, 3]}, "Nothing was recorded of ranks 1, 3"),
        (Simulation().work("load", "input", 9).work("train", "compute", 9), {}, "No collectives"),
    ],
)
def test_too_little_evidence_is_never_healthy(verdict_of, job, options, reason):
    verdict = verdict_of(job, **options)
    assert (verdict.status, verdict.findings) == ("unknown", [])
    assert reason in verdict.reason
