"""One bad utterance costs one utterance, by default and in any layout."""

import collections
import dataclasses
import queue
import random
import socket
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from trainguard import GuardError
from trainguard.explain.rows.search import find_rows

from ..helpers import (
    DEVICE,
    FEATURES,
    NAN,
    TORCH_2,
    VOCABULARY,
    Apply,
    Calls,
    accelerated,
    batch_of,
    batches,
    compute_loss,
    needs_torch_2,
    net,
    on_cpu,
    quarantine,
    run_python,
    same,
    seen,
    state,
    train,
    with_fault,
)
from ..loops import named, parts, plain_loss

CODES = {"nan-loss": "non-finite-loss", "exception": "exception"}


def without_row_1(batch):
    return tuple(part[[0, 2, 3]] for part in batch)


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("fault", CODES)
def test_the_result_is_that_of_a_batch_that_never_held_the_row(guard, fault, place):
    data, expected = batches(3), batches(3)
    data[place], expected[place] = with_fault(data[place], fault), without_row_1(data[place])
    assert same(state(*train(data, guard)), state(*train(expected)))
    assert seen(guard) == [(CODES[fault], "dropped", f"batch {place + 1} row 1")]


@pytest.mark.parametrize("fault", CODES)
def test_what_the_first_run_has_done_is_not_done_twice(guard, fault):
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.draws = 0, random.Random(0)
            self.teacher = nn.Linear(1, 1).requires_grad_(False)

    def loss(model, batch):
        own.calls += 1
        own.draws.random()
        own.teacher.weight.mul_(0.5)
        return compute_loss(model, batch)

    results = []
    for data, active in (([batch_of(), with_fault(batch_of(), fault)], guard), (batches(2), None)):
        torch.manual_seed(0)
        own = Counts()
        train(data, active, loss=loss)
        results.append((own.calls, own.draws.random(), own.teacher.weight))
    assert same(*results) and guard.summary().lost == 1


@pytest.mark.parametrize("when", ["always", "most rows", "this size", "once"])
def test_a_bug_in_the_code_surfaces_at_the_first_step(guard, when):
    calls = []
    fails = {
        "always": lambda lengths: True,
        "most rows": lambda lengths: (lengths > 12).any(),
        "this size": lambda lengths: len(lengths) >= 3,
        "once": lambda lengths: not calls and not calls.append(1),
    }[when]

    def loss(model, batch):
        result = compute_loss(model, batch)
        if fails(batch[1]):
            raise ZeroDivisionError
        return result

    with pytest.raises(ZeroDivisionError):
        train(batches(), guard, loss=loss)
    assert [(each.action, each.step) for each in guard.incidents] == [("raised", 1)]


@pytest.mark.parametrize("options", [{"mode": "skip"}, {"locate": False}, {"sync": False}])
def test_without_a_rerun_it_is_as_before(make_guard, options):
    guard = make_guard(**options)
    train([with_fault(batch_of(), "nan-loss")], guard)
    assert guard.summary().lost == 4
    with pytest.raises(KeyError):
        train([with_fault(batch_of(), "exception")], guard)


