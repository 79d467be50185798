"""PyTorch jobs on the simulated GPU, which know nothing of paceline.

The one argument is a `Plan` as JSON. DDP, FSDP2 and the pipelines are PyTorch's own. The other
layouts make the calls that Megatron, DeepSpeed and users of CUDA graphs make.
"""

import json
import sys
import time
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from support import gpu
from support.old_torch import mend_pipelines

WIDTH, BATCH, LAYERS, MICROBATCHES = 8, 8, 3, 4


@dataclass
class Plan:
    layout: str
    steps: int = 16
    work_ms: float = 150
    """The device's, in a step."""
    site: str | None = None
    """Of the fault: `device`, `input`, or `host`, which is within the forward pass."""
    rank: int = 0
    ms: float = 0
    syncs: bool = True
    """Whether each step ends with `loss.item()`. If not, the host runs ahead."""
    generic: bool = False
    """Whether a graph is `torch.accelerator`'s, where there is one."""

    def __str__(self):
        return json.dumps(asdict(self))


plan = None


def planted_s(site):
    return plan.ms / 1000 if (plan.site, plan.rank) == (site, dist.get_rank()) else 0


class Samples(Dataset):
    def __len__(self):
        return plan.steps

    def __getitem__(self, index):
        time.sleep(planted_s("input"))
        return torch.ones(BATCH, WIDTH)


class Layer(nn.Linear):
    def __init__(self, share=1 / LAYERS):
        super().__init__(WIDTH, WIDTH)
        self.share = share

    def forward(self, x):
        share = self.share * len(x) / BATCH
        seconds = (plan.work_ms / 1000 + planted_s("device")) * share
        y = gpu.Compute.apply(super().forward(x), seconds / 3)
        if delay := planted_s("host"):
            time.sleep(delay * share)
        return y


def layers():
    return nn.Sequential(*(Layer() for _ in range(LAYERS)))


def trainer(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def train_step(batch):
        model(batch).sum().backward()
        optimizer.step()

    return train_step


def fsdp(**dimensions):
    from torch.distributed.fsdp import fully_shard

    model, over = layers(), mesh(**dimensions)
    for part in [*model, model]:
        fully_shard(part, mesh=over)
    return trainer(model)


def mesh(**sizes):
    shape = [size or dist.get_world_size() // max(*sizes.values(), 1) for size in sizes.values()]
    return dist.device_mesh.init_device_mesh("cpu", tuple(shape), mesh_dim_names=tuple(sizes))


def pipeline(name, chunks=1):
    """Two stages, each with as many replicas as there are ranks for."""
    from torch.distributed import pipelining

    mend_pipelines()
    both = mesh(pp=2, dp=0)
    position, cpu = both["pp"].get_local_rank(), torch.device("cpu")
    parts = nn.ModuleList(Layer(1 / chunks) for _ in range(chunks))
    stage = partial(pipelining.PipelineStage, group=both["pp"].get_group())
    stages = [stage(part, position + 2 * i, 2 * chunks, cpu) for i, part in enumerate(parts)]
    schedule = getattr(pipelining, name)(
        stages if chunks > 1 else stages[0], MICROBATCHES, loss_fn=nn.MSELoss()
    )
    optimizer = torch.optim.SGD(parts.parameters(), lr=0)

    def train_step(batch):
        schedule.step(*[batch][: position == 0], target=batch if position else None)
        dist.all_reduce(parts[0].weight.grad, group=both["dp"].get_group())
        optimizer.step()

    return train_step


class Recomputed(torch.autograd.Function):
    """Calls `backward` within backward, and so on autograd's thread."""

    @staticmethod
    def forward(context, x):
        context.x = x.detach()
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            y = context.x.requires_grad_() * 1
        torch.autograd.backward(y, gradient)
        dist.all_reduce(gradient.clone())
        return context.x.grad


def megatron(recompute):
    model = layers()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def train_step(batch):
        output = Recomputed.apply(model(batch)) if recompute else model(batch)
        torch.autograd.Variable._execution_engine.run_backward(
            tensors=(output,),
            grad_tensors=(torch.ones_like(output),),
            keep_graph=False,
            create_graph=False,
            inputs=(),
            allow_unreachable=True,
            accumulate_grad=True,
        )
        dist.all_reduce(model[0].weight.grad)
        gpu.item()  # The gradients' norm.
        optimizer.step()

    return train_step


def tensor_parallel():
    """It has enough collectives in a step for the hooks' shortcuts."""
    model = nn.Sequential(*(Layer(1 / 40) for _ in range(40)))
    for layer in model:
        layer.register_forward_hook(lambda layer, x, y: dist.all_reduce(y.detach()))
    return trainer(model)


def zero(stage):
    """Both reduce on a side stream. Stage 2 then waits on the host, and stage 3 on the device."""
    model, reducing, gathering = layers(), torch.cuda.Stream(), torch.cuda.Stream()
    optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in model], lr=0)

    def reduce(parameter):
        reducing.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(reducing):
            dist.all_reduce(parameter.grad)

    def gather(layer, inputs):
        parts = [torch.empty(WIDTH) for _ in range(dist.get_world_size())]
        with torch.cuda.stream(gathering):
            dist.all_gather(parts, layer.bias.detach(), async_op=True).wait()
        torch.cuda.current_stream().wait_stream(gathering)

    for layer in model:
        layer.weight.register_post_accumulate_grad_hook(reduce)
        if stage == 3:
            layer.register_forward_pre_hook(gather)

    def train_step(batch):
        model(batch).sum().backward()
        if stage == 2:
            torch.cuda.synchronize()
        else:
            torch.cuda.current_stream().wait_stream(reducing)
        for _ in optimizer.param_groups:
            optimizer.step()
        gathering.wait_stream(torch.cuda.current_stream())

    return train_step


