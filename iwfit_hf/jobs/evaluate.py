"""`iwfit evaluate`: scores a model on labelled rows, alone or against another, with labels matched by name."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import pandas as pd
from transformers import PreTrainedConfig

from ..data.loading import load_test_rows
from ..data.options import ReadOptions, require_column
from ..data.repeats import (
    column_values,
    find_clusters,
    has_key_among,
    keep_together_column,
    text_keys,
    warn_of_overlap,
)
from ..data.spelling import label_finder
from ..data.splits import CLUSTER
from ..data.tables import as_dataset, stack
from ..evaluation.calibration import Calibration
from ..evaluation.problems import Problem, Scale, dataset_problem, output_names, problem_for
from ..evaluation.scores import (
    ERRORS,
    TITLES,
    Predictions,
    describe_score,
    format_interval,
    format_metric,
    score,
    score_difference,
    score_groups,
)
from ..history.columns import read_groups
from ..models.tokenizer import warn_of_unknown_tokens
from ..report.rows import TEST_AS_GIVEN_FILE, saved_split
from ..report.table import LOGITS
from ..utils.files import versioned_json, write_text
from ..utils.messages import InputError, listing, say, warn
from . import backbones
from .encoding import say_cuts
from .flags import EvaluationSettings
from .predict import Predictor, progress_bar, trained_columns
from .results import describe_uncorrected
from .seen_texts import SeenTexts

FORMAT_VERSION = 1
MAX_TABLE_ROWS = 30
_DIFFERENCE_FORMATS = {"accuracy": "{:+.2%}", "macro_f1": "{:+.3f}", "rmse": "{:+.3g}", "mae": "{:+.3g}"}


def _load_rows(model: str, file: str | None, options: ReadOptions, config: PreTrainedConfig) -> datasets.Dataset:
    """Read the file's test rows, or without a file those that the model's job has saved."""
    problem = problem_for(config)
    if options.problem_type not in (None, problem.name):
        raise InputError(f"{model} predicts {problem.description}. Leave out --problem_type.")
    if file:
        return load_test_rows(file, replace(options, problem_type=problem.name), trained_columns(config))
    rows = saved_split(Path(model), "test")
    if rows is None:
        raise InputError(f"{model} has no test rows from an iwfit job. Name a labelled file after the model.")
    return rows


def _predict(model: str, config: PreTrainedConfig, rows: datasets.Dataset, settings: EvaluationSettings) -> np.ndarray:
    if trained_columns(config).text_pair_column and "text_pair" not in rows.column_names:
        raise InputError(f"{model} was trained on pairs of texts. Name the second with --text_pair_column.")
    predictor = Predictor.load(model, config, settings)
    texts = [rows[column][:] for column in ("text", "text_pair") if column in rows.column_names]
    warn_of_unknown_tokens(predictor.tokenizer, texts[0], "the scored rows")
    with progress_bar(len(rows)) as progress:
        logits = predictor.logits(*texts, progress=progress)
    say_cuts(predictor.tokenizer, predictor.num_cut, len(rows))
    return logits.astype(float)


def _out_of_fold(model: str, rows: datasets.Dataset) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a mask of the rows that the model's job predicted out of fold, and the logits of those rows."""
    scored = saved_split(Path(model), "test")
    if scored is None or LOGITS not in scored.column_names:
        return np.zeros(len(rows), bool), None
    keys, first = np.unique(text_keys(scored), return_index=True)
    found = pd.Index(keys).get_indexer(text_keys(rows))
    return found >= 0, np.array(scored[LOGITS][:])[first[found[found >= 0]]]


