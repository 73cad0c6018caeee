"""What a user could do instead of a job: TF-IDF of word and character n-grams, and a linear model."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_union

from .problems import LabelCounts, Problem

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
