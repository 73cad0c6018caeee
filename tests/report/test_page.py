"""The page in a real browser, and the README's round from it to a better model."""

import json
import re
import shutil
import warnings
from pathlib import Path

import datasets
import pandas as pd
import pytest

from iwfit_hf import apply_corrections, report_table, write_report
from iwfit_hf.cli import main

from tests.commands import run
from tests.report.conftest import FORMULA, MARKUP, SHOWN_ROWS
from tests.tiny import bert, fit, rows

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")]
SHOWN = "#suspects tbody tr:visible"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-software-rasterizer"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser):
    """A tab with storage of its own. Any error in it, or in a tab opened beside it, fails the test."""
    errors = []
    with browser.new_context() as context:
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda message: errors.append(message.text))
        context.set_default_timeout(20_000)
        yield context.new_page()
    assert errors == []


@pytest.fixture(scope="module")
def banking(tmp_path_factory):
    """The second round on bank.csv: 77 long labels, and texts of one to many lines."""
    folder = tmp_path_factory.mktemp("banking")
    labels = [f"balance_not_updated_after_cheque_or_cash_deposit_{n}" for n in range(76)] + ["card_arrival"]
    texts = [f"Question {n} " + "about my account and card " * (1 + n % 7 * 4) for n in range(154)]
    texts[5] = "My bank is slow"
    desks = ["north", "south"] * 77
    pd.DataFrame({"text": texts, "label": labels * 2, "desk": desks}).to_csv(folder / "bank.csv", index=False)
    first = {"source_file": "bank.csv", "source_row": [2, 3], "text": texts[:2], "correction": ["(keep)", labels[5]]}
    pd.DataFrame(first).to_csv(folder / "first.csv", index=False)
    line = f"train --model_name_or_path cnn --target {folder}/bank.csv --corrections {folder}/first.csv"
    with warnings.catch_warnings(action="ignore"):  # about a model that has learnt nothing
        run(f"{line} --num_train_epochs 2 --max_seq_length 8 --rule uniform --group_column desk", str(folder / "out"))
    return write_report(folder / "out").as_uri()


@pytest.fixture
def lines(page, banking):
    page.goto(banking)
    return page.locator(SHOWN)


def decided(page):
    return {place: text for place, text in enumerate(decisions(page, None)) if text}


def press(page, element):
    """Click as a person does: the pointer stays where it went down, whatever the page does meanwhile."""
    box = element.bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 5)
    page.mouse.down()
    page.mouse.up()


def search(page, words):
    page.click("#search")
    page.keyboard.press("Control+a")
    page.keyboard.press("Delete")
    page.keyboard.type(words)


def choose(page, menu, first_letters):
    """Open the menu with the mouse, and pick an entry from it."""
    page.click(menu)
    page.keyboard.type(first_letters)
    page.keyboard.press("Enter")


def small_report(folder, labels, texts=None, **model_options):
    """The page of a trainer's run on 20 rows."""
    data = [row | {"labels": labels(row["labels"])} for row in rows()]
    return write_report(fit(folder, bert(**model_options), data), texts).as_uri()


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
    assert (page.locator("svg").count(), page.locator("img, b").count(), shown.count()) == (4, 0, SHOWN_ROWS)
    assert "<b>so-so</b>" in page.inner_text("#confusions")
    search(page, "ONERROR tender")
    assert MARKUP in shown.inner_text()
    assert "own.csv, row 2" in shown.inner_text()
    search(page, "")
    page.select_option("#split", "test")
    page.select_option("#class", "<b>so-so</b>")
    assert set(shown.locator("td:first-child").all_inner_texts()) == {"test"}
    assert set(shown.locator("td:nth-child(4)").all_inner_texts()) == {"<b>so-so</b>"}


def test_decisions_by_keyboard_can_be_undone_and_survive_a_reload(job, page, tmp_path):
    page.goto((job[0] / "report.html").as_uri())
    suggested = page.locator(f"{SHOWN} .other").nth(1).inner_text()
    page.keyboard.type("ksdlNo such\n")
    assert page.inner_text(".problem") == 'Not saved: "No such" is no label of this model.'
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
        search(page, word)
        page.locator(SHOWN).get_by_text(button, exact=True).click()
    table = exported(page, tmp_path / "c.csv").set_index("source_row")
    assert table.text["3"].startswith(f"'{FORMULA}")
    line = f"train --model_name_or_path cnn --target {job[0].parents[1]}/own.csv --max_steps 1 --rule uniform"
    run(f"{line} --corrections {tmp_path}/c.csv", str(tmp_path / "out"))
    main(["report", str(tmp_path / "out")])
    labels = pd.read_csv(tmp_path / "out/_iwfit/report.csv").set_index("source_row").label
    assert (2 in labels, labels[3], len(labels)) == (False, "positive", len(job[1]) - 1)
    assert "c.csv. To keep those corrections" in (tmp_path / "out/_iwfit/report.html").read_text()


