"""The techniques that `finetuning="recommended"` may hold, against the stock Trainer, by `iwfit compare`.

    python benchmarks/recipe.py DATA WORK [SETUP ...]

It goes on after an interruption.
"""

import sys
from pathlib import Path

from iwfit_hf.cli import main
from iwfit_hf.compare import tables

from common import grid
from kept_runs import keep, summary

DATA_SETS = {"imdb": "ulmfit/imdb", "intents": "intents/banking77"}
COMMON = "--max_train_samples 1600 --max_eval_samples 200 --max_predict_samples 2000 --data_seed 1"
COMMON += " --lr_scheduler_type linear --seeds 3 --jobs 1 --baseline stock"
MODELS = {
    "cnn": "cnn --max_seq_length 128 --num_train_epochs 8 --learning_rate 2e-3"
    " --methods soft_mixing+adversarial=0.2+adversarial_easing=2",
    "bert": "google/bert_uncased_L-2_H-128_A-2 --max_seq_length 64 --num_train_epochs 3 --learning_rate 3e-4"
    " --methods soft_mixing+fit_head_first",
}
SETUPS = {
    "intents-bert": ["banking77, 77 classes, BERT", "`fit_head_first`"],
    "imdb-bert": ["IMDb, 2 classes, BERT", "`fit_head_first`"],
    "imdb-cnn": ["IMDb, 2 classes, CNN", "`adversarial=0.2`, `adversarial_easing=2`"],
}


def techniques_table() -> str:
    rows = []
    for setup, titles in SETUPS.items():
        methods = summary(f"recipe/{setup}")["tables"][0]["cells"][0]["methods"]
        stock, ours = (scores["best"] for scores in methods.values())
        rows.append([*titles, tables.accuracy(stock), tables.accuracy(ours), tables.difference(ours)])
    return grid(["data and model", "technique", "stock `Trainer`", "ours", "difference"], rows)


if __name__ == "__main__":
    data, work, *setups = sys.argv[1:]
    for setup in setups or SETUPS:
        task, model = setup.split("-")
        paths = ["--target", str(Path(data, DATA_SETS[task])), "--output_dir", str(Path(work, setup))]
        main(["compare", *paths, *f"{COMMON} --model_name_or_path {MODELS[model]}".split()])
        keep(f"recipe/{setup}", Path(work, setup))
