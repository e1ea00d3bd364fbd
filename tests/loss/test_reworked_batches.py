"""What a loop makes of a sound batch is no fault, and its old ids prove nothing of new rows."""

import pytest
import torch

from ..helpers import DEVICE, quarantine, same, seed, seen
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


BINS, HOP = 12, 12


def waveforms(silent):
    """Row 0 is the longest, with more frames than bins. Without it there are fewer."""
    seed(0)
    lengths = torch.tensor([15, 10, 9, 8]) * HOP
    audio = torch.randn(4, 15 * HOP)
    audio[0] = 0 if silent else audio[0]
    return audio, lengths, torch.ones(4, 2, dtype=torch.long), torch.full((4,), 2)


def as_lhotse(batch):
    fields = {"text": list("abcd"), "num_samples": batch[1], "sequence_idx": torch.arange(4)}
    return {"inputs": batch[0], "supervisions": fields}


def framed(audio):
    return audio.unflatten(1, (-1, HOP)).clone()


def bins_first(batch):
    return framed(batch[0]).transpose(1, 2), batch[1] // HOP, *moved(batch[2:])


def frames_as_samples(batch):
    frames = batch["supervisions"]["num_samples"] // HOP
    return with_fields(batch, framed(batch["inputs"]), num_samples=frames)


def of_features(model, features):
    features = features.to(model.weight.device)
    return model(features / features.std((1, 2), keepdim=True)).square().mean()


@pytest.mark.parametrize(
    ("form", "change", "features"),
    [
        (tuple, bins_first, lambda batch: batch[0].transpose(1, 2)),
        (as_lhotse, frames_as_samples, lambda batch: batch["inputs"]),
    ],
    ids=["bins first", "frames as samples"],
)
def test_features_with_time_on_another_axis_lose_one_row_and_no_bin(guard, form, change, features):
    model, optimizer = guarded(guard, torch.nn.Linear(BINS, 2).to(DEVICE))
    loss = guard.loss(lambda model, batch: of_features(model, features(batch)))
    for batch in guard.loader([form(waveforms(silent)) for silent in (False, True)]):
        step(optimizer, loss(model, change(batch)))
    assert guard.summary().lost == 1 and seen(guard)[-1][:2] == ("non-finite-loss", "dropped")


def test_a_nan_in_the_loops_features_costs_its_row_and_no_bin(guard):
    shapes = []
    loss = guard.loss(lambda batch: shapes.append(batch["inputs"].shape) or weight.sum())
    weight = torch.ones(1, device=DEVICE, requires_grad=True)
    for batch in map(frames_as_samples, guard.loader([as_lhotse(waveforms(False))])):
        batch["inputs"][0] = float("nan")
        loss(batch)
    assert shapes == [(3, 15, BINS)]


def test_slices_of_the_loops_features_count_once_and_lose_one_row(guard):
    model, optimizer = guarded(guard, torch.nn.Linear(BINS, 2).to(DEVICE))
    loss = guard.loss(lambda model, batch: of_features(model, batch[0]))
    for audio, *others in guard.loader([waveforms(False), waveforms(True)]):
        optimizer.zero_grad()
        for part in zip(*(each.split(2) for each in (framed(audio), *others))):
            loss(model, part).backward()
        optimizer.step()
    summary = guard.summary()
    assert (summary.steps, summary.seen, summary.lost) == (2, 8, 1)
