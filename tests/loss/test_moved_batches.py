"""A batch in an unknown layout keeps its names on a device, and never gets another's."""

import itertools

import pytest
import torch
from torch.nn.functional import cross_entropy, ctc_loss
from torch.utils.data import DataLoader, default_collate

from trainguard import quarantined

from ..helpers import (
    DEVICE,
    NAN,
    batch_of,
    compute_loss,
    net,
    on_cpu,
    quarantine,
    seed,
    seen,
    with_fault,
)

BAD = 13


def moved(batch, dtype=torch.float32):
    """Each tensor is a new one, on a CPU too."""
    return [
        each.to(DEVICE, dtype if each.is_floating_point() else None, copy=True) for each in batch
    ]


def crops(count=24, bad=BAD):
    """All batches have one shape."""
    return DataLoader([(torch.randn(40) * (n != bad), n % 7) for n in range(count)], 4)


def classify(model, batch):
    audio, labels = batch[0].float(), batch[1]
    return cross_entropy(model(audio / audio.std(1, keepdim=True)), labels)


def stepper(guard, loss, features=40):
    seed(0)
    model, loss = guard.model(torch.nn.Linear(features, 10).to(DEVICE)), guard.loss(loss)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))

    def step(*batches):
        optimizer.zero_grad()
        loss(model, *batches).backward()
        optimizer.step()

    return step


def test_one_function_takes_the_batches_of_loaders_with_other_features(guard):
    def of_corpus(model, batch):
        return model[str(batch[0].shape[2])](batch[0].to(DEVICE)).mean()

    model = torch.nn.ModuleDict({str(size): torch.nn.Linear(size, 2) for size in (6, 12)})
    model, loss = guard.model(model.to(DEVICE)), guard.loss(of_corpus)
    narrow = [batch_of(number, (24, 20, 16 - number)) for number in range(3)]
    wide = [(inputs.repeat(1, 1, 2), *rest) for inputs, *rest in narrow]
    for pair in zip(guard.loader(narrow), guard.loader(wide)):
        sum(loss(model, [each.clone() for each in batch]) for batch in pair).backward()
    assert guard.incidents == [] and all(each.grad.any() for each in model.parameters())


def test_it_keeps_them_when_the_loop_cycles_through_the_batches_that_it_has_kept(guard):
    step = stepper(guard, classify)
    for batch in itertools.islice(itertools.cycle(guard.loader(crops())), 18):
        step(moved(batch))
    assert [each[1:] for each in seen(guard)] == [("dropped", f"item {BAD}")] * 3


@pytest.mark.parametrize("has_id", [False, True])
def test_a_bad_class_is_excluded_until_it_is_mended(make_guard, tmp_path, has_id):
    data = [(torch.randn(40), torch.tensor(n % 7), *[f"clip{n}"] * has_id) for n in range(8)]
    for label, counts in (12, (1, 0)), (12, (0, 1)), (3, (0, 0)):
        data[5][1].fill_(label)
        guard = make_guard(run_dir=tmp_path)
        step, bad = stepper(guard, classify), quarantined(tmp_path, missing_ok=True)
        for batch in guard.loader(DataLoader(data, 4), exclude=bad):
            step(moved(batch[:2]))
        assert (guard.summary().lost, guard.summary().excluded) == counts
        guard.close()


def test_so_it_is_until_the_collate_function_mends_it(make_guard, tmp_path):
    def renumbering():
        return lambda items: default_collate([(audio, label - 3) for audio, label in items])

    def as_it_is():
        return lambda items: default_collate(items)

    data = [(torch.randn(40), 12 if n == 5 else 3) for n in range(8)]
    for make, counts in (as_it_is, (1, 0)), (as_it_is, (0, 1)), (renumbering, (0, 0)):
        guard, collate = make_guard(run_dir=tmp_path), make()
        collate.__qualname__ = "collate"
        step, bad = stepper(guard, classify), quarantined(tmp_path, missing_ok=True)
        for batch in guard.loader(DataLoader(data, 4, collate_fn=collate), exclude=bad):
            step(moved(batch))
        assert (guard.summary().lost, guard.summary().excluded) == counts
        guard.close()


