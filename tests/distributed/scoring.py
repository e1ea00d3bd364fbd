"""Runs under torchrun: evaluation and dummies on two ranks, and the one summary of a job."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, default_collate

from trainguard import Guard
from trainguard.guard import internals_of

from ..batch.test_items import Files
from ..helpers import NAN, batch_of, compute_loss, net, same, with_fault
from ..loops import named, parts, plain_loss, steady_net
from ..speech import loader_of, make_cuts


def data_of(rank):
    """Rank 1 loses a row of its first batch, and its whole second one."""
    if rank == 0:
        return [named(name) for name in "abc"]
    return [named("d", (24, 4, 16)), named("e", (4, 4, 4)), named("f")]


def totals(data, gathers_inside=False):
    def validate(model, batch):
        lengths = parts(batch)[2]
        loss = plain_loss(model, batch)
        if gathers_inside:
            dist.all_gather([torch.empty_like(lengths) for _ in range(2)], lengths)
        return loss, {"frames": lengths.sum().item()}

    with Guard() as guard, torch.no_grad():
        model = nn.parallel.DistributedDataParallel(steady_net())
        model, loss = guard.model(model).eval(), guard.loss(validate)
        results = [loss(model, batch) for batch in guard.loader(data)]
    return torch.tensor([(loss, info["frames"]) for loss, info in results]).sum(0)


def expected_totals():
    model, data = steady_net().eval(), data_of(1)
    kept = {
        "inputs": data[0]["inputs"][::2],
        "supervisions": {k: v[::2] for k, v in data[0]["supervisions"].items()},
    }
    with torch.no_grad():
        return torch.tensor(
            [(plain_loss(model, b), parts(b)[2].sum()) for b in (kept, data[2])]
        ).sum(0)


def rows_where_sizes_vary(rank):
    items = [(torch.ones(3) * n) for n in range(5)]

    class Items:
        def __getitem__(self, index):
            return items[index + 9 * (rank == index == 1)]

    with Guard() as guard:
        loader = DataLoader(Items(), batch_sampler=[[0, 1, 2], [3, 4]])
        return [batch[:, 0].tolist() for batch in guard.loader(loader, training=False)]


def moves_in_a_dummys_turn():
    """The loss is computed inline, and both ranks lose their second batch."""
    with Guard() as guard:
        model = guard.model(nn.parallel.DistributedDataParallel(steady_net()))
        optimizer, states = guard.optimizer(torch.optim.Adam(model.parameters())), []
        for batch in guard.loader([named("a"), named("b", nan=slice(None))]):
            optimizer.zero_grad()
            plain_loss(model, batch).backward()
            optimizer.step()
            states.append([each.clone() for each in model.parameters()])
    return not same(*states)


def statistics_after(first, reduces=False):
    """The ranks have trained on other batches, and DDP's first evaluation sends rank 0's."""

    def score(model, batch):
        if parts(batch)[2].eq(21).any():
            raise KeyError("no such word")
        loss = plain_loss(model, batch)
        if reduces and not model.training:
            dist.all_reduce(loss)
        return loss

    with Guard() as guard:
        model, loss = guard.model(nn.parallel.DistributedDataParallel(net())), guard.loss(score)
        loss(model, named("ab"[dist.get_rank()], (24, 20, 16 + dist.get_rank()))).backward()
        with torch.no_grad():
            for batch in guard.loader(
                [named("c", first if dist.get_rank() else (24, 20, 16)), named("d")],
                training=False,
            ):
                loss(model.eval(), batch)
        return [each.clone() for each in model.buffers()], guard.summary().lost


def after_another_set(with_counts):
    """Each loss is its row's value, and the second set loses its second batch."""

    def score(model, batch):
        loss, rows = batch["value"].mean(), len(batch["value"])
        return (loss, (batch["value"][:, 0] > 0).sum(), rows) if with_counts else loss

    sets = [[1.0, 1.0], [10.0, float("nan"), 10.0]]
    with Guard(overrides={"non-finite-input": "repair"}) as guard, torch.no_grad():
        model, score = guard.model(steady_net()).eval(), guard.loss(score)
        items = ([{"value": torch.full((3,), v)} for v in own for _ in "ab"] for own in sets)
        loaders = [guard.loader(DataLoader(own, 2)) for own in items]
        return [[score(model, batch) for batch in loader] for loader in loaders][1]


TOTALS = {
    "rows": lambda x, y: (x.sum(), len(y)),
    "words": lambda x, y: {"errors": int(x.sum()), "num_words": int(y.sum()) + 5 * len(y)},
    "vector": lambda x, y: torch.tensor([x.sum(), y.sum(), len(y)]),
    "matrix": lambda x, y: (x.sum(), torch.bincount(y, minlength=9).view(3, 3), len(y)),
    "only a matrix": lambda x, y: [torch.bincount(y, minlength=9).view(3, 3)],
    "weights": lambda x, y, weights: ((x.sum(1) * weights[y % 4]).sum(), len(y)),
}


