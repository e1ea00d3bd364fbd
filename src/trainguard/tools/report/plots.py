"""The report's pictures. No text of the user's goes into them: Matplotlib would parse it."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ...incidents.codes import CODES

_BINS = 60
_WINDOW = 256


def over_time(steps: Mapping[str, Mapping[int, int]]) -> str:
    """Stacked bars of `steps[code][step]` incidents."""
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    axes = figure.subplots()
    last = max(step for counts in steps.values() for step in counts)
    width = last // _BINS + 1
    colours = [*colormaps["tab10"](range(10)), *colormaps["tab20b"](range(20))]
    axes.hist(
        [list(counts) for counts in steps.values()],
        bins=list(np.arange(0, last + width + 1, width) - 0.5),
        weights=[list(counts.values()) for counts in steps.values()],
        label=[code if code in CODES else "other" for code in steps],
        color=[colours[index % len(colours)] for index in range(len(steps))],
        stacked=True,
        rwidth=0.85,
    )
    axes.set(xlabel="step", ylabel="incidents")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    return _as_uri(figure)


def loss_over_run(points: Sequence[tuple[int, float]]) -> str:
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    axes = figure.subplots()
    steps, losses = zip(*points)
    axes.plot(steps, np.maximum(losses, 1e-6), marker="." if len(points) < 20 else "")
    axes.set(xlabel="step", ylabel="loss for each frame", yscale="log")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    return _as_uri(figure)


def gain_over_run(points: Sequence[tuple[int, float, float | None]]) -> str:
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    axes = figure.subplots()
    (steps, gains, shares), marker = np.array(points, float).T, "." if len(points) < 20 else ""
    axes.axhline(0, color="0.8", linewidth=1)
    axes.plot(steps, gains, marker=marker)
    axes.set_ylabel("audio gain, nats a token", color="C0")
    axes.set(xlabel="step", ylim=(min(gains.min(), 0) - 0.05, 1.05 * max(gains.max(), 1)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if not np.isnan(shares).all():
        right = axes.twinx()
        right.plot(steps, shares, marker=marker, color="C1")
        right.set_ylabel("blank share", color="C1")
        right.set_ylim(0, 1.02)
    return _as_uri(figure)


def spectrogram(frames: Tensor) -> str:
    """Features as they are, audio as a log spectrum. What is not finite is red."""
    frames = frames.reshape(len(frames), -1)
    unit = "frame"
    if frames.shape[1] <= 8 and len(frames) >= _WINDOW:
        spectrum = torch.stft(
            frames[:, 0], _WINDOW, window=torch.hann_window(_WINDOW), return_complex=True
        )
        frames, unit = (spectrum.abs() + 1e-6).log().T, f"window of {_WINDOW // 4} samples"
    values = frames.T.numpy()
    figure = Figure(figsize=(4.6, 1.7), layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        np.ma.masked_where(~(np.abs(values) < 1e15), values),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
        cmap=colormaps["viridis"].with_extremes(bad="red"),
    )
    axes.set(xlabel=unit, yticks=[])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return _as_uri(figure)


def _as_uri(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
