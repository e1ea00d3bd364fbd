"""Whenever the screen says clear, the full checks find nothing, however stale its plan is."""

import copy

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from trainguard import Guard, Limits
from trainguard.watch.loader.batches import BatchGuard

from ..helpers import (
    DEVICE,
    INF,
    NAN,
    batch_of,
    compute_loss,
    finite,
    net,
    on_cpu,
    same,
    seen,
    state,
    with_fault,
)
from ..loops import lhotse_batch

# Batches

SPOILS = {
    "none": lambda parts, row: None,
    "nan": lambda parts, row: parts["inputs"][row, 1].fill_(NAN),
    "inf in the padding": lambda parts, row: parts["inputs"][row, -1].fill_(-INF),
    "huge": lambda parts, row: parts["inputs"][row, 2].fill_(6e4),
    "constant": lambda parts, row: parts["inputs"][row].fill_(0.5),
    "silent start": lambda parts, row: parts["inputs"][row, :15].fill_(0),
    "no frames": lambda parts, row: parts["lengths"][row].fill_(0),
    "few frames": lambda parts, row: parts["lengths"][row].fill_(3),
    "past the end": lambda parts, row: parts["lengths"][row].fill_(25),
    "far past the end": lambda parts, row: parts["lengths"][row].fill_(90),
    "no tokens": lambda parts, row: parts["counts"][row].fill_(0),
    "more tokens than there are": lambda parts, row: parts["counts"][row].fill_(9),
    "late start": lambda parts, row: parts["starts"][row].fill_(3),
    "early start": lambda parts, row: parts["starts"][row].fill_(-1),
    "another row": lambda parts, row: parts["rows"][row].add_(1),
    "all padded": lambda parts, row: parts["lengths"].clamp_(max=15),
}


def laid_out(layout, dtype, size, features, spoil, row):
    lengths = [24, 20, 16, 12, 24][:size]
    inputs = lhotse_batch(lengths, features=features)["inputs"].to(dtype)
    parts = {"inputs": inputs, "lengths": torch.tensor(lengths), "rows": torch.arange(size)}
    parts.update(counts=torch.full((size,), 3), starts=torch.zeros(size, dtype=torch.long))
    SPOILS[spoil](parts, row % size)
    inputs, lengths, rows, counts, starts = parts.values()
    if layout == "tuple":
        return inputs, lengths, torch.ones(size, 4, dtype=torch.long), counts
    if layout == "espnet":
        text = torch.ones(size, 4, dtype=torch.long)
        keys = "speech", "speech_lengths", "text", "text_lengths"
        return list("abcde"[:size]), dict(zip(keys, (inputs, lengths, text, counts)))
    if layout == "huggingface":
        mask = (torch.arange(24) < lengths[:, None]).long()
        labels = torch.where(torch.arange(4) < counts[:, None], 1, -100)
        return {"input_values": inputs[..., 0], "attention_mask": mask, "labels": labels}
    texts = [" ".join("a" * int(count)) for count in counts]
    spans = {"sequence_idx": rows, "start_frame": starts, "num_frames": lengths}
    return {"inputs": inputs, "supervisions": {"text": texts, **spans}}


drawn_batches = st.builds(
    laid_out,
    st.sampled_from(["lhotse", "lhotse", "tuple", "espnet", "huggingface"]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]),
    st.integers(1, 5),
    st.sampled_from([6, 6, 6, 7]),
    st.sampled_from(["none"] * 8 + list(SPOILS)),
    st.integers(0, 4),
)
LIMITS = [{}, {"max_abs": 1e4}, {"max_frames": 22}, {"min_frames": 14}, {"max_tokens": 2}]


def through_a_loader(data, limits, workers=0):
    """The batches that come out, and all that is said of them."""
    limits = Limits(max_lost_batches=10**6, max_lost_share=1.0, **limits)
    with Guard(limits=limits) as guard:
        data = copy.deepcopy(data)
        if workers:
            data = DataLoader(data, batch_size=None, num_workers=workers, collate_fn=copy.copy)
        passed = list(guard.loader(data))
    return passed, [(each.code, each.action, each.step) for each in guard.incidents]


def fully_checked(data, limits):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BatchGuard, "_is_within", lambda *_: False)
        return through_a_loader(data, limits)


@on_cpu
@settings(max_examples=300)
@given(st.lists(drawn_batches, min_size=1, max_size=6), st.sampled_from(LIMITS))
def test_the_screen_of_a_batch_misses_nothing(data, limits):
    assert same(through_a_loader(data, limits), fully_checked(data, limits))


@on_cpu
@pytest.mark.parametrize("layout", ["lhotse", "tuple", "espnet", "huggingface"])
def test_nor_does_it_miss_any_one_fault_after_a_clean_batch(layout):
    data = [laid_out(layout, torch.float32, 4, 6, spoil, 1) for spoil in SPOILS]
    screened = through_a_loader(data, {})
    assert same(screened, fully_checked(data, {}))
    # An `attention_mask` of zeros alone makes the layout unknown, which is one incident fewer.
    assert len(screened[1]) > (4 if layout == "huggingface" else 5)


@on_cpu
@settings(max_examples=10)
@given(st.lists(drawn_batches, min_size=30, max_size=30), st.sampled_from(LIMITS))
def test_a_worker_misses_nothing_either(data, limits):
    assert same(through_a_loader(data, limits, workers=1), fully_checked(data, limits))


