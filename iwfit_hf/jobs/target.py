"""Reads, splits, samples and checks the target: the data set that a job fine-tunes on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ..data.labels import label_format_of, label_names
from ..data.loading import load_text_data
from ..data.options import normalize_name, require_column
from ..data.repeats import column_values, has_key_among
from ..data.sources import Source, source_name
from ..data.spelling import label_finder, label_key
from ..data.splits import CLUSTER, FOLD, NO_FOLD, assign_folds, join_splits, split_by_date, with_clusters, with_column
from ..data.tables import arrow_column
from ..evaluation.problems import LabelCounts, dataset_problem
from ..history.columns import read_groups, read_id_column
from ..report.corrections import Decisions, read_corrections
from ..utils.messages import InputError, listing, say, suggestion
from ..weighting.config import WeightingConfig, default_rule, refuse_unsuited
from ..weighting.fixed import open_history, require_repeated_groups, require_same_length
from .encoding import Labelled
from .seen_texts import HELD_OUT, SPLITS, SeenTexts, held_out_keys, without_texts
from .settings import Settings

DEFAULT_FOLDS = 5
MAX_ROWS_FOR_DEFAULT_FOLDS = 1000
_FEW_SCORED_ROWS = 30


@dataclass(frozen=True)
class Target(Labelled):
    """The target's rows, and what the job has learnt while reading them."""

    unsampled: datasets.DatasetDict  # every row, where `splits` has the samples that the flags ask for
    test_as_given: datasets.Dataset | None  # the scored rows before corrections, if those changed any
    unlabelled: list[pa.ChunkedArray]  # the texts that have no label
    columns: dict[str, Any]  # the file's names for the text, text_pair and label columns
    seen: SeenTexts  # by the starting model, with this job's splits added
    left_out: dict[str, int]  # the rows that lack a text or a label, or would flatter the scores, by result key
    revisions: dict[str, str]  # the commit of each data set that came from the Hub, by its flag
    weighting: WeightingConfig  # with class weights by label name, since the model may number its classes otherwise
    folds: int = 0  # With folds, there is only the split `train`, and it has the column `FOLD`.

    @property
    def validates_by_group(self) -> bool:
        """Whether the validation rows have groups, so that the worst one can choose the best epoch."""
        validation = self.splits["train" if self.folds else "validation"]
        return bool(self.problem.group_metrics) and self.weighting.group_column in validation.column_names

    @cached_property
    def label_counts(self) -> LabelCounts:
        return LabelCounts.from_split(self.splits["train"], self.weighting)

    @property
    def unseen_test(self) -> np.ndarray | None:
        """A mask of the test rows that share no cluster with a training row, or None if that holds for all."""
        if self.folds:
            return None
        trained, scored = (column_values(self.splits[name], CLUSTER) for name in ("train", "test"))
        is_unseen = ~np.isin(scored, trained)
        return None if is_unseen.all() else is_unseen


def _by_label(class_weights: Any, labels: list[str]) -> Any:
    """Key `--class_weights` by the labels as the data spells them. "balanced" and None stay as they are."""
    if isinstance(class_weights, list):
        if len(class_weights) != len(labels):
            raise InputError(f"--class_weights has {len(class_weights)} numbers for the classes {listing(labels)}.")
        return dict(zip(labels, class_weights))
    if not isinstance(class_weights, dict):
        return class_weights
    find = label_finder(labels)
    for label in class_weights:
        if find(label) is None:
            raise InputError(
                f"--class_weights names {label!r}, not one of {listing(labels)}.{suggestion(label, labels)}"
            )
    return {find(label): weight for label, weight in class_weights.items()}


def _without_overlap(splits: datasets.DatasetDict, seen: SeenTexts, drop: bool) -> datasets.DatasetDict:
    """Leave out rows until no held-out text is trained on, by this job or by those that made the starting model."""
    splits = datasets.DatasetDict(splits)
    for name in ("validation", "test"):
        splits[name] = without_texts(splits[name], seen.trained, name, "the starting model's training rows", drop)
    splits["train"] = without_texts(splits["train"], held_out_keys(splits), "training", HELD_OUT, drop)
    return splits


def _require_different_labels(train: datasets.Dataset, origin: str) -> None:
    labels = label_format_of(train).hashable(arrow_column(train, "label"))
    if labels.nunique() > 1:
        return
    if not dataset_problem(train).has_classes:
        raise InputError(f"Every training row of {origin} has the same score. Check --label_column.")
    names = listing(repr(label_names(train)[label]) for label in np.ravel(labels[0]))
    raise InputError(f"{origin} has one class only to train on, {names}. Check --label_column, or add other rows.")


