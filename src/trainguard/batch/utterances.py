"""The utterances of one batch: plain columns for the screen, and `Utterance`s only on demand."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from ..incidents.findings import Utterance, ids_of


class Columns(NamedTuple):
    """What a batch shows of its utterances. A column that it does not hold is empty."""

    lengths: Sequence[int] = ()
    # Texts, or lists of token ids.
    transcripts: Sequence[Any] = ()
    token_counts: Sequence[int] = ()
    starts: Sequence[int] = ()
    # Without it, each utterance has the row of its own index.
    rows: Sequence[int] = ()
    # The ids that the batch itself shows.
    labels: Sequence[Any] = ()


class Ids(NamedTuple):
    """One string for each utterance, which is empty if only its place in the batch is known."""

    shown: Sequence[str]
    # `cuts.repeat` gives a cut another id in each epoch, and these stay the same.
    steady: Sequence[str]


class Utterances(Sequence[Utterance]):
    """It holds no tensor, so it stays true whatever becomes of its batch."""

    _made: tuple[Utterance, ...] | None = None

    def __init__(
        self, columns: Columns, make: Callable[[], Iterable[Utterance]], ids: Ids | None = None
    ) -> None:
        self.columns, self._make, self.known_ids = columns, make, ids

    @classmethod
    def of(cls, utterances: Iterable[Utterance], columns: Columns | None = None) -> Utterances:
        made = tuple(utterances)
        return cls(columns or Columns([each.length for each in made]), made.__iter__)

    @property
    def ids(self) -> Ids:
        if self.known_ids is None:
            shown = ["" if each.positional or not each.proven else each.id for each in self]
            steady = [name and (each.unrepeated or name) for name, each in zip(shown, self)]
            self.known_ids = Ids(shown, steady)
        return self.known_ids

    def ids_in(self, batch: str) -> Sequence[str]:
        """As `ids_of`, without making the utterances where that can be done."""
        shown = self.ids.shown
        if all(shown):
            return list(dict.fromkeys(shown))
        if any(shown) or self._made is not None:
            return ids_of(self)
        return [f"{batch} row {row}" for row in self.columns.rows or range(len(shown))]

    def __len__(self) -> int:
        return len(self.columns.lengths)

    def __iter__(self) -> Iterator[Utterance]:
        return iter(self._all())

    def __getitem__(self, index: Any) -> Any:
        return self._all()[index]

    def sealed(self) -> Utterances:
        """For a worker to send: the ids, and the rest as bytes that a clean step never opens."""
        return Utterances(self.columns, partial(pickle.loads, pickle.dumps(self._all())), self.ids)

    def _all(self) -> tuple[Utterance, ...]:
        if self._made is None:
            # The stall watch may get here from its own thread, and a row's identity must stay.
            made = tuple(self._make())
            self._made = self._made or made
        return self._made


NO_UTTERANCES = Utterances.of(())


def from_columns(
    columns: Columns,
    names: Callable[[], Sequence[Utterance]] | None = None,
    cuts: Sequence[Any] = (),
) -> Utterances:
    """`names` gives the fields that say which utterance each is. It may keep `cuts` to do so."""
    if names is not None and cuts and getattr(cuts[0], "is_in_memory", False):
        # Utterances outlive their batch, and must not keep its audio.
        names = partial(tuple, names())
    unnamed = [""] * len(columns.lengths)
    ids = Ids(unnamed, unnamed) if names is None else None
    return Utterances(columns, partial(_made_from, columns, names), ids)


def _made_from(
    columns: Columns, names: Callable[[], Sequence[Utterance]] | None
) -> Iterable[Utterance]:
    """A column of another size, which makes the batch malformed, is left out."""
    size = len(columns.lengths)

    def column(values: Sequence[Any], default: Iterable[Any]) -> Iterable[Any]:
        return values if len(values) == size else default

    spans = map(
        Utterance,
        repeat(""),
        column(columns.rows, range(size)),
        column(columns.starts, repeat(0)),
        columns.lengths,
        column(columns.transcripts, repeat(None)),
        column(columns.token_counts, repeat(None)),
    )
    named = list(names()) if names else []
    if len(columns.labels) == size:
        blank = [Utterance("")] * size
        named = [n._replace(label=label) for n, label in zip(named or blank, columns.labels)]
    return map(Utterance.named_as, spans, named) if len(named) == size else spans
