"""The promises that span all four guards. Promise 4 is in distributed/."""

import copy
import gc
import io
import logging
import pickle
import sys
import weakref

import pytest
import torch
import torchaudio
from torch import nn

from trainguard import Guard, GuardError, Limits
from trainguard.compat.optimizers import grad_scaler_class

from .helpers import (
    DEVICE,
    NAN,
    batch_of,
    batches,
    compute_loss,
    finite,
    needs_torch_2,
    net,
    on_cpu,
    random_states,
    run_python,
    same,
    seen,
    state,
    train,
    with_fault,
)

WHOLE_BATCH = ["nan-loss", "nan-grad", "all-nan", "all-unalignable", "bad-shape"]


@pytest.mark.parametrize("mode", ["repair", "skip", "log", "strict", "off"])
@pytest.mark.parametrize("sync", [True, False])
def test_1_clean_runs_are_bit_identical(make_guard, tmp_path, mode, sync):
    expected = state(*train(batches(6), accumulate=2)), random_states()
    guard = make_guard(mode, sync=sync, run_dir=tmp_path)
    assert same((state(*train(batches(6), guard, accumulate=2)), random_states()), expected)
    assert guard.incidents == []


def test_1_a_clean_batch_is_the_same_object(guard):
    data, given = batches(), []
    train(data, guard, loss=lambda model, batch: given.append(batch) or compute_loss(model, batch))
    assert len(given) == 4 and all(a is b for a, b in zip(given, data))


@pytest.mark.parametrize("fault", ["nan-input", "unalignable", "nan-loss", "nan-grad", "huge"])
def test_2_unguarded_these_faults_poison_the_model(fault):
    assert not finite(train([with_fault(batch_of(), fault)])[0])


@pytest.mark.parametrize("mode", ["repair", "skip"])
@pytest.mark.parametrize("fault", WHOLE_BATCH)
@pytest.mark.skips
def test_2_a_skipped_step_leaves_no_trace(make_guard, mode, fault):
    guard = make_guard(mode)
    actual = state(*train([*batches(2), with_fault(batch_of(), fault)], guard))
    assert same(actual, state(*train(batches(2))))
    assert (guard.summary().steps, len(guard.incidents)) == (3, 1)


@pytest.mark.parametrize("fault", [*WHOLE_BATCH, "nan-input", "unalignable", "bad-token", "huge"])
def test_2_strict_raises_before_any_weight_changes(make_guard, fault):
    expected, model = state(train(batches(2))[0]), net()
    with pytest.raises(GuardError, match=r"^step 3: ") as caught:
        train([*batches(2), with_fault(batch_of(), fault)], make_guard("strict"), model)
    assert same(state(model), expected)
    assert pickle.loads(pickle.dumps(caught.value)).incident.action == "raised"


def test_3_only_the_bad_row_is_lost(guard):
    expected = state(*train([tuple(part[[0, 2, 3]] for part in batch_of())]))
    assert same(state(*train([with_fault(batch_of(), "nan-input")], guard)), expected)
    assert seen(guard) == [("non-finite-input", "dropped", "batch 1 row 1")]
    assert (guard.summary().seen, guard.summary().lost) == (4, 1)


def test_3_rows_keep_their_names_after_a_repair(guard):
    batch = with_fault(with_fault(batch_of(), "nan-input", 1), "unalignable", 3)
    train([batch_of(), batch], guard)
    assert [ids for _, _, *ids in seen(guard)] == [["batch 2 row 1"], ["batch 2 row 3"]]


@pytest.mark.parametrize("sync", [True, False])
def test_5_nan_weights_end_the_run(make_guard, sync):
    guard = make_guard(sync=sync)
    model, optimizer = train(batches(1), guard)
    model.embed.weight.data[0] = NAN
    with pytest.raises(
        GuardError, match=r"25 batches in a row.*cause is non-finite-loss"
    ) as caught:
        train(batches(40), guard, model, optimizer)
    assert caught.value.incident.code == "budget"
    assert caught.value.incident.step in (26, 27)


