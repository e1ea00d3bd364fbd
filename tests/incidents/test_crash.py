"""Real signals, in child processes."""

import errno
import faulthandler
import json
import multiprocessing
import os
import resource
import signal
import sys

import pytest

from trainguard import Guard, Layout

from ..helpers import batch_of, run_python, seen

pytestmark = pytest.mark.timeout(90)


def train_until(folder, ending):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # This is how an earlier fit of Lightning's leaves the process.
    faulthandler.enable(sys.__stderr__), signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    guard = Guard(run_dir=folder, layout=Layout(inputs=0, ids=1))
    data = [
        (batch_of()[0][:2], [f"a-long-name-{n}" if n < 3 else "x", f"y{n}"]) for n in range(1, 6)
    ]

    @guard.loss
    def compute_loss(batch):
        if batch[1][0] == "x":
            ending()
        return batch[0].sum()

    for batch in guard.loader(data[:3]):
        compute_loss(batch)


def child(*arguments):
    process = multiprocessing.get_context("fork").Process(target=train_until, args=arguments)
    process.start()
    return process


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (signal.SIGSEGV, "Segmentation fault"),
        (signal.SIGABRT, "Aborted"),
        (signal.SIGKILL, "probably killed"),
        (signal.SIGTERM, "probably killed"),
    ],
)
def test_the_next_guard_names_the_batch_in_flight(make_guard, tmp_path, number, words):
    process = child(tmp_path, lambda: os.kill(os.getpid(), number))
    process.join()
    assert process.exitcode == -number

    guard = make_guard("strict", run_dir=tmp_path)
    assert not (tmp_path / "incidents-rank0.jsonl").exists()
    guard.loader([])
    (incident,) = guard.incidents
    assert (incident.code, incident.step, incident.ids) == ("crash", 3, ("x", "y3"))
    assert incident.message.startswith("step 3: an earlier process died at this step.")
    assert "held x, y3" in incident.message and words in incident.message
    if "traceback" in incident.details:
        assert "in compute_loss" in (tmp_path / incident.details["traceback"]).read_text()
    assert make_guard(run_dir=tmp_path).incidents == []


@pytest.mark.parametrize("ending", [lambda: None, lambda: sys.exit(3), lambda: 1 / 0])
def test_a_child_that_exits_is_no_crash(make_guard, tmp_path, ending):
    child(tmp_path, ending).join()
    assert make_guard(run_dir=tmp_path).incidents == [] and not list(tmp_path.glob("inflight*"))


def test_a_script_that_exits_without_close_is_no_crash(tmp_path):
    script = f"from tests.incidents.test_crash import *; train_until({str(tmp_path)!r}, print)"
    assert run_python("-c", script).returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["summary-rank0.json"]


def test_a_process_that_is_still_alive_is_no_crash(make_guard, tmp_path):
    arrived = multiprocessing.get_context("fork").Event()
    process = child(tmp_path, lambda: (arrived.set(), signal.pause()))
    try:
        assert arrived.wait(60)
        assert make_guard(run_dir=tmp_path).incidents == []
    finally:
        process.kill()
        process.join()
    assert seen(make_guard(run_dir=tmp_path)) == [("crash", "logged", "x", "y3")]


def test_another_guard_in_this_process_is_no_crash(make_guard, tmp_path):
    list(make_guard(run_dir=tmp_path).loader([batch_of()]))
    assert make_guard(run_dir=tmp_path).incidents == []


def test_a_version_1_record_of_a_rank_that_is_gone(make_guard, tmp_path):
    record = {"version": 1, "rank": 5, "step": 9, "ids": ["a"]}
    (tmp_path / "inflight-rank5-0a.json").write_text(json.dumps(record))
    (incident,) = make_guard(run_dir=tmp_path).incidents
    assert (incident.rank, incident.step, incident.ids) == (5, 9, ("a",))


def grow_until_killed(folder):
    kept = []
    for _ in Guard(run_dir=folder).loader([batch_of()] * 3):
        if len(kept) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        kept.append(b"x" * 2**26)


def test_the_memory_at_the_start_and_at_the_end_is_given(make_guard, tmp_path):
    process = multiprocessing.get_context("fork").Process(target=grow_until_killed, args=[tmp_path])
    process.start(), process.join()
    (incident,) = make_guard(run_dir=tmp_path).incidents
    first, last = incident.details["memory"]
    assert 2**27 <= last - first < 2**27 + 2**25
    assert f"at its first batch, and {last / 2**20:,.0f} MiB at its last" in incident.message


@pytest.mark.trouble
def test_a_file_system_without_locks_is_left_no_record(make_guard, tmp_path, monkeypatch):
    def refuse(*_):
        raise kept

    kept = OSError(errno.ENOSYS, "Function not implemented")
    monkeypatch.setattr("fcntl.lockf", refuse)
    with make_guard(run_dir=tmp_path) as guard:
        assert len(list(guard.loader([batch_of()]))) == 1
    assert not list(tmp_path.glob("inflight-*"))
