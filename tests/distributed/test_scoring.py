"""A stand-in never counts, on two real ranks on loopback."""

import pytest
import torch

from ..helpers import same
from .test_ranks import run_on_two_ranks

pytestmark = pytest.mark.xdist_group("scoring")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_on_two_ranks("scoring", tmp_path_factory.mktemp("scoring"), timeout=90)


@pytest.mark.parametrize("gathers_inside", [0, 1])
def test_the_totals_are_those_of_the_good_rows(job, gathers_inside):
    (_, second), _ = job
    assert torch.allclose(second["totals"][gathers_inside], second["expected"])


def test_a_lost_batch_scores_as_its_own_set_or_else_counts_for_nothing(job):
    losses, counted = job[0][0]["second set"]
    assert losses == [10, 10, 10] and counted == [(10, 2, 2), (0, 0, 0), (10, 2, 2)]


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("kind", ["rows", "words", "vector", "matrix", "only a matrix", "weights"])
def test_no_copy_and_no_stand_in_adds_to_the_totals_of_moved_tensors(job, kind, size):
    sums, expected = job[0][0]["moved"][kind, size]
    assert sums == expected


def test_the_copies_stay_beside_noise_for_each_row(job):
    assert job[0][0]["noise"] == [[False, True, False, False]] * 2


def test_a_nan_row_stays_in_its_score_moved_or_not(job):
    for loss, actions in job[0][0]["nan row"]:
        assert loss != loss and set(actions) == {"logged"}


def test_no_copy_is_made_where_sizes_vary_anyway(job):
    assert [each["varying"] for each in job[0]] == [[[0, 1, 2], [3, 4]], [[0, 2], [3, 4]]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_rank_whose_whole_share_is_bad_runs_a_spare_that_counts_for_nothing(job, workers):
    assert [each["bad share"][workers] for each in job[0]] == [([(18, 2)], 0), ([(0, 0)] * 2, 4)]


def test_a_rank_with_only_excluded_cuts_left_keeps_its_turn_and_adds_no_gradient(job):
    assert [each["excluded rest"] for each in job[0]] == [(1, True, 0), (1, False, 1)]


def test_a_dummy_trains_nothing_without_a_guarded_loss(job):
    assert [each["moves"] for each in job[0]] == [False, False]


def test_ranks_that_share_a_folder_give_one_summary(job):
    lines = [line for line in job[1].splitlines() if "utterances seen" in line]
    assert lines == ["3 steps, 18 utterances seen, 4 lost"] and "trainguard, 2 ranks:" in job[1]


@pytest.mark.parametrize("case", [0, 1, 2], ids=["a stand-in", "a rerun", "a copy"])
def test_a_fault_in_the_first_evaluation_leaves_the_statistics_that_ddp_has_sent(job, case):
    (sent, _), (own, lost) = (each["statistics"][case] for each in job[0])
    assert same(own, sent) and lost == (3, 1, 1)[case]
