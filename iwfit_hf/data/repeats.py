"""Finds rows that are not independent: copies of a text, near copies, and the rows of one ticket or customer."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from datasketch import MinHash
from scipy import sparse, stats

from ..utils.messages import say, warn
from .labels import label_format_of, strata
from .options import LABEL_NAMES, normalize_name, require_column
from .tables import BATCH_ROWS, STANDARD_COLUMNS, arrow_column, text_array

MIN_WORDS_WITHOUT_NAMES = 5  # In a shorter text, a name may be the word that matters.
MIN_WORDS_TO_DIFFER = 12  # So may any word, up to here.
MIN_SIMILARITY = 0.7  # the share of their word triples that two longer texts have in common
_BANDS, _BAND_SIZE = 16, 4  # Texts of that similarity agree in one band of their MinHash 99 times in 100.

# These patterns are in the syntax of RE2, which Arrow runs.
_NAME = r"\p{Lu}[\p{Ll}'’-]+"
_GREETING = r"^\W*(?i:hi|hello|hey|dear|greetings|good (?:morning|afternoon|evening))\b(?:(?: \pL+){0,2} ?[,:!\n])?"
_SIGN_OFF = r"(?i:(?:many )?thanks|thank you|(?:\w+ )?regards|best wishes|best,|cheers|(?:yours )?sincerely|sent from)"
_SIGNATURE = rf"[.,!?\n]\W*{_SIGN_OFF}(?:\W+\w+){{0,4}}\W*$|(?:[.!?\n]| -)\W*{_NAME}(?: {_NAME}){{0,2}}\s*$"
_ADDRESS = r"https?://\S+|[\w.+-]*@[\w.-]+"
_NUMBER = r"(?i:\b(?:ticket|case|ref|reference)[ :#]+)?[\w-]*\p{Nd}[\w-]*(?:[.,:]\p{Nd}+)*"
_NAMES_IN_A_SENTENCE = rf"([\pL,])(?: +{_NAME})+"
_UNSPACED_LETTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_ID_COLUMN_NAME = re.compile(r"([a-z]I[Dd]|(^|[\W_])(?i:id|no|number|key|ticket|thread|customer|user|document))$")


def column_values(split: datasets.Dataset, name: str) -> np.ndarray:
    return arrow_column(split, name).to_numpy()


def text_keys(split: datasets.Dataset) -> np.ndarray:
    """Compute `table_keys` for a split."""
    return np.concatenate([table_keys(batch) for batch in split.with_format("arrow").iter(BATCH_ROWS)])


def table_keys(rows: pa.Table) -> np.ndarray:
    """Compute a 64-bit hash of each row's text, ignoring case and spacing."""
    names = [name for name in ("text", "text_pair") if name in rows.column_names]
    keys = []
    for start in range(0, len(rows), BATCH_ROWS):
        texts = map("\0".join, zip(*(rows[name].slice(start, BATCH_ROWS).to_pylist() for name in names)))
        normalized = np.array([" ".join(text.casefold().split()).encode() for text in texts], dtype=object)
        keys.append(pd.util.hash_array(normalized, categorize=False))
    return np.concatenate(keys)


def _example(split: datasets.Dataset, mask: np.ndarray) -> str:
    row = split[int(mask.argmax())]
    return f"such as row {row['source_row']} of {row['source_file']}, {row['text'][:50]!r}"


