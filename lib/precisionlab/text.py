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
    """Two significant digits, and more near 100%, which is not claimed for anything less."""
    if not math.isfinite(share):
        return "not finite"
    if 0 < share < 1e-5:
        return f"{share:.1e}"
    if 0.99 <= share < 1:
        return f"{min(share, 0.999):.1%}"
    return f"{100 * share:.2g}%" if share < 1 else f"{number(100 * share)}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int | None) -> str:
    shown = names[:most]
    return ", ".join(shown) + (f" and {len(names) - len(shown):,} more" if len(shown) < len(names) else "")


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
