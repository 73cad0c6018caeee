"""Cuts out missing splits, at random or by date, and draws folds and samples."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import datasets
import numpy as np
import pandas as pd

from ..utils.messages import InputError, listing, say
from .labels import strata
from .options import require_column
from .repeats import column_values, find_clusters, keep_together_column, text_keys
from .tables import as_dataset, stack

CLUSTER = "iwfit:cluster"  # the column with each row's cluster, as `find_clusters` numbers them
FOLD = "iwfit:fold"  # the column with each row's fold
NO_FOLD = -1  # for a row that is always trained on, and never scored
HELD_OUT_SHARE = 0.1
MAX_HELD_OUT_ROWS = 10_000


def join_splits(splits: Mapping[str, datasets.Dataset], columns: list[str] | None = None) -> datasets.Dataset:
    """Return the rows of all the splits, with those of the `columns` that they have."""
    tables = []
    for rows in splits.values():
        names = [name for name in columns or rows.column_names if name in rows.column_names]
        tables.append(rows.with_format("arrow", columns=names)[:])
    return as_dataset(stack(tables), splits["train"].features["label"])


def with_column(rows: datasets.Dataset, name: str, values: np.ndarray) -> datasets.Dataset:
    """Add or replace a column. `Dataset.add_column` would hash the rows for a fingerprint."""
    table = rows.with_format("arrow")[:]
    table = table.select([column for column in table.column_names if column != name])
    return as_dataset(table.append_column(name, [values]), rows.features["label"])


def with_clusters(splits: Mapping[str, datasets.Dataset], keep_together: str | None) -> datasets.DatasetDict:
    """Give every split the column `CLUSTER`, whose numbers they share. `keep_together` is the flag's value."""
    column = keep_together_column(splits["train"], keep_together)
    names = ["text", "text_pair", "label", "source_file", "source_row"]
    clusters = find_clusters(
        join_splits(splits, [*names, column] if column and column not in names else names), column
    )
    parts = np.split(clusters, np.cumsum([len(rows) for rows in splits.values()]))
    return datasets.DatasetDict({name: with_column(splits[name], CLUSTER, part) for name, part in zip(splits, parts)})


def _held_out_size(rows: int) -> int:
    return min(max(round(HELD_OUT_SHARE * rows), 1), MAX_HELD_OUT_ROWS)


def _cluster_strata(row_strata: np.ndarray, cluster_of_row: np.ndarray) -> np.ndarray:
    """Return each cluster's stratum, which is the rarest among its rows."""
    rarest_first = np.bincount(row_strata)[row_strata].argsort(kind="stable")
    return row_strata[rarest_first[np.unique(cluster_of_row[rarest_first], return_index=True)[1]]]


