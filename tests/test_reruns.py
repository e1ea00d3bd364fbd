"""A rerun leaves no trace. Where that cannot be ensured, there is none."""

import collections
import gc
import io
import itertools
import logging
import random
import signal
import threading
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from .helpers import (
    MARKS,
    VERSION,
    Calls,
    batch_of,
    batches,
    compute_loss,
    finite,
    net,
    same,
    seen,
    state,
    train,
    with_fault,
)
from .loops import Marked, collector_off

BAD_LOSS, BAD_GRADIENT = (with_fault(batch_of(), each) for each in ("nan-loss", "nan-grad"))


@pytest.mark.skipif(VERSION < (2, 1), reason="hooks after accumulation came with torch 2.1")
@pytest.mark.parametrize("reentrant", [False, True])
def test_no_optimizer_in_a_gradient_hook_steps(guard, reentrant):
    def loss(model, batch):
        one = torch.ones((), requires_grad=True)
        return checkpoint(lambda x: compute_loss(model, batch) * x, one, use_reentrant=reentrant)

    model, loss, fired = guard.model(net(norm=False)), guard.loss(loss), []
    optimizers = {p: guard.optimizer(torch.optim.Adam([p])) for p in model.parameters()}

    def step(parameter):
        fired.append(parameter)
        optimizers[parameter].step()
        parameter.grad = None

    for each in model.parameters():
        each.register_post_accumulate_grad_hook(step)
    for batch in guard.loader([batch_of(), BAD_GRADIENT, batch_of()]):
        loss(model, batch).backward()
    assert finite(model) and len(fired) == 3 * len(optimizers)


def by_argument(data):
    return lambda model, data: compute_loss(model, next(data)), (data,)


def by_closure(data):
    return lambda model: compute_loss(model, next(data)), ()


def by_attribute(data):
    class Task:
        def loss(self, model):
            return compute_loss(model, next(self.data))

    task = Task()
    task.data = data
    return task.loss, ()


def by_another_function(data):
    take = data.__next__
    return lambda model: compute_loss(model, take()), ()


@pytest.mark.parametrize("way", [by_argument, by_closure, by_attribute, by_another_function])
def test_no_batch_is_taken_from_an_iterator(guard, way):
    data = [BAD_LOSS, *batches(2)]
    data = iter(guard.loader(data) if way is by_another_function else data)
    model, (loss, arguments) = guard.model(net()), way(data)
    guard.loss(loss)(model, *arguments).backward()
    assert len(list(data)) == 2 and [each[0] for each in seen(guard)] == ["non-finite-loss"]


@pytest.mark.parametrize("fault", ["nan-loss", "exception"])
def test_an_expanded_buffer_stops_no_repair(guard, fault):
    model = net()
    model.register_buffer("window", torch.ones_like(model.embed.bias).expand(3, -1))
    train([batch_of(), with_fault(batch_of(), fault)], guard, model)
    assert finite(model) and guard.summary().lost == 1 and model.norm.num_batches_tracked == 2


@pytest.mark.parametrize("bad", [2, 4, 8])
def test_a_list_for_each_speaker_holds_only_the_run_that_trains(guard, bad):
    log = collections.defaultdict(list)

    def loss(model, batch):
        losses = compute_loss(model, batch, reduction="none")
        log[batch[0][0, 0, 0].item()] += losses.tolist()
        return losses.mean()

    data = batches(10)
    data[bad] = with_fault(data[bad], "nan-loss")
    train(data, guard, loss=loss)
    assert list(map(len, log.values())) == [3 if at == bad else 4 for at in range(10)]
    assert all(each == each for own in log.values() for each in own)


def test_a_list_for_each_loader_holds_only_the_run_that_counts(guard):
    model = guard.model(net())
    model.outputs = [[], []]

    @guard.loss
    def loss(model, batch, place):
        result = compute_loss(model, batch)
        model.outputs[place].append({"loss": result.detach()})
        return result

    # The third call gets no look, and is the first to add to its list.
    for batch, place in zip([*batches(2), BAD_LOSS], [1, 1, 0]):
        loss(model, batch, place)
    assert [each["loss"].isfinite() for each in model.outputs[0]] == [True]


