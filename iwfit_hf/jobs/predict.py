"""`iwfit predict`: writes each row of a file with its predicted label and probabilities."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from accelerate import PartialState
from accelerate.utils import send_to_device
from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedModel

from ..data.columns import fill_columns_from, find_text_columns, has_text, read_texts, resolve_column
from ..data.formats.files import unpacked_name
from ..data.options import ReadOptions, unique_name
from ..data.sources import read_source
from ..data.tables import SourceTable, stack
from ..data.writing import SUFFIXES, iter_rows, write_table
from ..evaluation.calibration import review_threshold
from ..evaluation.problems import ClassificationProblem, Problem, problem_for
from ..models.tokenizer import warn_of_unknown_tokens
from ..utils.messages import InputError, listing, say
from . import backbones
from .encoding import PaddingCollator, tokenize_texts
from .settings import CheckedSettings, flag

CHUNK_ROWS = 10_000  # are tokenized and sorted by length at a time


@dataclass(frozen=True)
class InferenceSettings(CheckedSettings):
    """The flags that `iwfit predict` and `iwfit evaluate` share."""

    batch_size: int = flag("64 by default", 64)
    max_seq_length: int | None = flag("by default the length used in training")
    trust_remote_code: bool = flag("let a Hub model run its own code", False)


@dataclass(frozen=True)
class PredictionSettings(InferenceSettings):
    output: str | None = flag(f"a new {listing(SUFFIXES)} file; by default NAME.predictions.csv")
    target_accuracy: float | None = flag("such as 0.95: adds needs_review, so that the other rows are that accurate")


@torch.no_grad()
def predict_logits(
    model: PreTrainedModel, rows: list[dict], collator: PaddingCollator, batch_size: int, progress: tqdm | None = None
) -> np.ndarray:
    """Return the logits of tokenized rows, in their order. Rows of similar length share a batch."""
    logits = torch.empty(len(rows), model.config.num_labels)
    for indices in torch.tensor([len(row["input_ids"]) for row in rows]).argsort().split(batch_size):
        batch = send_to_device(collator([rows[index] for index in indices]), model.device)
        logits[indices] = model(**batch).logits.float().cpu()
        if progress is not None:
            progress.update(len(indices))
    return logits.numpy()


class Predictor:
    """A trained model with its tokenizer."""

    def __init__(self, name: str, config: PreTrainedConfig, settings: InferenceSettings) -> None:
        self.name = name
        self.batch_size = settings.batch_size
        self.tokenizer = backbones.load_tokenizer(name, config, settings.max_seq_length, settings.trust_remote_code)
        self.model = backbones.load_classifier(name, self.tokenizer, settings.trust_remote_code)
        self.model.to(PartialState().device)

    def logits(self, columns: list[pa.ChunkedArray], origin: str) -> np.ndarray:
        """Return the logits for a column of texts, or for two columns of pairs. Warnings call them by `origin`."""
        warn_of_unknown_tokens(self.tokenizer, (text.as_py() or "" for text in columns[0]), origin)
        logits = np.empty((len(columns[0]), self.model.config.num_labels), np.float32)
        collator = PaddingCollator.for_model(self.model, self.tokenizer)
        with tqdm(total=len(logits), unit="row", leave=False, disable=None) as progress:
            for start in range(0, len(logits), CHUNK_ROWS):
                texts = [column.slice(start, CHUNK_ROWS).fill_null("").to_pylist() for column in columns]
                rows = tokenize_texts(self.tokenizer, *texts)
                logits[start:][: len(rows)] = predict_logits(self.model, rows, collator, self.batch_size, progress)
        if not np.isfinite(logits).all():
            raise InputError(f"{self.name} gives outputs that are not finite. Retrain it at a lower learning rate.")
        return logits


def _text_columns(table: SourceTable, options: ReadOptions, config: PreTrainedConfig) -> list[pa.ChunkedArray]:
    """Read the table's texts, and any second texts. By default they are in the columns that training used."""
    trained = getattr(config, "iwfit_columns", {})
    as_trained = ReadOptions(trained.get("text"), text_pair_column=trained.get("text_pair"))
    options = fill_columns_from(table, options, as_trained)
    if trained.get("text_pair") and not options.text_pair_column:
        raise InputError(f"The model was trained on pairs. Name {table.file}'s second text with --text_pair_column.")
    names = [find_text_columns(table, options)]
    if options.text_pair_column:
        names.append([resolve_column(table, options.text_pair_column, "--text_pair_column")])
    say(f"{table.file}: text from {listing(repr(name) for part in names for name in part)}")
    return [read_texts(table, part) for part in names]


