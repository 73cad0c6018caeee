"""The IW-Fit paper's Tables 5 to 7, at a small size: python benchmarks/years.py REVIEWS WORK

REVIEWS is a folder that examples/cut_reviews.py has written. The study goes on after an interruption.
"""

import sys
from pathlib import Path
from statistics import fmean

from iwfit_hf.cli import main

from common import grid
from kept_runs import keep, summary

FLAGS = (
    "--preset small --tables 5 6 7 --max_seq_length 64 "
    "--max_source_samples 4000 --max_train_samples 1000 --max_predict_samples 2000"
)


def settings() -> list[dict]:
    """Other tables share some of these runs, and are left out."""
    titles = ("Table 5", "Table 6", "Table 7")
    own = [table for table in summary("years")["tables"] if table["title"].startswith(titles)]
    return [cell for table in own for cell in table["cells"]]


def published_gain(setting: dict) -> float:
    return setting["published"]["soft_mixing"] - setting["published"]["uniform"]


def spread(gains: list[float]) -> list[str]:
    ahead = sum(gain > 0 for gain in gains)
    return [f"{fmean(gains):+.2f}", f"{min(gains):+.2f} to {max(gains):+.2f}", f"{ahead} of {len(gains)}"]


def overview_table() -> str:
    rows = []
    for epoch in ("best", "last"):
        differences = [setting["methods"]["soft_mixing"][epoch]["difference"] for setting in settings()]
        verdicts = [difference["verdict"] for difference in differences]
        gains = spread([100 * difference["mean"] for difference in differences])
        rows.append([f"here, {epoch} epoch", *gains, str(verdicts.count("better")), str(verdicts.count("worse"))])
    rows.append(["the paper", *spread([published_gain(setting) for setting in settings()]), "", ""])
    return grid(["results", "mean gain", "range", "ahead in", "measurably better in", "measurably worse in"], rows)


if __name__ == "__main__":
    reviews, work = sys.argv[1:]
    main(["compare", *FLAGS.split(), "--data_dir", reviews, "--output_dir", work])
    keep("years", Path(work))
