"""Numbers as notebooks and the report write them."""

import math


def number(value: float) -> str:
    """Three significant digits, except that whole numbers and those from 100 to a million are written out."""
    whole = math.isfinite(value) and (100 <= abs(value) < 1e6 or (abs(value) < 1e9 and value == int(value)))
    return f"{value:,.0f}" if whole else f"{value:.3g}"


def quantity(value: float, unit: str) -> str:
    return f"{number(value)}{unit}" if unit in ("", "×", "%") else f"{number(value)} {unit}"
