"""Rows get the names of their dataset's items, whatever the collate function does."""

import collections
import functools
import multiprocessing
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, Subset

from trainguard import GuardError, Limits, quarantined
from trainguard.incidents import scores

from ..helpers import (
    DEVICE,
    FEATURES,
    NAN,
    Calls,
    compute_loss,
    net,
    quarantine,
    same,
    seed,
    seen,
    state,
    train,
)
from ..loops import collector_off


def items(count=12, lengths=(24, 24, 20), **columns):
    """Many tie in length and in transcript."""
    seed(1)
    return [
        {
            "audio": torch.randn(lengths[n % len(lengths)], FEATURES),
            "tokens": [1, 2, 3 + n % 2],
            **{name: make(n) for name, make in columns.items()},
        }
        for n in range(count)
    ]


def collate(batch, order=list, change=lambda audio: audio, shift=0):
    batch = order(batch)
    audio = [change(each["audio"]) for each in batch]
    tokens = [torch.tensor(each["tokens"]) + shift for each in batch]
    sizes = (torch.tensor(list(map(len, each))) for each in (audio, tokens))
    return pad_sequence(audio, True), next(sizes), pad_sequence(tokens, True), next(sizes)


COLLATES = {
    "plain": collate,
    "sorts": functools.partial(collate, order=lambda b: sorted(b, key=lambda e: len(e["audio"]))),
    "reverses": functools.partial(collate, order=lambda batch: batch[::-1]),
    "shuffles": functools.partial(collate, order=lambda batch: random.sample(batch, len(batch))),
    "computes": functools.partial(collate, order=lambda b: b[::-1], change=torch.tanh, shift=1),
}


def loader(data, function=collate, **options):
    return DataLoader(data, 4, **{"shuffle": True, **options}, collate_fn=function)


@pytest.mark.parametrize("kind", COLLATES)
@pytest.mark.parametrize("number", range(3))
def test_a_bad_row_is_its_item(guard, kind, number):
    data = items()
    data[5]["audio"][2, 1], data[7]["tokens"] = NAN, [1, 2] * 9
    seed(number)
    train(loader(data, COLLATES[kind]), guard)
    found = {each.code: each for each in guard.incidents}
    assert {code: list(each.ids) for code, each in found.items()} == {
        "non-finite-input": ["item 5"],
        "unalignable": ["item 7"],
    }
    assert quarantine(guard) == {"item 5", "item 7"} and "item 7" in found["unalignable"].message


@pytest.mark.parametrize("kind", COLLATES)
def test_a_clean_run_is_bit_identical_and_collates_nothing_twice(guard, kind):
    calls = Calls()

    def counted(batch):
        calls.append(len(batch))
        return COLLATES[kind](batch)

    runs = [state(train(loader(items(), counted), each)[0]) for each in (guard, None)]
    assert same(*runs) and calls == [4] * 6


def test_without_proof_no_item_is_named(guard):
    data = items(4, (24,))
    data[1]["audio"][20, 1] = NAN
    noisy = functools.partial(COLLATES["shuffles"], change=lambda a: a + torch.randn_like(a))
    train(loader(data, noisy), guard)
    assert [each.code for each in guard.incidents] == ["non-finite-input"] and not quarantine(guard)


