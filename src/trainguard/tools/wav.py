"""Turns audio into the bytes of a WAV file."""

from __future__ import annotations

import io
import wave
from typing import Any


def as_wav(samples: Any, rate: int) -> bytes:
    """`samples` is one channel, as a NumPy array of values from -1 to 1."""
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return content.getvalue()
