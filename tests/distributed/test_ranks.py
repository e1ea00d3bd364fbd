"""Promise 4, with real gloo processes on loopback."""

import json
import socket

import pytest
import torch

from ..helpers import batch_of, needs_fsdp2, run_python, same
from .ranks import (
    EVALUATION_FAULTS,
    FAULTS,
    ONE_ROW,
    PLACES,
    REPAIR_SETUPS,
    SETUP_FAULTS,
    SETUPS,
    STEPS,
)

# One worker runs them all, so the ranks are started once.
pytestmark = pytest.mark.xdist_group("ranks")
CODES = {
    "nan-input": "non-finite-input",
    "all-nan": "non-finite-input",
    "zero-length": "bad-length",
    "all-unalignable": "unalignable",
    "nan-loss": "non-finite-loss",
    "nan-grad": "non-finite-grad",
    "huge": "non-finite-buffer",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_on_two_ranks(module, folder, timeout):
    """Returns what each rank has saved, and what both have logged."""
    options = "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"
    command = "-m", "torch.distributed.run", *options, "-m", f"tests.distributed.{module}", folder
    finished = run_python(*command, timeout=timeout, GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1])
    assert finished.returncode == 0, finished.stderr[-6000:]
    assert "trainguard could not" not in finished.stderr
    ranks = [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)]
    return ranks, finished.stderr


def launch(job, folder, launcher="spawn", timeout=90):
    command = ["-m", "tests.distributed.ranks", job, folder]
    if launcher == "torchrun":
        options = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
        command = ["-m", "torch.distributed.run", *options, "--monitor_interval=0.2", *command]
    return run_python(*command, timeout=timeout, GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1])


def results_of(job, folder, launcher="spawn", timeout=90):
    finished = launch(job, folder, launcher, timeout)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    ranks = results_of("many", tmp_path_factory.mktemp("ranks"), timeout=280)
    return lambda *key: [results[key if len(key) > 1 else key[0]] for results in ranks]


def assert_equal_and_finite(ranks):
    # DDP copies rank 0's statistics to the others only at the next forward pass.
    weights = [
        {k: v for k, v in each["model"].items() if "running" not in k and "tracked" not in k}
        for each in ranks
    ]
    assert same(*weights)
    assert all(value.isfinite().all() for each in ranks for value in each["model"].values())


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fault", FAULTS)
def test_every_fault_at_every_place(both, fault, place):
    ranks = both(fault, place)
    assert_equal_and_finite(ranks)
    assert same(*(each["optimizer"] for each in ranks))
    assert [len(each["trained"]) for each in ranks] == [STEPS, STEPS]
    for rank, index in PLACES[place]:
        assert (CODES.get(fault, fault), index + 1, rank) in [
            i[:3] for i in ranks[rank]["incidents"]
        ]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fault", SETUP_FAULTS)
@pytest.mark.parametrize("setup", SETUPS)
def test_every_kind_of_loop(both, setup, fault, place):
    ranks = both(setup, fault, place)
    assert_equal_and_finite(ranks)
    assert all(
        CODES[fault] in [i[0] for i in ranks[rank]["incidents"]] for rank, _ in PLACES[place]
    )


@pytest.mark.parametrize("setup", ["", *(each for each in SETUPS if "valid" not in each)])
def test_clean_runs_are_bit_identical(both, setup):
    for guarded, plain in zip(both(setup, "clean"), both(setup, "unguarded")):
        assert guarded.pop("incidents") == [] and same(guarded, plain)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fault", ONE_ROW)
@pytest.mark.parametrize("setup", REPAIR_SETUPS)
def test_one_row_is_dropped_as_if_its_batch_had_never_held_it(both, setup, fault, place):
    ranks = both("one row", setup, fault, place)
    assert_equal_and_finite(ranks)
    assert same(ranks[0]["model"], both("never held", setup, place)[0]["model"])


@pytest.mark.parametrize("fault", ["nan-input", "nan-loss"])
def test_a_loss_that_gathers_rows_keeps_their_number(both, fault):
    assert both("contrastive", fault) == both("gather in the loop", fault) == [0, 4]


def test_a_lost_batch_is_replaced_by_an_unmodified_good_one(both):
    assert same(both("all-nan", "middle")[1]["trained"], [batch_of(n)[0] for n in (10, 11, 11, 13)])
    assert same(both("all-nan", "first")[0]["trained"], [batch_of(n)[0] for n in (1, 1, 2, 3)])


def test_the_other_rank_still_counts_when_one_loss_is_bad(both):
    assert [int(each["optimizer"]["state"][0]["step"]) for each in both("nan-loss", "middle")] == [
        4,
        4,
    ]


