"""Numbers, tables and JSON as notebooks, commands and the report write them."""

import dataclasses
import json
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

from rich.cells import cell_len


def number(value: float) -> str:
    """Three significant digits, except that whole numbers and those from 100 to a million are written out."""
    whole = math.isfinite(value) and (100 <= abs(value) < 1e6 or (abs(value) < 1e9 and value == int(value)))
    return f"{value:,.0f}" if whole else f"{value:.3g}"


def percent(share: float) -> str:
    """Two significant digits, or more where 100% would otherwise be claimed or passed."""
    if not math.isfinite(share):
        return "not finite"
    if 0 < share < 1e-5:
        return f"{share:.1e}"
    return f"{100 * share:.2g}%" if share < 0.99 else f"{number(100 * share)}%" if share >= 1 else f"{share:.1%}"


def quantity(value: float, unit: str) -> str:
    return f"{number(value)}{unit}" if unit in ("", "×", "%") else f"{number(value)} {unit}"


def printable(words: str) -> str:
    """Control characters spelled out, so that a name from a user's file cannot steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in words)


def aligned(rows: Sequence[Sequence[str]], *, left: Container[int] = (0,)) -> str:
    """A table for a terminal. The columns whose numbers are in `left` hold words, and the others figures."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        room = " " * (widths[column] - cell_len(cell))
        return cell + room if column in left else room + cell

    return "\n".join("  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cells)


def as_json(data: Any) -> str:
    """Strict JSON of plain data and dataclasses. It has no infinity or NaN, so those become "inf", "-inf" and "nan"."""

    def plain(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr}
        if isinstance(value, Mapping):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(plain(data), indent=2, allow_nan=False)
