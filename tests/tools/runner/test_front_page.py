"""The front page says what a run measured, and nothing else, whatever part of the suite ran on whatever device."""

import json
from pathlib import Path

import pytest
import torch
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

import precisionlab as pl
from precisionlab import claims
from precisionlab_tools.runner import catalogue, report
from precisionlab_tools.runner.manifest import Manifest, read_manifest
from precisionlab_tools.runner.records import ClaimFinding
from precisionlab_tools.runner.report import guide, wording
from precisionlab_tools.runner.report.facts import RunFacts
from precisionlab_tools.runner.report.introduction import introduce
from precisionlab_tools.runner.report.judging import judge_claims
from precisionlab_tools.runner.report.sources import SOURCES

FIXTURES = Path(__file__).parents[1]
SAMPLE = json.loads((FIXTURES / "version_2/manifest.json").read_bytes())["notebooks"]["sample"]
STORED = [*FIXTURES.glob("version_*/manifest.json"), *FIXTURES.parents[1].glob("results/*/manifest.json")]
H100 = {"name": "NVIDIA H100", "capability": "9.0"}
T4 = {"name": "Tesla T4", "capability": "7.5"}
CPU = {"name": "A CPU"}
SPEEDUPS = {
    "tf32.speedup_4096": 8.1,
    "accurate.sustained_speedup_8192": 3.9,
    "attention.speedup_over_tuned_flex": 3.1,
    "cnn.speedup_over_default": 2.4,
    "transformer.amp_graph_speedup": 3.5,
    "lm.prefill_speedup_bf16": 9.2,
    "lm.decode_speedup_bf16": 1.8,
}
ORDINARY = {"lm.perplexity_change_bf16": -0.007, "lm.kl_bf16": 0.0006}
FRAGILE = {"lm.perplexity_change_bf16_fragile": 14.7, "lm.kl_bf16_fragile": 0.156}
MATMULS = {"gemm.bf16_tflops": 795, "gemm.fp32_tflops": 51.2, "gemm.bf16_error": 0.0029, "gemm.fp32_error": 1.6e-6}
ERRORS = {"tf32.error_4096": 0.00029, "accurate.error_8192": 2.5e-7, "attention.error": 0.00025}
ERRORS |= {"cnn.amp_error": 0.0081, "transformer.amp_gradient_error": 0.012}
EVERYTHING = SPEEDUPS | ORDINARY | FRAGILE | MATMULS | ERRORS
OPTIONS = [(work["work"], option) for work in wording.entries("guide") for option in work["options"]]


def entry(values, hardware=H100, **changes):
    headlines = []
    for key, value in values.items():
        numbers = dict.fromkeys(["value", "low", "high"], value)
        words = {"key": key, "baseline": f"<baseline of {key}>", "conditions": f"<conditions of {key}>"}
        headlines.append(SAMPLE["headlines"][1] | numbers | words | {"unit": "×" if "speedup" in key else ""})
    return SAMPLE | {"headlines": headlines, "hardware": hardware, "profile": "full", "claims": []} | changes


def manifest(entries):
    return Manifest.model_validate({"schema_version": 2, "notebooks": entries})


def facts(values, hardware=H100, **changes):
    return RunFacts(manifest({"toy": entry(values, hardware, **changes)}))


def both_pages(run):
    files = report.build(run)
    readme = MarkdownIt().enable("table").render(files["README.md"].decode())
    return [BeautifulSoup(page, "html.parser") for page in (files["index.html"], readme)]


def opening(page):
    return page.text.partition("What lower precision costs")[2].partition("Which format should I use?")[0]


def test_a_full_run_opens_with_five_sentences_that_carry_their_baselines_conditions_and_errors():
    run = manifest({"toy": entry(EVERYTHING)})
    sentences = introduce(RunFacts(run))
    quoted = [shown for sentence in sentences for shown in sentence.quoted]
    assert len(sentences) == 5
    assert {shown.headline.key for shown in quoted} >= {*MATMULS, *ERRORS, "lm.perplexity_change_bf16_fragile"}
    for page in both_pages(run):
        for shown in quoted:
            assert all(words in opening(page) for words in (shown.value, shown.headline.baseline, *shown.conditions))
        assert "not measured" not in opening(page).lower()
        listed = page.text.partition("Every headline figure")[2]
        assert all(f"<baseline of {key}>. Conditions: <conditions of {key}>" in listed for key in EVERYTHING)
        parts = ["Which format should", "Notebooks", "What people say", "Glossary", "This run in detail"]
        assert all(heading.text.startswith(part) for heading, part in zip(page("h2"), parts, strict=True))


