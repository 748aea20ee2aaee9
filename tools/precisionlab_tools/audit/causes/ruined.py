"""Finding the few wholly wrong values that a norm of the whole output hides, and the operation that ruined them.

In any narrow format, some values near zero are wholly wrong, and that is no fault. So a replay looks for the operations
that ruin values in another way, and puts just those values into the shadows. If that gives the outputs the same wholly
wrong values as the real run has, the operation is at fault.
"""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from precisionlab.numerics.formats import FORMATS, Format, get_format
from precisionlab_tools.tracing.calls import ShadowedResult
from precisionlab_tools.tracing.copies import CopiedTensor, NamedTensors
from precisionlab_tools.tracing.distance import distance
from precisionlab_tools.tracing.sites import Site
from precisionlab_tools.tracing.tensors import is_inexact

from .elements import differences, has_one_sign, off_by, outliers, real_values, wrong_slices
from .explanations import explain_ruined_values
from .lineage import Node
from .numbered import NumberingListener
from .observation import Observation, example
from .primitives import ADDITIONS_AND_SUBTRACTIONS, DISCONTINUOUS, is_elementwise
from .replay import Replayer
from .suspects import Suspect

# How far a number is off, as a share of its exact value
_STILL_RIGHT = 0.05
_RUINED = 0.1  # within the model, where later steps may make it worse
_WHOLLY_WRONG = 1 / 3  # in an output
# Where the rest of an output has a larger error than this, a few wrong values may be only the tail of its noise.
_NOISY = 0.01
_LOST_SLICE = 0.5  # a whole row or column of a sum


def ruins_constants(observed: Observation) -> bool:
    """Return whether an operation on constants alone has ruined some, as 1 − 0.999 does in bf16."""
    if not (observed.node.is_constant and observed.error and has_one_sign(observed.exact)):
        return False
    return bool(off_by(_RUINED, observed.result, observed.exact).any())


def find_ruined_outputs(
    replayer: Replayer, found: NamedTensors, exact: NamedTensors, counted: NamedTensors, *, constants_ruined: bool
) -> Suspect | None:
    """Return the operation that makes some output values wholly wrong, if there is one.

    `exact` holds the outputs' shadows, and `counted` says which of their values are not padding.
    """
    fmt = get_format(replayer.plan.row.result_dtype)
    wrong: NamedTensors = {}
    for name in found:
        where = off_by(_WHOLLY_WRONG, found[name], exact[name]) & counted[name]
        if where.any() and (constants_ruined or _stands_out(where, found[name], exact[name], fmt)):
            wrong[name] = where
    if not wrong:
        return None

    suspects, harm = _replay(replayer, found, exact, wrong, None)
    while len(suspects) > 1:
        half = len(suspects) // 2
        earlier, _ = _replay(replayer, found, exact, wrong, {suspect.site for suspect in suspects[:half]})
        suspects = earlier or suspects[half:]
    if not suspects:
        return None
    cause = suspects[0].cause
    return replace(suspects[0], cause=replace(cause, detail=f"{cause.detail} {harm}"), certain=True)


def _replay(
    replayer: Replayer,
    found: NamedTensors,
    exact: NamedTensors,
    wrong: NamedTensors,
    sites: Container[Site] | None,
    *,
    data_too: bool = True,
) -> tuple[list[Suspect], str]:
    """Return the operations that ruin values, among these sites, and what that does to the outputs."""
    fmt = get_format(replayer.plan.row.result_dtype)
    listener = _RuinListener(sites, data_too=data_too)
    for name, shadow in replayer.shadows_of(wrong, listener).items():
        where = wrong[name] & _reproduced(found[name], exact[name], real_values(shadow), fmt)
        if where.any():
            if data_too and distance(found[name], real_values(shadow)).error > _NOISY:
                return _replay(replayer, found, exact, wrong, sites, data_too=False)
            worst = example(found[name][where], exact[name][where])
            count = f"{int(where.sum()):,} of the {where.numel():,} numbers"
            harm = f"That leaves {count} of {name} wholly wrong: {worst}."
            return list(listener.suspects.values()), harm
    return [], ""


def _stands_out(wrong: Tensor, found: Tensor, exact: Tensor, fmt: Format) -> bool:
    """Return whether wrong values look like more than values near zero, and so are worth a replay."""
    may_have_underflowed = wrong & (found == 0) & (exact.abs() >= fmt.smallest_normal)
    if fmt.max_exponent < FORMATS["fp32"].max_exponent and may_have_underflowed.any():
        return True
    conspicuous = outliers(_WHOLLY_WRONG, found, exact, robust=True) | wrong_slices(_WHOLLY_WRONG, found, exact)
    return bool((wrong & conspicuous).any())