@on_cpu
@pytest.mark.parametrize("count", [2, 5, 64, 640])
def test_the_search_is_exact_and_bounded(count):
    draw = random.Random(count)
    for _ in range(30):
        bad, rows = sorted(draw.sample(range(count), draw.randint(1, min(count // 2, 3)))), []

        def fails(picks, bad=bad, rows=rows):
            rows.append(len(picks))
            return not set(bad).isdisjoint(picks)

        assert find_rows(count, fails, (), count // 2) == bad and sum(rows) <= 12 * count
    rows = []
    assert find_rows(count, lambda picks: not rows.append(len(picks)), (), count) is None
    assert len(rows) <= 10


@dataclasses.dataclass
class Packed:
    speech: torch.Tensor
    lengths: torch.Tensor
    tokens: torch.Tensor
    counts: torch.Tensor


def pad(items):
    speech = pad_sequence([item["x"] for item in items], True)
    lengths = torch.tensor([len(item["x"]) for item in items])
    return speech, lengths, torch.tensor([[1, 2, 3]] * len(items)), torch.full_like(lengths, 3)


def ordered(items):
    return sorted(items, key=lambda item: -len(item["x"]))


WEIGHTS = [0.1, 0.2, 0.3, 0.4]
# Each makes a batch from items, and takes it apart again.
LAYOUTS = {
    "with keys": (
        lambda items: (
            {"keys": [i["id"] for i in ordered(items)]}
            | dict(zip(("feats", "feats_lengths", "label", "label_lengths"), pad(ordered(items))))
        ),
        lambda b: (b["feats"], b["feats_lengths"], b["label"], b["label_lengths"]),
    ),
    "fairseq": (
        lambda items: {
            "net_input": dict(zip(("source", "src_lengths"), pad(items))),
            "target": pad(items)[2],
            "target_lengths": pad(items)[3],
            "ntokens": 3 * len(items),
            "weights": torch.tensor(WEIGHTS),
        },
        lambda b: (
            *b["net_input"].values(),
            b["target"],
            torch.full((b["ntokens"] // 3,), len(b["weights"]) - 1),
        ),
    ),
    "dataclass": (lambda items: Packed(*pad(items)), lambda b: tuple(vars(b).values())),
    "time first": (
        lambda items: (
            pad(items)[0].transpose(0, 1),
            {"lens": pad(items)[1]},
            pad(items)[2].flatten(),
            [3] * len(items),
        ),
        lambda b: (b[0].transpose(0, 1), b[1]["lens"], b[2].view(-1, 3), torch.tensor(b[3])),
    ),
}


@pytest.mark.parametrize("source", ["dataset", "workers", "generator"])
@pytest.mark.parametrize("fault", ["nan-input", *CODES])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_loses_one_row(guard, layout, fault, source):
    collate, take_apart = LAYOUTS[layout]
    draws = torch.Generator().manual_seed(0)
    items = [
        {"id": f"u{n}", "x": torch.randn(12 + (5 * n) % 17, FEATURES, generator=draws)}
        for n in range(16)
    ]
    # It is the longest of its batch, which must be as wide as the longest of the rest.
    items[13]["x"] = torch.randn(40, FEATURES, generator=draws)
    items[13]["x"][1, 0] = {"nan-input": NAN, "nan-loss": 1001.0, "exception": 1004.0}[fault]

    def loss(model, batch):
        inputs, lengths, *rest = take_apart(batch)
        assert inputs.shape[:2] == (len(lengths), lengths.max())
        return compute_loss(model, (inputs.contiguous(), lengths, *rest))

    groups = [items[at : at + 4] for at in range(0, 16, 4)]
    options = {"num_workers": 1} if source == "workers" else {}
    data = (
        map(collate, groups)
        if source == "generator"
        else DataLoader(items, 4, collate_fn=collate, generator=torch.Generator(), **options)
    )
    actual = train(data, guard, loss=loss)
    rest = [[item for item in group if item is not items[13]] for group in groups]
    assert same(state(*actual), state(*train(map(collate, rest), loss=loss)))
    name = "batch 4 row 1" if source == "generator" and layout != "with keys" else "u13"
    assert seen(guard) == [(CODES.get(fault, "non-finite-input"), "dropped", name)]
    assert guard.summary().lost == 1


@pytest.mark.parametrize("fault", CODES)
def test_tensors_that_are_passed_one_by_one_lose_one_row(guard, fault):
    model, loss = guard.model(net()), guard.loss(lambda model, *four: compute_loss(model, four))
    for batch in guard.loader([batch_of(), with_fault(batch_of(), fault)]):
        loss(model, *batch).backward()
    assert [each[:2] for each in seen(guard)] == [(CODES[fault], "dropped")]
    assert guard.summary().lost == 1


def test_a_row_that_raises_by_its_width_is_found_after_another_was_dropped(guard):
    def collate(items):
        return {"mel": pad_sequence(items, True)}

    def loss(model, batch):
        positions = torch.zeros(30, 1)[: batch["mel"].shape[1]]
        return model(batch["mel"] + positions).mean()

    items = [torch.randn(frames, FEATURES) for frames in (12, 40, 14, 16, 18, 20)]
    items[3][1, 0] = NAN
    train(DataLoader(items, 6, collate_fn=collate), guard, loss=loss)
    assert seen(guard) == [
        ("non-finite-input", "dropped", "item 3"),
        ("exception", "dropped", "item 1"),
    ]


def test_a_row_with_inf_and_a_row_that_causes_nan_are_each_named_for_their_own_fault(guard):
    def loss(model, batch):
        return model(batch["mel"]).mean() + batch["mel"][:, 0, 0].add(50).log().mean()

    data = [{"names": list(own), "mel": batch_of()[0]} for own in ("wxyz", "abcd")]
    data[1]["mel"][2, 4], data[1]["mel"][3, 0, 0] = float("inf"), -60
    train(data, guard, loss=loss)
    assert seen(guard) == [
        ("non-finite-input", "dropped", "c"),
        ("non-finite-loss", "dropped", "d"),
    ]
    assert guard.summary().lost == 2
    assert not any("groups" in each.message for each in guard.incidents)


def test_the_logarithm_of_a_silent_clip_is_an_infinite_input(guard):
    data = [{"id": f"u{n}", "mel": torch.randn(20, FEATURES)} for n in range(24)]
    for item in data[1::4]:
        item["mel"].fill_(-float("inf"))
    train(DataLoader(data, 4), guard, loss=lambda model, batch: model(batch["mel"]).mean())
    assert seen(guard) == [("non-finite-input", "dropped", item["id"]) for item in data[1::4]]


def test_an_infinite_input_is_named_as_such(guard):
    data = [{"names": list(own), "mel": batch_of()[0]} for own in ("wxyz", "abcd")]
    data[1]["mel"][2, 4] = -float("inf")
    train(data, guard, loss=lambda model, batch: model(batch["mel"]).mean())
    assert seen(guard) == [("non-finite-input", "dropped", "c")] and quarantine(guard) == {"c"}


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.embed = net(), nn.Embedding(VOCABULARY, VOCABULARY).to(DEVICE)

    def forward(self, inputs, tokens, classes):
        encoded = self.encoder(inputs)
        scores = self.embed(tokens.to(DEVICE)) + encoded.mean(1, keepdim=True)
        return nn.functional.cross_entropy(scores.transpose(1, 2), classes.to(DEVICE))


def labelled(number, field=None, row=1, value=VOCABULARY):
    inputs, _, tokens, _ = batch_of(number)
    batch = {
        "keys": [f"{number}{each}" for each in "abcd"],
        "inputs": inputs,
        "tokens": tokens,
        "classes": tokens.clone(),
    }
    batch["classes"][0, -1] = -100
    if field is not None:
        batch[field][row, 2] = value
    return batch


def decode(model, batch):
    return model(batch["inputs"], batch["tokens"], batch["classes"])


@pytest.mark.parametrize("value", [VOCABULARY, -1])
@pytest.mark.parametrize("field", ["tokens", "classes"])
def test_a_label_out_of_range_costs_its_row_and_reaches_no_kernel(guard, field, value):
    actual = train([labelled(0), labelled(1, field, value=value)], guard, Hybrid(), loss=decode)
    rest = {
        key: [own[0], *own[2:]] if key == "keys" else own[[0, 2, 3]]
        for key, own in labelled(1).items()
    }
    assert same(state(*actual), state(*train([labelled(0), rest], None, Hybrid(), loss=decode)))
    assert seen(guard) == [("bad-token", "dropped", "1b")] and quarantine(guard) == {"1b"}


@accelerated
def test_without_sync_such_a_label_costs_its_batch(make_guard):
    guard = make_guard(sync=False)
    train([labelled(0), labelled(1, "tokens"), labelled(2)], guard, Hybrid(), loss=decode)
    assert guard.summary().counts == {"bad-token": {"skipped": 1}}


def test_an_embedding_that_is_too_small_stops_the_first_step(guard):
    with pytest.raises(IndexError if DEVICE == "cpu" else GuardError):
        train([labelled(0, "tokens", row=slice(None))], guard, Hybrid(), loss=decode)


@pytest.mark.parametrize("has_decoder", [True, False])
def test_a_row_that_still_trains_another_term_is_not_counted_as_lost(guard, has_decoder):
    def loss(model, batch):
        scores = model(parts(batch)[0])
        other = scores.mean() if has_decoder else model.output.weight.square().sum()
        return plain_loss(lambda _: scores, batch) + other

    train([named("a", long=1)], guard, loss=loss)
    assert ("still trains the other terms" in guard.incidents[0].message) == has_decoder
    assert guard.summary().lost == (not has_decoder)


def test_a_row_that_spoils_the_gradients_twice_is_left_out(guard):
    def kink(x):
        return x + (x.abs() * (x.detach().abs().amax((1, 2), keepdim=True) < 100)).sqrt()

    bad = named("b")
    bad["inputs"][1] *= 1e4
    train([named("a"), bad] * 4, guard, net(middle=kink), loss=plain_loss)
    assert [each for each in seen(guard) if each[0] != "input-scale"] == [
        ("non-finite-grad", action, "b1") for action in ["skipped"] * 2 + ["dropped"] * 2
    ]
    assert guard.summary().skipped_steps == 2 and quarantine(guard) == set()


@pytest.mark.parametrize("place", ["model", "loss function"])
def test_a_silent_row_is_found_behind_a_pooled_standard_deviation(guard, place):
    def pooled(x):
        return x + x.var(1, keepdim=True).sqrt()

    def loss(model, batch):
        outputs = model(batch["inputs"].to(DEVICE))
        return (pooled(outputs) if place == "loss function" else outputs).square().mean()

    bad, layer = named("b"), nn.Linear(FEATURES, 5, bias=False).to(DEVICE)
    bad["inputs"][1] = 0
    if place == "model":
        layer = nn.Sequential(layer, Apply(pooled))
    train([named("a"), bad] * 3, guard, layer, loss=loss)
    assert [each for each in seen(guard) if each[0] == "non-finite-grad"] == [
        ("non-finite-grad", action, "b1") for action in ("skipped", "skipped", "dropped")
    ]


@pytest.mark.parametrize(
    "halves",
    [
        lambda x: x.split(2),
        list,
        pytest.param(lambda x: (x[:2], x[2:]), marks=needs_torch_2),
        pytest.param(lambda x: [x[n] for n in range(4)], marks=needs_torch_2),
    ],
)
def test_the_windows_of_part_of_a_batch_are_not_taken_for_its_rows(guard, halves):
    def loss(model, batch):
        parts = halves(batch["inputs"].to(DEVICE))
        return sum(model(part.reshape(4, -1, FEATURES)).sum() for part in parts)

    bad = named("b", frames=(24,) * 4)
    bad["inputs"][1, 12:] = 0
    model = nn.Sequential(nn.Linear(FEATURES, 5, bias=False), Apply(lambda x: x.var(1).sqrt()))
    train([bad], guard, model.to(DEVICE), loss=loss)
    assert ("non-finite-grad", "skipped") in seen(guard)


def test_a_row_of_a_shuffled_batch_is_not_named_by_its_place(guard):
    def loss(model, batch):
        return model(batch["inputs"].to(DEVICE)[torch.tensor([2, 3, 0, 1])]).sum()

    bad = named("b", frames=(24,) * 4)
    bad["inputs"][1] = 0
    model = nn.Sequential(nn.Linear(FEATURES, 5, bias=False), Apply(lambda x: x.var(1).sqrt()))
    train([bad], guard, model.to(DEVICE), loss=loss)
    assert ("non-finite-grad", "skipped") in seen(guard)


@pytest.mark.skipif(not TORCH_2, reason="needs torch.compile")
@on_cpu
@pytest.mark.parametrize("fault", CODES)
def test_a_compiled_model_loses_one_row(guard, fault):
    model = torch.compile(net(), backend="eager")
    train([batch_of(), with_fault(batch_of(), fault), batch_of()], guard, model)
    assert seen(guard) == [(CODES[fault], "dropped", "batch 2 row 1")]


def test_out_of_memory_is_blamed_on_a_transcript_that_stands_out(make_guard):
    def loss(model, batch):
        if max(map(len, parts(batch)[1])) > 8:
            raise MemoryError
        return plain_loss(model, batch)

    data = [named("a"), named("b", texts=["ab", "cd", "abcdefgab"])]
    first, second = make_guard(), make_guard(overrides={"out-of-memory": "repair"})
    with pytest.raises(MemoryError):
        train(data, first, loss=loss)
    train(data, second, loss=loss)
    assert "that of b2" in first.incidents[0].message and "max_tokens" in first.incidents[0].message
    assert seen(second) == [("out-of-memory", "dropped", "b2")]


def test_out_of_memory_in_the_backward_pass_gets_its_note(guard):
    def run_out(gradient):
        raise MemoryError

    model, _ = train(batches(1), guard)
    model.output.bias.register_hook(run_out)
    with pytest.raises(MemoryError) as caught:
        train(batches(1), guard, model)
    note = "".join(getattr(caught.value, "__notes__", ())) + str(caught.value)
    assert "raised in the backward pass" in note and "Lower the batch's duration" in note


@pytest.mark.parametrize("fault", CODES)
def test_what_the_function_collects_is_that_of_the_run_without_the_row(guard, fault):
    class Meter:
        count, values = 0, None

    meter, texts, totals = Meter(), {"all": []}, collections.Counter()
    meter.values, steps = [], 0

    def loss(model, batch):
        nonlocal steps
        steps += 1
        texts["all"].extend(batch[1].tolist())
        totals["rows"] += len(batch[1])
        result = compute_loss(model, batch)
        meter.count += 1
        totals["scored"] += len(batch[1])
        meter.values.append(result.item())
        return result

    train([batch_of(), with_fault(batch_of(), fault)], guard, loss=loss)
    lengths = batch_of()[1].tolist()
    assert texts["all"] == lengths + lengths[:1] + lengths[2:]
    assert totals == {"rows": 7, "scored": 7} and meter.count == steps == 2
    assert torch.tensor(meter.values).isfinite().tolist() == [True, True]
    assert guard.summary().lost == 1


@on_cpu
def test_a_function_that_checkpointing_will_run_again_is_skipped_whole(guard):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    for batch in guard.loader([batch_of(), with_fault(batch_of(), "nan-loss")]):
        checkpoint(loss, model, batch, use_reentrant=False).backward()
    assert guard.summary().counts == {"non-finite-loss": {"skipped": 1}}


@on_cpu
def test_a_loss_that_a_script_imports_by_name_is_intercepted_once():
    script = """
import torch, trainguard
from torch import ctc_loss
guard, scores = trainguard.Guard(), torch.randn(2, 4, 3, requires_grad=True)
loss = guard.loss(lambda b: ctc_loss(scores.transpose(0, 1), b[2], b[1], b[3], 0, 2))
loss((torch.randn(2, 4, 3), torch.tensor([4, 1]), torch.tensor([[1, 2]] * 2), torch.tensor([2, 2])))
print(guard.summary().lost)
"""
    assert run_python("-c", script).stdout.strip() == "1"


def test_the_work_of_another_thread_is_not_taken_back(guard):
    asked, answered, results, calls = queue.Queue(), queue.Queue(), [], Calls()

    def work():
        while asked.get():
            results.append(len(results))
            answered.put(True)

    def loss(model, batch):
        calls.append(len(results))
        asked.put(True), answered.get()
        return compute_loss(model, batch)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    train([batch_of(), with_fault(batch_of(), "nan-loss")], guard, loss=loss)
    asked.put(False), thread.join()
    assert len(calls) > 3 and results == list(range(len(calls)))


@pytest.mark.parametrize("fault", CODES)
def test_a_scheduler_and_an_average_that_the_function_steps_move_once(guard, fault):
    def run(data, active):
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        average = torch.optim.swa_utils.AveragedModel(model)

        def loss(model, batch):
            schedule.step()
            average.update_parameters(model)
            return compute_loss(model, batch)

        train(data, active, model, optimizer, loss)
        return schedule.last_epoch, optimizer.param_groups[0]["lr"], int(average.n_averaged)

    assert run([batch_of(), with_fault(batch_of(), fault)], guard) == run(batches(2), None)
    assert len(guard.incidents) == 1


@on_cpu
def test_an_output_beside_the_loss_is_no_other_term_under_ddp(tmp_path):
    script = f"""
import torch, trainguard
from tests.helpers import batch_of, compute_loss, net, with_fault

class WithLogits(torch.nn.Module):
    def forward(self, batch):
        scores = self.net(batch[0])
        return compute_loss(lambda _: scores, batch), scores

torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
guard, model = trainguard.Guard(), WithLogits()
model.net = net()
model = guard.model(torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True))
guard.loss(lambda batch: model(batch))(with_fault(batch_of(), "unalignable"))[0].backward()
print(guard.summary().lost)
"""
    done = run_python("-c", script, GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1])
    assert done.stdout.strip() == "1", done.stderr
