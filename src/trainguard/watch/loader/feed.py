"""What one guarded loader keeps from epoch to epoch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

from torch import nn

from ...batch.cuts.manifests import Manifests
from ...batch.items.contents import Item
from ...batch.items.datasets import Datasets
from ...batch.items.matching import RowOrder, by_loading_alone
from ...batch.items.names import ItemNames, rank_suffix
from ...explain.batch.alone import Alone
from ...explain.batch.load_errors import LoadErrors
from ...failures import unless_fatal
from ...incidents.findings import Utterance, ids_of
from ...incidents.reporter import Reporter
from ...layouts import read_view
from ...monitors.protocol import Monitors
from .. import training
from ..batch_info import Source
from .batches import BatchGuard
from .checked import Checked
from .exclusion import Excluded, Exclusion
from .notes import Loading, Notes, Pickled
from .options import FetchOptions
from .plan import BatchPlan
from .reloading import reloading
from .replacement import LastGoodBatch
from .rewiring import Rewiring
from .samplers import shuffles, sizes_vary


class LoaderParts(NamedTuple):
    """What all the loaders of one guard share."""

    reporter: Reporter
    batches: BatchGuard
    load_errors: LoadErrors
    models: Callable[[], Sequence[nn.Module]]
    datasets: Datasets
    monitors: Monitors


class LoaderOptions(NamedTuple):
    training: bool | None = None
    exclude: Excluded = Excluded()
    # For trainers, which plan by a number of batches: a lost training batch still takes its turn.
    keeps_count: bool = False
    # The dataset as it was before a trainer removed its column of ids.
    named_dataset: Any = None
    # It is told the number of each batch within its pass, before that batch is loaded.
    before_loading: Callable[[int], None] | None = None
    # It is asked at the start of a pass. What it gives is told the gaps and the rows of each batch.
    gaps_taker: Callable[[], Callable[[tuple[int, ...], int | None], None] | None] | None = None
    # It is the rest of an epoch, of which nothing may be left.
    is_remainder: bool = False
    # A stream is resumed by reading so many batches again, which nothing trains on.
    unused_batches: int = 0
    # What reads it asks for a batch before it passes the last one on, as Accelerate does.
    is_read_ahead: bool = False
    # It is called at the end of a pass whose last batch was left out.
    on_last_left_out: Callable[[], None] | None = None
    # All ranks take part in loading each batch, so one that read on by itself would hang.
    is_collective: bool = False

    def over(self, earlier: LoaderOptions) -> LoaderOptions:
        """For a loader that is wrapped a second time, as by an integration."""
        pairs = zip(self, earlier)
        merged = LoaderOptions(*(old if new is None else new for new, old in pairs))  # type: ignore[arg-type]
        return merged._replace(
            exclude=self.exclude | earlier.exclude,
            keeps_count=self.keeps_count or earlier.keeps_count,
        )


class Items(NamedTuple):
    names: list[Utterance]
    # It collates the items at these places with the user's own function.
    load: Callable[[list[int]], Checked]
    # The ids of those among these rows whose items can be loaded with no NaN and no inf.
    finite_again: Callable[[Sequence[Utterance]], set[str]]

    def among(self, held: Sequence[Utterance]) -> Items:
        """Those that are left in a batch which has lost rows, if all its rows have names."""
        ids = {each.id for each in held}
        left = [at for at, name in enumerate(self.names) if name.id in ids]
        if not 0 < len(left) == len(held):
            return self
        names = [self.names[at]._replace(row=row) for row, at in enumerate(left)]
        return self._replace(names=names, load=lambda keep: self.load([left[row] for row in keep]))


class Feed:
    def __init__(self, loader: Any, parts: LoaderParts, options: LoaderOptions) -> None:
        self.loader, self.parts, self.options = loader, parts, options
        self.manifests, self._made_after = Manifests(loader), parts.datasets.named
        self.exclusion = Exclusion(options.exclude, self.manifests)
        self.rewiring = Rewiring(loader, self.exclusion)
        # How many passes in a row have given no batch, and whether any has given one.
        self.empty_passes, self.has_yielded = 0, False
        self.plan, self.row_order = BatchPlan(), RowOrder()
        self.source = self.new_source()
        self.last_good = LastGoodBatch(parts.reporter.log)

    def new_source(self, is_probe: bool = False) -> Source:
        # The tracker keeps a source for a while, and must not keep its loader's workers.
        method, manifests = weakref.WeakMethod(self._look_up), self.manifests

        def look_up(utterances: Sequence[Utterance]) -> list[Utterance]:
            by_loading = method()
            return list(
                map(manifests.look_up, by_loading(utterances) if by_loading else utterances)
            )

        options, loader = self.options, self.loader
        facts = sizes_vary(loader), is_probe, self.plan, options.is_read_ahead, shuffles(loader)
        return Source(options.training, look_up, lambda: method() is not None, *facts)

    def note_pass(self, batches: int) -> None:
        self.empty_passes = 0 if batches else self.empty_passes + 1
        self.has_yielded |= bool(batches)

    def expects_training(self) -> bool:
        return training.of_fetch(self.source, self.parts.models())[0]

    def fetch_options(self) -> FetchOptions:
        reporter, exclude = self.parts.reporter, self.options.exclude
        policy, repeats, setup = reporter.policy, 0, {}
        with reporter.log.survives("look at what a loader is built from"):
            repeats = self.manifests.repeats if self.rewiring.samples_cuts else 0
            reporter.setup.note_collate(getattr(self.loader, "collate_fn", None))
            setup = reporter.setup.digests() if exclude.quarantined else {}
        return FetchOptions(
            max_abs=policy.limits.max_abs,
            raises=not policy.intervenes("load-error"),
            redraws_noise=policy.intervenes("non-finite-input"),
            bad_noise=frozenset(self.parts.load_errors.noise_files),
            exclude=exclude,
            setup=setup,
            repeats=repeats,
            names=self.names,
            layout=policy.settings.layout,
            row_order=self.row_order,
        )

    @cached_property
    def names(self) -> ItemNames:
        dataset = self.options.named_dataset
        if dataset is None:
            dataset = getattr(self.loader, "dataset", self.loader)
        suffix = ""
        with self.parts.reporter.log.survives("find the names of a dataset's items"):
            trains = self.expects_training()
            suffix = self.parts.datasets.suffix_for(dataset, trains, self, self._made_after)
            suffix += rank_suffix(self.loader)
            return ItemNames(dataset, suffix)
        return ItemNames(None, suffix)

    def items_of(self, notes: Notes | Pickled) -> Callable[[], Items | None]:
        """What loads some of a batch's items again. It keeps neither the loader nor the batch."""
        return partial(_items_of, weakref.ref(self), notes)

    def load_again(self, items: Sequence[Item]) -> Loading:
        fetcher = self.rewiring.fetcher(self.fetch_options()._replace(exclude=Excluded()))
        if fetcher is None:
            raise LookupError("an iterable dataset cannot be asked for an item")
        return reloading(self.loader, partial(fetcher.load_together, [i.index for i in items]))

    def collate_again(self, items: Sequence[Item], keep: list[int]) -> Checked:
        batch, notes = self.load_again([items[at] for at in keep])
        named = notes.without_layout(batch, self.row_order)
        # A place in this batch is none in the one that the loader gave.
        return Checked(batch, named) if all(each.id for each in named) else Checked(batch)

    def finite_again(self, items: Sequence[Item], rows: Sequence[Utterance]) -> set[str]:
        own = [item for item in items if item.name.id in ids_of(rows)]
        answers = self.each_alone(own, Alone.is_finite_at_some_draw) if own else ()
        return {item.name.id for item in compress(own, answers)}

    def _look_up(self, utterances: Sequence[Utterance]) -> Sequence[Utterance]:
        if not any(each.among for each in utterances):
            return utterances
        layout = self.parts.reporter.policy.settings.layout
        items = {item.name.id: item for u in utterances if u.among for item in u.among.items}
        batches = zip(items, self.each_alone(list(items.values())))
        views = {name: read_view(each, layout) for name, each in batches if each is not None}
        return [
            by_loading_alone(each, lambda item: views.get(item.name.id)) if each.among else each
            for each in utterances
        ]

    def each_alone(
        self, items: Sequence[Item], load: Callable[[Alone, Any], Any] = Alone.batch
    ) -> list[Any]:
        """What `load` gives for each item, or `None` where that cannot be had."""
        fetcher = self.rewiring.fetcher(self.fetch_options())
        if fetcher is None:
            return [None] * len(items)
        alone = fetcher.alone()
        # With spawned workers no item can be loaded again.
        every = unless_fatal(
            partial(reloading, inits=True),
            self.loader,
            lambda: [unless_fatal(load, alone, i.index) for i in items],
        )
        return every or [None] * len(items)


def _items_of(reference: weakref.ref[Feed], notes: Notes | Pickled) -> Items | None:
    feed, items = reference(), notes.open().items
    if feed is None or not items or any(item.index is None for item in items):
        return None
    names = [item.as_utterance(at) for at, item in enumerate(items)]
    return Items(names, partial(feed.collate_again, items), partial(feed.finite_again, items))
