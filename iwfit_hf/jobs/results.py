"""A job's results: collected for `all_results.json`, and summed up on the console."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from transformers import Trainer

from ..evaluation.baseline import BASELINE
from ..evaluation.intervals import wilson_interval
from ..evaluation.problems import LabelCounts, Problem
from ..evaluation.scores import (
    ERRORS,
    TITLES,
    Predictions,
    describe_score,
    format_interval,
    format_metric,
    score,
    score_groups,
)
from ..history.storage import PRIVATE_FOLDER
from ..utils.files import read_versioned, versioned_json, write_text
from ..utils.messages import listing, quoted, say, warn
from .folder import RESULTS

FORMAT_VERSION = 1
MANY_SUSPECTS = 0.1  # from this `suspect_label_share` on, the summary suggests wrong labels
# A model from fewer training rows doubts many right labels, so the summary gives no verdict on them.
MIN_ROWS_FOR_VERDICT = 500
MIN_ROWS_A_CLASS_FOR_VERDICT = 50
MIN_MISSED_ROWS = 3  # A class of fewer test rows may well be missed by chance.
MAX_LISTED_CLASSES = 5
CHANCE_MARGIN = 0.05  # by which a model for rare classes must beat the constant answer


def write_results(folder: Path, results: dict[str, Any]) -> None:
    write_text(folder / RESULTS, versioned_json(results, FORMAT_VERSION))


def read_results(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / RESULTS, FORMAT_VERSION)


# Collecting


def training_results(trainer: Trainer) -> dict[str, Any]:
    """Collect what the trainer's log says of a finished run."""
    state = trainer.state
    train_log = next(entry for entry in reversed(state.log_history) if "train_runtime" in entry)
    validation_losses = [entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry]
    is_best = bool(trainer.args.load_best_model_at_end and state.best_model_checkpoint)
    step = state.best_global_step if is_best else state.global_step
    entries = [entry for entry in state.log_history if entry["step"] == step]
    return {
        **{name: value for name, value in train_log.items() if name.startswith("train_")},
        "best_epoch": entries[0].get("epoch", 0),
        "chosen_on_validation": is_best,
        "epochs_trained": state.epoch,
        "still_improving": bool(validation_losses) and validation_losses[-1] == min(validation_losses),
        "train_samples": len(trainer.train_dataset),
    }


def _class_results(problem: Problem, counts: LabelCounts, test: Predictions) -> dict[str, Any]:
    """Collect the rare classes' recall, and the classes that the model never predicts."""
    classes = problem.metrics_by_class(problem.decode_labels(test.labels), problem.decode_logits(test.logits))
    min_rows = 1 if counts.accuracy_misleads else MIN_MISSED_ROWS
    rare = {name: classes[name] for name in counts.rare if classes[name]["rows"] >= min_rows}
    missed = {
        name: of["rows"] for name, of in classes.items() if of["rows"] >= MIN_MISSED_ROWS and not of["predicted"]
    }
    results = {"test_rare_classes": rare, "test_never_predicted": missed}
    return {name: value for name, value in results.items() if value}


def held_out_results(
    problem: Problem,
    counts: LabelCounts,
    validation: Predictions,
    test: Predictions,
    before: float | None,
    unseen: np.ndarray | None = None,
    groups: tuple[str, np.ndarray] | None = None,
    as_given: Predictions | None = None,
) -> dict[str, Any]:
    """Score the final model. With folds, `validation` and `test` are both the out-of-fold predictions.

    `before` is the main metric before fine-tuning. `unseen` marks the test rows that share no cluster with a training
    row, `groups` has a column's name and each test row's value in it, and `as_given` is for the uncorrected test rows.
    """
    main = problem.main_metric
    metrics = ["samples", "loss", *problem.metrics]
    validation_scores = score(problem, validation)
    results = {f"eval_{name}": validation_scores[name] for name in metrics}
    results |= {f"test_{name}": value for name, value in score(problem, test).items()}
    results |= _class_results(problem, counts, test)
    results["lead_metric"] = "macro_f1" if counts.accuracy_misleads else main
    if problem.calibration.temperature is not None:
        results["temperature"] = problem.calibration.temperature
    if before is not None:
        results[f"test_{main}_before"] = before
        if interval := problem.interval_from_score(before, test.clusters, len(test.labels)):
            results[f"test_{main}_before_interval"] = interval
    if unseen is not None:
        scores = score(problem, test[unseen]) if unseen.any() else {"samples": 0}
        results |= {f"test_{name}_unseen": scores[name] for name in [*metrics, f"{main}_interval"] if name in scores}
    if as_given is not None:
        scores = score(problem, as_given)
        results |= {f"test_{name}_as_given": scores[name] for name in metrics}
    if groups is not None:
        column, values = groups
        by_group = score_groups(problem, test, values)
        results[f"test_worst_group_{main}"] = by_group[f"worst_group_{main}"]
        if "groups_by_class" in by_group:
            results["test_worst_group"] = {"column": column, **by_group["groups_by_class"][0]}
    return results


