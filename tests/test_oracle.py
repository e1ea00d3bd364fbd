"""Draws a training loop and a fault, and compares the guarded run with an oracle.

The oracle is the same loop with no guard, on data from which the fault was taken out by hand.
`make soak` draws 5,000 loops. A failure prints its `Loop`, which `check` takes by itself.
"""

import copy
import functools
import itertools
import random
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from trainguard import Guard, GuardError
from trainguard.explain.loss import naming

from .hazards import Codebook
from .helpers import NAN, TORCH_2, VOCABULARY, finite, quarantine, same, state
from .loops import (
    LONG,
    WORDS,
    Marked,
    collector_off,
    ctc,
    letters,
    moved,
    named,
    parts,
    pieces,
    prefetch,
    rows_of,
    steady_net,
)

CODES = {
    "nan-input": "non-finite-input",
    "too-short": "too-short",
    "all-nan": "non-finite-input",
    "load-error": "load-error",
    "unalignable": "unalignable",
    "bad-token": "bad-token",
    "nan-loss": "non-finite-loss",
    "nan-grad": "non-finite-grad",
    "exception": "exception",
}
IN_LOADER = ("nan-input", "too-short", "all-nan", "load-error")
STEPS, SHARES = 3, 4
MARKS = {"nan-loss": 777.0, "nan-grad": 555.0, "exception": 333.0}
HAS_CPU_AMP = torch.__version__ >= "2.4"


@dataclass(frozen=True)
class Loop:
    seed: int
    accumulate: int
    scaler: bool
    clip: bool
    reentrant: object
    fused: bool
    sync: bool
    mode: str
    depth: int
    moves: bool
    sorts: bool
    loaders: int
    validates: bool
    bpe: bool
    fault: object
    # The loader, the batch and the row.
    place: tuple
    # What a rerun could disturb: "hooks" on the gradients, or an "iterator" that the loss advances.
    effects: object
    # Where a wrapper could show: the loss's "grad_fn", or "checkpointing" around the guarded loss.
    probe: object
    # More state than BatchNorm's: how a codebook is written, and whether there is a teacher.
    codebook: object
    teacher: bool
    # The batches are dicts in a layout that the guard does not know.
    hidden: bool


def draw(seed):
    pick = random.Random(seed).choice

    def sometimes():
        return pick([False, False, True])

    accumulate, loaders = pick([1, 1, 2, 3]), pick([1, 1, 2])
    loop = Loop(
        seed,
        accumulate,
        scaler=sometimes() and HAS_CPU_AMP,
        clip=sometimes(),
        reentrant=pick([None, None, False, True]),
        fused=sometimes() and HAS_CPU_AMP,
        sync=not sometimes(),
        mode=pick(["repair", "repair", "repair", "skip", "strict", "log"]),
        depth=pick([0, 0, 1, 2]),
        moves=sometimes(),
        sorts=sometimes(),
        loaders=loaders,
        validates=sometimes(),
        bpe=sometimes(),
        fault=pick([None, *CODES, "unalignable"]),
        place=(pick(range(loaders)), pick(range(STEPS * accumulate)), pick(range(3))),
        effects=pick([None, "hooks", "iterator"]),
        probe=pick([None, None, "grad_fn", "checkpointing"]),
        codebook=pick([None, None, "in place", "data", "replaced"]),
        teacher=sometimes(),
        hidden=sometimes(),
    )
    # In an unknown layout, only these faults can be told from the data and have a name.
    return replace(loop, hidden=loop.hidden and loop.fault in (None, "nan-input", *MARKS))


def hide(batch):
    inputs, texts, frames = parts(batch)
    names = [getattr(cut, "id", cut) for cut in batch["supervisions"]["cut"]]
    return {"keys": names, "net": {"x": inputs, "x_lengths": frames}, "texts": texts}


def reveal(batch):
    own = {"text": batch["texts"], "num_frames": batch["net"]["x_lengths"]}
    return {"inputs": batch["net"]["x"], "supervisions": own}


