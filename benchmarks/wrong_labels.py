"""The recommended settings against a tuned stock Trainer, by `iwfit compare`.

python benchmarks/wrong_labels.py DATA WORK [--setups yelp-cnn ...] [--labels wrong] [--jobs 1]

Each side takes the schedule that is best on validation rows with a seed of its own. It goes on after an interruption.
"""

import argparse
import json
from pathlib import Path

from iwfit_hf.cli import main

from kept_runs import keep

BERT = "--model_name_or_path google/bert_uncased_L-2_H-128_A-2 --learning_rate 3e-4 --max_seq_length 64"
CNN = "--model_name_or_path cnn --max_seq_length 128"
YELP = "--source {data}/reviews/amazon --target {data}/reviews/yelp-2017"
SETUPS = {
    "yelp-cnn": f"{CNN} {YELP} --max_train_samples 5000",
    "news-cnn": f"{CNN} --target {{data}}/ulmfit/ag-news",
    "trec-cnn": f"{CNN} --target {{data}}/ulmfit/trec",
    "yelp-bert": f"{BERT} {YELP} --max_source_samples 5000 --max_train_samples 1000 --max_eval_samples 500 "
    "--max_predict_samples 3000",
    "news-bert": f"{BERT} --target {{data}}/ulmfit/ag-news --max_train_samples 1600",
}
LABELS = {"random": "--flip_labels 0.2", "neighbour": "--flip_labels 0.2 --flip_to neighbour", "clean": ""}


def schedule(kind: str, epochs: int, rate: str) -> str:
    return f"+lr_scheduler_type={kind}+num_train_epochs={epochs}+learning_rate={rate}"


UNTUNED = {"cnn": schedule("linear", 8, "1e-3"), "bert": schedule("linear", 8, "3e-4")}
SCHEDULES = {
    "cnn": [
        UNTUNED["cnn"],
        schedule("constant", 8, "1e-3"),
        schedule("linear", 3, "1e-3"),
        schedule("linear", 4, "3e-3"),
    ],
    "bert": [schedule("linear", 3, "5e-4"), schedule("constant", 4, "3e-4")],
}
SMOOTHED = "stock+label_smoothing_factor=0.3"  # the stock Trainer's own remedy for wrong labels
AVERAGED = "uniform+average_parameters"
ROBUST = "noise_robust+average_parameters"
PULLED = f"{AVERAGED}+prediction_pull=2"


class Study:
    def __init__(self, name: str, given: argparse.Namespace) -> None:
        self.name, self.folder = name, given.work / name
        self.task, self.model = name.split("-")
        self.flags = [word.format(data=given.data) for word in SETUPS[name].split()]
        self.flags += ["--output_dir", str(self.folder), "--per_device_eval_batch_size", "128"]
        self.flags += ["--jobs", given.jobs] * bool(given.jobs)

    def compare(self, title: str, labels: str, methods: list[str], *more: str) -> dict:
        chosen = ["--baseline", methods[0], "--methods", *methods, "--seeds", "3"]
        main(["compare", *self.flags, *LABELS[labels].split(), *chosen, *more])
        keep(f"wrong_labels/{self.name}/{title}", self.folder)
        return json.loads((self.folder / "comparison.json").read_text())["tables"][0]["cells"][0]["methods"]

    def tune(self, labels: str, ours: str) -> tuple[str, str]:
        """The stock Trainer's best method, and the best schedule for ours."""
        schedules = SCHEDULES[self.model]
        stock = ["stock" + one for one in schedules]
        stock += [SMOOTHED + UNTUNED["cnn"]] * (labels != "clean" and self.model == "cnn")
        methods = [*stock, *(ours + one for one in schedules)]
        found = self.compare(f"tuning-{labels}", labels, methods, "--validation_only", "--seeds", "9", "9")
        score = {method: results["best"]["mean"] for method, results in found.items()}
        return max(stock, key=score.get), max(schedules, key=lambda one: score[ours + one])

    def wrong_labels(self) -> None:
        stock, chosen = self.tune("random", PULLED)
        parts = [AVERAGED, "noise_robust", ROBUST] * (self.model == "cnn")
        self.compare("untuned", "random", [method + UNTUNED[self.model] for method in ["stock", *parts, PULLED]])
        for labels in ["random", "neighbour"] if self.task == "yelp" else ["random"]:  # only stars have neighbours
            self.compare(labels, labels, [stock, PULLED + chosen])

    def clean_labels(self) -> None:
        ours = [ROBUST, AVERAGED] if self.task == "trec" else [AVERAGED, ROBUST]
        stock, chosen = self.tune("clean", ours[0])
        self.compare("clean", "clean", [stock, *(method + chosen for method in ours[: 1 + (self.model == "cnn")])])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("work", type=Path)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--labels", nargs="+", choices=["wrong", "clean"], default=["wrong", "clean"])
    parser.add_argument("--jobs")
    given = parser.parse_args()
    for name in given.setups:
        study = Study(name, given)
        if "wrong" in given.labels and study.task != "trec":
            study.wrong_labels()
        if "clean" in given.labels:
            study.clean_labels()
