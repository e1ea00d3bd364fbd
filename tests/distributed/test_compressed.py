from ..helpers import needs_torch_2, same
from .test_ranks import results_of


@needs_torch_2
def test_a_nan_costs_one_batch_and_the_ranks_stay_alike(tmp_path):
    first, second = results_of("compressed.both", tmp_path)
    for name, lost in (("compressed", (4, 4)), ("added", (0, 4)), ("local", (0, 4))):
        assert (first[name][0], second[name][0]) == lost and same(first[name][1], second[name][1])
        assert all(each.isfinite().all() for each in first[name][1][0].values())
    # FSDP2 keeps the parameters of its root whole, and that pass must not be repeated either.
    assert second["root"] in (None, [("non-finite-loss", "skipped")])
