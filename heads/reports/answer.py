"""What a run found, in plain words. A difference is claimed only where its 95% interval leaves out zero."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ..runs.record import Gain
from ..runs.result_tables import estimate_sentence, metric_name, scored_rows
from .evidence import ONE_SIDED, Contender, Evidence

Verdict = Literal["better", "worse", "open"]
WORD_CONTROLS = {"shuffled": "shuffled words", "none": "no words"}


@dataclass(frozen=True)
class Finding:
    claim: str
    grounds: str
    verdict: Verdict = "open"
    command: str = ""
    """How to find out, where the run cannot tell."""


def findings(evidence: Evidence) -> list[Finding]:
    """The winner first; then what the controls say of the words, or of the two sides of a pair."""
    if not evidence.record.rows[evidence.record.split]:
        return [Finding(f"{evidence.winner.name} is trained, but not scored", "No row is left to score it on.")]
    winner = _winner(evidence)
    winner = replace(winner, grounds=winner.grounds + estimate_sentence(evidence.record))
    if evidence.record.task.ranks:
        return [winner]
    return [winner, *(_sides(evidence) if evidence.record.task.paired else _words(evidence))]


def verdict(gain: Gain | None) -> Verdict:
    if gain is None or not gain.is_clear:
        return "open"
    return "better" if gain.mean > 0 else "worse"


def difference(gain: Gain | None, other: str) -> str:
    if gain is None:
        return f"not comparable with {other}"
    side = "above" if gain.mean >= 0 else "below"
    interval = "no interval"
    if gain.low is not None and gain.high is not None:
        interval = f"95% interval {100 * gain.low:+.1f} to {100 * gain.high:+.1f}"
    return f"{100 * abs(gain.mean):.1f} points {side} {other} ({interval})"


def contest(first: str, second: str, gain: Gain | None) -> str:
    if gain is None or verdict(gain) == "open":
        return f"{first} and {second} cannot be told apart"
    ahead, behind = (first, second) if gain.mean > 0 else (second, first)
    return f"{ahead} beats {behind} by {100 * abs(gain.mean):.1f} points"


def _winner(evidence: Evidence) -> Finding:
    record, winner, rival = evidence.record, evidence.winner, evidence.rival
    score = f"scores {100 * winner.score:.1f}% {metric_name(record)}"
    if rival is None:
        return Finding(f"{winner.name} {score}", f"That is on {scored_rows(record)}; no other variant was trained.")
    gain = winner.over(rival)
    role = "the runner-up" if winner is evidence.default else "the best of the others on validation"
    if evidence.baseline is not None or rival.name == record.baseline:
        role = "the baseline"
    elif record.validation == "none":
        role = "the next variant"
    grounds = [
        f"{_why_chosen(evidence)} On {scored_rows(record)} it {score}, {difference(gain, f'{role}, {rival.name}')}."
    ]
    if gain is not None and gain.low is None:
        grounds.append("The scored rows form too few independent groups to tell a real difference from chance.")
    elif verdict(gain) == "open":
        grounds.append("The interval includes zero, so the difference may be chance.")
    others = [contender for contender in evidence.ranked if contender not in (winner, rival)]
    if others and record.validation != "none" and not evidence.asked:
        closest = others[0]
        lead = winner.over(closest)
        doubt = ", which may be chance" * (verdict(lead) == "open")
        grounds.append(f"It is {difference(lead, f'the best of the rest on validation, {closest.name}')}{doubt}.")
        if verdict(gain) != "better" and verdict(other := closest.over(rival)) == "better":
            grounds.append(f"Though it was not chosen, {closest.name} is {difference(other, rival.name)}.")
    if record.split == "val":
        claim = contest(winner.name, rival.name, gain) + " on the validation rows"
        flattery = "The same rows chose the winner, which flatters its lead."
        if winner is not evidence.default:
            flattery = "The same rows guided training, which flatters the scores."
        return Finding(claim, " ".join([*grounds, flattery]))
    return Finding(contest(winner.name, rival.name, gain), " ".join(grounds), verdict(gain))


def _why_chosen(evidence: Evidence) -> str:
    winner, count = evidence.winner.name, len(evidence.ranked)
    if evidence.winner is not evidence.default:
        shown = f"was asked to show {winner}" if evidence.named else f"sets {winner} against the baseline asked for"
        return f"This report {shown}; predict uses {evidence.default.name}."
    if evidence.record.validation == "none":
        return f"There are no validation rows to choose among the {count:,} variants, so predict uses {winner}."
    if evidence.winner is evidence.ranked[0]:
        return f"{winner} is the best of {count:,} variants on validation, and predict uses it."
    return f"Of {count:,} variants, none is clearly better on validation than {winner}, so predict uses it."


def _words(evidence: Evidence) -> Iterator[Finding]:
    """A gain over another head says nothing about words: only the same head with shuffled or no words does."""
    twins: dict[str, dict[str, Contender]] = defaultdict(dict)
    for contender in evidence.ranked:
        result, config = contender.result, dict(contender.result.config)
        if "words" in config:
            words = str(config.pop("words"))
            tuning = result.tuning and result.tuning.settings
            twins[repr((result.head, result.own_head, result.backbones, config, tuning))].setdefault(words, contender)
    worded = sorted((t for t in twins.values() if "real" in t), key=lambda t: evidence.ranked.index(t["real"]))
    tested: dict[str, dict[str, Contender]] = {}
    for twin in worded:  # one test a head, chosen on validation: among many, some would succeed by luck
        if twin.keys() & WORD_CONTROLS and twin["real"].has_vocabulary:
            tested.setdefault(twin["real"].result.head, twin)
    for head, twin in tested.items():
        gains = {what: twin["real"].over(twin[control]) for control, what in WORD_CONTROLS.items() if control in twin}
        verdicts = set(map(verdict, gains.values()))
        overall = verdicts.pop() if len(verdicts) == 1 else "open"
        claim = {"better": "The words helped", "worse": "The words hurt", "open": "The words are not shown to help"}
        leads = " and ".join(difference(gain, f"the same head with {what}") for what, gain in gains.items())
        yield Finding(f"{claim[overall]} {head}", f"{twin['real'].name} is {leads}.", overall)
    learner = next((twin["real"].result for twin in worded if twin["real"].has_vocabulary), None)
    if learner and learner.head not in tested:
        yield Finding(
            f"This run cannot say whether the words helped {learner.head}",
            "A head that learns from words may gain by its size or design alone. To find out, train it beside "
            "itself with shuffled words and with none:",
            command=f"featcache train-heads CACHE --head {'FILE.py' if learner.own_head else learner.head} "
            "--set words=shuffled,none,real",
        )


def _sides(evidence: Evidence) -> Iterator[Finding]:
    controls = evidence.controls
    matcher = next((contender for contender in (evidence.winner, *evidence.ranked) if contender not in controls), None)
    if matcher is None:
        return
    if not {"text-only", "image-only"} <= {control.result.head for control in controls}:
        yield Finding(
            "This run cannot say whether one side alone gives the answer away",
            "Some texts, or some images, may be YES whatever they are paired with. To find out, add the controls:",
            command="featcache train-heads CACHE --head auto --head text-only --head image-only --head always-no",
        )
        return
    strongest = controls[0]
    gain = matcher.over(strongest)
    sure = all(verdict(matcher.over(control)) == "better" for control in controls)
    claim = "does better than" if sure else "is not shown to do better than"
    what = f"the strongest control on validation, {ONE_SIDED[strongest.result.head]}"
    yield Finding(
        f"{matcher.name} {claim} either side alone",
        f"It is {difference(gain, what)}.",
        "better" if sure else "open",
    )
