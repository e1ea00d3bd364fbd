"""Short clips of noise with a word each, of which some are broken."""

import socket

import numpy as np
import soundfile

from ..helpers import run_python

RATE, COUNT = 8000, 12
LETTERS = list(" abcdefghijklmnopqrstuvwxyz")
WORDS = ["one", "two", "six", "nine", "five"]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}


def write_clip(path, number, fault=None):
    """Returns the samples that it should have, and its text."""
    size = 300 if fault == "tiny" else 2400 + 80 * number
    audio = np.random.default_rng(number).normal(0, 0.1, size)
    audio[100] = np.nan if fault == "nan" else audio[100]
    path.parent.mkdir(parents=True, exist_ok=True)
    if fault == "corrupt":
        path.write_bytes(b"not audio" * 9)
    elif fault != "missing":
        soundfile.write(path, audio, RATE, "FLOAT")
    return size, "abc" * 9 if fault == "long" else WORDS[number % len(WORDS)]


def finished(*arguments, cwd, **environment):
    result = run_python(*arguments, cwd=cwd, timeout=280, **LOOPBACK, **environment)
    told = result.stdout + result.stderr
    assert result.returncode == 0 and "trainguard could not" not in told, told[-6000:]
    return told