class Noise:
    def __init__(self, make):
        self.sources = [make(range(100))]

    def __call__(self):
        return next(self.sources[0])


ITERATORS = {
    "generator": lambda values: (each for each in values),
    "cycle": itertools.cycle,
    "loader": lambda values: iter(torch.utils.data.DataLoader(values, None)),
}


@pytest.mark.parametrize("kind", ITERATORS)
@pytest.mark.parametrize("fault", ["nan-loss", "nan-grad"])
def test_nothing_is_taken_from_an_iterator_that_a_helper_holds(guard, kind, fault):
    noise = Noise(ITERATORS[kind])
    source = noise.sources[0]
    data = [batch_of(), with_fault(batch_of(), fault), batch_of()]
    model, _ = train(data, guard, loss=lambda m, batch: 0 * noise() + compute_loss(m, batch))
    assert finite(model) and noise.sources[0] is source and noise() == 3


def test_an_iterator_that_the_function_does_not_use_costs_no_good_row(guard):
    noise = Noise(iter)
    train([BAD_LOSS], guard, loss=lambda m, batch: bool(noise) * compute_loss(m, batch))
    assert guard.summary().lost == 1 and noise() == 0


@pytest.mark.parametrize("values_of", [lambda x: x.data, torch.Tensor.numpy])
def test_a_batch_that_is_changed_behind_torchs_back_is_changed_once(guard, values_of):
    def loss(model, batch):
        values_of(batch[0])[:, 2:] *= 0.5
        return compute_loss(model, batch)

    without = tuple(part[[0, 2, 3]] for part in batch_of(1))
    expected = state(*train([batch_of(), without], loss=loss))
    data = [batch_of(), with_fault(batch_of(1), "nan-loss")]
    assert same(state(*train(data, guard, loss=loss)), expected)


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.skips
def test_the_model_of_another_thread_is_left_alone(guard, is_given):
    own, other, calls = guard.model(net()), guard.model(net()), Calls()

    def loss(batch, *given):
        calls.append(all(each.grad is not None for each in own.parameters()))
        return compute_loss(other, batch)

    guard.loss(compute_loss)(own, batch_of()).backward()
    thread = threading.Thread(target=guard.loss(loss), args=(BAD_LOSS, *[other] * is_given))
    thread.start()
    thread.join()
    # A trace that finds bad input runs four times.
    assert calls == [True] * (1 + 4 * is_given)


def test_an_interrupt_leaves_the_statistics_as_they_were(guard):
    def loss(model, batch):
        calls.append(compute_loss(model, batch))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls[-1]

    model, calls = guard.model(net()), Calls()
    before = state(model)
    with pytest.raises(KeyboardInterrupt):
        guard.loss(loss)(model, BAD_LOSS)
    assert same(state(model), before)


def test_a_repaired_exception_frees_its_graph_at_once(make_guard):
    def loss(model, batch):
        hidden = model(batch[0])
        return compute_loss(lambda _: hidden, batch)

    gc.collect()
    marked, guard = Marked(), make_guard(overrides={"exception": "repair"})
    with collector_off():
        train(
            [batch_of(), with_fault(batch_of(), "exception")], guard, net(middle=marked), loss=loss
        )
        assert marked.alive() == 0 and seen(guard)[0][:2] == ("exception", "dropped")


@pytest.mark.skips
def test_a_buffer_that_the_first_graph_holds_is_not_written_to(guard):
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(()))

        def forward(self, x):
            return x * self.gain.add_(1)

    model, _ = train([batch_of(), BAD_LOSS, batch_of()], guard, net(middle=Counts()))
    assert model.middle.gain == 3 and "cause" in guard.incidents[0].details


