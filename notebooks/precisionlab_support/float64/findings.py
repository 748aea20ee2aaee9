"""Putting notebook 15's measurements into tables, figures, sentences and headline figures.

`library` names the device's own float64 matmul, and `kind` says whether ours ran on tensor cores or in NumPy.
"""

from collections.abc import Mapping

import pandas as pd

from precisionlab import plots, record
from precisionlab.bench.timing import Race

from .cublas_emulation import EmulationProcess

_OURS = plots.COLOURS["ours"]
_FLOAT64 = plots.COLOURS["fp64"]


def show_digits(errors: pd.DataFrame, library_error: float, library: str, size: int, kind: record.Kind) -> None:
    """Draw the "measured" and "predicted" error against the number of moduli, beside the library's."""
    record.table("digits", errors.rename_axis("moduli"), kind=kind, show=False)
    enough = errors.index[errors["measured"] <= library_error].min()
    title = f"Each modulus adds about one digit, and {enough} are as accurate as {library}'s float64 at K = {size}"
    fig, ax = plots.chart(title, "moduli, which is the number of int8 matmuls", "relative error", log="y")
    ax.plot(errors["predicted"], label="predicted", **plots.GUIDE)
    ax.plot(errors["measured"], "o-", color=_OURS, label="from int8")
    ax.axhline(library_error, color=_FLOAT64, linewidth=1.2, label="float64")
    ax.set_xticks(errors.index)
    ax.set_ylim(bottom=1e-19)
    plots.label_lines(ax)
    record.figure("digits", fig, kind=kind)
    shares = (errors["measured"] / errors["predicted"])[errors["predicted"] > 1e-15]
    record.say(
        f"Above float64's own rounding, the error is {shares.min():.1f} to {shares.max():.1f} times the prediction. "
        f"It levels off at **{errors['measured'].iloc[-1]:.1e}**, and {library}'s is {library_error:.1e}."
    )


def show_speeds(burst: Race, errors: "pd.Series[float]", library_error: float, size: int) -> None:
    """Draw the speed against the error for each number of moduli. They are the index of `errors`."""
    speeds = pd.Series({name: _tflop(size) / timing.median for name, timing in burst.timings.items()})
    cublas = speeds.pop("cuBLAS")
    table = pd.DataFrame({"TFLOP/s": speeds.to_numpy(), "error": errors}).rename_axis("moduli")
    record.table("speeds", table, show=False)
    title = f"With 15 moduli, int8 has {speeds['15'] / cublas:.2f}× the speed of cuBLAS's float64, "
    title += f"and {errors[15] / library_error:.2f}× its error, at {size}³"
    fig, ax = plots.chart(title, "relative error (further left is more accurate)", "TFLOP/s in a burst", log="x")
    ax.plot(table["error"], table["TFLOP/s"], "o-", color=_OURS, label="from int8, by the number of moduli")
    for count, (speed, error) in table.iterrows():
        ax.annotate(str(count), (error, speed), (-5, 2), textcoords="offset points", ha="right", color=_OURS, size=9)
    ax.plot(library_error, cublas, "s", color=_FLOAT64, markersize=8, label="cuBLAS's float64")
    ax.set_ylim(0, 1.15 * max(speeds.max(), cublas))
    ax.margins(x=0.08)
    ax.legend(loc="lower right")
    record.figure("speed_against_error", fig)


def show_steps(steps: pd.DataFrame, size: int) -> None:
    """Tabulate the time of each step, and say what the passes around the int8 matmuls cost."""
    record.table("steps", steps.rename_axis(f"15 moduli at {size}³"))
    multiplying = steps["ms"]["multiply"]
    record.say(
        f"The int8 matmuls alone would give {1e3 * _tflop(size) / multiplying:.3g} TFLOP/s of float64. "
        f"The other steps take **{1 - multiplying / steps['ms'].sum():.0%}** of the kernels' time."
    )


def show_sizes(bursts: Mapping[int, Race], auto_paths: Mapping[int, str], sustained: Race, size: int) -> None:
    """Tabulate "ours" against "cuBLAS" at each size in bursts, and at `size` under a sustained load."""
    cases = [(n, "burst", burst) for n, burst in bursts.items()] + [(size, "sustained", sustained)]
    rows = []
    for n, load, result in cases:
        speeds = {f"{name}, TFLOP/s": _tflop(n) / timing.median for name, timing in result.timings.items()}
        speedup = result.speedup("ours", over="cuBLAS").value
        rows.append({"size": n, "load": load, **speeds, "speed-up": speedup, "auto picks": auto_paths[n]})
    record.table("sizes", pd.DataFrame(rows))
    gains = [bursts[n].speedup("ours", over="cuBLAS").value for n in sorted(bursts)]
    growth = "grows with the size, as predicted" if gains == sorted(gains) else "does not grow steadily with the size"
    in_burst, under_load = (result.speedup("ours", over="cuBLAS") for result in (bursts[size], sustained))
    kept = {name: bursts[size].timings[name].median / timing.median for name, timing in sustained.timings.items()}
    outcome = "as predicted" if under_load.high < in_burst.low else "so the predicted drop does not show"
    record.say(
        f"Our speed relative to cuBLAS's {growth}. "
        f"At {size}³, ours has {in_burst.value:.2f}× the speed of cuBLAS in a burst and "
        f"**{under_load.value:.2f}×** under a sustained load, {outcome}. "
        f"Under that load ours keeps {kept['ours']:.0%} of its speed, and cuBLAS {kept['cuBLAS']:.0%}."
    )


