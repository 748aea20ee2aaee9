"""Writing the results of `precisionlab gemm` for a terminal."""

from collections.abc import Iterable, Sequence

from precisionlab import text
from precisionlab.bench.evidence import Evidence
from precisionlab.modes import get_mode
from precisionlab_tools.shared import terminal

from .padding import padded_size
from .results import MatmulResult, ModeResult, ShapeResult, Speed
from .shapes import Size, format_size

_HEADER = ["mode", "time", "TFLOP/s", "vs fp32", "with casts", "TFLOP/s", "vs fp32", "error", "tensor cores"]
_EMULATED = "emulated: the operands are rounded as the mode rounds them, and multiplied in float32."
_UNCERTAIN = 0.05  # half of the interval, as a share of the median


def describe(title: str, shapes: Sequence[ShapeResult], missing: dict[str, str], *, on_gpu: bool) -> str:
    """Return a table and notes for each distinct size, and a legend.

    `missing` holds the modes that the device lacks. They are listed once, under the title.
    """
    by_size: dict[Size, list[ShapeResult]] = {}
    for shape in shapes:
        by_size.setdefault((shape.m, shape.n, shape.k), []).append(shape)
    emulated = {mode for shape in shapes for mode, result in shape.modes.items() if result.emulated_error is not None}
    emulation_notes = _emulation_notes({mode: why for mode, why in missing.items() if mode in emulated})
    missing = {mode: why for mode, why in missing.items() if mode not in emulated}
    blocks = [_paragraphs([title, *_skip_notes(missing), *emulation_notes])]
    blocks += [_size_block(size, group, missing) for size, group in by_size.items()]
    blocks.append(_paragraphs(_legend([result for shape in shapes for result in shape.modes.values()], on_gpu)))
    return "\n\n".join(filter(None, blocks))


def _size_block(size: Size, shapes: list[ShapeResult], missing: dict[str, str]) -> str:
    """Return the heading, the table and the notes for the shapes that have one size."""
    heading = f"M×N×K = {format_size(size)}"
    if names := dict.fromkeys(shape.name for shape in shapes if shape.name):
        heading += f": {', '.join(names)}"
    results = {mode: result for mode, result in shapes[0].modes.items() if mode not in missing}
    return "\n".join(filter(None, [_paragraphs([heading]), _table(results), _paragraphs(_notes(results))]))


def _paragraphs(paragraphs: Iterable[str]) -> str:
    return "\n".join(terminal.wrapped(paragraph, hanging=2) for paragraph in paragraphs)


def _table(results: dict[str, ModeResult]) -> str:
    rows = []
    for mode, result in results.items():
        if result.as_given:
            rows.append(_row(mode, result.as_given))
        if result.padded:
            rows.append(_row(f"{mode} padded", result.padded))
        if result.emulated_error is not None:
            rows.append([mode, *["-"] * 6, f"{result.emulated_error:.1e}", "emulated"])
    if not rows:
        return ""
    return terminal.table([_HEADER, *rows], left=(0, len(_HEADER) - 1))


def _row(label: str, matmul: MatmulResult) -> list[str]:
    speeds = [*_speed_cells(matmul.bare), *_speed_cells(matmul.with_casts)]
    return [label, *speeds, f"{matmul.error:.1e}", _evidence_cell(matmul.evidence)]


def _speed_cells(speed: Speed) -> list[str]:
    """Return the time, the TFLOP/s and the speed-up over fp32."""
    duration = _duration(speed.timing.median)
    if _is_uncertain(speed):
        duration = f"~{duration}"
    speedup = "-" if speed.over_fp32 is None else _times(speed.over_fp32.value)
    return [duration, text.number(speed.tflops), speedup]


def _duration(seconds: float) -> str:
    """Write a time in the unit that keeps it under 1,000 once it is rounded."""
    if seconds < 999.5e-6:
        return text.quantity(seconds * 1e6, "µs")
    if seconds < 999.5e-3:
        return text.quantity(seconds * 1e3, "ms")
    return text.quantity(seconds, "s")


def _times(ratio: float) -> str:
    return text.quantity(ratio, "×")


def _is_uncertain(speed: Speed) -> bool:
    return speed.timing.high - speed.timing.low > 2 * _UNCERTAIN * speed.timing.median


