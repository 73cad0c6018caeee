"""Cut balanced samples and year splits for `iwfit compare --preset paper` from your own copies of the data.

python examples/cut_reviews.py yelp_academic_dataset_review.json amazon_review_full_csv/train.csv reviews
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd

from iwfit_hf.data.options import ReadOptions
from iwfit_hf.data.sources import read_source

# Three times the paper's sizes, so that its three data samples differ.
SOURCE = {"train": 300_000, "validation": 2_000}
TARGET = {"train": 30_000, "validation": 2_000, "test": 10_000}
SIZES = {"amazon": SOURCE, "yelp-2015": SOURCE, "yelp-2016": TARGET, "yelp-2017": TARGET}


def stars(column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce")
    if len(wrong := column[~numbers.isin(range(1, 6))]):
        raise ValueError(f"row {wrong.index[0]} has {str(wrong.iloc[0])[:40]!r} in place of 1 to 5 stars")
    return numbers.astype(int)


def yelp(rows: pd.DataFrame) -> pd.DataFrame:
    """the Yelp Open Dataset's reviews, with text, stars and date"""
    rows = rows.rename(columns=str.lower)
    if missing := [key for key in ("text", "stars", "date") if key not in rows]:
        raise ValueError(f"its rows have no {missing[0]}")
    form = (
        {"format": "mixed"} if rows.date.dtype.kind not in "if" else {"unit": "ms" if rows.date.max() > 1e11 else "s"}
    )
    years = pd.to_datetime(rows.date, errors="coerce", **form).dt.strftime("%Y")
    if len(wrong := rows.date[years.isna()]):
        raise ValueError(f"row {wrong.index[0]} has no year in its date, {wrong.iloc[0]}")
    rows = pd.DataFrame({"name": "yelp-" + years, "text": rows.text, "label": stars(rows.stars)})
    return rows[rows.name.isin(SIZES)]


def amazon(rows: pd.DataFrame) -> pd.DataFrame:
    """Amazon Review Full (Zhang, Zhao and LeCun 2015): stars, title and text"""
    if rows.shape[1] != 3:
        raise ValueError(f"it should have 3 columns, and has {rows.shape[1]}")
    texts = rows.iloc[:, 2].str.replace(r"\n", "\n")
    return pd.DataFrame({"name": "amazon", "text": texts, "label": stars(rows.iloc[:, 0])})


def read(reviews: Callable[[pd.DataFrame], pd.DataFrame], path: Path) -> pd.DataFrame:
    try:
        [table] = read_source(path, ReadOptions())["train"]
        return reviews(table.data.to_pandas().set_axis(table.numbers)).dropna(subset="text")
    except ValueError as error:
        raise SystemExit(f"{path}: {str(error).rstrip('.')}.\nIt must be {reviews.__doc__}.") from None


def cut(rows: pd.DataFrame, scale: float) -> Iterator[tuple[str, pd.DataFrame]]:
    rows = rows[rows.text.str.strip() != ""].drop_duplicates("text").sample(frac=1, random_state=0)
    for name, sizes in SIZES.items():
        own = rows[rows.name == name]
        place, start = own.groupby("label").cumcount(), 0
        rarest = own.label.value_counts().reindex(range(1, 6), fill_value=0).min()
        for split, size in reversed(sizes.items()):  # training rows last, so that they take any shortfall
            end = min(start + max(round(size * scale / 5), 1), rarest)
            if end == start:
                raise SystemExit(f"{name} has only {rarest} reviews of its rarest class. Check the file, or --scale.")
            yield f"{name}/{split}", own.loc[place.between(start, end - 1), ["text", "label"]]
            start = end


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("yelp", type=Path, help=yelp.__doc__)
    parser.add_argument("amazon", type=Path, help=amazon.__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    given = parser.parse_args(argv)
    if given.folder.exists():
        parser.error(f"{given.folder} exists. Name a new folder.")
    if absent := [path for path in (given.yelp, given.amazon) if not path.is_file()]:
        parser.error(f"{absent[0]} is not a file. Unpack the download, and name its file of reviews.")
    if given.scale <= 0:
        parser.error("--scale must be above 0.")
    rows = pd.concat([read(yelp, given.yelp), read(amazon, given.amazon)], ignore_index=True)
    for name, part in dict(cut(rows, given.scale)).items():  # all are cut before any is written
        path = given.folder / f"{name}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        part.to_parquet(path, index=False)
        print(f"{name}: {len(part):,} rows")


if __name__ == "__main__":
    main()
