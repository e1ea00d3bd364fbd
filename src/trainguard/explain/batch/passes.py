"""Says so if a pass through a loader has given nothing, or has not scored all its rows."""

from __future__ import annotations

from dataclasses import replace

from ...compat.devices import world_size
from ...incidents.findings import Finding
from ...incidents.text import count
from ...policy import as_unavoidable
from ...watch.loader.feed import Feed

CODE = "empty-loader"
_SPENT = "Pass the DataLoader itself, or make the generator or iterator anew in each epoch."
_MEND = "Check the dataset's code and its paths."
_NAMED = "The incidents before this one, or trainguard quarantine, give the causes."


def sum_up_pass(feed: Feed, loaded: int, handed_out: int, failed: int, failure: str) -> None:
    """`loaded` batches have come from the user's loader, and `handed_out` went to the loop.

    The last `failed` of them did not load at all, and `failure` says why of the last.
    """
    reporter, source = feed.parts.reporter, feed.source
    training = not source.evaluates if loaded else feed.expects_training()
    # A trainer reads ahead, as Accelerate does, so its last batch is still to be scored.
    if feed.options.before_loading is None and not source.is_read_ahead:
        reporter.tell_scored(source)
    found: list[Finding] = []
    if not loaded:
        found = _nothing_came(feed, training)
    elif not handed_out and not training:
        every = count(source.seen + source.excluded, "utterance")
        what = f"{source.lost} lost, and {source.excluded} excluded"
        text = f"this evaluation scored none of its {every}: {what}. So it has no score."
        found = as_unavoidable(Finding(CODE, text, "raised", fix=_NAMED))
    elif failed == loaded > 1 and not (handed_out or reporter.tracker.has_had_gradients):
        text = f"none of the {loaded} batches of this loader could be loaded, so nothing trains."
        found = as_unavoidable(Finding(CODE, f"{text} Last, {failure}.", "raised", fix=_MEND))
    elif not source.seen and source.excluded:
        text = f"all {count(source.excluded, 'utterance')} of this loader are excluded."
        found = reporter.policy.decide(
            reporter.news([Finding(CODE, text, "logged", fix=_NAMED, topic=text)])
        )
    feed.note_pass(loaded)
    if not reporter.policy.ignores(CODE):
        reporter.report([reporter.tracker.upcoming(training)], found)


def _nothing_came(feed: Feed, training: bool) -> list[Finding]:
    # A run may resume at the very end of an epoch, and a rank's share of a dev set may be empty.
    owners = (
        feed.loader,
        getattr(feed.loader, "sampler", None),
        getattr(feed.loader, "dataset", None),
    )
    may_resume = feed.options.is_remainder or any(hasattr(o, "load_state_dict") for o in owners)
    is_first = not feed.has_yielded and not feed.empty_passes
    if (may_resume and is_first) or (not training and world_size() > 1):
        return []
    kind = "training" if training else "evaluation"
    if feed.has_yielded:
        text = f"the {kind} loader gave no batch in this epoch, and is spent after an earlier one."
        finding = Finding(CODE, text, "logged", fix=_SPENT)
    else:
        finding = Finding(CODE, f"the {kind} loader gave no batch.", "logged")
    reporter = feed.parts.reporter
    return reporter.policy.decide(reporter.news([replace(finding, topic=f"{CODE} {kind}")]))
