"""The command line. It parses and delegates, and imports a command's code only when that command runs."""

import dataclasses
import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from precisionlab import __version__
from precisionlab.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


class Profile(StrEnum):
    quick = "quick"
    full = "full"


def _console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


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

    checkup = examine(device)
    print(json.dumps(dataclasses.asdict(checkup), indent=2) if as_json else checkup)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")  # an ASCII terminal gets a question mark for ×, not a crash
    try:
        app(prog_name="precisionlab")
    except (InputError, OSError) as error:
        _console(stderr=True).print(f"Error: {error}", style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)
