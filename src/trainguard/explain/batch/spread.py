"""A row's NaN or inf may not be its own: a collate function spreads one, and noise brings one."""

from __future__ import annotations

from dataclasses import replace

from ...incidents.findings import Finding, ids_of
from ...incidents.text import some
from ...layouts.view import BatchView
from ...watch.loader.checked import Options

_AT_RANDOM = "Check the noise and the other random augmentations of the dataset."
_TOGETHER = "Check the collate function, and the random augmentations of the dataset."
_IN_THE_LOOP = "Check the augmentations and the features that your loop computes."


def traced(findings: list[Finding], view: BatchView, options: Options) -> list[Finding]:
    """The findings, with no row blamed for what another has done to it."""
    bad = next((f for f in findings if f.code == "non-finite-input" and f.culprits), None)
    if bad is None:
        return findings
    flat = next((each for each in findings if each.code == "constant-input"), None)
    blamed, every = _with_sources(bad, options), range(len(view.utterances))
    if flat is not None and flat.rows[1:] and {*bad.rows, *flat.rows} == set(every):
        found = f"{blamed.found} All other rows are constant, as after a division by that."
        blamed = replace(blamed, found=found, rows=tuple(every), drops=tuple(view.utterances))
        findings = [each for each in findings if each is not flat]
    return [blamed if each is bad else each for each in findings]


def confirmed(finding: Finding, options: Options) -> Finding:
    """Only an item that is bad whenever it is loaded goes into the quarantine."""
    if finding.code != "non-finite-input" or not finding.culprits:
        return finding
    if options.was_sound:
        found = f"{finding.found} The batch had passed the loader's check."
        return replace(finding, found=found, fix=_IN_THE_LOOP, culprits=())
    if options.origin is None:
        return finding
    sound = options.origin().sound_again(finding.culprits)
    if not sound:
        return finding
    guilty = tuple(each for each in finding.culprits if each.id not in sound)
    cause = "another row, or a random draw" if guilty else "a random draw"
    found = f"{finding.found} Loaded again, {some(sorted(sound))} is finite, so its NaN came from "
    fix, named = finding.fix if guilty else _AT_RANDOM, guilty or finding.named
    return replace(finding, found=f"{found}{cause}.", fix=fix, named=named, culprits=guilty)


def _with_sources(finding: Finding, options: Options) -> Finding:
    sources = options.origin().sources_of_nan(finding.culprits) if options.origin else None
    if sources is None:
        return finding
    rows = len(finding.culprits)
    if sources:
        found = f"{some(ids_of(sources))} gives NaN, inf or a huge value when loaded alone, and "
        found += f"the collate function has spread that to {rows} of its batch's rows."
    else:
        found = f"the rows of {some(ids_of(finding.culprits))} hold NaN, inf or a huge value. None "
        found += "does when loaded again alone, so which is the cause is not known."
        finding = replace(finding, fix=_TOGETHER)
    return replace(finding, found=found, named=tuple(sources), culprits=tuple(sources))
