"""The fields that a user adds to a batch in a known layout."""

import pytest
import torch
from lhotse.dataset import K2SpeechRecognitionDataset
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from trainguard import Layout

from ..helpers import NAN, same, seen
from ..loops import lhotse_batch
from ..speech import dataset_of, loader_of, make_cuts

ROWS = {
    "first": ([40, 30, 22, 20], [3, 6, 4, 2]),
    "second": ([44, 31, 25, 18], [5, 2, 3, 7]),
    "faulty": ([48, 33, 26, 21], [4, 9, 2, 5]),
}

FIELDS = {
    "flat": lambda rows: torch.cat(rows),
    "padded": lambda rows: pad_sequence(rows, True),
    "time first": lambda rows: pad_sequence(rows),
    "num_tokens": lambda rows: sum(map(len, rows)),
    "batch_size": len,
    "chunk_size": lambda rows: 4,
}


def tokenised(name, field, without=()):
    pairs = [pair for row, pair in enumerate(zip(*ROWS[name])) if row not in without]
    rows = [torch.arange(count).flip(0) + frames for frames, count in pairs]
    batch = lhotse_batch([frames for frames, _ in pairs])
    return batch | {field: FIELDS[field](rows), "token_lens": torch.tensor(list(map(len, rows)))}


@pytest.mark.parametrize("earlier", [(), ("first", "second")], ids=["at once", "later"])
@pytest.mark.parametrize("field", FIELDS)
def test_they_are_as_if_the_row_had_never_been_there(guard, field, earlier):
    data = [tokenised(name, field) for name in (*earlier, "faulty")]
    data[-1]["inputs"][1, 3] = NAN
    *_, fixed = guard.loader(data)
    expected = tokenised("faulty", field, without=[1])
    assert [each[:2] for each in seen(guard)] == [("non-finite-input", "dropped")]
    assert same(fixed[field], expected[field]) and same(fixed["token_lens"], expected["token_lens"])


@pytest.mark.parametrize(
    "indexes",
    [lambda counts: torch.arange(4).repeat_interleave(counts), lambda c: torch.where(c > 3)[0][1:]],
    ids=["the row of each token", "some rows"],
)
def test_indexes_of_rows_cost_a_batch_that_cannot_be_collated_again(guard, indexes):
    data = [tokenised(name, "flat") for name in ROWS]
    data = [batch | {"rows": indexes(batch["token_lens"])} for batch in data]
    data[2]["inputs"][1, 3] = NAN
    assert len(list(guard.loader(data))) == 2
    assert [each[:2] for each in seen(guard)] == [("non-finite-input", "skipped")]


def test_lengths_that_fit_another_field_by_chance_cut_none_of_its_tokens_off(guard):
    batch = tokenised("faulty", "padded") | {"phone_lens": torch.tensor([2, 9, 3, 1])}
    batch["inputs"][1, 3] = NAN
    (fixed,) = guard.loader([batch])
    assert same(fixed["padded"], tokenised("faulty", "padded", without=[1])["padded"])


def translated(numbers):
    """Only the utterances with an odd number have a translation."""
    rows = [row for row, number in enumerate(numbers) if number % 2]
    words = [torch.full((numbers[row],), numbers[row]) for row in rows] or [torch.zeros(0)]
    return {"rows": torch.tensor(rows).long(), "translations": pad_sequence(words, True)}


def numbers_in(batch):
    return [int(text[3]) for text in batch["supervisions"]["text"]]


class Translating(K2SpeechRecognitionDataset):
    spoilt = None

    def __getitem__(self, cuts):
        batch = super().__getitem__(cuts)
        batch["inputs"][torch.tensor(numbers_in(batch)) == self.spoilt] = NAN
        return batch | translated(numbers_in(batch))


def of_cuts(folder, spoilt, workers):
    dataset = Translating(input_strategy=dataset_of().input_strategy)
    dataset.spoilt = spoilt
    return loader_of(make_cuts(folder, 4), dataset=dataset, num_workers=workers), None


def of_items(folder, spoilt, workers):
    def collate(items):
        numbers = [each["number"] for each in items]
        inputs = pad_sequence([each["audio"] for each in items], True)
        lengths = torch.tensor([len(each["audio"]) for each in items])
        texts = {"text": [f"cut{number}" for number in numbers]}
        return {"inputs": inputs, "lengths": lengths, "supervisions": texts} | translated(numbers)

    items = [
        {"number": n, "audio": torch.randn(20 + n, 6) * (NAN if n == spoilt else 1)}
        for n in (3, 2, 1, 0)
    ]
    layout = Layout(inputs="inputs", lengths="lengths", ids=("supervisions", "text"))
    return DataLoader(items, 4, collate_fn=collate, num_workers=workers), layout


def fits_without_two(batch):
    expected = translated([3, 1, 0])
    return numbers_in(batch) == [3, 1, 0] and same({key: batch[key] for key in expected}, expected)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", [of_cuts, of_items])
def test_the_loader_collates_the_other_rows_again(make_guard, tmp_path, source, workers):
    data, layout = source(tmp_path, 2, workers)
    guard = make_guard(layout=layout)
    (fixed,) = guard.loader(data)
    assert fits_without_two(fixed)
    assert seen(guard) == [("non-finite-input", "dropped", "cut2")]


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("source", [of_cuts, of_items])
def test_so_does_the_search_for_a_row_and_its_exclusion(make_guard, tmp_path, source, is_moved):
    def loss(model, batch):
        if 2 in numbers_in(batch):
            raise KeyError("ß")
        return model(batch["inputs"]).mean() * fits_without_two(batch)

    data, layout = source(tmp_path, None, 0)
    for lost, excluded in (1, 0), (0, 1):
        guard = make_guard(layout=layout)
        model = guard.model(torch.nn.Linear(6, 2))
        loader = guard.loader(data, exclude=["cut2"] * excluded)
        (batch,) = loader
        batch = {k: v.clone() if is_moved and torch.is_tensor(v) else v for k, v in batch.items()}
        guard.loss(loss)(model, batch).backward()
        assert model.bias.grad.all()
        assert (guard.summary().lost, guard.summary().excluded) == (lost, excluded)
        guard.close()
