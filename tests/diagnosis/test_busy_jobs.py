"""Real jobs with enough collectives in a step for the hooks' shortcuts."""

import pytest

from support import cli, needs
from support.jobs import script, verdict

pytestmark = needs("torch")

JOB = """
    import sys, time, torch, torch.distributed as dist

    class Reduced(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            dist.all_reduce(x := x.clone())
            return x

        @staticmethod
        def backward(context, x):
            if not strikes("skips"):
                dist.all_reduce(x := x.clone())
            return x

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return Reduced.apply(super().forward(x))

    def strikes(fault):
        return fault in sys.argv and step == 6 and dist.get_rank() == 1

    dist.init_process_group("gloo")
    bound_early = dist.group.WORLD.allreduce
    own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    layers = torch.nn.Sequential(*(Layer(4, 4) for _ in range(1 if "alone" in sys.argv else 20)))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(20):
        for _ in range(40 * ("alone" in sys.argv) * dist.get_rank()):
            dist.all_reduce(torch.ones(1), group=own)
        if step == 4 and "bypass" in sys.argv:
            bound_early([torch.ones(9)]).wait()  # Only a kernel can see it.
        time.sleep(1000 if strikes("stuck") else 0.3 * ("slow" in sys.argv) * dist.get_rank())
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()
"""


def run(folder, *words):
    job = script(folder, JOB)
    cli("run", "-n", 2, "--hang-timeout", 5, "-o", folder, job, *words, status=None)
    return verdict(folder)


@pytest.mark.parametrize(
    "words", [[], ["bypass"], ["alone", "bypass"]], ids=["plain", "all miss a call", "one does"]
)
def test_a_slow_rank_is_named(tmp_path, words):
    first = run(tmp_path, "slow", *words)["findings"][0]
    assert (first["kind"], first["ranks"]) == ("straggler", [1])


@pytest.mark.parametrize("words", [[], ["alone", "bypass"]], ids=["plain", "one misses a call"])
def test_a_stuck_rank_is_named(tmp_path, words):
    first = run(tmp_path, "stuck", *words)["findings"][0]
    assert (first["ranks"], first["reason"]) == ([1], "stuck")


def test_a_call_that_only_some_members_miss_rules_out_health(tmp_path):
    found = run(tmp_path, "alone", "bypass")
    assert found["status"] != "healthy"
    assert "world counted" in f"{found['reason']} {found['warnings']}"


def test_a_call_that_meets_a_bucket_is_a_mismatch(tmp_path):
    assert run(tmp_path, "skips")["findings"][0]["reason"] == "shapes"
