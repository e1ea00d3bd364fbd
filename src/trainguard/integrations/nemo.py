"""What `GuardCallback` adds for a NeMo model."""

from __future__ import annotations

import logging
import os
import sys
import time
from contextlib import suppress


def is_nemo(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("nemo.core.classes.modelPT"), "ModelPT", ()))


def write_to_log_files(experiment: str, text: str) -> None:
    """NeMo's own logger would show the text twice on rank 0, and write it nowhere on the others."""
    handlers = logging.getLogger("nemo_logger").handlers
    files = {each.baseFilename for each in handlers if isinstance(each, logging.FileHandler)}
    files.add(os.path.abspath(os.path.join(experiment, "nemo_error_log.txt")))
    for file in filter(os.path.isfile, files):
        # The text is on the terminal too, so a full disk must not end the run.
        with suppress(OSError), open(file, "a", encoding="utf-8") as log:
            log.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}\n")