def test_a_double_click_decides_one_row(page, lines):
    last = page.evaluate("lines.findLastIndex(isInSight)") - 1
    page.evaluate("document.querySelector('#suspects tbody tr').focus()")
    for place in (1, last):
        lines.nth(place).get_by_text("Drop").dblclick()
    assert decided(page) == {1: "(drop)", last: "(drop)"}


def test_a_key_acts_on_the_row_that_has_the_focus(page, lines):
    page.focus("#export")
    while not lines.nth(2).evaluate("line => line.contains(document.activeElement)"):
        page.keyboard.press("Tab")
    page.keyboard.press("d")
    assert decided(page) == {2: "(drop)"}


def test_a_key_acts_on_a_row_in_sight_and_never_on_another(page, lines):
    lines.nth(60).evaluate("line => (list.scrollTop = line.offsetTop - lines[0].offsetTop)")
    page.keyboard.press("d")
    assert decided(page) == {60: "(drop)"}
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    page.keyboard.press("d")
    assert decided(page) == {60: "(drop)"}


def test_a_clicked_label_box_takes_the_keys(page, lines):
    press(page, lines.nth(2).locator("input"))
    page.keyboard.type("card_arrival")  # Its d would drop a row.
    assert (decided(page), lines.nth(2).locator("input").input_value()) == ({}, "card_arrival")
    page.keyboard.press("Enter")
    assert decided(page) == {2: "card_arrival"}


def test_a_clicked_row_takes_the_next_key(page, lines):
    press(page, lines.nth(2).locator(".given"))
    page.keyboard.press("d")
    assert decided(page) == {2: "(drop)"}


def test_reports_with_equal_losses_keep_their_own_decisions(page, tmp_path):
    first, second = (small_report(tmp_path / name, int, [f"{name} {n}" for n in range(20)]) for name in "ab")
    runs = []
    for address in (first, second):
        page.goto(address)
        assert decided(page) == {}
        page.keyboard.press("d")
        runs.append(page.evaluate("review.run"))
    assert runs[0] == runs[1]
    assert [text[0] for text in exported(page, tmp_path / "c.csv").text] == ["b"]


def test_a_score_may_have_a_comma_and_an_odd_one_is_asked_about(page, tmp_path):
    page.goto(small_report(tmp_path, lambda label: 1.0 + 2 * label, num_labels=1))
    page.keyboard.type("l3,5\nl35\n")
    assert decided(page) == {0: "3.5"}
    assert page.inner_text(".problem") == "Not saved: The data's scores run from 1 to 5. Did you mean 35?"
    page.click(".problem button")
    page.keyboard.press("ArrowDown")
    page.keyboard.type("l1,500\n")
    assert page.locator(".problem button").all_inner_texts() == ["1.500", "1500"]
    assert decided(page) == {0: "3.5", 1: "35"}


def test_several_labels_are_typed_as_the_page_says(page, tmp_path):
    options = {"problem_type": "multi_label_classification", "id2label": {0: "a", 1: "b", 2: "c"}}
    page.goto(small_report(tmp_path, lambda label: [float(label == n) for n in range(3)], **options))
    page.keyboard.type("".join(f"l{example}\n" for example in page.locator("#label-help code").all_inner_texts()))
    page.keyboard.type("lC;a;\n")
    assert decided(page) == {0: "a; b", 1: "[]", 2: "c; a"}


def test_the_key_after_a_choice_from_a_menu_is_for_the_row(page, lines):
    choose(page, "#class", "card")
    page.keyboard.press("k")
    page.keyboard.press("d")
    assert page.input_value("#class") == "card_arrival"
    assert lines.locator("output").all_text_contents() == ["(keep)", "(drop)"]


def test_a_held_key_decides_one_row_and_a_held_arrow_moves_on(page, lines):
    for key in ("d", "ArrowDown"):
        for _ in range(3):
            page.keyboard.down(key)
        page.keyboard.up(key)
    page.keyboard.press("k")
    assert decided(page) == {0: "(drop)", 4: "(keep)"}


def test_decisions_can_be_undone_and_cleared_after_a_reload(page, lines):
    page.keyboard.type("kdk")
    page.reload()
    page.click("#undo")
    assert decided(page) == {0: "(keep)", 1: "(drop)"}
    lines.first.get_by_text("Clear").click()
    page.reload()
    assert decided(page) == {1: "(drop)"}
    page.keyboard.press("u")
    assert decided(page) == {0: "(keep)", 1: "(drop)"}


