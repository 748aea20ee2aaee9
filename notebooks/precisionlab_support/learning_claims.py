"""The verdicts and the headline figures that notebook 09 draws from its language model.

One rule serves all four claims. A run that is too small decides nothing. An interval that lies beyond the limit shows
an effect. One that lies short of the limit shows that there is none, but only if a control did pass that limit.
"""

import math
from collections.abc import Iterable, Mapping

import pandas as pd

from precisionlab import claims, record
from precisionlab.text import percent

from .learning_runs import TrainedRuns
from .learning_study import LIMIT, LanguageStudy, change_from, in_words, kind_of

_PART = "on a small language model"
_LEAST_OVERFITTING = 1.1  # the test loss over the training loss
_LEAST_ACCUMULATOR_ERROR = 1.2  # a matmul's error with the fp16 accumulator, over its error with the float32 one


def verdict_on_effect(ends: Iterable[float], *, claimed: bool, unfit: str, weak_control: str) -> tuple[str, str]:
    """Return the verdict on a claim that an effect exceeds the limit, or that it does not, and why if inconclusive.

    `unfit` is a reason why the experiment shows nothing, and `weak_control` one why it cannot rule an effect out.
    """
    if unfit:
        return record.INCONCLUSIVE, unfit
    has_effect = claims.lies_within(ends, LIMIT)
    if has_effect is None:
        return record.INCONCLUSIVE, "That is too uncertain to decide."
    if not has_effect and weak_control:
        return record.INCONCLUSIVE, weak_control
    return (record.HOLDS if has_effect == claimed else record.FAILS), ""


def _weak(control: str) -> str:
    return f"The control, {control}, does not clearly pass {LIMIT:g}%, so this task cannot rule an effect out."


def _record(number: int, verdict: tuple[str, str], found: str, *, test: str, caveat: str) -> None:
    outcome, reason = verdict
    record.claim(number, outcome, f"{found} {reason}".strip(), test=test, caveat=caveat, part=_PART)


def judge_rounded_weights(
    study: LanguageStudy, by_bits: Mapping[int, "pd.Series[float]"], in_fp16: "pd.Series[float]", kind: record.Kind
) -> None:
    """Judge claims 6 and 9, from the trained model's test losses with rounded weights, and with inference in fp16."""
    control = change_from(by_bits[24], by_bits[1])
    weak_control = "" if control.low > LIMIT else _weak("one-bit weights")
    size = f"The model has only {study.task.model.size:,} weights."
    cases = [
        (6, "Weights of 8 significant bits raise", by_bits[8], "emulated", f"{size} They are rounded after training."),
        (9, "Inference in fp16 raises", in_fp16, kind, size),
    ]
    for number, subject, losses, label, caveat in cases:
        change = change_from(by_bits[24], losses)
        ends = _infinite_if_diverged(by_bits[24], losses) or (change.low, change.high)
        verdict = verdict_on_effect(ends, claimed=False, unfit=study.too_small, weak_control=weak_control)
        found = f"The test loss changes by {in_words(change)}, {label}, and with one-bit weights by {control:+.1f}%."
        test = f"{subject} the test loss by under {LIMIT:g}%, with 95% confidence, where one-bit weights raise it more."
        _record(number, verdict, found, test=test, caveat=caveat)


