from unittest import mock

import pandas as pd
import pytest

from iwfit_hf.cli import main
from iwfit_hf.data.synthetic import write_sample

from tests.commands import run

MARKUP = '</td></script><img src=x onerror="document.title=1"> {{ 7*7 }}'
SHOWN_ROWS = 120  # A browser takes a second for the usual 1,000.
FORMULA = '=HYPERLINK("x") The soup was'


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    data = pd.read_csv(write_sample(folder)[1])[:600].assign(shop=lambda rows: "@" + rows.index.astype(str))
    for row, text in enumerate([MARKUP, FORMULA]):
        data.loc[row, ["text", "label"]] = f"{text} delicious, fresh, tender and crisp.", "negative"
    data["label"] = data.label.replace("neutral", "<b>so-so</b>")
    data.to_csv(folder / "own.csv", index=False)
    run(f"train --model_name_or_path cnn --target {folder}/own.csv --num_train_epochs 4", str(folder / "out"))
    with mock.patch("iwfit_hf.report.page.MAX_ROWS", SHOWN_ROWS):
        main(["report", str(folder / "out")])
    return folder / "out/_iwfit", data
