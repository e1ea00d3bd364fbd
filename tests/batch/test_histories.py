"""Over drawn faults, repairs, reorderings and restarts, no sound utterance is ever left out."""

import random
from collections import Counter

import pytest
import soundfile
import torch
from lhotse import CutSet
from lhotse.dataset import DynamicCutSampler
from torch.utils.data import DataLoader, Subset

from trainguard import Guard, Limits, quarantined

from ..helpers import FEATURES, NAN, net
from ..loops import LONG, WORDS, ctc, letters
from ..speech import dataset_of, make_cut

SIZE, FAULTS = 9, ("missing", "nan", "unalignable")
# The budget would stop the histories in which most is bad.
LIMITS = Limits(max_lost_share=1.0, max_lost_batches=1000)


def text_of(number, fault):
    """Its first two letters tell which utterance it is."""
    return "abc"[number // 3] + "def"[number % 3] + (LONG if fault == "unalignable" else WORDS[0])


class Items:
    """Indexes, ids and paths that several items share: every way in which a name can mislead."""

    def __init__(self, faults, naming, known_layout):
        self.faults, self.naming, self.known_layout = faults, naming, known_layout

    def __getitem__(self, number):
        fault = self.faults.get(number)
        if fault == "missing":
            raise FileNotFoundError(number)
        features = torch.randn(16 + 2 * number, FEATURES)
        features[3, 3] = NAN if fault == "nan" else 0
        names = {"index": {}, "id": {"id": f"u{number}"}, "stem": {"path": f"{number % 3}.wav"}}
        return {"x": features, "text": text_of(number, fault), **names[self.naming]}

    def collate(self, items):
        x = torch.nn.utils.rnn.pad_sequence([item["x"] for item in items], True)
        lengths, texts = torch.tensor([len(i["x"]) for i in items]), [i["text"] for i in items]
        if not self.known_layout:
            return {"x": x, "lengths": lengths, "texts": texts}
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(letters(t)) for t in texts], True)
        return x, lengths, tokens, torch.tensor(list(map(len, texts)))

    def loader(self, order, size):
        return DataLoader(Subset(self, order), size, collate_fn=self.collate)

    def parts(self, batch):
        if not self.known_layout:
            return batch["x"], batch["texts"], batch["lengths"]
        rows = zip(batch[2].tolist(), batch[3])
        return batch[0], ["".join(chr(96 + t) for t in row[:n]) for row, n in rows], batch[1]


class Cuts:
    def __init__(self, faults, folder, change):
        self.faults, self.folder, self.change = faults, folder, change

    def loader(self, order, size):
        cuts = []
        for number in order:
            fault = self.faults.get(number)
            # Each id is the start of the next, as if lhotse had renamed it.
            name = ["take", "take_repeat1", "take_sp0.9"][number % 3] + str(number // 3) * (
                number > 2
            )
            cut = make_cut(self.folder, name, 0.2 + 0.02 * number, text_of(number, fault))
            if fault == "missing":
                (self.folder / f"{name}.wav").unlink()
            elif fault == "nan":
                soundfile.write(self.folder / f"{name}.wav", [NAN] * cut.num_samples, 8000, "FLOAT")
            cuts.append(cut)
        CutSet.from_cuts(cuts).to_file(self.folder / "cuts.jsonl")
        changed = self.change(CutSet.from_jsonl_lazy(self.folder / "cuts.jsonl"))
        return DataLoader(
            dataset_of(), sampler=DynamicCutSampler(changed, max_cuts=size), batch_size=None
        )

    def parts(self, batch):
        return batch["inputs"], batch["supervisions"]["text"], batch["supervisions"]["num_frames"]


SOURCES = {
    **{n: lambda faults, _, n=n: Items(faults, n, True) for n in ("index", "id", "stem")},
    "cuts": lambda faults, folder: Cuts(faults, folder, lambda cuts: cuts),
    "repeated": lambda faults, folder: Cuts(faults, folder, lambda cuts: cuts.repeat(1)),
    "perturbed": lambda faults, folder: Cuts(faults, folder, lambda c: c.perturb_volume(0.5)),
}


def score(model, batch, source):
    inputs, texts, lengths = source.parts(batch)
    return ctc(model(inputs), texts, lengths, reduction="none"), texts


def epoch(guard, loader, source, model):
    """The first two letters of each utterance that has trained."""
    optimizer, loss = torch.optim.SGD(model.parameters(), 1e-4), guard.loss(score)
    trained = Counter()
    for batch in loader:
        losses, texts = loss(model, batch, source)
        losses.sum().backward()
        guard.optimizer(optimizer).step()
        optimizer.zero_grad()
        trained.update(text[:2] for text, own in zip(texts, losses) if own > 0)
    return trained


@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize("kind", SOURCES)
def test_each_sound_utterance_trains_once_and_each_other_is_on_record(tmp_path, kind, number):
    draw, faults, excluded = random.Random(f"{kind}{number}"), {}, 0
    source = SOURCES[kind](faults, tmp_path)
    for _ in range(4):
        bad = quarantined(tmp_path / "run", missing_ok=True)
        with Guard(run_dir=tmp_path / "run", limits=LIMITS) as guard:
            model = guard.model(net())
            for _ in range(draw.randint(1, 2)):
                for each in draw.sample(range(SIZE), 3):
                    faults[each] = draw.choice([*FAULTS, None, None])
                order = draw.sample(range(SIZE), draw.randint(SIZE - 2, SIZE))
                order = sorted(order) if draw.random() < 0.5 else order
                before = guard.summary()
                loader = guard.loader(source.loader(order, draw.randint(2, 4)), exclude=bad)
                trained, after = epoch(guard, loader, source, model), guard.summary()
                del loader
                sound = [each for each in order if not faults.get(each)]
                assert trained == Counter(text_of(each, None)[:2] for each in sound)
                on_record = after.lost + after.excluded - before.lost - before.excluded
                assert on_record == len(order) - len(sound)
            excluded += after.excluded
    # An index that is drawn anew in each epoch seldom meets its utterance again.
    assert excluded or kind in ("index", "stem")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [*SOURCES, "unknown layout"])
def test_a_fault_is_excluded_in_silence_until_it_is_mended(tmp_path, kind, workers, fault):
    faults = {4: fault}
    source = SOURCES.get(kind, lambda f, _: Items(f, "id", False))(faults, tmp_path)

    def run(mode):
        bad, loader = quarantined(tmp_path / "run", missing_ok=True), source.loader(range(SIZE), 3)
        loader.num_workers, loader.prefetch_factor = (
            workers,
            2 if workers else loader.prefetch_factor,
        )
        with Guard(mode, run_dir=tmp_path / "run") as guard:
            model = guard.model(net())
            trained = epoch(guard, guard.loader(loader, exclude=bad), source, model)
        return len(trained), guard.summary().excluded, guard.summary().lost

    assert run("repair")[2] > 0 and quarantined(tmp_path / "run")
    assert run("strict") == run("strict") == (SIZE - 1, 1, 0)
    faults.clear()
    assert run("strict") == (SIZE, 0, 0) and quarantined(tmp_path / "run") == set()
