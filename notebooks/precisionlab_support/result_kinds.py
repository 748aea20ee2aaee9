"""Whether a result in some precision modes counts as measured or as emulated."""

from collections.abc import Iterable

import torch

from precisionlab import record
from precisionlab.modes import get_mode


def kind_of_modes(modes: Iterable[str], device: torch.device) -> record.Kind:
    """Return "emulated" if the device emulates any of these modes, and otherwise "measured"."""
    return "emulated" if any(get_mode(mode).emulated_on(device) for mode in modes) else "measured"
