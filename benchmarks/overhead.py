"""What recording adds to a 30 ms step: `paceline run` against `torchrun`, in alternating runs.

The job is DDP over gloo with a DataLoader and an optimizer. A sleep stands for the device's time,
so ranks do not compete for cores, and all of the hooks' time lengthens the step.

Two runs can differ by more than the overhead. So a last run takes the hooks off and puts them on
again every few steps, and compares neighbouring blocks of steps.

A second job has 2,000 collectives in each step, and sleeps between them for a second in all. It has
one rank over gloo, and compares the time outside the sleeps, whose noise would hide the hooks.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np

RANKS = 2
SCRIPT = """
import json, pathlib, sys, time
import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))))
optimizer = torch.optim.SGD(model.parameters(), 0.001)
blocks = []
for block in range(int(sys.argv[1])):
    if "--toggle" in sys.argv:
        from paceline.hooks import attach, detach
        attach() if block % 2 else detach()
    ends = []
    for batch in torch.utils.data.DataLoader(torch.randn(8 * 12, 32), batch_size=8):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        time.sleep(0.028)
        loss.backward()
        optimizer.step()
        ends.append((now := time.perf_counter(), now, time.thread_time()))
    blocks.append(ends[1:])
if distributed.get_rank() == 0:
    pathlib.Path("blocks.json").write_text(json.dumps(blocks))
time.sleep(0.2)  # gloo's thread aborts a process that exits while it frees the last tensor.
distributed.destroy_process_group()
"""
MANY_COLLECTIVES = """
import json, pathlib, sys, time
import paceline, torch
from paceline.hooks import attach, detach
from torch import distributed

distributed.init_process_group("gloo")
x, ops = torch.ones(4), torch.ops._c10d_functional
call = {
    "all_reduce": lambda: distributed.all_reduce(x),
    "functional": lambda: ops.wait_tensor.default(ops.all_reduce_.default(x, "sum", "0")),
    "broadcast": lambda: distributed.broadcast(x, 0),
    "scatter": lambda: distributed.scatter(x, [x]),  # It has no shortcut.
}[sys.argv[2]]

def step(calls):
    begin, cpu, slept = time.perf_counter(), time.thread_time(), 0
    for _ in range(calls):
        call()
        slept -= time.perf_counter()
        time.sleep(0.00037)
        slept += time.perf_counter()
    paceline.step()
    took = time.perf_counter() - begin
    return [(0, 0, 0), (took, took - slept, time.thread_time() - cpu)]

blocks = []
for block in range(int(sys.argv[1])):
    attach() if block % 2 else detach()
    for _ in range(2):  # The hooks take two steps to find that a job has many calls.
        step(50)
    blocks.append(step(2000))
pathlib.Path("blocks.json").write_text(json.dumps(blocks))
time.sleep(0.2)  # gloo's thread aborts a process that exits while it frees the last tensor.
distributed.destroy_process_group()
"""
WARM_UP = 2  # Blocks.
LAUNCHERS = {
    "torchrun": f"torch.distributed.run --nproc-per-node {RANKS} --master-addr 127.0.0.1 "
    "--master-port 29731",
    "paceline run": f"paceline run -n {RANKS}",
}


def run(launcher, blocks, *flags, code=SCRIPT):
    """Return [block, step, clock]: milliseconds of the step, of its compared part, and of CPU."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(code)
        script = ["train.py", str(WARM_UP + blocks), *flags]
        command = [sys.executable, "-m", *launcher.split(), *script]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        ends = json.loads(Path(folder, "blocks.json").read_text())[WARM_UP:]
        return np.diff(ends, axis=1) * 1000


def against_torchrun(rounds, blocks):
    medians = {launcher: [] for launcher in LAUNCHERS}
    for _ in range(rounds):
        for launcher, found in medians.items():
            found.append(np.median(run(LAUNCHERS[launcher], blocks)[..., 0]))
    theirs, ours = medians.values()
    cells = [f"{min(side):.2f} ms (worst run {max(side):.2f})" for side in (theirs, ours)]
    return "DDP: against torchrun", *cells, f"{min(ours) / min(theirs) - 1:.2%}", ""


def within_one_run(label, blocks):
    medians = np.median(blocks, axis=1)
    off, on = medians[::2], medians[1::2]
    step, (_, added, cpu) = np.median(off[:, 0]), np.median(on - off, axis=0)
    cells = [f"{step:.2f} ms", f"{added:+.2f} ms", f"{added / step:.2%}", f"{cpu:+.2f} ms"]
    return f"{label}: hooks off and on", *cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--blocks", type=int, default=30, help="of ten steps, in each run")
    options = parser.parse_args()
    print(harness.machine())
    harness.print_table(
        ["median step", "without", "with", "overhead", "CPU time"],
        [
            against_torchrun(options.rounds, options.blocks),
            within_one_run("DDP", run(LAUNCHERS["paceline run"], 6 * options.blocks, "--toggle")),
            *(
                within_one_run(
                    f"2,000 of {call}", run("paceline run", 40, call, code=MANY_COLLECTIVES)
                )
                for call in ("all_reduce", "functional", "broadcast", "scatter")
            ),
        ],
    )