def test_an_export_without_decisions_changes_nothing(page, lines, tmp_path):
    assert exported(page, tmp_path / "c.csv").empty
    assert "changes nothing" in page.inner_text("#notice")
    data = datasets.Dataset.from_list(rows())
    with pytest.warns(UserWarning, match="c.csv holds no corrections"):
        assert apply_corrections(data, tmp_path / "c.csv").to_list() == rows()


def test_a_text_that_is_cut_has_a_button_that_opens_it(page, lines):
    is_cut = "text => text.scrollHeight > text.clientHeight + 1"
    page.wait_for_selector(".more:visible")
    cut = lines.locator(".text div").evaluate_all(f"texts => texts.map({is_cut})")
    assert lines.locator(".more").evaluate_all("buttons => buttons.map(button => !button.hidden)") == cut
    line = lines.nth(cut.index(True))
    line.get_by_text("Show all").click()
    assert not line.locator(".text div").evaluate(is_cut)
    line.get_by_text("Show less").click()
    assert line.locator(".text div").evaluate(is_cut)
    page.keyboard.press("o")
    assert not line.locator(".text div").evaluate(is_cut)


def test_groups_have_a_column_and_a_filter(page, lines):
    choose(page, "#group", "south")
    numbers = [int(text.split()[1]) for text in lines.locator(".text div").all_inner_texts() if text[0] == "Q"]
    assert sorted(numbers) == [number for number in range(1, 154, 2) if number != 5]
    assert set(lines.locator(".group").all_inner_texts()) == {"south"}


def test_escape_cancels_a_typed_label(page, lines):
    page.keyboard.type("lcard_arrival")
    page.keyboard.press("Escape")
    assert (decided(page), lines.first.locator("input").input_value()) == ({}, "")
    page.keyboard.press("k")
    assert decided(page) == {0: "(keep)"}


@pytest.mark.parametrize(("typed", "saved"), [("card_arrival", {0: "card_arrival"}), ("balance not updated", {})])
def test_a_click_after_typing_counts_too(page, lines, typed, saved):
    page.keyboard.type(f"l{typed}")
    press(page, lines.nth(2).get_by_text("Drop"))
    assert decided(page) == saved | {2: "(drop)"}
    page.keyboard.press("ArrowDown")
    page.keyboard.press("k")
    assert decided(page) == saved | {2: "(drop)", 3: "(keep)"}


def test_an_unknown_label_is_marked_at_its_row_with_near_matches(page, lines):
    press(page, lines.nth(1).locator("input"))
    page.keyboard.type("card arival")
    page.click("h1")
    assert lines.nth(1).locator("input").get_attribute("aria-invalid") == "true"
    assert lines.nth(1).locator(".problem button").all_inner_texts() == ["card_arrival"]
    assert decided(page) == {}
    lines.nth(1).locator(".problem button").click()
    assert (decided(page), page.locator(".problem, [aria-invalid]").count()) == ({1: "card_arrival"}, 0)


def test_tabs_share_decisions_by_the_rows_identity(page, lines, banking, tmp_path):
    """The other tab is a page of the same run whose rows stand in other places, and which lacks one."""
    html = Path(banking.removeprefix("file://")).read_text("utf-8")
    change = "review.rows.reverse().pop(); document.querySelector('#suspects tbody tr').remove();"
    (tmp_path / "other.html").write_text(html.replace("// Decisions on the", f"{change}\n//"), "utf-8")
    other = page.context.new_page()
    other.goto((tmp_path / "other.html").as_uri())
    page.bring_to_front()
    page.keyboard.type("dk")
    numbers = [re.search(r"row (\d+)", lines.nth(place).locator(".text small").inner_text())[1] for place in (0, 1)]
    other.wait_for_selector("#count:has-text('2 decided')")
    table = exported(other, tmp_path / "c.csv")
    assert dict(zip(table.source_row, table.correction)) == {numbers[0]: "(drop)", numbers[1]: "(keep)"}


def test_decisions_that_earlier_releases_stored_are_kept_unless_they_are_another_files(page, lines):
    page.evaluate("""() => {
        localStorage.setItem(`iwfit:${review.run}`, `{"${review.rows[4].table_place}": "(drop)"}`);
        for (const [n, text] of [[5, review.rows[5].text], [6, "another file's text"]]) {
            localStorage[`iwfit:${review.run}:row:${identities[n]}`] = JSON.stringify({text, correction: "(keep)"});
        }
    }""")
    page.reload()
    page.reload()
    assert decided(page) == {4: "(drop)", 5: "(keep)"}


def test_the_search_reads_texts_and_labels_only(page, lines):
    search(page, "bank")
    assert lines.locator(".text div").all_inner_texts() == ["My bank is slow"]
    search(page, "card_arrival")
    assert lines.count() >= 2
    assert all("card_arrival" in text for text in lines.all_inner_texts())