def _clusters_with_training(
    rows: datasets.Dataset, models: Collection[str], keep_together: str | None
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the rows' clusters, and for each model a mask of the rows that it has seen.

    It has seen a row if it was trained on the text, on a near copy, or on a row with its value in `keep_together`.
    """
    training = {name: split for name in models if (split := saved_split(Path(name), "train"))}
    wanted = ["text", "text_pair", "label", "source_file", "source_row", keep_together]
    columns = [column for column in rows.column_names if column in wanted]
    tables = [split.with_format("arrow")[:].replace_schema_metadata() for split in [rows, *training.values()]]
    tables = [table.select([column for column in columns if column in table.column_names]) for table in tables]
    label = tables[0].schema.field("label")  # Lists come back from Parquet with another name for their items.
    tables = [
        table.set_column(table.column_names.index("label"), label, table["label"].cast(label.type)) for table in tables
    ]
    joined = find_clusters(as_dataset(stack(tables), rows.features["label"]), keep_together)
    clusters, *of_training = np.split(joined, np.cumsum([len(table) for table in tables[:-1]]))
    seen = {name: has_key_among(rows, SeenTexts.from_model(name).trained) for name in models}
    for name, trained in zip(training, of_training):
        seen[name] = seen[name] | np.isin(clusters, trained)
    return clusters, seen


def _class_names(model: str, config: PreTrainedConfig, labels: list[str]) -> list[str]:
    """Return the names of the model's outputs, and check the rows' labels against them. Unnamed ones are numbered."""
    names = output_names(config)
    if names == [f"LABEL_{number}" for number in range(len(names))] and not any(map(label_finder(names), labels)):
        names = list(map(str, range(len(names))))
    unknown = [label for label in labels if not label_finder(names)(label)]
    if unknown and unknown == labels:
        raise InputError(
            f"The rows have the labels {listing(labels)}, and {model} has {listing(names)}. Check --label_column, or "
            "write the labels as the model does."
        )
    if unknown:
        warn(f"{model} does not know the label {listing(map(repr, unknown))}, so those rows count as wrong.")
    return names


def _add_names(names: list[str], more: list[str]) -> list[int]:
    """Append those of `more` that `names` lacks under any spelling, and return the index of each."""
    find = label_finder(names)
    more = [find(name) or name for name in more]
    names += [name for name in dict.fromkeys(more) if name not in names]
    return list(map(names.index, more))


class _Outputs(NamedTuple):
    """What a model gives for the rows."""

    predictions: Predictions
    held_out: Predictions  # the same, with those of a fold in place of any that the model's job made out of fold
    is_unseen: np.ndarray  # whether a row's `held_out` prediction comes from a model that never saw it


class _Scoring:
    """Some labelled rows, and the models to score on them. The classes are those of all of them together."""

    def __init__(
        self, configs: dict[str, PreTrainedConfig], rows: datasets.Dataset, settings: EvaluationSettings
    ) -> None:
        self.configs = configs
        self.rows = rows
        self.settings = settings
        users_columns = [name for name in rows.column_names if name not in (LOGITS, CLUSTER)]
        keep_together = keep_together_column(rows.select_columns(users_columns), settings.keep_together)
        self.clusters, self.seen = _clusters_with_training(self.rows, configs, keep_together)
        if CLUSTER in rows.column_names and not settings.keep_together:  # as the job found them
            self.clusters = column_values(rows, CLUSTER)
        self.groups = None
        if settings.by:
            self.groups = read_groups(rows, require_column(rows.column_names, settings.by, "--by"))

        problem = dataset_problem(rows)
        labels = rows["label"][:]
        present = list(problem.count_labels(labels).rows)
        self.names: list[str] = []
        self.columns = {
            name: _add_names(self.names, _class_names(name, config, present) if problem.has_classes else ["score"])
            for name, config in configs.items()
        }
        class_ids = dict(zip(map(problem.output_names.index, present), _add_names(self.names, present)))
        self.true = replace(problem, output_names=self.names).references(labels, class_ids)

    def problem(self, model: str) -> Problem:
        """Return the model's problem over all the classes. Its own keep their spelling, which its offsets have."""
        own = problem_for(self.configs[model])
        spelling = dict(zip(self.columns[model], own.output_names)) if own.calibration != Calibration() else {}
        names = [spelling.get(column, name) for column, name in enumerate(self.names)]
        return replace(own, output_names=names, scale=Scale())

    def _widen(self, model: str, logits: np.ndarray, out_of_fold: bool = False) -> Predictions:
        wide = np.full((len(logits), len(self.names)), -np.inf)  # for classes that the model lacks
        wide[:, self.columns[model]] = logits
        return Predictions(self.true, wide, self.clusters, out_of_fold)

    def predict(self, model: str) -> _Outputs:
        is_out_of_fold, stored = _out_of_fold(model, self.rows)
        logits = _predict(model, self.configs[model], self.rows, self.settings)
        predictions = held_out = self._widen(model, logits)
        if is_out_of_fold.any():
            logits[is_out_of_fold] = stored
            held_out = self._widen(model, logits, out_of_fold=True)
        is_unseen = is_out_of_fold | ~self.seen[model]
        return _Outputs(predictions, held_out, is_unseen)

    def _against(self, model: str, outputs: _Outputs, other: str) -> dict[str, Any]:
        """Pair the two models' predictions, on the rows that neither had seen when it made them."""
        other_outputs = self.predict(other)
        paired = outputs.is_unseen & other_outputs.is_unseen
        if not paired.any():
            raise InputError(
                f"{model} or {other} has seen each of these rows, a near copy of it, or a row that is kept together "
                "with it, so they cannot be compared on them. Name a labelled file of new rows after the model."
            )
        problem, other_problem = self.problem(model), self.problem(other)
        ours, theirs = outputs.held_out[paired], other_outputs.held_out[paired]
        against = {"model": other, "unseen_samples": int(paired.sum())}
        against |= score_difference(problem, ours, other_problem, theirs)
        if self.groups is not None:
            worst = f"worst_group_{problem.main_metric}"
            against[worst] = score_groups(other_problem, theirs, self.groups[paired])[worst]
            against[f"{worst}_difference"] = score_groups(problem, ours, self.groups[paired])[worst] - against[worst]
        return against

    def metrics(self, model: str) -> dict[str, Any]:
        """Compute all that the command prints. Rows that come with their out-of-fold logits are scored by those."""
        problem = self.problem(model)
        has_logits = LOGITS in self.rows.column_names
        if has_logits:
            stored = self._widen(model, np.array(self.rows[LOGITS][:]), out_of_fold=True)
            outputs = _Outputs(stored, stored, np.ones(len(self.rows), bool))
        else:
            outputs = self.predict(model)
        metrics = score(problem, outputs.predictions) | problem.detailed_metrics(self.true, outputs.predictions.logits)
        if has_logits:
            metrics["out_of_fold"] = True
        else:
            warn_of_overlap(SeenTexts.from_model(model).trained, self.rows, "scored", f"the training rows of {model}")
            if outputs.is_unseen.any() and (outputs.held_out.out_of_fold or not outputs.is_unseen.all()):
                unseen = score(problem, outputs.held_out[outputs.is_unseen])
                metrics["unseen"] = unseen | {"out_of_fold": outputs.held_out.out_of_fold}
            elif not outputs.is_unseen.any():
                metrics["unseen"] = {"samples": 0}
        if self.groups is not None:
            metrics |= {"by": self.settings.by} | score_groups(problem, outputs.predictions, self.groups)
        if self.settings.against:
            metrics["against"] = self._against(model, outputs, self.settings.against)
        return metrics


def _table(title: str, rows: list[dict[str, Any]]) -> str:
    table = pd.DataFrame(rows[:MAX_TABLE_ROWS]).to_string(index=False, float_format="{:.3f}".format, na_rep="-")
    if len(rows) > MAX_TABLE_ROWS:
        table += f"\n--output has {len(rows) - MAX_TABLE_ROWS:,} more."
    return f"\n{title}\n{table}"


def _format_differences(against: dict[str, Any]) -> Iterator[str]:
    rows = f"the {against['unseen_samples']:,} rows that neither had seen"
    yield f"\nThe difference from {against['model']} on {rows}, with 95% intervals:"
    for name, form in _DIFFERENCE_FORMATS.items():
        if name in against:
            low, high = against[f"{name}_difference_interval"]
            is_better = high < 0 if name in ERRORS else low > 0
            verdict = "better" if is_better else "worse"
            if low <= 0 <= high:
                verdict = "no measurable difference"
            numbers = f"{form} ({form} to {form})".format(against[f"{name}_difference"], low, high).replace("%", "")
            yield f"  {'accuracy, in points' if name == 'accuracy' else TITLES[name]}: {numbers}, {verdict}"
    yield "The intervals cover the choice of rows. Training with another seed would change each model's scores."


def _format_metrics(metrics: dict[str, Any], model: str) -> Iterator[str]:
    """Yield the lines that `iwfit evaluate` prints."""
    how = ", each predicted by the fold that left it out" if metrics.get("out_of_fold") else ""
    yield f"{model} on {metrics['samples']:,} rows{how}"
    for name, title in TITLES.items():
        if name in metrics:
            interval = metrics.get(f"{name}_interval")
            line = f"  {title}: {format_metric(name, metrics[name])}"
            yield f"{line} (95% interval: {format_interval(name, interval)})" if interval else line
    if "majority_baseline" in metrics:
        yield f"  majority baseline: {metrics['majority_baseline']:.1%}, by always giving the commonest answer"
        yield f"  calibration error: {metrics['calibration_error']:.1%}, the mean gap between confidence and accuracy"
    else:
        yield f"  baseline: an RMSE of {metrics['mean_baseline_rmse']:.4g}, by always answering the mean"
    unseen = metrics.get("unseen")
    if unseen and not unseen["samples"]:
        yield "  It was trained on all these rows, or on near copies, so these scores do not hold for new rows."
    elif unseen:
        rows = "that it was not trained on"
        if unseen.get("out_of_fold"):
            rows += ", or that a fold left out"
        yield f"  On the {unseen['samples']:,} rows {rows}, it has {describe_score(unseen)}."
    if "classes" in metrics:
        classes = [{"class": name} | scores for name, scores in metrics["classes"].items()]
        yield _table("By class, the worst first", sorted(classes, key=lambda row: np.nan_to_num(row["f1"], nan=2)))
        if metrics.get("confusions"):
            yield _table("The commonest mistakes", metrics["confusions"][:10])
        yield _table("Accuracy on the share of the rows whose confidence reaches a threshold", metrics["coverage"])
    if "groups" in metrics:
        groups = [{"group": name} | scores for name, scores in metrics["groups"].items()]
        yield _table(f"By {metrics['by']}, the worst first", groups)
        if "groups_by_class" in metrics:
            yield _table(f"By {metrics['by']} and class, the worst first", metrics["groups_by_class"])
        yield f"\nThe worst group has {describe_score(metrics, 'worst_group_{}')}."
        if "against" in metrics:
            worst = describe_score(metrics["against"], "worst_group_{}")
            yield f"That of {metrics['against']['model']} has {worst}, on the rows that neither had seen."
    if "against" in metrics:
        yield from _format_differences(metrics["against"])
    if "as_given" in metrics:
        as_given = metrics["as_given"]
        yield f"\n{describe_uncorrected(as_given['samples'], describe_score(as_given))}"
        if "against" in as_given:
            yield f"{as_given['against']['model']} has {describe_score(as_given['against'])} on them."


def evaluate(model: str, file: str | None, settings: EvaluationSettings, options: ReadOptions) -> None:
    """Score the model on the file, or on its job's test rows, and print the metrics."""
    output = Path(settings.output) if settings.output else None
    if output and (output.exists() or output.suffix != ".json" or not output.parent.is_dir()):
        raise InputError(f"--output {output} must be a new .json file in a folder that exists.")
    models = filter(None, [model, settings.against])
    configs = {name: backbones.load_classifier_config(name, settings.trust_remote_code) for name in models}
    problem = problem_for(configs[model])
    for name, config in configs.items():
        other = problem_for(config)
        if other.name != problem.name:
            raise InputError(
                f"{model} predicts {problem.description}, and {name} {other.description}. Score each alone."
            )
        if not other.has_classes and config.num_labels > 1:
            raise InputError(f"{name} gives several scores a row, and a label column holds one. Use iwfit predict.")
    rows = _load_rows(model, file, options, configs[model])
    metrics = _Scoring(configs, rows, settings).metrics(model)
    uncorrected = None if file else saved_split(Path(model), "test", TEST_AS_GIVEN_FILE)
    if uncorrected is not None:
        metrics["as_given"] = _Scoring(configs, uncorrected, settings).metrics(model)
    say("\n".join(["", *_format_metrics(metrics, model)]))
    if output:
        write_text(output, versioned_json(metrics, FORMAT_VERSION))
        say(f"\nWrote {output}")
