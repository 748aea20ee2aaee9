"""What a report says, besides its tables: a title, a summary, and a section of findings for each mode."""

from typing import NamedTuple

from precisionlab.modes.model import Plan
from precisionlab.text import counted, listed
from precisionlab_tools.tracing.sites import describe_place, without_layer_numbers

from ..baseline import BASELINE
from ..decimals import limits_in_words, share
from ..thresholds import DEFAULT_THRESHOLDS, DEGRADED, SAFE, SHARES, SKIPPED
from .quantized import paragraphs_on_formats
from .results import AuditResults, Finding, PlanResult

_MOST_FINDINGS = 4  # for one mode
_MOST_MODULES = 6  # that a plan's entry names
_MOST_RESULTS = 2  # the same, of those whose results it keeps
_MOST_BLIND_SPOTS = 3  # in one sentence


class SectionEntry(NamedTuple):
    """One item in a mode's section."""

    heading: str
    code: str = ""
    prose: str = ""


def title(audit: AuditResults) -> str:
    """Say what was audited, where, and against what."""
    return f"Audit of {audit.model} on {audit.device}, against {audit.reference}"


def summary(audit: AuditResults) -> list[str]:
    """Return the paragraphs under the table: the recommendation, and what the reader needs to interpret the table."""
    paragraphs = []
    if audit.recommended is not None:
        paragraphs.append(_recommendation(audit, audit.recommended))
    paragraphs += _what_was_not_checked(audit)
    paragraphs += paragraphs_on_formats(audit)
    if any(result.emulated and result.plan.row.split for result in audit.modes.values()):
        paragraphs.append(
            "fp32-split is emulated by rounding the operands of every matmul to the 22 bits that its two parts hold. "
            "On this device, pl.precision would leave them in plain float32."
        )

    limit = audit.thresholds.output.degraded_above
    degraded = {mode: result for mode, result in audit.modes.items() if result.verdict == DEGRADED}
    close = [mode for mode, result in degraded.items() if (result.error or 0) <= limit and not _fails_metric(result)]
    if close:
        paragraphs.append(
            f"In {', '.join(close)} the outputs are close, and the verdict comes from the findings below."
        )
    if any(result.batches is not None for result in audit.outcomes):
        paragraphs.append(
            "The worst batch decides the verdict, and the findings are its own. The first table has the largest errors "
            "and the mean of each metric. The second has 95% intervals for the means, which are very wide if the "
            "batches are few. Batches are counted from 0."
        )
    elif any(result.perplexity_change is not None for result in audit.outcomes):
        paragraphs.append(
            "The change in perplexity is noisy on few tokens, and has no part in the verdict. Give batches= for its "
            "interval."
        )
    paragraphs += _near_ties(audit)
    if launch_bound := list(dict.fromkeys(result.plan.mode for result in audit.outcomes if result.launch_bound)):
        paragraphs.append(
            f"In {', '.join(launch_bound)} the GPU mostly waits for Python to launch kernels. The speed-up without "
            "launches is about what CUDA graphs would give; a larger batch helps too."
        )

    paragraphs += _what_was_not_measured(audit)
    for name in SHARES:
        limits = getattr(audit.thresholds, name)
        if limits != getattr(DEFAULT_THRESHOLDS, name):
            paragraphs.append(f"Your {name} threshold: {limits_in_words(limits, '%')}.")
    if audit.repairs:
        has_code = any(plan.row.capability is not None for plan in audit.plans.values())
        paragraphs.append(
            "A plan is not in the weights, so save_pretrained and state_dict do not store it: apply it again after "
            f"loading.{' plan.to_code() writes it as plain PyTorch.' if has_code else ''}"
        )
    return paragraphs + audit.notes


def _fails_metric(result: PlanResult) -> bool:
    return any(metric.judged and metric.verdict != SAFE for metric in result.metrics.values())


