"""What a dropped row means for code that was written for whole batches."""

import pytest
import torch
from torch import nn

from ..helpers import (
    DEVICE,
    FEATURES,
    MARKS,
    NAN,
    VERSION,
    batch_of,
    batches,
    compute_loss,
    finite,
    net,
    same,
    seen,
    state,
    train,
    with_fault,
)
from ..loops import named, parts, plain_loss


def test_a_function_that_needs_pairs_loses_the_batch_and_not_the_run(guard):
    def in_pairs(model, batch):
        return compute_loss(model, batch) + 0 * batch[1].view(-1, 2).sum()

    data = [batch_of(), with_fault(batch_of(1), "nan-input"), batch_of(2)]
    model, _ = train(data, guard, loss=in_pairs)
    assert finite(model) and guard.summary().lost == 4
    assert seen(guard) == [
        ("non-finite-input", "dropped", "batch 2 row 1"),
        ("exception", "skipped"),
    ]


@pytest.mark.parametrize("side", [0, 1])
def test_two_batches_that_must_be_equal_in_size_lose_their_step_and_not_the_run(guard, side):
    def compared(model, first, second):
        gap = first[1] - second[1]
        return compute_loss(model, first) + compute_loss(model, second) + 0 * gap.sum()

    def fit(pairs, guard=None):
        model, loss, loaders = net(), compared, list(zip(*pairs))
        model.dropout.p, optimizer = 0, torch.optim.Adam(model.parameters())
        if guard:
            model, optimizer = guard.model(model), guard.optimizer(optimizer)
            loss, loaders = guard.loss(loss), [guard.loader(list(each)) for each in loaders]
        for pair in zip(*loaders):
            optimizer.zero_grad()
            loss(model, *pair).backward()
            optimizer.step()
        return state(model, optimizer)

    pairs = [[batch_of(2 * step), batch_of(2 * step + 1)] for step in range(3)]
    expected = fit(pairs[::2])
    pairs[1][side] = with_fault(pairs[1][side], "nan-input")
    assert same(fit(pairs, guard), expected)
    assert [each[:2] for each in seen(guard)] == [
        ("non-finite-input", "dropped"),
        ("exception", "skipped"),
    ]
    assert guard.incidents[1].ids == () and guard.summary().lost == 8


def reshaping(reshape):
    """A model whose activations of (rows, 12, 8) are reshaped and put back."""
    model = net(middle=lambda x: reshape(x).cumsum(-1).reshape(x.shape))
    model.dropout.p = 0
    return model


@pytest.mark.skipif(VERSION <= (2, 4), reason="the graph does not show the shape after a view")
@pytest.mark.parametrize("fault", ["nan-input", "nan-loss", "exception"])
def test_groups_that_a_dropped_row_would_cut_across_do_not_train(guard, fault):
    def two_speakers(x):
        return x.view(2, 2, -1)

    data = [batch_of(), with_fault(batch_of(1), fault), batch_of(2)]
    expected = train(data[::2], model=reshaping(two_speakers))
    assert same(state(*train(data, guard, reshaping(two_speakers))), state(*expected))
    assert seen(guard)[0][1:] == ("dropped", "batch 2 row 1")
    assert seen(guard)[1:] == [("bad-shape", "skipped")] and guard.summary().lost == 4
    assert "from (3, 12, 8) to (2, 2, 72)" in guard.incidents[1].message


@pytest.mark.parametrize("shape", [(-1,), (-1, 8), (-1, 96), (-1, 12, 4), (1, -1, 2, 48)])
def test_a_reshape_that_keeps_rows_whole_costs_only_the_bad_row(guard, shape):
    train([with_fault(batch_of(), "nan-input")], guard, reshaping(lambda x: x.view(shape)))
    assert seen(guard) == [("non-finite-input", "dropped", "batch 1 row 1")]


