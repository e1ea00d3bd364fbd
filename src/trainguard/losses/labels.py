"""Names the slips in a decoder's labels that raise no error, by a Hugging Face model's config."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..device import Values
from ..incidents.findings import Finding
from ..incidents.text import some
from ..watch.loss.call import Call

_INPUTS, _LABELS = ("decoder_input_ids", "input_ids"), "labels"
# One batch may hold only long rows that were cut off, or only one language of many.
_FEWEST_ROWS, _FEWEST_BATCHES = 16, 16
_FEWEST_TOKENS, _NEARLY_ALL = 4, 0.95


class _Decoding(NamedTuple):
    """What `generate` will do."""

    ends: set[int]
    # The token that the model puts in front of its labels by itself.
    start: int | None
    # The real tokens that Whisper's tokenizer pads with. It is empty for other models.
    padding: set[int]
    # For each part of Whisper's prompt: its name, all its tokens, and the one that is chosen.
    prompt: list[tuple[str, dict[str, int], int | None]]


def probes(
    call: Call, targets: Tensor, vocabulary: int, ignored: int
) -> list[tuple[list[Tensor], Callable[[Values], list[Finding]]]]:
    seen = call.plan.decoder.first_labels
    decoding = _decoding_of(call, vocabulary) if len(seen) < _FEWEST_BATCHES else None
    if decoding is None:
        return []
    given = {path[-1]: each for path, each in zip(call.paths, call.tensors)}
    name = next((each for each in (*_INPUTS, _LABELS) if each in given), "")
    fits = name and given[name].dim() == 2 and len(given[name]) == len(targets)
    tensors = [targets, given[name]] if fits else [targets]
    return [(tensors, partial(_advise, decoding, ignored, seen, name in _INPUTS))]


def _decoding_of(call: Call, vocabulary: int) -> _Decoding | None:
    """The outermost model that generates these tokens. An LLM may be part of the user's own."""
    for module in (each for model in (*call.models(), *call.modules()) for each in model.modules()):
        generation, config = vars(module).get("generation_config"), vars(module).get("config")
        texts = config, getattr(config, "text_config", None), getattr(config, "decoder", None)
        if generation is None or vocabulary not in [getattr(c, "vocab_size", 0) for c in texts]:
            continue
        ends = _ids(generation, "eos_token_id") or _ids(config, "eos_token_id")
        is_whisper = getattr(config, "model_type", "") == "whisper"
        is_seq2seq = getattr(config, "is_encoder_decoder", False)
        start = getattr(config, "decoder_start_token_id", None) if is_seq2seq else None
        padding = _ids(config, "pad_token_id") | ends if is_whisper else set()
        return _Decoding(ends, start, padding, _prompt_of(generation))
    return None


def _ids(config: Any, name: str) -> set[int]:
    value = getattr(config, name, None)
    return {value} if isinstance(value, int) else set(value or ())


def _prompt_of(generation: Any) -> list[tuple[str, dict[str, int], int | None]]:
    languages, tasks = (getattr(generation, name, None) for name in ("lang_to_id", "task_to_id"))
    if not (languages and tasks and getattr(generation, "is_multilingual", False)):
        return []
    tokenizer = sys.modules.get("transformers.models.whisper.tokenization_whisper")
    language = str(getattr(generation, "language", None)).lower()
    code = getattr(tokenizer, "TO_LANGUAGE_CODE", {}).get(language, language)
    chosen = languages.get(code, languages.get(f"<|{code}|>"))
    task = tasks.get(getattr(generation, "task", None))
    return [("language", dict(languages), chosen), ("task", dict(tasks), task)]