def show_emulations(
    processes: Mapping[str, EmulationProcess], burst: Race, errors: Mapping[str, float], size: int
) -> None:
    """Run each setting of cuBLAS's emulation, and tabulate it beside "cuBLAS" and "ours"."""
    rows = {name: (_tflop(size) / timing.median, errors[name]) for name, timing in burst.timings.items()}
    for name, process in processes.items():
        result = process.run(errors["cuBLAS"])
        if isinstance(result, str):
            record.skip(name, result)
        else:
            rows[name] = (_tflop(size) / result.seconds, result.error)
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["TFLOP/s", "relative error"])
    record.table("emulations", table.rename_axis(f"at {size}³, in a burst"))
    if table["TFLOP/s"].drop(list(burst.timings)).max() < table["TFLOP/s"]["cuBLAS"]:
        record.say(
            "Forced and untuned, cuBLAS's emulation is slower here than its plain float64. "
            "Do not take this for its best speed, which may need other settings or another card."
        )


def show_hard_inputs(hard: pd.DataFrame, library: str, size: int, kind: record.Kind) -> None:
    """Tabulate the errors "float64", "15 moduli" and "ours" on each input, and name the worst of both of ours."""
    record.table("hard_inputs", hard.rename_axis(f"at {size}³"), kind=kind)
    fixed = hard["15 moduli"] / hard["float64"]
    found = f"With 15 moduli whatever the data, the worst case is *{fixed.idxmax()}*, "
    found += f"at {fixed.max():.2g} times the error of {library}. "
    found += f"With the rule's choice, the worst ratio is **{_error_ratios(hard).max():.2f}**, "
    found += "where the plain path counts as 1."
    if "speed-up" in hard:
        speedups = hard["speed-up"]
        found += f" The slowest case, *{speedups.idxmin()}*, runs at **{speedups.min():.2f}×** the speed of cuBLAS, "
        found += f"and {(speedups < 1).sum()} of the {len(speedups)} are slower than cuBLAS."
    record.say(found)


def show_waves(errors: pd.DataFrame, size: int, kind: record.Kind) -> None:
    """Draw the error of each method, a column, against the number of squarings."""
    record.table("waves", errors.rename_axis("squarings"), kind=kind, show=False)
    last = errors.iloc[-1]
    title = f"Float32 has no digit left after {errors.index[errors['float32'] < 0.5].max() + 1} squarings. "
    title += f"After {errors.index[-1]}, the error from int8 is still only {last['ours']:.0e}"
    fig, ax = plots.chart(title, f"squarings of the {size} × {size} matrix", "relative error", log="y")
    colours = {"float32": plots.COLOURS["fp32"], "float64": _FLOAT64, "ours": _OURS}
    for method, line in errors.items():
        ax.plot(line.where(line < 10), color=colours.get(str(method), plots.COLOURS["int8"]), label=method)
    plots.label_lines(ax)
    record.figure("waves", fig, kind=kind)
    record.say(f"At the end, float64's error is {last['float64']:.1e}, and ours is **{last['ours']:.1e}**.")


def record_speeds(bursts: Mapping[int, Race], sustained: Race, errors: Mapping[str, float], size: int) -> None:
    """Record our speed at each size in bursts, and at `size` our sustained speed and both speed-ups."""
    accuracy = f"relative error {errors['ours']:.1e} against cuBLAS's {errors['cuBLAS']:.1e}"
    cases = [("", n, "in a burst", burst) for n, burst in bursts.items()]
    cases.append(("sustained_", size, "under a sustained load", sustained))
    for prefix, n, load, result in cases:
        conditions = f"{n}³ {load}, normal data, all passes and launches included"
        if n == size:
            conditions += f", {accuracy}"
        record.headline(
            f"accurate.fp64_{prefix}tflops_{n}",
            result.timings["ours"].rate(_tflop(n)),
            f"Speed of a float64 matmul from int8, at {n}³ {load}",
            measures="speed",
            unit="TFLOP/s",
            better="higher",
            baseline=f"cuBLAS's float64, at {_tflop(n) / result.timings['cuBLAS'].median:.3g} TFLOP/s",
            conditions=conditions,
        )
        if n == size:
            record.headline(
                f"accurate.fp64_{prefix}speedup_{n}",
                result.speedup("ours", over="cuBLAS"),
                f"Speed-up of a float64 matmul from int8 {load}",
                measures="speed",
                unit="×",
                better="higher",
                featured=result is sustained and size >= 2048,
                baseline="cuBLAS's float64",
                conditions=conditions,
            )


def record_worst_error(hard: pd.DataFrame, library: str, size: int, kind: record.Kind) -> None:
    """Record the worst ratio of our error to the library's."""
    ratios = _error_ratios(hard)
    from_int8 = ratios[hard["ours uses"] != "plain"]
    record.headline(
        "accurate.fp64_error_ratio_worst",
        ratios.max(),
        "Worst ratio of accurate_matmul's error in float64 to the library's",
        measures="numerics",
        unit="×",
        better="lower",
        kind=kind,
        baseline=f"{library}'s float64",
        conditions=f"{size}³, {len(hard)} kinds of data; {from_int8.max():.2f}× on the {len(from_int8)} done in int8",
    )


def _error_ratios(hard: pd.DataFrame) -> "pd.Series[float]":
    return hard["ours"] / hard["float64"]


def _tflop(size: int) -> float:
    return 2 * size**3 / 1e12
