"""Every incident code. A test keeps docs/incidents.md in step with this table."""

from __future__ import annotations

from typing import NamedTuple


class Code(NamedTuple):
    meaning: str
    action: str
    fix: str


CODES: dict[str, Code] = {
    "supervision-mismatch": Code(
        "Feature rows and supervisions do not pair up one to one.",
        "repaired; a row with no supervision is dropped",
        "Fix the data with cuts.trim_to_supervisions(keep_overlapping=False).",
    ),
    "span-mismatch": Code(
        "Supervisions start inside their rows, or all end before the batch does.",
        "logged once",
        "This is fine if you pad on purpose. Recipes that ignore start_frame or need the longest "
        'length to equal the width, such as zipformer, need overrides={"span-mismatch": "repair"}.',
    ),
    "bad-length": Code(
        "A length is zero, negative, or past the width of its tensor.",
        "dropped; an overshoot of rounding size is repaired",
        "Compute lengths from the data as it is loaded, or correct the durations in the manifest.",
    ),
    "too-short": Code(
        "An utterance has fewer frames than Limits.min_frames.",
        "dropped",
        "Filter out such clips, or lower Limits(min_frames=...).",
    ),
    "too-long": Code(
        "An utterance is past Limits.max_frames or Limits.max_tokens.",
        "dropped",
        "Split or filter out such utterances, or raise the limit.",
    ),
    "non-finite-input": Code(
        "An input holds NaN, inf or a value past Limits.max_abs.",
        "dropped; repaired if only in the padding",
        "Check the audio, and compute its features again.",
    ),
    "constant-input": Code(
        "Every frame of an utterance is the same: digital silence.",
        "logged",
        "Check the audio and its channel, unless you train on silence on purpose.",
    ),
    "empty-text": Code(
        "A transcript is empty or None.",
        "logged; None is dropped; an all-empty batch is logged once, or skipped with k2's RNN-T",
        "Add the transcript, unless you train on silence on purpose.",
    ),
    "bad-shape": Code(
        "The rank or feature size differs from earlier batches, fields differ in batch size, or a "
        "reshape cuts across rows after a drop.",
        "skipped",
        "Use one feature configuration for all data, and check the collate function.",
    ),
    "load-error": Code(
        "The dataset or the collate function raised.",
        "dropped; raised for a dead worker, a broken sampler or a generator; logged when it clears",
        "Restore the file, or correct its entry in the manifest.",
    ),
    "excluded-partner": Code(
        "Good rows cannot train without an utterance that you have excluded.",
        "skipped",
        "Mend that utterance, or take it out of the data, so that no batch holds it.",
    ),
    "empty-loader": Code(
        "A loader gave no batch, or none after its first epoch, or evaluation lost every row.",
        "logged once; raised if evaluation lost every row, or a rank has no batch to run",
        "Check the filters and the paths, and that drop_last leaves a batch.",
    ),
    "shape-mismatch": Code(
        "A module's arguments disagree with each other, or with its declared shapes.",
        "raised",
        "Check the code that builds these tensors. If the call is valid, pass "
        'overrides={"shape-mismatch": "ignore"}.',
    ),
    "bad-mask": Code(
        "A mask hides every key from some query, and the output is non-finite.",
        "logged, beside the non-finite-loss it caused",
        "True must mean hidden, and every query must keep at least one key.",
    ),
    "exception": Code(
        "The loss function or its backward pass raised, or a device reported an error.",
        "dropped if some rows cause it, and else raised",
        "Reproduce it with trainguard.replay.",
    ),
    "out-of-memory": Code(
        "A batch did not fit in memory, and you asked for a repair.",
        "only on request: repaired; failing that, its longest rows are dropped",
        "If it recurs, lower the batch's duration.",
    ),
    "export-failure": Code(
        "check_export could not export the model, or the export gives other results.",
        "logged",
        "Change that code, or leave training-only modules out of the model you export.",
    ),
    "unalignable": Code(
        "The model's output has too few frames for the transcript.",
        "dropped; logged for a lattice that you score yourself",
        "Check the transcript against the audio, filter the utterance out, or subsample less.",
    ),
    "prune-range": Code(
        "A row has so many tokens a frame that k2 widens the prune range of the whole batch.",
        "logged; dropped on request",
        "Check the transcript against the audio. To keep the range, and the memory that it costs, "
        'pass overrides={"prune-range": "repair"}.',
    ),
    "no-path": Code(
        "A k2 graph is empty or cannot reach its final state.",
        "dropped; logged for a lattice that you score yourself",
        "Check that the lexicon has every word of the transcript.",
    ),
    "bad-token": Code(
        "A token id is outside the vocabulary or an embedding, the blank is inside a target, or a "
        "decoder's labels have a slip.",
        "dropped; the blank and slips are logged; raised for a lattice that you score yourself",
        "Check that the tokenizer matches the model's output layer.",
    ),
    "bad-loss-input": Code(
        "The arguments of a k2 or torchaudio loss would crash it.",
        "raised",
        "Check the code that builds the loss's arguments.",
    ),
    "non-finite-loss": Code(
        "The loss is NaN or infinite.",
        "dropped if rows cause it, and else skipped; logged in evaluation or for an empty term",
        "Check any row that is named, and its augmentation. If it recurs in many rows, lower the "
        "learning rate or compute that part in float32.",
    ),
    "non-finite-grad": Code(
        "The gradients are NaN or infinite, or their float32 norm is.",
        "skipped; a row that has caused it twice is dropped",
        "Look for NaN or inf in the inputs or padding, and for sqrt, log or a division at zero.",
    ),
    "skipped-step": Code(
        "The loop or the trainer cleared the gradients without an optimizer step.",
        "skipped; logged once if they were finite",
        "If it skips non-finite gradients, let it call the optimizer: the guard then skips the "
        "step, and finds the cause.",
    ),
    "non-finite-buffer": Code(
        "Running statistics, such as those of BatchNorm, became non-finite.",
        "repaired",
        "Look for very large values going into that module.",
    ),
    "non-finite-state": Code(
        "The weights or the optimizer's state are non-finite at the start or after a resume, or "
        "Adam's eps is zero in float16, or the learning rate is not finite.",
        "raised",
        "Resume from an earlier checkpoint, or keep the weights in float32.",
    ),
    "loss-scale": Code(
        "True overflow keeps lowering the scale of GradScaler.",
        "logged",
        "Run that module in float32, or use bfloat16. If the loss rises, lower the learning rate.",
    ),
    "stall": Code(
        "No rank has advanced for Limits.stall_seconds.",
        "logged",
        "If that work is only slow, raise Limits(stall_seconds=...).",
    ),
    "budget": Code(
        "Too much of the data is being lost.",
        "raised",
        "Fix that cause and resume from a good checkpoint, or raise the budget in Limits.",
    ),
    "crash": Code(
        "An earlier process on this run folder died without exiting.",
        "logged",
        "If nobody killed the job, run these utterances one at a time to find the cause.",
    ),
    "suspect-transcript": Code(
        "An utterance's loss stays far above that of others, so its text may not be what is said.",
        "logged once; dropped on request",
        "Listen to it with trainguard report --cuts, and correct or remove it.",
    ),
    "not-log-probs": Code(
        "torch's CTC got scores that are not normalised over the tokens.",
        "logged once",
        "Call log_softmax on the axis of the tokens.",
    ),
    "untrained-parameter": Code(
        "A parameter has gradients and is in no optimizer, or a matrix gets none in 100 steps.",
        "logged once for each",
        "Add it to the optimizer and use it in the loss, or freeze it.",
    ),
    "eval-mode": Code(
        "A model that has trained in train() mode now trains in eval() mode.",
        "logged once",
        "Call model.train() after validation, unless you mean to freeze dropout and BatchNorm.",
    ),
    "divergence": Code(
        "The loss has exploded, or has stayed at ten times its best level for 40 steps.",
        "logged once",
        "Unless the data or the loss function changed there, resume from before that step with a "
        "lower learning rate.",
    ),
    "not-learning": Code(
        "The loss does not depend on the audio, and has stopped falling.",
        "logged once",
        "Listen to a few utterances beside their transcripts, and try another learning rate.",
    ),
    "bad-restart": Code(
        "A run begins at many times the loss on which its run folder ended.",
        "logged once",
        "If it is meant to resume, check that the weights were loaded, and that the tokenizer "
        "and the features are the same.",
    ),
    "duplicate-batch": Code(
        "Batches come twice in one pass, or two ranks train on the same ones.",
        "logged once",
        "Each worker runs the whole of an iterable dataset, so split it with get_worker_info(), "
        "or give each worker its own seed.",
    ),
    "input-scale": Code(
        "Much of an utterance lies above the usual peak of the inputs.",
        "logged once",
        "Check that its audio was not read in int16 units, and divide by 32768 if it was.",
    ),
    "bad-manifest": Code(
        "scan: a line of the manifest is not an utterance.",
        "logged",
        "Correct or remove that line.",
    ),
    "duplicate-id": Code(
        "scan: an utterance has the id of an earlier one.",
        "logged",
        "Remove the copy, or rename it with cuts.modify_ids.",
    ),
    "mixed-sampling-rate": Code(
        "A cut's sampling rate differs from that of the others.",
        "logged; in training, once",
        "Bring all cuts to one rate with cuts.resample.",
    ),
    "unknown-tokens": Code(
        "Most target tokens are one id. In scan: much of a transcript is unknown to the tokenizer.",
        "logged; in training, once",
        "Normalise the text as it was for the tokenizer: letter case, punctuation and script.",
    ),
    "long-outlier": Code(
        "scan: an utterance lasts over ten times the median, and over 40 seconds.",
        "logged",
        "Split it, or leave it out with --max-frames: its batch may run out of memory.",
    ),
}
