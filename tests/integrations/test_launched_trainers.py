"""`trainguard run` finds the trainer of an unedited script, in real processes."""

import importlib.util

import pytest
import torch

from trainguard import quarantined
from trainguard.incidents import totals

from ..distributed.test_ranks import free_port
from ..helpers import run_python, same
from .test_launcher import LOOPBACK, RUN, incidents, script


def needs(library):
    return pytest.mark.skipif(importlib.util.find_spec(library) is None, reason=f"needs {library}")


LIGHTNING = """
import importlib, sys, torch
from tests.batch.test_items import Files, items, loader
from tests.helpers import NAN, compute_loss, net

package, faulty, output, strategy = sys.argv[1:]
pl = importlib.import_module(package)

class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()

    def training_step(self, batch, batch_idx):
        return compute_loss(self.net, batch)

    test_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def train_dataloader(self):
        data = Files(items())
        if faulty == "faulty":
            data[5]["audio"][2], data.missing = NAN, {2}
        return loader(data)

    test_dataloader = train_dataloader

if __name__ == "__main__":
    task, devices = Task(), 1 if strategy == "auto" else 2
    for folder in output.split(","):
        trainer = pl.Trainer(
            default_root_dir=folder, max_epochs=1, accelerator="cpu", devices=devices,
            strategy=strategy, enable_progress_bar=False, logger=False, enable_checkpointing=False,
        )
        trainer.fit(task)
    if devices == 1:
        trainer.test(task)
    if trainer.is_global_zero:
        torch.save(task.state_dict(), f"{folder}.pt")
"""


def finished(*arguments, cwd):
    result = run_python(*arguments, cwd=cwd, MASTER_ADDR="127.0.0.1", **LOOPBACK)
    assert result.returncode == 0 and "trainguard could not" not in result.stderr, result.stderr
    return result.stderr


@needs("lightning")
def test_lightning_is_bit_identical_and_each_output_folder_has_its_own_record(tmp_path):
    name = script(tmp_path, LIGHTNING)
    finished(name, "lightning", "clean", "a,plain", "auto", cwd=tmp_path)
    told = finished(*RUN, name, "lightning", "clean", "b,guarded", "auto", cwd=tmp_path)
    assert same(*(torch.load(tmp_path / f"{each}.pt") for each in ("plain", "guarded")))
    lines = [line for line in told.splitlines() if line.startswith("trainguard")]
    assert [line.partition(",")[0] for line in lines] == [
        *["trainguard: guarding Task in repair mode", "trainguard: 3 steps"] * 2,
        "trainguard: 3 steps",
    ]
    assert lines[2].endswith(f"{tmp_path}/guarded/trainguard.")


@needs("lightning")
def test_the_counters_of_an_output_folder_go_on_when_a_trainer_comes_back_to_it(tmp_path):
    finished(
        *RUN, script(tmp_path, LIGHTNING), "lightning", "faulty", "a,b,a", "auto", cwd=tmp_path
    )
    a, b = (totals.of_latest_job([tmp_path / each / "trainguard"]) for each in "ab")
    assert (a.steps, a.updates) == (2 * b.steps, 2 * b.updates) == (6, 6)


@needs("pytorch_lightning")
def test_the_older_package_of_lightning_excludes_what_it_has_quarantined(tmp_path):
    name = script(tmp_path, LIGHTNING)
    command = *RUN, "--exclude-quarantined", name, "pytorch_lightning", "faulty", "exp", "auto"
    finished(*command, cwd=tmp_path)
    ids = {f"item {n}{suffix}" for n in (2, 5) for suffix in ("", " of the evaluation set")}
    assert quarantined(tmp_path / "exp") == ids
    before = incidents(tmp_path / "exp" / "trainguard")
    assert "Excluding 4 quarantined ids" in finished(*command, cwd=tmp_path)
    assert incidents(tmp_path / "exp" / "trainguard") == before


@needs("lightning")
def test_the_ranks_that_lightning_spawns_are_guarded(tmp_path):
    """The tests of NeMo have the ranks that it starts as commands."""
    name = script(tmp_path, LIGHTNING).removesuffix(".py")
    told = finished(*RUN, "-m", name, "lightning", "faulty", "exp", "ddp_spawn", cwd=tmp_path)
    assert "trainguard, rank 1: guarding Task" in told and told.count("trainguard, 2 ranks:") == 1
    assert quarantined(tmp_path / "exp") == {"item 2", "item 5"}
    assert all(each.isfinite().all() for each in torch.load(tmp_path / "exp.pt").values())