def _resolve_weighting(config: WeightingConfig, train: datasets.Dataset) -> tuple[WeightingConfig, dict[str, str]]:
    """Check the config against the rows. Return it in the data's spelling, with the columns that it reads."""
    columns = {config.weight_column: "weight"} if config.weight_column else {}
    if config.id_column:
        matches = [name for name in train.column_names if normalize_name(name) == normalize_name(config.id_column)]
        columns[config.id_column] = matches[0] if matches else config.id_column
        read_id_column(train, columns[config.id_column])  # raises if they are missing or repeat
    else:
        columns |= [("id", name) for name in train.column_names if normalize_name(name) == "id"][:1]
    config = replace(config, class_weights=_by_label(config.class_weights, label_names(train)))
    if config.group_column:
        column = require_column(train.column_names, config.group_column, "--group_column")
        require_repeated_groups(read_groups(train, column), column)
        config = replace(config, group_column=column)
        columns[column] = column
    if config.weights_from is not None:
        history = open_history(config.weights_from)
        if history.table.ids is None:
            require_same_length(history, len(train))
    return config, columns


def _hold_out(splits: datasets.DatasetDict, settings: Settings, seen: SeenTexts) -> datasets.DatasetDict:
    """Cut out the splits that the user did not give."""
    job = settings.job
    if job.date_column:
        first_dates = {"validation": job.validation_from, "test": job.test_from}
        return split_by_date(splits, job.date_column, job.date_format, first_dates)
    clusters = column_values(splits["train"], CLUSTER)
    return settings.splitter.complete(splits, ["validation", "test"], seen.by_split(), clusters)


def _fold_count(splits: datasets.DatasetDict, settings: Settings, folds_by_default: bool) -> int:
    """Return the number of folds that was asked for, or else the default for these rows. 0 holds rows out."""
    job = settings.job
    count = getattr(job, "folds", 0)
    held_out_flags = [
        name for name in ("date_column", "max_eval_samples", "max_predict_samples") if getattr(job, name)
    ]
    if count is None:
        has_own_splits = len(splits) > 1 or settings.reading.split_column or held_out_flags or job.max_train_samples
        clusters = column_values(splits["train"], CLUSTER)
        is_small = len(clusters) < MAX_ROWS_FOR_DEFAULT_FOLDS and len(set(clusters)) >= 2 * DEFAULT_FOLDS
        return DEFAULT_FOLDS if folds_by_default and is_small and not has_own_splits else 0
    if count and held_out_flags:
        raise InputError(f"--{held_out_flags[0]} chooses held-out rows, and --folds holds none out. Leave one out.")
    if count and len(splits) > 1 and settings.weighting.weight_column:
        raise InputError("--folds trains on all splits, but only `train` has weights. Give all rows as one file.")
    return count


def _with_folds(rows: datasets.Dataset, count: int, seed: int, seen: SeenTexts) -> datasets.Dataset:
    """Add the column `FOLD`. The clusters that the starting model was trained on are in no fold."""
    clusters = column_values(rows, CLUSTER)
    new = np.flatnonzero(~np.isin(clusters, clusters[has_key_among(rows, seen.trained)]))
    if len(new) < len(rows):
        if len(set(clusters[new])) < count:
            raise InputError(
                f"The starting model was trained on {len(rows) - len(new):,} of the {len(rows):,} rows or on their "
                "copies, which leaves too few to score. Add new rows, give a --test_file of rows that it has not "
                "seen, or leave out --model_name_or_path to train anew."
            )
        say(f"Scoring only the {len(new):,} rows that the starting model has not seen")
    folds = np.full(len(rows), NO_FOLD)
    folds[new] = assign_folds(rows.select(new), clusters[new], count, seed)
    return with_column(rows, FOLD, folds)


