"""The page in a real browser, and the README's round from it to a better model."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from iwfit_hf.cli import main

from tests.commands import run
from tests.launching import ROOT
from tests.report.conftest import FORMULA, MARKUP

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
SHOWN = "#suspects tbody tr:visible"


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        yield page
        assert errors == []


def exported(page, path):
    with page.expect_download() as download:
        page.click("#export")
    download.value.save_as(path)
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def decisions(page, count):
    return page.locator("#suspects output").all_text_contents()[:count]


def test_it_loads_nothing_and_keeps_text_as_text(job, page):
    requests, shown = [], page.locator(SHOWN)
    page.on("request", lambda request: requests.append(request.url))
    page.goto((job[0] / "report.html").as_uri())
    assert (len(requests), page.title()) == (1, "out: training rows")
    assert (page.locator("svg").count(), page.locator("img, b").count(), shown.count()) == (4, 0, 1000)
    assert "<b>so-so</b>" in page.inner_text("#confusions")
    page.fill("#search", "ONERROR tender")
    assert MARKUP in shown.inner_text()
    assert "own.csv, row 2" in shown.inner_text()
    page.fill("#search", "")
    page.select_option("#split", "test")
    page.select_option("#class", "<b>so-so</b>")
    assert set(shown.locator("td:first-child").all_inner_texts()) == {"test"}
    assert set(shown.locator("td:nth-child(4)").all_inner_texts()) == {"<b>so-so</b>"}


def test_decisions_by_keyboard_can_be_undone_and_survive_a_reload(job, page, tmp_path):
    page.goto((job[0] / "report.html").as_uri())
    suggested = page.locator(f"{SHOWN} .other").nth(1).inner_text()
    page.keyboard.type("ksdlNo such\n")
    assert page.inner_text("#notice") == '"No such" is no label of this model.'
    page.keyboard.press("Control+a")
    page.keyboard.type("POSITIVE\n")
    page.keyboard.press("ArrowDown")
    page.keyboard.type("kd")
    assert decisions(page, 7) == ["(keep)", suggested, "(drop)", "positive", "", "(keep)", "(drop)"]
    page.keyboard.type("u")
    page.keyboard.press("ArrowUp")
    page.keyboard.type("dux/kd")  # the last two are typed into the search
    page.reload()
    assert decisions(page, 7) == ["(keep)", suggested, "(drop)", "positive", "", "", ""]
    assert list(exported(page, tmp_path / "c.csv").correction) == ["(keep)", suggested, "(drop)", "positive"]


def test_an_export_has_no_formula_and_is_applied(job, page, tmp_path):
    page.goto((job[0] / "report.html").as_uri())
    for word, button in [("hyperlink", "Take"), ("onerror", "Drop")]:
        page.fill("#search", word)
        page.locator(SHOWN).get_by_text(button, exact=True).click()
    table = exported(page, tmp_path / "c.csv").set_index("source_row")
    assert table.text["3"].startswith(f"'{FORMULA}")
    line = f"train --model_name_or_path cnn --target {job[0].parents[1]}/own.csv --max_steps 1 --rule uniform"
    run(f"{line} --corrections {tmp_path}/c.csv", str(tmp_path / "out"))
    main(["report", str(tmp_path / "out")])
    labels = pd.read_csv(tmp_path / "out/_iwfit/report.csv").set_index("source_row").label
    assert (2 in labels, labels[3], len(labels)) == (False, "positive", len(job[1]) - 1)
    assert "c.csv. To keep those corrections" in (tmp_path / "out/_iwfit/report.html").read_text()


def test_the_readmes_round(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "README.md").read_text("utf-8").partition("## Find and mend wrong labels")[2]
    train, report, retrain, evaluate = (
        shlex.split(line, comments=True) for line in re.findall(r"(?m)^iwfit (.*)", section)[:4]
    )
    main(train)
    main(report)
    page.goto(Path("before/_iwfit/report.html").resolve().as_uri())
    evident = page.locator(".evident").count()
    assert 0.75 < evident / (0.05 * 1500) < 1.25
    page.keyboard.type("s" * evident)
    exported(page, "corrections.csv")
    main(retrain)
    main([*evaluate, "--output", "gain.json"])
    found = json.loads(Path("gain.json").read_text())
    assert found["accuracy"] == json.loads(Path("after/all_results.json").read_text())["test_accuracy"] > 0.98
    assert found["loss"] < json.loads(Path("before/all_results.json").read_text())["test_loss"] / 2
    assert found["against"]["accuracy_difference"] >= 0
