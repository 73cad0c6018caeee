"""What a user could do instead of a job: TF-IDF of word and character n-grams, and a linear model."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import datasets
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_union

from ..data.repeats import column_values
from .problems import LabelCounts, Problem, dataset_problem

BASELINE = "n-grams with a linear model"

# These bound the time and the memory. The training sample ends at whichever of the first two limits comes first.
MAX_ROWS = 20_000
MAX_CHARACTERS = 4_000_000
MAX_CHARACTERS_PER_TEXT = 4_000
MAX_FEATURES = 50_000  # for words, and again for characters
MAX_WEIGHTS = 16_000_000  # features times classes, of 8 bytes each
CHUNK_ROWS = 1_000  # are predicted at a time


def predict(
    problem: Problem, train_texts: Sequence[str], true: np.ndarray, test_texts: Iterable[str], counts: LabelCounts
) -> np.ndarray:
    """Fit the baseline to the references `true`, and return a prediction for each test text in their form."""
    test_texts = iter(test_texts)
    if (true == true[0]).all():
        return np.repeat(true[:1], sum(1 for _ in test_texts), axis=0)
    options = {"sublinear_tf": True, "max_features": min(MAX_FEATURES, MAX_WEIGHTS // (2 * len(problem.output_names)))}
    vectorizer = make_union(
        TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2), **options),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **options),
    )
    model = problem.linear_model(counts)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "Label .* is present in all|The number of unique classes")
        model.fit(vectorizer.fit_transform(train_texts), true)
    chunks = iter(lambda: list(islice(test_texts, CHUNK_ROWS)), [])
    return np.concatenate([model.predict(vectorizer.transform(chunk)) for chunk in chunks])


def _texts(split: datasets.Dataset) -> Iterator[str]:
    names = [name for name in ("text", "text_pair") if name in split.column_names]
    for batch in split.select_columns(names).iter(1000):
        for parts in zip(*(batch[name] for name in names)):
            yield " ".join((part or "")[:MAX_CHARACTERS_PER_TEXT] for part in parts)


def _training_sample(train: datasets.Dataset, seed: int, weighted: bool) -> datasets.Dataset:
    rows = np.random.default_rng(seed).permutation(len(train))
    if weighted:
        rows = rows[column_values(train, "weight")[rows] > 0]
    rows = rows[:MAX_ROWS]
    characters = np.cumsum([len(text) for text in _texts(train.select(rows))])
    return train.select(rows[characters <= MAX_CHARACTERS])


def baseline_results(
    counts: LabelCounts, pairs: Sequence[tuple[datasets.Dataset, datasets.Dataset]], seed: int, weighted: bool = False
) -> dict[str, float]:
    """Score the baseline on pairs of training and test rows: one pair, or one for each fold.

    If the rows are `weighted`, those whose `weight` is 0 are left out of training.
    """
    problem = dataset_problem(pairs[0][0])
    class_ids = range(len(problem.output_names))
    true, predicted, sizes = [], [], []
    for train, test in pairs:
        train = _training_sample(train, seed, weighted)
        references = problem.references(train["label"][:], class_ids)
        predicted.append(predict(problem, list(_texts(train)), references, _texts(test), counts))
        true.append(problem.references(test["label"][:], class_ids))
        sizes.append(len(train))
    scores = problem.compute_metrics(np.concatenate(true), np.concatenate(predicted))
    results = {f"baseline_{name}": scores[name] for name in problem.compared_metrics}
    return results | {"baseline_train_samples": round(np.mean(sizes))}
