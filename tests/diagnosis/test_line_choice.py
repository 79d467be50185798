"""Which line is named, given samples that are laid over a simulated job."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from paceline import diagnosis, journal, profile
from paceline.analysis import analyze
from paceline.analysis.detect._lines import _compare
from paceline.analysis.detect._stacks import Tally
from paceline.analysis.read import read_job
from paceline.report._page import render
from paceline.report._wording import verdict_of as verdict_from
from support.simulation import Simulation, data_parallel

MARKUP = '"><img src=x onerror=alert(1)>'


def slow_forward():
    job = data_parallel(2, 20)
    job["forward"][1] += 20
    return job


def sampled(folder, functions, every_ms=1.0):
    """Rank 1's forward pass is 20 ms longer, and its samples there take turns in `functions`."""
    job = slow_forward()
    recorded = read_job(profile.load(job.write(folder / "bare")))
    end = max(rank.steps.end[-1] for rank in recorded.ranks)
    strings = ["train.py", "main", *functions]
    # The loop has a line in each span, and the first of them calls the functions.
    loop = [(10 + name, 0, 0, 1, 0) for name in range(len(recorded.names))]
    forward = recorded.names.index("forward")
    callees = [(100 * at, forward + 1, 0, at, 0) for at in range(2, len(strings))]
    for rank in recorded.ranks:
        turns = itertools.cycle(range(len(loop) + 1, len(loop) + len(callees) + 1))
        segments, rows = rank.spans.segments(), []
        for time in np.arange(segments.edges[0] + 0.1, segments.edges[-1], every_ms):
            at = np.searchsorted(segments.edges, time) - 1
            extra = segments.name[at] == forward and time - segments.edges[at] > 9
            node = next(turns) if extra else segments.name[at] + 1
            rows.append((1000 * (end - time), 1000 * every_ms, node, journal.STEPPING_THREAD))
        nodes = np.array([*loop, *callees], journal.NODE_COLUMNS).tobytes()
        table = np.array(rows, journal.SAMPLE_COLUMNS).tobytes()
        job.note(
            rank.number, "samples", 0, strings_json=json.dumps(strings), nodes=nodes, rows=table
        )
    return analyze(profile.load(job.write(folder / "sampled")))


def named(analysis):
    (finding,) = analysis.speed.findings
    return finding.line and finding.line.frame.function


def test_a_function_that_holds_most_of_the_loss_is_named(tmp_path):
    assert named(sampled(tmp_path, ["resample"])) == "resample"


def test_a_loss_that_is_spread_over_functions_names_only_their_caller(tmp_path):
    assert named(sampled(tmp_path, ["a", "b", "c"])) == "main"


def test_a_caller_is_not_named_for_lying_deeper_elsewhere():
    def stack(*functions):
        return tuple(journal.Frame("train.py", 1, function) for function in functions)

    slow, usual = Tally(), Tally()
    slow.add(stack("main", "forward", "resample"), 20, 100)
    for tally in (slow, usual):
        tally.add(stack("main", "loss", "features", "forward"), 10, 50)
    assert _compare(slow, usual, 0.5).frame.function == "resample"


def test_a_few_samples_name_nothing(tmp_path):
    assert named(sampled(tmp_path, ["resample"], every_ms=170)) is None


@pytest.mark.parametrize("growth", [50, 60, 70])
def test_a_function_that_grows_is_one_finding(tmp_path, growth):
    job = Simulation(ranks=1, steps=70).work("", "compute", 0)
    job.work("forward", "compute", 25).work("backward", "compute", 30)
    job[""][:] += np.linspace(1, growth, 70)
    ends = job.run().ravel()
    times = np.arange(0.1, ends[-1], 2)
    stages = np.searchsorted(ends, times) % 3
    rows = [(1000 * (ends[-1] - t), 2000, 1 + s, 0) for t, s in zip(times, stages, strict=True)]
    nodes = np.array([(10 * at, 0, 0, at, 0) for at in (1, 2, 3)], journal.NODE_COLUMNS).tobytes()
    strings = json.dumps(["train.py", "summarise", "predict", "learn"])
    table = np.array(rows, journal.SAMPLE_COLUMNS).tobytes()
    job.note(0, "samples", 0, strings_json=strings, nodes=nodes, rows=table)
    analysis = analyze(profile.load(job.write(tmp_path)))
    assert (named(analysis), analysis.speed.findings[0].kind) == ("summarise", "slowdown")


@pytest.mark.parametrize(
    ("peers_busy", "expected"), [(10, ("bottleneck", [0, 1])), (5, ("straggler", [1]))]
)
def test_a_rank_is_not_blamed_for_input_if_its_peers_workers_never_rest(
    tmp_path, peers_busy, expected
):
    job = data_parallel(2, 40)
    job["load"][1] += 10
    end = job.run().max()
    strings = json.dumps(["train.py", "decode", "/usr/lib/python3.11/selectors.py", "select"])
    nodes = np.array([(10, 0, 0, 1, 0), (20, 0, 2, 3, 0)], journal.NODE_COLUMNS).tobytes()
    for rank, tenths in enumerate([peers_busy, 10]):
        rows = []
        for tick, time in enumerate(np.arange(0.1, end, 2)):
            worker = (1 if tick % 10 < tenths else 2, journal.FIRST_WORKER)
            rows += [(1000 * (end - time), 2000, *at) for at in [(2, 0), worker]]
        table = np.array(rows, journal.SAMPLE_COLUMNS).tobytes()
        job.note(rank, "samples", 0, strings_json=strings, nodes=nodes, rows=table)
    (finding,) = analyze(profile.load(job.write(tmp_path))).speed.findings
    assert (finding.kind, finding.ranks) == expected
    assert finding.line.frame.function == "decode"


def test_a_functions_name_stays_text_in_the_flame_graph(tmp_path):
    analysis = sampled(tmp_path, [MARKUP])
    page = render(verdict_from(analysis), analysis)
    assert 'class="named"' in page
    assert MARKUP not in page


@settings(max_examples=20)
@given(nodes=st.binary(max_size=60), rows=st.binary(max_size=60), run=st.integers(-1, 2**70))
def test_malformed_samples_and_batches_cost_only_the_line(tmp_path_factory, nodes, rows, run):
    job = slow_forward()
    for rank in range(2):
        in_a_step = np.array([(40_000, 0, 1, 0), (50_000, 7, 9, 5)], journal.SAMPLE_COLUMNS)
        table = in_a_step.tobytes() + rows
        job.note(rank, "samples", 0, strings_json='["a"]', nodes=nodes, rows=table)
        job.note(rank, "batches", 0, runs_json=json.dumps([[0, run, run, 0, run, "x"]]))
    verdict = diagnosis.diagnose(profile.load(job.write(tmp_path_factory.mktemp("job"))))
    assert [(finding.ranks, finding.stack) for finding in verdict.findings] == [([1], None)]
