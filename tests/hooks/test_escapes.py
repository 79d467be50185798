"""Errors that a script catches, and loaders that run out, which may explain a later hang."""

import pytest

from support import ROOT, needs, python
from support.journals import events

SCRIPT = """
import contextlib, pathlib, sys
from support.ranks import observed

with observed(pathlib.Path(sys.argv[1])):
    import torch

    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/store", None, 1, 0)
    model, x = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)), torch.ones(3, 2)
    for fails in (
        lambda: model(torch.ones(5)),
        lambda: model(x)[:0].backward(),
        lambda: torch.autograd.grad(x.sum(), model.module.weight),
    ):
        with contextlib.suppress(RuntimeError):
            fails()
            sys.exit("it did not fail")
    list(torch.utils.data.DataLoader(range(3)))
"""


@pytest.mark.slow
@needs("torch")
def test_each_is_noted_once_but_not_a_gradient_that_trains_nothing(tmp_path):
    python(SCRIPT, tmp_path, cwd=ROOT / "tests")
    assert [e.stats["span"] for e in events(tmp_path, name="escaped")] == ["forward", "backward"]
    assert [e.stats["batches"] for e in events(tmp_path, name="exhausted")] == [3]
