"""`iwfit predict`: writes each row of a file with its predicted label and probabilities."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from accelerate import PartialState
from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..data.columns import fill_columns_from, find_text_columns, has_text, read_texts, resolve_column
from ..data.files import unpacked_name
from ..data.options import ReadOptions, unique_name
from ..data.sources import read_source
from ..data.tables import SUFFIXES, SourceTable, iter_rows, stack, write_table
from ..evaluation.passes import predict_with_model
from ..evaluation.problems import Problem, problem_for
from ..models.tokenizer import warn_of_unknown_tokens
from ..utils.messages import InputError, listing, say
from . import backbones
from .encoding import PaddingCollator, count_cut_texts, tokenize_texts
from .flags import InferenceSettings, PredictionSettings

CHUNK_ROWS = 10_000  # are tokenized and sorted by length at a time
CHUNK_CELLS = 1_000_000  # rows times classes, that are held before they are written


class Predictor:
    """A trained model with its tokenizer. `problem` turns its logits into labels and probabilities."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch_size: int = 64) -> None:
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.batch_size = batch_size
        self.problem = problem_for(model.config)
        self._collator = PaddingCollator.for_model(model, tokenizer)
        self._num_read = 0
        self._num_cut = 0

    @classmethod
    def load(cls, name: str, config: PreTrainedConfig, settings: InferenceSettings) -> "Predictor":
        """Load a folder or a Hub model, whose config has been read, onto the best device."""
        tokenizer = backbones.load_tokenizer(name, config, settings.max_seq_length, settings.trust_remote_code)
        model = backbones.load_classifier(name, tokenizer, settings.trust_remote_code)
        return cls(model.to(PartialState().device), tokenizer, settings.batch_size)

    def logits(self, texts: list[str], pairs: list[str] | None = None, *, progress: tqdm | None = None) -> np.ndarray:
        """Return the logits for texts, or for pairs of texts."""
        logits = np.empty((len(texts), self.model.config.num_labels), np.float32)
        for start in range(0, len(texts), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            columns = [column[chunk] for column in (texts, pairs) if column is not None]
            rows = tokenize_texts(self.tokenizer, *columns)
            self._num_read += len(rows)
            self._num_cut += count_cut_texts(self.tokenizer, *columns)
            logits[chunk] = predict_with_model(self.model, rows, self._collator, self.batch_size, progress)
        if not np.isfinite(logits).all():
            name = self.model.name_or_path or "The model"
            raise InputError(f"{name} gives outputs that are not finite. Retrain it at a lower learning rate.")
        return logits

    def say_cuts(self) -> None:
        """Say how many of the texts so far were longer than the model reads, if any were."""
        if self._num_cut:
            say(
                f"{self._num_cut:,} of {self._num_read:,} texts ({self._num_cut / self._num_read:.0%}) are longer "
                f"than the {self.tokenizer.model_max_length:,} tokens that the model reads, and were cut."
            )


def progress_bar(rows: int) -> tqdm:
    return tqdm(total=rows, unit="row", leave=False, disable=None)  # with None, only a terminal shows it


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


def _review_threshold(target: float | None, model: str, problem: Problem) -> float | None:
    """Check `--target_accuracy`, and return the confidence below which a row needs review."""
    if target is None:
        return None
    if not 0 < target < 1:
        raise InputError(f"--target_accuracy {target:g} must be between 0 and 1. For 95%, write 0.95.")
    if not problem.has_classes:
        raise InputError(f"{model} predicts scores, which have no accuracy. Leave out --target_accuracy.")
    if problem.calibration.temperature is None:
        raise InputError(
            f"--target_accuracy needs calibrated probabilities, and {model} has none. Train it further on labelled "
            "rows, which calibrates it: iwfit train --model_name_or_path MODEL --target FILE."
        )
    return problem.calibration.review_threshold(target)


class _Labeller:
    """Labels a file's tables a chunk at a time, so that the logits of all rows are never held at once."""

    def __init__(self, tables: list[SourceTable], predictor: Predictor, threshold: float | None) -> None:
        self.tables = tables
        self.predictor = predictor
        self.threshold = threshold
        self.cells = stack([table.data for table in tables])  # which gives all tables the same columns
        self.num_to_review = 0

    def _added_columns(
        self, table: SourceTable, rows: slice, texts: list[pa.ChunkedArray], progress: tqdm
    ) -> pa.Table:
        blank = ~has_text(texts[0])
        logits = self.predictor.logits(*(column.fill_null("").to_pylist() for column in texts), progress=progress)
        problem = self.predictor.problem
        added = {name: pa.array(values, mask=blank) for name, values in problem.prediction_columns(logits).items()}
        if "predicted_label" in added:
            added["predicted_label"] = added["predicted_label"].cast(pa.string())  # also if every row is blank
        if len(self.tables) > 1:
            added["source_file"] = pa.repeat(table.file, len(blank))
        added["source_row"] = pa.array(table.numbers[rows], pa.int64())
        for name, values in problem.confidence_columns(logits, self.threshold).items():
            added[name] = pa.array(values, mask=blank)
        if "needs_review" in added:
            added["needs_review"] = added["needs_review"].fill_null(True)
            self.num_to_review += added["needs_review"].true_count
        existing = set(self.cells.column_names)
        names = [unique_name(name, existing | added.keys()) if name in existing else name for name in added]
        return pa.table(list(added.values()), names)

    def _chunks(self, texts: list[list[pa.ChunkedArray]]) -> Iterator[tuple[SourceTable, slice, pa.Table]]:
        """Yield each chunk's table, its rows within that table, and the columns to add."""
        size = min(CHUNK_ROWS, max(CHUNK_CELLS // len(self.predictor.problem.output_names), self.predictor.batch_size))
        with progress_bar(len(self.cells)) as progress:
            for table, columns in zip(self.tables, texts):
                for start in range(0, max(len(table.data), 1), size):
                    rows = slice(start, start + size)
                    yield table, rows, self._added_columns(table, rows, [column[rows] for column in columns], progress)

    def labelled_tables(self, texts: list[list[pa.ChunkedArray]]) -> Iterator[pa.Table]:
        done = 0
        for _, _, added in self._chunks(texts):
            cells = self.cells.slice(done, len(added))
            done += len(added)
            yield pa.table(cells.columns + added.columns, cells.column_names + added.column_names)

    def labelled_objects(self, texts: list[list[pa.ChunkedArray]]) -> Iterator[dict]:
        """Yield the rows for JSON Lines. JSON rows go back as the objects that they were read from."""
        for table, rows, added in self._chunks(texts):
            objects = table.objects[rows] if table.objects else iter_rows(table.data[rows])
            yield from (row | prediction for row, prediction in zip(objects, iter_rows(added)))


def _say_blank_rows(table: SourceTable, texts: pa.ChunkedArray) -> None:
    blank = ~has_text(texts)
    if blank.any():
        where = listing(table.numbers[blank], max_items=5)
        say(f"{table.file}: {blank.sum():,} rows have no text, and get no label (rows {where})")


def _say_review(marked: int, rows: int, threshold: float, target_accuracy: float) -> None:
    if np.isinf(threshold):
        say(f"No share of the model's held-out rows was {target_accuracy * 100:g}% accurate, so all rows need review.")
    else:
        say(
            f"{marked:,} of {rows:,} rows need review: those with a confidence below {threshold:.3f}. The rest should "
            f"be at least {target_accuracy * 100:g}% accurate, if they are like the model's held-out rows."
        )


def predict(model: str, file: str, settings: PredictionSettings, options: ReadOptions) -> None:
    """Write every row of the file, followed by the model's predictions, to a new file."""
    output = Path(settings.output or f"{unpacked_name(Path(file)).stem}.predictions.csv")
    if output.suffix not in SUFFIXES or not output.parent.is_dir():
        raise InputError(f"--output {output} must end in one of {listing(SUFFIXES)}, in a folder that exists.")
    if output.exists():
        raise InputError(f"{output} exists already. Remove it, or choose another --output.")
    config = backbones.load_classifier_config(model, settings.trust_remote_code)
    threshold = _review_threshold(settings.target_accuracy, model, problem_for(config))
    options = replace(options, verbatim=True)
    tables = [table for split in read_source(file, options).values() for table in split]
    texts = [_text_columns(table, options, config) for table in tables]
    predictor = Predictor.load(model, config, settings)
    for table, columns in zip(tables, texts):
        _say_blank_rows(table, columns[0])
        warn_of_unknown_tokens(predictor.tokenizer, (text.as_py() or "" for text in columns[0]), table.file)

    labeller = _Labeller(tables, predictor, threshold)
    write_table(labeller.labelled_tables(texts), output, labeller.labelled_objects(texts))  # It reads one of the two.
    predictor.say_cuts()
    if threshold is not None and settings.target_accuracy is not None:
        _say_review(labeller.num_to_review, len(labeller.cells), threshold, settings.target_accuracy)
    say(f"Wrote {len(labeller.cells):,} rows to {output}")
