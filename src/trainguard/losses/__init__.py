"""One file for each loss. It gives `patches`, and its stand-ins end in `masking.leave_out`."""

# Each pair is a library's module that must be imported already, and the file for its loss.
LOSSES = (
    ("torch", "torch_ctc"),
    ("torchaudio.transforms", "torchaudio_rnnt"),
    ("k2", "k2_ctc"),
    ("k2", "k2_rnnt"),
    ("nemo.collections.asr.losses.rnnt", "nemo_rnnt"),
)
