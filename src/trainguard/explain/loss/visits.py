"""Matches the rows of a call's losses to utterances by all the evidence that there is."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...batch.utterances import Utterances
from ...incidents.findings import Utterance
from ...losses.screened import LossRows
from ...monitors.protocol import Visits
from ...watch.batch_info import CallBatch
from .naming import RowNames


def visits_with_proof(
    names: RowNames, losses: Sequence[LossRows], batches: Sequence[CallBatch]
) -> Visits:
    """A row that any loss found faulty has no loss worth judging, and gets NaN."""
    known = names.every_utterance(losses, batches)
    seen: dict[int, tuple[Utterance, int, list[float]]] = {}
    for rows, utterances in zip(losses, known):
        faulty = {fault.at for fault in rows.faults if fault.remedy == "dropped"}
        for row, utterance in utterances.items():
            values = seen.setdefault(id(utterance), (utterance, rows.frames[row], []))[2]
            values.append(math.nan if row in faulty else rows.losses[row])
    if not seen and losses:
        return Visits([""] * len(losses[0].frames), losses[0].frames, losses[0].losses, False)
    return Visits(
        Utterances.of(each for each, _, _ in seen.values()).ids.steady,
        [frames for _, frames, _ in seen.values()],
        [sum(values) / len(values) for _, _, values in seen.values()],
        names.keeps_order,
        [each.transcript for each, _, _ in seen.values()],
    )
