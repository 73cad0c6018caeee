"""The data set that a job ends on: read, split, sampled and checked."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from ..data.corrections import corrected, decide, read_corrections
from ..data.labels import label_key
from ..data.loading import load_text_data
from ..data.names import plain_name
from ..data.problems import SCORES, SINGLE, label_names, problem_of
from ..data.repeats import column_values
from ..data.splits import complete_splits, sample, split_by_date
from ..messages import listing, say, suggestion
from ..rows.columns import read_ids
from ..weighting.advice import refuse_without_classes
from ..weighting.config import WeightingConfig
from .encoding import Labelled
from .settings import Settings, read_options


@dataclass(frozen=True)
class Target(Labelled):
    whole: datasets.DatasetDict  # every row, where `splits` has the samples that the flags ask for
    unlabelled: list[Any]
    columns: dict[str, Any]
    weighting: WeightingConfig  # with class weights by label name, since the model may number its classes otherwise


def _by_label(class_weights: Any, labels: list[str]) -> Any:
    if isinstance(class_weights, list):
        if len(class_weights) != len(labels):
            raise ValueError(f"--class_weights has {len(class_weights)} numbers for the classes {listing(labels)}.")
        return dict(zip(labels, class_weights))
    if not isinstance(class_weights, dict):
        return class_weights
    names = {label_key(name): name for name in labels}
    for label in class_weights:
        if label_key(label) not in names:
            raise ValueError(
                f"--class_weights names {label!r}, not one of {listing(labels)}.{suggestion(label, labels)}"
            )
    return {names[label_key(label)]: weight for label, weight in class_weights.items()}


def read_target(source: str | Path, settings: Settings) -> Target:
    corrections = read_corrections(settings.own.corrections or [])
    own, config, data = settings.own, settings.weighting, load_text_data(source, read_options(settings.flags))
    labels, problem = label_names(data.splits["train"]), problem_of(data.splits["train"])
    if problem == SINGLE and len(labels) < 2:
        raise ValueError(f"{source} has one class only, {labels[0]!r}. Check --label_column.")
    if problem == SCORES and not np.ptp(column_values(data.splits["train"], "label")):
        raise ValueError(f"Every training row of {source} has the same score. Check --label_column.")
    if problem != SINGLE:
        refuse_without_classes(config)
    starts = {"validation": own.validation_from, "test": own.test_from}
    found = split_by_date(data.splits, own.date_column, own.date_format, starts) if own.date_column else data.splits
    whole = complete_splits(found, ["validation", "test"], settings.data_seed)
    sizes = {"train": own.max_train_samples, "validation": own.max_eval_samples, "test": own.max_predict_samples}
    splits = datasets.DatasetDict(
        {name: sample(whole[name], size, settings.data_seed) for name, size in sizes.items()}
    )
    if corrections:  # last, so that they move no row to another split or sample
        decided = decide(whole, corrections)
        whole, splits = corrected(whole, corrections, decided, False), corrected(splits, corrections, decided, True)
    say(f"Target: {listing(f'{len(split):,} {name}' for name, split in splits.items())} rows")

    carried = {config.weight_column: "weight"} if config.weight_column else {}
    if key := config.id_column:
        carried[key] = next((name for name in whole["train"].column_names if plain_name(name) == plain_name(key)), key)
        read_ids(splits["train"], carried[key])
    columns = {"text": data.options.text_columns, "text_pair": data.options.text_pair_column}
    columns["label"] = data.options.label_column
    weighting = replace(config, class_weights=_by_label(config.class_weights, labels))
    return Target(splits, labels, carried, whole, data.unlabelled, columns, weighting)


def refuse_untaught_labels(target: Target, earlier_labels: list[str]) -> None:
    if target.problem != SINGLE:
        return
    trained = [target.labels[label] for label in np.unique(column_values(target.whole["train"], "label"))]
    taught = set(map(label_key, [*earlier_labels, *trained]))
    untaught = [label for label, name in enumerate(target.labels) if label_key(name) not in taught]
    for split in (target.whole["validation"], target.whole["test"]):
        stray = np.isin(column_values(split, "label"), untaught)
        if stray.any():
            row = split[int(stray.argmax())]
            raise ValueError(
                f"Row {row['source_row']} of {row['source_file']} has the label {target.labels[row['label']]!r}, out "
                f"of the range that training has ({listing(trained)}). Correct it, or add training rows of that class."
            )
