"""How a notebook hands over a headline, table, figure, claim or skip.

Each call displays what it is given. Under `precisionlab run` it also writes it to the staging folder that the runner
names in PRECISIONLAB_STAGING: one line in records.jsonl, and a file in tables/ or figures/ where there is one.

Only `say` takes Markdown, and `interactive` HTML. Every other function shows its text as it stands.
"""

import base64
import html
import io
import json
import math
import os
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, get_args, get_type_hints

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.display import Markdown, display
from matplotlib.figure import Figure
from PIL import Image

from precisionlab import claims, text
from precisionlab.bench.gpus import POSING
from precisionlab.markup import escape_markdown

Kind = Literal["measured", "emulated", "quoted"]

_DPI = 168
_SHOWN_DPI = 108  # a figure has more pixels than it is shown with, for screens of high density

HOLDS = claims.HOLDS
PARTLY = claims.PARTLY
FAILS = claims.FAILS
WAS_TRUE = claims.WAS_TRUE
DIFFERS = claims.DIFFERS
INCONCLUSIVE = claims.INCONCLUSIVE
NOT_RUN = claims.NOT_RUN


def say(markdown: str) -> None:
    """Show Markdown whose numbers or words come from this run."""
    display(Markdown(markdown))


def listing(path: Path, first: str, last: str) -> None:
    """Show a source file from the text `first` to the next `last`, so that a notebook never holds a stale copy.

    A reader's older copy of a notebook may ask for text that has since changed, and gets a note instead.
    """
    source = path.read_text(encoding="utf-8") if path.is_file() else ""
    excerpt = re.search(f"{re.escape(first)}.*?{re.escape(last)}", source, re.DOTALL)
    if excerpt is None:
        say(f"> The code that stood here has changed. It was in {escape_markdown(path.name)}.")
        return
    code = textwrap.dedent(excerpt[0].replace("#pragma unroll\n", ""))
    language = "python" if path.suffix == ".py" else "cpp"
    say(f"```{language}\n{code}\n```")


def headline(
    key: str,
    value: Any,
    label: str,
    *,
    measures: Literal["speed", "numerics"],
    unit: str = "",
    better: Literal["higher", "lower", "neither"] = "neither",
    kind: Kind = "measured",
    featured: bool = False,
    baseline: str = "",
    conditions: str = "",
) -> None:
    """Add a row to headlines.csv. A `value` with `.low` and `.high` has an interval. `featured` opens the report.

    `baseline` is what the value is compared with, and `conditions` is where it holds. Both go wherever it is shown.
    """
    for option, word in {"kind": kind, "measures": measures, "better": better}.items():
        if word not in (allowed := get_args(get_type_hints(headline)[option])):
            raise ValueError(f"{option} must be one of {', '.join(allowed)}, not {word!r}")
    number = float(value)
    low, high = _ends(value)
    if not all(map(math.isfinite, (number, low, high))):
        raise ValueError(f"Headline {key} is not finite: {value}")
    row = {"key": str(key), "value": number, "low": low, "high": high, "unit": str(unit or ""), "kind": kind}
    words = {"label": str(label), "baseline": str(baseline), "conditions": str(conditions)}
    _stage("headline", **row, measures=measures, better=better, featured=bool(featured), **words)
    note: str = kind
    if text.number(low) != text.number(high):
        note += f", 95% interval {text.number(low)} to {text.number(high)}"
    line = f"> {escape_markdown(label)}: **{escape_markdown(text.quantity(number, unit or ''))}** ({note})."
    if baseline:
        line += f" Baseline: {escape_markdown(baseline)}."
    if conditions:
        line += f" Conditions: {escape_markdown(conditions)}."
    say(line)


def table(name: str, frame: pd.DataFrame, *, kind: Kind = "measured", show: bool = True) -> None:
    """Save a table as CSV, and show it with three significant digits. A named index counts as a column."""
    flat = frame.reset_index(drop=not any(frame.index.names)).rename_axis(columns=None)
    # With this line ending, a cell that holds either of its characters is quoted.
    _save(f"tables/{_checked(name)}.csv", flat.to_csv(index=False, lineterminator="\r\n").encode())
    _stage("table", name=name, kind=kind)
    if show:
        shown = flat.astype(object).map(_cell)
        caption = f'<caption style="caption-side:bottom;text-align:right">{html.escape(str(kind))}</caption>'
        markup = shown.to_html(index=False, border=0, justify="right").replace("<thead>", f"{caption}<thead>")
        display({"text/html": markup, "text/plain": shown.to_string(index=False)}, raw=True)


def figure(name: str, fig: Figure, *, kind: Kind | Literal["diagram"] = "measured", lead: bool = False) -> None:
    """Label, save, show and close a figure. The report opens with the last `lead` figure of the suite."""
    title = (fig.get_suptitle() or fig.axes[0].get_title("left")).replace("\n", " ")
    fig.text(1, 0, kind, ha="right", va="top", fontsize=9, color="0.4")
    png = _small_png(fig)
    plt.close(fig)
    _save(f"figures/{_checked(name)}.png", png)
    _stage("figure", name=name, kind=kind, title=title, lead=lead)
    size = {"width": round(Image.open(io.BytesIO(png)).width * _SHOWN_DPI / _DPI)}
    bundle = {"image/png": base64.b64encode(png).decode(), "text/plain": title}
    display(bundle, raw=True, metadata={"image/png": size, "precisionlab": {"figure": name}})


