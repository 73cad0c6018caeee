"""Runs the serving guide's code on a default job, and measures `pipeline`, ONNX and int8 on one text at a time.

    python benchmarks/serving.py DATA [--model FOLDER]

DATA holds intents/banking77. Unless a model is given, one is trained on 1,000 of its rows.
"""

import argparse
import contextlib
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from transformers import pipeline

from iwfit_hf.cli import main as iwfit

from common import grid, save, saved

GUIDE = Path(__file__).resolve().parents[1] / "docs/guides/serve.md"
TEST_ROWS = 1000
COLUMNS = {
    "milliseconds": ("one text", "{:.1f} ms"),
    "megabytes": ("size", "{:.0f} MB"),
    "accuracy": ("accuracy", "{:.1%}"),
    "same_label": ("same label as `iwfit predict`", "{:.1%}"),
    "confidence_gap": ("mean change in confidence", "{:.3f}"),
    "same_mark": ("same `needs_review`", "{:.1%}"),
}


def measure(classify: Callable[[str], dict], file: str, expected: pd.DataFrame) -> dict[str, float]:
    answers, seconds = [], []
    for text in expected.text:
        start = time.perf_counter()
        answers.append(classify(text))
        seconds.append(time.perf_counter() - start)
    found = pd.DataFrame(answers)
    return {
        "milliseconds": 1000 * np.median(seconds),
        "megabytes": Path(file).stat().st_size / 1e6,
        "accuracy": (found.label == expected.label).mean(),
        "same_label": (found.label == expected.predicted_label).mean(),
        "confidence_gap": (found.confidence - expected.confidence).abs().mean(),
        "same_mark": (found.needs_review == expected.needs_review).mean(),
    }


def serving_table() -> str:
    rows = [
        [name, *(form.format(figures[key]) for key, (_, form) in COLUMNS.items())]
        for name, figures in saved("serving").items()
    ]
    return grid(["", *(title for title, _ in COLUMNS.values())], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda name: Path(name).resolve())
    parser.add_argument("--model", type=lambda name: Path(name).resolve())
    args = parser.parse_args()
    train, test = (pd.read_parquet(args.data / f"intents/banking77/{name}.parquet") for name in ("train", "test"))
    *exports, server = re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if args.model:
            Path("out").symlink_to(args.model)
        else:
            train[:1000].to_csv("train.csv", index=False)
            iwfit(["train", "--target", "train.csv", "--output_dir", "out"])
        test[:TEST_ROWS].to_csv("test.csv", index=False)
        iwfit(["predict", "out", "test.csv", "--target_accuracy", "0.95"])
        expected = pd.read_csv("test.predictions.csv")
        exec("\n".join(exports), {})

        results = {}
        for name, file in [("ONNX", "model.onnx"), ("ONNX, int8", "model.int8.onnx")]:
            names: dict[str, Any] = {}
            exec(server.replace("model.int8.onnx", file), names)
            results[name] = measure(names["classify"], file, expected)
        served = pipeline("text-classification", "out")

        def classify(text: str) -> dict:
            [answer] = served(text, truncation=True)
            return answer | {"confidence": answer["score"], "needs_review": answer["score"] < names["threshold"]}

        results = {"`pipeline`": measure(classify, "out/model.safetensors", expected)} | results
    save(
        "serving", {name: {key: round(float(value), 4) for key, value in row.items()} for name, row in results.items()}
    )
    print(serving_table())


if __name__ == "__main__":
    main()
