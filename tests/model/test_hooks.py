import contextlib

import pytest
import torch
import torchaudio
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from trainguard import Guard, GuardError

from ..helpers import (
    DEVICE,
    TORCH_2,
    batch_of,
    needs_torch_2,
    on_cpu,
    same,
    seed,
    seen,
    state,
    train,
)


@pytest.fixture(autouse=True)
def made_on_the_device():
    with torch.device(DEVICE) if DEVICE != "cpu" else contextlib.nullcontext():
        yield


BATCH = batch_of()


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def test_the_original_crash_is_named_before_the_module_runs(guard):
    model = Holder(nn.MultiheadAttention(512, 8))
    key, mask = torch.zeros(74, 36, 512), torch.zeros(36, 74, dtype=torch.bool)
    arguments = torch.zeros(32, 37, 512), key, key, mask
    with pytest.raises((AssertionError, RuntimeError)):
        model(*arguments)
    loss = guard.loss(lambda batch: guard.model(model)(*arguments))
    with pytest.raises(GuardError) as caught:
        loss(BATCH)
    assert str(caught.value).startswith(
        "step 1: in module inner (MultiheadAttention), query (32, 37, 512) has batch size 37 but "
        "key (74, 36, 512) has 36 (batch_first=False, key_padding_mask (36, 74)). The batch holds "
        "batch 1 row 0, "
    )
    incident = caught.value.incident
    assert (incident.code, incident.module, len(incident.ids)) == ("shape-mismatch", "inner", 4)
    assert guard.incidents == [incident]


sizes = st.sampled_from([3, 3, 3, 3, 3, 3, 3, 4])


@settings(max_examples=300)
@given(
    st.booleans(),
    st.booleans(),
    st.lists(sizes, min_size=9, max_size=9),
    st.sampled_from([0, 2, 3]),
)
def test_the_verdict_on_attention_agrees_with_torchs(batch_first, padded, n, mask_rank):
    def sequence(rows, frames):
        return torch.zeros((rows, frames, 4) if batch_first else (frames, rows, 4))

    query, key, value = sequence(n[0], 2), sequence(n[1], n[2] + 2), sequence(n[3], n[4] + 2)
    padding = torch.zeros(n[5], n[6] + 2, dtype=torch.bool) if padded else None
    plane = (
        torch.zeros((2 * n[7], 2, n[8] + 2)[-mask_rank:], dtype=torch.bool) if mask_rank else None
    )
    model = nn.MultiheadAttention(4, 2, batch_first=batch_first)
    try:
        model(query, key, value, padding, True, plane)
        valid = True
    except (AssertionError, RuntimeError):
        valid = False
    with Guard("log") as guard:
        try:
            guard.model(model)(query, key, value, padding, True, plane)
        except (AssertionError, RuntimeError):
            assert not valid
    assert valid == (guard.incidents == [])


@needs_torch_2
def test_keyword_and_unbatched_calls(guard):
    model, x = guard.model(nn.MultiheadAttention(4, 2)), torch.zeros(5, 4)
    model(query=x, key=x, value=x, key_padding_mask=torch.zeros(5), attn_mask=torch.zeros(2, 5, 5))
    with pytest.raises(
        GuardError, match=r"key_padding_mask is \(6,\), but key \(5, 4\) needs \(5,\)"
    ):
        model(x, x, x, key_padding_mask=torch.zeros(6))


class Custom(nn.Module):
    def forward(self, x, src_key_padding_mask=None):
        return x


@pytest.mark.parametrize(
    ("inputs", "mask", "valid"),
    [
        ((36, 74, 8), (36, 74), True),
        ((74, 36, 8), (36, 74), True),
        ((74, 36, 8), (36, 37), True),  # zipformer: a downsampled mask
        ((74, 36, 8), (36, 90), True),  # Emformer: the mask also covers memory
        ((74, 36, 8), (1, 74), True),
        ((4, 36, 74, 74), (36, 74), True),
        ((144, 74, 74), (36, 74), True),
        ((74, 36, 8), (37, 74), False),
        ((36, 74, 8), (18, 74), False),
    ],
)
def test_custom_modules_are_checked_on_the_batch_axis_alone(make_guard, inputs, mask, valid):
    guard = make_guard("log")
    guard.model(Holder(Custom()))(torch.zeros(inputs), torch.zeros(mask))
    assert seen(guard) == ([] if valid else [("shape-mismatch", "logged")])


