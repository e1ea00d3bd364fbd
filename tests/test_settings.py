import dataclasses
import pickle

import pytest
import torch

from trainguard import Guard, GuardError, Layout, Limits

from .helpers import batch_of, batches, compute_loss, finite, net, seen, train, with_fault

BAD = with_fault(batch_of(), "nan-input")


def action_on_bad_batch(guard):
    try:
        list(guard.loader([BAD]))
    except GuardError as error:
        assert error.incident == guard.incidents[-1]
    return guard.incidents[-1].action if guard.incidents else None


@pytest.mark.parametrize(
    ("mode", "environment", "action"),
    [
        ("repair", {}, "dropped"),
        ("skip", {}, "skipped"),
        (" Log ", {}, "logged"),
        ("strict", {}, "raised"),
        ("off", {}, None),
        ("off", {"TRAINGUARD_STRICT": " 1 "}, "raised"),
        ("log", {"TRAINGUARD_STRICT": "TRUE", "TRAINGUARD_MODE": "skip"}, "raised"),
        ("strict", {"TRAINGUARD_STRICT": "0"}, "raised"),
        ("strict", {"TRAINGUARD_MODE": " SKIP "}, "skipped"),
        ("log", {"TRAINGUARD_MODE": "", "TRAINGUARD_STRICT": " "}, "logged"),
    ],
)
def test_mode_and_environment(monkeypatch, mode, environment, action):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert action_on_bad_batch(Guard(mode)) == action


@pytest.mark.parametrize(("override", "action"), [("repair", "dropped"), ("ignore", None)])
def test_overrides_beat_the_environment(monkeypatch, override, action):
    monkeypatch.setenv("TRAINGUARD_STRICT", "1")
    assert action_on_bad_batch(Guard(overrides={"non-finite-input": override})) == action


@pytest.mark.parametrize(
    ("arguments", "environment", "valid"),
    [
        ({"mode": "fix"}, {}, "repair, skip, log, strict, off"),
        ({"overrides": {"too_short": "log"}}, {}, "too-short"),
        ({"overrides": {"too-short": "drop"}}, {}, "ignore"),
        ({"layout": {"inputs": 0}}, {}, "trainguard.Layout"),
        ({"limits": {"min_frames": 2}}, {}, "Limits"),
        ({}, {"TRAINGUARD_MODE": "fast"}, "repair, skip"),
        ({}, {"TRAINGUARD_STRICT": "2"}, "true"),
        ({}, {"TRAINGUARD_STRCT": "1"}, "TRAINGUARD_STRICT"),
    ],
)
def test_unknown_settings_are_reported_with_the_valid_ones(
    monkeypatch, arguments, environment, valid
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(GuardError, match=valid):
        Guard(**arguments)


def test_off_returns_every_argument_itself():
    guard, model, data = Guard("off"), net(), batches()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert guard.model(model) is model and guard.loader(data) is data
    assert guard.loss(compute_loss) is compute_loss
    assert guard.loss(batch="batch")(compute_loss) is compute_loss
    assert guard.optimizer(optimizer) is optimizer and "step" not in vars(optimizer)


def test_log_mode_changes_nothing(make_guard):
    guard = make_guard("log")
    model, _ = train([with_fault(batch_of(), "unalignable")], guard)
    assert not finite(model)
    assert {action for _, action, *_ in seen(guard)} == {"logged"}
    assert [code for code, *_ in seen(guard)] == [
        "unalignable",
        "non-finite-loss",
        "non-finite-grad",
    ]
    assert guard.summary().lost == 0


def test_configure_reaches_what_is_already_wrapped(guard, tmp_path):
    loader = guard.loader([BAD])
    guard.configure(mode="skip", run_dir=tmp_path)
    assert list(loader) == [] and (tmp_path / "incidents-rank0.jsonl").exists()
    with pytest.raises(GuardError, match="run_dir"):
        guard.configure(rundir="x")
    guard.configure(mode="off")
    assert next(iter(loader)) is BAD


def test_run_folder_comes_from_the_environment(monkeypatch, tmp_path, make_guard):
    monkeypatch.setenv("TRAINGUARD_DIR", f" {tmp_path}/Run ")
    list(make_guard(run_dir=tmp_path / "other").loader([BAD]))
    assert [path.name for path in tmp_path.iterdir()] == ["Run"]


def test_strict_implies_sync(make_guard):
    with pytest.raises(GuardError, match="step 1"):
        train([with_fault(batch_of(), "nan-loss")], make_guard("strict", sync=False))


def test_limits_and_layout_are_frozen_and_keyword_only():
    for kind in (Limits, Layout):
        with pytest.raises(TypeError, match="keyword"):
            kind(3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        Limits().max_abs = 1
    assert pickle.loads(pickle.dumps(Limits(max_frames=20))) == Limits(max_frames=20)


@pytest.mark.parametrize(
    "bad", [{"max_frames": -1}, {"max_abs": "big"}, {"max_lost_share": 20}, {"budget_window": 0}]
)
def test_bad_limits(bad):
    with pytest.raises(GuardError, match=next(iter(bad))):
        Limits(**bad)
