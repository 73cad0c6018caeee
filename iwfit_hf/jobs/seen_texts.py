"""Keeps scored texts out of training, within a job and from one job to the next."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

import datasets
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from ..data.repeats import has_key_among, text_keys, warn_of_overlap
from ..history.storage import PRIVATE_FOLDER
from ..utils.files import atomically, require_intact
from ..utils.messages import InputError, refuse_newer_format, say
from .migrations import seen_texts_from_rows

FORMAT_VERSION = 1
FILE = f"{PRIVATE_FOLDER}/seen_texts.safetensors"
HELD_OUT = "the validation or test rows"
SPLITS = ("train", "validation", "test")


def _no_keys() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True)
class SeenTexts:
    """The hashes of the texts that a model was trained on, and of those in each split of the jobs that made it."""

    trained: np.ndarray = field(default_factory=_no_keys)
    train: np.ndarray = field(default_factory=_no_keys)
    validation: np.ndarray = field(default_factory=_no_keys)
    test: np.ndarray = field(default_factory=_no_keys)

    @classmethod
    def from_model(cls, name: str) -> Self:
        """Read the hashes in a model's folder. There are none for a model that no job made, or that is on the Hub."""
        folder = Path(name).parent if Path(name).name.startswith("checkpoint-") else Path(name)
        if (folder / FILE).exists():
            require_intact([folder / FILE], "Copy the model's folder again.")
            with safe_open(folder / FILE, framework="numpy") as file:
                refuse_newer_format(folder / FILE, int(file.metadata()["format_version"]), FORMAT_VERSION)
                return cls(**{name: file.get_tensor(name) for name in ("trained", *SPLITS)})
        return cls(**seen_texts_from_rows(folder))

    def save(self, folder: str | Path) -> None:
        with atomically(Path(folder, FILE)) as partial:
            save_file(asdict(self), partial, {"format_version": str(FORMAT_VERSION)})

    def by_split(self) -> dict[str, np.ndarray]:
        """Return the split that each known text must stay in. Of several, the last holds."""
        return {"test": self.test, "validation": self.validation, "train": np.union1d(self.train, self.trained)}

    def with_splits(self, splits: Mapping[str, datasets.Dataset]) -> "SeenTexts":
        keys = {name: np.union1d(getattr(self, name), text_keys(rows)) for name, rows in splits.items()}
        return replace(self, **keys)

    def after_training_on(self, keys: np.ndarray) -> "SeenTexts":
        return replace(self, trained=np.union1d(self.trained, keys))


def held_out_keys(splits: Mapping[str, datasets.Dataset]) -> np.ndarray:
    """Return the hashes of the texts that are scored. With folds, those are in `train`."""
    return np.concatenate([text_keys(splits[name]) for name in splits if name != "train" or len(splits) == 1])


def without_texts(rows: datasets.Dataset, keys: np.ndarray, name: str, origin: str, drop: bool) -> datasets.Dataset:
    """Leave out the rows whose texts have one of the hashes in `keys`, or without `drop` only warn of them.

    The messages call the rows by `name`, and the texts behind the hashes by `origin`.
    """
    if not drop:
        warn_of_overlap(keys, rows, name, origin)
        return rows
    shared = has_key_among(rows, keys)
    if shared.all():
        raise InputError(f"Every {name} text also appears in {origin}, so no honest score is possible. Add new rows.")
    if not shared.any():
        return rows
    say(f"Left out {shared.sum():,} {name} rows, whose texts also appear in {origin}")
    return rows.select(np.flatnonzero(~shared))
