"""What a guard has found, from one utterance's fault to the incident that reports it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .codes import CODES
from .position import Place
from .record import Incident
from .text import printable, some

Action = Literal["repaired", "dropped", "skipped", "logged", "raised"]

EVALUATION_SET = " of the evaluation set"


class CutTraces(NamedTuple):
    """What is left of a manifest's cut after lhotse has renamed it."""

    id: str
    supervision: str | None
    recording: str | None
    start: float
    duration: float
    has_features: bool
    # Its recording carries a transform, such as a change of speed.
    perturbed: bool
    # Where its audio is, or else its features. No transform changes that.
    source: str | None
    supervisions: int
    # The sampler gave it this id, so the dataset's own transforms have had no part in it.
    is_sampled: bool


class Utterance(NamedTuple):
    """One transcribed span of one row of a batch."""

    id: str
    row: int = 0
    start: int = 0
    length: int = 0
    # A text or a list of token ids, if the batch holds either.
    transcript: Any = None
    token_count: int | None = None
    # The batch's `serial` and this utterance's place in it as loaded. Repairs change neither.
    key: tuple[int, int] | None = None
    # The id that the batch itself shows, which a transform may have changed.
    label: str | None = None
    recording: str | None = None
    # Other ids under which the user may know it.
    aliases: tuple[str, ...] = ()
    # Set for a cut, whose `id` may not be the one in the user's manifest.
    traces: CutTraces | None = None
    # The id is only a place in a batch or dataset, so no manifest holds it.
    positional: bool = False
    # If not, `id` only describes a row for a message, and is never given as an id.
    proven: bool = True
    # The id is an index into a dataset, as in "item 17".
    is_index: bool = False
    # Set if it is one of several items of a dataset, which only loading them again tells apart.
    among: Any = None
    # In an unknown layout, the texts and tokens of its item stand for its transcript.
    texts: Any = None
    # The file that is at fault, if one is.
    file: str | None = None
    # The id without what `cuts.repeat` has added for this epoch.
    unrepeated: str | None = None
    # The single whole numbers of its item, such as its class.
    classes: tuple[int, ...] = ()

    @property
    def all_ids(self) -> tuple[str, ...]:
        return (self.id, *self.aliases)

    def named_as(self, other: Utterance) -> Utterance:
        """This span and transcript, with everything that tells which utterance `other` is."""
        return Utterance._make((other.id, *self[1:6], *other[6:]))


def item_named(index: object, suffix: str = "") -> Utterance:
    """`suffix` says of which dataset, if that is not the first one that trains."""
    plain = f"item {index.tolist() if hasattr(index, 'tolist') else index!s:.200}"
    return Utterance(plain + suffix, is_index=True)


class Fault(NamedTuple):
    """What is wrong with one utterance, or with one row of a loss."""

    code: str
    remedy: Action
    # It follows the utterance's name in a sentence.
    found: str
    # Which utterance or row it is.
    at: int = 0
    details: Mapping[str, int] = {}
    # The utterance's own data is at fault, so it belongs in the quarantine.
    own: bool = True


@dataclass(frozen=True)
class Finding:
    code: str
    found: str
    # What repair mode does about it.
    remedy: Action
    # What is really done. `Policy.decide` returns a copy with this set.
    action: Action = "logged"
    # The sentence for an action, where the usual one would be untrue or vague.
    wording: Mapping[Action, str] = field(default_factory=dict)
    fix: str | None = None
    named: tuple[Utterance, ...] = ()
    # Those whose own data is at fault: what `quarantined` returns.
    culprits: tuple[Utterance, ...] = ()
    # The utterances that it is about, as indexes into the batch that was checked.
    rows: tuple[int, ...] = ()
    # What a drop loses: these utterances, and so many more that the batch does not list.
    drops: tuple[Utterance, ...] = ()
    lost: int = 0
    module: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    # Advice is given once for each topic, which is the code unless this is set.
    topic: str | None = None
    # For a finding that is only logged: what overriding its code to "repair" does.
    on_request: Action | None = None
    # The user's own code applies the remedy, so strict mode has no change to object to.
    handled: bool = False
    # Going on would crash the process, so even log mode raises.
    fatal: bool = False
    spends_budget: bool = True
    # Only the model or the loss can see the culprits' fault, so loading them will not show it.
    needs_model: bool = False
    # By each culprit's key, a digest of its inputs, if their values may be the cause.
    values: Mapping[Any, str] = field(default_factory=dict)


_WORDING: dict[Action, str] = {
    "repaired": "Repaired it.",
    "dropped": "Dropped it.",
    "skipped": "Skipped the batch.",
    "logged": "Changed nothing.",
    "raised": "Stopped the run.",
}


def group_faults(faults: Iterable[Fault], utterances: Mapping[int, Utterance]) -> list[Finding]:
    """One finding for each kind of fault in each batch. Its `rows` are the faults' `at`."""
    kinds: dict[tuple[str, Action, int | None], dict[int, Fault]] = {}
    for fault in faults:
        key = utterances[fault.at].key
        kind = fault.code, fault.remedy, None if key is None else key[0]
        kinds.setdefault(kind, {}).setdefault(fault.at, fault)
    findings = []
    for (code, remedy, _), by_place in kinds.items():
        pairs = [(utterances[at], fault) for at, fault in by_place.items()]
        phrases = dict.fromkeys(f"{utterance.id} {fault.found}" for utterance, fault in pairs)
        named = tuple(utterance for utterance, _ in pairs)
        findings.append(
            Finding(
                code,
                some(phrases, separator="; ") + ".",
                remedy,
                named=named,
                culprits=tuple(utterance for utterance, fault in pairs if fault.own),
                rows=tuple(by_place),
                drops=named,
                details={
                    name: [fault.details.get(name) for _, fault in pairs]
                    for name in pairs[0][1].details
                },
            )
        )
    return findings


def ids_of(utterances: Iterable[Utterance]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.id for each in utterances if each.proven))


def batch_holds(utterances: Sequence[Utterance], most: int = 5) -> str:
    """A sentence that lists a batch, to be appended to another. It is empty if no id is known."""
    ids = ids_of(utterances)
    return f" The batch holds {some(ids, most)}." if ids else ""


def to_quarantine(finding: Finding) -> list[Utterance]:
    return [each for each in finding.culprits if each.proven and not each.positional]


def fix_of(finding: Finding) -> str:
    return CODES[finding.code].fix if finding.fix is None else finding.fix


def sentence_for(finding: Finding) -> str:
    return finding.wording.get(finding.action, _WORDING[finding.action])


def to_incident(
    finding: Finding, where: str | Place, step: int = 0, rank: int = 0, **more: Any
) -> Incident:
    if isinstance(where, Place) and where.position is not None:
        more["position"] = where.position.numbers()
    fix = fix_of(finding)
    details = {**finding.details, **more, "fix": fix}
    if finding.rows:
        details["rows"] = list(finding.rows)
    if culprits := to_quarantine(finding):
        details["quarantine"] = sorted({n for each in culprits for n in each.all_ids})
    recordings = {each.id: each.recording for each in finding.named if each.recording}
    if recordings:
        details["recordings"] = recordings
    parts = f"{where}:", finding.found, sentence_for(finding), fix, f"[{finding.code}]"
    message = printable(" ".join(filter(None, parts)))
    ids = ids_of(finding.named)
    return Incident(finding.code, finding.action, ids, step, rank, finding.module, message, details)