@pytest.mark.parametrize(
    ("columns", "name"),
    [
        ({"id": "u{}".format, "path": "{}.wav".format}, "u5"),
        ({"path": "{}.wav".format}, "5.wav"),
        ({"path": "{}.wav".format, "offset": float}, "item 5"),
        ({"id": lambda n: "same"}, "item 5"),
        ({}, "item 5"),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_the_name_reaches_the_quarantine_and_exclude_takes_it(
    make_guard, tmp_path, columns, name, workers
):
    data = items(**columns)
    data[5]["audio"][2] = NAN
    train(loader(data, num_workers=workers), make_guard(run_dir=tmp_path))
    assert quarantined(tmp_path) == {name}
    second = make_guard("strict")
    assert sum(len(b[0]) for b in second.loader(loader(data), exclude=quarantined(tmp_path))) == 11


def test_scores_are_stored_under_those_names(make_guard, tmp_path):
    train(loader(items(), COLLATES["shuffles"]), make_guard(run_dir=tmp_path))
    keys = [key for chunk, _ in scores.read(tmp_path / "scores-rank0.bin") for key in chunk.keys]
    assert sorted(keys) == sorted(scores.key_of(f"item {n}") for n in range(12))


def test_each_dataset_has_its_own_item_5(make_guard, tmp_path):
    good, bad, guard = items(), items(), make_guard(run_dir=tmp_path)
    bad[5]["audio"][2] = NAN
    for _ in range(2):
        list(guard.loader(loader(list(bad)), training=False))
        list(guard.loader(loader(good), training=True))
    assert quarantined(tmp_path) == {"item 5 of the evaluation set"}
    again, ids = make_guard("strict"), quarantined(tmp_path)
    sizes = [
        sum(len(batch[0]) for batch in again.loader(loader(data), training=trains, exclude=ids))
        for data, trains in ((good, True), (bad, False))
    ]
    assert sizes == [12, 11]


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_the_sets_keep_their_names_if_the_step_sets_the_mode(guard, is_pretrained):
    data, held_out = items(), items(8)
    data[5]["audio"][2], held_out[1]["audio"][2] = NAN, NAN
    model, loss = guard.model(net()).train(not is_pretrained), guard.loss(compute_loss)
    for _ in range(2):
        for batch in guard.loader(loader(data)):
            loss(model.train(), batch).backward()
        for batch in guard.loader(loader(held_out, shuffle=False)):
            with torch.no_grad():
                loss(model.eval(), batch)
    assert quarantine(guard) == {"item 5", "item 1 of the evaluation set"}


def test_a_set_that_is_made_anew_keeps_its_name_while_the_old_one_is_held(guard):
    held = []
    for folder in "aab":
        data = items(path=lambda number, folder=folder: f"{folder}/{number % 2}")
        data[5]["audio"][2] = NAN
        held.append(guard.loader(loader(data), training=False))
        list(held[-1])
    assert quarantine(guard) == {"item 5 of the evaluation set", "item 5 of evaluation set 2"}


def test_a_prefetchers_thread_does_not_rewind_the_random_stream(guard):
    class Drawn(list):
        def __getitem__(self, index):
            # This stands for what training draws while the item loads.
            draws.append(float(torch.rand(())))
            return super().__getitem__(index)

    data, draws = Drawn(items()), []
    data[5]["audio"][2] = NAN
    with ThreadPoolExecutor(1) as thread:
        thread.submit(list, guard.loader(loader(data, shuffle=False))).result()
    assert quarantine(guard) == {"item 5"} and len(set(draws)) == len(draws) > 13


def test_a_datasets_own_timeout_costs_its_item(guard):
    def too_slow(*_):
        raise TimeoutError

    class Limited(list):
        def __getitem__(self, index):
            signal.signal(signal.SIGALRM, too_slow)
            if index == 5:
                signal.raise_signal(signal.SIGALRM)
            return super().__getitem__(index)

    list(guard.loader(loader(Limited(items()), num_workers=1)))
    assert seen(guard) == [("load-error", "dropped", "item 5")]


class Files(list):
    missing = frozenset()

    def __getitem__(self, index):
        if index in self.missing:
            raise FileNotFoundError(index)
        return super().__getitem__(index)


def test_an_item_that_fails_to_load_is_quarantined_until_it_loads(make_guard, tmp_path):
    data, guard = Files(items()), make_guard(run_dir=tmp_path)
    guarded, data.missing = guard.loader(loader(data)), {3}
    list(guarded)
    assert quarantined(tmp_path) == {"item 3"} and seen(guard) == [
        ("load-error", "dropped", "item 3")
    ]
    data.missing = set()
    list(guarded)
    assert quarantined(tmp_path) == set()


def test_an_outage_from_the_start_stops_a_short_run_and_quarantines_no_item(make_guard, tmp_path):
    data = Files(items())
    data.missing = set(range(12))
    with pytest.raises(GuardError, match="none of the 3 batches"):
        next(iter(make_guard(run_dir=tmp_path).loader(loader(data))))
    assert quarantined(tmp_path) == set()


def test_a_dataset_that_takes_a_list_of_indexes(guard):
    class Whole(list):
        def __getitem__(self, indexes):
            return collate([list.__getitem__(self, index) for index in indexes[::-1]])

    data = Whole(items(8))
    list.__getitem__(data, 5)["audio"][2] = NAN
    sampler = BatchSampler(SequentialSampler(data), 4, False)
    list(guard.loader(DataLoader(data, None, sampler=sampler)))
    assert quarantine(guard) == {"item 5"}


@pytest.mark.parametrize("reverses", [False, True])
def test_computed_rows_are_named_by_a_list_of_lengths_that_are_halved_already(guard, reverses):
    """As in the DeepSpeech2 tutorial. The counts of tokens come first, and are no lengths."""
    data = [(torch.randn(10 * n), "ab" * size) for n, size in ((30, 2), (22, 9), (40, 3), (34, 11))]

    def collate(batch):
        batch = batch[::-1] if reverses else batch
        inputs = [audio.view(-1, 10)[:, :6].tanh() for audio, _ in batch]
        targets = [torch.tensor([1.0, 2.0] * (len(text) // 2)) for _, text in batch]
        padded = [torch.nn.utils.rnn.pad_sequence(each, True) for each in (inputs, targets)]
        return *padded, list(map(len, targets)), [len(each) // 2 for each in inputs]

    def loss(model, batch):
        scores = model(batch[0].to(DEVICE)).transpose(0, 1)
        return torch.nn.functional.ctc_loss(scores, batch[1].long().to(DEVICE), batch[3], batch[2])

    train(DataLoader(data, 4, collate_fn=collate), guard, loss=loss)
    assert quarantine(guard) == {"item 1", "item 3"}


@pytest.mark.parametrize(("bad", "name"), [(1, "item 1"), (2, "evaluation batch 1 row 2")])
def test_computed_rows_that_tie_cost_no_other_row_its_name(guard, bad, name):
    """Items 2 and 3 have as many frames, and the tokens show nothing of their texts."""
    data = [
        (torch.randn(n), "long" if at == bad else "ok")
        for at, n in enumerate((400, 300, 203, 207, 100))
    ]

    def collate(batch):
        batch = sorted(batch, key=lambda item: -(len(item[0]) // 10))
        inputs = [audio.unfold(0, 10, 10)[:, :6].tanh() for audio, _ in batch]
        targets = [torch.tensor([1, 2] * (15 if text == "long" else 1)) for _, text in batch]
        padded = [torch.nn.utils.rnn.pad_sequence(each, True) for each in (inputs, targets)]
        return *padded, list(map(len, inputs)), list(map(len, targets))

    @guard.loss
    def loss(model, batch):
        scores, frames = model(batch[0].to(DEVICE)).transpose(0, 1), [n // 2 for n in batch[2]]
        return torch.nn.functional.ctc_loss(scores, batch[1].to(DEVICE), frames, batch[3]), len(
            frames
        )

    model = guard.model(net()).eval()
    with torch.no_grad():
        assert [
            loss(model, b)[1] for b in guard.loader(DataLoader(data, 5, collate_fn=collate))
        ] == [4]
    assert [each.ids[0].removesuffix(" of the evaluation set") for each in guard.incidents] == [
        name
    ]
    assert len(quarantine(guard)) == (bad == 1)


def test_an_unknown_layout_names_its_items_too(guard):
    data = items(id="u{}".format)
    data[5]["audio"][2, 1], data[7]["tokens"] = NAN, [1, 2] * 9

    def unknown(batch):
        return dict(zip("wxyz", COLLATES["reverses"](batch)))

    train(
        loader(data, unknown, shuffle=False, drop_last=True),
        guard,
        loss=lambda m, batch: compute_loss(m, batch.values()),
    )
    assert seen(guard) == [("non-finite-input", "dropped", "u5"), ("unalignable", "dropped", "u7")]
    data[5]["audio"][2, 1] = 0
    train(loader(data, unknown), guard, loss=lambda m, batch: compute_loss(m, batch.values()))
    assert seen(guard)[2:] == [("unalignable", "dropped", "u7")]


@pytest.mark.parametrize("column", ["id", "path", "audio"])
def test_a_hugging_face_table_is_named_by_its_first_unique_column(guard, column):
    datasets = pytest.importorskip("datasets")
    names = [f"clip{n}.wav" for n in range(8)]
    own = [{"path": name, "bytes": None} for name in names] if column == "audio" else names
    table = datasets.Dataset.from_dict({"id": [0, 0, 1, 1] * 2, "n": range(8), column: own})
    if column == "audio":
        table = table.cast_column("audio", datasets.Audio(decode=False))
    data = items(8)
    data[5]["audio"][2] = NAN

    def load(rows):
        if 2 in rows["n"]:
            raise FileNotFoundError
        return {key: [data[n][key] for n in rows["n"]] for key in ("audio", "tokens")}

    list(guard.loader(loader(Subset(table.shuffle(0).with_transform(load), range(7, -1, -1)))))
    assert quarantine(guard) == {"clip2.wav", "clip5.wav"}


@pytest.mark.parametrize("form", [torch.tensor, iter, tuple])
def test_a_batch_sampler_may_give_its_indexes_in_any_form(guard, form):
    data = items(8)
    data[5]["audio"][2] = NAN
    batches = DataLoader(data, batch_sampler=[form([0, 1, 2]), form([4, 5, 6])], collate_fn=collate)
    assert [len(batch[0]) for batch in guard.loader(batches, exclude={"item 1"})] == [2, 2]
    assert quarantine(guard) == {"item 5"}


def test_looking_at_an_item_runs_none_of_its_code(guard):
    reads = []

    class Lazy(collections.UserDict):
        def __getitem__(self, key):
            reads.append(key)
            return super().__getitem__(key)

    odd = {
        "words": lambda n: [[0.1, 0.2] * 99, [0.3]],
        "graph": lambda n: torch.eye(30).to_sparse(),
    }
    list(guard.loader(loader([Lazy(each) for each in items(4, **odd)])))
    assert sorted(reads) == ["audio"] * 4 + ["tokens"] * 4


def test_an_iterable_dataset_is_named_by_its_own_ids_only(guard):
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self, **columns):
            self.data = items(4, **columns)
            self.data[1]["audio"][2] = NAN

        def __iter__(self):
            return iter(self.data)

    for columns in ({}, {"id": lambda n: "same"}, {"id": "u{}".format}):
        batches = guard.loader(loader(Stream(**columns), shuffle=False), exclude={"item 0", "u2"})
        assert len(next(iter(batches))[0]) == 3 - ("u0" in batches.dataset.data[0].get("id", ""))
    assert quarantine(guard) == {"u1"} and len(guard.incidents) == 3


@pytest.mark.parametrize(("order", "share"), [("plain", 1), ("sorts", 0), ("shuffles", 0)])
def test_computed_rows_that_tie_are_named_only_if_the_order_is_seen_to_stay(
    make_guard, order, share
):
    data = items(64, (40, 40, 30, 30, 20, 20, 10, 10))
    computes = functools.partial(COLLATES[order], change=torch.tanh, shift=1)
    guard, names = make_guard(), []
    seed(0)
    for batch in guard.loader(DataLoader(data, 16, shuffle=True, collate_fn=computes)):
        rows = guard._internals.reporter.tracker.handouts.in_flight[-1].info.utterances
        names += [(each.id, batch[0][each.row, 0]) for each in rows if not each.positional]
    assert share * 64 <= len(names) <= max(share * 64, 4)
    assert all(same(first, data[int(name[5:])]["audio"][0].tanh()) for name, first in names)


def test_ids_that_are_row_numbers_say_of_which_dataset(guard):
    data = items(id=int)
    data[5]["audio"][2] = NAN
    list(guard.loader(loader(data), training=False))
    assert quarantine(guard) == {"5 of the evaluation set"}


def normalised(inputs, *rest):
    return (inputs - inputs.mean()) / inputs.std(), *rest


@pytest.mark.parametrize("workers", [0, 1])
def test_a_nan_is_named_in_a_tuple_whose_lengths_are_not_believed(guard, workers):
    data = items(16, lengths=(20, 40, 18, 50))
    data[13]["audio"][2, 1] = NAN
    batches = loader(data, lambda b: normalised(*cut_short(b)), num_workers=workers, shuffle=False)
    train(batches, guard, loss=clamping)
    assert quarantine(guard) == {"item 13"}


def test_a_length_that_is_only_rounded_up_is_not_quarantined(guard):
    def rounded_up(batch):
        inputs, lengths, *rest = collate(batch)
        return inputs, lengths + 1, *rest

    train(loader(items(4, lengths=(24, 20, 18, 16)), rounded_up), guard)
    assert seen(guard) == [("bad-length", "repaired", "item 0")] and quarantine(guard) == set()


def cut_short(batch):
    inputs, *rest = collate(batch)
    return inputs[:, :24], *rest


def clamping(model, batch):
    inputs, lengths, *rest = batch
    return compute_loss(model, (inputs, lengths.clamp(max=inputs.shape[1]), *rest))


LONG = (24, 20, 40, 18, 24, 19, 21, 33)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("moved", [False, True])
def test_rows_that_the_collate_function_cuts_short_train_as_they_do_unguarded(
    guard, workers, moved
):
    def run(guard):
        data = loader(items(16, LONG), cut_short, num_workers=workers, shuffle=False)
        data, loss = (guard.loader(data), guard.loss(clamping)) if guard else (data, clamping)
        given = ([each.clone() for each in batch] for batch in data) if moved else data
        return state(train(given, loss=loss)[0])

    assert same(run(guard), run(None))
    assert seen(guard) == [("bad-length", "logged", "item 2")] and guard.summary().lost == 0


def test_rows_that_are_cut_short_end_no_run_if_the_loss_rejects_them(guard):
    lengths = (24, 20, 40, 18), (24, 30, 29, 28), (27, 28, 29, 30), (24, 20, 18, 16)
    train(loader(items(16, sum(lengths, ())), cut_short, shuffle=False), guard)
    assert [each.action for each in guard.incidents] == ["logged", "dropped", "dropped", "skipped"]
    assert quarantine(guard) == {f"item {n}" for n in (2, 5, 6, 7)}
    assert (guard.summary().steps, guard.summary().lost) == (4, 8)


def test_a_row_that_is_cut_short_is_dropped_on_request_and_only_then(make_guard, tmp_path):
    data = items(8, LONG, id=lambda n: f"utt-{n}")
    first = make_guard(run_dir=tmp_path, overrides={"bad-length": "repair"})
    train(loader(data, cut_short, shuffle=False), first, loss=clamping)
    assert quarantined(tmp_path) == {"utt-2", "utt-7"}
    first.close()
    second = make_guard()
    excluding = second.loader(loader(data, cut_short, shuffle=False), exclude=quarantined(tmp_path))
    train(excluding, second, loss=clamping)
    assert (second.summary().seen, second.summary().lost) == (8, 0)


def test_a_length_that_no_item_has_is_still_dropped(guard):
    def wrong(batch):
        inputs, lengths, *rest = collate(batch)
        return inputs, lengths.masked_fill(lengths == 18, 29), *rest

    train(loader(items(4, (24, 20, 18, 16)), wrong), guard, loss=clamping)
    assert seen(guard) == [("bad-length", "dropped", "item 2")]


def test_an_item_that_is_a_whole_batch_is_not_quarantined_for_one_row(guard):
    data = items()
    data[6]["audio"][2, 1] = NAN
    buckets = [collate(data[start : start + 4]) for start in (0, 4, 8)]
    train(DataLoader(buckets, 1, collate_fn=lambda batch: batch[0]), guard)
    assert seen(guard) == [("non-finite-input", "dropped", "item 1 row 2")]
    assert quarantine(guard) == set() and guard.summary().lost == 1


def test_a_batch_that_is_a_list_of_items_loses_one_of_them(guard):
    data = items(id="u{}".format)
    data[5]["audio"][2, 1] = NAN
    train(loader(data, list), guard, loss=lambda model, batch: compute_loss(model, collate(batch)))
    assert seen(guard) == [("non-finite-input", "dropped", "u5")] and guard.summary().lost == 1


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("kind", "lengths"),
    [
        ("computes", range(14, 26)),
        *((k, [4, 5, 5, 14, 20]) for k in ("plain", "sorts", "shuffles")),
    ],
)
def test_an_unalignable_row_of_a_dict_is_its_item(make_guard, tmp_path, kind, lengths, workers):
    def as_dict(batch):
        inputs, *rest = COLLATES[kind](batch)
        return dict(zip(["feats", "frames", "tokens", "counts"], [inputs * 1.1, *rest]))

    def loss(model, batch):
        return compute_loss(model, tuple(batch.values()))

    data = items(lengths=lengths, tokens=lambda n: [1 + n % 6])
    data[7]["tokens"] = [1, 2] * 9
    for expected in [("unalignable", "dropped", "item 7")], []:
        guard, plain = make_guard(run_dir=tmp_path), loader(data, as_dict, num_workers=workers)
        train(guard.loader(plain, exclude=quarantined(tmp_path)), guard, loss=loss)
        assert seen(guard) == expected
        guard.close()


def test_nan_in_audio_past_lengths_that_count_frames_is_no_padding(guard):
    audio, frames = torch.randn(4, 800), torch.tensor([10, 9, 8, 7])
    audio[1, 300:] = NAN
    (batch,) = guard.loader([(audio, frames, torch.ones(4, 2).long(), torch.full((4,), 2))])
    assert seen(guard) == [("non-finite-input", "dropped", "batch 1 row 1")]
    assert torch.equal(batch[0], audio[[0, 2, 3]])


def with_babble(batch):
    others = [random.choice([each for each in batch if each is not own]) for own in batch]
    mixed = (own["audio"] + other["audio"].mean() for own, other in zip(batch, others))
    return collate([{**own, "audio": audio} for own, audio in zip(batch, mixed)])


def without_short_ones(batch):
    return collate([each for each in batch if len(each["audio"]) > 20])


@pytest.mark.parametrize("function", [with_babble, without_short_ones])
def test_a_collate_function_that_refuses_one_sound_item_gets_none_blamed(guard, function):
    data = Files(items())
    data.missing = {5}
    train(loader(data, function, shuffle=False), guard)
    assert seen(guard) == [("load-error", "dropped", "item 5")] and guard.summary().lost == 1


def test_a_nan_that_babble_has_spread_gets_only_its_source_quarantined(guard):
    data = items(lengths=range(14, 26))
    data[5]["audio"][2, 1] = NAN
    for _ in range(6):
        train(loader(data, with_babble), guard)
    assert guard.summary().lost > 6 and quarantine(guard) == {"item 5"}


@pytest.mark.parametrize("workers", [0, 1])
def test_bad_noise_that_the_dataset_draws_gets_no_speech_quarantined(guard, workers):
    class Noisy(list):
        def __getitem__(self, index):
            own = super().__getitem__(index)
            return {**own, "audio": own["audio"] + (NAN if random.random() < 0.05 else 0.1)}

    train(loader(Noisy(items(120)), num_workers=workers), guard)
    assert guard.summary().lost > 1 and not quarantine(guard)
    assert any("random augmentations" in each.message for each in guard.incidents)


@pytest.mark.parametrize("layout", ["tuple", "with ids", "unknown"])
def test_bad_noise_that_the_collate_function_draws_gets_no_speech_quarantined(guard, layout):
    def noisy(batch):
        inputs, *rest = collate(batch)
        inputs = inputs + torch.where(torch.rand(len(batch), 1, 1) < 0.125, NAN, 0.1)
        if layout == "with ids":
            return {"input_features": inputs, "labels": rest[1], "id": [e["id"] for e in batch]}
        return (inputs, *rest) if layout == "tuple" else {"mel": inputs}

    torch.manual_seed(0)
    data = [{**each, "id": f"u{at}"} for at, each in enumerate(items(240, tokens=lambda _: [1]))]
    guard.configure(limits=Limits(max_lost_share=1.0))
    list(guard.loader(loader(data, noisy), training=True))
    assert guard.summary().lost > 20 and not quarantine(guard)
    for each in guard.incidents:
        assert "has spread" not in each.message and "Check the audio" not in each.message


def test_rows_that_were_cropped_to_the_shortest_are_not_quarantined(guard):
    def cropping(batch):
        shortest = min(len(each["audio"]) for each in batch)
        parts = collate(batch, change=lambda audio: audio[:shortest])
        return dict(zip(["feats", "frames", "tokens", "counts"], parts))

    data = items(lengths=[20, 22, 2, 24, *range(14, 22)], tokens=lambda n: [1 + n % 6, 7])
    plain = loader(data, cropping, shuffle=False)
    train(plain, guard, loss=lambda model, batch: compute_loss(model, tuple(batch.values())))
    assert guard.summary().lost == 4 and quarantine(guard) == {"item 2"}


def test_a_batch_whose_rows_point_at_others_is_collated_again(guard):
    def with_negatives(batch):
        rows = range(len(batch))
        others = [random.choice([each for each in rows if each != row]) for row in rows]
        return {"feats": collate(batch)[0], "negatives": torch.tensor(others)}

    data = items()
    data[5]["audio"][2, 1] = NAN
    smaller = [b for _ in range(8) for b in guard.loader(loader(data, with_negatives))]
    negatives = [each["negatives"].tolist() for each in smaller if len(each["feats"]) == 3]
    assert len(negatives) == 8
    assert all(row != other < 3 for each in negatives for row, other in enumerate(each))


def test_an_item_that_gives_a_nan_before_the_model_stays_out_until_mended(make_guard, tmp_path):
    def loss(model, batch):
        inputs, *rest = batch
        return compute_loss(model, (inputs / inputs.abs().amax((1, 2), keepdim=True), *rest))

    data = items(lengths=range(14, 26))
    for value, lost, excluded in [(0, 1, 0), (0, 0, 1), (1, 0, 0)]:
        data[5]["audio"] = value * torch.rand(19, FEATURES)
        guard, exclude = make_guard(run_dir=tmp_path), quarantined(tmp_path)
        train(guard.loader(loader(data), exclude=exclude), guard, loss=loss)
        assert (guard.summary().lost, guard.summary().excluded) == (lost, excluded)
        guard.close()


def test_a_row_of_two_joined_items_is_blamed_on_neither(guard):
    def join_next(batch):
        first, second = batch[:2]
        both = {
            "audio": torch.cat([first["audio"], second["audio"]]),
            "tokens": first["tokens"] + second["tokens"],
        }
        return collate([both, *batch[1:]])

    def join_if_several(batch):
        return join_next(batch) if batch[1:] else collate(batch)

    data = items()
    data[5]["tokens"] = [1, 99, 3]
    train(loader(data, join_if_several, shuffle=False), guard)
    assert quarantine(guard) == {"item 5"} and "item 4" not in guard.incidents[0].ids


def test_a_nan_that_the_loop_makes_quarantines_nothing(guard):
    model, loss = guard.model(torch.nn.Linear(FEATURES, 8)), guard.loss(compute_loss)
    for number, (audio, *rest) in enumerate(guard.loader(loader(items(), shuffle=False))):
        noise = torch.zeros(4, 1, 1).index_fill(0, torch.tensor(1), NAN if number == 1 else 0)
        loss(lambda x: model(x[:, ::2]).log_softmax(-1), (audio + noise, *rest)).backward()
    assert seen(guard) == [("non-finite-input", "dropped", "item 5")] and not quarantine(guard)
    assert "had passed the loader's check" in guard.incidents[0].message


def test_an_item_that_the_collate_function_filters_out_as_none_is_not_seen(guard):
    def without_none(batch):
        return {"mel": collate([each for each in batch if each is not None])[0]}

    data = [None if at % 4 == 1 else each for at, each in enumerate(items())]
    data[6]["audio"][2, 1] = NAN
    rows = sum(len(each["mel"]) for each in guard.loader(loader(data, without_none, shuffle=False)))
    assert (rows, guard.summary().seen, guard.summary().lost) == (8, 9, 1)
    assert quarantine(guard) == {"item 6"}


@pytest.mark.parametrize("is_random", [False, True])
def test_a_nan_of_the_loss_function_is_quarantined_only_if_each_draw_has_it(guard, is_random):
    def noisy(model, batch):
        inputs, *rest = batch
        is_bad = torch.rand(len(inputs)) < 0.05 if is_random else inputs[:, 0, 0] == 7
        return compute_loss(model, (inputs + torch.where(is_bad, NAN, 0)[:, None, None], *rest))

    data = items(120)
    data[5]["audio"][0, 0] = 7
    train(loader(data), guard, loss=noisy)
    assert quarantine(guard) == (set() if is_random else {"item 5"})
    assert ("Other random draws" in guard.incidents[0].message) == is_random


def give_noise(worker):
    torch.utils.data.get_worker_info().dataset.noise = [NAN, *[0.1] * 19]


def test_noise_that_only_a_workers_init_gives_gets_no_speech_quarantined(guard):
    class Noisy(list):
        def __getitem__(self, index):
            own = super().__getitem__(index)
            return {**own, "audio": own["audio"] + random.choice(self.noise)}

    def unknown(batch):
        return {"mel": collate(batch)[0]}

    plain = loader(Noisy(items(120)), unknown, num_workers=1, worker_init_fn=give_noise)
    with collector_off():
        before = set(multiprocessing.active_children())
        assert next(each for each in guard.loader(plain) if guard.summary().lost > 1)
        assert set(multiprocessing.active_children()) <= before
    assert not quarantine(guard)


@pytest.mark.parametrize("is_other", [False, True])
def test_a_dataset_of_the_same_size_is_another_if_its_indexes_differ(guard, is_other):
    data = Files(items())
    data.missing = {1}
    for first in 0, 4 * is_other:
        list(guard.loader(loader(Subset(data, range(first, first + 8)))))
    assert quarantine(guard) == {"item 1"}
    assert [each.ids for each in guard.incidents] == [("item 1",)] * (2 - is_other)


def test_a_dataset_that_has_filled_a_cache_is_still_the_same(guard):
    data = Files(items())
    data.missing = {1}
    for cache in [], ["a.wav"]:
        data.cache = cache
        list(guard.loader(loader(data)))
    assert [each.ids for each in guard.incidents] == [("item 1",)] * 2


def test_a_nan_is_named_in_an_unknown_batch_that_has_also_lost_a_file(guard):
    data = Files(items())
    data[2]["audio"][2, 1], data.missing = NAN, {1}
    plain = loader(data, lambda batch: {"mel": collate(batch)[0].tanh()}, shuffle=False)
    assert [len(each["mel"]) for each in guard.loader(plain)] == [2, 4, 4]
    assert quarantine(guard) == {"item 1", "item 2"} and guard.summary().lost == 2


def vocoder_data(frames, samples, value):
    seed(0)
    data = [
        {"id": f"u{n}", "mel": torch.randn(frames, 8), "wav": torch.randn(samples)}
        for n in range(12)
    ]
    data[9]["mel"][0, 3] = value
    return DataLoader(data, 4)


def of_both_fields(model, batch):
    return model(batch["mel"]).mean() + batch["wav"].mean()


def test_a_row_that_spoils_two_functions_is_dropped_by_each_and_lost_once(guard):
    model = guard.model(torch.nn.Linear(8, 1))
    losses = [guard.loss(of_both_fields) for _ in range(2)]
    for batch in guard.loader(vocoder_data(4, 99, NAN)):
        for loss in losses:
            loss(model, batch).backward()
    assert seen(guard) == [("non-finite-loss", "dropped", "u9")] * 2 and guard.summary().lost == 1


def test_an_inf_that_only_the_validation_loss_shows_is_excluded_next_time(make_guard, tmp_path):
    for is_known in False, True:
        guard, bad = make_guard(run_dir=tmp_path), quarantined(tmp_path, missing_ok=True)
        model, loss = guard.model(torch.nn.Linear(8, 9)).eval(), guard.loss(of_both_fields)
        data = vocoder_data(5, 9, float("inf"))
        with torch.no_grad():
            total = sum(loss(model, batch) for batch in guard.loader(data, exclude=bad))
        guard.close()
        assert total.isfinite() and guard.summary().lost == (not is_known)
    assert guard.summary().excluded == 1 and guard.incidents == []


def test_a_missing_noise_file_that_the_collate_function_draws_costs_no_speech(guard):
    def noisy(batch):
        if min(random.random() for _ in batch) < 0.05:
            raise FileNotFoundError("noise.wav")
        return collate(batch)

    plain = DataLoader(items(480), 8, collate_fn=noisy)
    assert sum(len(each[0]) for each in guard.loader(plain)) == 480
    assert guard.incidents and not quarantine(guard)