def _evidence_cell(evidence: Evidence) -> str:
    """Write the verdict on tensor cores, and the signs behind it by their initials, so that they fit."""
    if not evidence.on_gpu:
        return str(evidence)
    yes = "".join(name[0].upper() for name, sign in evidence.signs.items() if sign is True)
    no = "".join(name[0].upper() for name, sign in evidence.signs.items() if sign is False)
    if yes and no:
        return f"{evidence.verdict} (yes {yes}, no {no})"
    return f"{evidence.verdict} ({yes or no or 'no sign'})"


def _skip_notes(reasons: dict[str, str]) -> list[str]:
    return [f"Skipped {modes}: {why}." for why, modes in _modes_by_value(reasons).items()]


def _emulation_notes(reasons: dict[str, str]) -> list[str]:
    """Say which modes have no speed. Each reason is a predicate, such as "needs an NVIDIA GPU"."""
    notes = []
    for why, modes in _modes_by_value(reasons).items():
        subject = "each" if ", " in modes else "it"
        notes.append(f"No speed for {modes}: {subject} {why}.")
    return notes


def _modes_by_value(by_mode: dict[str, str]) -> dict[str, str]:
    """Invert a dict that is keyed by mode, joining the modes that have the same value with commas."""
    return {value: ", ".join(mode for mode in by_mode if by_mode[mode] == value) for value in by_mode.values()}


def _notes(results: dict[str, ModeResult]) -> list[str]:
    """Say what padding does for each mode on one shape, and which modes were skipped."""
    notes = []
    untried = []
    skipped = {}
    no_gain = {}
    for mode, result in results.items():
        if result.emulated_error is not None:
            continue
        if result.padded and result.gain:
            with_copy = _times(result.gain_with_copy.value) if result.gain_with_copy else "no gain"
            notes.append(
                f"{mode}: pad to {format_size(result.padded.size)}. {_times(result.gain.value)} as fast if stored "
                f"padded, {with_copy} with casts and the padding copy."
            )
        elif result.padded:
            notes.append(f"{mode}: {result.skipped}. Pad to {format_size(result.padded.size)}.")
        elif result.skipped:
            skipped[mode] = result.skipped
        elif result.padding_tried:
            no_gain[mode] = format_size(result.padding_tried)
        elif result.as_given and padded_size(get_mode(mode), result.as_given.size) != result.as_given.size:
            untried.append(mode)
    for size, modes in _modes_by_value(no_gain).items():
        notes.append(f"Padding to {size} gains nothing beyond noise in {modes}.")
    if untried:
        modes = ", ".join(untried)
        notes.append(f"Padding might help in {modes}, but was not measured. A CPU leaves that out for a slow shape.")
    return notes + _skip_notes(skipped)


def _legend(results: Sequence[ModeResult], on_gpu: bool) -> list[str]:
    """Explain the columns and the marks that appear in the tables."""
    matmuls = [matmul for result in results for matmul in (result.as_given, result.padded) if matmul]
    emulation = []
    if any(result.emulated_error is not None for result in results):
        emulation = [_EMULATED]
    if not matmuls:
        return emulation
    speeds = [speed for matmul in matmuls for speed in (matmul.bare, matmul.with_casts)]
    conditions = "a warm cache"
    if on_gpu and all(speed.timing.launch == "removed" for speed in speeds):
        conditions += " and no launch overhead"
    kernels = "unfused kernels"
    if any(matmul.fused_casts for matmul in matmuls):
        kernels = "fused kernels for fp8 and PyTorch's own otherwise"
    lines = [
        f"time: the bare matmul, measured in bursts with {conditions}.",
        f"with casts: also casting and scaling both operands from float32 on every call, with {kernels}.",
        "error: relative to float64, on standard normal operands.",
        *emulation,
    ]
    if on_gpu:
        lines.append("tensor cores: by the Fingerprint of the sums, kernel Names, the card's Counter and the Speed.")
    if any(result.padded for result in results):
        lines.append("padded: TFLOP/s count the original shape's work. Only 'with casts' includes the padding copy.")
    if any(map(_is_uncertain, speeds)):
        lines.append(f"~: uncertain by more than {text.percent(_UNCERTAIN)}.")
    return lines
