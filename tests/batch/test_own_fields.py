"""The fields that a user adds to a batch in a known layout."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from ..helpers import NAN, same, seen
from ..loops import lhotse_batch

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
    "phrases": lambda rows: torch.arange(21).view(7, 3),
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


def test_the_row_of_each_packed_token_costs_the_batch(guard):
    batch = tokenised("faulty", "flat")
    batch["row_of_token"] = torch.arange(4).repeat_interleave(batch["token_lens"])
    batch["inputs"][1, 3] = NAN
    assert list(guard.loader([batch])) == []
    assert [each[:2] for each in seen(guard)] == [("non-finite-input", "skipped")]
