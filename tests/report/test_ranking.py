import math
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iwfit_hf import write_report
from iwfit_hf.report import ranking
from iwfit_hf.report.sections import SingleLabelSection

from tests.tiny import bert, fit, rows

SEEDS = st.integers(0, 2**32 - 1)


def texts_for(labels, rng):
    return [
        " ".join([*(f"c{label}w{n}" for n in rng.integers(4, size=3)), f"any{rng.integers(9999)}"]) for label in labels
    ]


def left_out_losses(texts, labels, teaching, classes, trust):
    """Naive Bayes, counted anew without each row."""
    sets = [set(text.split()) for text in texts]
    sizes = Counter(label for one, label, teaches in zip(sets, labels, teaching) for _ in one if teaches)
    for row, own in enumerate(sets):
        seen = Counter((w, labels[n]) for n, one in enumerate(sets) for w in one if teaching[n] and n != row)
        prior = [classes * sizes[k] / sizes.total() or 1 for k in range(classes)]
        logits = [sum(math.log(1 + seen[w, k] / prior[k]) for w in own) for k in range(classes)]
        logits = [trust * one / math.sqrt(1 + len(own)) for one in logits]
        yield math.log(sum(map(math.exp, logits))) - logits[labels[row]]


@given(SEEDS, st.integers(2, 4), st.integers(3, 25))
def test_the_words_judge_each_row_without_itself(seed, classes, count):
    rng = np.random.default_rng(seed)
    labels, teaching = rng.integers(classes, size=count), np.r_[True, rng.random(count - 1) < 0.8]
    texts = texts_for(np.where(rng.random(count) < 0.3, 0, labels), rng)
    expected = min(
        (list(left_out_losses(texts, labels, teaching, classes, one)) for one in ranking.INVERSE_TEMPERATURES),
        key=sum,
    )
    table = pa.table({"text": [text.upper().replace(" ", ", ") + "!" for text in texts]})
    assert ranking.leave_one_out_losses(table, labels, teaching, classes)[0] == pytest.approx(expected, abs=1e-4)


def test_words_that_say_nothing_are_not_heard():
    rng = np.random.default_rng(0)
    table, labels = pa.table({"text": texts_for(rng.integers(50, size=2000), rng)}), rng.integers(2, size=2000)
    assert ranking.leave_one_out_losses(table, labels, np.ones(2000, bool), 2)[0] == pytest.approx(math.log(2))


def test_scripts_without_spaces_have_words():
    table, labels = (
        pa.table({"text": ["汤好喝", "面好吃", "茶好香", "汤难喝", "面难吃", "茶难闻"]}),
        np.repeat([0, 1], 3),
    )
    assert list(ranking.leave_one_out_losses(table, labels, np.ones(6, bool), 2)[1]) == list(labels)


def judged(labels, losses, texts=None):
    own = {"split": ["train"] * len(labels), "early_loss": losses, "rival_label": (labels + 1) % 3}
    table = {f"iwfit:{name}": values for name, values in own.items()} | {"label": labels}
    return SingleLabelSection().label_columns(pa.table(table | ({"text": texts} if texts else {})), ["a", "b", "c"])


@pytest.mark.parametrize("with_texts", [False, True])
def test_a_rare_class_that_the_model_never_learnt_is_not_taken_for_wrong(with_texts):
    rng = np.random.default_rng(0)
    true = np.repeat([0, 1, 2], [300, 300, 20])
    labels = np.r_[[1] * 12, true[12:]]
    losses = np.select([labels != true, true == 2], [2.5, 4], 0.1) + 0.2 * rng.random(620)
    found = judged(labels, losses, with_texts and texts_for(true, rng))
    assert set(np.argsort(-found["error_score"])[:12]) == set(np.flatnonzero(found["likely_wrong"])) == set(range(12))


def test_the_odd_one_among_equal_texts_comes_first():
    labels = np.array([0, 0, 0, 1, 1, 1, 2, 2])
    found = judged(labels, np.ones(8), ["Same text", "same  TEXT", "same text", "same text", "b", "c", "d", "e"])
    assert (found["error_score"].argmax(), found["suggestion"][3].as_py()) == (3, "a")


def test_a_trainers_report_on_several_labels_names_the_worst(tmp_path):
    data = [row | {"labels": [float(row["labels"] == n) for n in range(3)]} for row in rows()]
    trainer = fit(tmp_path, bert(problem_type="multi_label_classification"), data)
    write_report(trainer)
    errors = 1 / (1 + np.exp(-trainer.predict(data).predictions)) - [row["labels"] for row in data]
    worst, table = np.abs(errors).argmax(1), pd.read_csv(tmp_path / "_iwfit/report.csv")
    assert list(table.suspect_label) == [f"LABEL_{one}" for one in worst]
    assert list(table.suspect_is == "missing") == list(errors[range(20), worst] > 0)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_trainers_report_on_scores_has_the_given_and_the_predicted(outputs, tmp_path):
    data = [row | {"labels": row["labels"] / 4 if outputs == 1 else [row["labels"] / 4, 1.0]} for row in rows()]
    trainer = fit(tmp_path, bert(num_labels=outputs, problem_type="regression"), data, learning_rate=0.01)
    write_report(trainer, table_format="parquet")
    table = pd.read_parquet(tmp_path / "_iwfit/report.parquet")
    assert np.stack(table.prediction).ravel() == pytest.approx(trainer.predict(data).predictions.ravel(), abs=1e-6)
    assert np.stack(table.label).tolist() == [row["labels"] for row in data]
    assert table.error_rank.idxmin() == (table.early_loss + table.final_loss).idxmax()
