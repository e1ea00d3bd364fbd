"""Importing SpeechBrain patches torch's DataLoader, so its tests get a process of their own."""

import importlib.util

import pytest

from ..helpers import run_python


@pytest.mark.skipif(importlib.util.find_spec("speechbrain") is None, reason="needs speechbrain")
def test_guard_brain():
    options = "-q", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"
    finished = run_python("-m", "pytest", *options, "tests/integrations/with_speechbrain.py")
    assert finished.returncode == 0 and "skipped" not in finished.stdout, finished.stdout[-6000:]
