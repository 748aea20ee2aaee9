"""Choosing a format for each kind of work, to suit the device and its numbers. content/guide.toml has the words."""

from dataclasses import dataclass
from typing import Any

from . import wording
from .facts import DeviceClass, RunFacts, SectionLink, ShownHeadline

_LEAST_GAIN = 1.05  # a smaller speed-up is within the noise between runs
_NO_GAIN = "This run measured no gain from {tried}."
_TOO_MUCH_ERROR = "In this run, {tried} had more error than this guide accepts: {limit}."
_SOME_NO_GAIN = "Not every measurement below gained from it, so time your own model before you switch."
_ONLY_A_SKETCH = "The quick profile's small sizes gained nothing from it. Run the full profile before you decide."


@dataclass(frozen=True)
class Advice:
    """The format for one kind of work, with this run's evidence."""

    work: str
    choice: str
    why: str
    code: str
    trap: str
    remark: str  # where this run's numbers overrule or qualify the usual choice
    evidence_on: str  # the lower precision that the gains and errors belong to, if it is not the choice
    gains: list[ShownHeadline]
    has_undersized_gains: bool  # which `gains` leaves out
    errors: list[ShownHeadline]
    links: list[SectionLink]


@dataclass(frozen=True)
class ModelPair:
    """One measure of what bf16 does to the ordinary and to the fragile language model."""

    measure: str
    ordinary: ShownHeadline | None
    fragile: ShownHeadline | None


def advise(facts: RunFacts) -> list[Advice]:
    """Return the advice for each kind of work."""
    _, device_class = facts.advised_device()
    return [_advice(work, device_class, facts) for work in wording.entries("guide")]


def language_models(facts: RunFacts) -> list[ModelPair]:
    """Pair the two language models' figures. The list is empty if the run has none of them."""
    keys = {"Change in perplexity": "lm.perplexity_change_bf16", "KL divergence": "lm.kl_bf16"}
    pairs = [ModelPair(measure, facts.find(key), facts.find(f"{key}_fragile")) for measure, key in keys.items()]
    return [pair for pair in pairs if pair.ordinary or pair.fragile]


def _advice(work: dict[str, Any], device_class: DeviceClass, facts: RunFacts) -> Advice:
    """Take the option that suits the device, or the work's last option if the run speaks against that one."""
    safest = work["options"][-1]
    usual = next((option for option in work["options"] if device_class in option.get("devices", ())), safest)
    gains = facts.find_all(usual.get("gains", []))
    chosen = usual
    remark = ""
    if usual is not safest:
        is_kept, remark = _weigh(usual, gains, facts)
        if not is_kept:
            chosen = safest
    links = [link for place in chosen["places"] if (link := facts.link(place))]
    return Advice(
        work=work["work"],
        choice=chosen["choice"],
        why=chosen["why"],
        code=chosen["code"].strip(),
        trap=chosen["trap"],
        remark=remark,
        evidence_on="" if chosen is usual else usual["choice"],
        gains=gains,
        has_undersized_gains=facts.has_undersized(usual.get("gains", [])),
        errors=facts.find_all(usual.get("errors", [])),
        links=list(dict.fromkeys(links)),
    )


def _weigh(option: dict[str, Any], gains: list[ShownHeadline], facts: RunFacts) -> tuple[bool, str]:
    """Return whether the run's numbers let an option stand, and what the reader should be told about them."""
    for limit in option.get("limits", ()):
        error = facts.find(limit["key"])
        if error and abs(error.headline.value) > limit["most"]:
            return False, _TOO_MUCH_ERROR.format(tried=option["choice"], limit=limit["words"])
    device, _ = facts.advised_device()
    speedups = [gain for gain in gains if gain.headline.unit == "×" and gain.result.device_name == device]
    gained = [gain for gain in speedups if gain.headline.value > _LEAST_GAIN]
    needs_proof = option.get("needs_proof", False)
    if not speedups:
        return not needs_proof, ""
    if len(gained) == len(speedups):
        return True, ""
    if gained:
        return True, _SOME_NO_GAIN
    if not needs_proof and all(gain.result.profile == "quick" for gain in speedups):
        return True, _ONLY_A_SKETCH
    return False, _NO_GAIN.format(tried=option["choice"])
