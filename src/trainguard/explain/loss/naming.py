"""Leads from the rows of a loss to the utterances of the call's batches, but only with proof.

The loss shows each row's frames and tokens, and the batch each utterance's length and transcript.
A row is named when these fit the batch's order, and rule out a swap with every other row.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain, combinations, permutations
from typing import Any

from ...incidents.findings import Utterance
from ...losses.screened import LossRows
from ...watch.batch_info import CallBatch
from ...watch.loss import order

# A loss function shows in its first calls whether it sorts, so later ones are not examined.
_CALLS_EXAMINED = 32
_MOST_JOINED = 3
# Fewer tokens than this can spell the wrong transcripts by chance.
_FEWEST_TO_SPELL = 30


class _Pairing:
    """One way to lay utterances against the rows of a loss."""

    def __init__(self, rows: LossRows, utterances: list[Utterance], places: list[int]) -> None:
        # `places` are the rows of the loss, in the order of `utterances`.
        self.utterances, self.places = utterances, places
        self.lengths = [each.length for each in utterances]
        self.frames = [rows.frames[place] for place in places]
        tokens = rows.tokens() if rows.tokens else None
        self.tokens = [tokens[place] for place in places] if tokens else []
        self.transcripts = _own_tokens(utterances, self.tokens) or [
            each.transcript for each in utterances
        ]
        self.in_step = order.in_step(self.lengths, self.frames)
        self.spelled = bool(self.tokens) and self._spells([(i, i) for i in range(len(places))])

    def judge_swap(self, a: int, b: int) -> int:
        """1 if the transcripts show that these two are in place, -1 if swapped, or else 0."""
        if not self.tokens:
            return 0
        if self._spells([(a, b), (b, a)]):
            if not self._spells([(a, a), (b, b)]):
                return -1
            # These two spell either way, so the letters of the other rows must decide.
            others = [(i, i) for i in range(len(self.tokens)) if i not in (a, b)]
            return self.spelled - self._spells([(a, b), (b, a), *others])
        if self.spelled:
            return 1
        expected = order.compare_sizes(*(self.transcripts[i] for i in (a, b)))
        counts = len(self.tokens[a]), len(self.tokens[b])
        if expected * (counts[0] - counts[1]) > 0:
            return 1
        # A tokenizer is uneven, so only a wide gap the other way speaks for a swap.
        return -1 if expected * order.far_apart(*counts) < 0 else 0

    def has_swapped_ties(self) -> bool:
        ranked = sorted(range(len(self.frames)), key=self.frames.__getitem__)
        ties = ((a, b) for a, b in zip(ranked, ranked[1:]) if self.frames[a] == self.frames[b])
        return any(self.judge_swap(a, b) < 0 for a, b in ties)

    def contradicts_sizes(self) -> bool:
        ranked = sorted(range(len(self.tokens)), key=lambda index: len(self.tokens[index]))
        return any(
            self.judge_swap(a, b) < 0 for a, b in zip(ranked[: len(ranked) // 2], ranked[::-1])
        )

    def could_be_the_targets(self) -> bool:
        pairs = zip(self.transcripts, self.tokens)
        return all(text is None or order.could_be_tokens_of(text, tokens) for text, tokens in pairs)

    def fits_reordered(self, favourite: _Pairing) -> bool:
        """Whether other utterances than the favourite's could, in some order, be these rows."""
        if set(map(id, self.utterances)) == set(map(id, favourite.utterances)):
            return False
        if not order.on_one_line(sorted(self.lengths), sorted(self.frames)):
            return False
        transcripts = self.transcripts
        if not self.tokens or not all(isinstance(each, (str, list)) for each in transcripts):
            return True
        if favourite.spelled:
            counts = sorted(map(len, self.tokens))
            same = all(each in transcripts for each in favourite.transcripts)
            return sorted(map(len, transcripts)) == counts and (
                sum(counts) < _FEWEST_TO_SPELL or same
            )
        return order.could_be_tokens_of(max(transcripts, key=len), max(self.tokens, key=len))

    def _spells(self, pairs: list[tuple[int, int]]) -> bool:
        return order.spells((self.transcripts[u], self.tokens[t]) for u, t in pairs)


def _own_tokens(utterances: list[Utterance], tokens: Sequence[Sequence[int]]) -> list[Any]:
    """In an unknown layout, an item's field is its transcript if the loss holds exactly those."""
    if not tokens or any(each.texts is None for each in utterances):
        return []
    shown = Counter(map(tuple, tokens))
    fields = ([each.texts.get(key) for each in utterances] for key in utterances[0].texts)
    return next((list(map(list, own)) for own in fields if Counter(own) == shown), [])


