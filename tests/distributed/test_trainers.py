"""Exclusion, Accelerate, `Trainer` and Lightning on two real ranks, on loopback."""

import math

import pytest

from ..helpers import same
from .test_ranks import run_on_two_ranks

pytestmark = pytest.mark.xdist_group("trainers")


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    ranks, _ = run_on_two_ranks("trainers", tmp_path_factory.mktemp("trainers"), timeout=280)

    def results(key):
        if key not in ranks[0]:
            pytest.skip(f"needs the library for {key[0]}")
        first, second = (each[key] for each in ranks)
        assert same(first["weights"], second["weights"])
        assert all(each.isfinite().all() for each in first["weights"])
        return first, second

    return results


def in_both_sets(*indexes):
    return {f"item {n}{suffix}" for n in indexes for suffix in ("", " of the evaluation set")}


def test_resuming_with_the_quarantine_trains_each_remaining_cut_once(both):
    first, second = both("resuming")
    assert first["counts"] == second["counts"] == [5, 4]
    assert sorted(first["trained"] + second["trained"]) == sorted(
        f"cut{n}/0" for n in range(12) if n != 7
    )
    assert first["incidents"] == second["incidents"] == []


@pytest.mark.parametrize("before", [False, True])
def test_accelerate_shards_a_guarded_loader(both, before):
    first, second = both(("accelerate", before))
    assert first["seen"] == second["seen"] == 8
    assert first["quarantine"] == {f"item {n}" for n in (8, 9, 10, 11)}
    assert second["quarantine"] == {"item 5", "item 7"}


@pytest.mark.parametrize("trainer", ["wav2vec2", "whisper", "lightning", "gather"])
def test_a_clean_run_is_bit_identical(both, trainer):
    for plain, guarded in zip(both((trainer, "off")), both((trainer, "strict"))):
        assert same(guarded, plain) and guarded["incidents"] == []


@pytest.mark.parametrize("kind", ["wav2vec2", "whisper"])
def test_the_trainer_survives_and_gathers_every_row(both, kind):
    first, second = both((kind, "repair"))
    assert first["rows"] == second["rows"] == both((kind, "off"))[0]["rows"]
    assert all(0 < n < math.inf for n in (*first["losses"], first["loss"]))
    assert (first["lost"], first["scored"]) == (second["lost"], second["scored"])
    assert first["scored"] == first["rows"] - len(first["lost"])
    # Clip 5 is too long for Whisper. For CTC it is unalignable, and still has a prediction.
    assert first["lost"][:3] == ([2, 3, 5] if kind == "whisper" else [2, 3])
    assert first["quarantine"] | second["quarantine"] == in_both_sets(2, 3, 5)


@pytest.mark.parametrize("name", ["plain", "split", "partial", "objects"])
def test_the_metrics_get_the_good_rows_however_the_trainer_gathers(both, name):
    for each in both(("evaluation", name)):
        assert each["scores"]["eval_firsts"] == [0, 1, 2, 3, 4, 5, 7]


@pytest.mark.parametrize("bad", [(5,), (0, 1), (6, 7)])
def test_a_dispatched_stream_in_an_unknown_layout_loses_only_its_bad_rows(both, bad):
    for each in both(("dispatched", bad)):
        assert each["scored"] == [n for n in range(8) if n not in bad]


@pytest.mark.parametrize(("fault", "code"), [("long", "too-long"), ("label", "bad-token")])
def test_bad_labels_in_a_split_first_batch_cost_only_their_row(both, fault, code):
    first, second = both(("split", fault))
    assert [each.code for each in first["incidents"]] == [code, code]
    assert second["incidents"] == [] and first["rows"] == 7


def test_a_loss_that_is_divided_by_the_labels_of_all_ranks_is_that_of_the_good_rows(both):
    for each in both(("evaluation", "plain")):
        assert each["scores"]["eval_loss"] == pytest.approx(each["mean"], rel=1e-5)


def test_lightning_survives_with_collectives_in_both_steps(both):
    first, second = both(("lightning", "repair"))
    assert first["rows"] == second["rows"] == both(("lightning", "off"))[0]["rows"]
    assert first["quarantine"] | second["quarantine"] == in_both_sets(5, 7, 8, 9, 10, 11)
    assert 0 < first["loss"] == second["loss"] < math.inf
    assert first["shown"] == second["shown"] and all(map(math.isfinite, first["shown"]))
    # The step that first meets its gather with a row missing runs again, and logs once.
    assert first["scored"] == 16


@pytest.mark.parametrize("lost", [1, 5], ids=["a row", "a row and a batch"])
def test_lightning_gathers_exactly_the_rows_that_are_left_at_the_end_of_an_epoch(both, lost):
    for rank in both(("gather", lost)):
        for name in ("rows", "batches", "in a dict"):
            assert sorted(rank[name].flatten().tolist()) == rank["sound"]
        assert rank["counts"].sum() == rank["counted"] == len(rank["sound"]) == 16 - lost
        assert (rank["one"], rank["sum"]) == (1, 16 - lost)
        assert rank["even"].shape == (2, 3, 3) and rank["name"] == "dev" and rank["is_restored"]
