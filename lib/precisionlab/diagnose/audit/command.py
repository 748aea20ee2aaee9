"""`precisionlab audit`: check the options, load the target, audit it, and judge the gate."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from .examination import DEFAULT_MODES, audit, mode_names
from .report import Audit
from .target import load
from .thresholds import SAFE, Thresholds


def audit_target(
    target: str,
    modes: list[str] | None,
    required: list[str],
    thresholds: list[str],
    keep: list[str],
    speed: bool,
    device: str | None,
    chart: Path | None,
) -> tuple[Audit, list[str]]:
    """The audit, and the required modes that are not safe. A gate with no other modes audits only its own."""
    required = mode_names(required) if required else []
    modes = mode_names([*(modes or ()), *required] or DEFAULT_MODES)
    limits = {name.strip(): value.split(",") for name, _, value in (each.partition("=") for each in thresholds)}
    Thresholds.of(limits)
    if chart:
        from precisionlab import plots

        plots.check_image_path(chart)
    with redirect_stdout(sys.stderr):  # what the user's code prints must not get into the JSON
        found = audit(**load(target, device), modes=modes, thresholds=limits, keep=keep, speed=speed)
    if chart:
        plots.save(found.plot, chart)
    return found, [mode for mode in required if found.verdicts[mode] != SAFE]
