"""The command line. It parses and delegates, and imports a command's code only when that command runs."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from precisionlab import __version__, text
from precisionlab.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Chart = Annotated[Path | None, typer.Option(metavar="FILE", help="Also save the chart as an image.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Modes = Annotated[
    list[str] | None, typer.Option("--mode", metavar="MODE", help="A precision mode. It can be repeated.")
]


class Profile(StrEnum):
    quick = "quick"
    full = "full"


def _console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _show(result: object, as_json: bool) -> None:
    print(text.as_json(result) if as_json else result)


def _listed(options: list[str] | None) -> list[str] | None:
    """An option may be repeated, or hold several values with commas between them."""
    return [value for option in options or () for value in option.replace(",", " ").split()] or None


def _print_version(asked: bool) -> None:
    if asked:
        print(f"precisionlab {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Measure what lower floating-point precision costs and what tensor cores buy."""


@app.command()
def run(
    notebooks: Annotated[
        list[str] | None, typer.Argument(metavar="[NOTEBOOK]...", help="Numbers, names or paths. The default is all.")
    ] = None,
    profile: Annotated[Profile | None, typer.Option(help="The default is full on a GPU and quick on a CPU.")] = None,
    device: Device = "auto",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change a parameter. 03.NAME changes it in one notebook."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The results folder.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip notebooks whose results are up to date.")] = False,
    timeout: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="The limit for each notebook.")] = 1800,
) -> None:
    """Execute notebooks, and write their results and a report."""
    from precisionlab.suite import runner

    succeeded = runner.run(
        notebooks or [],
        profile=profile.value if profile else None,
        device=device,
        settings=settings or [],
        out=out,
        resume=resume,
        timeout=timeout,
        console=_console(),
    )
    raise typer.Exit(0 if succeeded else 1)


@app.command()
def doctor(device: Device = "auto", as_json: AsJson = False) -> None:
    """Find out what float32 products and convolutions really do here, and why."""
    from precisionlab.diagnose.doctor import examine

    _show(examine(device), as_json)


@app.command()
def audit(
    target: Annotated[str, typer.Argument(help="package.module:function or file.py:function, giving (model, inputs).")],
    modes: Modes = None,
    require: Annotated[list[str] | None, typer.Option(metavar="MODE", help="Exit with 1 unless it is safe.")] = None,
    thresholds: Annotated[
        list[str] | None,
        typer.Option("--threshold", metavar="NAME=SHARE", help="The most that is safe: output, gradient or updates."),
    ] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="MODULE", help="Hold this module in float32.")] = None,
    speed: Annotated[bool, typer.Option(help="Time each mode.")] = True,
    device: Annotated[str | None, typer.Option(help="Move the model to auto, cpu, cuda or cuda:N first.")] = None,
    chart: Chart = None,
    as_json: AsJson = False,
) -> None:
    """Find out which precision modes are safe for your model, where the others break, and what each buys."""
    from precisionlab.diagnose.audit.command import audit_target

    required, kept = _listed(require) or [], _listed(keep) or []
    found, unmet = audit_target(target, _listed(modes), required, thresholds or [], kept, speed, device, chart)
    _show(found, as_json)
    for mode in unmet:
        _console(stderr=True).print(f"{mode} is required, and it is {found.verdicts[mode]}.", style="red")
    raise typer.Exit(1 if unmet else 0)


@app.command()
def inspect(
    checkpoint: Annotated[Path, typer.Argument(help="A safetensors, PyTorch, .npy or .npz file, or a folder.")],
    formats: Annotated[
        list[str] | None, typer.Option("--format", metavar="FORMAT", help="The default is bf16, fp16, e4m3 and e5m2.")
    ] = None,
    top: Annotated[int, typer.Option(min=0, help="Tensors to list for each format, or 0 for all.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Say what each format would do to a checkpoint's tensors, worst first."""
    from precisionlab.diagnose.checkpoint.inspection import inspect_checkpoint

    found = inspect_checkpoint(checkpoint, formats=_listed(formats))
    _show(found if as_json else found.describe(top=top), as_json)


@app.command()
def gemm(
    shapes: Annotated[list[str], typer.Argument(help="M×N×K, as in 4096x4096x11008, or a CSV with columns m, n, k.")],
    modes: Modes = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure the speed and error of your own matrix shapes in each mode."""
    from precisionlab.diagnose.gemm.shapes import read_shapes

    wanted = read_shapes(shapes)  # before torch is imported, so that a typo is rejected at once
    from precisionlab.diagnose.gemm.survey import survey

    _show(survey(wanted, modes=_listed(modes), device=device), as_json)


@app.command()
def compare(
    run_a: Annotated[Path, typer.Argument(help="The earlier results folder.")],
    run_b: Annotated[Path, typer.Argument(help="The later one.")],
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with 1 if RUN_B is worse beyond noise.")
    ] = False,
    speed_tolerance: Annotated[float, typer.Option(min=0, metavar="PERCENT", help="A smaller change is noise.")] = 5,
    chart: Chart = None,
    as_json: AsJson = False,
) -> None:
    """Show what differs between two runs: first the conditions, then the results."""
    from precisionlab.suite.compare.comparison import compare_runs

    found = compare_runs(run_a, run_b, speed_tolerance=speed_tolerance / 100)
    if chart:
        from precisionlab.suite.compare.chart import save_chart

        save_chart(found, chart)
    _show(found, as_json)
    raise typer.Exit(1 if fail_on_regression and found.regressions else 0)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")  # an ASCII terminal gets a question mark for ×, not a crash
    try:
        app(prog_name="precisionlab")
    except (InputError, OSError) as error:
        _console(stderr=True).print(f"Error: {error}", style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)
