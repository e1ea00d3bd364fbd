"""`trainguard run`, in real processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap

import pytest
import torch

from trainguard import quarantined
from trainguard.incidents import journal
from trainguard.tools.demo.corpus import generate

from ..distributed.test_ranks import free_port
from ..helpers import ROOT, run_python, same

RUN = "-m", "trainguard", "run"
RECIPE = ROOT / "examples" / "recipe.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
PARTS = """
import sys, torch
from tests import helpers
from tests.helpers import batch_of, net, with_fault

def loader(*faults):
    data = [batch_of(9), *(with_fault(batch_of(), fault) for fault in faults)]
    return torch.utils.data.DataLoader(data, batch_size=None)
"""
LOOP = """
def train_one_epoch(params, model, model_avg, optimizer, train_dl, valid_dls):
    for batch in train_dl:
        compute_loss(model, batch).backward()
        optimizer.step(), optimizer.zero_grad()
    for batch in valid_dls[0]:
        compute_loss(model, batch)

def main(*faults):
    model = net()
    optimizer, params = torch.optim.SGD(model.parameters(), 0.1), {"exp_dir": "exp", "cur_epoch": 4}
    train_one_epoch(params, model, net(), optimizer, loader(*faults), [loader("nan-input")])
    print(helpers.finite(model))
