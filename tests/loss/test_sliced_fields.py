"""What is left of a batch in an unknown layout is what its collate function makes of the rest."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from trainguard import Limits
from trainguard.explain.rows.slicing import Slicer
from trainguard.watch.loader.fields import sample_of

from ..helpers import DEVICE, INF, NAN, on_cpu, quarantine, same, seed, seen, train


def items_of(lengths, first=0):
    seed(first)
    return [
        {"id": f"u{first + at}", "x": torch.randn(length, 6), "class": (first + at) % 5}
        for at, length in enumerate(lengths)
    ]


def collate(items):
    return {
        "keys": [item["id"] for item in items],
        "x": pad_sequence([item["x"] for item in items], True),
        "n": torch.tensor([len(item["x"]) for item in items]),
        "class": torch.tensor([item["class"] for item in items]),
    }


def left_padded(items):
    return pad_sequence([item["x"].flip(0) for item in items], True).flip(1)


FIELDS = {
    "left padded": lambda items, n: {"x": left_padded(items), "mask": left_padded(items) != 0},
    "relative lengths": lambda items, n: {"relative": n / n.max()},
    "offsets": lambda items, n: {"starts": n.cumsum(0) - n},
    "packed": lambda items, n: {
        "x": torch.cat([item["x"] for item in items]),
        "bounds": nn.functional.pad(n.cumsum(0), (1, 0)),
    },
    "longest and total": lambda items, n: {"longest": int(n.max()), "total": int(n.sum())},
    "one token more": lambda items, n: {"previous": torch.ones(len(n), n.max() + 1)},
    "a hop for each frame": lambda items, n: {"wave": torch.ones(len(n), n.max() * 10)},
    "pairs": lambda items, n: {"alike": n[:, None] + n},
    "places": lambda items, n: {"diagonal": torch.arange(len(n)), "order": n.argsort()},
    "negatives": lambda items, n: {
        "negatives": (n % 7 + 7 * torch.arange(len(n)))[:, None, None].expand(-1, 7, 2)
    },
    "lengths in a column": lambda items, n: {"n": n[:, None]},
    "ranks": lambda items, n: {"ranks": n.argsort(descending=True).argsort()},
}


def sliced(fields, earlier):
    def batch(items):
        plain = collate(items)
        return plain | fields(items, plain["n"])

    samples = [sample_of(batch(items_of(own, 9 * len(own))), len(own)) for own in earlier]
    items = items_of([12, 30, 9, 17])
    return Slicer(batch(items), 4, samples).pick([0, 2, 3]), batch([items[0], *items[2:]])


@on_cpu
@pytest.mark.parametrize("kind", FIELDS)
def test_a_field_that_follows_the_rows_is_made_anew(kind):
    assert same(*sliced(FIELDS[kind], [[11, 14, 7, 8], [21, 13, 15], [18, 10, 16, 19, 12]]))


@on_cpu
@pytest.mark.parametrize(
    "fields",
    [
        lambda items, n: {"partner": torch.arange(len(n)).roll(1)},
        lambda items, n: {"codes": torch.ones(4, len(n), 3)},
    ],
)
def test_a_field_that_can_be_read_in_two_ways_is_not_guessed_at(fields):
    with pytest.raises(LookupError):
        sliced(fields, [[11, 14, 7, 8], [21, 13, 15, 9]])


STALE = {
    "bounds": lambda n: {
        "text": torch.randint(9, (int((n // 3).sum()),)),
        "bounds": nn.functional.pad((n // 3).cumsum(0), (1, 0)),
    },
    "one packed row": lambda n: {"text": torch.randint(9, (1, int(n.sum())))},
    "the row of each frame": lambda n: {"rows": torch.arange(len(n)).repeat_interleave(n)},
}


@on_cpu
@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("kind", STALE)
def test_a_batch_is_lost_sooner_than_sliced_beside_packed_tokens_or_indexes(guard, kind, at):
    data = [collate(items_of(own)) for own in ([11, 14, 7, 8], [21, 13, 15], [12, 30, 9, 17])]
    data[at]["x"][1, 2] = NAN
    assert len(list(guard.loader([each | STALE[kind](each["n"]) for each in data]))) == 2
    assert [each[:2] for each in seen(guard)] == [("non-finite-input", "skipped")]


class Pooled(nn.Linear):
    def __init__(self):
        seed(0)
        super().__init__(6, 5, device=DEVICE)

    def forward(self, batch):
        return super().forward(batch["x"].to(DEVICE).mean(1))


def classify(model, batch):
    scores = model(batch)
    loss = nn.functional.cross_entropy(scores, batch["class"].to(DEVICE))
    return {"loss": loss, "scores": scores, "classes": batch["class"].tolist()}


def with_inf(lengths=(10, 12, 14, 16) * 3):
    items = items_of(lengths)
    items[9]["x"][1, 1] = INF
    return DataLoader(items, 4, collate_fn=collate)


def test_the_loops_changes_stay_and_each_result_keeps_its_place(guard):
    model, loss = guard.model(Pooled()), guard.loss(classify)
    for batch in guard.loader(with_inf()):
        batch["class"].add_(1).remainder_(5)
        result = loss(model, batch)
        result["loss"].backward()
    assert result["classes"] == [4, 4, 1, 2] and quarantine(guard) == {"u9"}
    assert torch.allclose(result["scores"][1], result["scores"][[0, 2, 3]].mean(0))


def test_a_row_that_goes_with_its_partner_is_not_blamed(guard):
    def in_pairs(model, batch):
        return model(batch).view(-1, 2, 5).prod(1).square().mean()

    train(with_inf(), guard, Pooled(), loss=in_pairs)
    assert "with u8, since the function takes rows in groups" in guard.incidents[0].message
    assert seen(guard) == [("non-finite-input", "dropped", "u9")] and guard.summary().lost == 2


def test_a_model_that_fails_on_odd_widths_has_a_bug(guard):
    def halves(model, batch):
        return model(batch).sum() + batch["x"].unflatten(1, (-1, 2)).sum()

    data = DataLoader(items_of([10, 12, 14, 16, 11, 12, 14, 17]), 4, collate_fn=collate)
    with pytest.raises(RuntimeError):
        train(data, guard, Pooled(), loss=halves)
    assert quarantine(guard) == set() and guard.summary().lost == 0


def test_padding_with_nan_is_no_fault(make_guard):
    guard, items = make_guard("strict"), items_of([10, 12, 14])
    batch = collate(items) | {"target": pad_sequence([i["x"] for i in items], True, NAN)}
    train([batch] * 2, guard, Pooled(), loss=lambda model, batch: classify(model, batch)["loss"])
    assert guard.incidents == []


def test_the_budget_counts_the_rows_of_clean_batches_too(make_guard):
    guard = make_guard("skip", limits=Limits(budget_warmup=1, max_lost_share=0.2))
    data = [collate(items_of([10, 12, 14, 16], 4 * at)) for at in range(24)]
    for batch in data[7::8]:
        batch["x"][1, 1, 1] = NAN
    train(data, guard, Pooled(), loss=lambda model, batch: classify(model, batch)["loss"])
    assert guard.summary().lost == 12 and guard.summary().seen > 90


@on_cpu
def test_relative_lengths_that_repeat_are_no_table():
    batch = {"x": torch.ones(4, 9, 6), "relative": torch.tensor([0.5, 1.0, 0.75, 0.25])}
    slicer = Slicer(batch, 4, [sample_of(batch, 4)] * 3)
    assert slicer.pick([0, 1, 3])["relative"].tolist() == [0.5, 1.0, 0.25]


@on_cpu
def test_tokens_are_no_pairs_where_the_longest_has_as_many_as_the_batch_has_rows():
    def batch(counts):
        rows = [torch.arange(count) + count for count in counts]
        return {"tokens": pad_sequence(rows, True), "token_lengths": torch.tensor(counts)}

    slicer = Slicer(batch([3, 2, 3]), 3, [sample_of(batch([2, 4, 3, 3]), 4)])
    assert same(slicer.pick([0, 1]), batch([3, 2]))
