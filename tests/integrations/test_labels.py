"""Slips in a decoder's labels, against real Whisper and GPT-2 models in a plain loop."""

import pytest
import torch
from torch.nn.functional import cross_entropy, pad

transformers = pytest.importorskip("transformers")
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMES = range(30, 37)
SOUND = GERMAN, TRANSCRIBE, NO_TIMES


def whisper(**generation):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sides = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.WhisperConfig(
        vocab_size=40, num_mel_bins=8, d_model=8, max_source_positions=10, pad_token_id=END,
        bos_token_id=END, eos_token_id=END, decoder_start_token_id=START,
        begin_suppress_tokens=None, **sides,
    )  # fmt: skip
    model = transformers.WhisperForConditionalGeneration(config)
    tables = {
        "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
        "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        "is_multilingual": True,
    }
    vars(model.generation_config).update({**tables, **generation})
    return model


def batch_of(prompt=SOUND, end=(END,)):
    rows = [torch.tensor([*prompt, *torch.randperm(20)[:n].tolist(), *end]) for n in (5, 3)]
    labels = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
    return {"input_features": torch.randn(2, 8, 20), "labels": labels}


def advice(guard, model, make, loss=lambda model, batch: model(**batch).loss):
    torch.manual_seed(0)
    model, loss = guard.model(model), guard.loss(loss)
    for batch in guard.loader([make(number) for number in range(18)]):
        loss(model, batch).backward()
    assert {(each.code, each.action) for each in guard.incidents} <= {("bad-token", "logged")}
    return " | ".join(each.message for each in guard.incidents)


@pytest.mark.parametrize(
    ("generation", "labels", "words"),
    [
        ({"language": "de", "task": "transcribe"}, {}, ""),
        ({"language": "German"}, {}, ""),
        ({"is_multilingual": False}, {"prompt": [NO_TIMES]}, ""),
        ({}, {"prompt": [GERMAN, TRANSLATE]}, ""),
        ({}, {"end": []}, "no label is the end token, 30"),
        ({}, {"prompt": [NO_TIMES]}, "no language and no task token"),
        ({"language": "<|en|>"}, {}, "labels is <|de|>, and decoding's prompt will have <|en|>"),
        ({"task": "translate"}, {}, "the task of the labels is transcribe"),
        ({}, {"prompt": [START, *SOUND]}, "shifted twice"),
    ],
)
def test_whispers_labels(make_guard, generation, labels, words):
    said = advice(make_guard("strict"), whisper(**generation), lambda _: batch_of(**labels))
    assert words in said and said.count("[bad-token]") == bool(words)


def test_many_languages_and_a_few_rows_that_were_cut_off_are_no_slip(guard):
    def make(number):
        return batch_of([ENGLISH + (number < 10), TRANSCRIBE], [END] * (number > 3))

    assert advice(guard, whisper(language="en"), make) == ""


def test_a_loss_that_shifts_what_the_model_has_shifted(guard):
    def loss(model, batch):
        labels = pad(batch["labels"][:, 1:], (0, 1), value=-100)
        inputs = pad(batch["labels"].clamp(min=0), (1, -1), value=START)
        logits = model(batch["input_features"], decoder_input_ids=inputs).logits
        return cross_entropy(logits.mT, labels)

    assert "shifted twice" in advice(guard, whisper(), lambda _: batch_of(), loss)


@pytest.mark.parametrize(("shift", "words"), [(0, "not shifted"), (1, ""), (2, "shifted twice")])
def test_inputs_that_the_collator_has_made(guard, shift, words):
    def make(_):
        batch = batch_of()
        inputs = pad(batch["labels"].clamp(min=0), (shift, -shift), value=START)
        return {**batch, "decoder_input_ids": inputs}

    said = advice(guard, whisper(), make)
    assert words in said and bool(said) == bool(words)


@pytest.mark.parametrize("shifts", [False, True])
def test_an_llm_inside_the_users_model(guard, shifts):
    config = transformers.GPT2Config(
        vocab_size=40,
        n_positions=16,
        n_embd=8,
        n_layer=1,
        n_head=2,
        eos_token_id=END,
        bos_token_id=END,
    )
    model = torch.nn.ModuleDict({"llm": transformers.GPT2LMHeadModel(config)})

    def make(_):
        batch = batch_of()
        batch["input_ids"] = batch["labels"].clamp(min=0)
        batch["labels"][:, :3] = -100
        return {**batch, "labels": pad(batch["labels"], (-shifts, +shifts), value=-100)}

    def loss(model, batch):
        return model["llm"](input_ids=batch["input_ids"], labels=batch["labels"]).loss

    said = advice(guard, model, make, loss)
    assert "shifted twice" in said if shifts else said == ""
