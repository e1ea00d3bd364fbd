from ..helpers import needs_torch_2, same
from .test_ranks import results_of


@needs_torch_2
def test_a_nan_costs_one_step_under_power_sgd_and_one_of_two_added_losses(tmp_path):
    first, second = results_of("compressed.both", tmp_path)
    for name, lost in (("compressed", (4, 4)), ("added", (0, 4))):
        assert (first[name][0], second[name][0]) == lost and same(first[name][1], second[name][1])
        assert all(each.isfinite().all() for each in first[name][1][0].values())
