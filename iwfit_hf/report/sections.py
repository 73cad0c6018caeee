"""How the report scores and shows the rows of each task. A new task is a class here, and a line in `SECTIONS`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedTokenizerBase

from ..history.columns import AnyDataset
from ..step.tasks import IGNORE_INDEX, LabelMargins, LossInputs, Spans
from .groups import WeakGroup, find_weak_groups, ranking_strata
from .ranking import judge_labels
from .table import PREFIX, Columns, float_column

MAX_MARKED_TOKENS = 3
MIN_MARKED_LOSS = 1 / 3  # as a share of the row's highest loss

# The columns that a section may have made, each with its title in the report's table.
_TITLES = {
    "prompt": "prompt",
    "marked_text": "marked_text",
    "suspect_position": "suspect_position",
    "suggestion": "suggestion",
    "given": "label",
}


@dataclass(frozen=True)
class RowDecoder:
    """Turns the token ids and class ids of a data set's rows back into text."""

    dataset: AnyDataset = ()
    tokenizer: PreTrainedTokenizerBase | None = None
    label_names: Sequence[str] = ()

    def label_name(self, label: int) -> str:
        return self.label_names[label] if label < len(self.label_names) else str(label)

    def decode(self, token_ids: Iterable, skip_special_tokens: bool = True) -> str:
        ids = [int(token_id) for token_id in token_ids]
        if self.tokenizer is None or not hasattr(self.tokenizer, "decode"):
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)


