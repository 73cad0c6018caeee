"""What a user could do instead of a job: TF-IDF of word and character n-grams, and a linear model."""

import warnings
from collections.abc import Sequence

import datasets
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_union
from sklearn.svm import LinearSVC

from ..data.problems import MULTI_LABEL, REGRESSION
from ..data.repeats import column_values
from ..jobs.target import Target
from .problems import PROBLEMS

# These bound the time and the memory. The training sample ends at whichever of the first two limits comes first.
MAX_ROWS = 20_000
MAX_CHARACTERS = 4_000_000
MAX_CHARACTERS_PER_TEXT = 4_000
MAX_FEATURES = 50_000  # for words, and again for characters


def _texts(split: datasets.Dataset) -> list[str]:
    columns = [split[name][:] for name in ("text", "text_pair") if name in split.column_names]
    return [" ".join((part or "")[:MAX_CHARACTERS_PER_TEXT] for part in parts) for parts in zip(*columns)]


def _training_sample(target: Target, seed: int) -> datasets.Dataset:
    train = target.splits["train"]
    rows = np.random.default_rng(seed).permutation(len(train))
    if target.weighting.weight_column:  # a weight of 0 leaves a row out
        rows = rows[column_values(train, "weight")[rows] > 0]
    rows = rows[:MAX_ROWS]
    characters = np.cumsum([len(text) for text in _texts(train.select(rows))])
    return train.select(rows[characters <= MAX_CHARACTERS])


def predict(train_texts: Sequence[str], labels: np.ndarray, test_texts: Sequence[str], problem: str) -> np.ndarray:
    """Fit the baseline, and return a prediction for each test text in the form that `labels` has."""
    if (labels == labels[0]).all():
        return np.repeat(labels[:1], len(test_texts), axis=0)
    vectorizer = make_union(
        TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2), sublinear_tf=True, max_features=MAX_FEATURES),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=MAX_FEATURES),
    )
    model = Ridge() if problem == REGRESSION else LinearSVC(random_state=0)
    if problem == MULTI_LABEL:
        model = OneVsRestClassifier(model)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "Label .* is present in all|The number of unique classes")
        model.fit(vectorizer.fit_transform(train_texts), labels)
    return model.predict(vectorizer.transform(test_texts))


def baseline_results(target: Target, seed: int) -> dict[str, float]:
    """Return the baseline's score on the job's test rows, and the number of rows that it learnt from."""
    problem = PROBLEMS[target.problem](target.labels)
    class_ids = range(len(target.labels))
    train = _training_sample(target, seed)
    test = target.splits["test"]
    true = problem.references(test["label"][:], class_ids)
    predicted = predict(_texts(train), problem.references(train["label"][:], class_ids), _texts(test), target.problem)
    score = problem.compute_metric(problem.main_metric, true, predicted.reshape(true.shape))
    return {f"baseline_{problem.main_metric}": score, "baseline_train_samples": len(train)}
