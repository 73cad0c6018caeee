"""Reads, splits, samples and checks the target: the data set that a job fine-tunes on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ..data.labels import REGRESSION, SINGLE_LABEL, dataset_problem_type, label_names
from ..data.loading import load_text_data
from ..data.options import normalize_name, require_column
from ..data.repeats import column_values
from ..data.spelling import label_finder, label_key
from ..data.splits import complete_splits, sample, split_by_date
from ..history.columns import read_ids
from ..report.correction_files import read_corrections
from ..report.corrections import Decisions
from ..utils.messages import InputError, listing, say, suggestion
from ..weighting.config import WeightingConfig, refuse_without_classes
from ..weighting.fixed import open_history, require_same_length
from ..weighting.groups import read_groups, require_repeated_groups
from .encoding import Labelled
from .seen_texts import HELD_OUT, SPLITS, SeenTexts, held_out_keys, without_texts
from .settings import Settings


@dataclass(frozen=True)
class Target(Labelled):
    """The target's rows, and what the job has learnt while reading them."""

    unsampled: datasets.DatasetDict  # every row, where `splits` has the samples that the flags ask for
    test_as_given: datasets.Dataset | None  # the test rows before corrections, if those changed any
    unlabelled: list[pa.ChunkedArray]  # the texts that have no label
    columns: dict[str, Any]  # the file's names for the text, text_pair and label columns
    seen: SeenTexts  # by the starting model, with this job's splits added
    left_out: dict[str, int]  # the rows that were dropped to keep the scores honest, as the results name them
    revisions: dict[str, str]  # the commit of each data set that came from the Hub, by its flag
    weighting: WeightingConfig  # with class weights by label name, since the model may number its classes otherwise

    @property
    def validates_by_group(self) -> bool:
        """Whether the validation rows have groups, so that the worst one can choose the best epoch."""
        column = self.weighting.group_column
        return self.problem == SINGLE_LABEL and column in self.splits["validation"].column_names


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


def _check_labels(train: datasets.Dataset, source: str | Path, weighting: WeightingConfig) -> None:
    labels = label_names(train)
    problem = dataset_problem_type(train)
    if problem == SINGLE_LABEL and len(labels) < 2:
        raise InputError(f"{source} has one class only, {labels[0]!r}. Check --label_column.")
    if problem == REGRESSION and not np.ptp(column_values(train, "label")):
        raise InputError(f"Every training row of {source} has the same score. Check --label_column.")
    if problem != SINGLE_LABEL:
        refuse_without_classes(weighting)


def _resolve_weighting(config: WeightingConfig, train: datasets.Dataset) -> tuple[WeightingConfig, dict[str, str]]:
    """Check the config against the rows. Return it in the data's spelling, with the columns that it reads."""
    columns = {config.weight_column: "weight"} if config.weight_column else {}
    if config.id_column:
        matches = [name for name in train.column_names if normalize_name(name) == normalize_name(config.id_column)]
        columns[config.id_column] = matches[0] if matches else config.id_column
        read_ids(train, columns[config.id_column])  # raises if they are missing or repeat
    config = replace(config, class_weights=_by_label(config.class_weights, label_names(train)))
    if config.group_column:
        column = require_column(train.column_names, config.group_column, "--group_column")
        require_repeated_groups(read_groups(train, column), column)
        config = replace(config, group_column=column)
        columns[column] = column
    if config.weights_from is not None:
        history = open_history(config.weights_from)
        if history.table.ids is None or not config.id_column:
            require_same_length(history, len(train))
    return config, columns


def read_target(source: str | Path, settings: Settings, saved_model: str | None) -> Target:
    """Read the target. `saved_model` is the folder or Hub id that the job starts from, if there is one."""
    job = settings.job
    corrections = read_corrections(job.corrections or [])
    files = {"train": source, "validation": job.validation_file, "test": job.test_file}
    is_split_into_files = job.validation_file or job.test_file
    data = load_text_data(
        {split: file for split, file in files.items() if file} if is_split_into_files else source, settings.reading
    )
    _check_labels(data.splits["train"], source, settings.weighting)

    splits = data.splits
    if job.date_column:
        first_dates = {"validation": job.validation_from, "test": job.test_from}
        splits = split_by_date(splits, job.date_column, job.date_format, first_dates)
    seen = SeenTexts.from_model(saved_model) if saved_model and job.drop_overlap else SeenTexts()
    with_overlap = complete_splits(splits, ["validation", "test"], settings.data_seed, seen.by_split())
    whole = _without_overlap(with_overlap, seen, job.drop_overlap)
    left_out = {f"left_out_{name}_samples": len(with_overlap[name]) - len(whole[name]) for name in SPLITS}
    seen = seen.with_splits(whole)
    sizes = {"train": job.max_train_samples, "validation": job.max_eval_samples, "test": job.max_predict_samples}
    splits = datasets.DatasetDict({name: sample(whole[name], sizes[name], settings.data_seed) for name in SPLITS})

    test_as_given = None
    if corrections:  # last, so that they move no row to another split or sample
        uncorrected_test = splits["test"]
        decisions = Decisions(with_overlap, corrections)
        whole = decisions.apply(whole, quiet=True)
        splits = decisions.apply(splits)
        if splits["test"]["label"][:] != uncorrected_test["label"][:]:
            test_as_given = uncorrected_test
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
    )


def refuse_labels_without_training(target: Target, earlier_labels: list[str]) -> None:
    """Refuse a held-out label that neither the training rows nor an earlier stage's `earlier_labels` have."""
    if target.problem != SINGLE_LABEL:
        return
    trained = [target.labels[label] for label in np.unique(column_values(target.unsampled["train"], "label"))]
    trained_keys = set(map(label_key, [*earlier_labels, *trained]))
    untrained_ids = [label for label, name in enumerate(target.labels) if label_key(name) not in trained_keys]
    for split in (target.unsampled["validation"], target.unsampled["test"]):
        is_untrained = np.isin(column_values(split, "label"), untrained_ids)
        if is_untrained.any():
            row = split[int(is_untrained.argmax())]
            raise InputError(
                f"Row {row['source_row']} of {row['source_file']} has the label {target.labels[row['label']]!r}, out "
                f"of the range that training has ({listing(trained)}). Correct it, or add training rows of that class."
            )
