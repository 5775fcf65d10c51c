"""The page as a real browser shows it."""

import json
import shutil

import jax
import pytest
from playwright.sync_api import sync_playwright

from gshard_moe.runs.model import TrainedModel
from tests.commands import metrics
from tests.experiments.test_scale import pretend  # noqa: F401
from tests.stored import call, in_process, store

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
HOSTILE = '<script>document.title="x"</script><img src=x onerror=alert(1)> &amp; {{ 7*7 }}'
HEBREW = "Tom לא יודע איפה הספר!"


@pytest.fixture(scope="module")
def show():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)

        def load(folder):
            page, requests = browser.new_context(offline=True).new_page(), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto((folder / "report.html").as_uri())
            assert [url for url in requests if not url.startswith("data:")] == [page.url]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
            return page

        yield load


def test_a_report_shows_the_run_and_the_scores_of_eval(show, run_copy):
    scores = json.loads(in_process("eval", f"--workdir={run_copy}", "--json").stdout)
    done = in_process("report", f"--workdir={run_copy}")
    assert done.stdout == f"{run_copy}/report.html\n" and "Translating" not in done.stderr
    page = show(run_copy)
    assert page.locator("figcaption").all_inner_texts() == [
        *("Loss", "Dev BLEU", "Learning rate", "Tokens a second"),
        *("Load, where 1 is even", "Dropped choices"),
        *("Encoder layer 2", "Decoder layer 2"),
    ]
    for name, entry in scores["directions"].items():
        row = page.locator("#directions tr", has_text=name).inner_text()
        assert f"{entry['bleu']:.2f}\t{entry['chrf']:.2f}" in row
    assert "the router has collapsed" not in page.inner_text("#findings")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_collapsed_router_and_text_that_stays_text(show, trained, tmp_path):
    model, folder = TrainedModel.load(trained), tmp_path / "<b>run"
    model.weights = jax.tree.map_with_path(lambda p, w: w * ("'wg'" not in str(p)), model.weights)
    store(model, folder)
    (tmp_path / "t.de").write_text(f"{HOSTILE}\n{HEBREW}\n" + "vor 12 Tagen\n" * 28)
    (tmp_path / "t.en").write_text(f"{HOSTILE}\nTom\n" + "12 days ago\n" * 28)
    in_process("report", f"--workdir={folder}", "--set=data.test=t.{lang}", cwd=tmp_path)
    page = show(folder)
    said = page.inner_text("#findings")
    assert "Encoder layer 2: the router has collapsed" in said and "6 of 8 experts are dead" in said
    assert page.inner_text("h1") == "<b>run" and not page.locator("script, td img, b").count()
    assert "vor 12 Tagen" not in page.locator("#worst tbody tr").first.inner_text()
    assert page.get_by_text(HOSTILE, exact=True).count() >= 2  # the output may be a copy

    # Read from the right: the Latin name comes first, and the exclamation mark last.
    name, middle, mark = (
        page.locator("#samples")
        .get_by_text(HEBREW)
        .evaluate(
            """cell => [0, 8, cell.textContent.length - 1].map(i => {
            const range = new Range();
            range.setStart(cell.firstChild, i), range.setEnd(cell.firstChild, i + 1);
            return range.getBoundingClientRect().left;
        })"""
        )
    )
    assert name > middle > mark


def test_without_its_corpus_a_run_has_curves_but_no_report_is_lost(show, run_copy, refusal):
    assert "typo.de" in refusal("report", f"--workdir={run_copy}", "--set=data.test=typo.{lang}")
    stored = run_copy / "config.yaml"
    stored.write_text(stored.read_text().replace("path: cldr", "path: gone.{lang}"))
    call("report", f"--workdir={run_copy}")
    page = show(run_copy)
    assert "gone.de" in page.inner_text("#findings") and page.locator("img").count() == 6
    with pytest.raises(SystemExit, match="2"):
        call("report", f"--workdir={run_copy}")


@pytest.mark.parametrize("label", [None, HOSTILE + " $x$"])
def test_a_sweeps_folder_has_a_page(show, trained, tmp_path, capsys, label):
    """Without a label, the figures are as the first release stored them."""
    runs = []
    for name, count, slowdown in ("dense", 1, 1), ("e8", 8, 100):
        shutil.copytree(trained, tmp_path / name)
        lines = [
            line
            | {"step_seconds": slowdown}
            | ({"dev_bleu": count + line["step"] / 10} if "dev_bleu" in line else {})
            for line in metrics(trained)
        ]
        (tmp_path / name / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
        gain = {"gain": 7, "interval": [6, 8]} if count > 1 else {}
        sizes = dict.fromkeys(["parameters", "active_parameters", "train_seconds"], 600)
        directions = {"de-en": {"bleu": count, "train_pairs": 9, **gain}}
        scores = {"dev_loss": None, "mean_bleu": count, "tiers": {}, "directions": directions}
        runs.append({"num_experts": count, "workdir": f"/gone/{name}", **sizes, **scores, **gain})
    if label:
        runs[1]["label"] = label
    (tmp_path / "sweep.dev.json").write_text(
        json.dumps({"split": "dev", "steps": 600, "runs": runs})
    )
    call("report", f"--workdir={tmp_path}", "--json")
    [sweep] = json.loads(capsys.readouterr().out)["sweeps"]
    assert sweep["runs"][1]["curve"]["hours"] == pytest.approx([n / 36 for n in (200, 400, 600)])
    page = show(tmp_path)
    assert page.locator("figcaption").all_inner_texts() == [
        *("Dev BLEU against hours", "Dev BLEU against FLOPs")
    ]
    in_time, in_flops = page.locator(".verdicts li").all_inner_texts()
    assert "cannot be compared" in in_time
    assert f"{label or '8 experts'} is ahead of dense" in in_flops
    assert "de-en\t1.00\t8.00\t+7.00 (+6.00 to +8.00)" in page.inner_text("table.direction")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_ladders_page_plots_the_frontiers(show, pretend, tmp_path):  # noqa: F811
    result, _ = pretend(0.4, workdir=(folder := tmp_path / "<b>&amp;"))
    call("report", f"--workdir={folder}")
    page = show(folder)
    assert page.inner_text("h1") == folder.name and page.locator("img").count() == 2
    assert f"width {result['target']['recommended']['width']} with" in page.inner_text(".headline")
    assert page.locator(".ladder tbody tr").count() == len(result["points"])