def _what_was_not_checked(audit: AuditResults) -> list[str]:
    """Return a sentence for each set of blind spots, with the modes that have it."""
    by_reasons: dict[tuple[str, ...], list[str]] = {}
    for result in audit.outcomes:
        if result.unchecked:
            by_reasons.setdefault(result.unchecked, []).append(result.plan.mode)
    sentences = []
    for reasons, modes in by_reasons.items():
        named = "; ".join(reasons[:_MOST_BLIND_SPOTS])
        if len(reasons) > _MOST_BLIND_SPOTS:
            named += f"; and {len(reasons) - _MOST_BLIND_SPOTS} more, which are in .unchecked"
        sentences.append(
            f"Not fully checked, and so not recommended: {', '.join(dict.fromkeys(modes))}. There, {named}."
        )
    return sentences


def _near_ties(audit: AuditResults) -> list[str]:
    """Say how much of each mode's top-1 disagreement is excused, if any is."""
    excused = [
        f"{share(metric.near_ties)} of the rows in {result.label}"
        for result in audit.outcomes
        for metric in result.metrics.values()
        if metric.near_ties
    ]
    if not excused:
        return []
    return [f"A change between classes that nearly tie does not count against a mode: {', '.join(excused)}."]


def _recommendation(audit: AuditResults, plan: Plan) -> str:
    """Name the recommended mode, with what it needs and what it gains."""
    if plan == BASELINE:
        if all(result.speedup is None for result in audit.outcomes if result.plan != BASELINE):
            return f"Recommended: {plan.mode}, since no other mode was timed."
        return f"Recommended: {plan.mode}. No safe mode was measured to be over 5% faster, beyond the noise."
    advice = plan.mode
    if plan.kept:
        advice += " with its plan"
    is_training = any(result.gradient_error is not None for result in audit.modes.values())
    if is_training and plan.row.loss_scaling:
        advice += " and a GradScaler"
    speedup = next(result.speedup for result in audit.outcomes if result.plan == plan)
    return f"Recommended: {advice}, at {speedup:.2f}× the speed of {BASELINE.mode}."


def _what_was_not_measured(audit: AuditResults) -> list[str]:
    """Return one sentence for each reason why modes were skipped or not timed."""
    by_reason: dict[tuple[str, str], list[str]] = {}
    for result in audit.outcomes:
        if result.note:
            heading = "Skipped" if result.verdict == SKIPPED else "Not timed"
            modes = by_reason.setdefault((heading, result.note), [])
            if result.plan.mode not in modes:
                modes.append(result.plan.mode)
    return [f"{heading}: {', '.join(modes)}, because {reason}." for (heading, reason), modes in by_reason.items()]


def sections(audit: AuditResults) -> dict[str, list[SectionEntry]]:
    """Return the entries for each mode that has findings or a plan, under a heading that gives its verdict.

    A fault that repeats in every layer is explained once, and so is one that an earlier mode had.
    """
    by_heading = {}
    first_shown_in: dict[tuple[str, ...], str] = {}
    for mode, result in audit.modes.items():
        groups = _grouped_findings(audit, mode)
        entries = []
        if _fails_metric(result) and result.reason:
            entries.append(SectionEntry(f"{_capitalised(result.reason)}."))
        for group in groups[:_MOST_FINDINGS]:
            first_mode = first_shown_in.setdefault(_fault_key(group[0]), mode)
            entries.append(_finding_entry(group, first_mode))
        if left_out := sum(len(group) for group in groups[_MOST_FINDINGS:]):
            entries.append(SectionEntry(f"{left_out} more are in .findings and in the JSON."))
        if mode in audit.repairs:
            entries.append(_plan_entry(audit.repairs[mode], result))
        elif result.sensitivity and result.verdict != SAFE:
            entries.append(SectionEntry("No plan was found that keeps at most half of the layers in float32."))
        if entries:
            by_heading[_section_heading(result)] = entries
    return by_heading


def _section_heading(result: PlanResult) -> str:
    mode = result.plan.mode
    if result.verdict == SAFE:
        return f"{mode} is safe on these inputs" if result.passes else f"{mode} is {result.full_verdict}"
    if result.batches is not None:
        return f"{mode} is {result.verdict}, at its worst on {result.batches.worst_name}"
    return f"{mode} is {result.verdict}"


