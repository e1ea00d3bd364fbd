import inspect

import pytest
import torch
import torchaudio
from torch import nn

from trainguard import GuardError, check_export
from trainguard.compat.versions import ONNX_USES_DYNAMO

from ..helpers import batch_of, needs_torch_2, net, random_states, same, state

X = batch_of()[0]
FORMATS = ["script", "trace", pytest.param("export", marks=needs_torch_2), "onnx"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_sound_model_passes_and_is_unchanged(guard, name):
    model = guard.model(nn.Sequential(nn.Linear(6, 4), nn.Dropout(), nn.Dropout()))
    guard.loss(print)
    model[1].eval()
    before = state(model), random_states(), [module.training for module in model.modules()]
    assert check_export(model, X, formats=[name], output_names=["log_probs"]) == []
    assert same((state(model), random_states(), [m.training for m in model.modules()]), before)


def test_lengths_follow_the_second_input():
    model = torchaudio.models.Conformer(6, 2, 8, 1, 3)
    assert check_export(model, batch_of()[:2], formats=("script",)) == []


class Balancer(nn.Module):
    def forward(self, x):
        def scale(gradient):
            return gradient * 2

        x.register_hook(scale)
        return x


class Block(nn.Module):
    def __init__(self, inner, training_only=False):
        super().__init__()
        self.linear, self.inner, self.training_only = nn.Linear(6, 6), inner, training_only

    def forward(self, x):
        x = self.linear(x)
        return self.inner(x) if self.training or not self.training_only else x


def test_a_training_only_submodule_is_named_with_file_and_line():
    (incident,) = check_export(nn.Sequential(nn.Tanh(), Block(Balancer(), True)), (X,))
    line = inspect.getsourcelines(Balancer.forward)[1] + 1
    assert (incident.code, incident.module) == ("export-failure", "1.inner")
    assert f"script fails in module 1.inner (Balancer), at {__file__}:{line}: " in incident.message
    assert "function definitions aren't supported" in incident.message


def test_two_names_for_one_output():
    (incident,) = check_export(net(), X, output_names=["encoder_out", "lengths"])
    assert "2 output names for 1 output." in incident.message


class Frozen(nn.Module):
    def forward(self, x):
        return x / float(x.shape[1])


@pytest.mark.parametrize(
    "name",
    [
        "trace",
        pytest.param(
            "onnx",
            marks=pytest.mark.skipif(
                hasattr(torch, "export"), reason="torch 2 keeps this length free"
            ),
        ),
    ],
)
def test_a_frozen_length_shows_at_the_second_one(name):
    model = Block(Frozen())
    (incident,) = check_export(model, X, formats=[name])
    assert incident.module == "inner" and incident.details["difference"] > 0.01
    assert "at a second length, (4, 37, 6)" in incident.message
    assert f"the largest difference is {incident.details['difference']:.3g}" in incident.message
    assert check_export(model, X, formats=[name], time_axis=None) == []


class Loop(nn.Module):
    def forward(self, x):
        return torch.stack([x[..., frame] * 2 for frame in range(x.shape[2])], 2)


@pytest.mark.parametrize("name", FORMATS[1:])
def test_another_time_axis(name):
    model = nn.Sequential(nn.Conv1d(6, 2, 1), Loop())
    (incident,) = check_export(model, X.transpose(1, 2), formats=[name], time_axis=2)
    assert incident.module == "1" and incident.details["file"] == __file__


class Bessel(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


def test_an_operator_that_onnx_lacks():
    (incident,) = check_export(Block(Bessel()), X, formats=["trace", "onnx"])
    assert incident.module == "inner" and "onnx fails" in incident.message
    assert "bessel_j0" in incident.message


def test_a_model_that_cannot_be_copied_is_put_back():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(6, 6)), nn.Dropout())
    assert check_export(model, X, formats=["trace"]) == [] and model.training and model[1].training


def test_wrong_arguments():
    with pytest.raises(GuardError, match="script, trace, export, onnx"):
        check_export(net(), X, formats=["tflite"])
    with pytest.raises(GuardError, match="does not run on these args"):
        check_export(net(), (X, X))


@pytest.mark.skipif(ONNX_USES_DYNAMO, reason="is about the exporter that traces")
def test_a_scripted_submodule_exports_to_onnx():
    model = nn.Sequential(nn.Linear(6, 4), torch.jit.script(nn.ReLU()))
    assert check_export(model, X, formats=["onnx"]) == []
