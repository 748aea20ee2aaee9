"""Write the README's findings and its table of notebooks from the committed runs. `make readme` runs this."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from precisionlab import text
from precisionlab.markup import escape_markdown
from precisionlab_tools.runner import catalogue
from precisionlab_tools.runner.manifest import Manifest
from precisionlab_tools.runner.publishing import read_published

ROOT = Path(__file__).parents[1]
REFERENCE = "h100-80gb-hbm3"
CPU_RUN = "cpu"  # it has the language model that an offline GPU host lacks
OLDER_MARK = "†"

# Each finding is the run that it comes from, the key of its headline, and what to call it.
FINDINGS = [
    (REFERENCE, "gemm.bf16_tflops", "A matmul in bf16"),
    (REFERENCE, "gemm.fp32_tflops", "A matmul in float32"),
    (REFERENCE, "tf32.speedup_4096", "Speed-up from TF32"),
    (REFERENCE, "accurate.sustained_speedup_8192", "Speed-up at float32's accuracy, on the fp16 split path"),
    (REFERENCE, "accurate.fp64_sustained_speedup_8192", "Speed-up of a float64 matmul, from int8"),
    (REFERENCE, "cnn.speedup_over_default", "Speed-up of CNN training"),
    (REFERENCE, "transformer.amp_graph_speedup", "Speed-up of Transformer training"),
    (REFERENCE, "emulator.mismatches", "Outputs that our tensor-core emulator gets wrong"),
    (CPU_RUN, "lm.perplexity_change_bf16", "Perplexity change from bf16, ordinary model"),
    (REFERENCE, "lm.perplexity_change_bf16_fragile", "Perplexity change from bf16, fragile model"),
    (CPU_RUN, "blocks.kl_w_nvfp4", "KL divergence from NVFP4 weights, ordinary model"),
]
# The error of each speed whose conditions do not state it, and what that is the error of.
ERRORS = {
    "accurate.sustained_speedup_8192": ("accurate.error_8192", "the result"),
    "cnn.speedup_over_default": ("cnn.amp_error", "the untrained logits"),
    "transformer.amp_graph_speedup": ("transformer.amp_gradient_error", "the first gradients"),
}


def committed_runs() -> dict[str, Manifest]:
    """Read the runs in results/ by their folders' names, the reference run first."""
    folders = [path.parent for path in sorted(ROOT.glob("results/*/manifest.json"))]
    runs = {folder.name: read_published(folder) for folder in folders if folder.name != "local"}
    return {REFERENCE: runs.pop(REFERENCE)} | runs


def finding(folder: str, run: Manifest, key: str, title: str) -> list[str]:
    """Return the cells of one finding: a link to its notebook, its figure, its baseline and its conditions."""
    found = {each.key: (name, each) for name, result in run.results.items() for each in result.headlines}
    notebook, headline = found[key]
    conditions = [headline.conditions]
    if key in ERRORS:
        error_key, subject = ERRORS[key]
        _, error = found[error_key]
        conditions.append(f"relative error {error.value:.1e} in {subject}")
    if headline.unit == "%":
        conditions.append(f"95% interval {text.number(headline.low)}% to {text.number(headline.high)}%")
    if headline.kind != "measured":
        conditions.append(f"{headline.kind} in the {folder} run")
    return [
        f"[{title}](results/{folder}/{notebook}.ipynb)",
        f"**{escape_markdown(text.quantity(headline.value, headline.unit))}**",
        escape_markdown(headline.baseline),
        escape_markdown("; ".join(conditions)),
    ]


def findings(runs: Mapping[str, Manifest]) -> str:
    """Write the table of FINDINGS."""
    rows = [finding(folder, runs[folder], key, title) for folder, key, title in FINDINGS]
    return markdown_table(["Finding", "Figure", "Baseline", "Conditions"], rows)


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def is_older(notebook: catalogue.Notebook, run: Manifest) -> bool:
    """Return whether a run has a result of this notebook from before the notebook last changed."""
    result = run.results.get(notebook.name)
    return result is not None and result.digest["notebook"] != notebook.digest


def result_cell(notebook: catalogue.Notebook, folder: str, run: Manifest) -> str:
    """Link to a notebook's result in one run, and mark it if the notebook has changed since."""
    result = run.results.get(notebook.name)
    if result is None:
        return "not run"
    link = f"[{result.seconds:.0f} s](results/{folder}/{notebook.name}.ipynb)"
    return link + OLDER_MARK if is_older(notebook, run) else link


def run_summary(notebooks: Sequence[catalogue.Notebook], folder: str, run: Manifest) -> str:
    """Link to a run's report, and count its results and those of them that are older than their notebooks."""
    counts = f"{len(run.results)} notebooks"
    if older := sum(is_older(notebook, run) for notebook in notebooks):
        counts += f", {older} of them changed since"
    return f"[{folder}](results/{folder}/README.md) ({counts})"


def table(notebooks: Sequence[catalogue.Notebook], runs: Mapping[str, Manifest]) -> str:
    """Write the table of notebooks with their results in the reference run, and name the other runs below it."""
    rows = []
    for notebook in notebooks:
        number = notebook.name.partition("_")[0]
        source = f"{number} [{escape_markdown(notebook.title)}](notebooks/{notebook.path.name})"
        rows.append([source, result_cell(notebook, REFERENCE, runs[REFERENCE])])
    notes = []
    if any(is_older(notebook, runs[REFERENCE]) for notebook in notebooks):
        notes.append(f"{OLDER_MARK} This result is older than its notebook.")
    if others := [run_summary(notebooks, folder, run) for folder, run in runs.items() if folder != REFERENCE]:
        notes.append(f"Other runs: {'; '.join(others)}.")
    return "\n\n".join([markdown_table(["Notebook", "Result, with its running time"], rows), *notes])


def refreshed(readme: str) -> str:
    """Return the README's text with both of its generated parts written afresh."""
    runs = committed_runs()
    parts = {"findings": findings(runs), "notebooks": table(catalogue.select([]), runs)}
    for name, content in parts.items():
        start = f"<!-- make readme: {name} -->\n"
        before, _, rest = readme.partition(start)
        readme = before + start + content + rest[rest.index("\n<!-- end -->") :]
    return readme


if __name__ == "__main__":
    (ROOT / "README.md").write_text(refreshed((ROOT / "README.md").read_text()))
