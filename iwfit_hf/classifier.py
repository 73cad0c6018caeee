"""`TextClassifier`: the job of `iwfit train` as a scikit-learn estimator."""

import io
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_consistent_length, check_is_fitted
from transformers import logging

from .data.labels import MULTI_LABEL, SINGLE_LABEL
from .data.spelling import label_finder, name_classes
from .evaluation.problems import ClassificationProblem
from .finetuning.config import is_word_model
from .jobs import backbones, results
from .jobs.flags import InferenceSettings, TransferSettings
from .jobs.folder import is_finished
from .jobs.parsing import hidden_bar, parse_values
from .jobs.predict import Predictor
from .jobs.transfer import TransferJob
from .report.writing import report_table
from .utils.files import read_versioned, versioned_json, weight_files
from .utils.messages import InputError, listing, say
from .utils.tensors import preserved_random_state

FORMAT_VERSION = 1
CLASSES_FILE = "_iwfit/classifier.json"  # the labels in the types that `fit` got


class TextClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier for texts. `fit` runs the job of `iwfit train`, and gives the same model.

    The arguments are that command's flags. One that is None has the command's default.

    Args:
        model_name_or_path: A Hub id, a folder, `"lstm"` or `"cnn"`. By default a small pre-trained encoder.
        rule: How the rows are weighted.
        class_weights: `"balanced"`, or a mapping from labels to weights.
        folds: The number of folds that score the model, or 0 to hold rows out. By default 5 for under 1,000 rows.
        num_train_epochs: The length of training.
        learning_rate: The peak learning rate.
        per_device_train_batch_size: The number of rows in a batch.
        max_seq_length: Texts are cut to this many tokens.
        seed: The seed of training.
        output_dir: A new folder for the job. By default nothing stays on disk.
        flags: Any other flags, by name, such as `{"weight_decay": 0.1}`.
        verbose: Whether `fit` shows a progress bar and a summary.

    Attributes:
        classes_: The labels, sorted. They are the columns of `predict_proba`.
        results_: The job's scores on rows that it held out, as in `all_results.json`.

    Example:
        ```python
        model = TextClassifier().fit(frame.text, frame.label)
        model.predict_proba(new.text)
        model.report_table()  # has frame's index
        ```
    """

    def __init__(
        self,
        model_name_or_path: str | None = None,
        *,
        rule: str | None = None,
        class_weights: str | Mapping[Any, float] | None = None,
        folds: int | None = None,
        num_train_epochs: float | None = None,
        learning_rate: float | None = None,
        per_device_train_batch_size: int | None = None,
        max_seq_length: int | None = None,
        seed: int | None = None,
        output_dir: str | None = None,
        flags: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        self.model_name_or_path = model_name_or_path
        self.rule = rule
        self.class_weights = class_weights
        self.folds = folds
        self.num_train_epochs = num_train_epochs
        self.learning_rate = learning_rate
        self.per_device_train_batch_size = per_device_train_batch_size
        self.max_seq_length = max_seq_length
        self.seed = seed
        self.output_dir = output_dir
        self.flags = flags
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        tags.classifier_tags.multi_label = True
        return tags

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Train a new model, and score it on rows that it has not seen.

        Args:
            X: The texts.
            y: A label for each text. For multi-label rows, a list of labels each, or a matrix of 0 and 1. A row whose
                label is missing is left out.
            sample_weight: A fixed weight for each row.
            groups: A value for each row, such as its ticket. Rows with one value stay in one split or fold.
        """
        texts = _as_texts(X)
        classes, labels, form = _read_labels(y)
        check_consistent_length(texts, labels, sample_weight, groups)
        rows = pd.DataFrame({"id": range(len(texts)), "text": texts, "label": labels})
        flags = self._flags() | {"text_column": "text", "label_column": "label"}
        flags["problem_type"] = SINGLE_LABEL if form == "labels" else MULTI_LABEL
        if sample_weight is not None:
            rows["weight"] = np.asarray(sample_weight, float)
            flags["weight_column"] = "weight"
        if groups is not None:
            rows["group"] = pd.factorize(np.asarray(groups))[0]
            flags["keep_together"] = "group"

        with tempfile.TemporaryDirectory() as scratch, _leaving_no_trace():
            flags["target"] = Path(scratch, "rows.parquet")
            rows.to_parquet(flags["target"])
            folder = Path(flags.setdefault("output_dir", Path(scratch, "model")))
            TransferJob(parse_values(TransferSettings, flags)).run()
            content = {"classes": classes.tolist(), "dtype": str(classes.dtype), "form": form}
            (folder / CLASSES_FILE).write_text(versioned_json(content, FORMAT_VERSION), encoding="utf-8")
            self._load(folder, trust_remote_code=bool(flags.get("trust_remote_code")))
        self._index = X.index if isinstance(X, pd.Series | pd.DataFrame) else pd.RangeIndex(len(texts))
        if self.verbose:
            word_model = is_word_model(self._predictor.model.config)
            scores = results.score_lines(self.results_, self._problem)
            say("\n".join([*scores, *results.diagnosis(self.results_, len(self.classes_), word_model)]))
        return self

    def _flags(self) -> dict[str, Any]:
        flags = self.get_params(deep=False)
        flags["disable_tqdm"] = not flags.pop("verbose")
        more = flags.pop("flags") or {}
        if isinstance(self.class_weights, Mapping):
            flags["class_weights"] = [f"{label}={weight}" for label, weight in self.class_weights.items()]
        return {name: value for name, value in flags.items() if value is not None} | dict(more)

    def _load(self, folder: Path, trust_remote_code: bool) -> None:
        """Take the model from a job's folder, and keep that folder's other files for `save_pretrained`."""
        config = backbones.load_classifier_config(str(folder), trust_remote_code)
        predictor = Predictor.load(str(folder), config, InferenceSettings(trust_remote_code=trust_remote_code))
        if not isinstance(predictor.problem, ClassificationProblem):
            raise InputError(
                f"{folder} predicts scores, and no classes. Use iwfit predict, or transformers' pipeline."
            )
        names = list(predictor.problem.output_names)
        stored: dict[str, Any] = {"classes": [], "dtype": "object", "form": predictor.problem.label_form}
        if (folder / CLASSES_FILE).exists():
            stored = read_versioned(folder / CLASSES_FILE, FORMAT_VERSION)
        find = label_finder(names)
        outputs = [names.index(str(find(str(label)))) for label in stored["classes"]]
        others = [output for output in range(len(names)) if output not in outputs]  # as those of a starting model

        self._predictor = predictor
        self._problem = predictor.problem
        self._form = stored["form"]
        self._outputs = np.array(outputs + others)  # the model's output for each of `classes_`
        classes = stored["classes"] + [names[output] for output in others]
        self.classes_ = np.array(classes, object if others else stored["dtype"])
        self.results_ = results.read_results(folder) if is_finished(folder) else {}
        files = [*folder.glob("*"), *folder.glob("_iwfit/*")]
        weights = weight_files(folder)
        self._files = {
            path.relative_to(folder): path.read_bytes() for path in files if path.is_file() and path not in weights
        }
        self._index = None

    def _logits(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self._predictor.logits(_as_texts(X))

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return calibrated probabilities, with a row for each text and a column for each of `classes_`."""
        logits = self._logits(X)
        return self._problem.probabilities(logits.astype(float))[:, self._outputs]

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return each text's label, or its labels, in the form that `fit` got.

        A rare class has a threshold of its own, so it may be predicted where another class is more probable.
        """
        logits = self._logits(X)
        is_predicted = self._problem.indicators(self._problem.decode_logits(logits))[:, self._outputs]
        if self._form == "matrix":
            return is_predicted.astype(int)
        if self._form == "lists":
            return np.fromiter((self.classes_[row].tolist() for row in is_predicted), object)
        return self.classes_[is_predicted.argmax(1)]

    def score(self, X: ArrayLike, y: Iterable, sample_weight: Sequence[float] | None = None) -> float:
        """Return the accuracy. A multi-label row counts as right if its whole set of labels is."""
        check_is_fitted(self)
        if self._form != "lists":
            return super().score(X, y, sample_weight)
        is_right = [set(true) == set(predicted) for true, predicted in zip(y, self.predict(X), strict=True)]
        return float(np.average(is_right, weights=sample_weight))

    def report_table(self) -> pd.DataFrame:
        """Return the report's table, with a row for each text that `fit` got, under the same index.

        Sort it by `error_rank` to see the labels that are most likely wrong first.
        """
        check_is_fitted(self)
        with tempfile.TemporaryDirectory() as folder:
            self._write_files(Path(folder))
            table = report_table(folder)
        if self._form == "labels":
            names = np.array(self._problem.output_names)[self._outputs]
            for column in table.columns.intersection(
                ["label", "label_as_trained", "preferred_label", "prediction", "suggestion"]
            ):
                table[column] = table[column].map(dict(zip(names, self.classes_.tolist())))
        if self._index is None:  # after `from_pretrained`
            return table
        table = table.drop(columns=["source_file", "source_row"]).set_index("id")
        return table.reindex(range(len(self._index))).set_axis(self._index)

    def _write_files(self, folder: Path) -> None:
        (folder / "_iwfit").mkdir(parents=True, exist_ok=True)
        for name, content in self._files.items():
            (folder / name).write_bytes(content)

    def save_pretrained(self, folder: str | os.PathLike) -> None:
        """Write the folder that `iwfit train` would have, for `pipeline` and the commands. `_iwfit/` has the texts.

        Args:
            folder: A new or empty folder, or one that this method has written.
        """
        check_is_fitted(self)
        folder = Path(folder)
        if any(folder.glob("*")) and not (folder / CLASSES_FILE).exists():
            raise InputError(f"{folder} holds other files, which could be overwritten. Choose a new folder.")
        with _leaving_no_trace():
            self._predictor.model.save_pretrained(folder)
        self._write_files(folder)

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike, trust_remote_code: bool = False) -> Self:
        """Open a folder of `save_pretrained` or of `iwfit train`. A later `fit` starts from that model.

        Args:
            folder: The folder, or a Hub id.
            trust_remote_code: Whether the model may run its own code.
        """
        classifier = cls(str(folder), flags={"trust_remote_code": True} if trust_remote_code else None)
        with _leaving_no_trace():
            classifier._load(Path(folder), trust_remote_code)
        return classifier


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Hide a job's console and transformers' own for a while, and restore the seeds that the job sets."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(hidden_bar)
    device = (torch.accelerator.is_available() and torch.accelerator.current_accelerator()) or torch.device("cpu")
    try:
        with preserved_random_state(device), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(level)


