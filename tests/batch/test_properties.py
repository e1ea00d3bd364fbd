import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainguard import Guard

from ..helpers import INF, NAN, same
from ..loops import lhotse_batch

WIDTH = 30
spoils = st.lists(
    st.tuples(st.integers(0, 4), st.integers(0, WIDTH - 1), st.sampled_from([NAN, INF, 1e30])),
    max_size=2,
)
lengths = st.one_of(st.integers(9, 20), st.integers(-1, WIDTH + 4))


def repaired_once(batch, sound=()):
    """The repaired batch, which must pass every check, or `None`. The `sound` ones come first."""
    original, guard = copy.deepcopy(batch), Guard()
    result = list(guard.loader([*sound, batch]))[len(sound) :]
    assert same(batch, original)
    strict = Guard("strict")
    assert all(a is b for a, b in zip(strict.loader(result), result))
    return (result[0] if result else None), guard.summary()


def spoil(inputs, places):
    for row, frame, value in places:
        inputs[row % len(inputs), frame, 0] = value


def is_good(frames, start, length, fewest):
    span = frames[start : start + length]
    return (
        length > 0 and start + length <= WIDTH + 2 and len(span) >= fewest and span.abs().max() < 99
    )


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, 4), st.sampled_from([0, 0, 0, 5, 12]), lengths),
        min_size=1,
        max_size=6,
    ),
    spoils,
)
def test_each_good_supervision_keeps_its_own_audio_and_text(spans, places):
    rows, starts, sizes = map(list, zip(*spans))
    batch = lhotse_batch(sizes, WIDTH, rows, starts)
    spoil(batch["inputs"], places)
    good = {
        f"text {i}" for i, (r, s, n) in enumerate(spans) if is_good(batch["inputs"][r], s, n, 9)
    }

    fixed, summary = repaired_once(batch)
    assert summary.seen - summary.lost == len(good)
    if fixed is None:
        assert not good
        return
    supervisions = fixed["supervisions"]
    assert set(supervisions["text"]) == good
    assert supervisions["sequence_idx"].tolist() == list(range(len(fixed["inputs"])))
    for new, text in enumerate(supervisions["text"]):
        row, start, length = spans[int(text.split()[1])]
        kept = fixed["inputs"][new, supervisions["start_frame"][new] :][
            : supervisions["num_frames"][new]
        ]
        assert same(kept, batch["inputs"][row, start : start + length])


@settings(max_examples=200)
@given(st.lists(st.tuples(lengths, st.integers(-1, 5)), min_size=1, max_size=5), spoils)
def test_each_good_row_of_a_tuple_keeps_its_own_audio_and_tokens(rows, places):
    sizes, counts = zip(*sorted(rows, reverse=True))
    inputs = torch.randn(len(rows), WIDTH, 2, generator=torch.Generator().manual_seed(0))
    spoil(inputs, places)
    targets = torch.arange(4 * len(rows)).reshape(-1, 4)
    good = [i for i, n in enumerate(sizes) if is_good(inputs[i], 0, n, 1) and 0 <= counts[i] <= 4]

    # Only a sound batch shows that a tuple's vectors are lengths.
    sound = torch.randn(1, WIDTH, 2), torch.tensor([WIDTH]), targets[:1], torch.tensor([4])
    batch = inputs, torch.tensor(sizes), targets, torch.tensor(counts)
    fixed, summary = repaired_once(batch, [sound])
    assert summary.lost == len(rows) - len(good) and (fixed is None) == (not good)
    for new, old in enumerate(good):
        assert same(fixed[0][new, : fixed[1][new]], inputs[old, : sizes[old]])
        assert same(fixed[2][new, : fixed[3][new]], targets[old, : counts[old]])