def has_key_among(split: datasets.Dataset, keys: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose text has one of the keys."""
    return pd.Series(text_keys(split)).isin(keys).to_numpy()  # `np.isin` overflows on uint64 in NumPy 2.0.0.


def warn_of_overlap(train_keys: np.ndarray, split: datasets.Dataset, name: str, origin: str = "training") -> None:
    shared = has_key_among(split, train_keys)
    if shared.any():
        warn(
            f"{shared.sum():,} {name} texts also appear in {origin}, {_example(split, shared)}. Scores will be "
            "too high; remove them from one side."
        )


def warn_of_conflicting_labels(train: datasets.Dataset) -> None:
    keys = text_keys(train)
    labels = label_format_of(train).hashable(arrow_column(train, "label"))
    conflicting = labels.groupby(keys).transform("nunique").to_numpy() > 1
    if conflicting.any():
        warn(
            f"{len(np.unique(keys[conflicting])):,} training texts have more than one label, "
            f"{_example(train, conflicting)}. All those rows are kept."
        )


def find_clusters(rows: datasets.Dataset, keep_together: str | None = None) -> np.ndarray:
    """Return each row's cluster: a number that it shares with its copies and near copies.

    Rows with one value in the column `keep_together` are in one cluster too. A template that makes up much of the
    data is no cluster, since new texts will follow it as well, and the rows could not be split otherwise.
    """
    keys = text_keys(rows)
    clusters = _near_copies(rows, keys)
    texts = pd.Series(keys).groupby(clusters).transform("nunique").to_numpy()
    is_template = texts > max(len(rows) / 10, 5)
    if clusters.max() < max(10, 2 * len(np.unique(strata(rows)))) - 1:  # Each class is a template or two.
        is_template = texts > 1
    if is_template.any():
        say(
            f"{is_template.sum():,} of {len(rows):,} rows follow a few templates, {_example(rows, is_template)}. "
            "They count as different texts, so a score says how well those templates are known, not other wordings."
        )
    clusters = _connected(len(rows), [_equal_pairs(keys), _equal_pairs(pd.Series(clusters).mask(is_template))])
    return _join_with_column(clusters, _cells(rows, keep_together)) if keep_together else clusters


def _join_with_column(copies: np.ndarray, cells: pd.Series) -> np.ndarray:
    """Join the clusters of copies with those of a column's values.

    A text such as "Thanks!" recurs in many tickets, and could chain them all into one. Then only the texts that few
    tickets have join them, or none.
    """
    too_large = max(len(cells) / 10, 2 * cells.value_counts().max())
    values_with_text = cells.groupby(copies).transform("nunique")
    for most in (np.inf, 2, 1):
        linking = pd.Series(copies).where(values_with_text <= most)
        clusters = _connected(len(cells), [_equal_pairs(cells), _equal_pairs(linking)])
        if np.bincount(clusters).max() <= too_large:
            break
    return clusters


def _equal_pairs(values: np.ndarray | pd.Series) -> np.ndarray:
    """Pair each position with the first that has its value. A missing value equals no other."""
    codes = pd.factorize(values)[0]
    positions = np.flatnonzero(codes >= 0)
    first = positions[np.unique(codes[positions], return_index=True)[1]][codes[positions]]
    return np.stack([positions, first])[:, positions != first]


def _connected(size: int, pairs: list[np.ndarray]) -> np.ndarray:
    """Number the sets of positions that the pairs join, directly or through others."""
    edges = np.concatenate(pairs, axis=1)
    graph = sparse.coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(size, size))
    return sparse.csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def _near_copies(rows: datasets.Dataset, keys: np.ndarray) -> np.ndarray:
    """Cluster the texts whose wording is the same, or for longer texts nearly the same."""
    boilerplate = _boilerplate(rows)
    wordings = keys.copy()  # A text without any word only equals its copies.
    signatures = np.zeros((len(rows), _BANDS * _BAND_SIZE), np.uint32)
    minhash = MinHash(_BANDS * _BAND_SIZE, hashfunc=zlib.crc32)
    start = 0
    for batch in _sentences(rows):
        texts = [" ".join([part for part in parts if part not in boilerplate] or parts) for parts in batch]
        has_words = np.flatnonzero(list(map(bool, texts)))
        wordings[start + has_words] = pd.util.hash_array(np.array(texts, object)[has_words], categorize=False)
        for row, text in enumerate(texts, start):
            words = text.encode().split()
            if len(words) >= MIN_WORDS_TO_DIFFER:
                minhash.clear()
                minhash.update_batch(list(map(b" ".join, zip(words, words[1:], words[2:]))))
                signatures[row] = minhash.hashvalues
        start += len(batch)

    pairs = [_equal_pairs(wordings)]
    longer = np.flatnonzero(signatures.any(axis=1))
    for band in np.split(signatures, _BANDS, axis=1):
        band_keys = pd.util.hash_pandas_object(pd.DataFrame(band[longer]), index=False)
        first, second = candidates = longer[_equal_pairs(band_keys)]
        pairs.append(candidates[:, (signatures[first] == signatures[second]).mean(axis=1) >= MIN_SIMILARITY])
    return _connected(len(rows), pairs)


def _sentences(rows: datasets.Dataset) -> Iterator[list[list[str]]]:
    """Yield batches of texts, each as its sentences in lower case, without greeting, signature, numbers and names."""
    names = [name for name in ("text", "text_pair") if name in rows.column_names]
    for batch in rows.with_format("arrow", columns=names).iter(BATCH_ROWS):
        texts = pc.binary_join_element_wise(*(batch[name].combine_chunks().cast(pa.string()) for name in names), "\n")
        texts = pc.replace_substring_regex(texts, f"{_ADDRESS}|{_NUMBER}", "")
        texts = pc.replace_substring_regex(texts, f"{_GREETING}|{_SIGNATURE}", "")
        texts = pc.replace_substring_regex(texts, _UNSPACED_LETTER, r" \0 ")
        nameless = pc.replace_substring_regex(texts, _NAMES_IN_A_SENTENCE, r"\1")
        has_enough = pc.match_substring_regex(nameless, rf"(?:\pL+\PL+){{{MIN_WORDS_WITHOUT_NAMES - 1}}}\pL")
        texts = pc.utf8_lower(pc.if_else(has_enough, nameless, texts))
        texts = pc.replace_substring_regex(texts, r"[^\pL\pM\p{So}.!?。\n ]+", " ")
        yield [
            [" ".join(words) for part in parts if (words := part.split())]
            for parts in pc.split_pattern_regex(texts, r"[.!?。\n]+").to_pylist()
        ]


def _boilerplate(rows: datasets.Dataset) -> set[str]:
    """Find the sentences that many different texts have, such as a disclaimer, in a sample of the rows."""
    sample = rows.select(range(0, len(rows), max(len(rows) // 2000, 1)))
    texts = {frozenset(parts) for batch in _sentences(sample) for parts in batch}
    counts = Counter(part for parts in texts for part in parts)
    return {part for part, count in counts.items() if count > max(len(texts) / 100, 10)}


def _cells(rows: datasets.Dataset, name: str) -> pd.Series:
    """Return a column as text, with blank cells missing."""
    cells = text_array(arrow_column(rows, name)).to_pandas()
    return cells.mask(cells.str.strip() == "")


def keep_together_column(rows: datasets.Dataset, name: str | None) -> str | None:
    """Return the column that `--keep_together` names. Without a name, guess one as `_label_agreement` describes."""
    if name is not None:
        return None if name.lower() == "none" else require_column(rows.column_names, name, "--keep_together")
    candidates = [
        column
        for column, feature in rows.features.items()
        if column not in STANDARD_COLUMNS
        and not column.startswith("iwfit:")
        and getattr(feature, "dtype", "").startswith(("string", "large_string", "int", "uint", "float"))
        and not any(word in normalize_name(column) for word in LABEL_NAMES)
    ]
    agreements = {column: _label_agreement(rows, column) for column in candidates}
    if not any(agreements.values()):
        return None
    column = max(agreements, key=agreements.__getitem__)
    say(
        f"Rows with the same {column!r} share their label more often than others, so they are kept together "
        "(--keep_together none turns this off)"
    )
    return column


def _label_agreement(rows: datasets.Dataset, name: str) -> float:
    """Count how many rows a column would tell the label of, beyond chance, if its values repeat in small groups.

    It is 0 for any other column. A length or a date also tells the label, but its neighbouring values then tell it
    just as well, so those set the level of chance, unless the column is named like an id.
    """
    frame = pd.DataFrame({"value": _cells(rows, name), "label": strata(rows)}).dropna()
    sizes = frame["value"].value_counts()
    is_id = bool(_ID_COLUMN_NAME.search(name))
    # Larger groups are kinds of rows, such as products or subtopics, which new rows will be of as well.
    are_small = sizes.mean() <= 50 if is_id else sizes.mean() <= 20 and sizes.max() <= max(len(rows) / 20, 5)
    repeats = len(frame) - len(sizes)
    if not are_small or repeats < len(rows) / 20 or len(sizes) < max(10, 2 * frame["label"].nunique()):
        return 0
    numbers = pd.to_numeric(frame["value"], errors="coerce")
    frame["order"] = numbers if numbers.notna().all() else frame["value"]
    frame = frame.sample(frac=1, random_state=0).sort_values(["order", "value"], kind="stable")
    same_value = (frame["value"] == frame["value"].shift()).to_numpy()
    same_label = (frame["label"] == frame["label"].shift()).to_numpy()
    chance = (frame["label"].value_counts(normalize=True) ** 2).sum()
    margin = (1 - chance) / 5
    if not is_id:
        chance = max(chance, same_label[~same_value].mean())
    agreeing = same_label[same_value].sum()
    is_clear = agreeing / repeats - chance > margin and stats.binom.sf(agreeing - 1, repeats, chance) < 1e-4
    return agreeing - chance * repeats if is_clear else 0