def _as_texts(X: ArrayLike) -> list[str]:
    texts = np.asarray(X, dtype=object)
    if texts.ndim == 2 and texts.shape[1] == 1:
        texts = texts[:, 0]
    if texts.ndim != 1:
        raise InputError(f"The texts have the shape {texts.shape}. Pass a list, an array or one column of strings.")
    texts = np.where(pd.isna(texts), "", texts)
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"The texts must be strings, and one is {text!r}. Pass the column that has the texts.")
    return list(map(str, texts))


def _read_labels(y: Any) -> tuple[np.ndarray, list, str]:
    """Return the classes, each row's label or labels as text, and the form of `y`: "labels", "lists" or "matrix"."""
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None. Pass a label for each text.")
    if getattr(y, "ndim", 1) == 2 and y.shape[1] > 1 and type_of_target(y) == "multilabel-indicator":
        matrix = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
        if not matrix.any(0).all():
            raise InputError(f"No row has the label in column {matrix.any(0).argmin()} of y. Drop that column.")
        return np.arange(matrix.shape[1]), [list(map(str, np.flatnonzero(row))) for row in matrix], "matrix"
    if getattr(y, "ndim", 1) == 2 and y.shape[1] == 1:
        y = np.asarray(y)[:, 0]
    rows = list(np.asarray(y) if isinstance(y, pd.DataFrame) else y)
    if any(isinstance(row, list | tuple | set | np.ndarray) for row in rows):
        lists = [list(row) if pd.api.types.is_list_like(row) else [row] for row in rows]
        lists = [[label for label in row if not pd.isna(label)] for row in lists]
        classes = _classes([label for row in lists for label in row])
        return classes, [list(map(str, row)) for row in lists], "lists"
    classes = _classes([label for label in rows if not pd.isna(label)])
    return classes, [None if pd.isna(label) else str(label) for label in rows], "labels"


def _classes(labels: Sequence) -> np.ndarray:
    """Return the sorted classes, after checking that a job will tell them apart."""
    if len({isinstance(label, str) for label in labels}) > 1:
        raise InputError("Some labels are strings and some are not. Convert them all to one type.")
    classes = np.unique(labels)
    if classes.dtype.kind == "U":
        classes = classes.astype(object)
    if type_of_target(classes) == "continuous":
        raise InputError(
            "The labels are continuous scores, and TextClassifier predicts classes. For scores, run "
            "`iwfit train --target FILE --problem_type regression`."
        )
    try:
        json.dumps(classes.tolist())
    except TypeError:
        raise InputError(f"Labels must be strings, numbers or booleans, not {type(labels[0]).__name__}.") from None
    names = name_classes(Counter(map(str, classes)))
    uses = Counter(names.values())
    unclear = [repr(label) for label in classes.tolist() if uses[names.get(str(label), "")] != 1]
    if unclear:
        raise InputError(
            f"The labels {listing(unclear)} differ only in case or spacing, or stand for a missing label. Spell each "
            "class in one way, and use None for a missing label."
        )
    return classes
