"""Protects the statistics of SpeechBrain's `InputNormalization`, which are plain attributes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..compat.compiling import eager
from ..compat.devices import world_size
from ..compat.modules import Hooks
from ..incidents.findings import Finding
from ..incidents.reporter import Reporter

_CODE = "non-finite-buffer"
_ROW_DROPPED = "non-finite-loss", "dropped"
_STATISTICS = ("count", "glob_mean", "glob_std")


class Normalizations:
    """An update replaces each tensor and never writes into it, so no copy is needed."""

    def __init__(self, reporter: Reporter, modules: Iterable[tuple[str, nn.Module]]) -> None:
        self._reporter = reporter
        found = {id(m): (n, m) for n, m in modules if all(k in vars(m) for k in _STATISTICS)}
        self._modules = list(found.values())
        self._before_batch: list[dict[str, Any]] = []
        self._before_forward: dict[str, Any] = {}
        self._spoilt: dict[str, None] = {}
        self._hooks = Hooks()
        for _, module in self._modules:
            self._hooks.add(module, eager(self._save))
            self._hooks.add(module, eager(self._check), after=True)

    def begin_batch(self) -> None:
        self._before_batch = [_statistics(module) for _, module in self._modules]
        if self._reporter.policy.intervenes(_CODE):
            self._hooks.attach()

    def end_batch(self, skipped: bool) -> None:
        self._hooks.detach()
        spoilt, self._spoilt = list(self._spoilt), {}
        # Ranks share these statistics, and only a NaN in them shows on all ranks alike.
        if skipped and world_size() == 1:
            for (_, module), before in zip(self._modules, self._before_batch):
                vars(module).update(before)
        # A batch or a row that is left out takes its statistics with it, and is on record already.
        if skipped or not spoilt:
            return
        reporter, tracker = self._reporter, self._reporter.tracker
        infos = [each.info for each in tracker.recently_computed()[-1:]] or [tracker.upcoming(True)]
        if _ROW_DROPPED not in infos[0].reported:
            found = f"the statistics of {', '.join(spoilt)} are non-finite."
            wording: Any = {"repaired": "Restored the statistics."}
            finding = Finding(_CODE, found, "repaired", wording=wording, module=spoilt[0])
            reporter.report(infos, reporter.policy.decide([finding], can_skip=False))

    def _save(self, module: nn.Module, *call: Any) -> None:
        self._before_forward = _statistics(module)

    def _check(self, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        """Returns the output to use, if not the module's own."""
        if module.glob_mean is self._before_forward["glob_mean"]:
            return None
        # The module has just waited for the device itself, to count its frames.
        if (module.glob_mean + module.glob_std).isfinite().all():
            return None
        vars(module).update(self._before_forward)
        self._spoilt.update({name: None for name, each in self._modules if each is module})
        if not module.count:
            return None
        # The statistics have spread the NaN to every row of every rank. The earlier ones do not.
        try:
            module.training = False
            return module.forward(*args, **kwargs)
        finally:
            module.training = True


def _statistics(module: nn.Module) -> dict[str, Any]:
    return {name: vars(module)[name] for name in _STATISTICS}
