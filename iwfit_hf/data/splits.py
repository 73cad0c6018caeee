"""Cuts out missing splits, at random or by date, and draws samples."""

import warnings
from collections.abc import Mapping

import datasets
import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ..utils.messages import InputError, listing, say
from .labels import REGRESSION, SINGLE_LABEL, dataset_problem_type
from .options import require_column
from .repeats import column_values, text_keys

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT_ROWS = 10_000


def _strata(split: datasets.Dataset) -> np.ndarray:
    """Return each row's stratum: its class, its rarest label, or the quintile of its score."""
    labels = split.with_format("arrow", columns=["label"])[:]["label"]
    if dataset_problem_type(split) == SINGLE_LABEL:
        return labels.to_numpy()
    if dataset_problem_type(split) == REGRESSION:
        return np.ceil(5 * pd.Series(labels.to_numpy()).rank(pct=True)).to_numpy(int)
    ids = pc.list_flatten(labels).to_numpy()
    rarity = np.bincount(ids).argsort(kind="stable").argsort()
    rarest = np.full(len(labels), len(rarity))
    np.minimum.at(rarest, pc.list_parent_indices(labels).to_numpy(), rarity[ids])
    return rarest


def _stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random order in which every prefix has about the classes' overall shares."""
    shuffled = rng.permutation(len(labels))
    groups = pd.Series(labels[shuffled]).groupby(labels[shuffled])
    depth = (groups.cumcount() + 0.5) / groups.transform("size")
    return shuffled[depth.to_numpy().argsort(kind="stable")]


def sample(split: datasets.Dataset, size: int | None, seed: int) -> datasets.Dataset:
    """Draw a stratified sample, in the rows' order. A size of None keeps every row."""
    if size is None or size >= len(split):
        return split
    return split.select(np.sort(_stratified_order(_strata(split), np.random.default_rng(seed))[:size]))


def _held_out_size(rows: int) -> int:
    return min(max(round(HELD_OUT_SHARE * rows), 1), MAX_HELD_OUT_ROWS)


def complete_splits(
    splits: datasets.DatasetDict, required: list[str], seed: int, earlier: Mapping[str, np.ndarray] | None = None
) -> datasets.DatasetDict:
    """Cut each missing split out of `train`: stratified, with all the copies of a text in the same split.

    `earlier` has the `text_keys` of an earlier job's splits. Those texts stay in their split.
    """
    missing = [name for name in required if name not in splits]
    if not missing:
        return splits
    train = splits["train"]
    # From here on, the unit is a distinct text.
    keys, first_rows, text_of_row, copies = np.unique(
        text_keys(train), return_index=True, return_inverse=True, return_counts=True
    )
    strata = _strata(train)[first_rows]
    order = _stratified_order(strata, np.random.default_rng(seed))
    names = [*missing, "train"]
    split_of_text = np.full(len(keys), names.index("train"))
    for name, earlier_keys in (earlier or {}).items():
        is_earlier = pd.Series(keys).isin(earlier_keys).to_numpy()
        split_of_text[is_earlier] = names.index(name if name in names else "train")
        order = order[~is_earlier[order]]
    size = _held_out_size(copies[order].sum())
    # Training keeps a text of every class, and any text so common that it would fill a split.
    order = order[pd.Series(strata[order]).duplicated(keep="last").to_numpy() & (copies[order] <= size)]
    split_of_text[order] = np.minimum((copies[order].cumsum() - 1) // size, names.index("train"))
    result = datasets.DatasetDict(splits)
    for index, name in enumerate(names):
        rows = np.flatnonzero(split_of_text[text_of_row] == index)
        if not len(rows):
            raise InputError(
                f"{len(train)} rows of {len(set(strata))} classes are too few to cut out a {name} split, which can "
                "have none that the starting model was trained on. Add rows."
            )
        result[name] = train.select(rows)
    sizes = listing(f"{len(result[name]):,} {name}" for name in missing)
    say(f"Held out {sizes} rows from those, stratified, with seed {seed}")
    return result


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