def test_several_steps_on_each_batch_bring_no_stand_in(guard):
    step, data, given = stepper(guard, classify), crops(6, bad=None).dataset, []
    data[3][0][0] = NAN
    for batch in guard.loader(DataLoader(data, 1)):
        step(moved(batch)), step(moved(batch))
        given += batch[1].tolist()
    assert given == [0, 1, 2, 4, 5]


def test_a_batch_that_is_lost_with_an_excluded_one_is_on_record(guard):
    step = stepper(guard, lambda model, *both: sum(classify(model, each) for each in both))
    single = guard.loader(DataLoader(crops(3).dataset, 1), exclude=["item 1 of training set 2"])
    for pair in zip(guard.loader(crops(12)), single):
        step(*map(moved, pair))
    assert (guard.summary().lost, guard.summary().excluded) == (4, 1)
    assert [each.code for each in guard.incidents] == ["excluded-partner"]
    assert "which was excluded" in guard.incidents[0].message


@pytest.mark.parametrize("rows", [4, 3])
@pytest.mark.parametrize("fault", ["silence", "label"])
def test_it_keeps_them_beside_a_batch_in_a_known_layout(guard, fault, rows):
    def both(model, labelled, clips):
        return compute_loss(model["ctc"], labelled) + classify(model["classes"], clips)

    model = torch.nn.ModuleDict({"ctc": net(), "classes": torch.nn.Linear(40, 10).to(DEVICE)})
    model, loss, clips = guard.model(model), guard.loss(both), crops(bad=None).dataset
    audio, label = clips[BAD]
    clips[BAD] = (audio * 0, label) if fault == "silence" else (audio, 12)
    loaders = [batch_of(number) for number in range(6)], DataLoader(clips, rows)
    for labelled, batch in zip(*map(guard.loader, loaders)):
        loss(model, [each.clone() for each in labelled], moved(batch)).backward()
    name = f"item {BAD} of training set 2"
    assert [each[1:] for each in seen(guard)] == [("dropped", name)] and quarantine(guard) == {name}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("ahead", [1, 3])
@pytest.mark.parametrize("peeks", [False, True])
def test_the_bad_row_is_dropped_and_named(guard, peeks, ahead, dtype):
    step, data, other = stepper(guard, classify), guard.loader(crops()), guard.loader(crops(8))
    batches = iter(data)
    if peeks:
        next(iter(other))
    while waiting := [moved(each, dtype) for each in itertools.islice(batches, ahead)]:
        for batch in waiting:
            step(batch)
    assert seen(guard) == [("non-finite-loss", "dropped", f"item {BAD}")]
    assert guard.summary().lost == 1


def test_and_so_it_is_beside_the_batch_of_a_second_loader(guard):
    step = stepper(guard, lambda model, a, b: classify(model, a) + classify(model, b))
    for batches in zip(guard.loader(crops()), guard.loader(crops(bad=None))):
        step(*map(moved, batches))
    assert seen(guard) == [("non-finite-loss", "dropped", f"item {BAD}")]


@pytest.mark.parametrize("loop", ["replays", "shuffles"])
def test_a_row_of_another_batch_or_place_is_not_named(guard, loop):
    def loss(model, batch):
        scores = model(batch[0]).log_softmax(-1).transpose(0, 1)
        return ctc_loss(scores, batch[1], [8] * 4, [6] * 4)

    step, earlier = stepper(guard, loss, 16), []
    data = [(torch.randn(8, 16), torch.randperm(9)[:6] + 1) for _ in range(24)]
    data[BAD][1].fill_(3)
    for batch in map(moved, guard.loader(DataLoader(data, 4))):
        for own in (
            [batch, *earlier] if loop == "replays" else [[each.roll(1, 0) for each in batch]]
        ):
            step(own)
        earlier = [batch]
    assert guard.incidents and quarantine(guard) == (
        {f"item {BAD}"} if loop == "replays" else set()
    )


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("value", [NAN, float("inf")])
def test_speech_that_the_loop_mixes_with_bad_noise_is_not_quarantined(guard, value, trains):
    model = guard.model(torch.nn.Linear(40, 40).to(DEVICE)).train(trains)
    loss = guard.loss(lambda model, noisy, clean: (model(noisy) - clean).abs().mean())
    for number, batch in enumerate(guard.loader(crops(bad=None), training=trains)):
        clean, noise = moved(batch)[0], torch.randn(4, 40, device=DEVICE)
        noise[1] *= value if number == 3 else 1
        with torch.set_grad_enabled(trains):
            loss(model, clean + noise, clean)
    (incident,) = guard.incidents
    assert "that row may be sound" in incident.message and quarantine(guard) == set()