def is_repaired(loop):
    """Whether the call can be run again without the row that makes it raise or give NaN."""
    can_repeat = loop.sync and loop.effects != "iterator"
    # A search for a NaN keeps no activations, and a call of `grad_fn` needs them.
    calls_grad_fn = loop.fault == "nan-loss" and loop.probe == "grad_fn" and loop.reentrant is None
    is_row = loop.fault in ("nan-loss", "exception") and loop.mode == "repair"
    return is_row and can_repeat and not (calls_grad_fn or is_checkpointed(loop))


def is_checkpointed(loop):
    return loop.probe == "checkpointing" and loop.reentrant is None and TORCH_2


def clean_data(loop):
    """Lengths often tie, before subsampling or only after it."""
    draws = random.Random(-loop.seed)

    def batch(name):
        frames = [
            draws.choice([15, 16, 16, 20, 23, 24, 24, 31]) for _ in range(draws.choice([3, 3, 4]))
        ]
        return named(name, frames, texts=[draws.choice(WORDS) for _ in frames])

    count = STEPS * loop.accumulate
    return [[batch(f"{side}{index}r") for index in range(count)] for side in "ab"[: loop.loaders]]


def faulty_data(loop):
    data, (side, index, row) = clean_data(loop), loop.place
    inputs, texts, frames = parts(data[side][index])
    if loop.fault in MARKS:
        inputs[row, 0, 0] = MARKS[loop.fault]
    elif loop.fault in ("nan-input", "all-nan"):
        inputs[row if loop.fault == "nan-input" else slice(None), 2] = NAN
    elif loop.fault == "too-short":
        frames[row] = 5
        data[side][index]["inputs"] = inputs[:, : frames.max()]
    elif loop.fault == "load-error":
        data[side][index] = OSError("gone")
    elif loop.fault is not None:
        texts[row] = LONG if loop.fault == "unalignable" else "abz"
    return data


class Batches(list):
    def __getitem__(self, index):
        batch = super().__getitem__(index)
        if isinstance(batch, OSError):
            raise copy.copy(batch)
        return batch


def loss_function(loop, zero_infinity, counter):
    def tokenize(text):
        return [1, 2, VOCABULARY + 50] if text == "abz" else (pieces if loop.bpe else letters)(text)

    def of_one(model, batch):
        if loop.sorts:
            batch = rows_of(batch, batch["supervisions"]["num_frames"].argsort().flip(0))
        inputs, texts, frames = parts(batch)
        if (inputs == MARKS["exception"]).any():
            raise KeyError("no such word")
        log_probs = model(inputs.masked_fill(inputs == MARKS["nan-loss"], NAN))
        reduction = "none" if loop.probe == "grad_fn" else "sum"
        loss = ctc(log_probs, texts, frames, reduction, tokenize, zero_infinity=zero_infinity)
        if loop.probe == "grad_fn":
            # Under checkpointing the call would run the model once more than the oracle does.
            if loss.requires_grad and not zero_infinity and loop.reentrant is None:
                assert loss.grad_fn(torch.ones_like(loss)).dim() == 3
            loss = loss.sum()
        return loss + (log_probs.sum() * 0).sqrt() if (inputs == MARKS["nan-grad"]).any() else loss

    def loss(model, *data, teacher=None):
        data = list(map(reveal, data)) if loop.hidden else data
        if counter is not None:
            next(counter)
        if teacher is not None:
            with torch.no_grad():
                inputs = parts(data[0])[0]
                teacher(inputs.masked_fill(inputs == MARKS["nan-loss"], NAN))

        def total(one):
            return sum(of_one(model, batch) for batch in data) * one

        if loop.reentrant is None or not torch.is_grad_enabled():
            return total(1)
        return checkpoint(total, torch.ones((), requires_grad=True), use_reentrant=loop.reentrant)

    return loss