class Section:
    """The part of a report that depends on the task.

    The final model's outputs pass through `reduce_outputs` batch by batch, and then through `to_columns`. Once the
    loss history has been joined to those columns, `label_columns` makes the ones that users see.
    """

    explanation = "Rows are ranked by their loss in the early epochs and under the final model, where each is known."
    label_kind: str | None = None  # what the page lets a person type as a label: "class", "classes" or "score"
    marks_rows = False  # whether `label_columns` has `likely_wrong`

    def reduce_outputs(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Reduce a batch's outputs to a few numbers for each row, so that all the logits are never held at once."""
        raise NotImplementedError

    def to_columns(self, reduced: Sequence[np.ndarray], labels: Sequence[np.ndarray], decoder: RowDecoder) -> Columns:
        """Turn all batches' reduced outputs into `final_loss`, and any other columns that `label_columns` needs."""
        raise NotImplementedError

    def error_scores(self, rows: pa.Table) -> np.ndarray:
        """Average the early and the final loss, or take whichever a row has.

        The early epochs come before a wrong label is memorized, and the final model is the more accurate.
        """
        early = float_column(rows, "early_loss")
        final = float_column(rows, "final_loss")
        return (np.where(np.isnan(early), final, early) + np.where(np.isnan(final), early, final)) / 2

    def weak_groups(self, rows: pa.Table, label_names: list[str]) -> list[WeakGroup]:
        """Return the groups of rows on which the model does clearly worse than on the rest."""
        return []

    def label_columns(self, rows: pa.Table, label_names: list[str], group_column: str | None = None) -> Columns:
        """Return the report's columns about each row's label. `error_score` is always among them.

        A section may judge each row within its group by `group_column`.
        """
        columns = {title: rows[PREFIX + name] for name, title in _TITLES.items() if PREFIX + name in rows.column_names}
        return columns | {"error_score": self.error_scores(rows)}


class SingleLabelSection(Section):
    label_kind = "class"
    marks_rows = True
    explanation = (
        "A row ranks high if the model fits it worse than others of its class, if its words point to another class, "
        "or if an equal text has another label."
    )

    def reduce_outputs(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits.float()
        margins = LabelMargins.from_logits(logits, labels)
        loss = F.cross_entropy(logits, margins.labels, reduction="none")
        return torch.stack([loss, margins.margins, margins.label_probs, margins.rivals.float()], 1)

    def to_columns(self, reduced: Sequence[np.ndarray], labels: Sequence[np.ndarray], decoder: RowDecoder) -> Columns:
        """Return the loss history's columns, as if this pass were each row's only visit."""
        loss, margin, probability, rival = np.concatenate(reduced).T.copy()
        return {
            "mean_loss": loss,
            "final_loss": loss,
            "mean_margin": margin,
            "mean_prob": probability,
            "rival_label": rival.astype(np.int64),
            "label": np.concatenate(labels).reshape(-1).astype(int),
        }

    def weak_groups(self, rows: pa.Table, label_names: list[str]) -> list[WeakGroup]:
        return find_weak_groups(rows, label_names)

    def label_columns(self, rows: pa.Table, label_names: list[str], group_column: str | None = None) -> Columns:
        strata = ranking_strata(rows, group_column) if group_column else None
        return judge_labels(rows, self.error_scores(rows), label_names, strata)


class MultiLabelSection(Section):
    label_kind = "classes"
    explanation = Section.explanation + " The suggestion adds or removes the one label that fits worst."

    def reduce_outputs(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits.float()
        losses = F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
        return torch.stack([losses.mean(1), losses.argmax(1).float()], 1)

    def to_columns(self, reduced: Sequence[np.ndarray], labels: Sequence[np.ndarray], decoder: RowDecoder) -> Columns:
        loss, suspect = np.concatenate(reduced).T.copy()
        label_ids = pa.array([np.flatnonzero(row > 0.5) for batch in labels for row in batch], pa.list_(pa.int64()))
        return {"mean_loss": loss, "final_loss": loss, "suspect_label": suspect.astype(np.int64), "label": label_ids}

    def label_columns(self, rows: pa.Table, label_names: list[str], group_column: str | None = None) -> Columns:
        decoder = RowDecoder(label_names=label_names)

        def join_names(labels: Iterable[int]) -> str:
            return "; ".join(decoder.label_name(label) for label in sorted(labels)) or "[]"

        pairs = list(zip(rows["label"].to_pylist(), rows[PREFIX + "suspect_label"].to_pylist()))
        columns: Columns = {
            "label": [join_names(labels) for labels, _ in pairs],
            "suspect_label": [decoder.label_name(suspect) for _, suspect in pairs],
            "suspect_is": ["extra" if suspect in labels else "missing" for labels, suspect in pairs],
            "suggestion": [join_names(set(labels) ^ {suspect}) for labels, suspect in pairs],
        }
        return columns | super().label_columns(rows, label_names)


def _to_column(values: np.ndarray) -> np.ndarray | pa.Array:
    """Return one number for each row, or one list where the model has several outputs."""
    return values[:, 0].copy() if values.shape[1] == 1 else pa.array(list(values))


class RegressionSection(Section):
    label_kind: str | None = "score"

    def reduce_outputs(self, logits: Tensor, labels: Tensor) -> Tensor:
        predictions = logits.float().reshape(len(labels), -1)
        loss = (predictions - labels.view_as(predictions)).square().mean(1, keepdim=True)
        return torch.cat([loss.float(), predictions], 1)

    def to_columns(self, reduced: Sequence[np.ndarray], labels: Sequence[np.ndarray], decoder: RowDecoder) -> Columns:
        loss, predictions = np.split(np.concatenate(reduced), [1], axis=1)
        return {
            "mean_loss": _to_column(loss),
            "final_loss": _to_column(loss),
            "prediction": _to_column(predictions),
            "label": _to_column(np.concatenate(labels).reshape(predictions.shape)),
        }

    def label_columns(self, rows: pa.Table, label_names: list[str], group_column: str | None = None) -> Columns:
        columns = {"label": rows["label"], "prediction": rows[PREFIX + "prediction"]}
        return columns | super().label_columns(rows, label_names)


class SoftLabelSection(RegressionSection):
    """Labels that are probabilities. The prediction is the model's."""

    label_kind = None

    def reduce_outputs(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(logits.float(), labels.float(), reduction="none")
        return torch.cat([loss[:, None], logits.float().softmax(1)], 1)


class SpanSection(Section):
    """Extractive question answering: each row's answer beside the model's."""

    def reduce_outputs(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Keep the loss, the label's start and end, and the start and end of the model's best span."""
        loss = Spans().score(LossInputs(logits, labels, len(labels))).losses
        start_logits, end_logits = logits.float().unbind(1)
        best_start = start_logits.cummax(1)  # for each possible end
        end = (best_start.values + end_logits).argmax(1, keepdim=True)
        return torch.cat([loss[:, None], labels, best_start.indices.gather(1, end), end], 1)

    def to_columns(self, reduced: Sequence[np.ndarray], labels: Sequence[np.ndarray], decoder: RowDecoder) -> Columns:
        rows = np.concatenate(reduced)
        answers = []
        suggestions = []
        for index, (start, end, predicted_start, predicted_end) in enumerate(rows[:, 1:].astype(int)):
            input_ids = decoder.dataset[index].get("input_ids", [])
            answers.append(decoder.decode(input_ids[start : end + 1]))
            suggestions.append(decoder.decode(input_ids[predicted_start : predicted_end + 1]))
        loss = rows[:, 0].copy()
        return {"mean_loss": loss, "final_loss": loss, "given": answers, "suggestion": suggestions}


@dataclass(frozen=True)
class LabelledTokens:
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
        for tokens in self._labelled_tokens(reduced, labels, decoder.dataset):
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

    def describe_row(self, tokens: LabelledTokens, decoder: RowDecoder) -> dict[str, object]:
        """Return the row's cells for the table, with its worst tokens marked by ⟦ and ⟧."""
        raise NotImplementedError

    def _labelled_tokens(
        self, reduced: Sequence[np.ndarray], labels: Sequence[np.ndarray], dataset: AnyDataset
    ) -> Iterator[LabelledTokens]:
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
            yield LabelledTokens(row, positions[is_predicted], targets[is_predicted], losses, rivals.astype(int))


class TaggingSection(_TokenSection):
    explanation = (
        "A row ranks high if its worst tag, which is marked, fits worse than is usual for a row of its length."
    )

    def describe_row(self, tokens: LabelledTokens, decoder: RowDecoder) -> dict[str, object]:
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

    def describe_row(self, tokens: LabelledTokens, decoder: RowDecoder) -> dict[str, object]:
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


# The keys are the names of the tasks.
SECTIONS: dict[str, Section] = {
    "single_label_classification": SingleLabelSection(),
    "multi_label_classification": MultiLabelSection(),
    "regression": RegressionSection(),
    "soft_labels": SoftLabelSection(),
    "tokens": TaggingSection(),
    "sequence_to_sequence": GenerationSection(causal=False),
    "next_token": GenerationSection(causal=True),
    "spans": SpanSection(),
}
