"""The notebook and the `iwfit` command, from a wheel that is installed outside the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.launching import ROOT, python
from tests.test_docs import write_data, write_models

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """pip builds the wheel in a copy of the sources, so that nothing of an earlier build gets in."""
    sources, target = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("installed")
    shutil.copytree(ROOT / "iwfit_hf", sources / "iwfit_hf", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("iwfit_command.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, sources)
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", target, sources], check=True)
    return target


@pytest.fixture
def run_installed(installed, tmp_path, monkeypatch):
    """Run code in an empty folder, and check that every module of ours came from the wheel."""
    monkeypatch.chdir(tmp_path)

    def run(code, *arguments):
        before = f"import sys; sys.path.insert(0, {str(installed)!r})"
        files = "[module.__file__ for name, module in sys.modules.items() if name.startswith('iwfit_')]"
        after = f"assert {files} and all(file.startswith({str(installed)!r}) for file in {files}), {files}"
        return python("-c", "\n".join([before, code, after]), *arguments)

    return run


def test_the_notebook_runs(run_installed):
    cells = json.loads((ROOT / "examples/text_classifier.ipynb").read_text("utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    write_models([code])
    run_installed(f"{code}\nassert table.text.equals(frame.text)")
    labels = json.loads(Path("outputs/notebook/config.json").read_text())["label2id"]
    assert set(labels) == {"account", "billing", "delivery"}


def test_the_command_trains_reports_and_predicts(run_installed, installed):
    script = (installed / "bin/iwfit").read_text().replace("sys.exit(main())", "main()")
    write_data()
    flags = "--model_name_or_path cnn --target reviews.csv --num_train_epochs 1 --output_dir out"
    for command in (f"train {flags}", "report out", "predict out new_reviews.csv"):
        run_installed(script, *command.split())
    assert "<script" in Path("out/_iwfit/report.html").read_text("utf-8")
    assert pd.read_csv("new_reviews.predictions.csv").text.equals(pd.read_csv("new_reviews.csv").text)
