import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainguard import Limits, quarantined

from ..helpers import (
    DEVICE,
    INF,
    NAN,
    Apply,
    Calls,
    batch_of,
    batches,
    compute_loss,
    net,
    random_states,
    same,
    seen,
    state,
    train,
    with_fault,
)

ROW_2 = (torch.arange(4) == 2)[:, None, None].to(DEVICE)


def only(guard):
    (incident,) = guard.incidents
    return incident


def test_the_innermost_module_and_its_rows_are_named_although_batchnorm_spreads_it(
    make_guard, tmp_path
):
    guard = make_guard(run_dir=tmp_path)
    inner = Apply(lambda x: torch.where(ROW_2, -x.abs(), x.abs()).log())
    train(batches(1), guard, net(middle=nn.Sequential(nn.Tanh(), inner, nn.ReLU())))
    assert (only(guard).module, only(guard).ids) == ("middle.1", ("batch 1 row 2",))
    assert "It began in module middle.1 (Apply), whose inputs were finite" in only(guard).message
    assert quarantined(tmp_path) == set()


def test_minus_inf_is_traced_to_where_it_was_made(guard):
    train(batches(1), guard, net(middle=lambda x: (x.abs() * ~ROW_2).log()))
    assert (only(guard).module, only(guard).ids) == ("middle", ("batch 1 row 2",))


def test_bad_input(guard):
    train([with_fault(batch_of(), "nan-loss", 3)], guard)
    assert (only(guard).module, only(guard).ids) == (None, ("batch 1 row 3",))
    assert "The cause is bad input" in only(guard).message


def test_bad_weights(guard):
    model, optimizer = train(batches(1), guard)
    model.output.bias.data[0] = NAN
    train(batches(1), guard, model, optimizer)
    assert (only(guard).module, only(guard).ids) == ("output", ())
    assert "from bad weights: bias is already non-finite" in only(guard).message


def test_half_precision_overflow(guard):
    middle = nn.Sequential(
        Apply(lambda x: (x * 1e3).half()), Apply(lambda x: x * 999), Apply(lambda x: x.float())
    )
    train(batches(1), guard, net(middle=middle))
    assert only(guard).module == "middle.1"
    assert "from half-precision overflow" in only(guard).message


class Attend(nn.Module):
    def __init__(self, padding=None, plane=None):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.make_plane = Apply(lambda x: plane)
        self.padding = padding

    def forward(self, x):
        return self.attention(x, x, x, self.padding, True, self.make_plane(x))[0]


PADDING = (torch.arange(12) >= torch.tensor([[12], [10], [8], [6]])).to(DEVICE)
CAUSAL = torch.full((12, 12), -INF, device=DEVICE).triu(1)


@pytest.mark.parametrize(
    ("masks", "words", "ids"),
    [
        (
            {"padding": PADDING | ROW_2[:, 0]},
            "key_padding_mask hides every key from some query.",
            2,
        ),
        ({"padding": ~PADDING}, "hides every key from some query, and looks inverted", 0),
        (
            {"plane": torch.full((12, 12), -INF, device=DEVICE).triu()},
            "attn_mask hides every key",
            None,
        ),
        ({"padding": PADDING, "plane": CAUSAL.T.isinf()}, "attn_mask with key_padding_mask", None),
    ],
)
def test_bad_mask(guard, masks, words, ids):
    train(batches(1), guard, net(middle=Attend(**masks)))
    assert [row[:2] for row in seen(guard)] == [
        ("bad-mask", "logged"),
        ("non-finite-loss", "skipped"),
    ]
    for incident in guard.incidents:
        assert incident.module == "middle.attention" and words in incident.message
        assert ids is None or incident.ids == (f"batch 1 row {ids}",)


def test_a_mask_that_holds_minus_inf_on_purpose_is_no_fault(guard):
    middle = nn.Sequential(Attend(plane=CAUSAL), Apply(lambda x: x.sqrt()))
    train(batches(1), guard, net(middle=middle))
    assert (only(guard).code, only(guard).module) == ("non-finite-loss", "middle.1")


