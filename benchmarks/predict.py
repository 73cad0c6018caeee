"""Times `iwfit predict` beside `pipeline` and sentence-transformers' `encode`, each as a process from file to file.

    python benchmarks/predict.py DATA [--model FOLDER]

DATA holds intents/clinc150. The model is a default job's, trained here for a few steps unless one is given. `encode`
runs the encoder that it started from, and classifies nothing. It needs `pip install sentence-transformers`.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from iwfit_hf.cli import main as iwfit

from common import grid, save, saved

SIZES = {100: 2, 20_000: 1}  # texts, and how often each program runs on them
IWFIT = "import iwfit_command; iwfit_command.main()"  # as the console script does
PIPELINE = """
import sys, pandas, transformers
rows = pandas.read_csv(sys.argv[2])
classify = transformers.pipeline("text-classification", sys.argv[1])
answers = classify(list(rows.text), batch_size=64, truncation=True)
rows.join(pandas.DataFrame(answers)).to_csv(sys.argv[3])
"""
ENCODE = """
import sys, numpy, pandas, sentence_transformers
encoder = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", local_files_only=True)
numpy.save(sys.argv[3], encoder.encode(list(pandas.read_csv(sys.argv[2]).text), batch_size=64))
"""


def seconds(name: str, model: str, file: Path, output: Path) -> float:
    output.unlink(missing_ok=True)
    command = {
        "iwfit predict": ["-c", IWFIT, "predict", model, file, "--output", output],
        "pipeline": ["-c", PIPELINE, model, file, output],
        "encode": ["-c", ENCODE, model, file, output],
    }[name]
    start = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return time.perf_counter() - start


def predict_table() -> str:
    results = saved("predict")
    rows = [[f"`{name}`", *(f"{taken:.1f} s" for taken in by_size.values())] for name, by_size in results.items()]
    return grid(["", *(f"{size:,} texts" for size in SIZES)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model")
    args = parser.parse_args()
    rows = pd.concat(map(pd.read_parquet, sorted(args.data.glob("intents/clinc150/*.parquet"))))
    rows = rows.sample(frac=1, random_state=0)
    results: dict = {name: {} for name in ("iwfit predict", "pipeline", "encode")}
    with tempfile.TemporaryDirectory() as temporary:
        file, model = Path(temporary, "rows.csv"), args.model or f"{temporary}/model"
        if not args.model:
            rows.groupby("label").head(3).to_csv(file, index=False)
            iwfit(["train", "--target", str(file), "--output_dir", model, "--max_steps", "2", "--folds", "0"])
        for size, rounds in SIZES.items():
            rows[["text"]][:size].to_csv(file, index=False)
            for name in list(results) * rounds:
                taken = seconds(name, model, file, Path(temporary, "answers.csv"))
                results[name][size] = round(min(taken, results[name].get(size, taken)), 2)
    save("predict", results)
    print(predict_table())


if __name__ == "__main__":
    main()
