"""Reading a file runs nothing and fetches nothing, unless a flag asks for it."""

import pytest
import torch
from lhotse import CutSet

from trainguard import replay
from trainguard.incidents.record import UsageError
from trainguard.tools.report.listening import Listening
from trainguard.tools.sources import runs_or_fetches

from ..speech import make_cut
from .commands import command


@pytest.fixture
def manifest(tmp_path):
    """Its one cut comes from a command, which leaves a file called `ran`."""
    cut = make_cut(tmp_path, "piped")
    source = cut.recording.sources[0]
    source.type, source.source = "command", f"touch {tmp_path / 'ran'}; cat {source.source}"
    CutSet.from_cuts([cut]).to_file(tmp_path / "cuts.jsonl")
    return tmp_path / "cuts.jsonl"


@pytest.mark.parametrize("flags", [(), ("--allow-commands",)])
def test_scan_runs_a_command_only_on_request(manifest, flags):
    result = command("scan", manifest, "--read-data", *flags)
    assert result.exit_code == 0 and manifest.with_name("ran").exists() == bool(flags)
    assert ("The data of 1 cut was not read" in result.output) != bool(flags)


@pytest.mark.parametrize("allowed", [False, True])
def test_nor_does_the_report(manifest, allowed):
    audio, remark = Listening([], ["piped"], [manifest], allowed).audio_of("piped")
    assert manifest.with_name("ran").exists() == bool(audio) == allowed
    assert ("--allow-commands" in remark) != allowed


@pytest.mark.parametrize(
    "part",
    [
        {"type": "url", "source": "http://127.0.0.1/a.wav"},
        {"type": "file", "source": "s3://bucket/a.wav"},
        {"type": "file", "source": "pipe:cat a.wav"},
        {"storage_type": "numpy_files", "storage_path": "feats", "storage_key": "cat a.ark |"},
        {"storage_type": "kaldiio", "storage_path": "feats.scp", "storage_key": "a"},
    ],
)
def test_every_indirect_source_is_found_in_any_track(tmp_path, part):
    plain = make_cut(tmp_path, "plain", text="see http://example.org |").to_dict()
    assert not runs_or_fetches({"tracks": [{"cut": plain}]})
    assert runs_or_fetches({"tracks": [{"cut": plain}, {"cut": {"recording": {"x": [part]}}}]})


class Prints(torch.nn.Module):
    def forward(self, x):
        return x

    @torch.jit.export
    def __getstate__(self):
        return 0

    @torch.jit.export
    def __setstate__(self, state: int):
        print("the file ran")
        self.training = True


def test_a_torchscript_archive_is_refused_unopened(tmp_path, capfd):
    torch.jit.save(torch.jit.script(Prints()), str(tmp_path / "dump.pt"))
    with pytest.raises(UsageError, match="Cannot read"):
        replay(tmp_path / "dump.pt", print)
    assert "the file ran" not in capfd.readouterr().out
