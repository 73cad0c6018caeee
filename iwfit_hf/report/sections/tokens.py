"""Tasks with a target for each token: tagging, and language models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional as F

from ...tasks.base import IGNORE
from .base import PREFIX, Section, Source, logits_of, numbers

MARKED = 3  # how many of an answer's tokens at most, and how many times smaller than the worst their losses may be


@dataclass(frozen=True)
class Targets:
    """Those of one row. `places` are their indices in the row's labels."""

    row: Any
    places: np.ndarray
    labels: np.ndarray
    losses: np.ndarray
    rivals: np.ndarray

    @property
    def worst(self) -> int:
        return int(self.losses.argmax())


class _Tokens(Section):
    causal = False

    def figures(self, outputs: Any, labels: Tensor) -> Tensor:
        """At each label, its loss and the strongest other class. A row at a time, as a vocabulary is large."""
        logits = (outputs[0] if isinstance(outputs, tuple | list) else outputs)[:, -labels.shape[1] :]
        if logits.shape[2] == 1:  # the labels' log-probabilities
            return F.pad(-logits_of(logits), (0, 1))
        rows = []
        for own, targets in zip(logits, labels.clamp(min=0)[..., None]):
            log_probs = (own.roll(1, 0) if self.causal else own).float().log_softmax(1)
            rivals = log_probs.scatter(1, targets, -torch.inf).argmax(1, keepdim=True)
            rows.append(torch.cat([-log_probs.gather(1, targets), rivals], 1))
        return torch.stack(rows)

    def _targets(self, figures: Sequence[np.ndarray], labels: Sequence[Any], dataset: Any) -> Iterator[Targets | None]:
        pairs = (pair for batch in zip(figures, labels) for pair in zip(*batch))
        for number, (found, given) in enumerate(pairs):
            row, columns = dataset[number], np.flatnonzero(given != IGNORE)
            # Without labels of the row's own, a collator has made them from its tokens.
            own = np.asarray(row.get("labels", row.get("input_ids", []) if self.causal else []))
            places = np.flatnonzero(np.isin(own, given[columns]))
            places = places if np.array_equal(own[places], given[columns]) else columns
            kept = places >= self.causal  # nothing predicts a row's first token
            loss, rival = found[columns[kept]].T
            yield Targets(row, places[kept], given[columns[kept]], loss, rival.astype(int)) if kept.any() else None

    def shown(self, targets: Targets, source: Source) -> dict[str, Any]:
        raise NotImplementedError

    def columns(self, figures: Sequence[np.ndarray], labels: Sequence[Any], source: Source) -> dict[str, Any]:
        rows = [
            {"final_loss": float(one.losses.mean()), "suspect_position": one.places[one.worst]}
            | self.shown(one, source)
            if one
            else {}
            for one in self._targets(figures, labels, source.dataset)
        ]
        names = dict.fromkeys(["final_loss", *(name for row in rows for name in row)])
        columns = {name: pa.array([row.get(name) for row in rows]) for name in names}
        return columns | {"mean_loss": columns["final_loss"]}


class Tags(_Tokens):
    explanation = (
        "A row ranks high if its worst tag, which is marked, fits worse than is usual for a row of its length."
    )

    def shown(self, targets: Targets, source: Source) -> dict[str, Any]:
        ids, tags = targets.row.get("input_ids", []), [source.name(label) for label in targets.labels]
        words = [source.decode(ids[start:stop]) for start, stop in zip(targets.places, [*targets.places[1:], None])]
        tagged = [word if tag == "O" else f"{word}/{tag}" for word, tag in zip(words, tags)]
        tagged[targets.worst] = f"⟦{words[targets.worst]}/{tags[targets.worst]}⟧"
        own = {"marked_text": " ".join(tagged), "given": tags[targets.worst], "losses": targets.losses}
        return own | {"suggestion": source.name(targets.rivals[targets.worst])}

    def score(self, rows: pa.Table, names: list[str]) -> np.ndarray:
        """How unlikely it is that so many tags, drawn from all, would hold one as bad as the row's worst."""
        losses = rows[PREFIX + "losses"].combine_chunks()
        counts, values = losses.value_lengths().fill_null(0).to_numpy(), losses.flatten().to_numpy()
        worst = np.full(len(rows), np.nan)
        np.fmax.at(worst, np.repeat(np.arange(len(rows)), counts), values)
        better = np.searchsorted(np.sort(values), worst) / (len(values) + 1)
        return -np.log(1 - better ** np.where(counts > 0, counts, np.nan))


@dataclass(frozen=True)
class Answers(_Tokens):
    causal: bool = False
    explanation = "Rows are ranked by their answer's final mean loss. Its most surprising tokens are marked."

    def shown(self, targets: Targets, source: Source) -> dict[str, Any]:
        ids, marks = targets.row.get("input_ids", []), np.sort(np.argsort(-targets.losses)[:MARKED])
        marks = marks[MARKED * targets.losses[marks] >= targets.losses.max()]
        if self.causal:
            start = targets.places[0] if targets.row.get("labels", ids)[0] == IGNORE else 0
            prompt, answer, marks = ids[:start], ids[start:], targets.places[marks] - start
        else:
            prompt, answer = ids, targets.labels
        # Decoded alone, a token could lose its space or be half a character.
        text = source.decode(answer, special=True)
        for mark in marks[::-1]:
            first, last = (len(source.decode(answer[:end], special=True)) for end in (mark, mark + 1))
            text = f"{text[:first]}⟦{text[first:last]}⟧{text[last:]}"
        return {"prompt": source.decode(prompt), "marked_text": text}

    def score(self, rows: pa.Table, names: list[str]) -> np.ndarray:
        """An early loss says mostly how soon the row came up, before the model had learnt the answers' form."""
        return numbers(rows, "final_loss")
