"""Which batch a call holds, and which utterance each row of its loss is."""

import queue
import threading
from collections.abc import Mapping
from types import SimpleNamespace

import pytest
import torch

from trainguard import Layout

from ..helpers import (
    DEVICE,
    NAN,
    Apply,
    batch_of,
    compute_loss,
    finite,
    net,
    quarantine,
    seen,
    train,
    with_fault,
)
from ..loops import (
    ctc,
    guarded,
    letters,
    moved,
    named,
    parts,
    pieces,
    plain_loss,
    prefetch,
    rows_of,
    steady_net,
    step,
)

TOKENIZERS = pytest.mark.parametrize("tokenize", [letters, pieces])


def three(alike=False):
    others = (24, 20, 16) if alike else (40, 30, 14)
    return [named("a", others), named("b", long=1), named("c", others)]


# Each is a loss function, and how the loop calls it.
CALLS = {
    "another name": (lambda model, data: plain_loss(model, data), lambda f, m, b: f(m, b)),
    "a keyword": (lambda **given: plain_loss(given["m"], given["x"]), lambda f, m, b: f(m=m, x=b)),
    "nested": (lambda m, job: plain_loss(m, job["data"][0]), lambda f, m, b: f(m, {"data": [b]})),
    "one by one": (lambda m, x, *rest: ctc(m(x), *rest), lambda f, m, b: f(m, *parts(b))),
    "repacked": (
        lambda m, batch: ctc(m(batch.x), batch.texts, batch.frames),
        lambda f, m, b: f(m, SimpleNamespace(**dict(zip(("x", "texts", "frames"), parts(b))))),
    ),
    "outputs only": (ctc, lambda f, m, b: f(m(b["inputs"]), *parts(b)[1:])),
    "a closure": (lambda compute: compute(), lambda f, m, b: f(lambda: plain_loss(m, b))),
}


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("change", [lambda batch: batch, moved])
@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("how", CALLS)
def test_a_batch_is_found_however_it_is_passed(make_guard, how, depth, change, sync):
    guard, (function, call) = make_guard(sync=sync), CALLS[how]
    model, optimizer = guarded(guard)
    function = guard.loss(function)
    for batch in prefetch(guard.loader(three()), depth, change):
        step(optimizer, call(function, model, batch))
    summary = guard.summary()
    assert [(i.code, i.step, i.ids) for i in guard.incidents] == [("unalignable", 2, ("b1",))]
    assert (summary.steps, summary.seen, summary.lost) == (3, 9, 1)


def test_batches_that_nothing_tells_apart_give_candidates_and_no_id(guard):
    model, optimizer = guarded(guard)
    function = guard.loss(lambda compute: compute())
    data = [named("a", long=1), named("b", long=1), named("c", long=1)]
    batch = next(prefetch(guard.loader(data), 2, moved))
    step(optimizer, function(lambda: plain_loss(model, batch)))
    assert seen(guard) == [("unalignable", "dropped")] and quarantine(guard) == set()
    assert {"a1", "b1", "c1"} < set(guard.incidents[0].details["candidates"])


@pytest.mark.parametrize("how", CALLS)
def test_a_loop_that_passes_over_batches(guard, how):
    function, call = guard.loss(CALLS[how][0]), CALLS[how][1]
    model, optimizer = guarded(guard)
    for index, batch in enumerate(guard.loader(three())):
        if index:
            step(optimizer, call(function, model, moved(batch)))
    assert [(i.step, i.ids) for i in guard.incidents] == [(2, ("b1",))]


@pytest.mark.parametrize("depth", [0, 1])
def test_a_criterion_that_is_called_twice_for_each_batch(guard, depth):
    model, optimizer = guarded(guard)
    criterion = guard.loss(lambda compute: compute())
    for batch in prefetch(guard.loader(three()), depth):
        step(optimizer, sum(criterion(lambda b=batch: plain_loss(model, b)) for _ in "ab"))
    assert {(i.step, i.ids) for i in guard.incidents} == {(2, ("b1",))}
    assert (guard.summary().steps, guard.summary().lost) == (3, 1)