def test_an_inf_that_the_loader_gave_is_quarantined_after_a_move(guard):
    step, data = stepper(guard, lambda model, *batch: classify(model, batch)), crops(bad=None)
    data.dataset[BAD][0][5] = float("inf")
    for batch in guard.loader(data):
        step(*moved(batch))
    assert quarantine(guard) == {f"item {BAD}"}


@pytest.mark.parametrize("bad", [BAD, 23])
def test_a_prefetcher_that_computes_features_costs_no_good_row(guard, bad):
    def prefetched(batches):
        waiting = None
        for batch in batches:
            audio, labels = moved(batch)
            yield from [waiting] if waiting else ()
            waiting = audio[:, ::2] * 2, labels
        yield waiting

    step = stepper(guard, classify, 20)
    for batch in prefetched(guard.loader(crops(bad=bad))):
        step(batch)
    assert [(each.action, each.step) for each in guard.incidents] == [("dropped", bad // 4 + 1)]


def test_a_mask_that_the_loop_has_made_is_not_blamed(guard):
    step = stepper(guard, lambda model, batch, mask: classify(model, batch))
    for batch in guard.loader(crops()):
        step(moved(batch), torch.full((9, 9), -float("inf")).triu(1))
    assert "may be sound" not in guard.incidents[0].message
    assert quarantine(guard) == {f"item {BAD}"}


def test_a_function_that_writes_to_its_inputs_is_not_taken_for_the_loop(guard):
    def in_place(model, batch):
        return cross_entropy(model(batch[0].div_(batch[0].abs().amax(1, keepdim=True))), batch[1])

    step, data = stepper(guard, in_place), crops(bad=None)
    data.dataset[BAD][0][3] = float("inf")
    for batch in guard.loader(data):
        step(moved(batch))
    assert quarantine(guard) == {f"item {BAD}"} and "The loop" not in guard.incidents[0].message


@pytest.mark.parametrize("bad", [0, 3])
@pytest.mark.parametrize("raises", [False, True])
def test_a_total_of_shape_one_is_not_taken_for_the_one_row_left(guard, raises, bad):
    def gatherable(model, batch):
        if raises and not batch[0].any(1).all():
            raise ValueError("silence")
        return classify(model, batch)[None], {"rows": torch.tensor([len(batch[0])])}

    model, loss = guard.model(torch.nn.Linear(40, 10).to(DEVICE)), guard.loss(gatherable)
    for training in (True, False):
        loader = guard.loader(DataLoader(crops(4, bad).dataset, 2), training=training)
        with torch.set_grad_enabled(training):
            results = [loss(model.train(training), moved(batch)) for batch in loader]
        assert [total.shape for total, _ in results] == [(1,), (1,)]
        # Evaluation gives a NaN back as it is.
        rows = [2, 2] if not (training or raises) else [2, 1] if bad else [1, 2]
        assert [info["rows"].item() for _, info in results] == rows


def test_the_one_row_left_after_an_error_is_not_taken_for_a_total(guard):
    def with_guesses(model, batch):
        if not batch[0].any(1).all():
            raise ValueError("silence")
        return classify(model, batch), model(batch[0]).argmax(1)

    model, loss = guard.model(torch.nn.Linear(40, 10).to(DEVICE)), guard.loss(with_guesses)
    results = [loss(model, moved(b)) for b in guard.loader(DataLoader(crops(4, 3).dataset, 2))]
    assert [len(guesses) for _, guesses in results] == [2, 2]


def test_an_error_about_the_order_of_the_rows_is_raised_and_blames_none(guard):
    def packed(model, batch):
        torch.nn.utils.rnn.pack_padded_sequence(batch[0], batch[1].cpu() + 1, True)
        return classify(model, batch)

    step = stepper(guard, packed)
    data = [(torch.randn(40), length) for length in (6, 5, 4, 3, 6, 5, 4, 7)]
    with pytest.raises(RuntimeError, match="must be sorted"):
        for batch in guard.loader(DataLoader(data, 4)):
            step(moved(batch))
    assert not quarantine(guard) and guard.summary().lost == 0


def with_inf(count=8, bad=5):
    data = crops(count, bad=None).dataset
    data[bad][0][3] = float("inf")
    return data


def test_two_tensors_with_the_same_values_are_not_taken_for_the_loops_work(guard):
    step = stepper(guard, lambda model, batch: classify(model, batch[1:]))
    for batch in guard.loader(DataLoader([(audio, audio, n) for audio, n in with_inf()], 4)):
        step(moved(batch))
    assert quarantine(guard) == {"item 5"}


@on_cpu
def test_an_inf_of_which_the_collate_function_makes_a_nan_is_the_fault_of_its_item(guard):
    def mixing(items):
        audio = torch.stack([each[0] for each in items])
        return {"clean": audio, "mixed": audio + 0 * audio.roll(1, 0)}

    def apart(items):
        return mixing(items) if items[1:] else dict.fromkeys(("clean", "mixed"), items[0][0][None])

    list(guard.loader(DataLoader(with_inf(), 4, collate_fn=apart)))
    assert seen(guard) == [("non-finite-input", "dropped", "item 5")]
    assert quarantine(guard) == {"item 5"}


def test_the_loss_among_the_scores_of_an_evaluation_is_found_by_its_key(guard):
    model = guard.model(torch.nn.Linear(40, 10).to(DEVICE)).eval()
    scores = guard.loss(lambda m, batch: {"wer": torch.ones(()), "val_loss": classify(m, batch)})
    with torch.no_grad():
        results = [scores(model, moved(b)) for b in guard.loader(DataLoader(with_inf(), 4))]
    assert all(each["val_loss"].isfinite() for each in results) and guard.summary().lost == 1


@pytest.mark.parametrize("value", [float("inf"), -float("inf")])
def test_the_only_row_of_a_batch_is_quarantined_for_its_inf(guard, value):
    step, data = stepper(guard, classify), crops(5, bad=None)
    data.dataset[4][0][3] = value
    guard.configure(locate=False)
    for batch in guard.loader(data):
        step(moved(batch))
    assert seen(guard) == [("non-finite-loss", "skipped", "item 4")]
    assert quarantine(guard) == {"item 4"} and "holds inf" in guard.incidents[0].message


def test_a_nan_that_the_loader_has_let_through_is_not_blamed_on_the_loop(guard):
    guard.configure(overrides={"non-finite-input": "log"})
    model, loss = guard.model(net()), guard.loss(lambda model, *parts: compute_loss(model, parts))
    for batch in guard.loader([with_fault(batch_of(), "nan-input")]):
        loss(model, *(each.clone() for each in batch)).backward()
    assert [each.code for each in guard.incidents] == ["non-finite-input", "non-finite-loss"]
    assert "The loop has" not in guard.incidents[1].message


@on_cpu
def test_the_first_batch_of_a_dataset_of_batches_counts_its_rows(guard):
    whole = [{"x": torch.randn(6, 40), "class": torch.arange(6) % 3} for _ in range(2)]
    list(guard.loader(DataLoader(whole, batch_size=None)))
    assert guard.summary().seen == 12


def shifted(data):
    data["label"] = data["label"] + 1
    return data["audio"], data["label"]


def emphasised(data):
    data["audio"][:, 1:] -= 0.9 * data["audio"][:, :-1].clone()
    return data["audio"], data["label"]


def popped(data):
    return data["audio"], data.pop("label")


# Each gives the arguments for a moved dict, and makes a dict of them again.
PASSED = {
    "as it is": (lambda data: [data], lambda data: data),
    "one by one": (dict.values, lambda audio, label: {"audio": audio, "label": label}),
}


@pytest.mark.parametrize("fault", ["silent", "label"])
@pytest.mark.parametrize("passed", PASSED)
@pytest.mark.parametrize("change", [shifted, emphasised, popped])
def test_a_function_that_changes_its_moved_batch_changes_it_once(make_guard, change, passed, fault):
    spread, joined = PASSED[passed]

    def weights(guard, rows):
        seed(1)
        items = [{"audio": torch.randn(40), "label": n % 9} for n in range(16)]
        items[BAD].update({"audio": torch.zeros(40)} if fault == "silent" else {"label": 99})
        trained = []

        def loss(model, *given):
            trained[:] = [model]
            return classify(model, change(joined(*given)))

        step = stepper(guard, loss)
        for data in guard.loader(DataLoader(items, batch_sampler=[range(8), rows])):
            step(*spread(dict(zip(data, moved(data.values())))))
        guard.close()
        return trained[0].weight.detach().cpu()

    guard, good = make_guard(), [row for row in range(8, 16) if row != BAD]
    assert torch.allclose(weights(guard, range(8, 16)), weights(make_guard(), good), atol=1e-6)
    assert [row[1:] for row in seen(guard)] == [("dropped", f"item {BAD}")]


def test_a_rerun_fills_the_callers_own_dict_beside_a_moved_batch(guard):
    def loss(model, data, outputs):
        outputs["loss"] = classify(model, data).detach()[None]
        return classify(model, data)

    step, outputs = stepper(guard, loss), {"loss": torch.zeros(1, device=DEVICE)}
    for batch in guard.loader(crops(16)):
        step(moved(batch), outputs)
    assert outputs["loss"].isfinite() and quarantine(guard) == {f"item {BAD}"}


@pytest.mark.parametrize(
    ("size", "action"), [(3, "dropped"), (4, "skipped")], ids=["state", "rows"]
)
def test_a_tensor_that_was_changed_beside_the_batch_is_not_changed_again(guard, size, action):
    def loss(model, batch, gain):
        gain *= 2
        return classify(model, moved(batch))

    step, gain = stepper(guard, loss), torch.ones(size, device=DEVICE)
    for batch in guard.loader(crops(16)):
        step(batch, gain)
    assert gain.tolist() == [16] * size and seen(guard)[-1][:2] == ("non-finite-loss", action)


@pytest.mark.parametrize("in_a_dict", [False, True])
def test_a_centre_that_is_an_argument_takes_in_only_the_good_rows(make_guard, in_a_dict):
    def centre_after(guard, rows):
        def loss(model, audio, labels, state):
            centre = state["centre"] if in_a_dict else state
            outputs = model(audio / audio.std(1, keepdim=True))
            centre.lerp_(outputs.detach().mean(0, keepdim=True), 0.1)
            return cross_entropy(outputs - centre, labels)

        step, centre = stepper(guard, loss), torch.zeros(1, 10, device=DEVICE)
        batches = [range(4), range(4, 8), range(8, 12), rows]
        for batch in guard.loader(DataLoader(crops().dataset, batch_sampler=batches)):
            step(*moved(batch), {"centre": centre} if in_a_dict else centre)
        guard.close()
        return centre.cpu()

    guard = make_guard()
    assert torch.allclose(
        centre_after(guard, range(12, 16)), centre_after(make_guard(), [12, 14, 15])
    )
    assert quarantine(guard) == {f"item {BAD}"}


def test_a_first_batch_that_is_changed_in_place_loses_one_row_beside_another_tensor(guard):
    def loss(model, batch, count):
        batch[0] /= batch[0].std(1, keepdim=True)
        return cross_entropy(model(batch[0].to(DEVICE)), batch[1].to(DEVICE)) / count

    step = stepper(guard, loss)
    for batch in guard.loader(crops(8, bad=1)):
        step(batch, torch.tensor(4))
    assert [row[1:] for row in seen(guard)] == [("dropped", "item 1")]


@pytest.mark.parametrize(("size", "action"), [(2, "dropped"), (1, "skipped")])
@pytest.mark.parametrize("bad", [0, 13, 14])
@pytest.mark.parametrize("together", [False, True])
def test_a_loop_that_slices_its_batch_counts_it_once_and_loses_one_row(
    guard, together, bad, size, action
):
    function = classify if together else lambda model, *batch: classify(model, batch)
    model, loss = guard.model(torch.nn.Linear(40, 10).to(DEVICE)), guard.loss(function)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))
    for batch in guard.loader(crops(bad=bad)):
        optimizer.zero_grad()
        for part in zip(*(each.split(size) for each in moved(batch))):
            loss(model, *([part] if together else part)).backward()
        optimizer.step()
    summary, (incident,) = guard.summary(), guard.incidents
    assert (summary.steps, summary.seen, summary.lost, summary.skipped_steps) == (6, 24, 1, 0)
    assert incident.action == action and not quarantine(guard)
    if action == "dropped":
        place = f"batch {bad // 4 + 1} part {bad % 4 // 2 + 1} row {bad % 2}"
        assert incident.ids == (() if together else (place,))
        assert f"row {bad % 2}" in incident.message and f"item {bad}" in incident.message


