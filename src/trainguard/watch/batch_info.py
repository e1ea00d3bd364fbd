"""What is known of a loader, of a batch, and of a batch as one call holds it.

Only `BatchTracker` assigns to their fields, but for those that `LoaderPasses` sets for each pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..batch.utterances import NO_UTTERANCES, Utterances
from ..incidents.findings import Utterance, ids_of
from ..incidents.position import Place, Position
from ..tree import Path


class Stage:
    """Plain numbers, since a member of an enum is slow to look up."""

    LOADED = 0
    # A guarded loss has returned. Evaluation ends here.
    COMPUTED = 1
    # A backward pass has reached that loss.
    ACCUMULATED = 2
    # Its gradients were used or cleared, or nothing of it passed the checks.
    DONE = 3


@dataclass(eq=False)
class Source:
    """One guarded loader."""

    # The user's `training` argument.
    declared: bool | None
    # Gives utterances the names that they have in the user's manifest or dataset. It may be slow.
    look_up: Callable[[Sequence[Utterance]], list[Utterance]]
    # Whether the user still has the loader. A loop may wrap a new one in each epoch.
    exists: Callable[[], bool]
    # Its batches differ in their number of rows, so nobody can gather a result for each row.
    varies: bool = False
    # Its batches only try the memory, as icefall's before training, until one is stepped on.
    is_probe: bool = False
    # The loader's `BatchPlan`.
    plan: Any = None
    # Until its pass ends, the loop cannot have its latest batch yet.
    is_read_ahead: bool = False
    # It is `None` for a sampler that is not torch's own.
    shuffles: bool | None = None
    # Whether its order says that it trains, until the loop has had a batch of this pass.
    presumed: bool | None = None
    # How often it has been started, and how many batches all loaders had given at the last start.
    passes: int = 0
    began_at: int = 0
    # The utterances of its latest pass, and whether the last batch of that was evaluation.
    seen: int = 0
    lost: int = 0
    excluded: int = 0
    # Those of the lost that only add zero to the loss, as the user has asked, and run as before.
    zeroed: int = 0
    evaluates: bool = False
    # For each state of (model.training, gradients enabled): whether its last such batch trained.
    trained: dict[tuple[bool, bool], bool] = field(default_factory=dict)


class BatchInfo:
    """What the guard knows of one batch. It holds no tensor."""

    # Each of these keeps its default through a clean step, or is set once.
    source: Source | None = None
    fetched_in = True, True
    # Those that the loader passed on. It is empty if the layout is unknown.
    utterances = NO_UTTERANCES
    stage = Stage.LOADED
    lost = 0
    dropped: frozenset[tuple[int, int]] = frozenset()
    # The code of the fault for which it was skipped.
    skipped_for: str | None = None
    # The code and action of each incident, so that a second check of the batch repeats none.
    reported: tuple[tuple[str, str], ...] = ()
    # The loss functions whose result for this batch went through a backward pass.
    trained_by: tuple[int, ...] = ()
    # It takes the place of a lost batch, and must add to no gradient and no score.
    dummy = False
    # The rows that are only copies of others, and how many rows it has with them.
    gaps: tuple[int, ...] = ()
    rows = 0
    # For an unknown layout: gives the `Items` that it was collated from, if they can be had.
    items: Callable[[], Any] | None = None
    # For a known layout to which the user may have added fields: its `Collator`.
    collator: Any = None
    # The guard has taken rows out of it, and the model may not take what is left.
    is_remade = False
    # The guard has let a length past the width through, and the loss may not take that.
    is_cut_short = False
    # The loop trains once more on a batch that its loader gave once.
    is_repeat = False
    # It is run as training is, and counts as no step.
    is_probe = False
    position: Position | None = None
    replaces: BatchInfo | None = None
    # A loop may slice its batch. Each part knows the whole, which knows the sizes of those taken.
    whole: BatchInfo | None = None
    parts: tuple[int, ...] = ()

    def __init__(self, serial: int, step: int, training: bool, size: int, name: str = "") -> None:
        self.serial, self.step, self.training = serial, step, training
        # How many utterances it counts as, those that failed to load included.
        self.size = size
        # It leads the ids of rows that have none, as in "batch 12 row 3".
        self.name = name

    def has_logged(self, code: str) -> bool:
        return (code, "logged") in self.reported

    @property
    def where(self) -> Place:
        return Place(self.step, self.position, self.training)


class CallBatch(NamedTuple):
    """A batch as one call holds it. The user may have sorted or filtered its rows on the way."""

    info: BatchInfo
    utterances: Utterances
    # Where it is in `(args, kwargs)`. It is `None` if its tensors were passed one by one.
    path: Path | None = None
    # The call's inputs are known to have their rows in the order of `utterances`.
    in_order: bool = False
    # Other batches in flight that it may be instead. If there are any, `info` is a guess.
    rivals: tuple[BatchInfo, ...] = ()
    # After a fault, its values have shown that the loop has done nothing to it but move it.
    is_whole: bool = False


def certain_utterances(batches: Sequence[CallBatch]) -> Utterances:
    if len(batches) == 1 and not batches[0].rivals:
        return batches[0].utterances
    return Utterances.of(each for b in batches if not b.rivals for each in b.utterances)


def candidate_ids(batches: Iterable[CallBatch]) -> list[str]:
    """Every id that the call may hold."""
    groups = (g for b in batches for g in (b.utterances, *(r.utterances for r in b.rivals)))
    return list(ids_of(itertools.chain.from_iterable(groups)))
