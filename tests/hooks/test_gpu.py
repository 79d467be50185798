"""Jobs on GPUs, simulated and real, from the hooks to the verdict."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from statistics import median

import pytest

import paceline
from paceline import recorder
from paceline.journal import Exit, Start
from support import ROOT, cli, needs, python
from support.jobs import TORCHRUN, journal
from support.journals import events, recording

pytestmark = needs("torch")

SCRIPTS = Path(__file__).with_name("scripts")
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1"}

# The hosts run ahead where the layout allows, so that a busy machine changes no device's times.
SLOW_GPU = {"steps": 10, "work_ms": 120, "site": "device", "rank": 1, "ms": 120, "syncs": False}
LAYOUTS = ("DDP", "FSDP2", "Megatron", "Megatron, recomputing", "ZeRO-2", "ZeRO-3", "graph")
WHOLE_GRAPH = SLOW_GPU | {"layout": "graph with collectives"}
PLANS = {
    **{layout: SLOW_GPU | {"layout": layout} for layout in LAYOUTS},
    "graph with collectives": WHOLE_GRAPH | {"syncs": True},
    "tensor": SLOW_GPU | {"layout": "tensor", "work_ms": 240, "ms": 240, "steps": 8},
    "generic graph": SLOW_GPU | {"layout": "graph", "generic": True},
    "unread graph": WHOLE_GRAPH | {"steps": 12},
    "zero bubble": SLOW_GPU | {"layout": "zero bubble", "ms": 360},
    "slow loader": SLOW_GPU | {"layout": "FSDP2", "site": "input", "syncs": True},
    "hidden loader": SLOW_GPU | {"layout": "DDP", "site": "input", "ms": 20},
    "slow host": SLOW_GPU | {"layout": "DDP", "site": "host", "ms": 300, "syncs": True},
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """By plan, the folder of its journals."""
    folder = tmp_path_factory.mktemp("gpu")
    command = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command += [SCRIPTS / "gpu_layouts.py", folder, *map(json.dumps, PLANS.values())]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert "paceline:" not in done.stderr
    names = [*PLANS, "dead GPU"]
    return {name: folder / f"{number}/journals/attempt0" for number, name in enumerate(names)}


def diagnose(folder):
    return paceline.diagnosis.diagnose(paceline.profile.load(folder))


def on_device(folder, name=None):
    return [event for event in events(folder, name=name) if event.line == "device"]


def median_ms(spans):
    return median(span.end - span.start for span in spans) / 1e6


@pytest.mark.parametrize("layout", [*LAYOUTS, "graph with collectives", "generic graph", "tensor"])
def test_a_slow_gpu_is_found(recorded, layout):
    first = diagnose(recorded[layout]).findings[0]
    assert (first.kind, first.ranks, first.cause) == ("straggler", [1], "compute")
    assert "waits for its host" not in first.evidence


def test_calls_that_shortcuts_record_are_timed_too(recorded):
    host, device = (
        [e.stats for e in events(recorded["tensor"] / "rank0", name="all_reduce") if e.line == line]
        for line in ("main", "device")
    )
    assert sum("source" not in stats for stats in host) > 200
    assert len(device) > 200
    assert all(stats in host for stats in device)


def test_times_are_the_devices(recorded):
    folder = recorded["DDP"]
    assert median_ms(on_device(folder / "rank0", "forward")) == pytest.approx(40, abs=1)
    assert median_ms(on_device(folder / "rank0", "DDP gradients")) == pytest.approx(120, abs=1)
    assert median_ms(on_device(folder / "rank1", "DDP gradients")) < 1
    assert diagnose(folder).findings[0].cost == pytest.approx(0.5, abs=0.02)
    assert "only on a simulator" in str(diagnose(folder).warnings)


def test_clocks_agree_although_the_hosts_run_far_ahead(recorded):
    waits = [on_device(recorded["DDP"] / rank, "DDP gradients") for rank in ("rank0", "rank1")]
    assert median(abs(one.end - other.end) for one, other in zip(*waits, strict=True)) < 1e6


def test_a_collective_is_timed_on_its_own_stream(recorded):
    calls = [e for e in on_device(recorded["ZeRO-3"] / "rank0", "all_reduce") if "bytes" in e.stats]
    assert all(call.start == call.end and call.stats["async"] for call in calls)
    assert max(call.stats["stream_ns"] for call in calls) > 40e6


def test_every_stage_of_a_pipeline_is_timed_on_its_device(recorded):
    for rank in ("rank0", "rank1"):
        assert len(on_device(recorded["zero bubble"] / rank, "step")) == 9
    first = diagnose(recorded["zero bubble"]).findings[0]
    assert (first.ranks, first.cause) == ([1], "compute")


def test_autograds_thread_never_becomes_the_stepping_one(recorded):
    found = events(recorded["Megatron, recomputing"] / "rank0")
    timed = ("backward", "all_reduce", "step")
    assert {event.line for event in found if event.name in timed} == {"main", "device"}


def test_a_slow_loaders_victims_are_not_blamed(recorded):
    first = diagnose(recorded["slow loader"]).findings[0]
    assert (first.ranks, first.cause) == ([1], "input")


def test_loading_that_overlaps_the_gpus_work_costs_nothing(recorded):
    assert median_ms(on_device(recorded["hidden loader"] / "rank1", "DataLoader")) < 1


def test_an_idle_gpu_is_not_called_slow(recorded):
    first = diagnose(recorded["slow host"]).findings[0]
    assert (first.ranks, first.span) == ([1], "forward")
    assert "GPU of rank 1 waits for its host" in first.evidence


def test_a_graph_that_hides_its_waits_is_not_healthy(recorded):
    verdict = diagnose(recorded["unread graph"])
    assert verdict.status == "unknown"
    assert "CUDA graph hides the waits" in str([verdict.reason, *verdict.warnings])


def test_old_device_steps_keep_their_totals(recorded, tmp_path):
    folder = shutil.copytree(recorded["DDP"], tmp_path / "journals/attempt0")
    for spans in folder.glob("*/*.spans"):
        spans.unlink()
    first = diagnose(folder).findings[0]
    assert (first.ranks, first.cost) == ([1], pytest.approx(0.5, abs=0.02))


def test_a_devices_times_are_never_compared_with_a_hosts(recorded, tmp_path):
    folder = shutil.copytree(recorded["DDP"] / "rank0", tmp_path / "journals/attempt0/rank0").parent
    with recording(folder / "rank1"):
        recorder.note(Start.here(1, 2, os.getpid()))
        for _ in range(10):
            paceline.step()
        recorder.note(Exit(0))
    verdict = diagnose(folder)
    assert "compute" not in [finding.cause for finding in verdict.findings]
    assert "No GPU was timed on rank 1" in str([verdict.reason, *verdict.warnings])


def test_a_standstill_shows_how_far_each_device_got(recorded):
    last = [events(recorded["dead GPU"] / f"rank{r}", name="queued")[-1].stats for r in (0, 1)]
    behind = [
        (each["entered"] - each["reached"], each["entered"] - each["completed"]) for each in last
    ]
    assert behind == [(0, 1), (1, 1)]


@pytest.mark.gpu
def test_a_real_gpu_is_timed_without_being_waited_for(tmp_path):
    has_gpu = "import torch; print(torch.cuda.is_available())"
    if not shutil.which("nvidia-smi") or python(has_gpu) != "True\n":
        pytest.skip("PyTorch has no GPU")
    cli("run", "-o", tmp_path, SCRIPTS / "real_gpu.py", timeout=280)
    folder = journal(tmp_path, 0)
    on_gpu = median_ms(on_device(folder, "backward"))
    assert on_gpu > 25
    assert median_ms(e for e in events(folder, name="backward") if e.line == "main") < on_gpu / 2
    assert any("stream_ns" in event.stats for event in on_device(folder, "all_reduce"))
    assert any(event.stats["seq"] > 2**32 for event in on_device(folder, "all_reduce"))
    assert events(folder, name="gpu_health")[0].stats["max_clock_mhz"] > 0
    assert not [note for note in events(folder, name="notice") if "failed" in note.stats["text"]]