class Stateful(torch.nn.Module):
    """It has all the state that a forward pass can change beside buffers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.teacher = torch.nn.Linear(8, 8).requires_grad_(False)
        self.terms, self.total, self.generator = [], torch.zeros(()), random.Random(0)

    def forward(self, x):
        self.teacher.weight.data.mul_(0.9)
        self.terms.append(1)
        self.total += self.generator.random()
        return x


@pytest.mark.skips
def test_weights_lists_and_private_generators_are_as_without_a_rerun(make_guard):
    def run(locate):
        guard, model, features = make_guard(locate=locate), net(middle=Stateful()), []
        model.output.register_forward_hook(lambda module, args, output: features.append(output))
        train([batch_of(), BAD_LOSS, BAD_GRADIENT], guard, model)
        assert all(("cause" in each.details) == locate for each in guard.incidents)
        own = model.middle
        return state(model), own.terms, own.total, own.generator.random(), len(features)

    assert same(run(True), run(False))


def test_a_function_that_is_stopped_at_its_backward_leaves_nothing_half_done(guard):
    @guard.loss
    def step(model, batch):
        model.embed.requires_grad_(False)
        model.output.weight.data.add_(1)
        loss = compute_loss(model, batch)
        loss.backward()
        model.output.weight.data.sub_(1)
        model.embed.requires_grad_(True)
        return loss

    model = guard.model(net())
    before = model.output.weight.detach().clone()
    step(model, BAD_LOSS)
    assert "cause" in guard.incidents[0].details and model.embed.weight.requires_grad
    assert torch.allclose(model.output.weight, before, atol=1e-6)


class Slotted:
    __slots__ = ("calls",)


STEPS = 0


def next_step():
    global STEPS
    STEPS += 1
    return STEPS


class Remembers(torch.nn.Module):
    """Its output depends on all kinds of state that each pass changes."""

    passes = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.zeros((), dtype=torch.long))
        self.bank, self.queue, self.total = torch.zeros(8), collections.deque(maxlen=3), 0.0
        self.draws, self.slotted, self.pending = torch.Generator().manual_seed(0), Slotted(), []
        self.slotted.calls, self.state = 0, {"flip": False}

    def forward(self, x):
        type(self).passes += 1
        self.slotted.calls += 1
        self.step += 1
        self.state["flip"] = not self.state["flip"]
        self.pending.append(len(x))
        flushed = sum(self.pending) if len(self.pending) == 3 else 0
        if flushed:
            self.pending.clear()
        counts = self.passes + self.slotted.calls + self.step + next_step() + self.state["flip"]
        noise = torch.randn(8, generator=self.draws)
        result = x + 0.01 * (counts + flushed + self.total + noise + self.bank + sum(self.queue))
        mean = x.detach().mean((0, 1))
        self.bank.lerp_(mean, 0.5), self.queue.append(mean)
        self.total += float(mean[0])
        return result


def remembering(data, guard):
    global STEPS
    STEPS = Remembers.passes = 0
    model, optimizer = train(data, guard, net(middle=Remembers()))
    return state(model, optimizer), model.middle.bank, model.middle.total, STEPS


@pytest.mark.parametrize("fault", ["nan-loss", "exception"])
@pytest.mark.parametrize("place", [1, 2, 5])
def test_the_run_that_trains_starts_from_the_state_that_the_first_found(guard, fault, place):
    data, without = batches(7), batches(7)
    data[place] = with_fault(data[place], fault)
    without[place] = tuple(part[[0, 2, 3]] for part in without[place])
    assert same(remembering(data, guard), remembering(without, None))
    assert guard.summary().lost == 1


@pytest.mark.skips
@pytest.mark.parametrize("place", [0, 2, 5])
def test_a_skipped_batch_leaves_no_nan_in_a_bank_or_a_sum(guard, place):
    data = batches(7)
    data[place] = BAD_LOSS
    _, bank, total, steps = remembering(data, guard)
    assert bank.isfinite().all() and total == total and steps == 7 and guard.summary().lost == 4


class Meter:
    def __init__(self, in_place):
        self.in_place, self.sum, self.count = in_place, torch.zeros(()), torch.zeros((), dtype=int)

    def add(self, value):
        if self.in_place:
            self.sum += value
            self.count += 1
        else:
            self.sum, self.count = self.sum + value, self.count + 1


@pytest.mark.skips
@pytest.mark.parametrize("steps_inside", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_sum_that_took_in_a_nan_goes_back_with_its_count(guard, in_place, steps_inside):
    model, meter = guard.model(net()), Meter(in_place)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))
    bank, log = {"features": [], "labels": []}, {"steps": [], "losses": [], "sum": 0.0}

    def update(loss):
        optimizer.zero_grad(), loss.backward(), optimizer.step()

    @guard.loss
    def step(model, batch, number):
        loss = compute_loss(model, batch)
        meter.add(loss.detach())
        bank["features"].append(loss.detach()[None]), bank["labels"].append(number)
        log["steps"].append(number), log["losses"].append(loss.item())
        log["sum"] += loss.item()
        return update(loss) if steps_inside else loss

    for number, batch in enumerate([*batches(5), BAD_LOSS, *batches(1)]):
        loss = step(model, batch, number)
        steps_inside or update(loss)
    good = [*log["losses"][:5], log["losses"][6]]
    assert [float(meter.sum), log["sum"]] == pytest.approx([sum(good)] * 2) and meter.count == 6
    assert bank["labels"] == [0, 1, 2, 3, 4, 6] and torch.cat(bank["features"]).tolist() == good
    assert log["steps"] == list(range(7)) and guard.summary().lost == 4


@pytest.mark.skips
def test_a_carried_state_goes_back_before_the_next_call_and_a_mean_at_once(guard):
    kept = {"state": torch.zeros(4, 1), "mean": torch.zeros(7)}

    @guard.loss
    def loss(model, batch):
        result = compute_loss(model, batch) + kept["state"].sum()
        kept.update({name: value + result.detach() for name, value in kept.items()})
        return result

    model = guard.model(net())
    loss(model, batch_of()), loss(model, BAD_LOSS)
    assert kept["mean"].isfinite().all() and kept["state"].isnan().all()
    assert loss(model, batch_of()) > 0 and kept["state"].isfinite().all()


class Average:
    def __init__(self):
        self.sum, self.count = 0.0, 0


@pytest.mark.parametrize("is_filled", [False, True])
@pytest.mark.parametrize("speakers", ["aaaaaaaaa", "abcdefghi", "abcdefghe"])
@pytest.mark.parametrize("bad", [0, 8])
def test_a_meter_for_each_speaker_holds_only_the_run_that_trains(guard, bad, speakers, is_filled):
    meters = collections.defaultdict(Average, {name: Average() for name in speakers * is_filled})

    @guard.loss
    def loss(model, batch, speaker):
        result = compute_loss(model, batch)
        meters[speaker].sum += result.item()
        meters[speaker].count += len(batch[0])
        return result

    model, data = guard.model(net()), batches(9)
    data[bad] = with_fault(data[bad], "nan-loss")
    total = sum(loss(model, batch, name).item() for batch, name in zip(data, speakers))
    assert sum(each.count for each in meters.values()) == 35
    assert sum(each.sum for each in meters.values()) == pytest.approx(total)


def test_a_trial_writes_to_no_log_and_no_progress_bar(guard, caplog, capsys):
    bar = pytest.importorskip("tqdm").tqdm(file=io.StringIO())

    def loss(model, batch):
        print("printed"), logging.getLogger("mine").warning("logged"), bar.update()
        return compute_loss(model, batch)

    train([batch_of(), BAD_LOSS], guard, loss=loss)
    # The run that is repaired is a real one, as its first was.
    assert capsys.readouterr().out.count("printed") == caplog.text.count(" logged") == bar.n == 3


def test_saving_what_a_function_changes_keeps_no_activation_through_the_next_call(guard):
    class Keeps(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.attention = x * 1
            alive.append(sum(each() is not None for each in earlier))
            earlier.append(weakref.ref(self.attention))
            return x

    alive, earlier = Calls(), Calls()
    with collector_off():
        train(batches(9), guard, net(middle=Keeps()))
    assert alive == [0] * 9


class TimeUp(Exception):
    pass


@pytest.mark.parametrize("at", [2, 3, 4, 5])
def test_what_a_signal_handler_raises_is_never_swallowed(guard, at):
    def stop(*_):
        raise TimeUp

    def loss(model, batch):
        calls.append(None)
        if len(calls) == at:
            signal.raise_signal(signal.SIGUSR1)
        return compute_loss(model, batch)

    calls, earlier = Calls(), signal.signal(signal.SIGUSR1, stop)
    try:
        with pytest.raises(TimeUp):
            train([batch_of(), BAD_LOSS], guard, loss=loss)
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_a_hook_that_is_registered_in_the_bad_step_is_there_once(guard):
    def loss(model, batch):
        steps[0] += 1
        if steps[0] == 3:
            model.embed.weight.register_hook(fired.append)
        return compute_loss(model, batch)

    steps, fired = [0], Calls()
    train([*batches(2), BAD_LOSS, batch_of()], guard, loss=loss)
    assert len(fired) == 2 and steps == [4]


@pytest.mark.parametrize("kind", ["buffer", "parameter", "minimum"])
@pytest.mark.parametrize("every", [1, 3, 21])
def test_a_codebook_that_begins_to_move_late_takes_in_no_nan(guard, kind, every):
    class Codebook(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, start = 0, torch.full((8,), float("inf") if kind == "minimum" else 0.0)
            if kind == "parameter":
                self.codes = torch.nn.Parameter(start, requires_grad=False)
            else:
                self.register_buffer("codes", start)

        def forward(self, x):
            self.steps += 1
            if self.steps > 3 and self.steps % every == 0:
                seen, codes = x.detach().mean((0, 1)), self.codes.data
                codes.copy_(codes.minimum(seen - self.steps) if kind == "minimum" else codes + seen)
            return x

    model, _ = train([*batches(20), BAD_LOSS, batch_of()], guard, net(middle=Codebook()))
    assert model.middle.codes.isfinite().all() and guard.summary().lost == 1


def test_a_statistic_that_the_loop_keeps_of_the_result_is_that_of_the_other_rows(guard):
    @guard.loss
    def loss(model, batch):
        return {"loss": compute_loss(model, batch), "level": batch[0].mean(1)}

    level = loss(guard.model(net()), BAD_LOSS)["level"]
    assert len(level) == 4 and torch.allclose(level.mean(0), BAD_LOSS[0][[0, 2, 3]].mean((0, 1)))


class Archive(torch.utils.data.Dataset):
    """It opens its file on first use, as one of HDF5 or Kaldi's does."""

    def __init__(self, path):
        self.path, self.file, self.draws = path, None, random.Random(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.file = self.file or open(self.path)  # noqa: SIM115
        self.draws.random()
        return {"id": f"u{index}", "x": BAD_LOSS[0][index], "y": BAD_LOSS[2][index]}


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_items_again_leaves_the_dataset_as_it_was(guard, tmp_path, workers):
    def loss(model, batch):
        lengths = torch.full((len(batch["x"]),), 24)
        return compute_loss(model, (batch["x"], lengths, batch["y"], lengths // 8))

    (tmp_path / "archive").touch()
    guarded, plain = Archive(tmp_path / "archive"), Archive(tmp_path / "archive")
    train(torch.utils.data.DataLoader(guarded, 4, num_workers=workers), guard, loss=loss)
    list(torch.utils.data.DataLoader(plain, 4, num_workers=workers))
    assert seen(guard) == [("non-finite-loss", "dropped", "u1")]
    assert (guarded.file is None) == bool(
        workers
    ) and guarded.draws.random() == plain.draws.random()


@pytest.mark.skipif(VERSION < (2, 4), reason="needs torch.compile")
def test_one_graph_around_the_guarded_function_runs_and_warns(guard):
    def loss(model, x):
        return model(x).square().mean()

    model, x = guard.model(torch.nn.Linear(2, 2)), torch.ones(3, 2)
    with pytest.warns(UserWarning, match="fullgraph=True"):
        compiled = torch.compile(guard.loss(loss), fullgraph=True, backend="eager")(model, x)
    assert same(compiled.detach(), loss(model, x).detach())


def test_objects_that_raise_when_they_are_looked_into_are_left_alone(guard):
    class Sizeless(dict):
        def __len__(self):
            raise NotImplementedError

    class Closed(torch.nn.Module):
        def named_children(self):
            raise NotImplementedError

    odd = [Sizeless(a=1), Closed(), weakref.proxy(Calls()), list[int]]

    def loss(model, batch):
        return compute_loss(model, batch) * len(odd)

    train([batch_of(), BAD_LOSS], guard, loss=loss)
    assert guard.summary().lost == 1


def test_a_counter_on_the_decorated_function_counts_no_trial(guard):
    @guard.loss
    def loss(model, batch):
        loss.calls += 1
        return compute_loss(model, batch)

    loss.calls, model = 0, guard.model(net())
    for batch in guard.loader([batch_of(), BAD_LOSS, batch_of()]):
        loss(model, batch).backward()
    assert loss.calls == 3 and len(guard.incidents) == 1


def test_a_meter_counts_only_the_last_run_of_a_first_batch_with_two_faults(guard):
    meter = {"rows": 0, "loss": 0.0}

    def loss(model, batch):
        if (batch[0][:, 0, 0] == 7).any():
            raise KeyError("ß")
        value = compute_loss(model, batch)
        meter.update(rows=meter["rows"] + len(batch[0]), loss=meter["loss"] + value.item())
        return value

    batch = with_fault(batch_of(), "nan-loss", 1)
    batch[0][3, 0, 0] = 7
    train([batch], guard, loss=loss)
    assert meter["rows"] == 2 and meter["loss"] > 0 and guard.summary().lost == 2


class Caching(torch.nn.Module):
    """As VITS, it runs its generator in the first of two turns, and keeps that for the second."""

    def __init__(self, bad_turn):
        super().__init__()
        self.generator, self.cache, self.bad_turn = net(norm=False), None, bad_turn

    def forward(self, batch, turn):
        inputs, reuses = batch[0], self.cache is not None
        if (inputs[:, 1, 0] == MARKS["exception"]).any():
            raise KeyError("no such speaker")
        outputs = self.cache if reuses else (self.generator(inputs),)
        self.cache = None if reuses else outputs
        is_bad = (inputs[:, 1, 0] == MARKS["nan-loss"]) & (turn == self.bad_turn)
        scores = outputs[0] if turn else outputs[0].detach() * self.generator.output.bias
        return (scores.mean((1, 2)) / (~is_bad).to(scores)).mean()


def two_turns(guard, model, data):
    loss = guard.loss(lambda model, batch, turn: model(batch, turn))
    for batch in guard.loader(data):
        for turn in (0, 1):
            loss(guard.model(model), batch, turn).backward()
        assert model.cache is None


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("bad_turn", [0, 1])
def test_no_row_is_dropped_from_one_of_two_calls_that_share_a_cache(guard, bad_turn, at):
    two_turns(guard, Caching(bad_turn), [*batches(at), BAD_LOSS, *batches(2)])
    assert [each[:2] for each in seen(guard)] == [("non-finite-loss", "skipped")]


def test_an_error_beside_such_a_cache_is_raised_with_that_reason(guard):
    with pytest.raises(KeyError):
        two_turns(guard, Caching(0), [batch_of(), with_fault(batch_of(), "exception")])
    message = guard.incidents[0].message
    assert "caches its outputs" in message and "overrides" not in message


@pytest.mark.parametrize("kind", ["list", "sum"])
def test_what_a_failed_run_has_collected_and_not_cleared_is_in_no_loss(guard, kind):
    def loss(model, batch):
        hidden = model(batch[0]).square().mean()
        if kind == "list":
            model.terms.append(hidden)
        else:
            model.balance = model.balance + hidden
        total = compute_loss(model, batch) + sum(model.terms) + model.balance
        model.terms.clear()
        model.balance = 0.0
        return total

    def run(guard, fifth):
        model = net(norm=False)
        model.terms, model.balance = [], 0.0
        return state(train([*batches(4), fifth, *batches(2)], guard, model, loss=loss)[0])

    rest = tuple(part[[0, 2, 3]] for part in batch_of())
    assert same(run(guard, with_fault(batch_of(), "exception")), run(None, rest))


@pytest.mark.parametrize("wrap", [lambda scores: {0: scores}, lambda scores: (scores, 1)])
def test_outputs_that_are_left_in_a_container_keep_their_rows(guard, wrap):
    def loss(model, batch):
        model.last = wrap(model(batch[0]).detach())
        return compute_loss(model, batch)

    model, _ = train([*batches(4), BAD_LOSS], guard, net(norm=False), loss=loss)
    assert guard.summary().lost == 1 and len(model.last[0]) == 4
