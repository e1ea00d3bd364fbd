"""A failed kernel is reported at the host's next wait, which is often the guard's."""

import pytest

from trainguard import GuardError, quarantined

from ..helpers import on_sim
from ..loops import guarded, moved, named, plain_loss, step

# A real one would leave the GPU unusable for the tests that follow.
pytestmark = on_sim


@pytest.fixture
def fail_kernel():
    from .. import simulated

    yield simulated.fail_kernel
    simulated.mend()


@pytest.mark.parametrize("arguments", [{}, {"sync": False}, {"overrides": {"exception": "repair"}}])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("when", ["before the loss", "after the loss", "in backward"])
def test_it_is_raised_unchanged_and_names_the_batch(
    make_guard, fail_kernel, tmp_path, when, fused, arguments
):
    guard = make_guard(run_dir=tmp_path, **arguments)
    model, optimizer = guarded(guard, fused=fused)

    @guard.loss
    def loss_of(model, batch, fails):
        if fails and when == "before the loss":
            fail_kernel()
        loss = plain_loss(model, batch)
        if fails and when == "after the loss":
            fail_kernel()
        if fails and when == "in backward":
            model.embed.weight.register_hook(lambda _: fail_kernel())
        return loss

    with pytest.raises(RuntimeError, match=r"^sim error: device-side assert triggered") as caught:
        for index, batch in enumerate(guard.loader([named(name) for name in "abc"])):
            step(optimizer, loss_of(model, batch, index == 1))
    guard.close()
    assert not isinstance(caught.value, GuardError) and quarantined(tmp_path) == set()
    if (when, arguments) == ("after the loss", {"sync": False}):
        # The guard does not wait, so the error surfaces in the user's own backward call.
        return
    (incident,), (note,) = guard.incidents, caught.value.__notes__
    assert (incident.code, incident.action) == ("exception", "raised")
    assert "CUDA_LAUNCH_BLOCKING" in note and {"b0", "b1"} < set(incident.details["candidates"])
    # Nothing waits for the last kernels of a step that does not read, until the next loss.
    late = when == "in backward" and (fused or arguments == {"sync": False})
    assert incident.ids in [("b0", "b1", "b2"), ("c0", "c1", "c2")][: 1 + late]
    assert ", ".join(incident.ids) in note


def test_it_is_not_taken_for_the_guards_own_trouble(guard, fail_kernel):
    on_device = [moved(named(name), "sim") for name in "ab"]
    model, optimizer = guarded(guard)
    with pytest.raises(RuntimeError, match=r"^sim error") as caught:
        for batch in guard.loader(on_device):
            step(optimizer, guard.loss(plain_loss)(model, batch))
            fail_kernel()
    assert "when the next batch was loaded. The batch holds a0" in caught.value.__notes__[0]


def test_it_surfaces_in_the_summary_and_close_does_not_raise_it_again(make_guard, fail_kernel):
    guard = make_guard(sync=False)
    model, optimizer = guarded(guard)
    step(optimizer, guard.loss(plain_loss)(model, named("a")))
    fail_kernel()
    with pytest.raises(RuntimeError, match=r"^sim error"):
        guard.summary()
    guard.close()
    assert guard.incidents[0].ids == ("a0", "a1", "a2")
