"""A job's results: collected for `all_results.json`, and summed up on the console."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from transformers.trainer_utils import PredictionOutput

from ..evaluation.problems import ClassificationProblem, Problem, SingleLabelProblem, accuracy_interval, describe_score
from ..history.storage import PRIVATE_FOLDER
from ..trainer import InstanceWeightedTrainer
from ..utils.files import read_versioned, versioned_json, write_text
from ..utils.messages import listing, say, warn
from .folder import RESULTS

FORMAT_VERSION = 1
MANY_SUSPECTS = 0.1  # from this `suspect_label_share` on, the summary suggests wrong labels
MIN_MISSED_ROWS = 3  # A class of fewer test rows may well be missed by chance.
BASELINE = "n-grams with a linear model"


def write_results(folder: Path, results: dict[str, Any]) -> None:
    write_text(folder / RESULTS, versioned_json(results, FORMAT_VERSION))


def read_results(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / RESULTS, FORMAT_VERSION)


def final_results(
    trainer: InstanceWeightedTrainer,
    problem: Problem,
    validation: PredictionOutput,
    test: PredictionOutput,
    score_before: float,
) -> dict[str, Any]:
    """Collect the metrics of training, and of the final model's predictions."""
    state = trainer.state
    train_log = next(entry for entry in reversed(state.log_history) if "train_runtime" in entry)
    validation_losses = [entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry]
    is_best = bool(trainer.args.load_best_model_at_end and state.best_model_checkpoint)
    step = state.best_global_step if is_best else state.global_step
    true = problem.decode_labels(test.label_ids)
    results = {
        **{name: value for name, value in train_log.items() if name.startswith("train_")},
        **validation.metrics,
        **test.metrics,
        **{f"test_{name}": value for name, value in problem.score(true, test.predictions).items()},
        "eval_loss": float(problem.loss(problem.decode_labels(validation.label_ids), validation.predictions)),
        "best_epoch": next(entry.get("epoch", 0) for entry in state.log_history if entry["step"] == step),
        "chosen_on_validation": is_best,
        "epochs_trained": state.epoch,
        "still_improving": bool(validation_losses) and validation_losses[-1] == min(validation_losses),
        "train_samples": len(trainer.train_dataset),
        f"test_{problem.main_metric}_before": score_before,
    }
    if isinstance(problem, ClassificationProblem):
        results["test_accuracy_before_interval"] = accuracy_interval(score_before, len(true))
    return results


def why_useless(results: Mapping[str, Any]) -> str | None:
    """Return a sentence if the model does no better on the test rows than an answer that ignores the text."""
    if results.get("test_rmse", 0) >= results.get("test_mean_baseline_rmse", np.inf):
        return "The model is no better than always answering the mean score"
    majority = results.get("test_majority_baseline", -1)
    if results.get("test_accuracy", 1) <= majority:
        return f"The model is no better than always answering the majority class, at {majority:.1%}"
    return None


def warn_if_useless(results: Mapping[str, Any], problem: Problem, test: PredictionOutput) -> None:
    remedy = "Train longer or at a higher --learning_rate, or try another model"
    reason = why_useless(results)
    if reason:
        warn(f"{reason}. {remedy}.")
    if isinstance(problem, ClassificationProblem):
        classes = problem.metrics_by_class(
            problem.decode_labels(test.label_ids), problem.decode_logits(test.predictions)
        )
        missed = [
            f"{name!r} ({counts['rows']:,} rows)"
            for name, counts in classes.items()
            if counts["rows"] >= MIN_MISSED_ROWS and not counts["predicted"]
        ]
        if isinstance(problem, SingleLabelProblem):
            remedy += ", or pass --class_weights balanced"
        if missed:
            warn(f"The model never predicts {listing(missed, max_items=5)} on the test rows. {remedy}.")


def diagnosis(results: Mapping[str, Any], word_model: bool) -> list[str]:
    """Return lines on what holds the model back, where the results show it.

    Rows that fit badly are a sign of wrong labels only in a model that has learnt what it can. So the labels are not
    suspected while the baseline is clearly ahead, or while it is ahead of a model that was still improving.
    """
    if "baseline_rmse" in results:
        behind = clearly_behind = results["baseline_rmse"] < results["test_rmse"]
    else:
        behind = results["baseline_accuracy"] > results["test_accuracy"]
        clearly_behind = results["baseline_accuracy"] > results["test_accuracy_interval"][1]
    undertrained = behind and results["still_improving"]

    lines = []
    if behind:
        lines.append("The baseline wins." if clearly_behind else "The baseline is ahead, though that may be chance.")
    if undertrained:
        lines.append("The model is undertrained: its validation loss was still falling. Raise --num_train_epochs.")
    if behind and word_model:
        lines.append(
            "A pre-trained encoder needs fewer rows: run iwfit train without --model_name_or_path and --source."
        )
    elif behind and not undertrained:
        lines.append("Try a larger encoder, or one of the texts' language and field, as --model_name_or_path.")
    share = results.get("suspect_label_share", 0)
    if share >= MANY_SUSPECTS and not clearly_behind and not undertrained:
        lines.append(
            f"About {share:.0%} of the training rows are worth a look, since their texts suggest other labels."
        )
        lines.append("That points to many wrong labels, or to very hard rows. `iwfit report` lists them first.")
    return lines


def describe_uncorrected(rows: int, score: str) -> str:
    return (
        "Corrections changed these test rows, which flatters a model whose suggestions were taken.\n"
        f"On the {rows:,} uncorrected test rows, the model has {score}."
    )


def summarize(
    results: Mapping[str, Any], problem: Problem, folder: Path, word_model: bool, about_groups: list[str]
) -> None:
    """Print the test results, any advice, and the commands to run next."""
    how = "the best on the validation rows" if results["chosen_on_validation"] else "the last"
    say(f"\nThe model in {folder} is that of epoch {results['best_epoch']:g}, {how}.")
    scores = "\n".join(problem.summary(results))
    baseline = f"{BASELINE}, trained on {results['baseline_train_samples']:,} rows"
    say(f"On {results['test_samples']:,} test rows, {scores}  ({baseline})")
    if "test_samples_as_given" in results:
        say(describe_uncorrected(results["test_samples_as_given"], describe_score(results, "test_{}_as_given")))
    for lines in (about_groups, diagnosis(results, word_model)):
        if lines:
            say("\n".join(["", *lines]))
    quoted = shlex.quote(str(folder))
    say(f"\nTo label a file:  iwfit predict {quoted} FILE")
    say(f"To score a file:  iwfit evaluate {quoted} FILE")
    say(f"To review labels: iwfit report {quoted}")
    say(f"To publish it:    iwfit push {quoted}")
    modules = "iwfit_hf, transformers" if word_model else "transformers"  # Ours registers the word models.
    say(f"In Python:        import {modules}; transformers.pipeline('text-classification', {str(folder)!r})")
    words = ", and tokenizer.json has their words" if word_model else ""
    say(f"\nIf you hand the folder on: {folder / PRIVATE_FOLDER} holds your texts{words}.")
