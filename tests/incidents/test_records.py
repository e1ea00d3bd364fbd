import dataclasses
import json
import logging

import pytest

from trainguard import GuardError, Layout, Limits, quarantined
from trainguard.incidents import journal
from trainguard.incidents.files import written_atomically

from ..helpers import batch_of, batches, train, with_fault

BAD = with_fault(batch_of(), "nan-input")
NAMED = Layout(inputs=0, lengths=1, ids=2)


def named(name):
    return BAD[0], BAD[1], ["a", name, "c", "d"]


def test_the_log_holds_back_and_the_journal_does_not(make_guard, tmp_path, caplog):
    heard = []
    guard = make_guard(run_dir=tmp_path, on_incident=heard.append, limits=Limits(max_incidents=3))
    list(guard.loader([BAD] * 9 + [with_fault(batch_of(), "zero-length")]))
    assert [record.name for record in caplog.records] == ["trainguard"] * 6
    assert guard.incidents == heard[-3:] and list(journal.read(tmp_path, pytest.fail)) == heard
    guard.configure(limits=Limits(log_seconds=0))
    list(guard.loader([BAD]))
    assert caplog.messages[-1].endswith("[non-finite-input] (4 more held back)")


def test_close_says_how_many_were_held_back(guard, caplog):
    list(guard.loader([BAD] * 7))
    guard.close()
    assert (
        caplog.messages[-1]
        == "trainguard: 2 more non-finite-input incidents were held back from this log."
    )


def test_an_incident_is_frozen(guard):
    list(guard.loader([BAD]))
    with pytest.raises(dataclasses.FrozenInstanceError):
        guard.incidents[0].step = 2
    assert len(set(guard.incidents)) == 1


@pytest.mark.skips
def test_the_summary_prints_as_a_table(guard):
    train([BAD, BAD, with_fault(batch_of(), "nan-loss")], guard)
    assert str(guard.summary()).splitlines() == [
        "code              action    incidents",
        "non-finite-input  dropped           2",
        "non-finite-loss   skipped           1",
        "3 steps, 12 utterances seen, 6 lost, 1 optimizer step skipped",
    ]


def test_with_no_run_folder_no_file_is_written(guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train([BAD, with_fault(batch_of(), "nan-loss")], guard)
    assert len(guard.incidents) == 2 and list(tmp_path.iterdir()) == []


def test_users_text_stays_text(make_guard, tmp_path, caplog):
    name = "%s {0}\n\x1b[2J\u202eمرحبا\udc80"
    with caplog.at_level(logging.WARNING):
        list(make_guard(run_dir=tmp_path, layout=NAMED).loader([named(name)]))
    shown = r"trainguard: step 1: %s {0}\n\x1b[2J\u202eمرحبا\udc80 holds nan"
    assert caplog.messages[0].startswith(shown)
    assert quarantined(tmp_path) == {name}


def test_a_cut_off_line_costs_only_itself(make_guard, tmp_path, caplog):
    path = tmp_path / "incidents-rank0.jsonl"
    list(make_guard(run_dir=tmp_path, layout=NAMED).loader([named("one"), named("two")]))
    path.write_bytes(path.read_bytes()[:-40])
    list(make_guard(run_dir=tmp_path, layout=NAMED).loader([named("three")]))
    assert quarantined(tmp_path) == {"one", "three"} and "line 2 is cut off" in caplog.text


def test_a_journal_from_a_later_version_is_refused(tmp_path):
    (tmp_path / "incidents-rank0.jsonl").write_text(json.dumps({"version": 2}))
    with pytest.raises(GuardError, match=r"format version 2.*Upgrade"):
        quarantined(tmp_path)


def test_a_version_1_journal_and_state_still_open(guard, tmp_path):
    (tmp_path / "incidents-rank3.jsonl").write_text(
        '{"version": 1, "time": 1.5, "code": "too-short", "action": "dropped", "ids": ["a"], '
        '"step": 7, "rank": 3, "module": null, "message": "m", "details": {"quarantine": ["a"]}}\n'
    )
    assert quarantined(tmp_path) == {"a"}
    counts, budget = (
        {"too-short": {"dropped": 1}},
        {"seen": 8, "batches": [[7, 8, {"too-short": 1}]]},
    )
    stored = {"version": 1, "steps": 7, "seen": 8, "lost": 1, "counts": counts, "budget": budget}
    guard.load_state_dict(stored)
    assert guard.state_dict() == stored


@pytest.mark.parametrize("wrong", [{}, {"version": 2}, {"version": 1, "steps": 3}, None])
def test_a_wrong_state_loses_nothing(guard, wrong):
    train(batches(2), guard)
    before = guard.state_dict()
    with pytest.raises(GuardError):
        guard.load_state_dict(wrong)
    assert guard.state_dict() == before


@pytest.mark.parametrize("mode", ["repair", "skip", "log"])
def test_quarantine_spares_bystanders_and_silence(make_guard, tmp_path, mode):
    inputs, lengths, ids = named("broken")
    silent = inputs.index_fill(0, lengths.new_tensor([2]), 0.0)
    guard = make_guard(mode, run_dir=tmp_path, layout=NAMED)
    list(
        guard.loader([(silent, lengths, ids), (inputs[..., :2], lengths, ids), (*BAD[:2], ids[:3])])
    )
    assert len(guard.incidents) == 4 and quarantined(tmp_path) == {"broken"}


def test_quarantine_needs_a_folder(tmp_path):
    assert quarantined(tmp_path) == set()
    with pytest.raises(GuardError, match="is not a folder"):
        quarantined(tmp_path / "typo")


def test_two_writers_of_one_file_in_one_process_do_not_collide(tmp_path):
    with written_atomically(tmp_path / "file") as first:
        with written_atomically(tmp_path / "file") as second:
            second.write(b"second")
        first.write(b"first")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]
