import pytest
from lhotse.testing.dummies import dummy_cut

from trainguard.batch.cuts.names import name_of


@pytest.mark.parametrize(
    ("sampled", "named"),
    [
        ("utt7_dup0", "utt7"),
        ("utt7_dup0_dup1", "utt7"),
        ("utt7_dup0_sp1.1", "utt7_sp1.1"),
        ("spk_dup1_utt7", "spk_dup1_utt7"),
        ("spk_dup1_utt7_dup0", "spk_dup1_utt7"),
        ("spk_dup1a", "spk_dup1a"),
    ],
)
def test_only_the_samplers_mark_of_a_duplicate_leaves_an_id(sampled, named):
    assert name_of(dummy_cut(0).with_id(sampled)).id == named
