"""`iwfit predict`: each row of a file with its label and probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from accelerate import PartialState
from tqdm.auto import tqdm

from ..data.columns import adopt_columns, find_text_columns, has_text, named_column, read_texts
from ..data.files import unpacked_name
from ..data.names import unique_name
from ..data.options import ReadOptions
from ..data.problems import SCORES, SEVERAL, model_problem
from ..data.sources import read_source
from ..data.tables import Table, stack
from ..data.writing import SUFFIXES, rows_of, write_table
from ..messages import listing, say
from ..models.tokenizer import warn_of_unknown_tokens
from . import backbones
from .encoding import Padder, token_rows

SORTED_TOGETHER = 10_000


@dataclass(frozen=True)
class PredictionSettings:
    model: str
    file: str
    output: str | None = None
    batch_size: int = 64
    max_seq_length: int | None = None
    trust_remote_code: bool = False


@torch.inference_mode()
def logits_of(model: Any, tokenizer: Any, columns: list[pa.ChunkedArray], batch_size: int) -> torch.Tensor:
    """Rows of like length share a batch, and come back in their own order."""
    logits, pad = torch.empty(len(columns[0]), model.config.num_labels), Padder.of(model, tokenizer)
    with tqdm(total=len(logits), unit="row", leave=False, disable=None) as progress:
        for start in range(0, len(logits), SORTED_TOGETHER):
            rows = token_rows(
                tokenizer, *(column.slice(start, SORTED_TOGETHER).fill_null("").to_pylist() for column in columns)
            )
            for places in torch.tensor([len(row["input_ids"]) for row in rows]).argsort().split(batch_size):
                batch = {name: values.to(model.device) for name, values in pad([rows[n] for n in places]).items()}
                logits[start + places] = model(**batch).logits.float().cpu()
                progress.update(len(places))
    return logits


def _answers(logits: torch.Tensor, config: Any) -> dict[str, np.ndarray]:
    names = np.array([config.id2label[row] for row in range(config.num_labels)], dtype=object)
    if model_problem(config) == SCORES:
        return {
            f"predicted_{name}" if len(names) > 1 else "prediction": logits[:, n].numpy()
            for n, name in enumerate(names)
        }
    if config.problem_type == SEVERAL:
        probs = logits.sigmoid().numpy()
        chosen = np.array(["; ".join(names[row > 0.5]) for row in probs], dtype=object)
    else:
        probs = logits.softmax(1).numpy()
        chosen = names[probs.argmax(1)]
    return {"predicted_label": chosen, **{f"probability_{name}": probs[:, n] for n, name in enumerate(names)}}


def _texts(table: Table, options: ReadOptions, config: Any) -> list[pa.ChunkedArray]:
    trained = getattr(config, "iwfit_columns", {})
    options = adopt_columns(
        table, options, ReadOptions(trained.get("text"), text_pair_column=trained.get("text_pair"))
    )
    if trained.get("text_pair") and not options.text_pair_column:
        raise ValueError(
            f"The model was trained on pairs of texts. Name {table.file}'s second with --text_pair_column."
        )
    names = [find_text_columns(table, options)]
    if options.text_pair_column:
        names.append([named_column(table, options.text_pair_column, "--text_pair_column")])
    say(f"{table.file}: text from {listing(repr(name) for part in names for name in part)}")
    return [read_texts(table, part) for part in names]


def _added_columns(table: Table, answers: dict[str, np.ndarray], blank: np.ndarray, name_file: bool) -> pa.Table:
    added = {name: pa.array(values, mask=blank) for name, values in answers.items()}
    if name_file:
        added["source_file"] = pa.repeat(table.file, len(blank))
    added["source_row"] = pa.array(table.numbers)
    own = set(table.data.column_names)
    taken = own | added.keys()
    return pa.table({unique_name(name, taken) if name in own else name: values for name, values in added.items()})


def _write(parts: list[tuple[Table, pa.Table]], output: Path) -> None:
    def objects() -> Iterator[dict]:
        for table, added in parts:
            yield from (own | answer for own, answer in zip(table.objects or rows_of(table.data), rows_of(added)))

    joined = [pa.table(t.data.columns + more.columns, t.data.column_names + more.column_names) for t, more in parts]
    write_table(stack(joined), output, objects())
    say(f"Wrote {sum(map(len, joined)):,} rows to {output}")


def predict(given: PredictionSettings, options: ReadOptions) -> None:
    output = Path(given.output or f"{unpacked_name(Path(given.file)).stem}.predictions.csv")
    if output.suffix not in SUFFIXES or not output.parent.is_dir():
        raise ValueError(f"--output {output} must end in one of {listing(SUFFIXES)}, in a folder that exists.")
    if output.exists():
        raise ValueError(f"{output} exists already. Remove it, or choose another --output.")
    config = backbones.classifier_config(given.model, given.trust_remote_code)
    options = replace(options, verbatim=True)
    tables = [table for split in read_source(given.file, options).values() for table in split]
    texts = [_texts(table, options, config) for table in tables]
    tokenizer = backbones.open_tokenizer(given.model, config, given.max_seq_length, given.trust_remote_code)
    model = backbones.open_classifier(given.model, tokenizer, given.trust_remote_code).to(PartialState().device)

    parts = []
    for table, columns in zip(tables, texts):
        blank = ~has_text(columns[0])
        if blank.any():
            where = listing(table.numbers[blank], most=5)
            say(f"{table.file}: {blank.sum():,} rows have no text, and get no label (rows {where})")
        warn_of_unknown_tokens(tokenizer, (text.as_py() or "" for text in columns[0]), table.file)
        answers = _answers(logits_of(model, tokenizer, columns, given.batch_size), config)
        parts.append((table, _added_columns(table, answers, blank, name_file=len(tables) > 1)))
    _write(parts, output)