UNEVEN = [batch_of(0, (26, 20, 16)), batch_of(1, (18, 9))]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchaudio.models.Emformer(
            6, 2, 8, 2, 4, right_context_length=2, max_memory_size=3
        ),
        lambda: torchaudio.models.Conformer(6, 2, 8, 2, 3),
    ],
)
def test_real_encoders_train_bit_identically_in_strict_mode(make_guard, make):
    def loss(model, batch):
        context = 2 if hasattr(model, "emformer_layers") else 0
        return model(batch[0].to(DEVICE), batch[1].to(DEVICE) - context)[0].square().mean()

    def run(guard):
        seed(0)
        return state(*train(UNEVEN, guard, make(), loss=loss))

    assert same(run(make_guard("strict")), run(None))


@pytest.mark.parametrize("guarded_loss", [True, False])
@on_cpu
def test_the_encoders_fast_path_stays_on_in_evaluation(make_guard, guarded_loss):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=True)
    x, mask = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])

    @torch.no_grad()
    def evaluate():
        return model.eval()(x, None, mask)

    expected, guard = evaluate(), make_guard("strict")
    assert not expected[1, 3:].any()
    guard.model(model.train())
    assert same((guard.loss(evaluate) if guarded_loss else evaluate)(), expected)

    def train_wrongly():
        return model.train().layers[0](x, torch.zeros(4, 4), mask)

    model.train()(x, None, mask)
    if TORCH_2:
        with pytest.raises(GuardError, match=r"layers\.0\.self_attn"):
            (guard.loss(train_wrongly) if guarded_loss else train_wrongly)()


class Branch(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        return self.change(x)


class Residual(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.layers = nn.ModuleList(
            [nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 4)), Branch(change)]
        )

    def forward(self, x, lengths):
        for layer in self.layers:
            x = x + layer(x)
        return x, lengths


SHAPES = {"inner.layers.*": "T B D -> T B D", "inner": "T B 4, B -> ... B _, B"}
X, LENGTHS = torch.zeros(7, 2, 4).to(DEVICE), torch.tensor([7, 5]).to(DEVICE)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x[:1], r"output 1 is \(1, 2, 4\), but T is 1 here and 7 in x"),
        (lambda x: x[None], r"output 1 is \(1, 7, 2, 4\), but T B D has 3 axes, not 4"),
    ],
)
def test_declared_shapes_catch_what_broadcasting_hides(guard, change, words):
    model = Holder(Residual(change))
    model(X, LENGTHS)
    with pytest.raises(GuardError, match=rf"in module inner\.layers\.1 \(Branch\), {words}"):
        guard.model(model, shapes=SHAPES)(X, LENGTHS)


def test_names_bind_within_one_call(guard):
    model = guard.model(Holder(Residual(lambda x: x)), shapes=SHAPES)
    model(X, LENGTHS), model(torch.zeros(3, 1, 4), LENGTHS[:1])
    with pytest.raises(GuardError, match=r"lengths is \(1,\), but B is 1 here and 2 in x"):
        model(X, LENGTHS[:1])
    with pytest.raises(GuardError, match="axis 2 should be 4, not 3"):
        model(X[..., :3], LENGTHS)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"inner.layer.*": "B -> B"}, r"matches no module.*'inner\.layers"),
        ({"inner": "B T"}, "exactly one ->"),
        ({"inner": "B, -> B"}, "needs an axis"),
        ({"inner": "(B T) -> B"}, r"'\(B' is not an axis"),
        ({"inner": "->"}, "declare nothing"),
    ],
)
@on_cpu
def test_a_bad_declaration_is_an_error_at_once(guard, shapes, words):
    with pytest.raises(GuardError, match=words):
        guard.model(Holder(Residual(abs)), shapes=shapes)