def _advise(
    decoding: _Decoding, ignored: int, seen: list[Any], has_inputs: bool, values: Values
) -> list[Finding]:
    targets, *given = (np.asarray(each).astype(int) for each in values)
    slips = list(_in_one_batch(decoding, targets.tolist(), ignored, has_inputs))
    if given and has_inputs:
        slips += _shifts(targets, given[0], ignored)
    elif given and decoding.start not in (None, given[0][0, 0]) and given[0].shape == targets.shape:
        # The model makes its inputs from the labels, so its loss must take those as they are.
        slips += _shifts(targets, np.insert(given[0], 0, decoding.start or 0, 1), ignored)
    seen.append(targets)
    if sum(map(len, seen)) >= _FEWEST_ROWS:
        slips += _in_all_rows(decoding, seen, ignored)
    # Each slip is told once, and its sentence is its topic.
    return [Finding("bad-token", found, "logged", fix=fix, topic=found) for found, fix in slips]


def _shifts(targets: Any, inputs: Any, ignored: int) -> Iterator[tuple[str, str]]:
    """A decoder that is given one token must predict the next."""
    # A function may have cut the first column off its labels, and the last off its inputs.
    if inputs.shape[1] - targets.shape[1] not in (0, 1):
        return

    def follows(shift: int) -> bool:
        width = min(targets.shape[1], inputs.shape[1] - shift)
        own, given = targets[:, :width], inputs[:, shift : shift + width]
        counts = (own != ignored) & (given != ignored)
        return bool(counts.sum() >= _FEWEST_TOKENS and (own == given)[counts].mean() > _NEARLY_ALL)

    if follows(2) and not follows(1):
        found = "the labels are shifted twice, so the decoder learns the token after the next."
        yield found, "Leave the shift to the model."
    elif follows(0) and not follows(1):
        found = "the labels are not shifted, so the decoder learns to copy its input."
        yield found, "Give the model only the labels, and it makes the decoder's inputs itself."


def _in_one_batch(
    decoding: _Decoding, rows: list[list[int]], ignored: int, has_inputs: bool
) -> Iterator[tuple[str, str]]:
    # Some models are meant to get their start token twice, as from BERT's tokenizer.
    if decoding.padding and not has_inputs and all(row[0] == decoding.start for row in rows):
        found = "the labels begin with the decoder's start token, which the model adds again, so "
        fix = "In the collator, cut the first column off if it is the decoder_start_token_id."
        yield found + "they are shifted twice.", fix
    is_padded = any(row[-1] == row[-2] and row[-1] in decoding.padding for row in rows)
    if is_padded and not any(ignored in row for row in rows):
        found = "the labels are padded with a real token, so the padding counts in the loss."
        yield found, "In the collator, set the labels to -100 where the attention_mask is 0."


def _in_all_rows(
    decoding: _Decoding, batches: Sequence[Any], ignored: int
) -> Iterator[tuple[str, str]]:
    tokens = {token for each in batches for token in np.unique(each).tolist()} - {ignored}
    if tokens and decoding.ends and tokens.isdisjoint(decoding.ends):
        ends = some(sorted(decoding.ends))
        fix = "End each transcript with eos_token_id. If that is also the padding, mask the labels "
        fix += "by the attention_mask, and not by their value."
        yield f"no label is the end token, {ends}, so decoding will not stop.", fix
    # Labels that begin with ignored places leave the prompt to the decoder's inputs.
    if all((each[:, 0] != ignored).all() for each in batches):
        yield from _prompt_slips(decoding, tokens, len(batches) >= _FEWEST_BATCHES)


def _prompt_slips(
    decoding: _Decoding, tokens: set[int], has_seen_all: bool
) -> Iterator[tuple[str, str]]:
    fix = "Give the tokenizer and model.generation_config the same language and task."
    missing = [part for part, table, _ in decoding.prompt if tokens.isdisjoint(table.values())]
    if missing:
        found = f"the labels have no {' and no '.join(missing)} token, and decoding's prompt has."
        yield found, fix
    for part, table, chosen in decoding.prompt:
        names = {token: name for name, token in table.items()}
        used = tokens & names.keys()
        if has_seen_all and chosen is not None and len(used) == 1 and chosen not in used:
            found = f"the {part} of the labels is {names[min(used)]}, and decoding's prompt will "
            yield f"{found}have {names[chosen]}.", fix
