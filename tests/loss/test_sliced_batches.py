"""A loop that picks rows from every field of a lhotse batch leaves its `sequence_idx` as it was."""

import pytest
import torch

from ..helpers import quarantine, same, seed, seen
from ..loops import guarded, moved, named, plain_loss, prefetch, rows_of, steady_net

FRAMES = 24, 24, 24, 24
PICKS = {
    "halves": [[0, 1], [2, 3]],
    "filtered": [[1, 2, 3]],
    "routed": [[0, 3], [1, 2]],
    "reversed": [[3, 2, 1, 0]],
}


def picked(batch, rows):
    part = rows_of(batch, rows)
    part["supervisions"]["sequence_idx"] = batch["supervisions"]["sequence_idx"][rows]
    return part


def weights_after(guard, batches, picks, function=plain_loss, wrap=iter):
    seed(0)
    (model, optimizer), loss = guarded(guard, steady_net()), guard.loss(function)
    for batch in wrap(batches):
        optimizer.zero_grad()
        for rows in picks:
            loss(model, picked(batch, rows)).backward()
        optimizer.step()
    return [each.detach().cpu() for each in model.parameters()]


@pytest.mark.parametrize("has_loader", [True, False])
@pytest.mark.parametrize("picks", PICKS)
def test_clean_rows_keep_their_own_transcripts(make_guard, picks, has_loader):
    batches, guard = [named(name, FRAMES) for name in "abc"], make_guard()
    plain = weights_after(make_guard(mode="off"), batches, PICKS[picks])
    wrap = guard.loader if has_loader else iter
    assert same(weights_after(guard, batches, PICKS[picks], wrap=wrap), plain)
    assert guard.incidents == [] and (guard.summary().seen == 12 or not has_loader)


@pytest.mark.parametrize("picks", ["halves", "filtered", "routed"])
def test_an_unalignable_row_of_a_slice_is_named(guard, picks):
    batches = [named("a", FRAMES), named("b", FRAMES, long=3)]
    weights_after(guard, batches, PICKS[picks], wrap=guard.loader)
    assert seen(guard) == [("unalignable", "dropped", "b3")]


def refusing(model, batch):
    cuts, texts = (batch["supervisions"][key] for key in ("cut", "text"))
    for cut, text, inputs in zip(cuts, texts, batch["inputs"]):
        own = named(cut.id[0], FRAMES)
        row = int(cut.id[1])
        assert torch.equal(inputs, own["inputs"][row]) and text == own["supervisions"]["text"][row]
    return plain_loss(model, batch) * (float("nan") if "b3" in [cut.id for cut in cuts] else 1)


@pytest.mark.parametrize(("picks", "lost"), [("halves", 1), ("filtered", 1), ("reversed", 4)])
def test_a_row_is_dropped_only_if_the_others_are_sure_to_stay_paired(guard, picks, lost):
    batches = [named(name, FRAMES) for name in "abc"]
    weights_after(guard, batches, PICKS[picks], refusing, guard.loader)
    assert guard.summary().lost == lost and quarantine(guard) <= {"b3"}


def test_the_slices_of_a_batch_are_not_taken_for_those_of_a_prefetched_dummy(guard):
    (model, optimizer), loss = guarded(guard), guard.loss(plain_loss)
    batches = [named("a", FRAMES), named("b", FRAMES, nan=slice(None)), named("c", FRAMES)]
    # A lost batch keeps its turn if two loaders are zipped.
    pairs = zip(guard.loader(batches), guard.loader([{"other": torch.ones(2)}] * 3))
    trained = []
    for batch, _ in prefetch(pairs, change=moved):
        optimizer.zero_grad()
        for rows in PICKS["halves"]:
            (part := loss(model, rows_of(batch, rows))).backward()
            trained.append(bool(part))
        optimizer.step()
    assert trained == [True, True, False, False, True, True]