def test_a_row_of_a_batch_that_the_loop_has_added_to_is_given_by_its_place(guard):
    step = stepper(guard, classify)
    for batch in guard.loader(crops()):
        step([*moved(batch), batch[0].flip(0).to(DEVICE)])
    (incident,) = guard.incidents
    assert (
        "row 1 of the loss function's batch. The batch holds item 12, item 13" in incident.message
    )
    assert incident.ids == ()


def spoken(fault):
    """The transcript of item 5 is too long or has no such letter, or its audio ends in an inf."""
    seed(0)
    items = [{"audio": torch.randn(9, 6), "text": "abcde"[n % 3 :][:3]} for n in range(12)]
    items[5]["text"] = {"long": "ab" * 9, "letter": "a?"}.get(fault, "abc")
    items[5]["audio"][-1] = float("inf") if fault == "inf" else 1
    return DataLoader(items, 4)


def spelling_loss(log_probs, texts):
    tokens = [[" abcde".index(each) for each in text] for text in texts]
    flat = torch.tensor(list(itertools.chain(*tokens)), device=DEVICE)
    return ctc_loss(log_probs.transpose(0, 1), flat, [9] * len(texts), list(map(len, tokens)))


@pytest.mark.parametrize("fault", ["long", "letter"])
@pytest.mark.parametrize("where", ["an object", "a dict"])
def test_an_output_that_evaluation_leaves_for_its_loop_keeps_every_place(guard, where, fault):
    class Scorer:
        def score(self, audio, texts, outputs):
            log_probs = model(audio).log_softmax(-1)
            own = vars(self) if where == "an object" else outputs
            own["best"], own["rows"] = log_probs.argmax(-1), len(texts)
            return spelling_loss(log_probs, texts)

    model, scorer = guard.model(torch.nn.Linear(6, 6).to(DEVICE)).eval(), Scorer()
    score, counts = guard.loss(scorer.score), []
    with torch.no_grad():
        for batch in guard.loader(spoken(fault)):
            (audio,), outputs = moved([batch["audio"]]), {}
            score(audio, batch["text"], outputs)
            left = outputs or vars(scorer)
            assert torch.equal(left["best"][[0, 2, 3]], model(audio).argmax(-1)[[0, 2, 3]])
            counts.append(left["rows"])
    assert counts == [4, 3, 4]


def test_a_validation_row_with_an_inf_keeps_its_label_and_its_prediction(guard):
    def score(batch):
        outputs = model(batch["audio"].to(DEVICE))
        loss = spelling_loss(outputs.log_softmax(-1), batch["text"])
        return loss, outputs.argmax(-1), torch.tensor(list(map(len, batch["text"])))

    model = guard.model(torch.nn.Linear(6, 6).to(DEVICE)).eval()
    guarded = guard.loss(score)
    with torch.no_grad():
        for batch in guard.loader(spoken("inf")):
            loss, *answers = guarded(batch)
            assert loss.isfinite() and all(map(torch.equal, answers, score(batch)[1:]))
    assert seen(guard) == [("non-finite-input", "dropped", "item 5 of the evaluation set")]
