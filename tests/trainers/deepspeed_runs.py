"""Runs under torchrun: each rank trains with DeepSpeed in several ways, and saves the results."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed

from trainguard import Guard, GuardError, Limits

from ..helpers import batch_of, compute_loss, net, quarantine, seen, with_fault

# Otherwise it compiles a shared-memory all-reduce.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# It asks for fast float16 kernels, and torch's slow ones serve here.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
STAGES = 1, 2, 3


def config_of(stage, **more):
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    zero = {"stage": stage, **buckets, "stage3_prefetch_bucket_size": 10_000}
    return {"zero_optimization": {**zero, "stage3_param_persistence_threshold": 0}, **more}


def weights_of(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return [each.detach().clone() for each in model.parameters()]


class Scale(torch.nn.Module):
    """Each rank's shard of its weight is as long as a batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4 * dist.get_world_size()))

    def forward(self, inputs):
        return inputs * self.weight.mean()


def alone(stage, faults, guard=None, early=False, as_icefall=False, middle=None, **more):
    """`faults` has one entry for each batch, and that has one for each rank or for all."""
    model, rank = net(norm=more.keys().isdisjoint(["bf16", "fp16"]), middle=middle), dist.get_rank()
    model.dropout.p = 0.0
    groups = [{"params": list(model.embed.parameters())}, {"params": list(model.parameters())[2:]}]
    if guard and early:
        guard.model(model)
    config = config_of(stage, train_micro_batch_size_per_gpu=4, **more)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups, 0.01), config=config
    )
    dtype, data, error = next(model.parameters()).dtype, [], None
    for number, fault in enumerate(faults):
        own = fault[rank] if isinstance(fault, tuple) else fault
        batch = batch_of(2 * number + rank)
        for row in range(4) if own in ("nan-loss", "nan-grad") else [1] * bool(own):
            batch = with_fault(batch, own.removesuffix(" in a row"), row)
        data.append(batch)

    def loss(engine, batch):
        # icefall's recipes call the parts of the model, and never the engine.
        forward = engine.module if as_icefall else engine
        return compute_loss(lambda inputs: forward(inputs.to(dtype)), batch)

    if guard:
        engine = engine if early else guard.model(engine)
        loss, data = guard.loss(loss), guard.loader(data)
        if as_icefall:
            guard.optimizer(engine.optimizer)
    try:
        for batch in data:
            engine.backward(loss(engine, batch))
            engine.step()
    except GuardError as stopped:
        error = stopped.incident.code
    moments = [v.clone() for own in engine.basic_optimizer.state.values() for v in own.values()]
    result = {"weights": weights_of(model), "moments": moments, "error": error}
    return {**result, "skipped": engine.skipped_steps, **record_of(guard)}


def under_trainer(stage, folder, fault, guard=None):
    from trainguard.integrations.huggingface import guard_trainer

    from ..integrations.trainers import Clips, trainer_of

    data = Clips("wav2vec2", folder / (fault or "clean"), ids=True)
    auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    options = {"deepspeed": config_of(stage, **dict.fromkeys(auto, "auto")), "optim": "adamw_torch"}
    trainer = trainer_of("wav2vec2", data, folder / "exp", gradient_accumulation_steps=2, **options)
    before = weights_of(trainer.model)
    if guard:
        guard_trainer(trainer, guard)
    if fault == "nan-grad":
        trainer.model.lm_head.register_forward_hook(_with_nan_gradient)
    trainer.train()
    if fault == "nan":
        trainer.evaluate(Clips("wav2vec2", folder / "clean", {2: [3, 8]}))
    engine = trainer.model_wrapped
    result = {"weights": weights_of(trainer.model), "before": before}
    return {**result, "skipped": engine.skipped_steps, **record_of(guard)}


def _with_nan_gradient(module, args, output):
    output.register_hook(lambda gradient: gradient * float("nan"))


def record_of(guard):
    if guard is None:
        return {}
    summary = guard.summary()
    guard.close()
    return {"seen": seen(guard), "quarantine": quarantine(guard), "summary": summary}


def main(folder):
    deepspeed.init_distributed("gloo")
    one_rank = (None, "nan-loss")[-dist.get_world_size() :]
    results = {}
    for stage in STAGES:
        runs = {
            "clean": ([None] * 4, {"gradient_accumulation_steps": 2, "gradient_clipping": 0.5}),
            "nan-loss": ([None, "nan-loss"], {}),
            "nan-grad": ([None, "nan-grad"], {}),
            "first": ([None], {}),
        }
        for name, (faults, more) in runs.items():
            results[stage, name, False] = alone(stage, faults, **more)
            guard = Guard("strict" if name == "clean" else "repair")
            results[stage, name, True] = alone(stage, faults, guard, early=stage == 2, **more)
        results[stage, "rows"] = alone(stage, ["nan-input", "unalignable", one_rank], Guard())
        one_row = (None, "nan-loss in a row")[-dist.get_world_size() :]
        results[stage, "one row"] = alone(stage, [None, one_row, None], Guard())
        results[stage, "strict"] = alone(stage, [None, "nan-grad", None], Guard("strict"))
        tight = Guard(limits=Limits(max_lost_batches=3))
        results[stage, "budget"] = alone(stage, [None] + ["nan-grad"] * 9, tight)
        for fault, guard in [(None, None), (None, Guard("strict")), ("nan", Guard())]:
            results[stage, "trainer", fault, bool(guard)] = under_trainer(
                stage, folder, fault, guard
            )
        results[stage, "trainer", "nan-grad"] = under_trainer(stage, folder, "nan-grad", Guard())
    results["shard"] = alone(3, [None, None, "nan-input"], Guard(), middle=Scale())
    results["icefall"] = alone(1, [None, "nan-loss"], Guard(), as_icefall=True)
    bf16 = {"bf16": {"enabled": True, "check_grad_overflow": False}}
    results["bf16", "first"] = alone(2, [None], **bf16)
    results["bf16", "nan-grad"] = alone(2, [None, "nan-grad"], Guard(), **bf16)
    fp16 = {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}}
    results["fp16", False] = alone(1, [None] * 8, **fp16)
    results["fp16", True] = alone(1, [None] * 8, Guard("strict"), **fp16)
    blind = {
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 10_000, "compute_grad_norm": False}
    }
    results["no norm"] = alone(1, [None, "nan-loss"], Guard(), gradient_clipping=0, **blind)
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
