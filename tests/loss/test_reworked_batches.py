"""What a loop makes of a sound batch is no fault, and its old ids prove nothing of new rows."""

import pytest
import torch

from ..helpers import quarantine, same, seed, seen
from ..loops import guarded, moved, named, plain_loss, rows_of, step


def with_fields(batch, inputs, **fields):
    return {"inputs": inputs.clone(), "supervisions": {**batch["supervisions"], **fields}}


def subsampled(batch):
    """Its lengths stay as they were, and the loss halves them."""
    return with_fields(batch, batch["inputs"][:, ::2])


def as_samples(batch):
    """Features under the keys of audio look like channels of audio, with time last."""
    supervisions = {key: batch["supervisions"][key] for key in ("text", "cut")}
    supervisions["num_samples"] = batch["supervisions"]["num_frames"].clone()
    return {"inputs": batch["inputs"].clone(), "supervisions": supervisions}


def last_chunk(batch):
    frames = (batch["supervisions"]["num_frames"] - 16).clamp(min=0)
    return with_fields(batch, batch["inputs"][:, 16:], num_frames=frames)


def by_lengths(model, batch):
    fields = batch["supervisions"]
    lengths = fields["num_frames" if "num_frames" in fields else "num_samples"]
    outputs = model(batch["inputs"].to(next(model.parameters()).device))
    return outputs.square().mean() * int(lengths.sum())


def weights_after(guard, batches, change, function):
    seed(0)
    (model, optimizer), loss = guarded(guard), guard.loss(function)
    for batch in guard.loader(batches):
        step(optimizer, loss(model, change(batch)))
    return [each.detach().cpu() for each in model.parameters()]


@pytest.mark.parametrize("change", [subsampled, as_samples, last_chunk])
def test_lengths_that_the_loop_has_given_another_meaning_are_left_alone(make_guard, change):
    batches, guard = [named(name) for name in "abc"], make_guard(mode="strict")
    plain = weights_after(make_guard(mode="off"), batches, change, by_lengths)
    assert same(weights_after(guard, batches, change, by_lengths), plain) and guard.incidents == []


def test_the_override_has_them_checked(make_guard):
    guard = make_guard(overrides={"bad-length": "repair"})
    weights_after(guard, [named("a")], last_chunk, by_lengths)
    assert seen(guard) == [("bad-length", "dropped", "a2")]


def prompted(batch):
    texts = ["g" + text for text in batch["supervisions"]["text"]]
    return with_fields(batch, batch["inputs"], text=texts)


def sorted_and_prompted(batch):
    return prompted(rows_of(batch, [2, 1, 0], keys=["text", "num_frames"]))


def joined(batch):
    inputs, (texts, frames) = (
        batch["inputs"],
        map(batch["supervisions"].get, ("text", "num_frames")),
    )
    texts = list(map(str.__add__, texts, texts[1:] + texts[:1]))
    inputs = torch.cat([inputs, inputs.roll(-1, 0)], 1)
    return with_fields(batch, inputs, text=texts, num_frames=24 + frames.roll(-1))


@pytest.mark.parametrize(
    ("change", "names"),
    [(moved, {"b0"}), (prompted, {"b0"}), (sorted_and_prompted, set()), (joined, set())],
)
def test_old_ids_name_a_row_only_while_it_is_that_utterance(guard, change, names):
    batches = [named("a"), named("b", texts=["abcdefg" * 9, "ab", "cde"])]
    weights_after(guard, batches, change, plain_loss)
    assert "unalignable" in [each.code for each in guard.incidents] and quarantine(guard) == names