@dataclass(frozen=True)
class Splitter:
    """Draws stratified samples and splits at random."""

    seed: int

    def class_starts(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a start from 0 to 1 for each class. With one for all, the classes of one size would come at once."""
        starts = np.zeros(len(sizes))
        # Steps of the golden ratio cover the interval evenly, also among the classes of one size.
        starts[np.lexsort([rng.random(len(sizes)), sizes])] = (rng.random() + 0.618 * np.arange(len(sizes))) % 1
        return starts

    def clusters_and_strata(
        self, rows: datasets.Dataset, clusters: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return find_clusters(rows) if clusters is None else clusters, strata(rows)

    def _stratified_order(self, classes: np.ndarray) -> np.ndarray:
        """Return a random order over which each class is spread evenly, so every prefix has about their shares."""
        rng = np.random.default_rng(self.seed)
        shuffled = rng.permutation(len(classes))
        _, classes, sizes = np.unique(classes[shuffled], return_inverse=True, return_counts=True)
        places = pd.Series(classes).groupby(classes).cumcount().to_numpy() + self.class_starts(sizes, rng)[classes]
        return shuffled[(places / sizes[classes]).argsort(kind="stable")]

    def sample(self, split: datasets.Dataset, size: int | None) -> datasets.Dataset:
        """Draw a sample, in the rows' order. A size of None keeps every row."""
        if size is None or size >= len(split):
            return split
        return split.select(np.sort(self._stratified_order(strata(split))[:size]))

    def complete(
        self,
        splits: datasets.DatasetDict,
        required: list[str],
        earlier: Mapping[str, np.ndarray] | None = None,
        clusters: np.ndarray | None = None,
    ) -> datasets.DatasetDict:
        """Cut each missing split out of `train`: stratified, and with each cluster whole in one split.

        `clusters` are those of the training rows, by default their near copies. `earlier` has the `text_keys` of an
        earlier job's splits. Those texts stay in their split with their clusters. Of several splits the last holds.
        """
        missing = [name for name in required if name not in splits]
        if not missing:
            return splits
        train = splits["train"]
        keys = text_keys(train)
        clusters, row_strata = self.clusters_and_strata(train, clusters)
        _, cluster_of_row, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
        order = self._stratified_order(_cluster_strata(row_strata, cluster_of_row))
        names = [*missing, "train"]
        split_of_cluster = np.full(len(sizes), names.index("train"))
        for name, earlier_keys in (earlier or {}).items():
            known = cluster_of_row[pd.Series(keys).isin(earlier_keys).to_numpy()]
            split_of_cluster[known] = names.index(name if name in names else "train")
            order = order[~np.isin(order, known)]
        size = max(_held_out_size(sizes[order].sum()), int(np.median(sizes)))
        # Training keeps a cluster of every class, and any cluster so large that it would be more than a split.
        places = np.full(len(sizes), -1)
        places[order] = np.arange(len(order))
        last_places = pd.Series(places[cluster_of_row]).groupby(row_strata).max()
        order = order[~np.isin(places[order], last_places) & (sizes[order] <= size)]
        split_of_cluster[order] = np.minimum((sizes[order].cumsum() - 1) // size, names.index("train"))
        result = datasets.DatasetDict(splits)
        for index, name in enumerate(names):
            rows = np.flatnonzero(split_of_cluster[cluster_of_row] == index)
            if not len(rows):
                raise InputError(
                    f"{_describe(row_strata, sizes)} are too few to cut out a {name} split, which can have none that "
                    "the starting model was trained on. Add rows."
                )
            result[name] = train.select(rows)
        held_out = listing(f"{len(result[name]):,} {name}" for name in missing)
        say(f"Held out {held_out} rows from those, stratified, with seed {self.seed}")
        return result


def assign_folds(rows: datasets.Dataset, clusters: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return each row's fold, from 0 to `count` - 1: stratified, and with each cluster whole in one fold.

    Each class's clusters go, largest first, to the fold that has the fewest rows of that class, and then of all.
    scikit-learn's `StratifiedGroupKFold` is similar, but weighs every class for every cluster, and refuses data in
    which each class has fewer rows than there are folds.
    """
    _, cluster_of_row, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    row_strata = strata(rows)
    if len(sizes) < count:
        raise InputError(f"{_describe(row_strata, sizes)} are too few for {count} folds. Add rows, or lower --folds.")
    classes = _cluster_strata(row_strata, cluster_of_row)
    class_rows = np.zeros((classes.max() + 1, count), int)
    all_rows = np.zeros(count, int)
    folds = np.zeros(len(sizes), int)
    for cluster in np.lexsort([np.random.default_rng(seed).random(len(sizes)), classes, -sizes]):
        folds[cluster] = fold = np.lexsort([all_rows, class_rows[classes[cluster]]])[0]
        class_rows[classes[cluster], fold] += sizes[cluster]
        all_rows[fold] += sizes[cluster]
    return folds[cluster_of_row]


def _describe(row_strata: np.ndarray, cluster_sizes: np.ndarray) -> str:
    rows = f"{len(row_strata):,} rows of {len(set(row_strata)):,} classes"
    if len(cluster_sizes) == len(row_strata):
        return rows
    return f"{rows}, in {len(cluster_sizes):,} clusters of copies or of one --keep_together value,"


def _parse_dates(values: pd.Series, name: str, date_format: str | None) -> pd.Series:
    """Parse a column of dates, and refuse it if day and month could be read both ways."""
    text = values.astype(str).str.strip()
    if date_format is None and text.str.fullmatch(r"\d{9,10}|\d{12,13}").all():  # Unix time
        return pd.to_datetime(text.astype("int64"), unit="ms" if len(text.iloc[0]) > 10 else "s", utc=True)
    with warnings.catch_warnings(action="ignore"):
        guesses = {pd.tseries.api.guess_datetime_format(str(text.iloc[0]), dayfirst=first) for first in (False, True)}
    formats = [date_format] if date_format else ["ISO8601", *sorted(filter(None, guesses))]
    try:
        parsed = {form: pd.to_datetime(text, format=form, errors="coerce", utc=True) for form in formats}
    except ValueError as error:
        raise InputError(f"--date_format {date_format} is invalid ({error}). Write it like %d/%m/%Y.") from None
    complete = [form for form, dates in parsed.items() if dates.notna().all()]
    if not complete:
        raise InputError(
            f'The column "{name}" has a date missing, or is not in one format (it starts with {text.iloc[0]!r}). Fill '
            "the gaps, or pass --date_format, such as %d/%m/%Y."
        )
    if complete[0] != "ISO8601" and not parsed[complete[0]].equals(parsed[complete[-1]]):
        raise InputError(f'The dates in "{name}" could be {" or ".join(complete)}. Choose with --date_format.')
    return parsed[complete[0]]


def split_by_date(
    splits: datasets.DatasetDict, name: str, date_format: str | None, starts: dict[str, str | None]
) -> datasets.DatasetDict:
    """Take each missing split from the latest rows: those from its start date on, or else about a tenth."""
    train = splits["train"]
    column = require_column(train.column_names, name, "--date_column")
    if all(split in splits for split in starts):
        raise InputError("The data has its own validation and test splits. Leave --date_column out, or give one file.")
    dates = _parse_dates(pd.Series(column_values(train, column)), column, date_format)
    result = datasets.DatasetDict(splits)
    missing = [split for split in ("test", "validation") if split not in splits]
    for split in missing:
        latest = dates.nlargest(_held_out_size(len(train))).min()
        try:
            start = pd.to_datetime(starts[split], format="ISO8601", utc=True) if starts[split] else latest
        except ValueError:
            raise InputError(f"--{split}_from {starts[split]} is no date. Write it as 2024-12-31.") from None
        later = dates >= start
        if later.all() or not later.any():
            raise InputError(
                f"A {split} split from {start.date()} leaves one side empty: the rows left run from "
                f"{dates.min().date()} to {dates.max().date()}. Set --{split}_from between them."
            )
        result[split] = train.select(dates.index[later])
        dates = dates[~later]
        say(f"{split}: the {later.sum():,} rows from {start.date()} on")
    result["train"] = train.select(dates.index)
    return result
