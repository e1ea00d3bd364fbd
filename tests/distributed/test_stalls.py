"""Which rank the others wait for, with real gloo processes on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from ..helpers import ROOT
from ..tools.commands import command
from .stalls import NO_STALLS
from .test_ranks import free_port, results_of

pytestmark = pytest.mark.xdist_group("stalls")


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return results_of("stalls.many", tmp_path_factory.mktemp("stalls"), timeout=200)


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("loading", "is waiting for its loader at step 2, awaiting item 2, at "),
        ("loss", "is in the loss function at step 3, with batch 3 row 0"),
        ("backward", "is in the backward pass at step 3, with batch 3 row 0"),
        ("fewer batches", "is outside the guarded code at step 3, at "),
        ("two groups", "is outside the guarded code at step 3, at "),
        ("frozen", "has stopped answering, and was last seen "),
    ],
)
def test_the_awaited_rank_is_named_once(both, what, words):
    (incident,) = both[0][what]
    assert (incident.code, incident.action, incident.details["rank"]) == ("stall", "logged", 1)
    assert f"The others wait for rank 1, which {words}" in incident.message
    if what != "frozen":
        assert both[1][what] == []
    if what in ("loading", "loss", "backward"):
        # That function polls a folder, so the innermost frame may be one of pathlib.
        assert any("wait_for_stall" in frame for frame in incident.details["stack"])


@pytest.mark.parametrize("what", NO_STALLS)
def test_slow_work_raises_no_alarm(both, what):
    assert both[0][what] == both[1][what] == []


def test_two_nodes_that_share_no_folder(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=1"]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    job = ["-m", "tests.distributed.ranks", "stalls.two_nodes", tmp_path]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    nodes = [
        subprocess.Popen([*launcher, f"--node_rank={node}", *job], cwd=ROOT, env=environment)
        for node in range(2)
    ]
    try:
        deadline = time.monotonic() + 120
        while not (tmp_path / "stalled").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        for node in nodes:
            node.send_signal(signal.SIGTERM)
        for node in nodes:
            node.wait(60)
    folders = [tmp_path / "node0", tmp_path / "node1"]
    for rank, doing in enumerate(["in the loss function", "waiting for its loader"]):
        journal = (folders[rank] / f"incidents-rank{rank}.jsonl").read_text()
        assert f"Rank {rank} is {doing}" in journal and f"only {rank} can be seen" in journal
    output = " ".join(command("report", *folders, "--html", tmp_path / "page.html").output.split())
    assert "2 incidents on 2 ranks" in output and "Rank 1 was furthest behind" in output
    page = (tmp_path / "page.html").read_text()
    assert "in the loss function at step 3" in page and "awaiting item 2" in page
