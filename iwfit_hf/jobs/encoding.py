"""Tokenizes rows once, and pads them into batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import datasets
import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..evaluation.problems import Problem, dataset_problem, problem_for
from ..utils.messages import say
from ..weighting.fixed import REVIEWED


@dataclass(frozen=True)
class Labelled:
    """The splits of a labelled data set."""

    splits: datasets.DatasetDict
    labels: list[str]  # the model's name for each of the data's classes
    weighting_columns: dict[str, str]  # from each name in `WeightingConfig` to that in `splits`

    @property
    def problem(self) -> Problem:
        return replace(dataset_problem(self.splits["train"]), output_names=self.labels)


def tokenize_texts(tokenizer: PreTrainedTokenizerBase, texts: list[str], pairs: list[str] | None = None) -> list[dict]:
    """Tokenize texts without padding. They are cut to `tokenizer.model_max_length`, as `pipeline` cuts them."""
    encoded = tokenizer(texts, pairs, truncation=True, return_attention_mask=False)
    return [{name: np.array(ids, np.int32) for name, ids in zip(encoded, row)} for row in zip(*encoded.values())]


def count_cut_texts(tokenizer: PreTrainedTokenizerBase, texts: list[str], pairs: list[str] | None = None) -> int:
    """Count the texts, or pairs of texts, that are longer than `tokenizer.model_max_length`."""
    limit = tokenizer.model_max_length
    rows = zip(texts, pairs) if pairs else zip(texts)
    # A text has no more tokens than bytes, apart from the few that the tokenizer adds.
    long_rows = [row for row in rows if len("".join(row).encode()) + 8 > limit]
    if not long_rows:
        return 0
    encoded = tokenizer(*map(list, zip(*long_rows)), truncation=True, max_length=limit + 1)
    return sum(len(ids) > limit for ids in encoded["input_ids"])


def say_cuts(tokenizer: PreTrainedTokenizerBase, count: int, total: int, kind: str = "texts") -> None:
    if count:
        say(
            f"{count:,} of {total:,} {kind} ({count / total:.0%}) are longer than the {tokenizer.model_max_length:,} "
            "tokens that the model reads, and are cut. See --max_seq_length."
        )


def report_cuts(tokenizer: PreTrainedTokenizerBase, train: datasets.Dataset) -> float:
    """Say how many training texts are longer than the model reads, if any are, and return their share."""
    batches = train.select_columns(list({"text", "text_pair"}.intersection(train.column_names))).iter(1000)
    count = sum(count_cut_texts(tokenizer, batch["text"], batch.get("text_pair")) for batch in batches)
    say_cuts(tokenizer, count, len(train), "training texts")
    return count / len(train)


def encode(data: Labelled, name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[dict]:
    """Tokenize the split of that name, and give its labels the model's ids."""
    split = data.splits[name]
    carried = {
        key: column
        for key, column in data.weighting_columns.items()
        if name in ("train", "validation") and column in split.column_names
    }
    if name == "train" and REVIEWED in split.column_names:  # such rows keep their full trust
        carried[REVIEWED] = REVIEWED
    problem = problem_for(model.config)
    class_ids = problem.class_ids(data.labels)
    columns = {"text", "text_pair", "label", *carried.values()}.intersection(split.column_names)
    rows = []
    for batch in split.select_columns(list(columns)).iter(1000):
        for index, row in enumerate(tokenize_texts(tokenizer, batch["text"], batch.get("text_pair"))):
            row |= {key: batch[column][index] for key, column in carried.items()}
            rows.append(row | {"labels": problem.encode(batch["label"][index], class_ids)})
    return rows


def all_texts(split: datasets.Dataset) -> Iterator[str]:
    """Yield the rows' texts, and then the second texts of any pairs."""
    for name in ("text", "text_pair"):
        if name in split.column_names:
            for batch in split.select_columns(name).iter(1000):
                yield from batch[name]


@dataclass
class PaddingCollator:
    """A collator that pads with NumPy. `DataCollatorWithPadding` would add a tenth to the CNN's whole step."""

    pad_token_id: int
    left: bool = False

    @classmethod
    def for_model(cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> "PaddingCollator":
        """Pad on the right, which moves no position, unless the model classifies by its last column, as XLNet does."""
        return cls(tokenizer.pad_token_id, getattr(model.config, "summary_type", None) == "last")

    def __call__(self, rows: list[dict]) -> dict[str, torch.Tensor]:
        lengths = np.array([len(row["input_ids"]) for row in rows])
        mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        if self.left:
            mask = mask[:, ::-1].copy()
        batch = {"attention_mask": mask.astype(np.int64)}
        for name, filler in [("input_ids", self.pad_token_id), ("token_type_ids", 0)]:
            if name in rows[0]:
                batch[name] = np.full(mask.shape, filler, np.int64)
                batch[name][mask] = np.concatenate([row[name] for row in rows])
        if "labels" in rows[0]:
            batch["labels"] = np.array([row["labels"] for row in rows])
        return {name: torch.from_numpy(values) for name, values in batch.items()}


def only_logits(outputs: torch.Tensor | tuple, _labels: torch.Tensor) -> torch.Tensor:
    """Drop the hidden states that some backbones return beside their logits."""
    return outputs[0] if isinstance(outputs, tuple) else outputs