def graphed(whole):
    """Replays the whole step with DDP's all-reduce, or else only forward and backward."""
    model = DistributedDataParallel(layers()) if whole else layers()
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0), torch.ones(BATCH, WIDTH)
    generic, side = plan.generic and hasattr(torch.accelerator, "Graph"), torch.cuda.Stream()
    graph = torch.accelerator.Graph() if generic else torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        for _ in islice(DataLoader(Samples(), batch_size=None), 3):
            model(batch).sum().backward()
            optimizer.step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.stream(side), graph if generic else torch.cuda.graph(graph):
        model(batch).sum().backward()
        if whole:
            optimizer.step()

    def train_step(batch):
        graph.replay()
        if not whole:
            dist.all_reduce(model[0].weight.grad)
            optimizer.step()

    return train_step


LAYOUTS = {
    "DDP": lambda: trainer(DistributedDataParallel(layers())),
    "FSDP2": partial(fsdp, dp=0),
    "HSDP": partial(fsdp, replicate=2, shard=0),
    "1F1B": partial(pipeline, "Schedule1F1B"),
    "zero bubble": partial(pipeline, "ScheduleInterleavedZeroBubble", 2),
    "Megatron": partial(megatron, recompute=False),
    "Megatron, recomputing": partial(megatron, recompute=True),
    "tensor": tensor_parallel,
    "ZeRO-2": partial(zero, 2),
    "ZeRO-3": partial(zero, 3),
    "graph": partial(graphed, whole=False),
    "graph with collectives": partial(graphed, whole=True),
}


def train(plan_json):
    """Return the seconds that the device took for all steps but the first two."""
    global plan
    plan, ends = Plan(**json.loads(plan_json)), []
    train_step = LAYOUTS[plan.layout]()
    for batch in DataLoader(Samples(), batch_size=None):
        train_step(batch)
        ends.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        if plan.syncs:
            gpu.item()
    dist.barrier()
    return ends[1].elapsed_time(ends[-1]) / 1000


if __name__ == "__main__":
    dist.init_process_group("gloo")
    gpu.install()
    train(sys.argv[1])
    dist.destroy_process_group()
