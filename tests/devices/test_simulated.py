"""The simulated device must show the faults that the other tests count on it to show."""

import threading

import pytest
import torch

from ..helpers import on_sim

pytestmark = on_sim


@pytest.mark.parametrize("other", ["cpu", "sim:1"])
@pytest.mark.parametrize("op", [torch.add, torch.dot, lambda *both: torch.cat(both)])
def test_devices_do_not_mix(op, other):
    with pytest.raises(RuntimeError, match="device"):
        op(torch.ones(2, device="sim"), torch.ones(2, device=other))


def test_backward_runs_on_another_thread():
    threads, x = [], torch.ones(2, device="sim", requires_grad=True)
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert len(threads) == 1 and threads != [threading.get_ident()]


def test_a_non_blocking_copy_lands_late():
    copy = torch.ones(2, device="sim").to("cpu", non_blocking=True)
    event = torch.sim.current_stream().record_event()
    assert not event.query() and copy.isnan().all()
    event.synchronize()
    assert event.query() and copy.tolist() == [1, 1]


def test_each_device_has_its_own_random_state():
    before = [torch.get_rng_state(), torch.sim.get_rng_state(0), torch.sim.get_rng_state(1)]
    torch.nn.functional.dropout(torch.ones(9, device="sim:1"))
    after = [torch.get_rng_state(), torch.sim.get_rng_state(0), torch.sim.get_rng_state(1)]
    assert list(map(torch.equal, before, after)) == [True, True, False]
