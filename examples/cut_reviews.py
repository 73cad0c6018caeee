"""Cut balanced samples and year splits for `iwfit compare --preset paper` from your own copies of the data.

python examples/cut_reviews.py yelp_academic_dataset_review.json amazon_review_full_csv/train.csv reviews
"""

import argparse
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd

# Three times the paper's sizes, so that its three data samples differ.
SOURCE = {"train": 300_000, "validation": 2_000}
TARGET = {"train": 30_000, "validation": 2_000, "test": 10_000}
SIZES = {"amazon": SOURCE, "yelp-2015": SOURCE, "yelp-2016": TARGET, "yelp-2017": TARGET}


def stars(column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce")
    if len(wrong := column[~numbers.isin(range(1, 6))]):
        raise ValueError(f"row {wrong.index[0] + 1} has {str(wrong.iloc[0])[:40]!r} in place of 1 to 5 stars")
    return numbers.astype(int)


def read_yelp(path: Path) -> pd.DataFrame:
    """the Yelp Open Dataset's reviews: JSON Lines with text, stars and date"""
    parts = []
    with pd.read_json(path, lines=True, chunksize=100_000, dtype={"text": str}, encoding="utf-8-sig") as chunks:
        for chunk in chunks:
            if missing := [key for key in ("text", "stars", "date") if key not in chunk]:
                raise ValueError(f"its rows have no {missing[0]}")
            years = pd.to_datetime(chunk.date, errors="coerce", format="mixed").dt.strftime("%Y")
            if len(wrong := chunk.date[years.isna()]):
                raise ValueError(f"row {wrong.index[0] + 1} has no year in its date, {wrong.iloc[0]}")
            rows = pd.DataFrame({"name": "yelp-" + years, "text": chunk.text.fillna(""), "label": stars(chunk.stars)})
            parts.append(rows[rows.name.isin(SIZES)])
    return pd.concat(parts)


def read_amazon(path: Path) -> pd.DataFrame:
    """Amazon Review Full (Zhang, Zhao and LeCun 2015): comma-separated stars, title and text"""
    rows = pd.read_csv(path, header=None, dtype=str, keep_default_na=False)
    if rows.shape[1] != 3:
        raise ValueError(f"it should have 3 columns, and has {rows.shape[1]}")
    if re.search("class|label|rating|score|star", rows.iloc[0, 0], re.IGNORECASE):  # some copies have a header
        rows = rows[1:]
    rows = rows[(rows != "").any(axis=1)]
    return pd.DataFrame({"name": "amazon", "text": rows[2].str.replace(r"\n", "\n"), "label": stars(rows[0])})


def read(reader: Callable[[Path], pd.DataFrame], path: Path) -> pd.DataFrame:
    try:
        return reader(path)
    except ValueError as error:
        raise SystemExit(
            f"Cannot read {path}: {str(error).strip()}.\nIt must be {reader.__doc__}, in UTF-8."
        ) from None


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
    parser.add_argument("yelp", type=Path, help=read_yelp.__doc__)
    parser.add_argument("amazon", type=Path, help=read_amazon.__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    given = parser.parse_args(argv)
    if given.folder.exists():
        parser.error(f"{given.folder} exists. Name a new folder.")
    if absent := [path for path in (given.yelp, given.amazon) if not path.is_file()]:
        parser.error(f"{absent[0]} is not a file. Unpack the download, and name its file of reviews.")
    if given.scale <= 0:
        parser.error("--scale must be above 0.")
    rows = pd.concat([read(read_yelp, given.yelp), read(read_amazon, given.amazon)], ignore_index=True)
    for name, part in dict(cut(rows, given.scale)).items():  # all are cut before any is written
        path = given.folder / f"{name}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        part.to_parquet(path, index=False)
        print(f"{name}: {len(part):,} rows")


if __name__ == "__main__":
    main()
