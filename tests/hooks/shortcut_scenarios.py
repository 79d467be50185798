"""Jobs with many collectives in a step, for three ranks. See `support.ranks`.

Rank 0 is the oracle: it never takes a shortcut, and sees every call in the dispatcher.
"""

import gc
import hashlib
import math
import os
import sys
import threading
import traceback
import warnings
import weakref
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import paceline
from paceline.hooks.torch import _shortcuts

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS, LAYERS = 6, 20
OPERATORS = (
    "c10d::allreduce_",
    "c10d::_allgather_base_",
    "c10d::alltoall_base_",
    "c10d::broadcast_",
    "_c10d_functional::wait_tensor",
)

if RANK == 0:
    _shortcuts._MIN_CALLS = math.inf
_store = dist.FileStore(sys.argv[2] + "/store", WORLD_SIZE)
dist.init_process_group(
    "gloo", store=_store, rank=RANK, world_size=WORLD_SIZE, timeout=timedelta(seconds=90)
)
_early_method = dist.ProcessGroup.allreduce
# PyTorch 2.9 has other names for these.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _functional(name):
    return vars(functional).get(f"{name}_single") or vars(functional)[f"{name}_tensor"]


def _finish():
    dist.destroy_process_group()


def _steps(count=STEPS):
    """Mark the steps, and record which operators have no kernel at the end of each."""
    for step in range(count):
        yield step
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        out = [op.partition("::")[2] for op in OPERATORS if not has_kernel(op, "BackendSelect")]
        with paceline.span("kernels", stats={"out": " ".join(out) or "none"}):
            paceline.step()


def _digest(tensors):
    tensors = [t.to_local() if hasattr(t, "to_local") else t for t in tensors]
    return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()


def _many(group=None, count=40):
    x = torch.full((2,), RANK + 1.0)
    for _ in range(count):
        dist.all_reduce(x, dist.ReduceOp.MAX, group)
    return x


def _layers(make):
    torch.manual_seed(0)
    return nn.Sequential(*(make() for _ in range(LAYERS)))


def _train(model, run=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in _steps():
        optimizer.zero_grad()
        (run or model)(torch.full((4, 6), step + 1.0)).sum().backward()
        optimizer.step()
    return _digest(model.parameters())


def methods(folder):
    seen, pair = [], dist.new_group([0, 2])
    for step in _steps():
        for size in range(20):  # More shapes than a shortcut remembers, and an empty one.
            x = torch.full((3, size), RANK + step + 1, dtype=(torch.float32, torch.int64)[size % 2])
            dist.all_reduce(x)
            work = dist.all_reduce(again := x.clone(), async_op=True)
            _all_gather(gathered := x.new_empty(9, size), x)
            work.wait()
            work.wait()
            seen += [again, gathered]
        for turn in range(10):
            dist.broadcast(told := torch.full((2,), RANK), turn % 3)
            dist.reduce(torch.ones(2), turn % 3, async_op=True).wait()
            each = list(torch.empty(3, 2, dtype=told.dtype))
            dist.all_gather(each, told + RANK, async_op=True).wait()
            seen += each
            _reduce_scatter(part := torch.empty(1), torch.ones(3))
            dist.all_to_all_single(mixed := torch.empty(3), torch.full((3,), RANK * 1.0))
            seen += [part, mixed]
        if RANK != 1:
            seen.append(_many(pair))
            for root in (0, 2, 2):
                dist.broadcast(torch.ones(1), root, pair)
    return _digest(seen)


def unusual_arguments(folder):
    world, seen = dist.group.WORLD, []
    for _ in _steps():
        x, parameter = _many(), nn.Parameter(torch.ones(2), requires_grad=False)
        dist.all_reduce(parameter)
        for matrix in (torch.eye(2), sparse := torch.eye(2).to_sparse()):
            dist.all_reduce(matrix, async_op=True).wait()
        with suppress(TypeError):
            if RANK:
                world.allreduce([x], "sum")
        with suppress(NotImplementedError):  # As in PyTorch 2.9.
            dist.all_reduce(torch.ones(2, device="meta"), async_op=True)
        world.allreduce([x]).wait()
        world.allreduce((x,), dist.AllreduceOptions()).wait()
        world.broadcast(x, 1).wait()
        world.allreduce(x, dist.ReduceOp.MIN).wait()
        world.allreduce([x], opts=dist.AllreduceOptions()).wait()
        with torch.device("cpu"), torch.inference_mode():
            seen += [_many(count=3)]
        with dist._coalescing_manager():
            dist.all_reduce(x)
            dist.all_reduce(parameter)
        seen += [x, parameter, sparse.to_dense()]
    return _digest(seen)


def failing_calls(folder):
    for _ in _steps():
        for size in [6] * 40 + [5]:
            try:
                _all_gather(torch.empty(size), torch.ones(2))
            except RuntimeError as error:
                frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        for group in (None, "unknown"):
            with suppress(RuntimeError, TypeError):
                torch.ops._c10d_functional.all_reduce(torch.ones(1), "sum", group)
    return frames


def functional_calls(folder):
    world, seen = dist.group.WORLD, []
    for _ in _steps():
        x = torch.full((3,), RANK + 1.0)
        for _ in range(10):  # Each takes the result of the one before, unwaited.
            x = functional.all_reduce(x, "max", world)
            x = _functional("all_gather")(x, 0, world)
            x = _functional("reduce_scatter")(x, "max", 0, world)
            x = functional.all_to_all_single(x, None, None, world)
        x = functional.broadcast(functional.broadcast(x, 1, world) + 0, 2, world) + 0
        with torch.device("cpu"):
            x = functional.all_reduce(x, "sum", world) + 1
        seen += [each + 1 for each in functional.all_reduce_coalesced([x, 2 * x], "sum", world)]
    return _digest(seen)


def uneven_all_to_all(folder):
    sent, received = [1 + abs(RANK - 1)] * 3, [2, 1, 2]
    for _ in _steps():
        for _ in range(40):
            x = torch.ones(sum(sent), 2, 3)
            x = functional.all_to_all_single(x, received, sent, dist.group.WORLD) + 1
    return x.shape


def _tensor_parallel():
    model = _layers(lambda: nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)))
    plan = {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (WORLD_SIZE,)), plan)


