"""What lower floating-point precision costs and what tensor cores buy, by measurement."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from precisionlab.bench.timing import measure, race
    from precisionlab.diagnose.audit.examination import audit
    from precisionlab.diagnose.audit.plan import Plan
    from precisionlab.diagnose.explain.verdict import explain
    from precisionlab.kernels.accurate.matmul import accurate_matmul
    from precisionlab.kernels.emulate import emulate_matmul
    from precisionlab.modes import precision
    from precisionlab.numerics.formats import Format, get_format
    from precisionlab.numerics.rounding import round_to
    from precisionlab.numerics.summation import accumulate

__version__ = "0.1.0"
__all__ = [
    "Format",
    "Plan",
    "accumulate",
    "accurate_matmul",
    "audit",
    "emulate_matmul",
    "explain",
    "get_format",
    "measure",
    "precision",
    "race",
    "round_to",
]

# Names load on first use, so that the command line can reject a typo without waiting for torch.
_HOMES = {
    "Format": "numerics.formats",
    "get_format": "numerics.formats",
    "round_to": "numerics.rounding",
    "accumulate": "numerics.summation",
    "measure": "bench.timing",
    "race": "bench.timing",
    "precision": "modes",
    "audit": "diagnose.audit.examination",
    "Plan": "diagnose.audit.plan",
    "explain": "diagnose.explain.verdict",
    "accurate_matmul": "kernels.accurate.matmul",
    "emulate_matmul": "kernels.emulate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
