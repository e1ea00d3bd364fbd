"""Judging stored scores, written here without any training."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainguard import GuardError, suspects
from trainguard.incidents import scores

from ..helpers import on_cpu

pytestmark = on_cpu
CLEAN = [f"clean{number}" for number in range(30)]


def store(folder, visits, rank=0, memorised=False):
    """`visits` has a mapping from name to score for each epoch."""
    file = scores.ScoreFile(folder, rank)
    for step, own in enumerate(visits, 1):
        every = {**dict.fromkeys(CLEAN, 0.0), **own}
        assert file.append(step, 1.0, list(every), list(every.values()), memorised, 2**30)
    file.close()


def test_the_first_visit_on_any_rank_is_left_out_and_the_worst_come_first(tmp_path):
    store(tmp_path, [{"new": 9.0, "bad": 0.0}], rank=1)
    store(
        tmp_path,
        [{"new": 0.1, "bad": 1.0, "worse": 0.0}] + [{"new": 0.1, "bad": 2.0, "worse": 3.0}] * 2,
    )
    assert [(s.id, round(s.score, 2), s.visits) for s in suspects(tmp_path)] == [
        ("worse", 3.0, 3),
        ("bad", 1.44, 4),
    ]


def test_a_transcript_that_was_learnt_by_heart_is_still_a_suspect(tmp_path):
    store(tmp_path, [{"bad": 1.5}] * 8)
    store(tmp_path, [{"bad": 0.0}] * 50, memorised=True)
    assert [each.id for each in suspects(tmp_path)] == ["bad"]


def test_where_losses_vary_widely_a_suspect_must_stand_out_from_them(tmp_path):
    spread = {f"hard{n}": n / 100 for n in range(-100, 100)}
    store(tmp_path, [{**spread, "bad": 3.0}] * 3)
    assert [each.id for each in suspects(tmp_path)] == ["bad"]


@settings(max_examples=25)
@given(
    st.text(st.characters(blacklist_categories=["Cs"]), min_size=1, max_size=40), st.integers(1, 9)
)
def test_any_name_comes_back_however_the_file_is_read(tmp_path_factory, monkeypatch, name, records):
    monkeypatch.setattr(scores, "_RECORDS_AT_ONCE", records)
    folder = tmp_path_factory.mktemp("run")
    store(folder, [{name: 2.0}] * 3)
    assert [each.id for each in suspects(folder)] == [name]


def test_a_file_that_was_cut_off_anywhere_opens_and_takes_more(tmp_path):
    store(tmp_path, [{"old": 2.0}])
    path = tmp_path / "scores-rank0.bin"
    whole = path.read_bytes()
    for size, junk in itertools.product([*range(40), *range(len(whole) - 40, len(whole))], [0, 64]):
        path.write_bytes(whole[:size] + bytes(junk * (size >= 16)))
        assert suspects(tmp_path) == []
        store(tmp_path, [{"bad": 2.0}] * 3)
        assert [each.id for each in suspects(tmp_path)] == ["bad"]


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"trainguard s\x09\0\0\0", "version 9.*Upgrade"), (b"x" * 32, "is not a file of")],
)
def test_another_format_gets_a_clear_error(tmp_path, content, words):
    (tmp_path / "scores-rank0.bin").write_bytes(content)
    with pytest.raises(GuardError, match=words):
        suspects(tmp_path)
    with pytest.raises(GuardError, match="is not a folder"):
        suspects(tmp_path / "absent")


def test_a_few_utterances_with_many_visits_are_no_verdict_on_the_corpus(tmp_path, caplog):
    store(tmp_path, [{}] * 3 + [{f"once{number}": 0.0 for number in range(100)}])
    assert suspects(tmp_path) == [] and "Too few visits" in caplog.text


def test_an_utterance_that_is_hard_only_now_and_then_is_no_suspect(tmp_path):
    store(tmp_path, [{"hard": 2.0 * (n % 2), "wrong": 1.0} for n in range(9)])
    assert [each.id for each in suspects(tmp_path)] == ["wrong"]


@pytest.mark.parametrize("epochs", [1, 3])
def test_top_lists_the_worst_below_the_threshold(tmp_path, epochs):
    store(tmp_path, [{"a": 0.1, "b": 0.3, "c": 0.2}] * epochs)
    assert suspects(tmp_path) == [] == suspects(tmp_path, top=0)
    assert [each.id for each in suspects(tmp_path, top=2)] == ["b", "c"]
    assert len(suspects(tmp_path, top=999)) == 3 + len(CLEAN)
    with pytest.raises(GuardError, match="whole number"):
        suspects(tmp_path, top=-1)


def test_in_a_large_corpus_the_worst_of_each_batch_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(scores, "_MOST_NAMED", 2)
    store(tmp_path, [{"a": 0.1, "b": 0.3}] * 3)
    assert [each.id for each in suspects(tmp_path, top=9)] == ["b", "clean0", "clean1"]


def test_tokens_that_are_drawn_anew_at_each_visit_are_still_one_transcript(tmp_path):
    file = scores.ScoreFile(tmp_path, 0)
    for step in range(1, 7):
        digests = scores.digests_of([[step], "corrected" * (step > 4), *CLEAN])
        file.append(
            step,
            1,
            ["drawn", "fixed", *CLEAN],
            [2, 2 * (step < 5)] + [0] * 30,
            False,
            2**30,
            (),
            digests,
        )
    assert [(each.id, each.visits) for each in suspects(tmp_path, top=32)][::31] == [
        ("drawn", 6),
        ("fixed", 2),
    ]


def test_a_file_of_version_1_takes_more_and_becomes_version_2(tmp_path):
    store(tmp_path, [{"bad": 2.0}] * 2)
    path = tmp_path / "scores-rank0.bin"
    old = b"trainguard s\1\0\0\0" + path.read_bytes()[16:]
    path.write_bytes(old)
    file = scores.ScoreFile(tmp_path, 0)
    file.append(3, 1, ["bad"], [2], False, 2**30, (), scores.digests_of(["text"]))
    assert path.read_bytes().startswith(old.replace(b"s\1", b"s\2", 1))
    assert [(each.id, each.visits) for each in suspects(tmp_path)] == [("bad", 3)]
