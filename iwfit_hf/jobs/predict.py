"""`iwfit predict`: writes each row of a file with its predicted label and probabilities."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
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
from .encoding import PaddingCollator, count_cut_texts, say_cuts, tokenize_texts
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
        self.num_cut = 0  # of the texts so far, which were longer than the model reads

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
            self.num_cut += count_cut_texts(self.tokenizer, *columns)
            logits[chunk] = predict_with_model(self.model, rows, self._collator, self.batch_size, progress)
        if not np.isfinite(logits).all():
            name = self.model.name_or_path or "The model"
            raise InputError(f"{name} gives outputs that are not finite. Retrain it at a lower learning rate.")
        return logits


def progress_bar(rows: int) -> tqdm:
    return tqdm(total=rows, unit="row", leave=False, disable=None)  # with None, only a terminal shows it


def trained_columns(config: PreTrainedConfig) -> ReadOptions:
    """Return the names of the columns that the model was trained on."""
    columns = getattr(config, "iwfit_columns", {})
    return ReadOptions(columns.get("text"), columns.get("label"), columns.get("text_pair"))


def _text_columns(table: SourceTable, options: ReadOptions, config: PreTrainedConfig) -> list[pa.ChunkedArray]:
    """Read the table's texts, and any second texts. By default they are in the columns that training used."""
    as_trained = replace(trained_columns(config), label_column=None)
    options = fill_columns_from(table, options, as_trained)
    if as_trained.text_pair_column and not options.text_pair_column:
        raise InputError(f"The model was trained on pairs. Name {table.file}'s second text with --text_pair_column.")
    names = [find_text_columns(table, options)]
    if options.text_pair_column:
        names.append([resolve_column(table, options.text_pair_column, "--text_pair_column")])
    say(f"{table.file}: text from {listing(repr(name) for part in names for name in part)}")
    columns = [read_texts(table, part) for part in names]
    blank = ~has_text(columns[0])
    if blank.any():
        where = listing(table.numbers[blank], max_items=5)
        say(f"{table.file}: {blank.sum():,} rows have no text, and get no label (rows {where})")
    return columns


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


def _predicted_columns(
    problem: Problem, logits: np.ndarray, blank: np.ndarray, origin: dict[str, pa.Array], threshold: float | None
) -> dict[str, pa.Array]:
    """Return the columns to add to some rows, of which the `blank` ones have no text."""
    added = {name: pa.array(values, mask=blank) for name, values in problem.prediction_columns(logits).items()}
    if "predicted_label" in added:
        added["predicted_label"] = added["predicted_label"].cast(pa.string())  # also if every row is blank
    added |= origin
    for name, values in problem.confidence_columns(logits, threshold).items():
        added[name] = pa.array(values, mask=blank)
    if "needs_review" in added:
        added["needs_review"] = added["needs_review"].fill_null(True)
    return added


def _write_predictions(
    tables: list[SourceTable],
    texts: list[list[pa.ChunkedArray]],
    predictor: Predictor,
    threshold: float | None,
    output: Path,
) -> int:
    """Label and write the rows a chunk at a time, so that all logits are never held. Return how many need review."""
    cells = stack([table.data for table in tables])  # which gives all tables the same columns
    existing = set(cells.column_names)
    size = min(CHUNK_ROWS, max(CHUNK_CELLS // len(predictor.problem.output_names), predictor.batch_size))
    marked = []

    def chunks(progress: tqdm) -> Iterator[pa.Table]:
        """Yield the columns to add."""
        for table, columns in zip(tables, texts):
            for start in range(0, max(len(table.data), 1), size):
                chunk = [column.slice(start, size) for column in columns]
                logits = predictor.logits(*(column.fill_null("").to_pylist() for column in chunk), progress=progress)
                origin = {"source_file": pa.repeat(table.file, len(logits))} if len(tables) > 1 else {}
                origin["source_row"] = pa.array(table.numbers[start : start + size], pa.int64())
                added = _predicted_columns(predictor.problem, logits, ~has_text(chunk[0]), origin, threshold)
                marked.append(0 if threshold is None else added["needs_review"].true_count)
                names = [unique_name(name, existing | added.keys()) if name in existing else name for name in added]
                yield pa.table(list(added.values()), names)

    def beside_cells(chunks: Iterator[pa.Table]) -> Iterator[pa.Table]:
        done = 0
        for added in chunks:
            yield pa.table(
                cells.slice(done, len(added)).columns + added.columns, cells.column_names + added.column_names
            )
            done += len(added)

    with progress_bar(len(cells)) as progress:
        if output.suffix == ".jsonl":  # JSON rows go back as the objects that they were read from.
            rows = chain.from_iterable(table.objects or iter_rows(table.data) for table in tables)
            predictions = chain.from_iterable(map(iter_rows, chunks(progress)))
            write_table([], output, (row | added for row, added in zip(rows, predictions)))
        else:
            write_table(beside_cells(chunks(progress)), output)
    return sum(marked)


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
        warn_of_unknown_tokens(predictor.tokenizer, (text.as_py() or "" for text in columns[0]), table.file)

    marked = _write_predictions(tables, texts, predictor, threshold, output)
    rows = sum(len(table.data) for table in tables)
    say_cuts(predictor.tokenizer, predictor.num_cut, rows)
    if threshold == np.inf:
        say("No share of the model's held-out rows reached the target accuracy, so all rows need review.")
    elif threshold is not None:
        say(
            f"{marked:,} of {rows:,} rows need review: those with a confidence below {threshold:.3f}. The rest should "
            "reach the target accuracy, if they are like the model's held-out rows."
        )
    say(f"Wrote {rows:,} rows to {output}")
