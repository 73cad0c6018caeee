import gc
import json
import multiprocessing
import shlex
import time
from contextlib import contextmanager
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


def forked(work, *arguments):
    """A process of its own, without the seconds that its imports would take."""
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    gc.freeze()  # or else each collection in the child would copy all of this process's objects
    process.start()
    gc.unfreeze()
    return process


@contextmanager
def holding(take):
    """Another process holds what `take` returns, and is then killed."""
    ready = multiprocessing.get_context("fork").Event()
    process = forked(lambda: (take(), ready.set(), time.sleep(600)))
    try:
        assert ready.wait(120)
        yield
    finally:
        process.kill()
        process.join()
