"""Steps that somebody else skips, loaders that give nothing, and what the summary says of both."""

import pytest
import torch
from torch.utils.data import DataLoader

from trainguard import GuardError, Limits, quarantined

from ..helpers import batch_of, batches, compute_loss, net, seen, train, with_fault
from ..loops import named, plain_loss
from ..tools.commands import command

BAD_GRADIENT = with_fault(batch_of(), "nan-grad")


def fit(guard, data, may_step, to_none=True, accumulate=1):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    optimizer = guard.optimizer(torch.optim.Adam(model.parameters()))
    for number, batch in enumerate(guard.loader(data), 1):
        loss(model, batch).backward()
        if number % accumulate == 0:
            if may_step(model, number):
                optimizer.step()
            optimizer.zero_grad(set_to_none=to_none)
    return guard.summary()


def as_espnet(model, number):
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 5).isfinite()


@pytest.mark.parametrize("place", [2, 4, 6])
@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("sync", [True, False])
def test_a_step_that_the_loop_skips_is_on_record(make_guard, sync, to_none, place):
    data, guard = batches(8), make_guard(sync=sync)
    data[place] = BAD_GRADIENT
    summary = fit(guard, data, as_espnet, to_none, accumulate=2)
    # Gradients that are zeroed in place no longer show that they were non-finite.
    is_seen = sync or to_none
    assert seen(guard) == [("skipped-step", "skipped" if to_none else "logged")] * is_seen
    assert (summary.skipped_steps, summary.lost, summary.updates) == (is_seen, 8 * to_none, 3)


def test_a_skip_of_finite_gradients_is_lost_data_on_request(make_guard):
    guard = make_guard(overrides={"skipped-step": "skip"})
    summary = fit(guard, batches(), lambda model, number: as_espnet(model, number) and number != 3)
    assert seen(guard) == [("skipped-step", "skipped")] and summary.lost == 4


def test_such_steps_count_for_strict_mode_and_the_budget(make_guard):
    with pytest.raises(GuardError, match="skipped-step"):
        fit(make_guard("strict"), [BAD_GRADIENT, batch_of()], as_espnet)
    with pytest.raises(GuardError, match=r"3 batches in a row.*skipped-step"):
        fit(make_guard(limits=Limits(max_lost_batches=3)), [BAD_GRADIENT] * 6, as_espnet)


@pytest.mark.parametrize("to_none", [True, False])
def test_gradients_that_are_only_measured_are_advice(make_guard, to_none):
    guard = make_guard("strict", limits=Limits(max_lost_batches=3))
    summary = fit(guard, batches(8), lambda model, n: as_espnet(model, n) and n < 3, to_none)
    assert seen(guard) == [("skipped-step", "logged")]
    assert (summary.skipped_steps, summary.lost) == (6, 0)


def by_hand(model, number):
    as_espnet(model, number)
    with torch.no_grad():
        for each in model.parameters():
            each -= 0.01 * each.grad
    return number == 1


def test_an_update_by_hand_or_a_trial_before_training_is_no_skip(make_guard):
    for may_step in (by_hand, lambda model, number: as_espnet(model, number) and number > 2):
        guard = make_guard("strict")
        assert fit(guard, batches(), may_step).skipped_steps == 0 and guard.incidents == []


def test_what_accumulation_leaves_over_and_a_second_pass_on_a_batch_are_no_skip(make_guard):
    guard = make_guard("strict")
    model, loss = guard.model(net()), guard.loss(compute_loss)
    optimizer, data = (
        guard.optimizer(torch.optim.Adam(model.parameters())),
        guard.loader(batches(3)),
    )
    for _ in range(3):
        optimizer.zero_grad()
        for number, batch in enumerate(data, 1):
            loss(model, batch).backward()
            as_espnet(model, number)
            if number == 2:
                optimizer.step(), optimizer.zero_grad()
    for batch in data:
        for _ in range(2):
            optimizer.zero_grad()
            loss(model, batch).backward()
            as_espnet(model, 0)
        optimizer.step()
    assert guard.summary().skipped_steps == 0 and guard.incidents == []