def test_a_nan_that_was_masked_away_is_not_the_origin(guard):
    harmless = nn.Sequential(Apply(lambda x: x.log()), Apply(lambda x: x.nan_to_num(1.0)))
    train(batches(1), guard, net(middle=nn.Sequential(harmless, Apply(lambda x: x.sqrt()))))
    assert only(guard).module == "middle.1"


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize(
    ("reentrant", "module"), [(None, "middle"), (False, "middle.inner"), (True, "middle")]
)
def test_in_the_backward_pass(guard, reentrant, module):
    inner = Apply(lambda x: (x.abs() * ~ROW_2).sqrt())
    # With an unalignable row too, whose own NaN gradient is masked and must not be blamed.
    middle = inner if reentrant is None else Checkpointed(inner, reentrant)
    train([with_fault(batch_of(), "unalignable")], guard, net(middle=middle))
    incident = guard.incidents[-1]
    assert (incident.code, incident.module, incident.ids) == (
        "non-finite-grad",
        module,
        ("batch 1 row 2",),
    )
    assert f"It began in the backward pass of module {module}" in incident.message


class Gamble(nn.Module):
    """Ruins one row, chosen by four random streams, and counts its calls."""

    def __init__(self):
        super().__init__()
        self.calls, self.rows = 0, []
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += 1
        row = random.randrange(4) + np.random.randint(4) + int(torch.randint(4, ()))
        row = (row + int(torch.randint(4, (), device=x.device))) % 4
        self.rows = [*self.rows, row]
        return x.index_fill(0, torch.tensor([row]).to(DEVICE), NAN)


def test_the_rerun_has_the_same_random_state_and_leaves_no_trace(make_guard):
    def run(guard):
        model, optimizer = train(batches(3), guard, net(middle=Gamble()))
        return [state(model, optimizer), random_states(), model.middle.calls, model.middle.rows]

    guard = make_guard()
    result = run(guard)
    assert same(result, run(make_guard(locate=False)))
    assert [i.ids for i in guard.incidents] == [
        (f"batch {s + 1} row {r}",) for s, r in enumerate(result[3])
    ]


def test_a_rerun_in_backward_leaves_the_gradients_alone(make_guard):
    def run(guard):
        return state(
            *train([with_fault(batch_of(), "nan-grad"), batch_of()], guard)
        ), random_states()

    assert same(run(make_guard()), run(make_guard(locate=False)))


@pytest.mark.parametrize(
    ("arguments", "calls"),
    [({}, 22), ({"locate": False}, 10), ({"limits": Limits(locate_burst=1, locate_every=5)}, 18)],
)
@pytest.mark.skips
def test_reruns_are_rate_limited(make_guard, arguments, calls):
    made = Calls()

    def loss(model, batch):
        made.append(1)
        return compute_loss(model, batch)

    # A trace that finds bad input runs four times, each with other random draws.
    train([with_fault(batch_of(), "nan-loss")] * 10, make_guard(**arguments), loss=loss)
    assert len(made) == calls


@pytest.mark.skips
def test_a_batch_scaled_in_place_is_rerun_as_it_came(guard):
    inputs = Calls()

    def loss(model, batch):
        inputs.append(batch[0].clone())
        batch[0].mul_(2)
        return compute_loss(model, batch) * (NAN if len(inputs) > 2 else 1)

    train(batches(3), guard, loss=loss)
    assert len(inputs) == 4 and same(inputs[3], inputs[2])


@pytest.mark.skips
def test_a_bad_loss_that_is_given_to_a_metric_is_no_bad_input(guard):
    model = net()
    model.metric = nn.Identity()
    train(batches(1), guard, model, loss=lambda m, batch: m.metric(compute_loss(m, batch) * NAN))
    assert only(guard).code == "non-finite-loss" and "bad input" not in only(guard).message