def judge_regularisation(study: LanguageStudy, recipes: Mapping[str, TrainedRuns]) -> None:
    """Judge claim 8, from runs on a short excerpt. All but "fp32" and "weight decay" are narrow."""
    table = study.overfitting(recipes)
    narrow = table.drop(["fp32", "weight decay"])
    unfit = study.too_small
    if not unfit and not table["test loss"]["fp32"] > _LEAST_OVERFITTING * _training_loss(study, recipes["fp32"]):
        unfit = "The float32 model does not overfit, so there is nothing to regularise."
    weak_control = "" if table["to"]["weight decay"] < -LIMIT else _weak("weight decay")
    best_gain = (-narrow["to"].min(), -narrow["from"].min())  # a recipe that diverged is left out: it did not help
    verdict = verdict_on_effect(best_gain, claimed=True, unfit=unfit, weak_control=weak_control)

    best = str(narrow["to"].fillna(math.inf).idxmin())
    low, high = (percent(narrow[end][best] / 100, signed=True) for end in ("from", "to"))
    found = (
        f"The most promising narrow recipe is {best}. It changes the test loss by {low} to {high} "
        f"({kind_of(recipes[best])}), and weight decay by {table['change, %']['weight decay']:+.1f}%."
    )
    test = (
        f"On a model that overfits, a narrow recipe lowers the test loss by over {LIMIT:g}%, with 95% confidence. "
        "It can fail only where weight decay does so."
    )
    caveat = "A gain may come from lost updates, which act as stopping early would, and not from noise."
    _record(8, verdict, found, test=test, caveat=caveat)


def _training_loss(study: LanguageStudy, runs: TrainedRuns) -> float:
    return float(study.losses(runs, "training loss").mean(skipna=False))


def judge_accumulator(study: LanguageStudy, recipes: Mapping[str, TrainedRuns], error_ratio: float) -> None:
    """Judge claim 34. `error_ratio` is how many times larger the fp16 accumulator made one matmul's error."""
    wide, narrow = study.losses(recipes["autocast fp16"]), study.losses(recipes["fp16 accumulator"])
    change = change_from(wide, narrow)
    unfit = study.too_small
    if not unfit and not error_ratio > _LEAST_ACCUMULATOR_ERROR:
        unfit = "The switch for the fp16 accumulator had no clear effect on a matmul here."
    control = change_from(study.losses(study.baseline), study.losses(recipes["mxfp4"]))
    weak_control = "" if control.low > LIMIT else _weak("training in mxfp4")
    ends = _infinite_if_diverged(wide, narrow) or (change.low, change.high)
    verdict = verdict_on_effect(ends, claimed=True, unfit=unfit, weak_control=weak_control)

    kind = kind_of(recipes["fp16 accumulator"])
    found = f"A small language model's test loss changes by {in_words(change)}, {kind}, "
    found += f"and with mxfp4 by {control:+.1f}%."
    test = (
        f"Against a float32 accumulator, a run diverges or the test loss rises by over {LIMIT:g}%, with 95% "
        "confidence. It can fail only where training in mxfp4 raises the loss that much."
    )
    terms = max(study.task.tokens, 4 * study.task.model.width)
    caveat = (
        f"The source names no model. Ours took {study.task.steps} steps with sums of at most {terms:,} terms, "
        "so the verdict says nothing of a large model, whose longer sums may fare worse."
    )
    _record(34, verdict, found, test=test, caveat=caveat)


def _infinite_if_diverged(base: "pd.Series[float]", losses: "pd.Series[float]") -> tuple[float, float] | None:
    """Return an infinite rise if some of `losses` are not finite although all the baseline's are."""
    if base.map(math.isfinite).all() and not losses.map(math.isfinite).all():
        return math.inf, math.inf
    return None


def record_changes(study: LanguageStudy, recipes: Mapping[str, TrainedRuns], keys: Mapping[str, str]) -> None:
    """Record a headline for each recipe that `keys` names, unless the run is too small or the recipe diverged."""
    if study.too_small:
        record.skip("the language model's headline figures", "this run is too small to judge by")
        return
    for name, key in keys.items():
        change = change_from(study.losses(study.baseline), study.losses(recipes[name]))
        if not math.isfinite(change.value):
            record.say(f"With {name} a run diverged, so there is no figure for it.")
            continue
        record.headline(
            f"training.lm_loss_change_{key}",
            change,
            f"Change in a small language model's test loss from training with {name}",
            measures="numerics",
            unit="%",
            better="lower",
            kind=kind_of(recipes[name]),
            baseline=f"float32 from the same seeds, at its best learning rate of {study.best_rate:g}",
            conditions=str(study.task),
        )
