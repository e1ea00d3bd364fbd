"""Out of memory, exceptions and incurable gradients on one of two gloo ranks, on loopback."""

import pytest

from ..helpers import VERSION, same
from ..monitors.corpus import WRONG
from .retries import EXCEPTIONS, FSDP1, OUT_OF_MEMORY, SETUPS, steps_of
from .test_ranks import assert_equal_and_finite, launch, results_of

pytestmark = pytest.mark.xdist_group("retries")
PLACES = pytest.mark.parametrize(("setup", "at"), [(s, at) for s in SETUPS for at in steps_of(s)])
needs_scaler = pytest.mark.skipif(
    VERSION < (2, 3), reason="GradScaler needs a GPU before torch 2.3"
)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    ranks = results_of("retries.many", tmp_path_factory.mktemp("retries"), timeout=280)
    return lambda *key: [results[key if len(key) > 1 else key[0]] for results in ranks]


def assert_same_models(actual, expected):
    assert same([each["model"] for each in actual], [each["model"] for each in expected])


@pytest.mark.parametrize("setup", SETUPS)
def test_asking_for_retries_changes_no_clean_run(both, setup):
    assert_same_models(both(setup, "clean"), both(setup, "unguarded"))


@PLACES
@pytest.mark.parametrize("where", OUT_OF_MEMORY)
def test_out_of_memory_costs_nothing(both, setup, at, where):
    ranks = both(setup, at, "memory", where)
    assert_same_models(ranks, both(setup, "unguarded"))
    assert [each["incidents"] for each in ranks] == [[], [("out-of-memory", "repaired")]]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_longest_row_is_dropped_if_need_be(both, setup, where):
    ranks = both(setup, "drop", where)
    assert_equal_and_finite(ranks)
    assert ranks[1]["incidents"] == [("out-of-memory", "dropped", "batch 1 row 0")]


@PLACES
@pytest.mark.parametrize("where", EXCEPTIONS)
def test_an_exception_costs_only_its_row(both, setup, at, where):
    ranks = both(setup, at, "exception", where)
    assert_same_models(ranks, both(setup, at, "without"))
    assert ranks[1]["incidents"] == [("exception", "dropped", f"batch {at + 1} row 2")]


@needs_scaler
@pytest.mark.parametrize("setup", [*SETUPS[:5], "fused"])
def test_an_incurable_row_on_one_rank_lowers_no_scale(both, setup):
    first, second = ranks = both("scaled", setup)
    assert_equal_and_finite(ranks)
    assert first["scale"] == second["scale"] == 256
    steps = [10, 20, 30, 40] if setup == "no_sync" else [5, 10, 15, 20]
    assert first["incidents"] == [("non-finite-grad", step, None) for step in steps]
    step = 9 if setup == "no_sync" else 5
    assert second["incidents"][0] == ("non-finite-grad", step, "middle", f"batch {step} row 2")


@needs_scaler
def test_overflow_on_one_rank_lowers_both_scales_in_silence(both):
    assert both("overflow") == [([256] * 6 + [128] * 2, [])] * 2


def test_suspects_are_left_out_on_whichever_rank_has_them(both):
    ranks = both("suspects")
    assert_equal_and_finite(ranks)
    assert ranks[0]["suspects"] == {(name, 10) for name in WRONG}
    last = [i for each in ranks for i in each["incidents"] if i.step > 54]
    assert sorted(name for incident in last for name in incident.ids) == sorted(WRONG)
    assert {i.code for each in ranks for i in each["incidents"]} == {"suspect-transcript"}


def test_two_ranks_that_get_the_same_batches(both):
    incidents = [incident for each in both("same batches") for incident in each["incidents"]]
    assert incidents and all("ranks 0, 1 train on the same batches" in str(i) for i in incidents)


def test_ddps_own_error_names_the_parameters_and_no_cut(both):
    for (incident,) in both("unused layer"):
        assert (incident.action, incident.ids) == ("raised", ())
        assert incident.details["parameters"] == ["spare.weight", "spare.bias"]
        assert "find_unused_parameters=True to DDP." in incident.details["fix"]
        assert "drop" not in incident.details["fix"]


@pytest.mark.skipif(VERSION < (2, 4), reason="FSDP1 needs a GPU on this torch")
@pytest.mark.parametrize(("original", "fault"), FSDP1)
def test_fsdp1_ranks_skip_together(both, original, fault):
    ranks = both("fsdp1", original, fault)
    if fault == "nan-loss":
        assert ranks == [(True, True, []), (True, True, ["non-finite-loss"])]
    else:
        assert ranks == [(False, True, ["non-finite-grad"])] * 2


@pytest.mark.parametrize("job", ["own_collective", "own_collective_and_backward"])
def test_a_retry_that_would_repeat_a_collective_is_not_made(tmp_path, job):
    # The process group would wait 600 s, far past this test's limit.
    finished = launch(f"retries.{job}", tmp_path)
    assert finished.returncode != 0 and "CUDA out of memory" in finished.stderr
    assert "could not get past it, since it has issued a collective" in finished.stderr


def test_a_collective_that_the_failed_attempt_never_reached_is_no_obstacle(tmp_path):
    assert results_of("retries.own_collective_later", tmp_path) == [None, None]