def totals_of_moved_tensors(kind, size):
    """Item 5 fails to load. Returns the sums of the pass, and those of the good items."""

    def numbers(result):
        parts = result.values() if isinstance(result, dict) else result
        return torch.cat([torch.as_tensor(each).flatten().float() for each in parts])

    data = Files([(torch.full((6,), n + 1.0), n) for n in range(8)])
    more = [torch.tensor([1.0, 1.0, 1.0, 5.0])] * (kind == "weights")
    expected = TOTALS[kind](*default_collate([data[n] for n in range(8) if n != 5]), *more)
    data.missing = {5}
    with Guard() as guard, torch.no_grad():
        score, loader = guard.loss(TOTALS[kind]), guard.loader(DataLoader(data, size))
        sums = sum(numbers(score(x.clone(), y.clone(), *more)) for x, y in loader)
    return sums.tolist(), numbers(expected).tolist()


def with_noise(axis):
    """Nothing shows the copy in it, so the function has to get all the rows."""
    data, fixed = Files([torch.ones(6) for _ in range(8)]), torch.rand(4, 6)
    data.missing = {5}
    with Guard() as guard, torch.no_grad():
        score = guard.loss(lambda batch, noise: (batch + noise.movedim(axis, 0)).sum(1))
        loader = guard.loader(DataLoader(data, 4))
        scores = [score(batch, torch.rand(6, 4) if axis else fixed) for batch in loader]
        return scores[1].isnan().tolist()


def with_a_nan_row(move):
    with Guard() as guard, torch.no_grad():
        model, loss = guard.model(steady_net()).eval(), guard.loss(compute_loss)
        (batch,) = guard.loader([with_fault(batch_of(), "nan-input")])
        return loss(model, tuple(map(move, batch))).item(), [i.action for i in guard.incidents]


def with_only_a_bad_share(rank, workers):
    """Rank 1's items are missing, or its last is NaN. Item 0 is no good spare."""
    data = Files([torch.full((6,), each) for each in (NAN, 1.0, 2.0, 3.0, NAN)])
    data.missing = {3} if workers else {3, 4}
    with Guard(overrides={"non-finite-input": "repair"}) as guard, torch.no_grad():
        loader = DataLoader(data, 2, sampler=[3, 4] * 2 if rank else [1, 2], num_workers=workers)
        score = guard.loss(lambda batch: (batch.sum(), len(batch)))
        scores = [score(batch) for batch in guard.loader(loader, training=False)]
        return [(float(total), rows) for total, rows in scores], guard.summary().lost


def with_only_an_excluded_rest(rank, folder):
    """A run resumes at its epoch's last batch, which on rank 1 is one excluded cut."""
    (folder := folder / f"cuts{rank}").mkdir()
    cuts = make_cuts(folder, 6)
    loader = loader_of(cuts, 1)
    loader.sampler.filter(lambda cut: cut.id in ("cut4", "cut5"))
    with Guard() as guard:
        model = guard.model(nn.Linear(6, 1))
        loss = guard.loss(lambda batch: model(batch["inputs"]).sum())
        batches = 0
        for batch in guard.loader(loader, exclude=["cut5"]):
            loss(batch).backward()
            batches += 1
        return batches, bool(model.weight.grad.any()), guard.summary().excluded


def main(folder):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    results = {
        "totals": [totals(data_of(rank), inside) for inside in (False, True)],
        "expected": expected_totals(),
        "varying": rows_where_sizes_vary(rank),
        "second set": [after_another_set(with_counts) for with_counts in (False, True)],
        "moved": {(k, n): totals_of_moved_tensors(k, n) for k in TOTALS for n in (1, 2, 4)},
        "noise": [with_noise(axis) for axis in (0, 1)],
        "nan row": [with_a_nan_row(move) for move in (lambda each: each, torch.clone)],
        "bad share": [with_only_a_bad_share(rank, workers) for workers in (0, 1)],
        "excluded rest": with_only_an_excluded_rest(rank, folder),
        "moves": moves_in_a_dummys_turn(),
        "statistics": [
            statistics_after(*each) for each in [[(4, 4, 4)], [(24, 21, 16)], [(24, 0, 16), True]]
        ],
    }
    torch.save(results, folder / f"rank{rank}.pt")
    guard = Guard(run_dir=folder / "run")
    list(guard.loader(data_of(rank)))
    dist.barrier()
    dist.destroy_process_group()
    internals_of(guard).tell_summary()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