def test_what_was_not_measured_is_said_and_a_speed_never_comes_without_a_word_on_its_error():
    for page in both_pages(manifest({"toy": entry({"tf32.speedup_512": 2.0, "tf32.speedup_4096": 8.1})})):
        assert "8.1× the speed of <baseline of tf32.speedup_4096>, with an error that was not measured" in opening(page)
        assert "Not measured in this run: matmul speed" in opening(page)


@pytest.mark.parametrize("featured", [False, True])
def test_a_shrunken_notebook_is_quoted_only_if_it_features_a_speed(featured):
    skips = [{"what": "size 8192", "reason": "it would take too long", "shrunk_to": 4096}]
    shrunken = entry({"accurate.fp64_sustained_speedup_4096": 9.5, "lm.prefill_speedup_bf16": 7.5}, skips=skips)
    for headline in shrunken["headlines"]:
        headline |= {"measures": "speed", "featured": featured}
    run = manifest({"toy": shrunken})
    assert ("accurate_matmul" in guide.advise(RunFacts(run))[-1].choice) == featured
    for page in both_pages(run):
        assert ("7.5×" in opening(page)) == featured
        assert ("Measured only at a reduced size" in page.text) != featured


@pytest.mark.parametrize(("key", "is_a_topic"), [("cnn.speedup_over_default", True), ("watch.overhead", False)])
def test_the_opening_speaks_of_a_reduced_size_only_where_that_hid_a_topic(key, is_a_topic):
    shrunken = entry({key: 2.0}, skips=[{"what": "batch 128", "reason": "no memory", "shrunk_to": 16}])
    shrunken["headlines"][0] |= {"measures": "speed", "featured": False}
    for page in both_pages(manifest({"toy": shrunken})):
        assert ("or only at a reduced size" in opening(page)) == is_a_topic


def test_a_run_of_the_last_notebooks_opens_with_their_findings_and_never_crowds_out_what_was_not_measured():
    blocks = {"blocks.kl_w_int8_row_fragile": 0.006, "blocks.kl_w_nvfp4_fragile": 0.5}
    values = blocks | {"accurate.fp64_sustained_speedup_8192": 1.2, "accurate.fp64_error_ratio_worst": 0.7}
    assert {shown.headline.key for each in introduce(facts(values)) for shown in each.quoted} == set(values)
    others = {"lm.perplexity_change_bf16": 0.1, "lm.prefill_speedup_bf16": 2.0, "attention.speedup_over_tuned_flex": 3}
    sentences = introduce(facts(values | others))
    assert len(sentences) == 5 and sentences[-1].phrases[0].text.startswith("Not measured in this run: matmul speed")


def test_the_two_language_models_stand_side_by_side():
    for page in both_pages(manifest({"11_lm": entry(ORDINARY | FRAGILE, CPU)})):
        row = page.find("th", string="An ordinary model").find_parent("table").tbody.tr
        *_, ordinary, fragile = (cell.text for cell in row("td"))
        assert "-0.007" in ordinary and "+14.7" in fragile
        assert "no ordinary model" not in opening(page)


def test_the_fragile_model_alone_is_called_an_outlier_and_decides_nothing():
    for page in both_pages(manifest({"11_lm": entry(FRAGILE)})):
        assert "an outlier" in opening(page) and "no ordinary model was measured" in opening(page)
    inference = guide.advise(facts(FRAGILE))[1]
    assert inference.choice == "bf16 weights and activations"
    assert [each.headline.key for each in inference.errors] == ["lm.perplexity_change_bf16_fragile"]


@pytest.mark.parametrize(("model", "is_outlier"), [("EleutherAI/pythia-14m", True), ("mine", False)])
@pytest.mark.parametrize("in_conditions", [False, True])
def test_an_audit_of_pythia_is_marked_too(model, is_outlier, in_conditions):
    values = {"audit.perplexity_change_bf16": 14.7, "audit.perplexity_change_with_plan": 0.01}
    audit = entry(values, parameters={"model": "" if in_conditions else model})
    for headline in audit["headlines"]:
        headline["conditions"] = f"{model}, 4 passages" if in_conditions else ""
    for page in both_pages(manifest({"12_audit": audit})):
        assert ("outlier" in opening(page)) == is_outlier


SLOWER = dict.fromkeys(SPEEDUPS, 0.6)


