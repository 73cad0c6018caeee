"""A job's figures, for `all_results.json` and for the terminal."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np
from transformers import Trainer

from ..data.problems import SCORES, SINGLE
from ..files import read_versioned, versioned_json, write_text
from ..history.history import LossHistory
from ..messages import listing, say, warn
from .folder import RESULTS
from .scores import METRICS, Metrics, Outcome, interval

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


def final_results(trainer: Trainer, metrics: Metrics, validation: Any, test: Any, before: float) -> dict[str, Any]:
    state, outcome, rows = trainer.state, metrics.outcome(test), len(test.label_ids)
    trained = next(entry for entry in reversed(state.log_history) if "train_runtime" in entry)
    chosen = bool(trainer.args.load_best_model_at_end and state.best_model_checkpoint)
    step = state.best_global_step if chosen else state.global_step
    results = {
        **{name: value for name, value in trained.items() if name.startswith("train_")},
        **validation.metrics,
        **test.metrics,
        **{f"test_{name}": value for name, value in (outcome.figures() | outcome.baseline()).items()},
        "best_epoch": next(entry.get("epoch", 0) for entry in state.log_history if entry["step"] == step),
        "chosen_on_validation": chosen,
        "train_samples": len(trainer.train_dataset),
        "test_samples": rows,
        f"test_{METRICS[metrics.problem][0]}_before": before,
    }
    if metrics.problem == SCORES:
        return results | {name: results[name] * metrics.scale.spread**2 for name in ("eval_loss", "test_loss")}
    if metrics.problem == SINGLE:
        results["suspect_label_share"] = suspect_share(trainer.loss_history, trainer.model.config.num_labels)
    return results | {
        f"{name}_interval": interval(results[name], rows) for name in ("test_accuracy", "test_accuracy_before")
    }


def warn_if_useless(test: Outcome, labels: list[str]) -> None:
    remedy = "Train longer or at a higher --learning_rate, or start from a pre-trained model"
    if test.problem == SCORES:
        if test.figure("r2") <= 0:
            warn(f"The model is no better than always answering the mean score. {remedy}.")
        return
    if test.figure("accuracy") <= (majority := test.baseline()["majority_baseline"]):
        warn(f"The model is no better than always answering the majority class, at {majority:.1%}. {remedy}.")
    true, predicted, _ = test.counts()
    if missed := [f"{labels[one]!r} ({true[one]:,} rows)" for one in np.flatnonzero((true > 0) & (predicted == 0))]:
        balance = ", or pass --class_weights balanced" * (test.problem == SINGLE)
        warn(f"The model never predicts {listing(missed, most=5)} on the test rows. {remedy}{balance}.")


def summarise(results: dict[str, Any], folder: Path) -> None:
    how = "chosen on validation data" if results["chosen_on_validation"] else "the last"
    say(f"\nThe model in {folder} is that of epoch {results['best_epoch']:g}, {how}.")
    rows = f"On {results['test_samples']:,} test rows"
    if "test_rmse" in results:
        say(f"{rows}, the correlation is {results['test_pearson']:.3f} and the mean error {results['test_mae']:.4g}.")
        say(f"The RMSE is {results['test_rmse']:.4g}, and was {results['test_rmse_before']:.4g} before fine-tuning.")
    else:
        whole = " of whole sets of labels" * ("test_micro_f1" in results)
        say(f"{rows}, macro F1 is {results['test_macro_f1']:.3f}. Accuracy{whole}, with its 95% interval:")
        for title, key in [("before fine-tuning", "test_accuracy_before"), ("after fine-tuning", "test_accuracy")]:
            low, high = results[f"{key}_interval"]
            say(f"  {title:18} {results[key]:6.1%}  ({low:.1%} to {high:.1%})")
    if (share := results.get("suspect_label_share", 0)) >= MANY_SUSPECTS:
        say(f"\nThe history suggests many wrong labels, or very hard rows: {share:.0%} fit worse than a guess.")
        say("The report lists them first. Against wrong labels, train with --finetuning recommended.")
    say(f"\nTo label a file:  iwfit predict {shlex.quote(str(folder))} FILE")
    say(f"To score a file:  iwfit evaluate {shlex.quote(str(folder))} FILE")
    say(f"To see its rows:  iwfit report {shlex.quote(str(folder))}")
    say(f"In Python:        import iwfit_hf; pipeline('text-classification', {str(folder)!r})(texts, truncation=True)")
