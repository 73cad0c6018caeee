"""Cuts out missing splits, at random or by date, and draws samples."""

import warnings
from contextlib import suppress

import datasets
import numpy as np
import pandas as pd

from ..messages import listing, say, suggestion
from .names import plain_name
from .problems import strata
from .repeats import column_values, text_keys, warn_of_overlap

SHARE, MOST = 0.1, 10_000


def _stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order in which every prefix has about the classes' overall shares."""
    shuffled = rng.permutation(len(labels))
    groups = pd.Series(labels[shuffled]).groupby(labels[shuffled])
    depth = (groups.cumcount() + 0.5) / groups.transform("size")
    return shuffled[depth.to_numpy().argsort(kind="stable")]


def sample(split: datasets.Dataset, size: int | None, seed: int) -> datasets.Dataset:
    if size is None or size >= len(split):
        return split
    return split.select(np.sort(_stratified_order(strata(split), np.random.default_rng(seed))[:size]))


def complete_splits(splits: datasets.DatasetDict, wanted: list[str], seed: int) -> datasets.DatasetDict:
    """Take each missing split from `train`: stratified, with all the copies of a text on one side."""
    missing = [name for name in wanted if name not in splits]
    if not missing:
        return splits
    train = splits["train"]
    _, firsts, group, sizes = np.unique(text_keys(train), return_index=True, return_inverse=True, return_counts=True)
    labels = strata(train)[firsts]
    order = _stratified_order(labels, np.random.default_rng(seed))
    size = min(max(round(SHARE * len(train)), 1), MOST)
    # Training keeps a text of every class, and any text so common that it would fill a split.
    order = order[pd.Series(labels[order]).duplicated(keep="last").to_numpy() & (sizes[order] <= size)]
    part = np.full(len(firsts), len(missing))
    part[order] = np.minimum((sizes[order].cumsum() - 1) // size, len(missing))
    result = datasets.DatasetDict(splits)
    for number, name in enumerate([*missing, "train"]):
        rows = np.flatnonzero(part[group] == number)
        if not len(rows):
            raise ValueError(
                f"{len(train)} rows of {len(set(labels))} classes are too few to cut out a {name} split. Add rows."
            )
        result[name] = train.select(rows)
    cut = listing(f"{len(result[name]):,} {name}" for name in missing)
    say(f"Cut {cut} rows out of the training rows, stratified, with seed {seed}")
    return result


def _dates(values: pd.Series, name: str, date_format: str | None) -> pd.Series:
    text = values.astype(str).str.strip()
    if date_format is None and text.str.fullmatch(r"\d{9,10}|\d{12,13}").all():  # Unix time
        return pd.to_datetime(text.astype("int64"), unit="ms" if len(text.iloc[0]) > 10 else "s", utc=True)
    with warnings.catch_warnings(action="ignore"):
        guesses = {pd.tseries.api.guess_datetime_format(str(text.iloc[0]), dayfirst=first) for first in (False, True)}
    readings = {}
    for form in [date_format] if date_format else ["ISO8601", *sorted(filter(None, guesses))]:
        with suppress(ValueError):
            dates = pd.to_datetime(text, format=form, utc=True)
            if dates.notna().all():
                readings[form] = dates
    first = next(iter(readings.values()), None)
    if first is None:
        raise ValueError(
            f'The column "{name}" has a date missing, or is not in one format (it starts with {text.iloc[0]!r}). Fill '
            "the gaps, or pass --date_format, such as %d/%m/%Y."
        )
    if "ISO8601" not in readings and not all(dates.equals(first) for dates in readings.values()):
        raise ValueError(f'The dates in "{name}" could be {" or ".join(readings)}. Choose with --date_format.')
    return first


def split_by_date(
    splits: datasets.DatasetDict, name: str, date_format: str | None, starts: dict[str, str | None]
) -> datasets.DatasetDict:
    """Take each missing split from the latest rows: those from its start date on, or else about a tenth."""
    train = splits["train"]
    found = next((own for own in train.column_names if plain_name(own) == plain_name(name)), None)
    if found is None:
        hint = suggestion(name, train.column_names)
        raise ValueError(f'--date_column "{name}" is not among the columns: {listing(train.column_names)}.{hint}')
    if all(split in splits for split in starts):
        raise ValueError("The data has its own validation and test splits. Leave --date_column out, or give one file.")
    dates = _dates(pd.Series(column_values(train, found)), found, date_format)
    result = datasets.DatasetDict(splits)
    cut = [split for split in ("test", "validation") if split not in splits]
    for split in cut:
        latest = dates.nlargest(min(max(round(SHARE * len(train)), 1), MOST)).min()
        try:
            start = pd.to_datetime(starts[split], format="ISO8601", utc=True) if starts[split] else latest
        except ValueError:
            raise ValueError(f"--{split}_from {starts[split]} is no date. Write it as 2024-12-31.") from None
        later = dates >= start
        if later.all() or not later.any():
            raise ValueError(
                f"A {split} split from {start.date()} leaves one side empty: the rows left run from "
                f"{dates.min().date()} to {dates.max().date()}. Set --{split}_from between them."
            )
        result[split], dates = train.select(dates.index[later]), dates[~later]
        say(f"{split}: the {later.sum():,} rows from {start.date()} on")
    result["train"] = train.select(dates.index)
    keys = text_keys(result["train"])
    for split in cut:
        warn_of_overlap(keys, result[split], split)
    return result