def _reproduced(found: Tensor, exact: Tensor, replayed: Tensor, fmt: Format) -> Tensor:
    """Return where the replay's shadow has an output's error, and not just because the value is near zero."""
    has_the_error = differences(found, replayed).abs() < differences(found, exact).abs() / 2
    could_be_held = torch.maximum(exact.abs(), found.abs()) >= fmt.smallest_normal
    moved_count = torch.atleast_1d(differences(replayed, exact) != 0).sum(-1, keepdim=True)
    ruined_count = torch.atleast_1d(off_by(_RUINED, replayed, exact)).sum(-1, keepdim=True)
    most_of_row_is_ruined = 2 * ruined_count >= moved_count
    is_conspicuous = most_of_row_is_ruined | outliers(_WHOLLY_WRONG, found, exact, robust=True)
    reproduced: Tensor = has_the_error & could_be_held & is_conspicuous
    return reproduced.view_as(exact)


class _RuinListener(NumberingListener):
    """Puts into the shadows the values that the operations at these sites ruin, or at any if `sites` is None.

    Without `data_too`, those are only the values that a constant's rounding or an underflow ruins.
    """

    def __init__(self, sites: Container[Site] | None, *, data_too: bool) -> None:
        super().__init__()
        self._sites = sites
        self._data_too = data_too
        self.suspects: dict[Site, Suspect] = {}

    def on_cast(self, copied: CopiedTensor, shadow: Tensor) -> None:
        self._copy_ruined(Observation.of_cast(copied, shadow, self.lineage.of(copied.copy)))

    def on_node(self, result: ShadowedResult, node: Node) -> None:
        can_ruin = node.rounding is not None and node.primitive not in DISCONTINUOUS and not result.position
        if can_ruin and result.shadow is not None:
            self._copy_ruined(Observation.of_result(result, result.shadow, node, self.call_number))

    def _copy_ruined(self, observed: Observation) -> None:
        if not observed.error or (self._sites is not None and observed.site not in self._sites):
            return
        ruined = _ruined_values(observed)
        if ruined is None:
            return
        cause = explain_ruined_values(observed, ruined)
        if cause.kind != "underflow" and not _works_on_a_constant(observed):
            is_close_call = "softmax" in observed.primitive  # between large logits that nearly tie
            if is_close_call or not self._data_too:
                return
        if observed.site not in self.suspects:
            symptom = None if cause.kind == "underflow" else observed.symptom(ruined)
            self.suspects[observed.site] = Suspect(observed.site, cause, observed.call_number, observed.role, symptom)
        observed.exact.copy_(torch.where(ruined, observed.result, observed.exact))


def _works_on_a_constant(observed: Observation) -> bool:
    """Return whether a result is a constant, or comes number by number from a tensor of constants."""
    if observed.node.is_constant:
        return True
    has_constant = any(isinstance(operand, Node) and operand.is_constant for operand in observed.node.operands)
    return has_constant and observed.call is not None and is_elementwise(observed.call)


def _ruined_values(observed: Observation) -> Tensor | None:
    """Return where an operation ruins values whose arguments were right, leaving out those that merely cross zero."""
    found = observed.result
    exact = observed.exact
    wrong = off_by(_RUINED, found, exact)
    if not wrong.any():
        return None
    if not (observed.error > _RUINED or ruins_constants(observed)):
        is_sum_of_two = observed.primitive in ADDITIONS_AND_SUBTRACTIONS
        together = wrong_slices(_LOST_SLICE, found, exact) if is_sum_of_two else _underflowed_together(observed)
        wrong &= together | outliers(_RUINED, found, exact, robust=is_sum_of_two)
    if wrong.any() and observed.call is not None:
        wrong &= _wrong_with_right_arguments(observed)
    return wrong if wrong.any() else None


def _underflowed_together(observed: Observation) -> Tensor:
    """Return where values are too small for their format, along with the rest of their row or column."""
    exact = observed.exact
    too_small = exact.abs() < observed.format.smallest_normal
    if not too_small.any():
        return too_small
    if exact.ndim < 2:
        return too_small & has_one_sign(exact)
    return too_small.all(-1, keepdim=True) | (too_small & wrong_slices(_RUINED, observed.result, exact))


def _wrong_with_right_arguments(observed: Observation) -> Tensor:
    """Return where a result would be ruined even if none of the numbers in its arguments were."""

    def mended(found: Any, exact: Any) -> Any:
        if not is_inexact(found) or found.is_complex():
            return found
        widened = found.to(exact.dtype)
        return torch.where(off_by(_STILL_RIGHT, widened, exact), exact, widened)

    assert observed.call is not None
    from_real = observed.recomputed()
    from_mended = observed.recomputed(tree_map(mended, observed.call.arguments_before, observed.call.shadows_before))
    if from_real is None or from_mended is None:
        return torch.zeros_like(observed.exact, dtype=torch.bool)
    return off_by(_RUINED, from_mended + (observed.result - from_real), observed.exact)
