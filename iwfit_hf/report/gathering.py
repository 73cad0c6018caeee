"""Gathers a run's rows from its trainer: their texts, their history, and how the final model sees them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import IterableDataset
from transformers.trainer_utils import unwrap_peft_model

from ..data.problems import SINGLE
from ..data.tables import stack
from ..history.history import LossHistory
from .sections import SECTIONS, Section
from .sections.base import PREFIX
from .standing import predict_standing, tokenizer_of
from .table import with_history


def of_history(history: LossHistory) -> Section:
    """The section that needs nothing else."""
    return SECTIONS[SINGLE] if (history.table.column("label") >= 0).any() else Section()


def _decoded(trainer: Any, dataset: Any) -> list[str] | None:
    tokenizer = tokenizer_of(trainer)
    if isinstance(dataset, IterableDataset) or not isinstance(dataset[0], Mapping):
        return None
    if "input_ids" in dataset[0] and hasattr(tokenizer, "decode"):
        texts = (tokenizer.decode(dataset[row]["input_ids"], skip_special_tokens=True) for row in range(len(dataset)))
        return [text if isinstance(text, str) else "\n".join(text) for text in texts]  # a list for multiple choice
    return [str(dataset[row]["text"]) for row in range(len(dataset))] if "text" in dataset[0] else None


def _scored(trainer: Any, split: str, dataset: Any, section: Section) -> pa.Table | None:
    """The rows under the final model, if they can be read again and have labels."""
    if dataset is None or isinstance(dataset, IterableDataset) or type(section) is Section:
        return None
    if not (columns := predict_standing(trainer, dataset, section)):
        return None
    own = {"split": pa.repeat(split, len(dataset)), "id": np.arange(len(dataset)), **columns}
    return pa.table({name if name == "label" else PREFIX + name: values for name, values in own.items()})


def _section(trainer: Any) -> Section:
    task, model = (
        trainer.loss_history.notes.get("task"),
        unwrap_peft_model(trainer.accelerator.unwrap_model(trainer.model)),
    )
    if task == "tokens" and "MaskedLM" in type(model).__name__:  # another pass would mask other tokens
        return Section()
    if task == "tokens" and getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return SECTIONS["sequence_to_sequence"]
    return SECTIONS.get(task) or of_history(trainer.loss_history)


def trainers_rows(trainer: Any, texts: Sequence[str] | None) -> tuple[pa.Table, Section]:
    examples = getattr(trainer, "tokenized_rows", None)  # TRL's own data sets are filtered, shuffled and packed
    dataset, section = trainer.train_dataset if examples is None else examples, _section(trainer)
    texts = _decoded(trainer, dataset) if texts is None else texts
    # Only the training loader keeps those two columns from the model when none are removed.
    config = trainer.weighting
    readable = trainer.args.remove_unused_columns or not (config.id_column or config.weight_column)
    train = _scored(trainer, "train", dataset if readable or examples else None, section)
    section = of_history(trainer.loss_history) if train is None else section
    parts = [with_history(train, trainer.loss_history, texts)]
    sets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"validation": trainer.eval_dataset}
    for name, dataset in sets.items() if examples is None else ():
        if rows := _scored(trainer, f"eval_{name}" if name == "train" else name, dataset, section):
            if decoded := _decoded(trainer, dataset):
                rows = rows.append_column("text", pa.array(decoded))
            parts.append(rows.filter(rows["label"].to_numpy() >= 0) if section is SECTIONS[SINGLE] else rows)
    return stack(parts), section
