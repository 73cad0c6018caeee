"""Groups that do worse than the rest, and a ranking that does not take their rows for wrong."""

import numpy as np
import pyarrow as pa
import pytest

from iwfit_hf.report.groups import find_weak_groups
from iwfit_hf.report.sections import SingleLabelSection

NAMES = ["bad", "good"]


def run_rows(labels, logits, training=0.5, **columns):
    """The rows of a run whose model gives those logits to class 1."""
    margins = np.where(labels == 1, logits, -logits)
    ours = {
        "split": np.where(np.arange(len(labels)) < training * len(labels), "train", "test"),
        "mean_margin": margins,
        "final_loss": np.log1p(np.exp(-margins)),
        "rival_label": 1 - labels,
    }
    return pa.table({f"iwfit:{name}": values for name, values in ours.items()} | {"label": labels} | columns)


def shortcut(seed=0, count=4000):
    """The source gives the label away in 95% of the rows, and the model leans on it more than on the text."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count)
    is_rare = rng.random(count) < 0.05
    from_yelp = labels.astype(bool) ^ is_rare
    logits = np.where(from_yelp, 3, -3) + np.where(labels, 1.5, -1.5) + rng.normal(size=count)
    return labels, logits, np.where(from_yelp, "yelp", "amazon"), is_rare


def test_the_subgroups_that_contradict_a_shortcut_are_found():
    labels, logits, source, _ = shortcut()
    weak = find_weak_groups(run_rows(labels, logits, source=source, day=np.arange(4000) % 7), NAMES)
    assert {(group.column, group.value, group.label) for group in weak} == {
        ("source", "yelp", "bad"),
        ("source", "amazon", "good"),
    }
    members = (source == weak[0].value) & (labels == NAMES.index(weak[0].label)) & (np.arange(4000) >= 2000)
    assert (weak[0].rows, weak[0].accuracy) == (members.sum(), ((logits > 0) == labels)[members].mean())
    assert weak[0].accuracy <= weak[1].accuracy


def test_columns_that_mean_nothing_seldom_raise_an_alarm():
    alarms = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        labels = rng.integers(2, size=400)
        columns = {f"column {number}": rng.integers(5, size=400) for number in range(3)}
        alarms += bool(find_weak_groups(run_rows(labels, labels - 0.5 + rng.normal(size=400), **columns), NAMES))
    assert alarms <= 1


@pytest.mark.parametrize("values", [NAMES, ["one star", "five stars"]])
def test_a_column_that_shows_wrong_labels_is_no_neglected_group(values):
    rng = np.random.default_rng(0)
    true = rng.integers(2, size=4000)
    labels = true ^ (rng.random(4000) < 0.1)
    rows = run_rows(labels, 6 * true - 3 + rng.normal(size=4000), stars=np.array(values)[true])
    assert find_weak_groups(rows, NAMES) == []


def test_rare_rows_are_judged_within_their_group():
    labels, logits, source, is_rare = shortcut()
    rows = run_rows(labels, logits, source=source)
    assert SingleLabelSection().label_columns(rows, NAMES)["likely_wrong"][is_rare].mean() > 0.8
    assert SingleLabelSection().label_columns(rows, NAMES, "source")["likely_wrong"][is_rare].mean() < 0.05


def test_as_many_training_rows_are_marked_as_held_out_ones_although_the_model_memorized_them():
    rng = np.random.default_rng(0)
    true = rng.integers(2, size=2000)
    is_wrong = rng.random(2000) < 0.2
    labels = true ^ is_wrong
    is_training = np.arange(2000) < 1000
    logits = np.where(is_training, 6 * labels - 3, 6 * true - 3) + 0.1 * rng.normal(size=2000)
    texts = [f"c{label}w{rng.integers(150)} row{number}" for number, label in enumerate(true)]
    rows = run_rows(labels, logits, text=texts)
    marked = SingleLabelSection().label_columns(rows, NAMES)["likely_wrong"]
    without_held_out_rows = SingleLabelSection().label_columns(rows[:1000], NAMES)["likely_wrong"]
    assert marked[is_training].mean() == pytest.approx(marked[~is_training].mean(), abs=0.03)
    assert without_held_out_rows.mean() < marked[is_training].mean() - 0.03
    assert is_wrong[marked & is_training].mean() > 0.6