def joined(model, first, second):
    (x, texts, frames), (y, more, others) = parts(first), parts(second)
    inputs = torch.nn.utils.rnn.pad_sequence([*x, *y], batch_first=True)
    return ctc(model(inputs), texts + more, torch.cat([frames, others]))


@pytest.mark.parametrize("change", [lambda batch: batch, moved])
@pytest.mark.parametrize("bad", ["a", "b"])
@pytest.mark.parametrize(
    "function",
    [
        lambda model, batch, other: plain_loss(model, batch) + plain_loss(model, other),
        lambda model, batch, other: plain_loss(model, other) + plain_loss(model, batch),
        joined,
    ],
)
def test_two_loaders_in_one_call(guard, function, bad, change):
    model, optimizer = guarded(guard)
    first = guard.loader([named("a", long=1 if bad == "a" else None)])
    second = guard.loader([named("b", (40, 30, 14), long=1 if bad == "b" else None)])
    for pair in zip(first, second):
        step(optimizer, guard.loss(function)(model, *map(change, pair)))
    assert [(i.step, i.ids) for i in guard.incidents] == [("ab".index(bad) + 1, (f"{bad}1",))]
    assert (guard.summary().seen, guard.summary().lost) == (6, 1)


def test_an_unguarded_batch_beside_a_guarded_one_is_checked_too(guard):
    model, optimizer = guarded(guard)
    function = guard.loss(lambda m, both: plain_loss(m, both["a"]) + plain_loss(m, both["b"]))
    for batch in guard.loader([named("a")]):
        step(optimizer, function(model, {"a": batch, "b": named("b", nan=2)}))
    assert seen(guard) == [("non-finite-input", "dropped", "b2")] and finite(model)


def test_a_batch_that_is_lost_takes_its_partner_on_record(guard):
    model, optimizer = guarded(guard)
    function = guard.loss(lambda m, a, b: plain_loss(m, a) + plain_loss(m, b))
    step(optimizer, function(model, named("a"), named("b", nan=slice(None))))
    assert guard.summary().lost == 6 and finite(model) and not optimizer.state


def test_a_row_is_not_dropped_from_under_a_tensor_that_pairs_with_it(guard):
    model, optimizer = guarded(guard)
    weighted = guard.loss(lambda m, batch, w: (plain_loss(m, batch, reduction="none") * w).sum())
    step(optimizer, weighted(model, named("a", nan=1), torch.ones(3).to(DEVICE)))
    assert seen(guard) == [("non-finite-input", "skipped", "a1")] and finite(model)


def test_model_outputs_in_a_tuple_are_not_taken_for_a_batch(make_guard):
    guard, model = make_guard("strict"), steady_net()
    function = guard.loss(lambda outputs: outputs[0].nan_to_num(0, 0, 0).sum())
    for grad in (True, False):
        with torch.set_grad_enabled(grad):
            log_probs = model(batch_of()[0]).index_fill(
                2, torch.tensor([3]).to(DEVICE), -float("inf")
            )
            function((log_probs, torch.tensor([12, 10, 8, 6]), *batch_of()[2:]))
    assert guard.incidents == []


@TOKENIZERS
@pytest.mark.parametrize("row", range(3))
@pytest.mark.parametrize("frames", [(24, 24, 24), (23, 24, 16), (16, 24, 23), (24, 23, 24)])
def test_a_plain_loop_gets_its_id_although_lengths_tie(guard, frames, row, tokenize):
    data = [named("a", frames, long=row)]
    train(data, guard, loss=lambda model, batch: plain_loss(model, batch, tokenize=tokenize))
    assert seen(guard) == [("unalignable", "dropped", f"a{row}")]


SORTS = {
    "down": lambda frames: frames.sort(descending=True, stable=True)[1],
    "up": lambda frames: frames.sort(stable=True)[1],
    "up, then flipped": lambda frames: frames.sort(stable=True)[1].flip(0),
    "rotated": lambda frames: torch.arange(len(frames)).roll(1),
}


