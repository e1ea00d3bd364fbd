import re

from trainguard import suspects
from trainguard.tools.demo import corpus
from trainguard.tools.demo.training import train

from ..helpers import SHARED, needs_shared
from .commands import command


def test_the_generated_corpus(tmp_path):
    output = command("demo", "--epochs", 8, "--out", tmp_path / "demo").output
    assert re.search(r"Unguarded: .*turned the weights NaN.*died at step", output)
    assert "Guarded: 104 steps, and the weights are finite." in output
    assert float(re.search(r"error rate: ([\d.]+)%", output)[1]) < 20
    for code in (
        "supervision-mismatch",
        "unalignable",
        "load-error",
        "too-short",
        "non-finite-input",
    ):
        assert f"[{code}]" in output
    assert 'probably wrong: tones-207 ("eight").' in output
    assert "is not empty" in command("demo", "--out", tmp_path / "demo").output


def test_the_corpus_without_its_faults_gets_no_advice(make_guard, tmp_path):
    guard = make_guard("strict", run_dir=tmp_path / "run")
    assert train(*corpus.generate(tmp_path, faults=False), 9, guard, abs).broke is None
    assert guard.incidents == [] and suspects(tmp_path / "run") == []


def test_a_folder_without_digits(tmp_path):
    result = command("demo", "--digits", tmp_path)
    assert result.exit_code == 2 and "{digit}_{speaker}_{index}.wav" in result.output


@needs_shared
def test_exactly_the_56_unalignable_recordings_are_named_and_no_other_is_lost(guard, tmp_path):
    training, held_out = corpus.digits(SHARED / "fsdd" / "recordings", tmp_path)
    assert "weights NaN" in train(training.subset(first=1100), held_out, 1, None, abs).broke
    assert train(training, held_out, 1, guard, abs).broke is None
    expected = (SHARED / "fsdd" / "unalignable.txt").read_text().split()
    assert sorted(name for incident in guard.incidents for name in incident.ids) == sorted(expected)
    assert (guard.summary().seen, guard.summary().lost) == (3000, 56)
    assert guard.summary().counts.keys() == {"unalignable"}