def test_a_loop_over_the_rows_costs_only_the_bad_row(guard):
    model = net(middle=lambda x: torch.cat([x[row : row + 1] for row in range(len(x))]))
    train([with_fault(batch_of(0, (24, 22, 20, 18, 16)), "nan-input")], guard, model)
    assert seen(guard) == [("non-finite-input", "dropped", "batch 1 row 1")]


def test_with_no_good_batch_yet_the_error_says_that_rows_were_taken_out(guard):
    with pytest.raises(RuntimeError):
        train(
            [with_fault(batch_of(), "nan-input")],
            guard,
            loss=lambda model, batch: batch[1].view(2, 2),
        )
    assert 'mode="skip"' in guard.incidents[-1].message


def test_the_loop_can_use_what_is_returned_for_each_row(guard):
    @guard.loss
    def step(model, batch):
        frames = batch[0] * 2
        return compute_loss(model, batch), frames, frames.argmax(2), ["text"] * len(frames)

    model = guard.model(net())
    for batch in guard.loader([batch_of(), with_fault(batch_of(1), "nan-loss", row=0)]):
        _, frames, best, texts = step(model, batch)
        assert frames.shape == batch[0].shape and best.shape == batch[0].shape[:2]
        assert best.min() >= 0 and texts == ["text"] * 4
    assert seen(guard) == [("non-finite-loss", "dropped", "batch 2 row 0")]
    assert torch.equal(frames[1:, :20], batch[0][1:, :20] * 2)


def test_a_codebook_that_is_a_new_parameter_in_each_pass_keeps_no_nan(guard):
    def with_codebook(model, batch):
        loss = compute_loss(model, batch)
        model.codes = nn.Parameter(0.9 * model.codes.detach() + 0.1 * loss.detach())
        return loss

    model = net()
    model.codes = nn.Parameter(torch.ones_like(model.embed.bias))
    train(
        [*batches(2), with_fault(batch_of(), "nan-loss"), batch_of()],
        guard,
        model,
        loss=with_codebook,
    )
    assert finite(model) and guard.summary().lost == 1


def test_the_skipped_steps_of_two_optimizers_count_twice(guard):
    model, losses = guard.model(net()), [guard.loss(compute_loss) for _ in "dg"]
    optimizers = [guard.optimizer(torch.optim.Adam(model.parameters())) for _ in "dg"]
    for batch in guard.loader([batch_of(), with_fault(batch_of(1), "nan-grad")]):
        for optimizer, loss in zip(optimizers, losses):
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    assert (guard.summary().updates, guard.summary().skipped_steps) == (2, 2)


@pytest.mark.parametrize(("loader", "place"), [(0, 0), (1, 0), (0, 2), (1, 2), (0, 3)])
def test_zipped_loaders_stay_in_step_when_one_loses_a_batch(guard, loader, place):
    data, model, pairs = [batches(), batches()], guard.model(net()), []
    data[loader][place] = with_fault(data[loader][place], "all-nan")
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))
    loss = guard.loss(lambda model, a, b: compute_loss(model, a) + compute_loss(model, b))
    for first, second in zip(*map(guard.loader, data)):
        optimizer.zero_grad()
        (value := loss(model, first, second)).backward()
        optimizer.step()
        pairs += [torch.equal(first[0], second[0])] if value else []
    assert pairs == [True] * 3


@pytest.mark.parametrize(("fault", "row"), [("nan-loss", 0), ("nan-loss", 1), ("exception", 1)])
def test_a_result_with_time_first_keeps_its_rows_in_their_places(guard, fault, row):
    step = guard.loss(lambda model, batch: (compute_loss(model, batch), batch[0].transpose(0, 1)))
    model, kept = guard.model(net()), [each for each in range(4) if each != row]
    for batch in guard.loader([batch_of(), with_fault(batch_of(1), fault, row)]):
        frames = step(model, batch)[1].transpose(0, 1)
    assert frames.shape == batch[0].shape and same(frames[kept, :20], batch[0][kept, :20])
    assert guard.summary().lost == 1


