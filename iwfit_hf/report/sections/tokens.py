"""Tasks with a label for each token: tagging, and language modelling."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional as F

from ...history.columns import AnyDataset
from ...step.tasks import IGNORE_INDEX
from .base import PREFIX, Columns, RowDecoder, Section, float_column

MAX_MARKED_TOKENS = 3
MIN_MARKED_LOSS = 1 / 3  # as a share of the row's highest loss


@dataclass(frozen=True)
class ScoredTokens:
    """The tokens of one row that have a label. `positions` are their indices in the row, without any padding."""

    row: Mapping
    positions: np.ndarray
    labels: np.ndarray
    losses: np.ndarray
    rivals: np.ndarray  # the most probable class other than the label

    @property
    def worst(self) -> int:
        return int(self.losses.argmax())


class _TokenSection(Section):
    causal = False

    def reduce_outputs(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Keep each token's loss and rival class."""
        logits = logits[:, -labels.shape[1] :]
        if logits.shape[2] == 1:  # The trainer has kept only the labels' log-probabilities.
            return F.pad(-logits.float(), (0, 1))
        rows = []
        # One row at a time, because a vocabulary is large.
        for row_logits, row_labels in zip(logits, labels.clamp(min=0)[..., None]):
            aligned = row_logits.roll(1, 0) if self.causal else row_logits
            log_probs = aligned.float().log_softmax(1)
            rivals = log_probs.scatter(1, row_labels, -torch.inf).argmax(1, keepdim=True)
            rows.append(torch.cat([-log_probs.gather(1, row_labels), rivals], 1))
        return torch.stack(rows)

    def to_columns(self, reduced: Sequence[np.ndarray], labels: Sequence[np.ndarray], decoder: RowDecoder) -> Columns:
        rows: list[dict] = []
        for tokens in self._scored_tokens(reduced, labels, decoder.dataset):
            if len(tokens.losses):
                summary = {
                    "final_loss": float(tokens.losses.mean()),
                    "suspect_position": tokens.positions[tokens.worst],
                }
                rows.append(summary | self.describe_row(tokens, decoder))
            else:
                rows.append({})
        names = dict.fromkeys(["final_loss", *(name for row in rows for name in row)])
        columns = {name: pa.array([row.get(name) for row in rows]) for name in names}
        return columns | {"mean_loss": columns["final_loss"]}

    def describe_row(self, tokens: ScoredTokens, decoder: RowDecoder) -> dict[str, object]:
        """Return the row's cells for the table, with its worst tokens marked by ⟦ and ⟧."""
        raise NotImplementedError

    def _scored_tokens(
        self, reduced: Sequence[np.ndarray], labels: Sequence[np.ndarray], dataset: AnyDataset
    ) -> Iterator[ScoredTokens]:
        padded_rows = (row for batch in zip(reduced, labels) for row in zip(*batch))
        for index, (outputs, padded_labels) in enumerate(padded_rows):
            row = dataset[index]
            padded_positions = np.flatnonzero(padded_labels != IGNORE_INDEX)
            targets = padded_labels[padded_positions]
            # If the row has no labels, a collator has made them from its tokens.
            row_labels = np.asarray(row.get("labels", row.get("input_ids", []) if self.causal else []))
            positions = np.flatnonzero(np.isin(row_labels, targets))
            if not np.array_equal(row_labels[positions], targets):
                positions = padded_positions
            is_predicted = positions >= (1 if self.causal else 0)  # Nothing predicts a row's first token.
            losses, rivals = outputs[padded_positions[is_predicted]].T
            yield ScoredTokens(row, positions[is_predicted], targets[is_predicted], losses, rivals.astype(int))


class TaggingSection(_TokenSection):
    explanation = (
        "A row ranks high if its worst tag, which is marked, fits worse than is usual for a row of its length."
    )

    def describe_row(self, tokens: ScoredTokens, decoder: RowDecoder) -> dict[str, object]:
        input_ids = tokens.row.get("input_ids", [])
        ends = [*tokens.positions[1:], None]
        words = [decoder.decode(input_ids[start:end]) for start, end in zip(tokens.positions, ends)]
        tags = [decoder.label_name(label) for label in tokens.labels]
        tagged = [word if tag == "O" else f"{word}/{tag}" for word, tag in zip(words, tags)]
        tagged[tokens.worst] = f"⟦{words[tokens.worst]}/{tags[tokens.worst]}⟧"
        return {
            "marked_text": " ".join(tagged),
            "given": tags[tokens.worst],
            "losses": tokens.losses,
            "suggestion": decoder.label_name(tokens.rivals[tokens.worst]),
        }

    def error_scores(self, rows: pa.Table) -> np.ndarray:
        """Return -log of the chance that as many tags as the row has, drawn from all rows, hold one as bad."""
        row_losses = rows[PREFIX + "losses"].combine_chunks()
        lengths = row_losses.value_lengths().fill_null(0).to_numpy()
        losses = row_losses.flatten().to_numpy()
        worst = np.full(len(rows), np.nan)
        np.fmax.at(worst, np.repeat(np.arange(len(rows)), lengths), losses)
        share_better = np.searchsorted(np.sort(losses), worst) / (len(losses) + 1)
        return -np.log(1 - share_better ** np.where(lengths > 0, lengths, np.nan))


class GenerationSection(_TokenSection):
    explanation = "Rows are ranked by their answer's final mean loss. Its most surprising tokens are marked."

    def __init__(self, causal: bool) -> None:
        self.causal = causal

    def describe_row(self, tokens: ScoredTokens, decoder: RowDecoder) -> dict[str, object]:
        marked = np.sort(np.argsort(-tokens.losses)[:MAX_MARKED_TOKENS])
        marked = marked[tokens.losses[marked] >= MIN_MARKED_LOSS * tokens.losses.max()]
        input_ids = tokens.row.get("input_ids", [])
        if self.causal:
            has_prompt = tokens.row.get("labels", input_ids)[0] == IGNORE_INDEX
            answer_start = tokens.positions[0] if has_prompt else 0
            prompt = input_ids[:answer_start]
            answer = input_ids[answer_start:]
            marked = tokens.positions[marked] - answer_start
        else:
            prompt = input_ids
            answer = tokens.labels
        text = decoder.decode(answer, skip_special_tokens=False)
        for position in marked[::-1]:
            # Decoded alone, a token could lose its space or be half a character.
            start = len(decoder.decode(answer[:position], skip_special_tokens=False))
            end = len(decoder.decode(answer[: position + 1], skip_special_tokens=False))
            text = f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}"
        return {"prompt": decoder.decode(prompt), "marked_text": text}

    def error_scores(self, rows: pa.Table) -> np.ndarray:
        """Return the final loss. An early one mostly says how soon the row came up in the first epoch."""
        return float_column(rows, "final_loss")