# Judging


def why_useless(results: Mapping[str, Any]) -> str | None:
    """Return a sentence if the model does no better on the test rows than an answer that ignores the text."""
    if results.get("test_rmse", 0) >= results.get("test_mean_baseline_rmse", np.inf):
        return "The model is no better than always answering the mean score"
    majority = results.get("test_majority_baseline", -1)
    if results.get("test_accuracy", 1) > majority:
        return None
    if results.get("lead_metric") == "macro_f1":  # a model that finds rare rows may well lose accuracy for it
        for name in ("balanced_accuracy", "macro_f1"):
            if results.get(f"test_{name}", 0) > results.get(f"test_majority_baseline_{name}", 1) + CHANCE_MARGIN:
                return None
    return f"The model is no better than always answering the majority class, at {majority:.1%}"


def _warn_if_useless(results: Mapping[str, Any]) -> None:
    remedy = "Train longer or at a higher --learning_rate, or try another model"
    reason = why_useless(results)
    if reason:
        warn(f"{reason}. {remedy}.")
    missed = [f"{name!r} ({rows:,} rows)" for name, rows in results.get("test_never_predicted", {}).items()]
    if missed:
        classes = listing(missed, MAX_LISTED_CLASSES)
        warn(f"The model never predicts {classes} on the test rows. {remedy}, or pass --class_weights balanced.")


def diagnosis(results: Mapping[str, Any], num_classes: int, word_model: bool) -> list[str]:
    """Return lines on what holds the model back, where the results show it.

    Rows that fit badly are a sign of wrong labels only in a model that has learnt what it can. So the labels are not
    suspected while the baseline is clearly ahead, or while it is ahead of a model that was still improving.
    """
    lead = results["lead_metric"]
    main = "accuracy" if lead == "macro_f1" else lead  # the one that has an interval
    sign = -1 if lead in ERRORS else 1
    behind = sign * results[f"baseline_{lead}"] > sign * results[f"test_{lead}"]
    interval = results[f"test_{main}_interval"]
    clearly_behind = behind and all(sign * results[f"baseline_{main}"] > sign * end for end in interval)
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
    has_enough_rows = results["train_samples"] >= max(MIN_ROWS_FOR_VERDICT, MIN_ROWS_A_CLASS_FOR_VERDICT * num_classes)
    if share >= MANY_SUSPECTS and has_enough_rows and not clearly_behind and not undertrained:
        lines.append(
            f"About {share:.0%} of the training rows are worth a look, since their texts suggest other labels."
        )
        lines.append("That points to many wrong labels, or to very hard rows. `iwfit report` lists them first.")
    return lines


# Printing


def describe_uncorrected(rows: int, score: str) -> str:
    return (
        "Corrections changed these test rows, which flatters a model whose suggestions were taken.\n"
        f"On the {rows:,} uncorrected test rows, the model has {score}."
    )