@TOKENIZERS
@pytest.mark.parametrize("sort", SORTS)
@pytest.mark.parametrize("frames", [(23, 24, 16), (24, 24, 24), (24, 23, 16), (12, 24, 20, 16)])
def test_rows_that_the_loss_reorders_never_get_a_wrong_id(make_guard, frames, sort, tokenize):
    def loss(model, batch):
        order = SORTS[sort](batch["supervisions"]["num_frames"])
        return plain_loss(model, rows_of(batch, order), tokenize=tokenize)

    for row in range(len(frames)):
        guard = make_guard()
        train([named("a", frames, long=row)], guard, loss=loss)
        (incident,) = guard.incidents
        assert incident.ids == (f"a{row}",) or f"a{row}" in incident.details["candidates"]
        assert set(incident.ids) == quarantine(guard) <= {f"a{row}"}
        assert guard.summary().lost == 1


def test_a_function_that_has_sorted_before_is_not_trusted_with_ties(guard):
    def loss(model, batch):
        order = SORTS["up, then flipped"](batch["supervisions"]["num_frames"])
        # Only "aaaa" has repeats, and so needs more than four frames.
        return plain_loss(model, rows_of(batch, order), tokenize=lambda t: letters(t + t[-1]))

    data = [named("a", (16, 24, 20)), named("b", (12, 12), texts=["abcd", "aaaa"])]
    train(data, guard, loss=loss)
    assert seen(guard) == [("unalignable", "dropped")]


@pytest.mark.parametrize("keys", [None, ("text", "num_frames")])
@pytest.mark.parametrize("rows", [[2, 0, 1], [1, 2]])
def test_a_batch_that_is_sorted_or_filtered_before_the_call_keeps_its_ids(guard, rows, keys):
    model, optimizer = guarded(guard)
    for batch in guard.loader([named("a", (24, 24, 24), long=1)]):
        # With `keys`, the user has forgotten to reorder the cuts.
        batch = rows_of(batch, rows, keys and [*keys, "start_frame"])
        step(optimizer, guard.loss(plain_loss)(model, batch))
    assert seen(guard) == [("unalignable", "dropped", "a1")] and guard.summary().steps == 1


def test_features_that_are_computed_after_the_loader_keep_the_ids(make_guard):
    guard = make_guard(layout=Layout(inputs="audio", lengths="samples", ids="ids"))
    model, optimizer = guarded(guard)
    inputs, lengths, *targets = with_fault(batch_of(), "unalignable")
    audio = {"audio": inputs.flatten(1), "samples": lengths * 6, "ids": list("wxyz")}
    for _ in guard.loader([audio]):
        step(optimizer, guard.loss(compute_loss)(model, (inputs.clone(), lengths, *targets)))
    assert seen(guard) == [("unalignable", "dropped", "x")] and guard.summary().seen == 4


@TOKENIZERS
@pytest.mark.parametrize("rows", [[0, 1, 2] * 2, [0, 0, 1, 1, 2, 2], [0, 1, 2] * 3])
@pytest.mark.parametrize("frames", [(24, 20, 16), (24, 24, 24)])
def test_a_batch_that_is_repeated_whole_gains_its_ids(guard, frames, rows, tokenize):
    def loss(model, batch):
        return plain_loss(model, rows_of(batch, rows), tokenize=tokenize)

    train([named("a", frames, long=1)], guard, loss=loss)
    assert seen(guard) == [("unalignable", "dropped", "a1")] and quarantine(guard) == {"a1"}
    assert guard.summary().lost == 1


def test_other_targets_for_the_same_rows_are_blamed_on_nobody(guard):
    def loss(model, batch):
        other = named("b", texts=["ab", "cd", "ef"], long=1)["supervisions"]["text"]
        inputs, texts, frames = parts(batch)
        return ctc(model(inputs.repeat(2, 1, 1)), texts + other, frames.repeat(2))

    train([named("a")], guard, loss=loss)
    assert seen(guard) == [("unalignable", "dropped")]


def poison(row):
    return Apply(lambda x: x.index_fill(0, torch.tensor([row]).to(DEVICE), NAN))


class SortsInside(torch.nn.Module):
    """As a packed RNN does, it sorts its rows and puts them back."""

    def __init__(self, reorder):
        super().__init__()
        self.reorder, self.inner = reorder, poison(0)

    def forward(self, x):
        return self.reorder(self.inner(self.reorder(x)))


