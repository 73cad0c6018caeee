"""Looks through a file's other columns for a group of rows on which the model does clearly worse than on the rest."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import stats
from sklearn.metrics import roc_auc_score

from ..data.spelling import label_key
from ..history.columns import group_names
from ..utils.messages import quoted
from .table import PREFIX, is_held_out, is_training, label_margins

MAX_GROUPS = 20  # in a column that is searched
MIN_GAP = 0.1  # in accuracy
FALSE_ALARM_RATE = 0.01  # over all the groups that are tested
MIN_AUC = 0.65
_NOT_GROUPS = ("text", "text_pair", "label", "labels", "weight", "source_row", "id")


@dataclass(frozen=True)
class WeakGroup:
    """The rows that have `value` in `column`. With a `label`, only that class is compared, here and in the rest."""

    column: str
    value: str
    label: str | None
    rows: int
    accuracy: float
    accuracy_of_rest: float

    def __str__(self) -> str:
        kind = "rows" if self.label is None else f"{self.label!r} rows"
        return (
            f"The model is right on {self.accuracy:.0%} of the {self.rows:,} {kind} whose {self.column} is "
            f"{self.value!r}, and on {self.accuracy_of_rest:.0%} of the other {kind}."
        )

    @property
    def flag(self) -> str:
        return f"--group_column {quoted(self.column)}"


def may_hold_groups(column: pa.ChunkedArray) -> bool:
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        return False
    return len(pc.unique(column)) <= 3 * MAX_GROUPS  # which allows for several spellings of a value


def _is_another_label(values: set[str], label_names: list[str]) -> bool:
    """Whether a column has the names of the classes. A column of 0 and 1 may well mean something else."""
    shared = set(map(label_key, values)) & set(map(label_key, label_names))
    if all(name.isdecimal() for name in shared):
        return len(shared) > 2 and len(shared) == len(values) == len(label_names)
    return len(shared) > 1


def _group_columns(rows: pa.Table, label_names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of each column of few values, with its rows' groups."""
    for name in rows.column_names:
        if name in _NOT_GROUPS or name.startswith(PREFIX) or not may_hold_groups(rows[name]):
            continue
        groups = group_names(rows[name].to_pylist())
        values = set(groups)
        if len(values) <= MAX_GROUPS and not _is_another_label(values, label_names):
            yield name, groups


def _texts_support_label(margins: np.ndarray, in_subgroup: np.ndarray, in_group: np.ndarray) -> bool:
    """Whether the model leans more to the subgroup's class on its rows than on the other rows of their group.

    If it does not, they are probably mislabelled rather than neglected, as negative reviews with five stars would be.
    """
    is_member = in_subgroup[in_group]
    if is_member.all():
        return True
    leaning = np.where(is_member, margins[in_group], -margins[in_group])
    return roc_auc_score(is_member, leaning) >= MIN_AUC


def _is_clearly_worse(correct: np.ndarray, rest: np.ndarray, tests: int) -> bool:
    """Fisher's exact test, with Bonferroni's correction for the number of tests."""
    if not len(correct) or not len(rest) or rest.mean() - correct.mean() < MIN_GAP:
        return False
    counts = [[part.sum(), (~part).sum()] for part in (correct, rest)]
    return stats.fisher_exact(counts, alternative="less").pvalue * tests < FALSE_ALARM_RATE


def find_weak_groups(rows: pa.Table, label_names: list[str]) -> list[WeakGroup]:
    """Return the weak groups, the worst first. They are judged on held-out rows, or else on the training rows."""
    labels = rows["label"].fill_null(-1).to_numpy()
    margins = label_margins(rows)
    is_judged = (labels >= 0) & ~np.isnan(margins)
    if (is_judged & is_held_out(rows)).any():
        is_judged &= is_held_out(rows)
    # Weights can help only a group that has training rows.
    searched = {
        column: (groups[is_judged], sorted(set(groups[is_training(rows)])))
        for column, groups in _group_columns(rows, label_names)
    }
    labels = labels[is_judged]
    margins = margins[is_judged]
    correct = margins > 0
    classes = np.unique(labels)
    tests = sum(len(values) for _, values in searched.values()) * (len(classes) + 1)

    weak_groups = []
    for column, (groups, values) in searched.items():
        for value in values if len(values) > 1 else []:
            in_group = groups == value
            for label in [*classes, None]:
                in_class = np.ones(len(labels), bool) if label is None else labels == label
                members = correct[in_class & in_group]
                rest = correct[in_class & ~in_group]
                if not _is_clearly_worse(members, rest, tests):
                    continue
                if label is None:
                    weak_groups.append(WeakGroup(column, value, None, len(members), members.mean(), rest.mean()))
                elif _texts_support_label(margins, in_class & in_group, in_group):
                    name = label_names[label] if label < len(label_names) else str(label)
                    weak_groups.append(WeakGroup(column, value, name, len(members), members.mean(), rest.mean()))
    return sorted(weak_groups, key=lambda group: group.accuracy)


def describe_weak_groups(groups: list[WeakGroup]) -> list[str]:
    """Return lines for the console: the worst few groups, and the flag that helps."""
    if not groups:
        return []
    remedy = f"Train again with {groups[0].flag}, which makes all groups count alike. Check their labels too."
    return ["Some rows do clearly worse than the rest.", *(f"  {group}" for group in groups[:3]), remedy]


def ranking_strata(rows: pa.Table, column: str) -> np.ndarray:
    """Return the stratum that each row is ranked within: its subgroup by that column, or else its class."""
    labels = rows["label"].fill_null(-1).to_numpy()
    margins = label_margins(rows)
    is_judged = (labels >= 0) & ~np.isnan(margins)
    groups = group_names(rows[column].to_pylist())
    group_ids = pd.factorize(groups)[0]
    subgroups = pd.Series(groups).groupby([groups, labels]).ngroup().to_numpy()
    strata = labels.copy()
    for subgroup in np.unique(subgroups[is_judged]):
        members = subgroups == subgroup
        in_group = group_ids == group_ids[members.argmax()]
        if _texts_support_label(margins, members, in_group & is_judged):
            strata[members] = labels.max() + 1 + subgroup
    return strata
