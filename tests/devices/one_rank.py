"""`python -m tests.devices.one_rank JOB FOLDER`, in a group that serves only the device."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from trainguard import Guard

from ..helpers import (
    DEVICE,
    NAN,
    batch_of,
    batches,
    compute_loss,
    same,
    seen,
    state,
    train,
    with_fault,
)
from ..loops import steady_net

FAULTY = [batch_of(0), *(with_fault(batch_of(), f) for f in ("nan-loss", "nan-grad")), batch_of(1)]


class DeviceOnlyGroup(dist.ProcessGroup):
    """The simulated device has no NCCL. With one rank, a sum over all ranks changes nothing."""

    def allreduce(self, tensors, options=None):
        if any(tensor.is_cpu for tensor in tensors):
            raise RuntimeError("No backend type associated with device type cpu")
        future = torch.futures.Future()
        future.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(future)

    def getBackendName(self):
        return "simulated"

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]


def ddp():
    reruns(DistributedDataParallel)


def reruns(wrap=lambda model: model):
    """In a process group they run under a dispatch mode, which changes what torch's CTC takes."""

    def run(data, guard=None):
        return state(*train(data, guard, wrap(steady_net())))

    assert same(run(batches(2), Guard("strict")), run(batches(2)))
    rest, guard = tuple(part[[0, 2, 3]] for part in batch_of()), Guard()
    assert same(run(FAULTY, guard), run([FAULTY[0], rest, FAULTY[-1]]))
    assert [each[:2] for each in seen(guard)] == [
        ("non-finite-loss", "dropped"),
        ("non-finite-grad", "skipped"),
    ]


def reentrant_checkpoint():
    """Its backward pass cannot be traced in a process group, which is no trouble to warn of."""

    def loss(model, batch):
        inputs = batch[0].to(DEVICE).requires_grad_()
        return compute_loss(lambda _: checkpoint(model, inputs, use_reentrant=True), batch)

    guard = Guard()
    train([batch_of(0), FAULTY[2]], guard, steady_net(), loss=loss)
    assert seen(guard) == [("non-finite-grad", "skipped")]


def offloaded_gradients():
    """The parameters as FSDP2 keeps them under CPU offload."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    def sharded(value):
        local = torch.full((2,), value, device=DEVICE)
        return DTensor.from_local(local, init_device_mesh(DEVICE, (1,)), [Shard(0)]).to("cpu")

    guard, weight = Guard(), torch.nn.Parameter(sharded(1.0))
    optimizer = guard.optimizer(torch.optim.SGD([weight], 1.0))
    for value in (NAN, 1.0):
        weight.grad = sharded(value)
        optimizer.step()
    assert weight.to_local().is_cpu and weight.to_local().tolist() == [0, 0]
    assert seen(guard) == [("non-finite-grad", "skipped")]


def fsdp2_with_offload():
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    guard, model = Guard(), steady_net(norm=False)
    fully_shard(model, offload_policy=CPUOffloadPolicy())
    _, optimizer = train(FAULTY, guard, model)
    assert {int(each["step"]) for each in optimizer.state.values()} == {2}
    assert all(each.to_local().isfinite().all() for each in model.parameters())


if __name__ == "__main__":
    if DEVICE == "sim":
        make = lambda store, rank, size, timeout: DeviceOnlyGroup(rank, size)  # noqa: E731
        dist.Backend.register_backend("simulated", make, devices=["sim"])
    backend = "nccl" if DEVICE == "cuda" else "simulated"
    dist.init_process_group(backend, f"file://{sys.argv[2]}/store", rank=0, world_size=1)
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