def tensor_parallel(folder):
    return _train(_tensor_parallel())


def selective_checkpointing(folder):
    """A mode keeps each collective's result, and gives it back in place of the repeated call."""
    model, kept = _tensor_parallel(), [torch.ops._c10d_functional.all_reduce.default]

    def contexts():
        return checkpoint.create_selective_checkpoint_contexts(kept, True)

    return _train(
        model, lambda x: checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=contexts)
    )


def fsdp(folder):
    model, mesh = _layers(lambda: nn.Linear(6, 6)), init_device_mesh("cpu", (WORLD_SIZE,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return _train(model)


def fsdp1(folder):
    options = {"auto_wrap_policy": ModuleWrapPolicy([nn.Linear]), "device_id": torch.device("cpu")}
    return _train(FullyShardedDataParallel(_layers(lambda: nn.Linear(6, 6)), **options))


def compiled(folder):
    """It is compiled again, and has a graph break at a wait, after the shortcuts have come."""

    def function(x):
        for _ in range(8):
            x = functional.all_reduce(x.sin(), "max", dist.group.WORLD)
        dist.all_reduce(x := x + 1, async_op=True).wait()
        return x + 1

    torch.compiler.reset()
    counters.clear()
    run = torch.compile(function, backend="aot_eager", dynamic=False)
    seen = [run(torch.ones(2 + (step > 3))) for step in _steps() for _ in range(5)]
    warnings.warn(f"{sum(counters['graph_break'].values())} graph breaks", stacklevel=1)
    return _digest(seen), counters["stats"]["unique_graphs"]


class _Reduced(torch.autograd.Function):
    """It reduces in both passes, in DDP's own group, as `SyncBatchNorm` does."""

    @staticmethod
    def forward(context, x):
        dist.all_reduce(x := x.clone(), dist.ReduceOp.MAX)
        return x

    backward = forward


class _Synced(nn.Linear):
    def forward(self, x):
        return _Reduced.apply(super().forward(x))


def _synced_ddp(**options):
    return DDP(_layers(lambda: _Synced(6, 6)), bucket_cap_mb=0.0005, **options)


def ddp(folder):
    return _train(_synced_ddp())


def ddp_with_unused_parameters(folder):
    return _train(_synced_ddp(find_unused_parameters=True))


def ddp_with_a_comm_hook(folder):
    model, state = DDP(_layers(lambda: nn.Linear(6, 6))), powerSGD_hook.PowerSGDState(None, 1, 2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return _train(model, lambda x: model(x) * _many().sum())


def ddp_made_late(folder):
    for _ in _steps(3):
        for _ in range(10):
            dist.broadcast(_many(count=4), 0)
    model = DDP(_layers(lambda: nn.Linear(6, 6)), bucket_cap_mb=0.0005)
    with model.join():
        for _ in range(2 if RANK == 1 else 4):
            model(torch.ones(4, 6)).sum().backward()
    return _many().tolist()


def caller_from_nowhere(folder):
    """Once the kernel is out, a call passes by the entry point, as one from C++ does."""
    for step in _steps():
        x = _many()
        if step == 3:
            _early_method(dist.group.WORLD, [x]).wait()
            _many(count=1)
    return x.tolist()


def missed_in_a_new_group(folder):
    for step in _steps():
        x = _many()
        if step == 3:
            _early_method(group := dist.new_group(), [x]).wait()
            _many(group)


def scripted(folder):
    def function(x):
        return torch.ops._c10d_functional.all_reduce(x, "max", "0")

    for _ in _steps():
        _many()
    return "all_reduce" in torch.jit.script(function).code


def mode_for_one_step(folder):
    for step in _steps():
        _many()
        if step == 2:
            with FlopCounterMode(display=False):
                _many()


def other_thread(folder):
    own = dist.new_group()
    for _ in _steps():
        (thread := threading.Thread(target=_many, args=(own,))).start()
        _many()
        thread.join()


def short_lived_groups(folder):
    alive = []
    for _ in _steps():
        _many(group := dist.new_group())
        dist.destroy_process_group(group)
        group = weakref.ref(group)
        gc.collect()
        alive.append(group() is not None)
    return alive


def unwaited_results(folder):
    for _ in _steps():
        x = _many()
        dist.all_reduce(x, async_op=True).get_future().wait()
        dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([x]).wait()