@pytest.mark.parametrize("width", [380, 700, 1024, 1280])
def test_long_labels_fit_the_window(page, lines, width):
    page.set_viewport_size({"width": width, "height": 768})
    overflowing = """() => [...document.querySelectorAll("html, #list, .pair > div, td, th")]
        .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.id || box.tagName)"""
    assert [name for name in page.evaluate(overflowing) if width > 400 or name != "DIV"] == []  # Those may scroll.
    assert lines.first.locator(".text").bounding_box()["width"] > 250
    box = lines.first.locator("input").bounding_box()
    assert box["x"] + box["width"] < width


def test_work_goes_on_where_it_stopped(page, lines):
    page.select_option("#split", "train")
    page.keyboard.press("Escape")
    page.keyboard.type("k" * 9)
    page.keyboard.press("ArrowDown")
    page.keyboard.type("k" * 20)
    page.reload()
    page.keyboard.type("d")
    assert lines.locator("output").all_text_contents()[28:32] == ["(keep)", "(keep)", "(drop)", ""]
    page.evaluate("list.scrollTop = 0; followScroll()")
    page.click("#next")
    page.keyboard.type("dnd")
    assert lines.locator("output").all_text_contents()[8:11] == ["(keep)", "(drop)", "(keep)"]
    assert lines.locator("output").all_text_contents()[31] == "(drop)"


def test_a_key_touches_its_own_rows_alone(job, page):
    """Laying out all rows again is what would make each key slow."""
    page.goto((job[0] / "report.html").as_uri())
    page.evaluate("""() => {
        window.touched = new Set();
        const rowOf = node => lineOf(node.closest ? node : node.parentElement);
        new MutationObserver(changes => changes.forEach(change => touched.add(rowOf(change.target))))
            .observe(body, {subtree: true, childList: true, attributes: true, characterData: true});
    }""")
    page.keyboard.type("lpositive\nk")
    assert page.evaluate("[...touched].sort()") == [0, 1, 2]
    layouts = page.evaluate("lines.map(line => [getComputedStyle(line).display, getComputedStyle(line).contain])")
    assert layouts == [["grid", "content"]] * SHOWN_ROWS


def test_a_second_round_marks_the_reviewed_rows_and_can_hide_them(page, lines):
    assert sorted(page.locator(".reviewed").all_inner_texts()) == ["changed earlier", "kept earlier"]
    before = lines.count()
    page.check("#hide-reviewed")
    assert (lines.count(), page.locator(".reviewed:visible").count()) == (before - 2, 0)


def test_the_page_says_how_to_read_each_chart_and_what_to_do_next(job, page):
    page.goto((job[0] / "report.html").as_uri())
    for title, topic in [
        ("Loss", "validation loss"),
        ("Validation scores", "does not train on"),
        ("Weights", "how much each row counted"),
        ("Data map", "each dot"),
    ]:
        figure = page.locator("figure").filter(has=page.locator("svg text", has_text=re.compile(f"^{title}")))
        assert topic in figure.locator("figcaption").inner_text().lower()
    assert "--corrections corrections.csv" in page.inner_text("#export-help")
    assert page.inner_text("h2") == "Rows worth a look"


def test_a_round_of_corrections_mends_the_samples_wrong_labels(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = ["train", "--model_name_or_path", "cnn", "--num_train_epochs", "4"]
    main([*train, "--output_dir", "before"])
    main(["report", "before"])
    page.goto(Path("before/_iwfit/report.html").resolve().as_uri())
    evident = page.locator(".marked").count()
    assert 0.75 < evident / (0.05 * 1500) < 1.25
    page.keyboard.type("s" * evident)
    exported(page, "corrections.csv")
    main([*train, "--output_dir", "after", "--corrections", "corrections.csv"])
    main(["evaluate", "after", "--against", "before", "--output", "gain.json"])
    found = json.loads(Path("gain.json").read_text())
    assert found["accuracy"] == json.loads(Path("after/all_results.json").read_text())["test_accuracy"] > 0.98
    assert found["loss"] < json.loads(Path("before/all_results.json").read_text())["test_loss"] / 2
    corrected = report_table("after").query("split == 'test'").set_index("source_row")
    earlier = report_table("before").set_index("source_row").loc[corrected.index]
    assert (earlier.label != corrected.label).any()
    assert found["as_given"]["accuracy"] == pytest.approx((corrected.preferred_label == earlier.label).mean())
    earlier_accuracy = (earlier.preferred_label == corrected.label).mean()
    assert found["against"]["accuracy_difference"] == pytest.approx(found["accuracy"] - earlier_accuracy)
