"""How many near copies `find_clusters` finds, how much else it joins, and how its time grows.

python benchmarks/clusters.py DATA, where DATA has intents/banking77, intents/clinc150 and ulmfit/trec.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from iwfit_hf import load_text_dataset
from iwfit_hf.data.repeats import find_clusters, text_keys

from common import save

SETS = ["intents/banking77", "intents/clinc150", "ulmfit/trec"]
SIZES = [10_000, 100_000, 1_000_000]
DISGUISES = ["{text} Ticket #{number}", "Hi {name}, {text}", "{text}\nRegards, {name}", "Dear team,\n{text}\n{name}"]


def random_words(rng, count):
    return np.array(["".join(letters) for letters in rng.choice(list("abcdefghiklmnoprstu"), (count, 6))])


def as_rows(texts):
    return load_text_dataset(pd.DataFrame({"text": texts, "label": 0}))["train"]


def on_real_texts(folder, rng):
    rows = load_text_dataset(folder)["train"]
    sizes = np.bincount(find_clusters(rows))
    texts = list(rows["text"])
    copies = [
        rng.choice(DISGUISES).format(text=text, name=name.title(), number=rng.integers(10**5))
        for text, name in zip(texts, random_words(rng, len(texts)))
    ]
    original, copy = np.split(find_clusters(as_rows(texts + copies)), 2)
    joined = (len(set(text_keys(rows))) - len(sizes)) / len(rows)
    return {"rows": len(rows), "joined": joined, "largest": int(sizes.max()), "found": (original == copy).mean()}


def seconds_for(size, rng):
    """Time texts of 16 words, which is long enough for every one to get a MinHash."""
    words = random_words(rng, 20_000).tolist()
    rows = as_rows([" ".join(map(words.__getitem__, row)) for row in rng.integers(len(words), size=(size, 16))])
    start = time.process_time()
    find_clusters(rows)
    return time.process_time() - start


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    sets = {Path(name).name: on_real_texts(Path(sys.argv[1], name), rng) for name in SETS}
    save("clusters", {"sets": sets, "seconds": {size: seconds_for(size, rng) for size in SIZES}})