@pytest.mark.parametrize("sync", [True, False])
def test_a_run_without_an_update_says_so(make_guard, sync):
    guard = make_guard(sync=sync)
    train([BAD_GRADIENT] * 3, guard)
    assert str(guard.summary()).endswith("12 lost, 3 optimizer steps skipped, no update made")
    assert guard.metrics()["trainguard/skipped_steps"] == 3
    resumed = make_guard()
    resumed.load_state_dict(guard.state_dict())
    assert resumed.summary() == guard.summary()


def test_a_loop_that_never_steps_says_so(guard):
    assert "no optimizer step seen" in str(fit(guard, batches(), lambda model, number: False))


@pytest.mark.parametrize("mode", ["repair", "strict"])
def test_a_loader_that_gives_nothing_or_is_spent_is_logged_once(make_guard, mode):
    for data, words in [
        (DataLoader(batches(3), 4, drop_last=True), "gave no batch."),
        (iter(batches(2)), "is spent"),
    ]:
        guard = make_guard(mode)
        loader = guard.loader(data)
        [list(loader) for _ in range(3)]
        assert seen(guard) == [("empty-loader", "logged")] and words in guard.incidents[0].message


def test_resuming_at_the_end_of_an_epoch_is_no_empty_loader(guard):
    class Resumed(list):
        is_at_end = True

        def load_state_dict(self, state):
            raise AssertionError("the guard must not call it")

        def __iter__(self):
            is_at_end, self.is_at_end = self.is_at_end, False
            return iter([] if is_at_end else self[:])

    loader = guard.loader(Resumed(batches(2)))
    assert [len([*iter(loader)]) for _ in range(2)] == [0, 2] and guard.incidents == []


def test_evaluation_says_how_much_it_scored(guard, caplog):
    model, loss = guard.model(net()).eval(), guard.loss(plain_loss)
    with torch.no_grad():
        for batch in guard.loader([named("a", nan=0), named("b", long=1)], exclude={"b2"}):
            loss(model, batch)
        assert "scored 3 of 6 utterances: 2 lost, 1 excluded" in caplog.text
        with pytest.raises(GuardError, match="scored none of its 3 utterances"):
            list(guard.loader([named("a", nan=slice(None))]))


def test_a_folder_that_is_no_run_folder_is_not_read_as_a_clean_run(make_guard, tmp_path):
    (tmp_path / "epoch-1.pt").touch()
    for name in ("report", "quarantine"):
        result = command(name, tmp_path)
        assert result.exit_code == 2 and "is no run folder" in result.output
    with pytest.raises(GuardError, match="is no run folder"):
        quarantined(tmp_path)
    assert quarantined(tmp_path, missing_ok=True) == set()
    list(make_guard(run_dir=tmp_path / "trainguard").loader([named("a", nan=1)]))
    assert quarantined(tmp_path) == {"a1"} and "1 incident" in command("report", tmp_path).output


def test_the_quarantine_command_lists_and_releases(make_guard, tmp_path):
    list(make_guard(run_dir=tmp_path).loader([named("a", nan=slice(2)), named("[b] ", nan=0)]))
    lines = command("quarantine", tmp_path).output.splitlines()
    assert "3 utterances" in lines[0] and lines[2].split()[:3] == ["[b]", "0", "non-finite-input"]
    refused = command("quarantine", tmp_path, "--release", "a0", "typo")
    assert refused.exit_code == 2 and len(quarantined(tmp_path)) == 3
    assert command("quarantine", tmp_path, "--release", "a0", "[b] 0").exit_code == 0
    assert quarantined(tmp_path) == {"a1"}
    list(make_guard(run_dir=tmp_path).loader([named("a", nan=0)]))
    assert quarantined(tmp_path) == {"a0", "a1"}
    command("quarantine", tmp_path, "--release-all")
    assert "the quarantine is empty" in command("quarantine", tmp_path).output


def test_the_report_of_a_run_that_only_excluded_says_so(make_guard, tmp_path):
    with make_guard(run_dir=tmp_path) as guard:
        list(guard.loader([named("a")], exclude={"a1"}))
    assert "2 utterances seen, 1 excluded" in command("report", tmp_path).output