class RowNames:
    """There is one for each guarded function, since it learns whether that function sorts."""

    def __init__(self) -> None:
        self.calls_examined, self.is_learning = 0, True
        self.seen_reordered = False
        self._seen_unsorted = False
        # These two describe the latest call that was looked into.
        self._losses_differ = False
        # Nothing rules out that the function sorts its rows by length.
        self.may_sort = True
        # In the last call of `every_utterance`, the rows were where `expected_order` puts them.
        self.keeps_order = False

    def learn(
        self, losses: Sequence[LossRows], batches: Sequence[CallBatch], inputs_moved: bool | None
    ) -> None:
        """`inputs_moved` says whether the model got the rows in another order, if that is known."""
        self.seen_reordered |= bool(inputs_moved)
        faulty = len(losses) > 1 and any(rows.faults or rows.with_nan for rows in losses)
        self._losses_differ = faulty and len(set(map(_contents, losses))) > 1
        if self.is_learning:
            self._examine(losses, batches)
        self.may_sort = not (self._seen_unsorted or inputs_moved is False)

    def _examine(self, losses: Sequence[LossRows], batches: Sequence[CallBatch]) -> None:
        self.calls_examined += 1
        self.is_learning = self.calls_examined < _CALLS_EXAMINED
        for rows in losses if len(batches) == 1 and not batches[0].rivals else ():
            pairings = _pairings(rows, [batches[0].utterances])
            if len(pairings) == 1 and not rows.faults:
                (pairing,) = pairings
                self.seen_reordered |= not pairing.in_step or pairing.has_swapped_ties()
                self._seen_unsorted |= pairing.in_step and not order.is_sorted(pairing.frames)

    def utterances(
        self, rows: LossRows, batches: Sequence[CallBatch], wanted: Collection[int]
    ) -> dict[int, Utterance]:
        """The utterance of each `wanted` row that has proof. These rows all have one fault."""
        if any(batch.rivals for batch in batches):
            return {}
        pairings = _pairings(rows, _orders_of([batch.utterances for batch in batches]))
        if not pairings and len(batches) == 1:
            return self._of_stretched_copies(rows, batches, wanted)
        if len(pairings) > 1 or len(batches) > 1 or self._losses_differ:
            pairings = _best(pairings)
        if self._losses_differ:
            # One of the losses may be for data that the guard cannot see, such as a second batch.
            pairings = [pairing for pairing in pairings if pairing.could_be_the_targets()]
        answers = [self._proven(pairing, wanted) for pairing in pairings]
        return {
            row: utterance
            for row, utterance in (answers[0].items() if answers else ())
            if utterance.proven and all(other.get(row) is utterance for other in answers)
        }

    def _of_stretched_copies(
        self, rows: LossRows, batches: Sequence[CallBatch], wanted: Collection[int]
    ) -> dict[int, Utterance]:
        """For a batch that is followed by copies of itself at other speeds.

        An utterance is named only if all its copies are wanted, since one may be too fast.
        """
        size, count = len(batches[0].utterances), len(rows.frames)
        if not 0 < size < count or rows.tokens is None or rows.segments is not None:
            return {}
        tokens, starts = list(rows.tokens()), range(0, count, size)
        if tokens != tokens[:size] * len(starts):
            return {}
        in_all = {row for row in range(size) if all(start + row in wanted for start in starts)}
        copies = (LossRows(rows.frames[at : at + size], lambda: tokens[:size]) for at in starts)
        first, *others = (self.utterances(each, batches, in_all) for each in copies)
        agreed = (row for row in first if all(other.get(row) is first[row] for other in others))
        return {start + row: first[row] for row in agreed for start in starts}

    def every_utterance(
        self, losses: Sequence[LossRows], batches: Sequence[CallBatch]
    ) -> list[dict[int, Utterance]]:
        """For each loss, the utterance of every row that has proof."""
        groups: list[Sequence[Utterance]] = [batch.utterances for batch in batches]
        found = []
        may_be_foreign = len(batches) > 1 or len({tuple(sorted(r.frames)) for r in losses}) > 1
        for rows in losses if not any(batch.rivals for batch in batches) else ():
            pairings = _pairings(rows, _orders_of(groups))
            if len(pairings) > 1 or may_be_foreign:
                pairings = [each for each in _best(pairings) if each.could_be_the_targets()]
            found.append(self._each_proven(pairings[0]) if len(pairings) == 1 else {})
        expected = (expected_order(groups[0], len(r.frames), r.segments) for r in losses)
        self.keeps_order = (
            len(batches) == 1
            and len(found) == len(losses) > 0
            and all(
                len(known) == len(guess) > 0
                and all(guess[row] is each for row, each in known.items())
                for known, guess in zip(found, expected)
            )
        )
        return found

    def _each_proven(self, pairing: _Pairing) -> dict[int, Utterance]:
        if not pairing.in_step:
            return {}
        utterances = pairing.utterances
        doubtful: set[int] = set()
        if self._may_have_moved(pairing):
            # Rows of different lengths are in place, so only those that tie need a closer look.
            ties: dict[int, list[int]] = {}
            for index, frames in enumerate(pairing.frames):
                ties.setdefault(frames, []).append(index)
            for a, b in chain.from_iterable(combinations(tie, 2) for tie in ties.values()):
                if (
                    utterances[a] is not utterances[b]
                    and not doubtful >= {a, b}
                    and pairing.judge_swap(a, b) < 1
                ):
                    doubtful.update((a, b))
        pairs = enumerate(zip(pairing.places, utterances))
        return {row: each for index, (row, each) in pairs if each.proven and index not in doubtful}

    def _may_have_moved(self, pairing: _Pairing) -> bool:
        return (
            self.seen_reordered
            or not pairing.in_step
            or (self.may_sort and order.looks_sorted(pairing.lengths, pairing.frames))
            or pairing.has_swapped_ties()
        )

    def _proven(self, pairing: _Pairing, wanted: Collection[int]) -> dict[int, Utterance]:
        frames, utterances = pairing.frames, pairing.utterances
        may_have_moved = self._may_have_moved(pairing)

        def no_swap(a: int, b: int) -> bool:
            if utterances[a] is utterances[b] or (pairing.in_step and frames[a] != frames[b]):
                return True
            if pairing.in_step and pairing.places[b] in wanted:
                # Both rows are named, so a swap between them would change no name.
                return True
            return pairing.judge_swap(a, b) >= may_have_moved

        return {
            row: utterances[a]
            for a, row in enumerate(pairing.places)
            if row in wanted and all(no_swap(a, b) for b in range(len(frames)))
        }


