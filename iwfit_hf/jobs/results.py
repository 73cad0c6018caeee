"""A job's figures, for `all_results.json` and for the terminal."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np
from transformers import Trainer

from ..files import read_versioned, versioned_json, write_text
from ..history.history import LossHistory
from ..messages import say
from .folder import RESULTS

FORMAT_VERSION = 1
MANY_SUSPECTS = 0.1  # docs/recipe.md has the shares on clean and on flipped data


def write_results(folder: Path, results: dict[str, Any]) -> None:
    write_text(folder / RESULTS, versioned_json(results, FORMAT_VERSION))


def read_results(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / RESULTS, FORMAT_VERSION)


def suspect_share(history: LossHistory, classes: int) -> float:
    """The share of rows whose label was, early on, less likely than a blind guess. Under three visits show little."""
    visits = history.table.column("visits")
    suspect = (history.table.column("early_loss") > np.log(classes)) & (visits >= 3)
    return float(suspect.sum() / max(np.count_nonzero(visits), 1))


def final_results(trainer: Trainer, validation: Any, test: Any, accuracy_before: float) -> dict[str, Any]:
    from .metrics import interval  # `import iwfit_hf` must not load evaluate

    state, rows = trainer.state, len(test.label_ids)
    trained = next(entry for entry in reversed(state.log_history) if "train_runtime" in entry)
    chosen = bool(trainer.args.load_best_model_at_end and state.best_model_checkpoint)
    step = state.best_global_step if chosen else state.global_step
    return {
        **{name: value for name, value in trained.items() if name.startswith("train_")},
        **validation.metrics,
        **test.metrics,
        "best_epoch": next(entry.get("epoch", 0) for entry in state.log_history if entry["step"] == step),
        "chosen_on_validation": chosen,
        "train_samples": len(trainer.train_dataset),
        "suspect_label_share": suspect_share(trainer.loss_history, trainer.model.config.num_labels),
        "test_samples": rows,
        "test_accuracy_interval": interval(test.metrics["test_accuracy"], rows),
        "test_accuracy_before": accuracy_before,
        "test_accuracy_before_interval": interval(accuracy_before, rows),
    }


def summarise(results: dict[str, Any], folder: Path) -> None:
    how = "chosen on validation data" if results["chosen_on_validation"] else "the last"
    say(f"\nThe model in {folder} is that of epoch {results['best_epoch']:g}, {how}.")
    rows, f1 = results["test_samples"], results["test_macro_f1"]
    say(f"On {rows:,} test rows, macro F1 is {f1:.3f}. Accuracy, with its 95% interval:")
    for title, key in [("before fine-tuning", "test_accuracy_before"), ("after fine-tuning", "test_accuracy")]:
        low, high = results[f"{key}_interval"]
        say(f"  {title:18} {results[key]:6.1%}  ({low:.1%} to {high:.1%})")
    if (share := results["suspect_label_share"]) >= MANY_SUSPECTS:
        say(f"\nThe history suggests many wrong labels, or very hard rows: {share:.0%} fit worse than a guess.")
        say("The report lists them first. Against wrong labels, train with --finetuning recommended.")
    say(f"\nTo label a file:  iwfit predict {shlex.quote(str(folder))} FILE")
    say(f"To see its rows:  iwfit report {shlex.quote(str(folder))}")
    say(f"In Python:        import iwfit_hf; pipeline('text-classification', {str(folder)!r})(texts, truncation=True)")
