"""What a clean step runs in the training process. A count of calls is the same on any machine."""

import collections
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import trainguard
from trainguard.incidents.log import Log
from trainguard.randomness import RandomState
from trainguard.watch.loader.checked import Checked
from trainguard.watch.loader.replacement import LastGoodBatch

from ..helpers import VERSION, batch_of, compute_loss, net, on_cpu, run_python, same

PACKAGE = Path(trainguard.__file__).parent
# The monitors of a run's first batches have finished by then.
WARM_UP, COUNTED = 210, 16
pytestmark = on_cpu


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        return {"id": f"utt{index}", "x": torch.randn(20 + index % 7, 6, generator=generator)}


def collate(items):
    lengths = torch.tensor([len(item["x"]) for item in items])
    inputs = torch.nn.utils.rnn.pad_sequence([item["x"] for item in items], True)
    return inputs, lengths, torch.tensor([[1, 2, 3]] * len(items)), torch.full_like(lengths, 3)


def calls_by_folder(guard, rows):
    counts = collections.Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE)):
            counts[Path(frame.f_code.co_filename).relative_to(PACKAGE).parts[0]] += 1 / COUNTED

    model, loss = guard.model(net()), guard.loss(compute_loss)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.001))
    data = iter(guard.loader(DataLoader(Items(), rows, collate_fn=collate, num_workers=1)))
    try:
        for step in range(WARM_UP + COUNTED):
            sys.setprofile(count if step >= WARM_UP else None)
            loss(model, next(data)).backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        sys.setprofile(None)
    assert guard.incidents == [] and guard.summary().seen == rows * (WARM_UP + COUNTED)
    return counts


def print_counts(run_dir):
    for rows, folder in itertools.product((2, 64), (None, run_dir)):
        with trainguard.Guard(run_dir=folder) as guard:
            print(json.dumps([folder, calls_by_folder(guard, rows)]))


def test_a_clean_step_is_short_and_explains_nothing(tmp_path):
    # A guard that another test has left open would add calls of its own.
    done = run_python("-c", f"import {__name__} as t; t.print_counts({str(tmp_path)!r})")
    results = list(map(json.loads, done.stdout.splitlines()))
    assert len(results) == 4, done.stderr
    for folder, counts in results:
        # The worker has read the batch. One call asks its kind for the shortest length.
        assert "explain" not in counts and counts["layouts"] == 1
        # Older versions of torch need more of `compat/`.
        assert VERSION < (2, 6) or 50 < sum(counts.values()) <= (200 if folder else 150)


def test_the_guard_does_not_take_its_own_state_for_that_of_the_loss_function():
    class Recipe:
        def compute_loss(self, model, batch):
            return compute_loss(model, batch)

    files, recipe = set(), Recipe()
    with trainguard.Guard() as guard:
        model, recipe.compute_loss = guard.model(net()), guard.loss(recipe.compute_loss)
        try:
            for step in range(10):
                # The guard looks for state in some calls, but not in the tenth.
                if step == 9:
                    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
                recipe.compute_loss(model, batch_of(step)).backward()
        finally:
            sys.setprofile(None)
    folders = {each.parent for each in files}
    assert PACKAGE / "watch" / "loss" in folders and PACKAGE / "effects" not in folders


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.data, lambda x: x.numpy()])
def test_the_batch_to_repeat_is_as_the_loader_gave_it_however_the_loop_changes_it(view):
    last_good = LastGoodBatch(Log())
    for number in range(3):
        batch = batch_of(number)
        last_good.keep_intact(Checked(batch))
        view(batch[0])[:] = 0
        assert same(last_good.take().batch, batch_of(number))


DRAWS = [lambda: None, np.random.rand, np.random.randn, lambda: np.random.seed(1)]


def test_the_kept_state_of_numpy_follows_every_draw():
    for draw in np.random.default_rng(0).choice(DRAWS, 200):
        draw()
        assert str(RandomState.capture().numpy[2:]) == str(np.random.get_state()[2:])
        assert (RandomState.capture().numpy[1] == np.random.get_state()[1]).all()