@pytest.mark.parametrize(
    ("hardware", "values", "profile", "formats", "has_remark"),
    [
        (H100, EVERYTHING, "full", ["bf16", "bf16"], False),
        (H100, {}, "full", ["bf16", "bf16"], False),
        ({"name": "NVIDIA B200", "capability": "10.0"}, {}, "full", ["bf16", "bf16"], False),
        (T4, EVERYTHING, "full", ["fp16", "fp16"], False),
        ({"name": "GeForce GTX 1660", "capability": "7.5"}, {}, "full", ["float32", "float32"], False),
        ({"name": "Tesla P4", "capability": "6.1"}, {}, "full", ["float32", "float32"], False),
        (CPU, {}, "full", ["float32", "float32"], False),
        (CPU, SPEEDUPS, "full", ["bf16", "bf16"], False),
        (CPU, SLOWER, "quick", ["float32", "float32"], True),
        (H100, SLOWER, "full", ["float32", "float32"], True),
        (H100, SLOWER, "quick", ["bf16", "bf16"], True),
        (H100, SPEEDUPS | {"lm.decode_speedup_bf16": 0.9}, "full", ["bf16", "bf16"], True),
        (H100, SPEEDUPS | {"lm.perplexity_change_bf16": 5.0}, "full", ["bf16", "float32"], True),
    ],
)
def test_the_choice_suits_the_device_and_its_numbers(hardware, values, profile, formats, has_remark):
    training, inference, *_ = guide.advise(facts(values, hardware, profile=profile))
    assert [each.choice.split()[0] for each in (training, inference)] == formats
    assert ["bfloat16" in each.code for each in (training, inference)] == [each == "bf16" for each in formats]
    assert bool(inference.remark) == has_remark


def test_a_cpus_timings_do_not_overrule_the_choice_for_a_gpu():
    run = RunFacts(manifest({"a": entry({}, H100), "b": entry(SLOWER, CPU)}))
    training = guide.advise(run)[0]
    assert training.choice.startswith("bf16") and "on A CPU" in training.gains[0].conditions


@pytest.mark.parametrize(("work", "option"), OPTIONS, ids=[f"{work}: {each['choice']}" for work, each in OPTIONS])
def test_the_lines_to_paste_run(work, option, device):
    model = torch.nn.Embedding(8, 4) if work.startswith("Inference") else torch.nn.Linear(4, 4)
    model.to(device)
    before = model.weight.detach().clone()
    scope = dict.fromkeys(["inputs", "targets", "a", "b"], torch.linspace(0, 0.1, 16, device=device).view(4, 4))
    scope |= {"torch": torch, "model": model, "tokens": torch.arange(8, device=device)}
    if work == "Inference below 16 bits":
        scope["model"] = torch.nn.Sequential(model, torch.nn.Linear(4, 32), torch.nn.Linear(32, 4)).to(device)
    scope |= {"optimizer": torch.optim.SGD(model.parameters(), lr=0.1), "loss_fn": torch.nn.functional.mse_loss}
    with pl.precision("fp32"):  # puts the switches back
        exec(option["code"].replace('"cuda"', repr(device.type)), scope)
    if work == "Training":
        assert not torch.equal(model.weight, before)
    elif work == "Inference":
        torch.testing.assert_close(scope["logits"].float(), before, rtol=2**-8, atol=1e-6)
    elif work == "Inference below 16 bits":
        assert len(scope["report"].verdicts) == 3 and "skipped" not in scope["report"].verdicts.values()
    elif "float64" in work:
        torch.testing.assert_close(scope["c"], scope["a"].double() @ scope["b"].double(), rtol=1e-14, atol=0)
    else:
        assert 0 < scope["error"] < 1e-6


def test_a_link_goes_to_the_section_or_else_to_the_page_or_else_nowhere():
    sections = [{"name": "switches", "title": "The switches"}]
    for page in both_pages(manifest({"03_tf32": entry({}, sections=sections)})):
        rows = page.find("th", string="Symptom").find_parent("table")
        links = {link["href"] for link in rows("a")} - {"03_tf32.ipynb"}
        assert links == {"03_tf32.html#section-switches", "03_tf32.html"}
        assert "Notebook 01 is not in this run" in rows.text


