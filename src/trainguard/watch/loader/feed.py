"""What one guarded loader keeps from epoch to epoch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from ... import tree
from ...batch.cuts.manifests import Manifests
from ...batch.items.contents import Item
from ...batch.items.matching import RowOrder, by_loading_alone
from ...batch.items.names import Datasets, ItemNames, length_of, rank_suffix
from ...explain.batch.load_errors import LoadErrors
from ...failures import is_fatal
from ...incidents.findings import Utterance
from ...incidents.reporter import Reporter
from ...layouts import read_view
from ...layouts.view import BatchView
from ...randomness import RandomState
from .. import training
from ..tracker import Source
from .batches import BatchGuard
from .exclusion import Exclusion
from .fetch import FetchOptions
from .plan import BatchPlan
from .replacement import LastGoodBatch
from .rewiring import Rewiring
from .screen import has_nan


class LoaderParts(NamedTuple):
    """What all the loaders of one guard share."""

    reporter: Reporter
    batches: BatchGuard
    load_errors: LoadErrors
    models: Callable[[], Sequence[nn.Module]]
    datasets: Datasets


class LoaderOptions(NamedTuple):
    training: bool | None = None
    exclude: frozenset[str] = frozenset()
    # For trainers that plan by `len(loader)`: a lost training batch still takes its turn.
    keeps_count: bool = False
    # The dataset as it was before a trainer removed its column of ids.
    named_dataset: Any = None
    # It is told the number of each batch within its pass, before that batch is loaded.
    before_loading: Callable[[int], None] | None = None

    def over(self, earlier: LoaderOptions) -> LoaderOptions:
        """For a loader that is wrapped a second time, as by an integration."""
        pairs = zip(self, earlier)
        merged = LoaderOptions(*(old if new is None else new for new, old in pairs))  # type: ignore[arg-type]
        return merged._replace(
            exclude=self.exclude | earlier.exclude,
            keeps_count=self.keeps_count or earlier.keeps_count,
        )


class Feed:
    def __init__(self, loader: Any, parts: LoaderParts, options: LoaderOptions) -> None:
        self.loader, self.parts, self.options = loader, parts, options
        self.manifests = Manifests(loader)
        self.exclusion = Exclusion(options.exclude, self.manifests)
        self.rewiring = Rewiring(loader, self.exclusion)
        self.source = self.new_source()
        self.plan, self.row_order = BatchPlan(), RowOrder()
        self.last_good = LastGoodBatch(parts.reporter.log)

    def new_source(self) -> Source:
        # The tracker keeps a source for a while, and must not keep its loader's workers.
        method, manifests = weakref.WeakMethod(self._look_up), self.manifests

        def look_up(utterances: Sequence[Utterance]) -> list[Utterance]:
            by_loading = method()
            return list(
                map(manifests.look_up, by_loading(utterances) if by_loading else utterances)
            )

        return Source(self.options.training, look_up)

    def keeps_count(self) -> bool:
        # lhotse's loaders have no length, and so nobody can plan by it.
        return self.options.keeps_count and bool(length_of(self.loader))

    def expects_training(self) -> bool:
        return training.of_fetch(self.source, self.parts.models())[0]

    def fetch_options(self) -> FetchOptions:
        policy = self.parts.reporter.policy
        raises = not policy.intervenes("load-error")
        return FetchOptions(
            policy.limits.max_abs,
            raises,
            self.options.exclude,
            self.names,
            policy.settings.layout,
            self.row_order,
        )

    @cached_property
    def names(self) -> ItemNames:
        dataset = self.options.named_dataset
        if dataset is None:
            dataset = getattr(self.loader, "dataset", self.loader)
        suffix = ""
        with self.parts.reporter.log.survives("find the names of a dataset's items"):
            suffix = self.parts.datasets.suffix_for(dataset, self.expects_training(), self)
            suffix += rank_suffix(self.loader)
            return ItemNames(dataset, suffix)
        return ItemNames(None, suffix)

    def items_with_nan(self, items: Sequence[Item]) -> list[Utterance]:
        with self._loading_alone() as load:
            return [item.name for item in items if has_nan(tree.tensors(load(item)))]

    def _look_up(self, utterances: Sequence[Utterance]) -> Sequence[Utterance]:
        if not any(each.among for each in utterances):
            return utterances
        layout, views = self.parts.reporter.policy.settings.layout, {}
        with self._loading_alone() as load:

            def view_of(item: Item) -> BatchView | None:
                if item.name.id not in views:
                    batch = load(item)
                    views[item.name.id] = None if batch is None else read_view(batch, layout)
                return views[item.name.id]

            return [by_loading_alone(u, view_of) if u.among else u for u in utterances]

    @contextmanager
    def _loading_alone(self) -> Iterator[Callable[[Item], Any]]:
        """Gives a function that collates one item here, and leaves the random streams alone."""
        fetcher = self.rewiring.fetcher(self.fetch_options())

        def load(item: Item) -> Any:
            try:
                return None if fetcher is None else fetcher.load_alone(item.index)
            except Exception as error:
                # A dataset may open its files only in a worker.
                if is_fatal(error):
                    raise
                return None

        with RandomState.capture().borrowed():
            yield load
