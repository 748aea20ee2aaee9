"""The sentences that open the report, filled in from a run's headlines. content/introduction.toml has their words."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from . import wording
from .facts import RunFacts, ShownHeadline

_MOST_SENTENCES = 5
_PLACEHOLDER = re.compile(r"\{([\w.]+)(:baseline)?\}")
_FRAGMENT = re.compile(r"(^|[,;] )(.*?)(?=[,;] |$)")  # one condition, and the punctuation before it
_ROUNDED_ERROR = re.compile(r"\D+ (\d\.\de-\d+)")  # a condition whose only number is an error in two digits
_BASELINE = re.compile(r"\{[\w.]+:baseline\}")


@dataclass(frozen=True)
class Phrase:
    """A piece of a sentence. Only "prose" is our own text, and needs no escaping."""

    role: Literal["prose", "recorded", "value"]
    text: str
    notebook: str = ""  # where a value comes from


@dataclass(frozen=True)
class SmallPrint:
    """The baselines and conditions of one clause's values, under a label that names its subject."""

    label: str
    text: str


@dataclass(frozen=True)
class Sentence:
    """One sentence of the introduction, with the headlines in it and the small print for each of its clauses."""

    phrases: list[Phrase]
    quoted: list[ShownHeadline]
    small_print: list[SmallPrint]


def introduce(facts: RunFacts) -> list[Sentence]:
    """Write a sentence on each of the first topics that the run measured, and end with what it did not measure."""
    sentences = []
    unmeasured = []
    missing_keys = []
    for topic in wording.entries("introduction"):
        clauses = [clause for clause in topic["clauses"] if _applies(clause, facts)]
        if clauses:
            words = "; ".join(_words(clause, facts) for clause in clauses)
            small_print = [SmallPrint(each["label"], text) for each in clauses if (text := _small_print(each, facts))]
            sentences.append(_sentence(words, small_print, facts))
        elif "subject" in topic:
            unmeasured.append(topic["subject"])
            missing_keys += [key for clause in topic["clauses"] for key in _keys(clause["text"])]
    if unmeasured:
        how = ", or only at a reduced size" if facts.has_undersized(missing_keys) else ""
        admission = _sentence(f"not measured in this run{how}: {'; '.join(unmeasured)}", [], facts)
        return [*sentences[: _MOST_SENTENCES - 1], admission]
    return sentences[:_MOST_SENTENCES]


def _keys(words: str) -> list[str]:
    return list(dict.fromkeys(key for key, _ in _PLACEHOLDER.findall(words)))


def _is_measured(words: str, facts: RunFacts) -> bool:
    return all(facts.find(key) for key in _keys(words))


def _applies(clause: dict[str, Any], facts: RunFacts) -> bool:
    needed = [*_keys(clause["text"]), *clause.get("needs", [])]
    return all(map(facts.find, needed)) and not facts.find_all(clause.get("unless", []))


def _words(clause: dict[str, Any], facts: RunFacts) -> str:
    """Return a clause's text with its error, or with the admission that the run has none."""
    words = str(clause["text"])
    if not any(shown.headline.baseline for shown in facts.find_all(_keys(words))):
        words = _BASELINE.sub(clause.get("format_1_baseline", "its baseline"), words)
    if "error" not in clause:
        return words
    if _is_measured(clause["error"], facts):
        return f"{words}, {clause['error']}"
    return f"{words}, with an error that was not measured in this run"


def _sentence(words: str, small_print: list[SmallPrint], facts: RunFacts) -> Sentence:
    phrases = _filled(f"{words[0].upper()}{words[1:]}.", facts)
    return Sentence(phrases, facts.find_all(_keys(words)), small_print)


def _filled(words: str, facts: RunFacts) -> list[Phrase]:
    """Put a headline's value, or its baseline, in the place of each placeholder."""
    phrases = []
    end = 0
    for placeholder in _PLACEHOLDER.finditer(words):
        [shown] = facts.find_all([placeholder[1]])
        phrases.append(Phrase("prose", words[end : placeholder.start()]))
        if placeholder[2]:
            phrases.append(Phrase("recorded", shown.headline.baseline))
        else:
            phrases.append(Phrase("value", shown.value, shown.notebook))
        end = placeholder.end()
    return [*phrases, Phrase("prose", words[end:])]


def _small_print(clause: dict[str, Any], facts: RunFacts) -> str:
    """Give all that a clause leaves out about its first value, and then only what is different about the others."""
    words = _words(clause, facts)
    quoted = facts.find_all(_keys(words))
    if not quoted:
        return ""
    with_baseline = facts.find_all([key for key, baseline in _PLACEHOLDER.findall(words) if baseline])
    errors = facts.find_all(_keys(clause.get("error", "")))
    stated_errors = {f"{shown.headline.value:.1e}" for shown in errors if shown in quoted}

    def note(shown: ShownHeadline, said: list[str]) -> str:
        """List what a headline carries, other than the sentence's own errors and the conditions in `said`."""
        notes = [_without(conditions, said, stated_errors) for conditions in _conditions(shown)]
        if shown.headline.baseline and shown not in with_baseline:
            notes.append(f"against {shown.headline.baseline}")
        if shown.headline.kind != "measured":
            notes.append(shown.headline.kind)
        return "; ".join(filter(None, notes))

    first, *others = quoted
    said = [fragment for conditions in _conditions(first) for _, fragment in _FRAGMENT.findall(conditions)]
    notes = {shown.headline.key: note(shown, said) for shown in others}
    parts = [note(first, [])]
    for text in dict.fromkeys(filter(None, notes.values())):
        sharing = [shown for shown in others if notes[shown.headline.key] == text]
        if text != note(first, said) or len(sharing) < len(others):
            parts.append(f"{_name_of(sharing, errors)}: {text}")
    return " ".join(f"{part}." for part in parts if part)


def _conditions(shown: ShownHeadline) -> list[str]:
    """Return the conditions that a headline's value must be shown with."""
    conditions = shown.conditions
    if not shown.headline.conditions:  # release 0.1.0 has them in the label
        conditions.insert(0, shown.headline.label)
    if shown.outlier_note and not shown.headline.key.endswith("_fragile"):  # the clauses on those keys say it
        conditions.append(shown.outlier_note)
    return conditions


def _without(conditions: str, said: list[str], stated_errors: set[str]) -> str:
    """Drop each condition that is one of `said` or its first words, and each that only repeats a stated error."""
    kept = ""
    for punctuation, fragment in _FRAGMENT.findall(conditions):
        error = _ROUNDED_ERROR.fullmatch(fragment)
        repeats_error = error is not None and error[1] in stated_errors
        if not repeats_error and not any(f"{each} ".startswith(f"{fragment} ") for each in said):
            kept += punctuation + fragment
    return kept.lstrip(",; ")


def _name_of(values: list[ShownHeadline], errors: list[ShownHeadline]) -> str:
    """Name some of a clause's values, as the subject of a note."""
    if values != errors:
        return f"For {' and '.join(shown.value for shown in values)}"
    return "For the error" if len(errors) == 1 else "For the errors"
