"""Lets SpeechBrain's datasets go on after an item has failed."""

from __future__ import annotations

import sys

from ..failures import chain_of, methods_under_way


def reset_pipelines(error: BaseException) -> None:
    """A pipeline resets its generators only after an item that has loaded.

    After an error, the next item would find them finished, or get the failed item's values.
    """
    kind = getattr(sys.modules.get("speechbrain.utils.data_pipeline"), "DataPipeline", ())
    for each in chain_of(error) if kind else ():
        for owner, _ in methods_under_way(each):
            for dynamic_item in owner.dynamic_items if isinstance(owner, kind) else ():
                dynamic_item.reset()
