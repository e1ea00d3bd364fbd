"""A row's NaN or inf may not be its own: a collate function spreads one, and noise brings one."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ...incidents.findings import Finding, Utterance, ids_of
from ...incidents.text import some
from ...layouts.view import BatchView
from ...watch.loader.checked import Options

_AT_RANDOM = "Check the noise and the other random augmentations of the dataset."
_TOGETHER = "Check the collate function, and the random augmentations of the dataset."
IN_THE_LOOP = "Check the augmentations and the features that your loop computes."


class Traced(NamedTuple):
    # No row is blamed in them for what another has done to it.
    findings: list[Finding]
    # If the collate function has spread a NaN: that finding, and the places of the items at fault.
    spread: Finding | None = None
    sources: tuple[int, ...] = ()


def traced(findings: list[Finding], view: BatchView, options: Options) -> Traced:
    bad = next((f for f in findings if f.code == "non-finite-input" and f.culprits), None)
    if bad is None:
        return Traced(findings)
    flat = next((each for each in findings if each.code == "constant-input"), None)
    every = range(len(view.utterances))
    is_zeroed = flat is not None and bool(flat.rows[1:]) and {*bad.rows, *flat.rows} == set(every)
    spoilt = view.utterances if is_zeroed else bad.culprits
    sources = options.origin().sources_of_nan(spoilt) if options.origin else None
    blamed = bad if sources is None else _with_sources(bad, list(sources.values()))
    if is_zeroed:
        found = f"{blamed.found} All other rows are constant, as after a division by that."
        blamed = replace(blamed, found=found, rows=tuple(every), drops=tuple(view.utterances))
        findings = [each for each in findings if each is not flat]
    findings = [blamed if each is bad else each for each in findings]
    return Traced(findings, blamed, tuple(sources)) if sources else Traced(findings)


def confirmed(finding: Finding, options: Options) -> Finding:
    """Only an item that is bad whenever it is loaded goes into the quarantine."""
    if finding.code != "non-finite-input" or not finding.culprits:
        return finding
    if options.was_sound:
        found = f"{finding.found} The batch had passed the loader's check."
        return replace(finding, found=found, fix=IN_THE_LOOP, culprits=())
    if options.origin is None:
        return finding
    return acquitted(finding, options.origin().sound_again(finding.culprits))


def acquitted(finding: Finding, sound: set[str]) -> Finding:
    """`sound` are the ids of the culprits that were finite when they were loaded again."""
    if not sound:
        return finding
    guilty = tuple(each for each in finding.culprits if each.id not in sound)
    cause = "another row, or a random draw" if guilty else "a random draw"
    found = f"{finding.found} Loaded again, {some(sorted(sound))} is finite, so that came from "
    fix, named = finding.fix if guilty else _AT_RANDOM, guilty or finding.named
    return replace(finding, found=f"{found}{cause}.", fix=fix, named=named, culprits=guilty)


def _with_sources(finding: Finding, sources: list[Utterance]) -> Finding:
    rows = len(finding.culprits)
    if sources:
        found = f"{some(ids_of(sources))} gives NaN, inf or a huge value when loaded alone, and "
        found += f"the collate function has spread that to {rows} of its batch's rows."
    else:
        found = f"the rows of {some(ids_of(finding.culprits))} hold NaN, inf or a huge value. None "
        found += "does when loaded again alone, so which is the cause is not known."
        finding = replace(finding, fix=_TOGETHER)
    return replace(finding, found=found, named=tuple(sources), culprits=tuple(sources))