def _added_columns(
    table: SourceTable, logits: np.ndarray, blank: np.ndarray, problem: Problem, threshold: float | None, several: bool
) -> pa.Table:
    """Return the columns to add to a table. Its `blank` rows have no text, and `several` tables name their file."""
    added = {name: pa.array(values, mask=blank) for name, values in problem.prediction_columns(logits).items()}
    if several:
        added["source_file"] = pa.repeat(table.file, len(blank))
    added["source_row"] = pa.array(table.numbers)
    if isinstance(problem, ClassificationProblem):
        confidence = problem.confidence(logits)
        added["confidence"] = pa.array(confidence, mask=blank)
        if threshold is not None:
            added["needs_review"] = pa.array((confidence < threshold) | blank)
    existing = set(table.data.column_names)
    names = [unique_name(name, existing | added.keys()) if name in existing else name for name in added]
    return pa.table(list(added.values()), names)


def _write(parts: list[tuple[SourceTable, pa.Table]], output: Path) -> None:
    """Write each table beside its added columns. JSON rows go back as the objects that they were read from."""
    tables = [
        pa.table(table.data.columns + added.columns, table.data.column_names + added.column_names)
        for table, added in parts
    ]
    objects = (
        row | prediction
        for table, added in parts
        for row, prediction in zip(table.objects or iter_rows(table.data), iter_rows(added))
    )
    write_table(stack(tables), output, objects)
    say(f"Wrote {sum(map(len, tables)):,} rows to {output}")


def _check_target_accuracy(target: float, model: str, config: PreTrainedConfig) -> None:
    if not 0 < target < 1:
        raise InputError(f"--target_accuracy {target:g} must be between 0 and 1. For 95%, write 0.95.")
    if not isinstance(problem_for(config), ClassificationProblem):
        raise InputError(f"{model} predicts scores, which have no accuracy. Leave out --target_accuracy.")
    if not hasattr(config, "iwfit_temperature"):
        raise InputError(
            f"--target_accuracy needs calibrated probabilities, and {model} has none. Train it further on labelled "
            "rows, which calibrates it: iwfit train --model_name_or_path MODEL --target FILE."
        )


def _review_threshold(confidence: np.ndarray, target_accuracy: float) -> float:
    threshold = review_threshold(confidence, target_accuracy)
    sure = confidence[confidence >= threshold]
    if len(sure):
        say(
            f"{len(confidence) - len(sure):,} of {len(confidence):,} rows need review: those with a confidence below "
            f"{threshold:.3f}. The rest should be about {sure.mean():.0%} accurate, if like the validation rows."
        )
    else:
        say(f"No row has a confidence of {target_accuracy:g}, so all of them need review.")
    return threshold


def predict(model: str, file: str, settings: PredictionSettings, options: ReadOptions) -> None:
    """Write every row of the file, followed by the model's predictions, to a new file."""
    output = Path(settings.output or f"{unpacked_name(Path(file)).stem}.predictions.csv")
    if output.suffix not in SUFFIXES or not output.parent.is_dir():
        raise InputError(f"--output {output} must end in one of {listing(SUFFIXES)}, in a folder that exists.")
    if output.exists():
        raise InputError(f"{output} exists already. Remove it, or choose another --output.")
    config = backbones.load_classifier_config(model, settings.trust_remote_code)
    if settings.target_accuracy is not None:
        _check_target_accuracy(settings.target_accuracy, model, config)
    options = replace(options, verbatim=True)
    tables = [table for split in read_source(file, options).values() for table in split]
    texts = [_text_columns(table, options, config) for table in tables]
    predictor = Predictor(model, config, settings)

    scored = []
    for table, columns in zip(tables, texts):
        blank = ~has_text(columns[0])
        if blank.any():
            where = listing(table.numbers[blank], max_items=5)
            say(f"{table.file}: {blank.sum():,} rows have no text, and get no label (rows {where})")
        scored.append((table, predictor.logits(columns, table.file), blank))

    problem = problem_for(config)
    threshold = None
    if settings.target_accuracy is not None and isinstance(problem, ClassificationProblem):
        with_text = np.concatenate([logits[~blank] for _, logits, blank in scored])
        threshold = _review_threshold(problem.confidence(with_text), settings.target_accuracy)
    parts = [
        (table, _added_columns(table, logits, blank, problem, threshold, several=len(tables) > 1))
        for table, logits, blank in scored
    ]
    _write(parts, output)