@pytest.mark.parametrize(
    "reorder",
    [
        lambda x: x[[2, 1, 0]],
        lambda x: x.flip(0),
        lambda x: x.index_select(0, torch.arange(3).flip(0).to(DEVICE)),
    ],
)
def test_the_tracer_names_no_row_that_the_model_has_moved(guard, reorder):
    train([named("a")], guard, steady_net(middle=SortsInside(reorder)), loss=plain_loss)
    assert (guard.incidents[0].module, guard.incidents[0].ids) == ("middle.inner", ())


@pytest.mark.parametrize("scored", [lambda m, b: m(b["inputs"]).sum(), plain_loss])
@pytest.mark.parametrize("stacked", [False, True])
def test_the_tracer_names_no_row_that_the_loss_has_moved(guard, scored, stacked):
    def loss(model, batch):
        flipped = rows_of(batch, [2, 1, 0]) if not stacked else rows_of(moved(batch), [2, 1, 0])
        if stacked:
            flipped["inputs"] = torch.stack(list(batch["inputs"])[::-1])
        return scored(model, flipped)

    train([named("a")], guard, steady_net(middle=poison(0)), loss=loss)
    assert (guard.incidents[0].module, guard.incidents[0].ids) == ("middle", ())


@pytest.mark.parametrize(("times", "row"), [(1, 1), (2, 4)])
def test_the_tracer_names_the_row_of_a_prefetched_or_repeated_batch(guard, times, row):
    model, optimizer = guarded(guard, steady_net(middle=poison(row)))
    function = guard.loss(lambda m, data: plain_loss(m, rows_of(data, [0, 1, 2] * times)))
    step(optimizer, function(model, next(prefetch(guard.loader(three()), 2, moved))))
    assert seen(guard) == [("non-finite-loss", "skipped", "a1")]


@pytest.mark.parametrize("loss_guarded", [True, False])
def test_an_error_lists_the_batch_in_hand_and_not_the_newest(guard, loss_guarded):
    model = guard.model(steady_net(), shapes={"": "B 99 D -> B U V"})
    function = guard.loss(lambda m, x: m(x)) if loss_guarded else lambda m, x: m(x)
    with pytest.raises(RuntimeError, match="holds a0, a1, a2"):
        function(model, next(prefetch(guard.loader(three())))["inputs"])


def test_bad_gradients_are_not_laid_on_the_last_micro_batch(make_guard, tmp_path):
    guard = make_guard(run_dir=tmp_path)
    train([with_fault(batch_of(), "nan-grad"), batch_of()], guard, accumulate=2)
    (incident,) = guard.incidents
    assert "sum of 2 batches" in incident.message and "batch 2" not in incident.message
    assert "dump" not in incident.details and len(incident.details["candidates"]) == 8


@pytest.mark.parametrize("sync", [True, False])
def test_ties_that_only_the_models_input_shows_reversed_get_no_id(make_guard, sync):
    def loss(model, batch):
        tokenize = {"abc": [1, 2], "abz": [1, 99]}.get
        return plain_loss(model, rows_of(batch, [1, 0]), tokenize=tokenize)

    guard = make_guard(sync=sync)
    train([named("a", (24, 24), texts=["abz", "abc"])], guard, loss=loss)
    guard.summary()
    assert seen(guard) == [("bad-token", "dropped")]


def test_a_prefetcher_on_its_own_thread(guard):
    def in_background(loader):
        ready = queue.Queue(3)
        threading.Thread(target=lambda: [*map(ready.put, loader), ready.put(None)]).start()
        return iter(ready.get, None)

    model, optimizer = guarded(guard)
    function = guard.loss(lambda m, x, *rest: ctc(m(x), *rest))
    data = [named(f"b{n}r", (24 + n % 16, 20, 16, 15, 14, 13), long=n % 5 + 1) for n in range(60)]
    for batch in in_background(guard.loader(data)):
        step(optimizer, function(model, *parts(moved(batch))))
    assert [(i.step, i.ids) for i in guard.incidents] == [
        (n + 1, (f"b{n}r{n % 5 + 1}",)) for n in range(60)
    ]


def test_batches_that_are_cached_and_shuffled_keep_their_ids(guard):
    model, optimizer = guarded(guard)
    cached, function = list(guard.loader(three(alike=True))), guard.loss(plain_loss)
    for index in (2, 1, 0, 1, 2, 0):
        step(optimizer, function(model, cached[index]))
    assert seen(guard) == [("unalignable", "dropped", "b1")] * 2 and guard.summary().steps == 6


