import json
import shlex
from pathlib import Path

import pandas as pd
from transformers import pipeline

from iwfit_hf.cli import main


def run(line, out="out"):
    main([*shlex.split(line), "--output_dir", out, "--disable_tqdm", "true", "--use_cpu"])
    return json.loads(Path(out, "all_results.json").read_text())


def served_accuracy(folder="out", file="target/test.csv"):
    rows = pd.read_csv(file)
    served = pipeline("text-classification", folder)(list(rows.text), truncation=True)
    return (rows.label == [row["label"] for row in served]).mean()


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
