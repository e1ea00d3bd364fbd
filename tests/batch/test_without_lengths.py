"""A batch that shows no lengths still gets an unalignable row named, and never a wrong one."""

import pytest
import torch
from torch.nn.functional import ctc_loss
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence

from ..helpers import quarantine, seen, train
from .test_items import items, loader


def columns(batch):
    return [each["audio"] for each in batch], [torch.tensor(each["tokens"]) for each in batch]


# For each form of the inputs: what the collate function makes, and how the loss pads that.
FORMS = {
    "time last": (lambda audio: pad_sequence(audio, True).transpose(1, 2), lambda x: x.mT * 1.1),
    "a list": (list, lambda audio: pad_sequence(audio, True)),
    "packed": (lambda a: pack_sequence(a, False), lambda x: pad_packed_sequence(x, True)[0]),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("reverses", ["nothing", "collate", "loss"])
@pytest.mark.parametrize("form", FORMS)
def test_an_unalignable_row_is_its_item_or_has_no_name(guard, form, reverses, workers):
    make, pad = FORMS[form]

    def collate(batch):
        audio, tokens = columns(batch[::-1] if reverses == "collate" else batch)
        return make(audio), torch.cat(tokens), torch.tensor(list(map(len, tokens)))

    def loss(model, batch):
        inputs, tokens = pad(batch[0]), list(batch[1].split(batch[2].tolist()))
        inputs, tokens = (inputs.flip(0), tokens[::-1]) if reverses == "loss" else (inputs, tokens)
        scores = model(inputs).transpose(0, 1)
        return ctc_loss(scores, torch.cat(tokens), [len(scores)] * 4, list(map(len, tokens)))

    data = items(8, lengths=(14, 22, 18, 20, 16), tokens=lambda n: [1 + n % 6, 2])
    data[5]["tokens"] = [1, 2] * 9
    train(loader(data, collate, num_workers=workers, shuffle=False), guard, loss=loss)
    named = () if reverses == "loss" else ("item 5",)
    assert seen(guard) == [("unalignable", "dropped", *named)] and quarantine(guard) == {*named}
