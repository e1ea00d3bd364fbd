"""Knows which loaders are in a pass over their data, and which of them are read together."""

from __future__ import annotations

from .batch_info import BatchInfo, Source, Stage
from .tracker import BatchTracker


def _is_done(info: BatchInfo) -> bool:
    """For a batch that a loss has had. In training, another may still want it before the step."""
    return not info.training or info.stage == Stage.DONE


class LoaderPasses:
    def __init__(self, tracker: BatchTracker) -> None:
        self._tracker = tracker
        # The loaders whose latest pass has not been summed up yet.
        self._open: dict[Source, None] = {}

    def start(self, source: Source) -> None:
        source.passes, source.began_at = source.passes + 1, self._tracker.loads
        source.seen = source.lost = source.excluded = source.zeroed = 0
        self._open[source] = None
        self._tracker.handouts.start_epoch(source, _is_done)

    def starts_beside_other(self, source: Source) -> bool:
        """Whether another loader has begun too, as `zip` starts all and then reads each in turn."""
        read = [info.source for info in self._tracker.loaded_since_step() if info.training]
        return any(
            each in read or not (each.seen or each.declared is False)
            for each in self._others(source)
        )

    def began_with_other(self, source: Source) -> bool:
        """For evaluation: whether another loader began with it, before either had given a batch."""
        others = self._others(source)
        return any(each.began_at == source.began_at and not each.declared for each in others)

    def close(self, only: Source | None = None) -> list[Source]:
        """The evaluation loaders whose latest pass is over, each once."""
        over = [s for s in list(self._open) if s is only or (only is None and s.evaluates)]
        for source in over:
            self._open.pop(source, None)
        return [source for source in over if source.evaluates]

    def _others(self, source: Source) -> list[Source]:
        return [each for each in list(self._open) if each is not source and not each.is_probe]