"""
BACKWARD = "import torch\ntorch.ones((), requires_grad=True).backward()"
CALLS_LOSS = "def compute_loss(): print('ran')\ncompute_loss()"


def script(folder, *parts, name="train.py"):
    (folder / name).write_text("\n".join(map(textwrap.dedent, parts)))
    return name


def incidents(run_dir):
    return list(journal.read(run_dir, pytest.fail))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    def make(faults):
        folder = tmp_path_factory.mktemp("corpus")
        generate(folder, 90, faults=faults)
        return folder / "cuts.jsonl.gz"

    return make


def test_the_example_recipe_is_bit_identical_on_clean_data(tmp_path, corpus):
    arguments = RECIPE, corpus(faults=False), "--num-epochs", 2, "--exp-dir"
    plain = run_python(*arguments, tmp_path / "plain")
    guarded = run_python(*RUN, "--mode", "strict", *arguments, tmp_path / "guarded")
    assert (plain.returncode, guarded.returncode) == (0, 0), guarded.stderr
    assert same(*(torch.load(tmp_path / name / "final-0.pt") for name in ("plain", "guarded")))
    *rest, last = guarded.stderr.splitlines()
    assert "guarding compute_loss, model, optimizer, train_dl in strict mode" in guarded.stderr
    assert last.endswith("0 lost, no incidents") and "Epoch 2" in rest[-1]


def test_the_example_recipe_is_killed_and_resumed_on_two_ranks(tmp_path, corpus):
    command = [*RUN, "--exclude-quarantined", RECIPE, corpus(faults=True), "--exp-dir", tmp_path]
    command += ["--world-size", 2, "--save-every-n", 2]
    first = subprocess.Popen(
        [sys.executable, *map(str, command), "--num-epochs=999", f"--master-port={free_port()}"],
        env={**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1"},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with first:
        assert any(line.startswith("Epoch 2, batch 1") for line in first.stderr)
        os.killpg(first.pid, signal.SIGKILL)
    bad, before = quarantined(tmp_path / "trainguard"), incidents(tmp_path / "trainguard")
    assert bad == {f"tones-0{tens}0" for tens in range(1, 9)}
    epoch = torch.load(tmp_path / "checkpoint.pt", weights_only=False)["epoch"]
    options = "--num-epochs", epoch + 1, "--master-port", free_port()
    second = run_python(*command, *options, **LOOPBACK)
    assert second.returncode == 0 and second.stderr.count("Excluding 8 quarantined") == 2
    new = [each for each in incidents(tmp_path / "trainguard") if each not in before]
    assert [(each.code, each.rank) for each in new] == [("crash", 0), ("crash", 1)]
    assert new[0].details["position"]["epoch"] >= 2
    ranks = [torch.load(tmp_path / f"final-{rank}.pt") for rank in range(2)]
    weights = [{k: v for k, v in each.items() if k.endswith("weight")} for each in ranks]
    assert same(*weights) and all(each.isfinite().all() for each in weights[0].values())


def test_under_torchrun_with_an_imported_loss(tmp_path):
    name = script(
        tmp_path, PARTS, "from tests.helpers import compute_loss", LOOP, "main('unalignable')"
    )
    launch = "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"
    finished = run_python(*launch, f"--master_port={free_port()}", *RUN, name, cwd=tmp_path)
    assert finished.stdout.count("True") == 2, finished.stderr
    assert "guarding compute_loss, model, optimizer, train_dl, valid_dls in" in finished.stderr
    found = incidents(tmp_path / "exp" / "trainguard")
    places = ["epoch 4, step 1", "epoch 4, step 1, evaluation"]
    assert [(each.rank, each.message.split(":")[0]) for each in found] == [
        (rank, place) for rank in range(2) for place in places
    ]


def test_options_and_a_loss_in_a_class(tmp_path):
    own = """
    class Task:
        def objective(self, model, batch):
            return helpers.compute_loss(model, batch)

    def compute_loss(model, batch):
        return Task().objective(model, batch)
    """
    extras = "print(sorted({'click', 'rich', 'lhotse', 'jinja2'} & set(sys.modules)))"
    name = script(tmp_path, PARTS, own, LOOP, "main('unalignable')", extras)
    options = (
        "--loss Task.objective --run-dir there --override unalignable=skip --limit max_frames=23"
    )
    finished = run_python(*RUN, *options.split(), name, cwd=tmp_path)
    assert "guarding Task.objective, model" in finished.stderr and not (tmp_path / "exp").exists()
    assert finished.stdout.split() == ["True", "[]"]
    found = {(each.code, each.action) for each in incidents(tmp_path / "there")}
    assert {("too-long", "dropped"), ("unalignable", "skipped")} <= found


def test_a_script_with_the_lines_gets_one_guard(tmp_path):
    own = """
    import trainguard
    guard = trainguard.Guard(run_dir="own")
    compute_loss = guard.loss(helpers.compute_loss)
    plain = loader
    loader = lambda *faults: guard.loader(plain(*faults))
    """
    name = script(tmp_path, PARTS, own, LOOP, "main('unalignable'); print(guard.summary().steps)")
    finished = run_python(*RUN, name, cwd=tmp_path)
    assert finished.stdout.split() == ["True", "2"] and not (tmp_path / "exp").exists()
    assert [each.code for each in incidents(tmp_path / "own")] == [
        "unalignable",
        "non-finite-input",
    ]


def test_the_script_sees_what_it_sees_under_python(tmp_path):
    source = """
    "A docstring."
    from __future__ import annotations
    import json, sys, __main__
    print(json.dumps([sys.argv, __name__, __file__, __doc__, sys.path[0], "torch" in sys.modules]))
    print(vars(__main__) is globals(), __package__, [n for n in globals() if n[0] != "_"])
    sys.exit(7)
    def train_one_epoch(): ...
    """
    (tmp_path / "recipe").mkdir()
    arguments = script(tmp_path, source, name="recipe/train.py"), "--mode", "x", "--", "-h", "a b"
    plain, guarded = (run_python(*start, *arguments, cwd=tmp_path) for start in ((), RUN))
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (7, plain.stdout, "")
    assert json.loads(plain.stdout.splitlines()[0])[0][1:] == list(arguments[1:])


@pytest.mark.parametrize("name", ["recipe.train", "recipe"])
def test_a_module_sees_what_it_sees_under_python(tmp_path, name):
    source = """
    import sys
    from . import VALUE
    print(sys.argv, __name__, __file__, __package__, sys.path[0], VALUE, "torch" in sys.modules)
    sys.exit(7)
    """
    (tmp_path / "recipe").mkdir()
    script(tmp_path, "VALUE = 3", name="recipe/__init__.py")
    for file in ("train.py", "__main__.py"):
        script(tmp_path, source, name=f"recipe/{file}")
    plain, guarded = (
        run_python("-Werror", *start, "-m", name, "-m", "x", cwd=tmp_path) for start in ((), RUN)
    )
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (7, plain.stdout, "")


def test_a_backward_pass_before_the_guarded_loop_is_mentioned_once(tmp_path):
    loss = "from tests.helpers import compute_loss"
    name = script(tmp_path, PARTS, BACKWARD, BACKWARD, loss, LOOP, "main('unalignable')")
    finished = run_python(*RUN, name, cwd=tmp_path)
    assert (finished.returncode, finished.stdout) == (0, "True\n")
    assert finished.stderr.count("nothing is guarded so far") == 1


@pytest.mark.parametrize(
    "source",
    [
        "def train_one_epoch(model):\n    compute_loss(model)\n"
        "def compute_loss(model):\n    raise KeyError('word')\ntrain_one_epoch(1)",
        # A shell's background job inherits an ignored SIGINT, so the script sets the handler.
        "import os, signal, time\nsignal.signal(2, signal.default_int_handler)\n"
        "os.kill(os.getpid(), 2)\ntime.sleep(9)\ndef compute_loss(): ...",
        "import os, time\nos.kill(os.getpid(), 15)\ntime.sleep(9)\ndef compute_loss(): ...",
        "def compute_loss(:",
    ],
    ids=["exception", "interrupt", "terminate", "syntax"],
)
def test_errors_and_signals_end_it_as_under_python(tmp_path, source):
    name = script(tmp_path, source)
    plain, guarded = (run_python(*start, name, cwd=tmp_path) for start in ((), RUN))
    assert guarded.returncode == plain.returncode != 0
    frames = (re.findall(r"^  File .*", each.stderr, re.MULTILINE) for each in (plain, guarded))
    assert next(frames) == next(frames)


@pytest.mark.parametrize(
    ("options", "source", "words"),
    [
        ("", "x = 1", "ended without calling compute_loss or train_one_epoch, or starting a"),
        ("", f"{BACKWARD}\nprint('ran')", "train.py trains without calling compute_loss"),
        ("-m", None, "found no module train.py"),
        ("", None, "cannot open train.py"),
        ("--loss other", "def compute_loss(): ...", "--loss other: train.py has no such name"),
        ("--limit max_frames", "", "needs a name, an equals sign and a value"),
        ("--limit frames=3", "def compute_loss(): ...\nprint('ran')", "Unknown --limit: 'frames'"),
        ("--run-dir a --exclude-quarantined", CALLS_LOSS, "needs the loaders"),
        ("", "def compute_loss(): ...", "ended without calling"),
        ("", "def train_one_epoch(a): print('ran')\ntrain_one_epoch(1)", "was given no model"),
    ],
)
def test_it_stops_and_says_why(tmp_path, options, source, words):
    if source is not None:
        script(tmp_path, source)
    finished = run_python(*RUN, *options.split(), "train.py", cwd=tmp_path)
    assert (finished.returncode, finished.stdout) == (2, "") and words in finished.stderr


def test_the_audio_gain_reaches_the_recipes_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    source = """
    from tests.helpers import compute_loss
    from torch.utils.tensorboard import SummaryWriter

    def train_one_epoch(params, model, train_dl, tb_writer=None):
        for batch in train_dl:
            params["batch_idx_train"] += 1
            compute_loss(model, batch).backward()

    with SummaryWriter("board") as writer:
        data = torch.utils.data.DataLoader(helpers.batches(40), batch_size=None)
        train_one_epoch({"batch_idx_train": 500}, net(), data, tb_writer=writer)
    """
    done = run_python(*RUN, script(tmp_path, PARTS, source), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    board = events.EventAccumulator(str(tmp_path / "board")).Reload()
    for name in ("audio_gain", "blank_share"):
        assert [each.step for each in board.Scalars(f"trainguard/{name}")] == [519, 538]