def _capitalised(clause: str) -> str:
    """Give a clause a capital letter, unless it starts with a name from code."""
    first_word = clause.split()[0]
    return clause[0].upper() + clause[1:] if first_word in ("the", "your") else clause


def _fault_key(finding: Finding) -> tuple[str, ...]:
    """Return what the findings of one fault share, in every layer and in every mode."""
    return finding.kind, finding.op, finding.source, without_layer_numbers(finding.module)


def _grouped_findings(audit: AuditResults, mode: str) -> list[list[Finding]]:
    """Group a mode's findings by fault, with the harmful faults first."""
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for finding in audit.findings:
        if finding.mode == mode:
            groups.setdefault(_fault_key(finding), []).append(finding)
    return sorted(groups.values(), key=lambda group: not group[0].harmful)


def _finding_entry(group: list[Finding], first_mode: str) -> SectionEntry:
    """Describe a group of like findings by its first, or refer to `first_mode` if that has described them already."""
    finding = group[0]
    heading = f"{finding.kind} at {describe_place(finding.op, finding.module)}"
    if len(group) > 1:
        heading += f", and in {len(group) - 1} more like it"
    if finding.source:
        heading += f" ({finding.source})"
    if not finding.harmful:
        heading = f"Take care: {heading}"
    if first_mode != finding.mode:
        return SectionEntry(f"{heading}, as in {first_mode}")
    capitalised_detail = finding.detail[0].upper() + finding.detail[1:]
    return SectionEntry(heading, finding.code, f"{capitalised_detail} {finding.fix}")


def _plan_entry(repair: PlanResult, unrepaired: PlanResult) -> SectionEntry:
    """Describe a plan and what it was checked on, with the line of code that applies it."""
    plan = repair.plan
    if len(plan.kept) > _MOST_MODULES:
        kept = f"{listed(plan.kept, _MOST_MODULES)} in float32"
        code = f"report.plans[{plan.mode!r}].apply(model)"
    else:
        kept = f"{counted(len(plan.kept), 'module')} in float32"
        names = {"keep": plan.keep, "keep_result": plan.keep_result}
        options = ", ".join(f"{option}={list(modules)}" for option, modules in names.items() if modules)
        code = f"pl.Plan({plan.mode!r}, {options}).apply(model)"
    if plan.keep_result:
        kept += f", and leave the result of {listed(plan.keep_result, _MOST_RESULTS)} in float32 too"
    return SectionEntry(
        f"Plan: keep {kept}. {_how_much_is_kept(repair)}{_how_it_was_checked(repair, unrepaired)}", code
    )


def _how_much_is_kept(repair: PlanResult) -> str:
    """Return a sentence, with a space after it, on the kept modules' share of the layers, the work and the weights."""
    shares = []
    footprint = repair.footprint
    if footprint is not None and footprint.layers_kept:
        shares.append(f"{footprint.layers_kept} of {counted(footprint.layers, 'layer')}")
    if footprint is not None and footprint.work_kept:
        shares.append(f"{share(footprint.work_kept)} of the matmul work")
    if repair.share_kept:
        shares.append(f"{share(repair.share_kept)} of the weights")
    if not shares:
        return ""
    *first, last = shares
    return f"That is {', '.join(first)} and {last}. " if first else f"That is {last}. "


def _how_it_was_checked(repair: PlanResult, unrepaired: PlanResult) -> str:
    if repair.batches is None or unrepaired.batches is None:
        return f"It was run, and is {repair.full_verdict}."
    count = repair.batches.count
    total = unrepaired.batches.count
    if count >= total:
        return f"It was run on every batch, and is {repair.full_verdict}."
    return (
        f"It was run on {count} of the {total} batches, and is {repair.full_verdict}. The others had gone by when it "
        "was found. To check those, audit again with the plan's keep= and keep_result=."
    )
