"""The public claims, joined with what a run's notebooks found."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .manifest import Entry

NOT_RUN = "not run here"
# A claim that several notebooks test gets the first of these that any of them gave.
VERDICTS = ("does not hold", "differs on this hardware", NOT_RUN, "holds")
COLUMNS = ("number", "source", "hardware", "claim", "measured", "test", "caveat", "verdict", "notebook")


def judged(results: Mapping[str, Entry]) -> list[dict[str, Any]]:
    """One row for each claim. `findings` holds each notebook's part in it."""
    with Path(__file__).with_name("claims.csv").open(encoding="utf-8", newline="") as file:
        rows: list[dict[str, Any]] = list(csv.DictReader(file))
    every = [claim | {"notebook": name} for name, result in results.items() for claim in result["claims"]]
    for row in rows:
        findings = row["findings"] = [claim for claim in every if claim["number"] == int(row["number"])]
        row["verdict"] = min((finding["verdict"] for finding in findings), key=VERDICTS.index, default=NOT_RUN)
        for column in ("measured", "test", "caveat", "notebook"):
            row[column] = " ".join(dict.fromkeys(finding[column] for finding in findings if finding[column]))
    return rows