def expected_order(
    utterances: Sequence[Utterance], count: int, segments: Sequence[tuple[int, int]] | None
) -> list[Utterance]:
    """Whose a loss's rows are if nothing moved them. It is empty if they cannot be the batch's."""
    if not utterances or count % len(utterances):
        return []
    if segments is None:
        return [*utterances] * (count // len(utterances))
    by_row = {each.row: each for each in utterances}
    fits = len(by_row) == count and sorted(row for row, _ in segments) == sorted(by_row)
    return [by_row[row] for row, _ in segments] if fits else []


def settle(batch: CallBatch, losses: Sequence[LossRows]) -> CallBatch:
    """Of the batches that a call may hold, the one that the rows of its losses single out."""
    infos = (batch.info, *batch.rivals)
    if all(info.utterances for info in infos):
        for rows in losses:
            owners = {id(p): (p, i) for i in infos for p in _pairings(rows, [i.utterances])}
            best = {owners[id(p)][1] for p in _best([p for p, _ in owners.values()])}
            if len(best) == 1:
                (info,) = best
                same = info is batch.info
                utterances = batch.utterances if same else info.utterances
                return batch._replace(info=info, utterances=utterances, rivals=())
    return batch


def _contents(rows: LossRows) -> tuple[object, ...]:
    """Frames and tokens go in pairs, since a loss may give each row another's transcript."""
    tokens = map(tuple, rows.tokens()) if rows.tokens else [()] * len(rows.frames)
    return tuple(sorted(zip(rows.frames, tokens)))


def _orders_of(batches: list[Sequence[Utterance]]) -> list[Sequence[Utterance]]:
    """Each batch alone, and the batches joined into one."""
    sizes = range(1, min(len(batches), _MOST_JOINED) + 1) if len(batches) < 5 else (1,)
    joined = (each for size in sizes for each in permutations(batches, size))
    return [tuple(chain.from_iterable(each)) for each in joined if all(each)]


def _pairings(rows: LossRows, orders: Sequence[Sequence[Utterance]]) -> list[_Pairing]:
    """The ways to give every row an utterance: in order, or repeated whole, as in CR-CTC."""
    count, found = len(rows.frames), []
    places = list(range(count))
    if rows.segments is not None:
        segments = rows.segments
        places = sorted(range(len(segments)), key=lambda i: (segments[i], rows.frames[i]))
    for utterances in map(list, orders):
        if not utterances or not places or count % len(utterances):
            continue
        times = count // len(utterances)
        if times > 1:
            repeats = utterances * times, [each for each in utterances for _ in range(times)]
            pairings = (_Pairing(rows, each, places) for each in repeats)
            found += [pairing for pairing in pairings if _copies_agree(pairing)]
            continue
        if rows.segments is not None and len({each.row for each in utterances}) < count:
            # Packed rows hold several utterances, which only their starts tell apart.
            packed = sorted(utterances, key=lambda each: (each.row, each.start, each.length))
            if [each.row for each in packed] == [rows.segments[place][0] for place in places]:
                utterances = packed
        elif rows.segments is not None:
            utterances.sort(key=lambda each: each.row)
        found.append(_Pairing(rows, utterances, places))
    return found


def _copies_agree(pairing: _Pairing) -> bool:
    shown: dict[int, object] = {}
    rows = zip(pairing.frames, pairing.tokens or [()] * len(pairing.frames))
    return all(shown.setdefault(id(u), row) == row for u, row in zip(pairing.utterances, rows))


def _best(pairings: list[_Pairing]) -> list[_Pairing]:
    """Among several, a pairing must fit one rate of subsampling and the transcripts."""
    fitting = [p for p in pairings if order.on_one_line(p.lengths, p.frames)]
    best = [p for p in fitting if p.spelled] or [p for p in fitting if not p.contradicts_sizes()]
    # A batch that does not fit in its own order may still be the one, if the loss reordered it.
    if any(other.fits_reordered(each) for other in pairings if other not in best for each in best):
        return []
    return best