def _rare_class_lines(classes: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for name, scores in list(classes.items())[:MAX_LISTED_CLASSES]:
        rows = scores["rows"]
        interval = format_interval("accuracy", wilson_interval(scores["recall"], rows))
        line = f"  rare class {name!r}: recall {scores['recall']:.1%} of {rows:,} rows ({interval})"
        yield f"{line}, precision {scores['precision']:.1%}" if scores["predicted"] else line
    if len(classes) > MAX_LISTED_CLASSES:
        recall = np.mean([scores["recall"] for scores in classes.values()])
        yield f"  The {len(classes):,} rare classes have a mean recall of {recall:.1%}. `iwfit evaluate` lists them."


def _main_metric_lines(results: Mapping[str, Any], main: str) -> Iterator[str]:
    for title, key in [("before fine-tuning", f"test_{main}_before"), ("after fine-tuning", f"test_{main}")]:
        if key in results:
            line = f"  {title:18} {format_metric(main, results[key]):>6}"
            interval = results.get(f"{key}_interval")
            yield f"{line}  ({format_interval(main, interval)})" if interval else line
    about = f"{BASELINE}, trained on {results['baseline_train_samples']:,} rows"
    yield f"  {'baseline':18} {format_metric(main, results[f'baseline_{main}']):>6}  ({about})"


def score_lines(results: Mapping[str, Any], problem: Problem) -> Iterator[str]:
    """Yield the lines that give a job's scores. Where accuracy would mislead, macro F1 and the rare classes lead."""
    main = problem.main_metric
    rows = f"{results['test_samples']:,} test rows"
    if results.get("folds"):
        yield f"For its score, each row was predicted by the one of {results['folds']} folds that left it out."
        rows = f"{results['test_samples']:,} rows"
    if results.get("test_clusters", np.inf) < results["test_samples"]:
        rows += f" ({results['test_clusters']:,} independent ones)"
    others = [f"{TITLES[name]} is {format_metric(name, results[f'test_{name}'])}" for name in problem.summary_metrics]
    rare_classes = list(_rare_class_lines(results.get("test_rare_classes", {})))
    scores = [f"{problem.main_title}, with its 95% interval:", *_main_metric_lines(results, main)]
    if results["lead_metric"] == main:
        yield f"On {rows}, {' and '.join(others)}."
        yield from [*scores, *rare_classes]
    else:
        yield f"On {rows}, {' and '.join(others)}, against the baseline's {results['baseline_macro_f1']:.3f}."
        yield from rare_classes
        yield f"Always giving the commonest answer has an accuracy of {results['test_majority_baseline']:.1%}."
        yield from scores
    if "test_samples_unseen" in results:
        unseen = results["test_samples_unseen"]
        yield f"{results['test_samples'] - unseen:,} test rows have a near copy, or a row of their group, in training."
        if unseen:
            on_unseen = describe_score(results, "test_{}_unseen")
            yield f"On the {unseen:,} others, the model has {on_unseen}. Expect that on new rows."
        else:
            yield "That is all of them, so these scores do not hold for new rows."
    if "test_samples_as_given" in results:
        yield describe_uncorrected(results["test_samples_as_given"], describe_score(results, "test_{}_as_given"))


def _worst_group_lines(results: Mapping[str, Any]) -> Iterator[str]:
    if "test_worst_group" in results:
        worst = results["test_worst_group"]
        yield (
            f"The worst group has an accuracy of {worst['accuracy']:.1%}: the {worst['rows']:,} test rows whose "
            f"{worst['column']} is {worst['group']!r} and whose label is {worst['class']!r}."
        )


def summarize(
    results: Mapping[str, Any], problem: Problem, folder: Path, word_model: bool, about_groups: list[str]
) -> None:
    """Print the test results, any advice, and the commands to run next."""
    if results.get("folds"):
        how = f"was trained on all {results['train_samples']:,} rows, for {results['best_epoch']:g} epochs"
    else:
        chosen = "the best on the validation rows" if results["chosen_on_validation"] else "the last"
        how = f"is that of epoch {results['best_epoch']:g}, {chosen}"
    say("\n".join([f"\nThe model in {folder} {how}.", *score_lines(results, problem)]))
    advice = diagnosis(results, len(problem.output_names), word_model)
    for lines in ([*_worst_group_lines(results), *about_groups], advice):
        if lines:
            say("\n".join(["", *lines]))
    argument = quoted(folder)
    say(f"\nTo label a file:  iwfit predict {argument} FILE")
    say(f"To score a file:  iwfit evaluate {argument} FILE")
    say(f"To review labels: iwfit report {argument}")
    say(f"To publish it:    iwfit push {argument}")
    modules = "iwfit_hf, transformers" if word_model else "transformers"  # Ours registers the word models.
    say(f"In Python:        import {modules}; transformers.pipeline('text-classification', {str(folder)!r})")
    words = ", and tokenizer.json has their words" if word_model else ""
    say(f"\nIf you hand the folder on: {folder / PRIVATE_FOLDER} holds your texts{words}.")
    _warn_if_useless(results)
