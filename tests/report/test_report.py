import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from iwfit_hf import WeightingConfig, train_word_tokenizer, write_report
from iwfit_hf.cli import main
from iwfit_hf.data.synthetic import write_sample

from tests.commands import run
from tests.tiny import bert, cross_entropy, fit, make, rows

MARKUP = '</td></script><img src=x onerror="document.title=1"> {{ 7*7 }}'
FORMULA = '=HYPERLINK("x") The soup was'


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    data = pd.read_csv(write_sample(folder)[1]).assign(shop=lambda rows: "@" + rows.index.astype(str))
    for row, text in enumerate([MARKUP, FORMULA]):
        data.loc[row, ["text", "label"]] = f"{text} delicious, fresh, tender and crisp.", "negative"
    data["label"] = data.label.replace("neutral", "<b>so-so</b>")
    data.to_csv(folder / "own.csv", index=False)
    run(f"train --model_name_or_path cnn --target {folder}/own.csv --num_train_epochs 4", str(folder / "out"))
    main(["report", str(folder / "out")])
    return folder / "out/_iwfit", data


def test_the_table_has_every_row_and_points_back_to_the_file(job):
    folder, data = job
    write_report(folder.parent, table_format="parquet")
    table = pd.read_parquet(folder / "report.parquet").sort_values("source_row", ignore_index=True)
    assert list(table.source_row) == list(data.index + 2)
    assert table[["text", "label", "shop"]].values.tolist() == data.values.tolist()
    for _, split in table.groupby("split"):
        assert sorted(split.error_rank) == list(range(1, len(split) + 1))
    assert (table.error_rank[:2] <= 75).all()
    assert list(table.preferred_label[:2]) == ["positive"] * 2


def test_no_cell_of_the_csv_is_a_formula(job):
    table = pd.read_csv(job[0] / "report.csv").set_index("source_row")
    assert table.text[3].startswith(f"'{FORMULA}")
    assert table.shop[3] == "'@1"
    assert table.mean_margin[3] < 0  # numbers stay numbers


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(job):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests, errors = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto((job[0] / "report.html").as_uri())
        shown = page.locator("#suspects tbody tr:visible")
        assert (len(requests), errors, page.title()) == (1, [], "out: training rows")
        assert (page.locator("svg").count(), page.locator("img, b").count(), shown.count()) == (4, 0, 1000)
        assert "<b>so-so</b>" in page.inner_text("#confusions")
        page.fill("#search", "ONERROR tender")
        assert MARKUP in shown.inner_text()
        assert "own.csv, row 2" in shown.inner_text()
        page.fill("#search", "")
        page.select_option("#split", "test")
        assert set(shown.locator("td:first-child").all_inner_texts()) == {"test"}


def test_a_trainers_report_decodes_the_texts_and_ranks_validation_rows(tmp_path):
    tokenizer = train_word_tokenizer([" ".join(f"w{n}" for n in range(28))])
    trainer = fit(tmp_path, processing_class=tokenizer, eval_dataset=rows(7))
    assert write_report(trainer) == tmp_path / "_iwfit/report.html"
    table = pd.read_csv(tmp_path / "_iwfit/report.csv")
    assert list(table.split) == ["train"] * 20 + ["validation"] * 7
    assert table.text[0] == tokenizer.decode(rows()[0]["input_ids"], skip_special_tokens=True)
    logits = trainer.model.eval()(torch.tensor([row["input_ids"] for row in rows(7)])).logits
    final = cross_entropy(trainer.model, rows() + rows(7))[0].detach().numpy()
    early = [*trainer.loss_history.to_dataset()["early_loss"], *final[20:]]
    np.testing.assert_allclose(table.error_score, (early + final) / 2, atol=1e-5)
    assert list(table.preferred_label[20:]) == [f"LABEL_{best}" for best in logits.argmax(1).tolist()]


def test_a_folder_of_another_task_takes_texts_and_has_no_ranking(tmp_path):
    data = [row | {"labels": row["labels"] / 3} for row in rows(extra=True)]
    trainer = fit(tmp_path, bert(num_labels=1), data, weighting=WeightingConfig(id_column="key"), learning_rate=0.01)
    assert "Hardest rows" in write_report(tmp_path, [f"text {n}" for n in range(20)]).read_text()
    table = pd.read_csv(tmp_path / "_iwfit/report.csv")
    assert (table.id[3], table.text[3], "error_rank" in table) == ("row-é3", "text 3", False)
    np.testing.assert_allclose(table.mean_loss, trainer.loss_history.to_dataset()["mean_loss"])
    with pytest.raises(ValueError, match="1 texts for 20"):
        write_report(tmp_path, ["one"])


@pytest.mark.filterwarnings("ignore:A single pass has no history")
def test_rows_that_training_never_reached_are_listed_without_a_rank(tmp_path):
    write_report(fit(tmp_path, max_steps=1))
    assert pd.read_csv(tmp_path / "_iwfit/report.csv").error_rank.isna().tolist() == [False] * 8 + [True] * 12


def test_there_must_be_a_history(tmp_path):
    with pytest.raises(ValueError, match="Call train"):
        write_report(make(tmp_path))
    with pytest.raises(SystemExit, match="no loss history at"):
        main(["report", str(tmp_path)])
