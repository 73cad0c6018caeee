"""Cut balanced samples and year splits for `iwfit compare --preset paper` from your own copies of the data.

python examples/cut_reviews.py yelp_academic_dataset_review.json amazon_review_full_csv/train.csv reviews
"""

import argparse
from pathlib import Path

import pandas as pd

# Three times the paper's sizes, so that its three data samples differ.
SOURCE = {"train": 300_000, "validation": 2_000}
TARGET = {"train": 30_000, "validation": 2_000, "test": 10_000}
SIZES = {"amazon": SOURCE, "yelp-2015": SOURCE, "yelp-2016": TARGET, "yelp-2017": TARGET}


def read_yelp(path: str) -> pd.DataFrame:
    """The Yelp Open Dataset's reviews: JSON Lines with text, stars and date."""
    parts = []
    for chunk in pd.read_json(path, lines=True, chunksize=100_000, dtype={"text": str}, encoding="utf-8-sig"):
        names = "yelp-" + pd.to_datetime(chunk.date).dt.year.astype(str)
        rows = pd.DataFrame({"name": names, "text": chunk.text, "label": chunk.stars.astype(int)})
        parts.append(rows[names.isin(SIZES)])
    return pd.concat(parts)


def read_amazon(path: str) -> pd.DataFrame:
    """Amazon Review Full (Zhang, Zhao and LeCun 2015): stars, title and text, without a header."""
    rows = pd.read_csv(path, names=["label", "title", "text"], usecols=["label", "text"], keep_default_na=False)
    return rows.assign(name="amazon", text=rows.text.str.replace(r"\n", "\n"))


def cut(rows: pd.DataFrame, folder: Path, scale: float) -> None:
    rows = rows[rows.text.str.strip() != ""].drop_duplicates("text").sample(frac=1, random_state=0)
    for name, sizes in SIZES.items():
        own = rows[rows.name == name]
        place, start = own.groupby("label").cumcount(), 0
        rarest = own.label.value_counts().reindex(range(1, 6), fill_value=0).min()
        (folder / name).mkdir(parents=True)
        for split, size in reversed(sizes.items()):  # training rows last, so that they take any shortfall
            end = min(start + round(size * scale / 5), rarest)
            if end == start:
                raise SystemExit(f"{name} has only {rarest} reviews of its rarest class. Check the file, or --scale.")
            own.loc[place.between(start, end - 1), ["text", "label"]].to_parquet(
                folder / name / f"{split}.parquet", index=False
            )
            print(f"{name}/{split}: {5 * (end - start):,} rows")
            start = end


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("yelp")
    parser.add_argument("amazon")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    given = parser.parse_args()
    if given.folder.exists():
        parser.error(f"{given.folder} exists. Name a new folder.")
    cut(pd.concat([read_yelp(given.yelp), read_amazon(given.amazon)], ignore_index=True), given.folder, given.scale)