def test_every_place_that_the_front_page_names_is_a_section_of_the_suite():
    places = {row["place"] for row in wording.entries("symptoms")}
    places |= {place for _, option in OPTIONS for place in option["places"]}
    tagged = set()
    for notebook in catalogue.select([]):
        tags = [
            tag for cell in json.loads(notebook.path.read_bytes())["cells"] for tag in cell["metadata"].get("tags", ())
        ]
        tagged |= {f"{notebook.name[:2]} {tag.removeprefix('section:')}" for tag in tags}
    assert sorted(places - tagged) == []


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parent.name)
def test_a_stored_folder_gets_a_front_page_whose_links_resolve(path):
    run = read_manifest(path)
    for page in both_pages(run):
        for link in page("a"):
            file, _, anchor = link["href"].partition("#")
            if file and not file.startswith("https://"):
                assert file in run.owned_files()
                assert not anchor or f'id="{anchor}"' in (path.parent / file).read_text()
        assert ("release 0.1.0" in page.text) == (run.schema_version == 1)


def test_every_verdict_is_explained_and_a_claim_comes_with_its_source():
    assert sorted(row["verdict"] for row in wording.entries("verdicts")) == sorted(claims.VERDICTS)
    source = SOURCES["JAX issue tracker"]
    for page in both_pages(read_manifest(FIXTURES / "version_2/manifest.json")):
        assert page.find("a", href=source.address).text == source.title
        assert source.context in page.text and claims.SPEED_RULE in page.text


def finding(number, verdict, part=""):
    return ClaimFinding(number=number, verdict=verdict, measured="", test="", caveat="", part=part)


@pytest.mark.parametrize(
    ("number", "found", "verdict"),
    [
        (9, {"09_a": "holds", "11_b": "holds"}, "holds"),
        (9, {"09_a": "holds", "11_b": "does not hold"}, "partly holds"),
        (9, {"09_a": "holds", "11_b": "not run here"}, "inconclusive"),
        (9, {"09_a": "holds"}, "inconclusive"),
        (9, {"09_a": "does not hold"}, "does not hold"),
        (9, {}, "not run here"),
        (15, {"03_a": "not run here", "04_b": "holds"}, "holds"),  # either notebook can test all of this one
    ],
)
def test_a_claim_holds_only_if_every_part_was_run_and_holds(number, found, verdict):
    judged = judge_claims([(notebook, finding(number, each)) for notebook, each in found.items()])
    assert judged[number - 1].verdict == verdict


@pytest.mark.parametrize(("untested", "expected"), [("", ("holds", "b")), ("on speed", ("inconclusive", "a b"))])
def test_a_part_counts_as_not_run_only_if_no_notebook_tested_it(untested, expected):
    row = judge_claims([("a", finding(15, "not run here", untested)), ("b", finding(15, "holds"))])[14]
    assert (row.verdict, row.notebooks) == expected


def small_print(values, words):
    """Return the opening's small print for headlines whose baseline and conditions are given by key."""
    run = entry(values)
    for headline in run["headlines"]:
        headline["kind"] = "measured"
        headline["baseline"], headline["conditions"] = words[headline["key"]]
    sentences = introduce(RunFacts(manifest({"toy": run})))
    return [(note.label, note.text) for sentence in sentences for note in sentence.small_print]


def test_the_small_print_says_each_thing_once():
    words = {
        "gemm.bf16_tflops": ("", "8192³ in a burst, normal data, relative error 2.9e-03"),
        "gemm.fp32_tflops": ("", "8192³ in a burst, normal data, relative error 1.6e-06"),
        "gemm.bf16_error": ("float64", "8192³, normal data"),
        "gemm.fp32_error": ("float64", "8192³, normal data"),
    }
    assert small_print(MATMULS, words) == [
        ("Matmul", "8192³ in a burst, normal data. For the errors: against float64.")
    ]


def test_the_small_print_keeps_every_condition_that_differs():
    words = {
        "attention.speedup_over_tuned_flex": ("tiles", "batch 128, no bias, error 2.6e-04 against 2.5e-04"),
        "attention.error": ("float64", "batch 12, with bias; worst error 9.0e-04"),
    }
    [(_, text)] = small_print({key: EVERYTHING[key] for key in words}, words)
    assert text == (
        "batch 128, no bias, error 2.6e-04 against 2.5e-04; against tiles. "
        "For the error: batch 12, with bias; worst error 9.0e-04; against float64."
    )


def test_the_chart_comes_between_the_sentences_and_their_small_print():
    figure = SAMPLE["figures"][0] | {"lead": True}
    for page in both_pages(manifest({"toy": entry(EVERYTHING, figures=[figure])})):
        before, _, after = str(page).partition("<img")
        assert "FlexAttention" in before and "conditions of" not in before
        assert "conditions of attention.error" in after
