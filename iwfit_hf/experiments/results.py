"""A job's figures, for `all_results.json` and for the terminal."""

import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np
from transformers import Trainer

from ..history.history import LossHistory
from ..messages import refuse_newer_format, say

FORMAT_VERSION = 1
FILE_NAME = "all_results.json"
MANY_SUSPECTS = 0.1  # docs/recipe.md has the shares on clean and on flipped data


def write_results(folder: Path, results: dict[str, Any]) -> None:
    (folder / FILE_NAME).write_text(json.dumps({"format_version": FORMAT_VERSION} | results, indent=1) + "\n")


def read_results(folder: Path) -> dict[str, Any]:
    results = json.loads((folder / FILE_NAME).read_text())
    refuse_newer_format(folder / FILE_NAME, results.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return results


def suspect_share(history: LossHistory, classes: int) -> float:
    """The share of rows whose label was, early on, less likely than a blind guess. Under three visits show little."""
    visits = history.table.column("visits")
    suspect = (history.table.column("early_loss") > np.log(classes)) & (visits >= 3)
    return float(suspect.sum() / max(np.count_nonzero(visits), 1))


def final_results(trainer: Trainer, scored: dict[str, Any], accuracy_before: float) -> dict[str, Any]:
    from .metrics import interval  # `import iwfit_hf` must not load evaluate

    state, rows = trainer.state, len(scored["test"].label_ids)
    trained = next(entry for entry in reversed(state.log_history) if "train_runtime" in entry)
    chosen = bool(trainer.args.load_best_model_at_end and state.best_model_checkpoint)
    step = state.best_global_step if chosen else state.global_step
    return {
        **{name: value for name, value in trained.items() if name.startswith("train_")},
        **scored["validation"].metrics,
        **scored["test"].metrics,
        "best_epoch": next(entry["epoch"] for entry in state.log_history if entry["step"] == step),
        "chosen_on_validation": chosen,
        "train_samples": len(trainer.train_dataset),
        "suspect_label_share": suspect_share(trainer.loss_history, trainer.model.config.num_labels),
        "test_samples": rows,
        "test_accuracy_interval": interval(scored["test"].metrics["test_accuracy"], rows),
        "test_accuracy_before": accuracy_before,
        "test_accuracy_before_interval": interval(accuracy_before, rows),
    }


def summarise(results: dict[str, Any], folder: Path) -> None:
    how = "chosen on validation data" if results["chosen_on_validation"] else "the last"
    say(f"\nThe model is that of epoch {results['best_epoch']:g}, {how}.")
    say(f"To use it:  import iwfit_hf; pipeline('text-classification', {str(folder)!r})(texts, truncation=True)")
    say(f"Its rows:   iwfit report {shlex.quote(str(folder))}")
    if (share := results["suspect_label_share"]) >= MANY_SUSPECTS:
        say(f"\nThe history suggests many wrong labels, or very hard rows: {share:.0%} fit worse than a guess.")
        say("The report lists them first. Against wrong labels, train with --finetuning recommended.")
    rows, f1 = results["test_samples"], results["test_macro_f1"]
    say(f"\nOn {rows:,} test rows, macro F1 is {f1:.3f}. Accuracy, with its 95% interval:")
    for title, key in [("before fine-tuning", "test_accuracy_before"), ("after fine-tuning", "test_accuracy")]:
        low, high = results[f"{key}_interval"]
        say(f"  {title:18} {results[key]:6.1%}  ({low:.1%} to {high:.1%})")
