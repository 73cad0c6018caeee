"""The data set that a job ends on: read, split, sampled and checked."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from ..data.labels import label_key
from ..data.loading import load_text_data
from ..data.names import plain_name
from ..data.repeats import column_values
from ..data.splits import complete_splits, sample, split_by_date
from ..messages import listing, say, suggestion
from ..rows.columns import read_ids
from .flags import read_options


class Target:
    """`whole` has every row, and `splits` the samples that the flags ask for."""

    def __init__(self, source: str | Path, flags: Namespace, seed: int) -> None:
        data = load_text_data(source, read_options(flags))
        self.labels: list[str] = data.splits["train"].features["label"].names
        if len(self.labels) < 2:
            raise ValueError(f"{source} has one class only, {self.labels[0]!r}. Check --label_column.")
        if flags.date_column:
            starts = {"validation": flags.validation_from, "test": flags.test_from}
            data.splits = split_by_date(data.splits, flags.date_column, flags.date_format, starts)
        elif flags.validation_from or flags.test_from:
            raise ValueError("--validation_from and --test_from need a --date_column.")
        self.whole = complete_splits(data.splits, ["validation", "test"], seed)
        self.unlabelled = data.unlabelled
        self.columns = {"text": data.options.text_columns, "text_pair": data.options.text_pair_column}
        sizes = zip(
            ("train", "validation", "test"),
            (flags.max_train_samples, flags.max_eval_samples, flags.max_predict_samples),
        )
        self.splits = datasets.DatasetDict({name: sample(self.whole[name], size, seed) for name, size in sizes})
        say(f"Target: {listing(f'{len(split):,} {name}' for name, split in self.splits.items())} rows")

        # The columns that the trainer reads, from the names in its config to the names here.
        self.carried = {flags.weight_column: "weight"} if flags.weight_column else {}
        if flags.id_column:
            alike = (
                name for name in self.whole["train"].column_names if plain_name(name) == plain_name(flags.id_column)
            )
            self.carried[flags.id_column] = next(alike, flags.id_column)
            read_ids(self.splits["train"], self.carried[flags.id_column])

    def refuse_untaught_labels(self, earlier_labels: list[str]) -> None:
        trained = [self.labels[label] for label in np.unique(column_values(self.whole["train"], "label"))]
        taught = set(map(label_key, [*earlier_labels, *trained]))
        untaught = [label for label, name in enumerate(self.labels) if label_key(name) not in taught]
        for split in (self.whole["validation"], self.whole["test"]):
            stray = np.isin(column_values(split, "label"), untaught)
            if stray.any():
                row = split[int(stray.argmax())]
                raise ValueError(
                    f"Row {row['source_row']} of {row['source_file']} has the label {self.labels[row['label']]!r}, "
                    f"out of the range that training has ({listing(trained)}). Correct it, or add training rows of "
                    "that class."
                )

    def by_label(self, class_weights: Any) -> Any:
        """Class weights by the target's own label names, since the model may number its classes otherwise."""
        if isinstance(class_weights, list):
            if len(class_weights) != len(self.labels):
                raise ValueError(
                    f"--class_weights has {len(class_weights)} numbers for the classes {listing(self.labels)}."
                )
            return dict(zip(self.labels, class_weights))
        if not isinstance(class_weights, dict):
            return class_weights
        names = {label_key(name): name for name in self.labels}
        for label in class_weights:
            if label_key(label) not in names:
                hint = suggestion(label, self.labels)
                raise ValueError(f"--class_weights names {label!r}, not one of {listing(self.labels)}.{hint}")
        return {names[label_key(label)]: weight for label, weight in class_weights.items()}
