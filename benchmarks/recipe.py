"""`finetuning="recommended"` against a tuned stock Trainer, by `iwfit compare`.

python benchmarks/recipe.py DATA WORK compare|confirm [SETUP ...]

It goes on after an interruption.
"""

import json
import sys
from pathlib import Path

import datasets

from iwfit_hf.cli import main

from kept_runs import keep

MODELS = {
    "cnn": "cnn --max_seq_length 128",
    "lstm": "lstm --max_seq_length 128",
    "bert": "google/bert_uncased_L-2_H-128_A-2 --max_seq_length 64 --max_predict_samples 2000",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2 --max_seq_length 64 --max_eval_samples 300",
}
TASKS = {
    "yelp": "--source {data}/reviews/amazon --target {data}/reviews/yelp-2017",
    "news": "--target {work}/news",
    "trec": "--target {data}/ulmfit/trec",
    "noisy": "--target {data}/noisy/noisy-ag --label_column label",
    "rare": "--target {work}/rare",
    "rules": "--target {data}/noisy/trec-rules --label_column label",
}
ROWS = {"cnn": 3200, "lstm": 3200, "bert": 1600, "minilm": 640}
OWN_FLAGS = {
    "yelp-bert": "--max_source_samples 4000 --learning_rate 5e-4 --max_eval_samples 500",
    "yelp-cnn": "--max_train_samples 1600 --max_eval_samples 1000 --max_predict_samples 5000",
}
COMPARED = [f"{task}-{model}" for model in ("cnn", "bert") for task in ("news", "trec", "noisy", "rare", "yelp")]
CONFIRMED = ["trec-lstm", "rules-cnn", "trec-minilm"]  # which took no part in the search
WITH_UNIFORM = ["news-cnn", "noisy-cnn", "trec-bert"]

# Epochs and peak rate. The stock Trainer and the recipe each take the one that is best for them on validation rows.
SCHEDULES = {
    "cnn": [(6, "2e-3"), (3, "3e-3"), (10, "1e-3")],
    "bert": [(3, "5e-4"), (6, "5e-4")],
    "lstm": [(6, "5e-3")],
    "minilm": [(4, "2e-4")],
}


def scheduled(method: str, epochs: int, rate: str) -> str:
    return f"{method}+lr_scheduler_type=linear+num_train_epochs={epochs}+learning_rate={rate}"


def write_news(data: Path, folder: Path, rare: bool) -> None:
    """AG News with enough validation rows for a search. With `rare`, one class is 15 times rarer in training."""
    splits = datasets.load_dataset(str(data / "ulmfit/ag-news"))
    rows = splits["train"].shuffle(seed=0).to_pandas()
    folder.mkdir(parents=True)
    for name, part in [("train", rows[:2400]), ("validation", rows[2400:])]:
        dropped = rare & (part.label == part.label.max()) & (part.groupby("label").cumcount() % 15 > 0)
        part[~dropped].to_parquet(folder / f"{name}.parquet", index=False)
    splits["test"].to_pandas().to_parquet(folder / "test.parquet", index=False)


class Study:
    def __init__(self, name: str, data: Path, work: Path) -> None:
        self.name, self.folder = name, work / name
        task, self.model = name.split("-")
        if task in ("news", "rare") and not (work / task).exists():
            write_news(data, work / task, rare=task == "rare")
        line = f"--model_name_or_path {MODELS[self.model]} {TASKS[task]} --max_train_samples {ROWS[self.model]}"
        line += f" --per_device_eval_batch_size 128 {OWN_FLAGS.get(name, '')}"
        self.flags = [word.format(data=data, work=work) for word in line.split()]

    def run(self, title: str, methods: list[str], *more: str) -> dict:
        chosen = ["--baseline", methods[0], "--methods", *dict.fromkeys(methods)]
        main(["compare", *self.flags, "--output_dir", str(self.folder), "--jobs", "1", *chosen, *more])
        keep(f"recipe/{self.name}/{title}", self.folder)
        return json.loads((self.folder / "comparison.json").read_text())["tables"][0]["cells"][0]["methods"]

    def compare(self) -> None:
        kinds = ["stock", "soft_mixing+finetuning=recommended"]
        sides = [[scheduled(kind, *one) for one in SCHEDULES[self.model]] for kind in kinds]
        if len(sides[0]) > 1:
            found = self.run("tuning", sides[0] + sides[1], "--validation_only", "--seeds", "9", "9")
            sides = [
                [max(side, key=lambda one: found[one]["best"]["mean"] + found[one]["last"]["mean"])] for side in sides
            ]
        (stock,), (ours,) = sides
        uniform = [ours.replace("soft_mixing", "uniform")] * (self.name in WITH_UNIFORM)
        self.run("test", [stock, ours, *uniform], "--seeds", "3")


if __name__ == "__main__":
    data, work, action, *names = sys.argv[1:]
    for name in names or {"compare": COMPARED, "confirm": CONFIRMED}[action]:
        Study(name, Path(data), Path(work)).compare()
