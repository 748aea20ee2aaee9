"""The figures of notebook 04."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from precisionlab import plots

from . import tiling


def draw_modes(modes: pd.DataFrame, device_name: str) -> Figure:
    """Draw each mode's speed against its error. fp64 is the reference and has no error, so it is a line."""
    rounded = modes.dropna(subset="error")
    fastest = str(rounded["TFLOP/s"].idxmax())
    title = f"No narrower format beats fp32 on {device_name}"
    if fastest != "fp32":
        digits_lost = math.log10(modes["error"][fastest] / modes["error"]["fp32"])
        title = f"{fastest} is the fastest on {device_name}: {modes['× fp32'][fastest]:.1f}× fp32's speed"
        title += f", with {digits_lost:.1f} digits fewer"
    points = {str(mode): (row["error"], row["TFLOP/s"]) for mode, row in rounded.iterrows()}
    fig = plots.speed_against_error(title, points)
    ax = fig.axes[0]
    reference = modes["TFLOP/s"]["fp64"]
    ax.axhline(reference, **plots.GUIDE)
    ax.text(
        1, reference, "fp64, the reference", color="0.4", ha="right", va="bottom", transform=ax.get_yaxis_transform()
    )
    return fig


def draw_sizes(speeds: pd.DataFrame, errors: "pd.Series[float]", mode: str) -> Figure:
    """Draw each column of `speeds` against the matmul's size. The title is about `mode` at a small size."""
    small = 512 if 512 in speeds.index[:-1] else speeds.index[0]  # the notebook's prediction is for 512
    title = f"At size {small}, {mode} reaches {speeds[mode][small] / speeds[mode].max():.0%} of its best speed"
    fig, ax = plots.chart(title, "M = N = K (in brackets: the error at the largest size)", "TFLOP/s", log="xy")
    for name, error in errors.items():
        label = name if math.isnan(error) else f"{name} ({error:.0e})"
        ax.plot(speeds[name], "o-", color=plots.COLOURS[str(name)], label=label)
    plots.plain_ticks(ax.xaxis, speeds.index)
    plots.label_lines(ax)
    return fig


def draw_tiles(m: int, n: int, sm_count: int) -> Figure:
    """Draw the tiles of an M × N result, beside the waves in which a small GPU computes them."""
    tiles = tiling.tile_count(m, n)
    waves = tiling.wave_count(m, n, sm_count)
    title = f"On {sm_count} SMs, the {tiles} tiles of a {m} × {n} result take {waves} waves"
    fig, unused = plots.chart(title, "", "", height=3.6)
    unused.remove()  # the two panels share no axis
    result, schedule = fig.subplots(1, 2)
    colours = plots.series_colours(waves)
    across = math.ceil(n / tiling.TILE_COLUMNS)
    for slot in range(waves * sm_count):
        wave, sm = divmod(slot, sm_count)
        if slot >= tiles:
            _draw_box(schedule, wave + 1, sm + 1, "idle", "0.85")
            continue
        _draw_box(schedule, wave + 1, sm + 1, f"tile {slot + 1}", colours[wave])
        row, column = divmod(slot, across)
        _draw_box(result, column + 0.5, row + 0.5, str(slot + 1), colours[wave])
    down = tiles // across
    result.axhline(m / tiling.TILE_ROWS, color="black", linestyle="--", linewidth=1.2)
    result.set(title="The result (dashed: its end)", xlabel="columns", ylabel="rows", xlim=(0, across), ylim=(down, 0))
    result.set_xticks([0, across], ["0", str(across * tiling.TILE_COLUMNS)])
    result.set_yticks(range(down + 1), [str(row * tiling.TILE_ROWS) for row in range(down + 1)])
    schedule.set(title="Who computes what", xlabel="wave (time →)", ylabel="SM")
    schedule.set(xlim=(0.5, waves + 0.5), xticks=range(1, waves + 1))
    schedule.set(ylim=(sm_count + 0.5, 0.5), yticks=range(1, sm_count + 1))
    for ax in (result, schedule):
        ax.grid(False)
    return fig


def _draw_box(ax: Axes, x: float, y: float, label: str, colour: str) -> None:
    """Draw a labelled unit square around a point."""
    ax.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=colour, alpha=0.45, edgecolor="white", linewidth=2))
    ax.text(x, y, label, ha="center", va="center", fontsize=10)


def draw_waves(title: str, microseconds: "pd.Series[float]", n: int, mode: str, sm_count: int | None) -> Figure:
    """Draw a matmul's time against M. Given `sm_count`, add the stairs that fixed tiles predict, and ring spikes."""
    fig, ax = plots.chart(title, f"M, with N = K = {n}, in {mode}", "microseconds", height=3.8)
    ax.plot(microseconds, "o-", color=plots.COLOURS[mode], label="measured")
    if sm_count:
        row_counts = microseconds.index.to_numpy()
        least_per_element = (microseconds / (row_counts * n)).min()
        one_wave = least_per_element * tiling.TILE_ROWS * tiling.TILE_COLUMNS * sm_count
        predicted = [one_wave * tiling.wave_count(m, n, sm_count) for m in row_counts]
        ax.step(row_counts, predicted, where="mid", **plots.GUIDE, label="predicted from fixed tiles")
        if len(spikes := tiling.spikes(microseconds)):
            ax.plot(spikes, "o", markersize=10, fillstyle="none", color="black", label="spike: a larger M is faster")
    ax.legend()
    return fig


def draw_roofline(title: str, points: pd.DataFrame, bandwidth: float, ceilings: "pd.Series[float]") -> Figure:
    """Draw measured matmuls under each mode's roof. `bandwidth` is in bytes a second, and `ceilings` in TFLOP/s."""
    fig, ax = plots.chart(title, "operations per byte (dotted: the roof; numbers: M)", "TFLOP/s", log="xy")
    highest = ceilings[points["mode"].unique()].idxmax()
    for mode, rows in points.groupby("mode"):
        intensity = rows["operations per byte"]
        colour = plots.COLOURS[str(mode)]
        span = np.geomspace(intensity.min(), intensity.max(), 200)
        ax.plot(span, np.minimum(span * bandwidth / 1e12, ceilings[str(mode)]), ":", color=colour)
        label = f"{mode} (error {rows['error'].max():.0e})"
        ax.plot(intensity, rows["TFLOP/s"], "o", color=colour, markersize=6, label=label)
        offset = (-6, 7) if mode == highest else (8, -14)
        for m, x, y in zip(rows["M"], intensity, rows["TFLOP/s"], strict=True):
            ax.annotate(m, (x, y), offset, textcoords="offset points", ha="center", fontsize=10, color=colour)
    ax.margins(0.1)
    ax.legend(loc="lower right")
    return fig