@pytest.mark.parametrize("fault", ["nan-loss", "nan-grad"])
def test_a_step_that_all_ranks_lose_is_skipped_exactly(both, fault):
    for skipped, shorter in zip(both("last on all", fault), both("three steps")):
        assert same(skipped["model"], shorter["model"])
        assert same(skipped["optimizer"], shorter["optimizer"])


@pytest.mark.parametrize("place", ["first", "last"])
@pytest.mark.parametrize("fault", EVALUATION_FAULTS)
def test_evaluation_keeps_its_batches_and_rows_for_a_gather(both, fault, place):
    first, second = both("gather", fault, place)
    ((_, index),), clean = PLACES[place], both("gather", "none")[0]["scores"]
    assert same(first["scores"], second["scores"]) and second["incidents"] == []
    assert first["incidents"][0][0] == CODES.get(fault, fault)
    changed = (first["scores"] != clean).nonzero().tolist()
    if fault in ("nan-input", "zero-length"):
        assert changed == [[index, 1]]
        assert first["incidents"][0][2] == (f"evaluation batch {index + 1} row 1",)
    assert {batch for batch, _ in changed} == {index}
    # No lost row is given another row's score.
    assert first["scores"].isnan().sum() == (1 if fault in ("nan-input", "zero-length") else 4)


def test_a_non_finite_row_is_dropped_in_evaluation_on_request(both):
    first, _ = both("gather", "on request")
    assert first["scores"].isnan().nonzero().tolist() == [[0, 1]]
    assert first["incidents"][0][:2] == ("non-finite-input", "dropped")


def test_evaluation_with_no_good_batch_on_one_rank_still_finishes(both):
    first, _ = both("gather", "nothing good")
    assert len(first["scores"]) == STEPS and first["incidents"][-1][:2] == (
        "empty-loader",
        "logged",
    )


def test_items_that_fail_to_load_are_made_up_for_in_evaluation(both):
    assert both("gather", "items") == [[[0, 0, 2, 3], [4, 5, 6, 7], [4, 5]]] * 2


def test_a_rerun_issues_no_collective(both):
    assert both("own collective") == [[2.0] * STEPS] * 2


@needs_fsdp2
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fault", SETUP_FAULTS)
def test_fsdp2(both, fault, place):
    ranks = both("fsdp", fault, place)
    assert_equal_and_finite(ranks)
    skipped = fault == "nan-grad" or place == "all ranks"
    assert ranks[0]["steps"] == ranks[1]["steps"] == {STEPS - skipped}


@needs_fsdp2
def test_fsdp2_ranks_skip_together_for_one_bad_shard(both):
    ranks = both("fsdp", "one shard")
    assert_equal_and_finite(ranks)
    assert ranks[0]["steps"] == ranks[1]["steps"] == {STEPS - 1}


@pytest.mark.parametrize("launcher", ["spawn", "torchrun"])
def test_a_module_level_guard_learns_its_rank(tmp_path, launcher):
    assert_equal_and_finite(results_of("journals", tmp_path, launcher))
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [
        "batches-rank0.json",
        "batches-rank1.json",
        "dumps",
        "heartbeat-rank0.json",
        "heartbeat-rank1.json",
        "incidents-rank1.jsonl",
        "scores-rank0.bin",
        "scores-rank1.bin",
        "summary-rank0.json",
        "summary-rank1.json",
    ]
    assert json.loads((tmp_path / "run" / "incidents-rank1.jsonl").read_text())["rank"] == 1


@pytest.mark.parametrize(
    ("job", "launcher", "words"),
    [
        ("strict", "spawn", "rank 1, step 3: batch 3 row 1 holds nan"),
        ("strict", "torchrun", "rank 1, step 3: batch 3 row 1 holds nan"),
        ("exception", "spawn", "rank 1, step 3: KeyError: 'no such word'"),
        ("hopeless", "spawn", "this rank has no good batch"),
    ],
)
def test_when_one_rank_raises_the_job_ends_with_its_message(tmp_path, job, launcher, words):
    # The process group would wait 600 s, far past this test's limit.
    finished = launch(job, tmp_path, launcher)
    assert finished.returncode != 0 and words in finished.stderr


def test_a_sharded_optimizer_under_join_is_unchanged_and_can_skip_after_a_rank_has_joined(both):
    assert same(both("zero", "strict"), both("zero", "off"))
    assert_equal_and_finite(both("zero", "repair"))
    assert [each["skipped"] for each in both("zero", "repair")] == [0, 1]
