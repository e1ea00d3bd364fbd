"""One training step of a torchaudio Conformer with CTC, under each kind of check."""

import collections
import contextlib
import itertools
import tempfile
from dataclasses import dataclass

import torch
import torchaudio
from torch import nn
from torch.utils.data import DataLoader

import trainguard

FEATURES, VOCABULARY = 80, 32
_RUN_DIR = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Size:
    width: int
    rows: int
    frames: int
    layers: int = 12
    # The loop clips its gradients and uses a GradScaler.
    scaled: bool = False
    # The batches come from lhotse's dataset and sampler, through a worker.
    lhotse: bool = False
    # As on a GPU: pinned batches from a worker, bfloat16 autocast, clipping and a fused optimizer.
    mixed: bool = False
    # The model's passes are CUDA graphs.
    graphed: bool = False


class Recogniser(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.embed = nn.Linear(FEATURES, size.width)
        self.encoder = torchaudio.models.Conformer(size.width, 4, 4 * size.width, size.layers, 15)
        self.output = nn.Linear(size.width, VOCABULARY)

    def forward(self, features, lengths):
        # What Conformer.forward does, without its own blocking read of the longest length.
        frames = torch.arange(features.shape[1], device=features.device)
        padding = frames >= lengths[:, None]
        hidden = self.embed(features).transpose(0, 1)
        for layer in self.encoder.conformer_layers:
            hidden = layer(hidden, padding)
        return self.output(hidden).log_softmax(-1)


def make_batch(size):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.linspace(size.frames, size.frames * 0.7, size.rows).long()
    tokens = lengths // 8
    return (
        torch.randn(size.rows, size.frames, FEATURES, generator=generator),
        lengths,
        torch.randint(1, VOCABULARY, (size.rows, int(tokens[0])), generator=generator),
        tokens,
    )


class Varied(torch.utils.data.Dataset):
    """Each item is a whole batch that differs a little from the last, so a worker keeps up."""

    def __init__(self, batch):
        self._features, *self._others = batch

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self._features + index % 1000 / 1000, *(each.clone() for each in self._others)


def stored_cuts(size, folder):
    """One batch of cuts, with the features and the tokens of `make_batch`."""
    from lhotse import CutSet, Features, MonoCut, NumpyFilesWriter, SupervisionSegment

    writer, cuts = NumpyFilesWriter(folder), []
    for row, (values, frames, tokens, count) in enumerate(zip(*make_batch(size))):
        name, frames = f"cut{row}", int(frames)
        where = writer.name, folder, writer.write(name, values[:frames].numpy())
        stored = Features("fbank", frames, FEATURES, 0.01, 16000, 0, frames / 100, *where, name, 0)
        text = " ".join(map(str, tokens[:count].tolist()))
        said = SupervisionSegment(name, name, 0, frames / 100, text=text)
        cuts.append(MonoCut(name, 0, frames / 100, 0, [said], stored))
    return CutSet.from_cuts(cuts)


def from_lhotse(batch):
    supervisions = batch["supervisions"]
    tokens = [list(map(int, text.split())) for text in supervisions["text"]]
    flat, counts = torch.tensor(list(itertools.chain(*tokens))), torch.tensor([*map(len, tokens)])
    return batch["inputs"], supervisions["num_frames"], flat, counts


def compute_loss(model, batch, device, reduction):
    batch = from_lhotse(batch) if isinstance(batch, dict) else batch
    features, lengths, targets = (part.to(device, non_blocking=True) for part in batch[:3])
    log_probs = model(features, lengths)
    return nn.functional.ctc_loss(
        log_probs, targets, batch[1].tolist(), batch[3].tolist(), 0, reduction
    )


def grad_scaler(device):
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(device.type, 1024.0)
    return torch.cuda.amp.GradScaler(1024.0)


def _check_output(module, args, output):
    for tensor in output if isinstance(output, tuple) else (output,):
        if isinstance(tensor, torch.Tensor):
            bool(torch.isfinite(tensor.sum()))


GUARDS = {
    "trainguard": {},
    "trainguard, run_dir": {"run_dir": _RUN_DIR.name},
    "trainguard, sync=False": {"sync": False},
}
VARIANTS = [
    "unguarded",
    "unguarded again",
    *GUARDS,
    "isfinite(loss)",
    "scan of each gradient",
    "hook on each module",
    "detect_anomaly",
]


class Workload:
    """All variants share one model and one Adam state, so none gains from its place in memory."""

    def __init__(self, size, device, fused=False, reduction="mean"):
        """Count reads with "sum": for a mean, torch has a wait of its own that the guard saves."""
        self.reduction, self.size = reduction, size
        torch.manual_seed(0)
        self.device = torch.device(device)
        self.model = Recogniser(size).to(device)
        self.parameters, self.batch = list(self.model.parameters()), make_batch(size)
        if size.graphed:
            example = tuple(part.to(device) for part in self.batch[:2])
            with self.precision():
                torch.cuda.make_graphed_callables(self.model, example)
        self._options = {"lr": 1e-5, **({"fused": True} if fused or size.mixed else {})}
        self._state = collections.defaultdict(dict)
        self._folder = tempfile.TemporaryDirectory()
        self._cuts = stored_cuts(size, self._folder.name) if size.lhotse else None

    def precision(self):
        if not self.size.mixed:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=not self.size.graphed)

    def loader(self):
        """It never ends, and all its batches have one shape."""
        if self.size.mixed:
            pins = self.device.type == "cuda"
            return DataLoader(Varied(self.batch), None, num_workers=1, pin_memory=pins)
        if self._cuts is None:
            return itertools.repeat(self.batch)
        from lhotse.dataset import K2SpeechRecognitionDataset, SimpleCutSampler

        sampler = SimpleCutSampler(self._cuts.repeat(), max_cuts=len(self._cuts))
        return DataLoader(K2SpeechRecognitionDataset(), None, sampler=sampler, num_workers=1)

    def optimizer(self):
        """A new object each time, so that a guard wraps the steps of its own variant alone."""
        optimizer = torch.optim.Adam(self.model.parameters(), **self._options)
        optimizer.state = self._state
        return optimizer