def claim(
    number: int, verdict: str | bool, measured: str, *, test: str, caveat: str = "", part: str = "", card: str = ""
) -> None:
    """Give a public claim, or a `part` of it, its verdict by the rule `test`. `caveat` is what is not like for like.

    `verdict` is one of this module's verdicts, or simply whether the test passed. For a claim that depends on the
    hardware, the name of the `card` that ran then decides between "does not hold" and "differs on this hardware".
    """
    if isinstance(verdict, bool | np.bool_):
        verdict = claims.verdict_on(number, bool(verdict), card.partition(POSING)[0])  # the card that really ran
    if verdict not in claims.VERDICTS:
        raise ValueError(f"Unknown verdict {verdict!r}")
    stated = claims.by_number()[number]
    _stage("claim", number=int(number), verdict=verdict, measured=measured, test=test, caveat=caveat, part=part)
    heading = f"Claim {number} {escape_markdown(part)}" if part else f"Claim {number}"
    lines = [
        f"**{heading}: {verdict}.** *{escape_markdown(stated['claim'])}* ({escape_markdown(stated['source'])})",
        f"Test: {escape_markdown(test)}",
        f"Found: {escape_markdown(measured)} {escape_markdown(caveat or '')}",
    ]
    say("\n>\n".join(f"> {line.strip()}" for line in lines))


def claim_above(number: int, ends: Iterable[float], limit: float, measured: str, **more: str) -> None:
    """Judge a claim that an effect exceeds `limit`, from the ends of its interval. The options are those of `claim`."""
    _claim_if_decided(number, claims.lies_within(ends, limit), measured, **more)


def claim_speed(number: int, speedup: Any, quoted: float | tuple[float, float], measured: str, **more: str) -> None:
    """Judge a quoted speed-up, or a quoted range of them, by the one rule for speeds, which also states the test.

    `speedup` may have an interval. If it is None, the claim was not run and `measured` says why. For "at least 3×",
    quote `(3, math.inf)`. The options are those of `claim`.
    """
    least, most = quoted if isinstance(quoted, tuple) else (quoted, quoted)
    low, high = claims.agreeing_speedups(least, most)
    band = f"{low:.2f}× or more" if high == math.inf else f"{low:.2f}× to {high:.2f}×"
    test = f"{claims.SPEED_RULE} Here that is {band}."
    if speedup is None:
        claim(number, NOT_RUN, measured, test=test, **more)
        return
    slowest, fastest = _ends(speedup)
    passed = claims.lies_within((slowest, fastest), low, high)
    if passed is None and slowest < fastest:
        measured += f" The 95% interval is {slowest:.2f}× to {fastest:.2f}×."
    _claim_if_decided(number, passed, measured, test=test, **more)


def _claim_if_decided(number: int, passed: bool | None, measured: str, **more: str) -> None:
    if passed is None:
        claim(number, INCONCLUSIVE, f"{measured} That is too uncertain to decide.", **more)
    else:
        claim(number, passed, measured, **more)


def _ends(value: Any) -> tuple[float, float]:
    """Return the ends of a value's interval, or the value twice if it has none."""
    return float(getattr(value, "low", value)), float(getattr(value, "high", value))


def interactive(markup: str, fallback: str) -> None:
    """Show HTML whose inline scripts may run, in JupyterLab and in the report. It must load nothing from elsewhere.

    `fallback` is the text for a viewer that shows no HTML.
    """
    display({"text/html": markup, "text/plain": fallback}, raw=True, metadata={"precisionlab": {"interactive": True}})


def skip(what: str, reason: str, *, shrunk_to: int | None = None) -> None:
    """Say that this host cannot run something, and why. `shrunk_to` is the smaller size that ran in its place."""
    if shrunk_to is None:
        label = "Skipped"
        _stage("skip", what=what, reason=reason)
    else:
        label = "Reduced"
        _stage("skip", what=what, reason=reason, shrunk_to=int(shrunk_to))
    say(f"> **{label}:** {escape_markdown(what)} ({escape_markdown(reason)}).")


def _cell(value: Any) -> str:
    """Write a table's cell for display. A missing value becomes a dash."""
    if value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value)):
        return "–"
    return text.number(value) if isinstance(value, float) else str(value)


def _small_png(fig: Figure) -> bytes:
    """Render a figure as a PNG with a palette, which holds a chart as well as true colour in a third of the bytes."""
    full = io.BytesIO()
    fig.savefig(full, format="png", dpi=_DPI, bbox_inches="tight")
    # Median cut gives a colour that covers many pixels an entry of its own, so grey grid lines stay grey.
    palette = Image.open(full).convert("RGB").quantize(256, Image.Quantize.MEDIANCUT, dither=Image.Dither.NONE)
    small = io.BytesIO()
    palette.save(small, format="png", optimize=True)
    return small.getvalue()


def _checked(name: str) -> str:
    """Return `name` if it can be part of a file's name on any system."""
    if not re.fullmatch(r"[a-z0-9_]+", name):
        raise ValueError(f"A table's or figure's name takes lower-case letters, digits and underscores, not {name!r}")
    return name


def _save(relative: str, content: bytes, *, append: bool = False) -> None:
    """Write a file into the staging folder, if the notebook is running under the runner."""
    if folder := os.environ.get("PRECISIONLAB_STAGING"):
        path = Path(folder, relative)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if append else "wb") as file:
            file.write(content)


def _stage(record: str, **fields: Any) -> None:
    """Add one record to records.jsonl."""
    _save("records.jsonl", json.dumps({"record": record, **fields}).encode() + b"\n", append=True)