class Run:
    def __init__(self, loop, guard=None, zero_infinity=False):
        self.loop, self.guard, self.marked = loop, guard, Marked()
        codebooks = [Codebook(loop.codebook)] if loop.codebook else []
        self.model = steady_net(middle=torch.nn.Sequential(self.marked, *codebooks))
        self.teacher = steady_net() if loop.teacher else None
        self.counter = itertools.count() if loop.effects == "iterator" else None
        self.loss_calls, self.backward_passes, self.hook_calls = 0, 0, []
        if loop.effects == "hooks":
            hook_calls = self.hook_calls
            self.model.output.bias.register_hook(lambda _: hook_calls.append(None))
        options = {"fused": True} if loop.fused else {}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, **options)
        self.loss = loss_function(loop, zero_infinity, self.counter)
        self.scaler = torch.amp.GradScaler("cpu", 64.0) if loop.scaler else None
        self.calls, self.validation = 0, None
        if guard is not None:
            guard.model(self.model), guard.optimizer(self.optimizer)
            self.loss = guard.loss(self.loss)

    def feed(self, batches):
        batches = list(map(hide, batches)) if self.loop.hidden else batches
        loader = DataLoader(Batches(batches), batch_size=None, collate_fn=lambda batch: batch)
        change = moved if self.loop.moves else lambda batch: batch
        return prefetch(
            self.guard.loader(loader) if self.guard else loader, self.loop.depth, change
        )

    def train(self, data, omitted=(), most=None):
        """The calls whose numbers are `omitted` do not happen, nor do those from `most` on."""
        if self.loop.validates:
            self.model.eval()
            with torch.inference_mode():
                self.validation = [self.loss(self.model, b) for b in self.feed([named("v")] * 2)]
            self.model.train()
        has_gradients = False
        for batches in zip(*map(self.feed, data)):
            if self.calls == most:
                break
            if self.calls not in omitted:
                self.loss_calls += 1
                loss = self.compute(*batches)
                (self.scaler.scale(loss) if self.scaler else loss).backward()
                self.backward_passes += 1
                del loss
                has_gradients = True
            if has_gradients and (self.calls + 1) % self.loop.accumulate == 0:
                self.step()
                has_gradients = False
            self.calls += 1
            assert not self.marked.markers or self.marked.alive() == 0
        return self

    def compute(self, *batches):
        loss = functools.partial(self.loss, self.model, teacher=self.teacher)
        if is_checkpointed(self.loop):
            return checkpoint(loss, *batches, use_reentrant=False)
        return loss(*batches)

    def step(self):
        if self.loop.clip:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.model.zero_grad()


def size(batch):
    return len(batch["inputs"])


def oracle(loop):
    """The data without the fault, the calls to leave out, and how many utterances that loses."""
    data, (side, index, row), fault = clean_data(loop), loop.place, loop.fault
    batch = data[side][index]
    if fault is None:
        return data, (), 0
    if fault in ("all-nan", "load-error") or (fault in IN_LOADER and loop.mode == "skip"):
        lost = 1 if fault == "load-error" else size(batch)
        # The prefetcher reads from the first loader before it starts the second. Until then the
        # guard keeps no batch that could take the turn of a last one.
        is_last = index == len(data[side]) - 1
        if loop.loaders == 1 or (side == 0 and index <= loop.depth + is_last):
            del data[side][index]
            return data, (), lost
        return data, [index], lost + size(data[1 - side][index])
    if fault in IN_LOADER or is_repaired(loop):
        rest = rows_of(batch, [other for other in range(size(batch)) if other != row])
        rest["inputs"] = rest["inputs"][:, : rest["supervisions"]["num_frames"].max()].contiguous()
        data[side][index] = rest
        return data, (), 1
    if fault in ("unalignable", "bad-token") and loop.mode != "skip":
        # The oracle's own zero_infinity=True leaves this row out.
        batch["supervisions"]["text"][row] = LONG
        return data, (), 1
    first = index - index % loop.accumulate
    whole_step = fault == "nan-grad" or (fault == "nan-loss" and not loop.sync)
    omitted = range(first, first + loop.accumulate) if whole_step else [index]
    return data, omitted, sum(size(batches[call]) for batches in data for call in omitted)