@on_cpu
def test_5_one_good_batch_ends_a_streak(guard):
    bad = [with_fault(batch_of(), "all-nan")] * 24
    assert len(list(guard.loader([*bad, batch_of(), *bad]))) == 1


@on_cpu
def test_5_a_fifth_of_the_utterances(make_guard):
    quarter = with_fault(batch_of(), "nan-input")
    guard = make_guard()
    with pytest.raises(GuardError, match=r"step 250: 250 of the last 1000 .* non-finite-input"):
        list(guard.loader([quarter] * 300))
    assert len(list(make_guard().loader([quarter, quarter, batch_of()] * 500))) == 1500


@on_cpu
def test_5_the_window_forgets_good_times(make_guard):
    data = [batch_of()] * 1000 + [with_fault(batch_of(), "nan-input")] * 30
    with pytest.raises(GuardError, match="step 1021: 21 of the last 100"):
        list(make_guard(limits=Limits(budget_window=100)).loader(data))


@on_cpu
def test_5_repairs_that_lose_nothing_do_not_count(guard):
    batch = batch_of()
    batch[0][3, -1] = NAN
    assert len(list(guard.loader([batch] * 300))) == 300
    assert guard.summary().counts == {"non-finite-input": {"repaired": 300}}


@on_cpu
def test_5_the_budget_survives_a_checkpoint(make_guard):
    bad = [with_fault(batch_of(), "all-nan")] * 20
    first, second, file = make_guard(), make_guard(), io.BytesIO()
    list(first.loader(bad))
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert second.summary() == first.summary()
    with pytest.raises(GuardError, match="step 25: 25 batches"):
        list(second.loader(bad))


def conformer():
    torch.manual_seed(0)
    inputs = torch.randn(2, 9, 8).to(DEVICE), torch.tensor([9, 7]).to(DEVICE)
    return torchaudio.models.Conformer(8, 2, 8, 1, 3).to(DEVICE), inputs


def hooks_of(model):
    return sum(len(m._forward_pre_hooks) + len(m._forward_hooks) for m in model.modules())


@pytest.mark.parametrize("mode", ["repair", "log", "strict"])
def test_6_the_model_stays_the_users(make_guard, mode):
    guard, (model, inputs) = make_guard(mode), conformer()
    keys = list(model.state_dict())
    assert guard.model(model, shapes={"": "B T D, B -> B T D, B"}) is model
    guard.loss(lambda: model(*inputs)[0].sum())().backward()
    assert list(model.state_dict()) == keys and hooks_of(model) == 0
    torch.save(model, io.BytesIO())
    expected = model.eval()(*inputs)
    assert same(copy.deepcopy(model)(*inputs), expected)
    assert torch.allclose(torch.jit.script(model)(*inputs)[0], expected[0], atol=1e-6)


@needs_torch_2
def test_6_export_works(guard):
    model, _ = train(batches(1), guard)
    x = batch_of()[0].to(DEVICE)
    assert torch.allclose(torch.export.export(model.eval(), (x,)).module()(x), model(x))


@on_cpu
def test_6_a_copy_is_not_guarded_even_with_no_guarded_loss(guard):
    model, _ = conformer()
    model.register_forward_pre_hook(print)
    guard.model(model)
    assert hooks_of(model) > 1
    assert hooks_of(copy.deepcopy(model)) == hooks_of(pickle.loads(pickle.dumps(model))) == 1


@needs_torch_2
def test_6_script_and_compile_work_even_with_no_guarded_loss(guard):
    model, inputs = conformer()
    expected = model.eval()(*inputs)[0]
    assert torch.allclose(torch.jit.script(guard.model(model))(*inputs)[0], expected, atol=1e-6)
    assert (
        torch.compile(guard.model(net()), backend="eager", fullgraph=True)(batch_of()[0])
        .isfinite()
        .all()
    )


