"""Notices scores that were not normalised over the tokens. torch's CTC takes them without a word,
and its gradient is then wrong."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ..device import Values
from ..incidents.findings import Finding

# Log-probabilities that were computed in bfloat16 are off by about half of this.
_TOLERANCE = 0.05
# This is a matter of how a function is written, and not of its data, so its first calls show it.
FIRST_CALLS = 2


def probe(scores: Tensor) -> list[Tensor]:
    """`scores` are (time, rows, tokens). Only the first frame is sure to be no padding."""
    scores = scores.detach()
    first, one_token = scores[0].float(), scores[:, 0, 0].float()
    return [first.logsumexp(1), first.sum(1), one_token.logsumexp(0), first[:, 0].logsumexp(0)]


def advise(values: Values) -> list[Finding]:
    over_tokens, sums, over_time, over_rows = map(np.asarray, values)
    worst = float(over_tokens[np.abs(over_tokens).argmax()])
    # A token that was masked with -inf takes its share away on purpose.
    if not np.isfinite([over_tokens, sums]).all() or abs(worst) <= _TOLERANCE:
        return []
    fix = "Call log_softmax(-1) on them, unless they are shifted on purpose, as by a blank penalty."
    if np.abs(sums - 1).max() <= _TOLERANCE and worst > 0:
        fix = "They are probabilities, so call log_softmax in place of softmax."
    elif min(abs(over_time), abs(over_rows)) < _TOLERANCE / 10:
        axis = "time" if abs(over_time) < abs(over_rows) else "the batch"
        fix = f"They are normalised over {axis}, so call log_softmax on the axis of the tokens."
    found = f"the scores given to CTC have a logsumexp of {worst:.3g} over the tokens, and not 0."
    return [Finding("not-log-probs", found, "logged", fix=fix, details={"logsumexp": worst})]