class Variant:
    """Call `step` inside `switched_on`, which keeps set-up out of what is measured."""

    def __init__(self, name, workload):
        self.name, self.workload = name, workload
        self._optimizer = workload.optimizer()
        self._loss, self.guard = compute_loss, None
        self._scaler = grad_scaler(workload.device) if workload.size.scaled else None
        batches = workload.loader()
        if name in GUARDS:
            self.guard = guard = trainguard.Guard(**GUARDS[name])
            if "run_dir" in GUARDS[name]:
                # In the folder of an earlier size, this run would look like a restart gone wrong.
                guard.configure(run_dir=tempfile.mkdtemp(dir=_RUN_DIR.name))
            self._loss = guard.loss(compute_loss)
            guard.model(workload.model)
            guard.optimizer(self._optimizer)
            batches = iter(guard.loader(batches))
            guard.configure(mode="off")
        self._batches = batches if name in GUARDS else iter(batches)

    @contextlib.contextmanager
    def switched_on(self):
        with contextlib.ExitStack() as stack:
            if self.guard is not None:
                self.guard.configure(mode="repair")
                stack.callback(self.guard.configure, mode="off")
            elif self.name == "detect_anomaly":
                stack.enter_context(torch.autograd.set_detect_anomaly(True))
            elif self.name == "hook on each module":
                for module in self.workload.model.modules():
                    stack.enter_context(module.register_forward_hook(_check_output))
            yield

    def step(self):
        work, model = self.workload, self.workload.model
        with work.precision():
            loss = self._loss(model, next(self._batches), work.device, work.reduction)
        if self.name == "isfinite(loss)":
            bool(torch.isfinite(loss))
        scaler = self._scaler
        (scaler.scale(loss) if scaler else loss).backward()
        if self.name == "scan of each gradient":
            for parameter in model.parameters():
                bool(parameter.grad.isnan().any())
                bool(parameter.grad.isinf().any())
        if scaler:
            scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            scaler.step(self._optimizer)
            scaler.update()
        else:
            if work.size.mixed:
                nn.utils.clip_grad_norm_(work.parameters, 5.0)
            self._optimizer.step()
        self._optimizer.zero_grad()
