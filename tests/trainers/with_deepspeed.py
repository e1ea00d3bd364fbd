"""The real DeepSpeed, on one rank and on two: `make test-deepspeed`."""

import pytest
import torch

from ..distributed.test_ranks import free_port
from ..helpers import same
from ..integrations.trainers import break_clip, write_clips
from .clips import finished

pytestmark = pytest.mark.timeout(600)
stages = pytest.mark.parametrize("stage", [1, 2, 3])


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(f"{n}")) for n in (1, 2)]
)
def ranks(request, tmp_path_factory):
    folder, count = tmp_path_factory.mktemp("deepspeed"), request.param
    for name in ("clean", "nan-grad"):
        write_clips(folder / name)
    break_clip(write_clips(folder / "nan"), "nan")
    options = f"--nproc_per_node={count}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"
    job = "-m", "tests.trainers.deepspeed_runs", folder
    told = finished("-m", "torch.distributed.run", *options, *job, cwd=folder)
    assert told.count("DeepSpeed gives no gradient norm") == count
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(count)]


def trained(result):
    return result["weights"], result["moments"]


def is_finite(result):
    return all(each.isfinite().all() for each in result["weights"])


def steps(result):
    return result["summary"].updates, result["summary"].skipped_steps


@stages
def test_a_clean_run_is_bit_identical(ranks, stage):
    for own in ranks:
        guarded = own[stage, "clean", True]
        assert same(trained(guarded), trained(own[stage, "clean", False]))
        assert guarded["seen"] == [] and steps(guarded) == (2, 0)


@stages
@pytest.mark.parametrize(
    ("fault", "code"), [("nan-loss", "non-finite-loss"), ("nan-grad", "non-finite-grad")]
)
def test_a_skipped_step_moves_nothing_and_is_on_record(ranks, stage, fault, code):
    for own in ranks:
        guarded = own[stage, fault, True]
        assert same(trained(guarded), trained(own[stage, "first", False]))
        assert [each[:2] for each in guarded["seen"]] == [(code, "skipped")]
        assert steps(guarded) == (1, 1) and guarded["summary"].lost == 4


@stages
def test_bad_rows_and_one_ranks_bad_loss_cost_no_more(ranks, stage):
    results = [own[stage, "rows"] for own in ranks]
    rows = [
        ("non-finite-input", "dropped", "batch 1 row 1"),
        ("unalignable", "dropped", "batch 2 row 1"),
    ]
    assert [each["seen"][:2] for each in results] == [rows] * len(ranks)
    assert results[-1]["seen"][2][:2] == ("non-finite-loss", "skipped")
    assert is_finite(results[0]) and same(results[0]["weights"], results[-1]["weights"])
    assert {steps(each) for each in results} == {(3, 0) if ranks[1:] else (2, 1)}


@stages
@pytest.mark.parametrize(("run", "code"), [("strict", "non-finite-grad"), ("budget", "budget")])
def test_strict_mode_and_the_budget_stop_every_rank_with_sound_weights(ranks, stage, run, code):
    for own in ranks:
        assert own[stage, run]["error"] == code
        assert same(trained(own[stage, run]), trained(own[stage, "first", False]))


@stages
def test_under_trainer(ranks, stage):
    for own in ranks:
        plain, guarded = (own[stage, "trainer", None, each] for each in (False, True))
        assert same(guarded["weights"], plain["weights"]) and guarded["seen"] == []
        assert not same(plain["weights"], plain["before"])
        skipping = own[stage, "trainer", "nan-grad"]
        assert same(skipping["weights"], skipping["before"])
        assert steps(skipping) == (0, skipping["skipped"]) == (0, len(skipping["seen"])) != (0, 0)
    faulty = [own[stage, "trainer", "nan", True] for own in ranks]
    bad_label = "item 2 of the evaluation set"
    assert set().union(*(each["quarantine"] for each in faulty)) == {"u5", bad_label}
    assert ("bad-token", "dropped", bad_label) in faulty[0]["seen"]
    assert all(is_finite(each) and each["skipped"] == 0 for each in faulty)


def test_the_guard_skips_a_step_that_deepspeed_does_not_check(ranks):
    for own in ranks:
        guarded = own["bf16", "nan-grad"]
        assert same(trained(guarded), trained(own["bf16", "first"])) and guarded["skipped"] == 0
        assert [each[:2] for each in guarded["seen"]] == [("non-finite-grad", "skipped")]


def test_an_overflow_of_the_loss_scale_is_on_record_and_no_fault(ranks):
    for own in ranks:
        guarded, skipped = own["fp16", True], own["fp16", False]["skipped"]
        assert same(trained(guarded), trained(own["fp16", False])) and 0 < skipped < 8
        assert guarded["seen"] == [("skipped-step", "logged")] * skipped
        assert steps(guarded) == (8 - skipped, skipped)


def test_without_a_norm_the_record_shows_no_skipped_step(ranks):
    for own in ranks:
        assert is_finite(own["no norm"]) and steps(own["no norm"]) == (2, 0)


@stages
def test_a_row_that_spoils_the_loss_is_found_unless_the_weights_are_sharded(ranks, stage):
    first, last = ranks[0][stage, "one row"], ranks[-1][stage, "one row"]
    assert is_finite(first) and same(first["weights"], last["weights"])
    action, lost = ("skipped", 4) if stage == 3 else ("dropped", 1)
    assert [each[:2] for each in last["seen"]] == [("non-finite-loss", action)]
    assert last["summary"].lost == lost


def test_a_shard_as_long_as_the_batch_is_not_taken_for_its_rows(ranks):
    assert [own["shard"]["summary"].lost for own in ranks] == [1] * len(ranks)


def test_a_loss_that_never_calls_the_engine(ranks):
    for own in ranks:
        assert same(trained(own["icefall"]), trained(own[1, "first", False]))
        assert steps(own["icefall"]) == (1, 1)