def read_target(source: Source, settings: Settings, saved_model: str | None, folds_by_default: bool = False) -> Target:
    """Read the target. `saved_model` is the folder or Hub id that the job starts from, if there is one.

    With `folds_by_default`, a small data set without splits of its own is scored by folds.
    """
    job = settings.job
    corrections = read_corrections(job.corrections or [])
    if job.validation_file or job.test_file:
        files: dict[str, Any] = {"train": source, "validation": job.validation_file, "test": job.test_file}
        source = {split: file for split, file in files.items() if file is not None}
    data = load_text_data(source, settings.reading)
    _require_different_labels(data.splits["train"], source_name(source))
    refuse_unsuited(settings.weighting, dataset_problem(data.splits["train"]).task)
    seen = SeenTexts.from_model(saved_model) if saved_model and job.drop_overlap else SeenTexts()

    given = with_clusters({name: data.splits[name] for name in SPLITS if name in data.splits}, job.keep_together)
    folds = _fold_count(given, settings, folds_by_default)
    if folds:
        if len(given) > 1:
            say(f"--folds joins the splits {listing(given)}")
        with_overlap = whole = datasets.DatasetDict(
            train=_with_folds(join_splits(given), folds, settings.data_seed, seen)
        )
    else:
        with_overlap = _hold_out(given, settings, seen)
        whole = _without_overlap(with_overlap, seen, job.drop_overlap)
    left_out = {
        f"left_out_{name}_samples": data.left_out[name] + len(with_overlap.get(name, ())) - len(whole.get(name, ()))
        for name in SPLITS
    }
    sizes = {"train": job.max_train_samples, "validation": job.max_eval_samples, "test": job.max_predict_samples}
    sample = settings.splitter.sample
    splits = datasets.DatasetDict({name: sample(whole[name], sizes[name]) for name in SPLITS if name in whole})
    scored = "train" if folds else "test"
    scored_count = (column_values(splits["train"], FOLD) != NO_FOLD).sum() if folds else len(splits["test"])
    if scored_count < _FEW_SCORED_ROWS and has_key_among(given["train"], seen.trained).any():
        say(
            f"Only {scored_count} rows that the starting model has not seen can be scored, which is too few to rely "
            "on. Add new rows, or give a --test_file."
        )
    seen = seen.with_splits(whole)

    test_as_given = None
    if corrections:  # last, so that they move no row to another split, fold or sample
        uncorrected = splits[scored]
        decisions = Decisions(with_overlap, corrections)
        whole = decisions.apply(whole, quiet=True)
        splits = decisions.apply(splits)
        if splits[scored]["label"][:] != uncorrected["label"][:]:
            test_as_given = uncorrected
    _require_different_labels(splits["train"], source_name(source))
    say(f"Target: {listing(f'{len(split):,} {name}' for name, split in splits.items())} rows")

    weighting, carried = _resolve_weighting(settings.weighting, splits["train"])
    options = data.options
    return Target(
        splits=splits,
        labels=label_names(data.splits["train"]),
        weighting_columns=carried,
        unsampled=whole,
        test_as_given=test_as_given,
        unlabelled=data.unlabelled,
        columns={"text": options.text_columns, "text_pair": options.text_pair_column, "label": options.label_column},
        seen=seen,
        left_out=left_out,
        revisions={"target": data.revision} if data.revision else {},
        weighting=weighting,
        folds=folds,
    )


def with_label_defaults(settings: Settings, target: Target) -> tuple[Settings, Target]:
    """Add the last defaults: those that depend on the labels and on early stopping. The target gets the weighting."""
    defaults: dict[str, Any] = {
        "rule": settings.weighting.rule or default_rule(target.problem.task),
        "folds": target.folds,
    }
    if target.label_counts.accuracy_misleads:
        defaults["metric_for_best_model"] = target.problem.epoch_metric(target.label_counts)
    patience = settings.job.early_stopping_patience
    if patience:  # The mixing rules would otherwise spread their course over epochs that are never reached.
        defaults["mixing_epochs"] = max(3, patience + 1)
    settings = settings.with_defaults(**defaults)
    as_in_the_data = {name: getattr(target.weighting, name) for name in ("class_weights", "group_column")}
    return settings, replace(target, weighting=replace(settings.weighting, **as_in_the_data))


def refuse_labels_without_training(target: Target, earlier_labels: list[str]) -> None:
    """Refuse a held-out row of a class that neither the training rows nor an earlier stage's `earlier_labels` have."""
    if target.folds:
        return
    trained = list(LabelCounts.from_split(target.unsampled["train"]).rows)
    trained_keys = set(map(label_key, [*earlier_labels, *trained]))
    untrained = [name for name in target.labels if label_key(name) not in trained_keys]
    for split in (target.unsampled["validation"], target.unsampled["test"]):
        classes = target.problem.row_classes(column_values(split, "label"))
        is_untrained = np.isin([] if classes is None else classes, untrained)
        if is_untrained.any():
            row = split[int(is_untrained.argmax())]
            raise InputError(
                f"Row {row['source_row']} of {row['source_file']} has the label {target.labels[row['label']]!r}, out "
                f"of the range that training has ({listing(trained)}). Correct it, or add training rows of that class."
            )
