import socket

import pytest

from ..helpers import accelerated, needs_fsdp2, run_python

ON_CUDA = pytest.mark.on("cuda")


@pytest.mark.parametrize(
    "job",
    [
        pytest.param("reruns", marks=accelerated),
        pytest.param("reentrant_checkpoint", marks=accelerated),
        pytest.param("ddp", marks=ON_CUDA),
        pytest.param("offloaded_gradients", marks=[accelerated, needs_fsdp2]),
        pytest.param("fsdp2_with_offload", marks=[ON_CUDA, needs_fsdp2]),
    ],
)
def test_in_a_process_group_of_the_device(tmp_path, job):
    loopback = socket.if_nameindex()[0][1]
    finished = run_python(
        "-m", "tests.devices.one_rank", job, tmp_path, NCCL_SOCKET_IFNAME=loopback
    )
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert "trainguard could not" not in finished.stderr