def test_a_result_with_rows_and_frames_in_one_axis_keeps_its_size(guard):
    step = guard.loss(lambda model, batch: (compute_loss(model, batch), batch[0].flatten(0, 1)))
    model = guard.model(net())
    for batch in guard.loader([batch_of(), with_fault(batch_of(1), "nan-loss")]):
        frames = step(model, batch)[1].view(batch[0].shape)
    assert same(frames[[0, 2, 3]], batch[0][[0, 2, 3]]) and guard.summary().lost == 1


PAIRINGS = {
    "view": lambda x: x.view(-1, 2, *x.shape[1:]).unbind(1),
    "every other": lambda x: (x[::2], x[1::2]),
    "chunk": lambda x: x.chunk(2),
    "halves": lambda x: (x[: len(x) // 2], x[len(x) // 2 :]),
}


@pytest.mark.skipif(VERSION <= (2, 4), reason="the graph does not show the shape after a view")
@pytest.mark.parametrize("pairs", PAIRINGS.values(), ids=PAIRINGS)
@pytest.mark.parametrize("fault", ["nan-input", "nan-loss"])
def test_no_row_trains_with_a_strangers_partner(guard, pairs, fault):
    trained = []

    def paired(model, batch):
        inputs = batch[0].masked_fill(batch[0] == MARKS["nan-loss"], NAN).flip(1)
        first, second = pairs(model(inputs))
        loss = (first - second).square().mean()
        own = set(zip(*(each.tolist() for each in pairs(batch[1]))))
        return loss, own

    whole = batch_of(0, range(24, 16, -1))
    faulty = with_fault(with_fault(whole, fault, 1), fault, 6)
    model, loss = guard.model(net(norm=False)), guard.loss(paired)
    for batch in guard.loader([whole, faulty]):
        value, own = loss(model, batch)
        trained += [own] if value else []
    assert trained[-1] <= trained[0]
    named = {name for each in guard.incidents for name in each.ids}
    assert named == {"batch 2 row 1", "batch 2 row 6"}


def test_a_bad_row_that_a_drop_has_left_alone_is_not_taken_for_a_need_of_whole_batches(guard):
    def spelled(model, batch):
        return plain_loss(model, batch) + sum({"ab": 0}[text] for text in parts(batch)[1])

    data = [
        named("a", (24, 20), texts=["ab", "ab"]),
        named("b", (24, 20), nan=0, texts=["ab", "c"]),
    ]
    train(data, guard, loss=spelled)
    assert seen(guard)[1] == ("exception", "skipped", "b1")
    assert "full size" not in guard.incidents[1].message


def packed(x, lengths, weight):
    frames = nn.utils.rnn.pack_padded_sequence(x, lengths, True)
    return nn.utils.rnn.pad_packed_sequence(frames, True)[0]


def decoded(x, lengths, weight):
    return torch.cat([x[: int((lengths > t).sum()), t] for t in range(x.shape[1])])


def gated(x, lengths, weight):
    return x * weight.chunk(2)[0].sum() * weight.view(2, 2, -1).sum()


def projected(x, lengths, weight, bias=None):
    return nn.functional.linear(x.mean(0)[:4].view(1, 16).view(2, 2, 4), weight[:, :4], bias)


def shifted(x, lengths, weight):
    return projected(x, lengths, weight, weight[:, 0])


@pytest.mark.parametrize("use", [packed, decoded, gated, projected, shifted])
def test_what_is_as_long_as_the_batch_by_chance_groups_no_rows(guard, use):
    def loss(model, batch):
        return use(model(batch[0].to(DEVICE)), batch[1], model.weight).square().mean()

    # Two of the four rows that are left go on for two frames more.
    batch = with_fault(batch_of(0, (24, 20, 18, 12, 9)), "nan-input", 4)
    train([batch], guard, nn.Linear(FEATURES, 4).to(DEVICE), loss=loss)
    assert seen(guard) == [("non-finite-input", "dropped", "batch 1 row 4")]