def close_after_a_step():
    def patchable():
        return torch.ctc_loss, torch.autograd.backward, grad_scaler_class().step

    def loss(model, batch):
        during.extend(patchable())
        return compute_loss(model, batch)

    model, before, during = net(), patchable(), []
    optimizer, later = (torch.optim.SGD(model.parameters(), 0.1) for _ in range(2))
    with Guard() as guard:
        train(batches(1), guard, model, optimizer, loss)
        assert all(then is not now for then, now in zip(before, during))
        assert "step" in vars(optimizer)
    later.step()
    assert hooks_of(model) == 0 and not model._load_state_dict_post_hooks
    assert all(then is now for then, now in zip(before, patchable()))
    assert "step" not in vars(optimizer) and "step" not in vars(later)


@on_cpu
def test_6_close_removes_everything():
    # Patches are shared, so a guard that another test has left open would keep them.
    done = run_python("-c", "import tests.test_promises as t; t.close_after_a_step()")
    assert done.returncode == 0, done.stderr


def test_6_the_guard_keeps_no_model_alive(guard):
    model, optimizer = train(batches(1), guard)
    references = [weakref.ref(each) for each in (model, optimizer, model.norm.running_var)]
    del model, optimizer
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.trouble
def test_7_a_failing_callback_costs_one_warning(make_guard, caplog):
    guard = make_guard(on_incident=lambda incident: 1 / 0)
    assert finite(train([with_fault(batch_of(), "nan-input")] * 3, guard)[0])
    assert caplog.text.count("could not call on_incident: ZeroDivisionError") == 1


@pytest.mark.trouble
@pytest.mark.parametrize("trouble", ["full disk", "not a folder"])
def test_7_a_broken_run_folder_costs_warnings(make_guard, tmp_path, caplog, trouble):
    (tmp_path / "dumps").write_text("in the way")
    (tmp_path / "incidents-rank0.jsonl").symlink_to("/dev/full")
    guard = make_guard(run_dir=tmp_path if trouble == "full disk" else tmp_path / "dumps")
    assert finite(train([with_fault(batch_of(), "nan-loss")] * 3, guard)[0])
    assert len(guard.incidents) == 3
    assert caplog.text.count("could not write the journal") == 1
    assert caplog.text.count("could not save a batch") == 1


def test_each_part_works_alone(make_guard):
    model = net(norm=False)
    train([with_fault(batch_of(), "nan-loss")], model=model, loss=make_guard().loss(compute_loss))
    train(make_guard().loader([with_fault(batch_of(), "nan-input")]), model=model)
    optimizer = make_guard().optimizer(torch.optim.Adam(model.parameters()))
    train([with_fault(batch_of(), "unalignable")], model=model, optimizer=optimizer)
    assert finite(model)


@on_cpu
def test_memory_stays_flat_over_25_000_steps_with_an_incident_in_each(make_guard, caplog):
    caplog.set_level(logging.ERROR, "trainguard")
    guard, model = make_guard(), nn.Linear(1, 1, bias=False)
    optimizer = guard.optimizer(torch.optim.SGD(guard.model(model).parameters(), 0.0))
    loss = guard.loss(lambda batch: model.weight.sum())
    silence = torch.zeros(1, 4), torch.tensor([4]), torch.ones(1, 1).long(), torch.tensor([1])
    blocks = {}
    for step, batch in enumerate(guard.loader(silence for _ in range(25_000)), 1):
        value = loss(batch)
        # The backward pass is torch's own, and most of the time this test takes.
        if step % 20 == 0:
            value.backward()
            optimizer.step()
        # All that the guard remembers is full by the first of these.
        if step in (8_000, 25_000):
            gc.collect()
            blocks[step] = sys.getallocatedblocks()
    assert guard.summary().counts == {"constant-input": {"logged": 25_000}}
    assert len(guard.incidents) == 1000
    assert blocks[25_000] - blocks[8_000] < 800


@on_cpu
def test_import_loads_nothing_optional():
    optional = "lhotse torchaudio k2 click rich jinja2 matplotlib onnx lightning transformers"
    script = (
        "import sys, torch; before = set(sys.modules); import trainguard; trainguard.Guard();"
        f"print(sorted((set(sys.modules) - before) & {{*{optional.split()}, 'torch._dynamo'}}))"
    )
    assert run_python("-c", script).stdout == "[]\n"
