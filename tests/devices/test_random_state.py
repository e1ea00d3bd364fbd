"""Users write `cuda:1` and never call `set_device`, so the model is not on the current device."""

import pytest
import torch
from torch import nn

from trainguard import replay
from trainguard.incidents import dumps

from ..helpers import (
    DEVICE,
    NAN,
    VERSION,
    Calls,
    accelerated,
    batch_of,
    batches,
    net,
    same,
    seed,
    state,
    train,
    with_fault,
)

pytestmark = accelerated


class Gambler(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.draws = nn.Linear(6, 1), Calls()

    def forward(self, x):
        self.draws.append(torch.rand(8, device=self.layer.weight.device).tolist())
        return self.layer(x.to(self.layer.weight.device)).sum() * NAN


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.skips
def test_a_rerun_and_a_replay_draw_what_the_model_drew(make_guard, tmp_path, index):
    module, device = getattr(torch, DEVICE), torch.device(DEVICE, index)
    if index >= module.device_count():
        pytest.skip("needs two GPUs")

    def run(**arguments):
        seed(0)
        model = Gambler().to(device)
        train(batches(1), make_guard(**arguments), model, loss=lambda model, batch: model(batch[0]))
        return model, module.get_rng_state(device)

    model, after = run(run_dir=tmp_path)
    assert same(after, run(locate=False)[1])
    (path,) = (tmp_path / "dumps").iterdir()
    replay(path, lambda batch: model(batch[0]))
    assert model.draws == [model.draws[0]] * 3 and same(module.get_rng_state(device), after)


def test_a_batch_comes_back_on_its_device(make_guard, tmp_path):
    guard = make_guard(run_dir=tmp_path)
    assert list(guard.loader([{"x": torch.full((2, 2), NAN, device=DEVICE)}])) == []
    (path,) = (tmp_path / "dumps").iterdir()
    assert replay(path, lambda batch: batch["x"].device.type) == DEVICE
    assert dumps.load(path).batch["x"].is_cpu


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(8, 8, 2, batch_first=True, dropout=0.5)

    def forward(self, x):
        return self.rnn(x)[0]


@pytest.mark.on("cuda")
@pytest.mark.skipif(VERSION < (2, 4), reason="torch cannot swap a generator's state")
@pytest.mark.skips
def test_a_rerun_leaves_the_dropout_of_cudnns_rnn_alone(make_guard):
    def run(**arguments):
        seed(0)
        guard = make_guard(**arguments)
        data = [batch_of(0), with_fault(batch_of(1), "nan-loss"), batch_of(2)]
        return state(*train(data, guard, net(middle=Recurrent()))), guard.incidents[0].message

    (traced, message), (plain, shorter) = run(), run(locate=False)
    assert same(traced, plain) and len(message) > len(shorter) and torch.backends.cudnn.enabled
