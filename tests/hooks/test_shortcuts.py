from pathlib import Path

import pytest

from paceline.journal import Missed, Uncounted, UnseenWaits, Via, decode
from support import needs, ranks

pytestmark = needs("torch")

SCENARIOS = Path(__file__).with_name("shortcut_scenarios.py")
NAMES = ranks.names(SCENARIOS)
ORACLE, OTHER = 0, 2
WITH_UNSEEN_CALLS = {"caller_from_nowhere", "missed_in_a_new_group", "unwaited_results"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return ranks.launch(SCENARIOS, tmp_path_factory.mktemp("job"), 3)


def recorded(outcome, rank):
    """Return, by group and number, all that the rank's spans say but their times and lines."""
    return {
        key: [(s.name, {k: v for k, v in s.stats.items() if k != "source"}) for s in spans[rank]]
        for key, spans in outcome.collectives().items()
        if rank in spans and spans[rank][0].name != "scatter"  # Only its root has an input.
    }


def missed(outcome):
    return [[decode("missed", e.stats) for e in outcome.spans("missed", r)] for r in outcome.ranks]


def taken_out(outcome, rank=OTHER):
    return [span.stats["out"] for span in outcome.spans("kernels", rank)]


@pytest.mark.parametrize("name", NAMES)
def test_the_script_cannot_tell(job, name):
    job[name].check_unchanged()


@pytest.mark.parametrize("name", sorted({*NAMES} - WITH_UNSEEN_CALLS))
def test_shortcuts_record_what_the_dispatcher_does(job, name):
    expected = recorded(job[name], ORACLE)
    assert len(expected) > 150
    assert recorded(job[name], OTHER) == expected
    assert job[name].unseen(OTHER) == missed(job[name])[OTHER] == []


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("methods", "allreduce_ _allgather_base_ alltoall_base_ broadcast_ wait_tensor"),
        ("functional_calls", "allreduce_ wait_tensor"),
        ("uneven_all_to_all", "alltoall_base_ wait_tensor"),
        ("tensor_parallel", "allreduce_ wait_tensor"),
        ("selective_checkpointing", "allreduce_ wait_tensor"),
        ("compiled", "allreduce_ wait_tensor"),
        ("fsdp", "_allgather_base_ wait_tensor"),
        ("ddp", "allreduce_ wait_tensor"),
        ("mode_for_one_step", "allreduce_ wait_tensor"),
    ],
)
def test_kernels_with_no_other_caller_are_taken_out(job, name, operators):
    assert set(taken_out(job[name], ORACLE)) == {"none"}
    assert set(taken_out(job[name])[-1].split()) >= set(operators.split())


def test_a_kernel_that_another_thread_uses_stays(job):
    assert taken_out(job["other_thread"])[-1] == "wait_tensor"


def test_a_call_that_passes_by_is_noted_and_brings_the_kernels_back_for_good(job):
    outcome = job["caller_from_nowhere"]
    assert taken_out(outcome)[2:] == ["allreduce_ wait_tensor"] * 2 + ["none"] * 2
    assert missed(outcome) == [[], *[[Missed("world", 41, 42, step=3)]] * 2]
    assert recorded(outcome, 1) == recorded(outcome, 2)


def test_so_is_the_first_call_in_a_new_group(job):
    (note,) = missed(job["missed_in_a_new_group"])[OTHER]
    assert (note.ours, note.theirs) == (40, 41)


def test_what_goes_unseen_is_still_noted(job):
    for rank in (ORACLE, OTHER):
        assert set(job["unwaited_results"].unseen(rank)) == {
            Uncounted("world", ours=41, theirs=42),
            UnseenWaits("world", Via.FUTURE),
        }
    assert recorded(job["unwaited_results"], OTHER) == recorded(job["unwaited_results"], ORACLE)


def test_the_same_steps_have_every_calls_line_on_all_ranks(job):
    for rank, usually in ((ORACLE, 16), (OTHER, 1)):
        calls = job["caller_from_nowhere"].calls("all_reduce", rank)
        by_step = [sum("source" in call.stats for call in calls[i : i + 40]) for i in (0, 40, 80)]
        assert by_step == [16, 40, usually]