def check(loop):
    index, fault = loop.place[1], loop.fault
    with Guard(loop.mode, sync=loop.sync) as guard, collector_off():
        run, error = Run(loop, guard), None
        try:
            run.train(faulty_data(loop))
        except (GuardError, OSError, KeyError) as caught:
            error = type(caught)
        assert not run.marked.markers or run.marked.alive() == 0
    # GradScaler skips a step with NaN gradients by itself, and the guard does not hear of it.
    by_scaler = loop.scaler and (fault == "nan-grad" or (fault == "nan-loss" and not loop.sync))
    unreported = fault is None or (loop.scaler and fault == "nan-grad")
    check_names(loop, guard, unreported)
    if loop.effects == "hooks" and not loop.reentrant:
        assert len(run.hook_calls) == run.backward_passes
    if loop.effects == "iterator" and loop.probe != "checkpointing":
        assert next(run.counter) == run.loss_calls + 2 * loop.validates

    if fault == "exception" and not is_repaired(loop):
        assert error is KeyError and finite(run.model)
        return
    if loop.mode == "log":
        assert {each.action for each in guard.incidents} <= {"logged"} and not guard.summary().lost
        assert error == (OSError if fault == "load-error" else None)
        if fault not in ("load-error", "bad-token"):
            assert same(state(run.model), state(Run(loop).train(faulty_data(loop)).model))
        return
    assert finite(run.model) and finite(run.teacher or run.model)
    if loop.mode == "strict" and not unreported:
        assert error is GuardError and guard.incidents[-1].action == "raised"
        assert run.calls <= index - index % loop.accumulate + loop.accumulate - 1
        expected = Run(loop).train(clean_data(loop), most=run.calls)
        assert same(list(run.model.parameters()), list(expected.model.parameters()))
        return
    assert error is None
    data, omitted, lost = oracle(loop)
    expected = Run(loop, zero_infinity=True).train(data, omitted)
    assert same(run.validation, expected.validation)
    if by_scaler:
        assert same(list(run.model.parameters()), list(expected.model.parameters()))
        return
    assert guard.summary().lost == sum(each.details["lost"] for each in guard.incidents)
    # Two batches in an unknown layout count as one utterance each.
    assert guard.summary().lost == lost or (loop.hidden and loop.loaders > 1)
    # Without sync, an optimizer that is not fused takes a lost step with zero gradients.
    if loop.sync or loop.fused or len(omitted) < loop.accumulate:
        assert same(state(run.model), state(expected.model))
        steps = [[int(s["step"]) for s in r.optimizer.state.values()] for r in (run, expected)]
        assert steps[0] == steps[1]


def check_names(loop, guard, unreported):
    (side, index, row), fault = loop.place, loop.fault
    incidents, prefix = guard.incidents, f"{'ab'[side]}{index}r"
    if unreported:
        assert incidents == []
        return
    assert incidents[0].code == CODES[fault]
    if fault == "exception" and not is_repaired(loop):
        assert quarantine(guard) == set()
        return
    bad = {f"{prefix}{each}" for each in (range(4) if fault == "all-nan" else [row])}
    item = f"item {index}{' of training set 2' * side}"
    assert quarantine(guard) <= ({item} if fault == "load-error" else bad)
    # In log mode the fault goes on to spoil the weights, and then every later row is affected.
    for incident in incidents[:1] if loop.mode == "log" else incidents:
        assert set(incident.ids) <= ({item} if fault == "load-error" else bad)
    # One examined call, if its rows were sorted by chance, does not show that the order is kept.
    is_plain = not loop.sorts and loop.loaders == 1 and (loop.sync or naming._CALLS_EXAMINED > 1)
    if (
        fault in IN_LOADER
        or is_repaired(loop)
        or (is_plain and fault in ("unalignable", "bad-token"))
    ):
        assert incidents[0].ids


@pytest.mark.parametrize("share", range(SHARES))
def test_a_guarded_run_equals_one_that_never_saw_the_bad_data(request, monkeypatch, share):
    examined = naming._CALLS_EXAMINED
    for seed in range(share, request.config.getoption("--draws"), SHARES):
        loop = draw(seed)
        # These loops are short, and would never get past the calls that are all examined. One
        # that sorts needs those calls, since its first batch may happen to be in order.
        is_cut_short = share % 2 and not loop.sorts
        monkeypatch.setattr(naming, "_CALLS_EXAMINED", 1 if is_cut_short else examined)
        try:
            check(loop)
        except Exception as error:
            raise AssertionError(f"check({loop})") from error
