"""The trainer's own numbers in incidents and in the report, and the numbers for its logger."""

import io
import json
import logging
import sys

import pytest
import torch

from trainguard import GuardError
from trainguard.tools.report.report import Report

from ..helpers import batch_of, batches, compute_loss, net, train, with_fault
from ..tools.commands import command


def test_the_position_leads_each_message(guard):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.1))
    data = [
        with_fault(batch_of(), f) for f in ("nan-input", "unalignable", "nan-input", "nan-grad")
    ]
    guard.set_position(epoch=7)
    for index, batch in enumerate(guard.loader(data), 100):
        guard.set_position(step=torch.tensor(index))
        loss(model, batch).backward()
        optimizer.step(), optimizer.zero_grad()
    assert [each.message.split(":")[0] for each in guard.incidents] == [
        "epoch 7",
        "epoch 7, step 101",
        "epoch 7, after step 101",
        "epoch 7, step 103",
    ]
    assert [each.step for each in guard.incidents] == [1, 2, 3, 4]
    assert guard.incidents[1].details["position"] == {"epoch": 7, "step": 101}


def test_a_late_report_keeps_the_position_of_its_batch(make_guard):
    guard = make_guard(sync=False)

    def numbered():
        for index, batch in enumerate([with_fault(batch_of(), "unalignable"), batch_of()]):
            guard.set_position(step=index)
            yield batch

    train(numbered(), guard)
    guard.summary()
    assert [each.details["position"] for each in guard.incidents] == [{"step": 0}]


def test_a_position_is_a_whole_number(guard):
    with pytest.raises(GuardError, match=r"epoch=1.5.*whole number"):
        guard.set_position(epoch=1.5)


@pytest.mark.parametrize(
    ("overrides", "faults", "steps"),
    [({}, (2, 5, 1), [2, 11, 13]), ({"suspect-transcript": "ignore"}, (6, 2, 1), [6, 8, 9])],
    ids=["with scores", "without"],
)
def test_the_report_puts_each_restart_after_the_last(
    make_guard, tmp_path, overrides, faults, steps
):
    for epoch, step in enumerate(faults):
        data = batches(6)
        data[step - 1] = with_fault(batch_of(), "nan-input")
        with make_guard(run_dir=tmp_path, overrides=overrides) as guard:
            guard.set_position(epoch=epoch)
            train(data, guard)
    assert sorted(Report(tmp_path).causes[0].steps) == steps
    (cause,) = json.loads(command("report", tmp_path, "--json").stdout)["causes"]
    assert (cause["first"], cause["last"]) == ("epoch 0", "epoch 2")


def test_metrics(guard):
    train([batch_of(), with_fault(batch_of(), "nan-input")], guard)
    numbers = {"steps": 2, "seen": 8, "lost": 1, "lost_share": 0.125, "incidents": 1}
    expected = {**numbers, "excluded": 0, "skipped_steps": 0, "incidents/non-finite-input": 1}
    assert guard.metrics() == {f"trainguard/{name}": value for name, value in expected.items()}
    assert set(map(type, guard.metrics().values())) == {float}


def test_a_log_line_begins_on_a_line_without_the_progress_bar(guard, monkeypatch):
    tqdm, terminal = pytest.importorskip("tqdm").tqdm, io.StringIO()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(
        logging.getLogger("trainguard"), "handlers", [logging.StreamHandler(terminal)]
    )
    list(tqdm(guard.loader([with_fault(batch_of(), "nan-input")]), file=terminal))
    line, bar, *_ = terminal.getvalue().split("\n")
    assert line.split("\r")[-1].startswith("trainguard: step 1: ") and "100%" in bar