def test_a_teacher_and_a_student_share_one_step(guard):
    teacher, (model, optimizer) = steady_net().eval(), guarded(guard)
    teach = guard.loss(torch.no_grad()(lambda teacher, batch: teacher(batch["inputs"]).mean()))
    learn = guard.loss(plain_loss)
    for batch in prefetch(guard.loader(three())):
        step(optimizer, teach(teacher, batch) + learn(model, batch))
    assert [(i.step, i.ids) for i in guard.incidents] == [(2, ("b1",))]
    assert guard.summary().steps == 3


def test_a_configuration_among_the_arguments_is_not_searched(guard):
    class Configuration(Mapping):
        __len__ = __iter__ = __getitem__ = lambda *_: pytest.fail("it was read")

    function = guard.loss(lambda config, model, batch: plain_loss(model, batch))
    assert function(Configuration(), steady_net(), named("a")).isfinite()


@pytest.mark.parametrize("frames", [(24, 20, 16), (40, 38, 14)])
def test_a_second_batch_that_the_guard_cannot_see_is_not_taken_for_the_first(guard, frames):
    def loss(model, batch):
        return plain_loss(model, batch) + plain_loss(model, named("hidden", frames, long=1))

    train([named("a")], guard, loss=loss)
    assert seen(guard) == [("unalignable", "dropped")]


def test_losses_at_two_frame_rates_both_name_their_rows(guard):
    def loss(model, batch):
        inputs, texts, frames = parts(batch)
        slower = ctc(model(inputs)[:, ::2], texts, (frames + 1) // 2, tokenize=pieces)
        return plain_loss(model, batch) + slower

    train([named("a", long=1)], guard, loss=loss)
    assert seen(guard) == [("unalignable", "dropped", "a1")]


def test_a_teachers_outputs_beside_the_batch_are_not_checked_as_inputs(make_guard):
    scores = torch.zeros(3, 12, 8).index_fill(2, torch.tensor([3]), -float("inf"))
    teacher = scores, torch.tensor([12, 10, 8]), torch.ones(3, 2).long(), torch.full((3,), 2)
    function = make_guard("strict").loss(lambda m, batch, teacher: plain_loss(m, batch))
    assert function(steady_net(), named("a"), teacher).isfinite()


@pytest.mark.parametrize("trains", [False, True])
def test_the_last_batch_of_an_earlier_loader_is_not_taken_for_a_moved_one(guard, trains):
    """Lightning asks a loader for no more batches than its length, so no pass is seen to end."""

    def score(model, batch):
        return model(batch["mel"]).mean() + batch["mel"][:, 0, 0].add(50).log().mean()

    model = guard.model(steady_net()).train(trains)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))
    for bad in (None, 2):
        data = [torch.randn(20, 6) for _ in range(4)]
        data[2][0, 0] = -60 if bad else 0
        loader = torch.utils.data.DataLoader(data, 4, collate_fn=lambda b: {"mel": torch.stack(b)})
        batch = next(_batches := iter(guard.loader(loader)))
        with torch.set_grad_enabled(trains):
            loss = guard.loss(score)(model, {"mel": batch["mel"].clone()})
        if trains:
            loss.backward(), optimizer.step(), optimizer.zero_grad()
    (incident,) = guard.incidents
    assert "item 2" in incident.message


def test_rows_to_which_batchnorm_spreads_the_nan_of_an_unalignable_one_are_not_named(guard):
    def with_backward(model, batch):
        # Subsampling leaves the row no frame, so its own loss shows no NaN.
        frames = batch[1].masked_fill(batch[1] == 4, 0)
        (loss := compute_loss(model, (batch[0], frames, *batch[2:]))).backward()
        return loss

    bad = with_fault(with_fault(batch_of(), "nan-loss"), "unalignable")
    guard.configure(locate=False)
    for batch in guard.loader([bad]):
        guard.loss(with_backward)(guard.model(net()), batch)
    assert [each.ids for each in guard.incidents if each.code == "non-finite-loss"] == [()]
