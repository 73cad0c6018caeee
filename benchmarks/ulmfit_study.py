"""ULMFiT's ablations at --size small: python benchmarks/ulmfit_study.py ULMFIT_DATA WORK_FOLDER [NAME_PREFIX ...]

ULMFIT_DATA holds wikitext-2, trec, ag-news and imdb. Finished runs are not redone, and an unfinished one resumes.
"""

import json
import sys
from pathlib import Path

from iwfit_hf import ULMFiTJob

from common import save

KEPT = ("test_accuracy", "forward_test_accuracy", "eval_accuracy", "best_epoch", "target_lm_perplexity")


def runs(data: str, work: str) -> dict[str, str]:
    general = f"--model_name_or_path {work}/stages/_stages/general"
    # Frozen or slowed random layers would make too weak a baseline.
    scratch = "--lm_epochs 0 --no_gradual_unfreezing --layerwise_lr_decay 1 --learning_rate 0.01"

    def tuned(run: str) -> str:
        return f"--model_name_or_path {work}/{run}/_stages/target --lm_epochs 0"

    found = {}
    for seed in (1, 2, 3):  # which share the language models
        start = tuned("trec_both_1")
        arms = {
            "both": f"{general if seed == 1 else start} --bidirectional",  # its forward half is the arm "all"
            "scratch": scratch,
            "no_lm_tuning": f"{general} --lm_epochs 0",
            "no_discriminative": f"{start} --layerwise_lr_decay 1",
            "no_triangle": f"{start} --no_slanted_triangular --lr_scheduler_type constant",
            "no_unfreezing": f"{start} --no_gradual_unfreezing",
            "soft_mixing": f"{start} --rule soft_mixing",
        }
        found |= {f"trec_{arm}_{seed}": f"--target {data}/trec --seed {seed} {flags}" for arm, flags in arms.items()}
    for labels, epochs in [(1000, 10), (100, 30)]:
        few = (
            f"--target {data}/ag-news --max_train_samples {labels} --max_eval_samples 100 --num_train_epochs {epochs}"
        )
        found[f"ag_pretrained_{labels}"] = f"{few} {general if labels == 1000 else tuned('ag_pretrained_1000')}"
        found[f"ag_scratch_{labels}"] = f"{few} {scratch}"
    sizes = "--max_train_samples 1000 --max_eval_samples 100 --max_predict_samples 1000 --max_lm_samples 500"
    return found | {"imdb": f"--target {data}/imdb {general} {sizes} --lm_epochs 1 --num_train_epochs 5"}


def train(folder: Path, flags: str) -> None:
    if not (folder / "all_results.json").exists():
        ULMFiTJob.from_command_line(f"{flags} --output_dir {folder} --resume_from_checkpoint true".split()).run()


def main(data: str, work: str, *prefixes: str) -> None:
    general = Path(work, "stages/_stages/general")
    if not (general / "backward/all_results.json").exists():
        train(Path(work, "stages"), f"--general {data}/wikitext-2 --target {data}/trec --bidirectional --seed 1")
    planned = runs(data, work)
    for name in (name for name in planned if name.startswith(prefixes or "")):
        train(Path(work, name), planned[name])
        files = {"wikitext_forward": general, "wikitext_backward": general / "backward"} | {
            one: Path(work, one) for one in planned
        }
        done = {
            one: json.loads(path.read_text())
            for one, folder in files.items()
            if (path := folder / "all_results.json").exists()
        }
        keys = (*KEPT, "perplexity", "unigram_perplexity", "train_tokens")
        save("ulmfit_study", {one: {key: found[key] for key in keys if key in found} for one, found in done.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