# Calls

FAULTS = ["nan-loss", "nan-grad", "huge", "nan-input", "unalignable", "bad-token", "zero-length"]
WAYS = {
    "as it is": lambda loss, model, batch: loss(model, batch),
    "by keyword": lambda loss, model, batch: loss(batch=batch, model=model),
    "repacked": lambda loss, model, batch: loss(model, list(batch)),
    "copied": lambda loss, model, batch: loss(model, [each.clone() for each in batch]),
    "summed": lambda loss, model, batch: loss(model, batch, reduction="sum"),
    "spoilt in place": lambda loss, model, batch: (batch[0][0, 0].fill_(NAN), loss(model, batch))[
        1
    ],
}
calls = st.tuples(
    st.sampled_from([None] * 5 + FAULTS), st.sampled_from(list(WAYS)), st.integers(2, 4)
)


def trained(plan, sync):
    with Guard(sync=sync, limits=Limits(max_lost_share=1.0)) as guard:
        model, loss, data = guard.model(net()), guard.loss(compute_loss), []
        optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))
        for number, (fault, _, size) in enumerate(plan):
            batch = batch_of(number, (24, 20, 16, 12)[:size])
            data.append(with_fault(batch, fault) if fault else batch)
        for (_, way, _), batch in zip(plan, guard.loader(data)):
            WAYS[way](loss, model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        summary = guard.summary()
    return state(model), sorted(each[:2] for each in seen(guard)), summary.lost


@settings(max_examples=60)
@given(st.lists(calls, min_size=1, max_size=5), st.booleans())
def test_the_screen_of_a_call_misses_nothing(plan, sync):
    plan = [(None, "as it is", 4)] * 2 + plan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainguard.explain.loss.naming._CALLS_EXAMINED", 2)
        screened = trained(plan, sync)
        patch.setattr("trainguard.explain.loss.naming._CALLS_EXAMINED", 100)
        patch.setattr("trainguard.watch.handouts.Handouts.exactly", lambda *_: None)
        assert same(screened, trained(plan, sync))


# Models and optimizers


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Sequential(), nn.BatchNorm1d(4))

    def forward(self, x):
        return self.layers(x.to(self.layers[0].weight)).float()


def with_group(optimizer, module, like):
    optimizer.add_param_group({"params": list(module.to(like).parameters())})
    return module


def changed(name, model, optimizer):
    layers, like = model.layers, model.layers[0].weight
    if name == "module added":
        layers.append(with_group(optimizer, nn.BatchNorm1d(4), like))
    elif name == "module added inside":
        layers[1].append(nn.BatchNorm1d(4, affine=False).to(like))
    elif name == "module replaced":
        layers[2] = with_group(optimizer, nn.BatchNorm1d(4), like)
    elif name == "buffer replaced":
        layers[2].running_var = torch.ones(4).to(like)
    elif name == "buffer given other memory":
        layers[2].running_mean.data = torch.zeros(4).to(like)
    elif name == "group added":
        layers.append(with_group(optimizer, nn.Linear(4, 4), like))
    elif name == "group reordered":
        optimizer.param_groups[0]["params"].reverse()
    elif name == "frozen or thawed":
        layers[0].bias.requires_grad_(not layers[0].bias.requires_grad)
    elif name == "other dtype":
        model.to(torch.float32 if like.dtype == torch.float64 else torch.float64)


CHANGES = ["none", "module added", "module added inside", "module replaced", "buffer replaced"]
CHANGES += ["buffer given other memory", "group added", "group reordered", "frozen or thawed"]
CHANGES += ["other dtype"]
steps = st.tuples(
    st.sampled_from(CHANGES), st.sampled_from([None, "gradient", "buffer"]), st.integers(1, 9)
)


@settings(max_examples=150)
@example([("buffer given other memory", "buffer", 2)], True)
@given(st.lists(steps, min_size=1, max_size=6), st.booleans())
def test_whatever_is_added_or_replaced_is_checked_at_once(plan, sync):
    def loss(model, x, spoilt):
        result = model(x).square().mean()
        for buffer in spoilt:
            buffer.data.fill_(INF)
        return result

    torch.manual_seed(0)
    with Guard(sync=sync, locate=False, limits=Limits(max_lost_share=1.0)) as guard:
        model, expected = guard.model(Growing().to(DEVICE)), []
        optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))
        spoilt = []
        guarded = guard.loss(lambda model, x: loss(model, x, spoilt))
        for change, fault, pick in [("none", None, 1), *plan]:
            changed(change, model, optimizer)
            buffers = [each for each in model.buffers() if each.is_floating_point()]
            spoilt[:] = [buffers[-pick % len(buffers)]] if fault == "buffer" else []
            guarded(model, torch.randn(pick + 1, 4)).backward()
            if fault == "gradient":
                gradients = [each.grad for each in model.parameters() if each.grad is not None]
                gradients[-pick % len(gradients)].view(-1)[-1:].fill_(NAN)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
            expected += {"gradient": ["non-finite-grad"], "buffer": ["non-finite-buffer"]}.get(
                fault, []
            )
            assert finite(model)
        guard.summary()
    assert [each.code for each in guard.incidents] == expected
