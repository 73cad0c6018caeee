"""Time and peak memory of reading many rows, and of a report: python benchmarks/loading.py REVIEWS_FOLDER"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import torch

from iwfit_hf import LossHistory, write_report
from iwfit_hf.history.table import Visits
from iwfit_hf.tasks.base import Rivalry

from common import read_texts, save

LOAD = """
import re, sys, time, iwfit_hf
start = time.perf_counter()
iwfit_hf.load_text_dataset(sys.argv[1])
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write(path: Path, texts: list[str], count: int) -> None:
    rows = ((f"{texts[row % len(texts)]} {row}", row % 5) for row in range(count))
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows)
        else:
            csv.writer(file).writerows([("text", "label"), *rows])
    if path.suffix == ".parquet":
        table = pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True))
        pyarrow.parquet.write_table(table, path)


def report(texts: list[str], count: int) -> dict:
    history, slots = LossHistory(count), torch.arange(count)
    history.table.record(Visits(slots, *torch.rand(2, count), Rivalry.of(torch.randn(count, 5), slots % 5)))
    with tempfile.TemporaryDirectory() as folder:
        history.save(folder)
        start = time.perf_counter()
        page = write_report(folder, [texts[row % len(texts)] for row in range(count)])
        return {"seconds": time.perf_counter() - start, "page_megabytes": page.stat().st_size / 1e6}


if __name__ == "__main__":
    reviews, results = read_texts(sys.argv[1]), {}
    for name in ("100000.csv", "1000000.csv", "1000000.jsonl", "1000000.parquet"):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, name), reviews, int(Path(name).stem))
            seconds, peak = subprocess.check_output([sys.executable, "-c", LOAD, path], text=True).split()[-2:]
            results[name] = {
                "file_megabytes": path.stat().st_size / 1e6,
                "seconds": float(seconds),
                "peak_megabytes": int(peak) / 977,
            }
    save("loading", results | {"report_1000000": report(reviews, 10**6)})
