"""The set-up, tables, sentences and headlines of notebook 11's first half, on the quality of pretrained models."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from precisionlab import record
from precisionlab.bench.estimates import Estimate
from precisionlab.errors import InputError
from precisionlab.markup import escape_markdown
from precisionlab.memory import shrink_to_fit
from precisionlab.modes import MODES

from . import language_quality as quality
from . import published
from .language_quality import Readings
from .result_kinds import kind_of_modes

Texts = dict[tuple[str, str], Tensor]  # the generated tokens, a row for each prompt, by the model's label and the mode

NARROW = ["tf32", "amp-fp16", "fp16", "fp16-acc", "amp-bf16", "bf16", "fp8"]

_SHORT_LIST = ["fp16", "bf16", "fp8"]
_PROMPTS = 8
_PROMPT_TOKENS = 16
_ROLES = {published.ORDINARY: ("", "an ordinary"), published.FRAGILE: ("_fragile", "a fragile")}


def passages_for(
    loaded: dict[str, published.LanguageModel], text: str, context: int, count: int, device: torch.device
) -> dict[str, Tensor]:
    """Split the text into passages for each model. There are fewer than `count` if their logits would not fit."""
    vocabularies = sum(lm.network.get_input_embeddings().num_embeddings for lm in loaded.values())
    count = shrink_to_fit("passages", count, lambda n: 4 * (n + 10) * context * vocabularies, device, least=2)
    return {label: lm.passages(text, context, count) for label, lm in loaded.items()}


@dataclass(frozen=True)
class QualityStudy:
    """The models that loaded and the passages that each reads, with the methods that show what was found."""

    loaded: dict[str, published.LanguageModel]
    read: dict[str, Tensor]
    last_model: str  # the label of the one that is studied most closely
    device: torch.device

    def prompts(self, new_tokens: int) -> dict[str, Tensor]:
        """Take prompts from evenly spaced places in each model's passages, and check that `new_tokens` more fit."""
        for lm in self.loaded.values():
            room = (lm.longest_input or math.inf) - _PROMPT_TOKENS
            if new_tokens > room:
                raise InputError(
                    f"The model holds only {lm.longest_input} tokens, so new_tokens can be at most {room}."
                )
        return {
            label: rows.flatten().unfold(0, _PROMPT_TOKENS, max(1, rows.numel() // _PROMPTS))[:_PROMPTS]
            for label, rows in self.read.items()
        }

    def modes_for(self, label: str) -> list[str]:
        """Return the modes in which a model reads the passages on this machine."""
        return _SHORT_LIST if self._on_short_list(label) else NARROW

    def decoding_modes_for(self, label: str) -> list[str]:
        """Return the modes in which a model continues the prompts on this machine, float32 first."""
        return ["fp32", "bf16"] if self._on_short_list(label) else ["fp32", "tf32", "fp16", "bf16", "fp8"]

    def _on_short_list(self, label: str) -> bool:
        return label != self.last_model and self.device.type == "cpu"

    def kind(self, *modes: str) -> record.Kind:
        """Return the kind of a result in these modes, on the study's device."""
        return kind_of_modes(modes, self.device)

    def show_divergence(self, readings: Readings) -> None:
        """Draw each model's divergence in each mode, and name the modes that were left out."""
        if readings:
            opens_report = self.device.type == "cpu"  # a GPU's report opens with notebook 07's chart
            chart = quality.divergence_chart(readings, NARROW)
            record.figure("divergence", chart, kind=self.kind(*NARROW), lead=opens_report)
        else:
            record.say("No pretrained model is available here, so the measurements begin at the section on speed.")
        left_out = ", ".join(mode for mode in NARROW if mode not in _SHORT_LIST)
        for label in filter(self._on_short_list, readings):
            record.skip(f"{left_out} on {label}", "emulation is slow, so on a CPU only the last model gets every mode")

    def show_quality(self, readings: Readings) -> None:
        """Tabulate the three measures, and say what they show for each model."""
        if readings:
            summary = quality.table(readings)
            kinds = {mode: self.kind(mode) for mode in NARROW}
            if len(set(kinds.values())) > 1:
                summary["kind"] = summary["mode"].map(kinds)
            record.table("quality", summary, kind=self.kind(*NARROW))
        for label, by_mode in readings.items():
            record.say(self._quality_in_words(label, by_mode))

    def _quality_in_words(self, label: str, by_mode: dict[str, pd.DataFrame]) -> str:
        count, length = self.read[label].shape
        change = quality.change_in_words(by_mode["bf16"], by_mode["fp32"])
        said = [f"**{escape_markdown(label)}** read {count} passages of {length} tokens."]
        said.append(f"In bf16 its perplexity changes by **{change}**.")
        if overflowing := [mode for mode, reading in by_mode.items() if quality.overflowed(reading)]:
            said.append(f"**It overflows in {', '.join(overflowing)}:** its logits are infinite or NaN.")
        else:
            ratio = by_mode["bf16"]["kl"].mean() / by_mode["fp16"]["kl"].mean()
            said.append(f"Its divergence in bf16 is {ratio:,.0f}× that in fp16, where we predicted 64×.")
        weights = list(self.loaded[label].network.parameters())
        for mode in ("fp16", "bf16"):
            if all(weight.to(MODES[mode].dtype).float().equal(weight) for weight in weights):
                said.append(
                    f"Its weights were saved in {mode}, which favours that format: it loses nothing in rounding them."
                )
        return " ".join(said)

    def show_changed_texts(self, greedy: Texts, predicted_shares: dict[tuple[str, str], float]) -> None:
        """Count the texts that differ from float32's, beside the number that was predicted to."""
        if not greedy:
            return
        rows = []
        for (label, mode), share in predicted_shares.items():
            texts = greedy[label, mode]
            if mode != "fp32":
                changed = int((texts != greedy[label, "fp32"]).any(1).sum())
                rows.append((label, mode, len(texts), round(len(texts) * share), changed))
        counts = pd.DataFrame(rows, columns=["model", "mode", "texts", "predicted to change", "changed"])
        record.table("decoding", counts, kind=self.kind(*NARROW))
        totals = counts.sum(numeric_only=True)
        record.say(
            f"Within {texts.shape[1]} tokens, **{totals['changed']} of {totals['texts']}** texts changed, "
            f"where we predicted {totals['predicted to change']}."
        )

    def print_first_change(self, label: str, prompts: Tensor, greedy: Texts) -> None:
        """Print where a model's text in bf16 first leaves float32's, with float32's probability for each branch."""
        lm = self.loaded[label]
        exact = greedy[label, "fp32"]
        in_common = (greedy[label, "bf16"] == exact).cumprod(1).sum(1)
        row = int(in_common.argmin())
        position = int(in_common[row])
        if position == exact.shape[1]:
            print(f"{label}: no text changed")
            return
        shared = torch.cat([prompts[row], exact[row, :position]])
        probabilities = lm.network(shared[None]).logits[0, -1].softmax(-1)
        print(f"{label}, after {lm.tokenizer.decode(shared[-10:])!r}")
        for mode in ("fp32", "bf16"):
            rest = greedy[label, mode][row, position : position + 8]
            print(f"  {mode} ({probabilities[rest[0]]:.1%}): {lm.tokenizer.decode(rest)!r}")

    def perplexity_in_words(self, by_mode: dict[str, pd.DataFrame], mode: str) -> str:
        """Say what a mode does to one model's perplexity, and whether that was emulated."""
        if quality.overflowed(by_mode[mode]):
            return f"The model overflows ({self.kind(mode)})."
        return f"Perplexity changes by {quality.change_in_words(by_mode[mode], by_mode['fp32'])}, {self.kind(mode)}."

    def accumulator_delta(self, readings: Readings) -> Estimate | None:
        """Return the points of perplexity that an fp16 accumulator adds in the last model, if that runs in fp16."""
        last = readings.get(self.last_model)
        if not last or quality.overflowed(last["fp16"]) or quality.overflowed(last["fp16-acc"]):
            return None
        return quality.perplexity_change(last["fp16-acc"], last["fp16"]).times(quality.perplexity(last["fp16"]) / 100)

    def record_headlines(self, readings: Readings) -> None:
        """Record what an fp16 accumulator costs the last model, and what bf16 costs each of the two usual ones."""
        for label, by_mode in readings.items():
            count, length = self.read[label].shape
            about: dict[str, Any] = {
                "measures": "numerics",
                "conditions": f"{label}, {count} passages of {length} tokens",
            }
            if label == self.last_model and (delta := self.accumulator_delta(readings)):
                record.headline(
                    "lm.perplexity_delta_fp16_acc",
                    delta,
                    "Change in perplexity from an fp16 accumulator, in points and not in percent",
                    baseline="fp16 with a float32 accumulator",
                    better="lower",
                    kind=self.kind("fp16-acc"),
                    **about,
                )
            if self.loaded[label].name not in _ROLES:
                continue
            suffix, role = _ROLES[self.loaded[label].name]
            about |= {"baseline": "float32", "kind": self.kind("bf16")}
            change = quality.perplexity_change(by_mode["bf16"], by_mode["fp32"])
            words = f"Change in perplexity from bf16, in {role} language model"
            featured = count * length >= 1000
            record.headline(f"lm.perplexity_change_bf16{suffix}", change, words, unit="%", featured=featured, **about)
            words = f"KL divergence from bf16, in {role} language model"
            kl = quality.divergence(by_mode["bf16"])
            record.headline(f"lm.kl_bf16{suffix}", kl, words, unit="nats", better="lower", **about)


def show_attention(alone: dict[tuple[str, str], float], readings: Readings) -> None:
    """Set the divergence from rounding only queries and keys beside the whole, by the model's label and the format."""
    rows = [
        (label, mode, kl, readings[label][mode]["kl"].mean(skipna=False))
        for (label, mode), kl in alone.items()
        if kl != 0  # a model may have its own attention, or none
    ]
    if rows:
        table = pd.DataFrame(rows, columns=["model", "format", "KL, queries and keys", "KL, everything"])
        record.table("attention", table, kind="emulated")
    for label, mode, kl, whole in rows:
        share = kl / whole
        if mode == "bf16" and math.isfinite(share):
            said = f"In **{escape_markdown(label)}**, queries and keys alone give {share:.0%} of bf16's divergence."
            if share > 0.5:
                said += " They are the main cause. Since fp8 and fp16-acc round them too, what those two modes add is"
                said += " masked, and their rows above say little about fp8 or about the accumulator."
            else:
                said += " Most of it comes from rounding elsewhere."
            record.say(said)