HUGGING_FACE = """
import sys, torch
from pathlib import Path
from tests.integrations.trainers import Clips, trainer_of

trainer = trainer_of("wav2vec2", Clips("wav2vec2", Path("clips"), ids=True), sys.argv[1])
if sys.argv[2:]:
    from trainguard.integrations.huggingface import guard_trainer
    guard_trainer(trainer, run_dir=sys.argv[2])
trainer.train()
trainer.evaluate()
torch.save(trainer.model.state_dict(), f"{sys.argv[1]}-{trainer.args.process_index}.pt")
"""


@pytest.fixture
def clips(tmp_path):
    pytest.importorskip("transformers")
    from .trainers import write_clips

    return write_clips(tmp_path / "clips")


def test_hugging_face_is_bit_identical_and_its_run_folder_is_not_pushed(tmp_path, clips):
    name = script(tmp_path, HUGGING_FACE)
    finished(name, "plain", cwd=tmp_path)
    told = finished(*RUN, "--mode", "strict", name, "guarded", cwd=tmp_path)
    assert same(*(torch.load(tmp_path / f"{each}-0.pt") for each in ("plain", "guarded")))
    assert told.count("guarding Trainer in strict mode") == 1 and "16 utterances seen" in told
    assert [each.name for each in (tmp_path / "guarded").iterdir()] == ["_trainguard"]


def test_a_script_that_guards_its_trainer_gets_the_options_and_no_second_guard(tmp_path, clips):
    (clips / "5.wav").unlink()
    name = script(tmp_path, HUGGING_FACE)
    finished(*RUN, "--limit", "max_frames=3100", name, "exp", "own", cwd=tmp_path)
    codes = [each.code for each in incidents(tmp_path / "own")]
    assert codes.count("load-error") == 2 and "too-long" in codes
    assert not any((tmp_path / "exp").iterdir())


@pytest.mark.parametrize(
    "starter",
    [
        "torch.distributed.run --nproc_per_node=2 --master_addr=127.0.0.1 --master_port={}",
        # Without MPI, `accelerate launch` starts no second process on a CPU.
        "accelerate.commands.launch --cpu --num_processes=1 --main_process_port={}",
    ],
    ids=["torchrun", "accelerate"],
)
def test_hugging_face_under_another_launcher(tmp_path, clips, starter):
    from .trainers import break_clip

    break_clip(clips, "nan")
    name = script(tmp_path, HUGGING_FACE)
    finished("-m", *starter.format(free_port()).split(), *RUN, name, "exp", cwd=tmp_path)
    assert quarantined(tmp_path / "exp") == {"u5"}
    ranks = [torch.load(each) for each in tmp_path.glob("exp-*.pt")]
    assert len(ranks) == (2 if "nproc" in starter else 1) and same(ranks[0], ranks[-1])
    assert all(each.isfinite().all() for each in ranks[0].values())


@needs("speechbrain")
def test_speechbrain(tmp_path):
    source = """
    from pathlib import Path
    from tests.integrations.with_speechbrain import brain_of, dataset, fit

    brain = brain_of(Path())
    brain.hparams.output_folder = "results"
    fit(brain, dataset(u2="missing", u4="long"), epochs=1).evaluate(dataset(u2="missing", u7="nan"))
    """
    told = finished(*RUN, script(tmp_path, source), cwd=tmp_path)
    assert told.count("guarding Asr in repair mode") == 1
    assert quarantined(tmp_path / "results") == {"u2", "u4", "u7"}


@needs("lightning")
def test_a_later_trainer_knows_nothing_of_the_files_that_an_earlier_one_missed(tmp_path):
    source = LIGHTNING.replace('faulty == "faulty"', 'folder == "a"')
    finished(*RUN, script(tmp_path, source), "lightning", "", "a,b", "auto", cwd=tmp_path)
    assert incidents(tmp_path / "a" / "trainguard") and not incidents(tmp_path / "b" / "trainguard")


@needs("lightning")
def test_a_stage_of_a_trainers_script_that_trains_nothing_succeeds(tmp_path):
    done = run_python(*RUN, script(tmp_path, "import lightning"), cwd=tmp_path)
    assert done.returncode == 0 and "nothing was guarded" in done.stderr
