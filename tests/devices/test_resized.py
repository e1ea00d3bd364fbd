"""A function that counts on rows which the guard has taken out must not end the process."""

import pytest
import torch

from ..helpers import (
    DEVICE,
    NAN,
    accelerated,
    batch_of,
    compute_loss,
    finite,
    net,
    seen,
    train,
    with_fault,
)

pytestmark = accelerated


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def like(x, rows):
    return rows[:, None, None].expand(-1, *x.shape[1:])


def assigned(x, rows):
    x = x.clone()
    x[rows] = 0.5
    return x


# Each leaves four rows as it finds them, or nearly, and cannot take three.
USES = {
    "tensor": lambda x, rows: x[rows],
    "host tensor": lambda x, rows: x[rows.cpu()],
    "list": lambda x, rows: x[rows.tolist()],
    "array": lambda x, rows: x[rows.cpu().numpy()],
    "last axis": lambda x, rows: x.transpose(0, 2)[..., rows].transpose(0, 2),
    "assignment": lambda x, rows: assigned(x, rows[3:]),
    "index_select": lambda x, rows: torch.index_select(input=x, dim=0, index=rows),
    "index_fill_": lambda x, rows: x.clone().index_fill_(0, rows[3:], 0.5),
    "index_put": lambda x, rows: x.index_put([rows[3:]], x.new_ones(())),
    "gather": lambda x, rows: x.gather(0, like(x, rows)),
    "scatter": lambda x, rows: x.scatter(0, like(x, rows[3:]), 0.5),
    "take": lambda x, rows: x + x.take(rows[3:] * x[0].numel()),
    "take_along_dim": lambda x, rows: x.take_along_dim(like(x, rows), dim=0),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("fault", ["nan-input", "nan-loss"])
def test_an_index_past_the_last_row_reaches_no_kernel(guard, use, fault):
    model = net(middle=lambda x: use(x, torch.arange(4).to(DEVICE)))
    train([batch_of(0), with_fault(batch_of(1), fault), batch_of(2)], guard, model)
    assert finite(model) and guard.incidents[-1].action == "skipped"
    assert (guard.summary().lost, guard.summary().seen) == (4, 12)


def test_indexes_that_follow_the_batch_still_train_the_rest(guard):
    def middle(x):
        rows = torch.arange(len(x)).to(DEVICE)
        return x[rows, :, None][:, :, 0].masked_fill(x[:, x[0, :, 0] < 1e9] > 1e9, NAN)

    train([batch_of(0), with_fault(batch_of(1), "nan-input")], guard, net(middle=middle))
    assert seen(guard) == [("non-finite-input", "dropped", "batch 2 row 1")]


@pytest.mark.on("cuda")
@pytest.mark.parametrize("rows", [2, 4])
def test_a_graphed_model_loses_only_the_bad_rows(guard, rows):
    lengths = (24, 20, 16, 12)[:rows]
    data = [batch_of(number, lengths) for number in range(4)]
    data[1:3] = with_fault(data[1], "nan-input"), with_fault(data[2], "nan-loss")
    model = torch.cuda.make_graphed_callables(net(), (data[0][0].to(DEVICE),))
    graphed = model.forward
    train(data, guard, model, loss=compute_loss)
    assert seen(guard) == [
        ("non-finite-input", "dropped", "batch 2 row 1"),
        ("non-finite-loss", "dropped", "batch 3 row 1"),
    ]
    assert finite(model) and model.forward is graphed
