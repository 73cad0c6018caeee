"""Tokenises rows once, and pads them into batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import torch

from ..data.problems import SCORES, SINGLE, problem_of
from .heads import Scale


@dataclass(frozen=True)
class Labelled:
    splits: datasets.DatasetDict
    labels: list[str]  # the model's name for each of the data's classes
    carried: dict[str, str]  # the training columns that the trainer reads, from their names in its config

    @property
    def problem(self) -> str:
        return problem_of(self.splits["train"])


def token_rows(tokenizer: Any, texts: list[str], pairs: list[str] | None = None) -> list[dict[str, Any]]:
    """Cut to `tokenizer.model_max_length`, as `pipeline(..., truncation=True)` does."""
    encoded = tokenizer(texts, pairs, truncation=True, return_attention_mask=False)
    return [{name: np.array(ids, np.int32) for name, ids in zip(encoded, row)} for row in zip(*encoded.values())]


def _targets(data: Labelled, config: Any) -> Callable[[Any], Any]:
    """From a row's label to what the model's loss takes."""
    if data.problem == SCORES:
        centre, spread = Scale.of(config)
        return lambda score: np.float32((score - centre) / spread)
    ids = list(map(config.label2id.__getitem__, data.labels))
    if data.problem == SINGLE:
        return ids.__getitem__
    return lambda labels: np.isin(np.arange(config.num_labels), [ids[one] for one in labels]).astype(np.float32)


def encode(data: Labelled, name: str, model: Any, tokenizer: Any) -> list[dict]:
    """That split's rows, with the model's ids for their classes."""
    rows, split, extra = [], data.splits[name], data.carried if name == "train" else {}
    target = _targets(data, model.config)
    wanted = {"text", "text_pair", "label", *extra.values()}.intersection(split.column_names)
    for batch in split.select_columns(list(wanted)).iter(1000):
        for place, row in enumerate(token_rows(tokenizer, batch["text"], batch.get("text_pair"))):
            carried = {key: batch[column][place] for key, column in extra.items()}
            rows.append(row | carried | {"labels": target(batch["label"][place])})
    return rows


def all_texts(split: datasets.Dataset) -> Iterator[str]:
    for name in ("text", "text_pair"):
        if name in split.column_names:
            for batch in split.select_columns(name).iter(1000):
                yield from batch[name]


@dataclass
class Padder:
    """`DataCollatorWithPadding` pads lists in Python, which takes a tenth as long as the CNN's whole step."""

    pad_token_id: int
    left: bool = False

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> "Padder":
        """Pad on the right, which moves no position, unless the model classifies by its last column, as XLNet does."""
        return cls(tokenizer.pad_token_id, getattr(model.config, "summary_type", None) == "last")

    def __call__(self, rows: list[dict]) -> dict[str, torch.Tensor]:
        lengths = np.array([len(row["input_ids"]) for row in rows])
        mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        mask = mask[:, ::-1].copy() if self.left else mask
        batch = {"attention_mask": mask.astype(np.int64)}
        for name, filler in [("input_ids", self.pad_token_id), ("token_type_ids", 0)]:
            if name in rows[0]:
                batch[name] = np.full(mask.shape, filler, np.int64)
                batch[name][mask] = np.concatenate([row[name] for row in rows])
        if "labels" in rows[0]:
            batch["labels"] = np.array([row["labels"] for row in rows])
        return {name: torch.from_numpy(values) for name, values in batch.items()}


def only_logits(outputs: Any, _labels: Any) -> torch.Tensor:
    """Some backbones return their hidden states too."""
    return outputs[0] if isinstance(outputs, tuple) else outputs
