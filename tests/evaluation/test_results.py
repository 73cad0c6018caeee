"""The baseline, the choice of epoch, and what a job's summary says."""

import tracemalloc
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
from transformers import Trainer, TrainerState

from iwfit_hf import WeightingConfig
from iwfit_hf.evaluation import baseline
from iwfit_hf.evaluation.problems import LabelCounts, MultiLabelProblem, RegressionProblem, SingleLabelProblem
from iwfit_hf.evaluation.scores import Predictions, epoch_score
from iwfit_hf.jobs import results
from iwfit_hf.jobs.callbacks import LowerLossBreaksTies


def split(labels, names="ab", **columns):
    rows = datasets.Dataset.from_dict(
        {"text": [f"about {names[label]}" for label in labels], "label": labels} | columns
    )
    return rows.cast_column("label", datasets.ClassLabel(names=list(names)))


# The baseline


@pytest.mark.parametrize(
    ("problem", "labels"),
    [
        (SingleLabelProblem("ab"), [1, 0]),
        (MultiLabelProblem("abc"), [[True, False, True], [False, True, True]]),
        (RegressionProblem(["score"]), [5.0, 1.0]),
    ],
)
def test_the_baseline_learns_from_words_and_from_their_parts(problem, labels, monkeypatch):
    monkeypatch.setattr(baseline, "CHUNK_ROWS", 1)
    train, test = ["so wonderful", "so horrible"] * 30, ["so wonderfully", "horrible"]
    found = baseline.predict(problem, train, np.array(labels * 30), test, LabelCounts())
    assert found == pytest.approx(np.array(labels, float), abs=0 if problem.has_classes else 1.5)


def test_the_baseline_has_a_bounded_sample_and_leaves_out_rows_without_weight(monkeypatch):
    monkeypatch.setattr(baseline, "MAX_ROWS", 8)
    texts = ["about a", "about b"] * 25
    train = split([0, 1] * 5 + [1, 0] * 20, text=texts, weight=[1] * 10 + [0] * 40)
    found = baseline.baseline_results(LabelCounts(), [(train, split([0, 1]))], 0, weighted=True)
    assert (found["baseline_train_samples"], found["baseline_accuracy"]) == (8, 1)


def test_the_baseline_pools_its_folds():
    train = split([0, 1] * 5)
    pairs = [(train, split([0, 1, 1])), (train, split([0], text=["about b"]))]
    assert baseline.baseline_results(LabelCounts(), pairs, 0)["baseline_accuracy"] == 3 / 4


def test_the_baselines_memory_does_not_grow_with_the_classes(monkeypatch):
    monkeypatch.setattr(baseline, "MAX_WEIGHTS", 100_000)
    texts = [" ".join(map(str, row)) for row in np.random.default_rng(0).integers(10**6, size=(400, 2))]

    def peak(classes):
        tracemalloc.start()
        baseline.predict(SingleLabelProblem(range(classes)), texts, np.arange(400) % classes, texts[:5], LabelCounts())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak(200) < 1.5 * peak(20)


# The best epoch


@pytest.mark.parametrize(
    ("rows", "weighting", "metric", "rare"),
    [
        ([50, 20], {}, "accuracy", ""),
        ([50, 10], {}, "macro_f1", "b"),
        ([50, 9, 2], {}, "macro_f1", "cb"),
        ([50, 40, 40, 40, 40, 2], {}, "accuracy", "f"),
        ([50, 20], {"class_weights": "balanced"}, "balanced_accuracy", ""),
        ([50, 20], {"class_weights": {"b": 3}}, "balanced_accuracy", ""),
    ],
)
def test_skewed_or_weighted_classes_are_not_judged_by_accuracy(rows, weighting, metric, rare):
    labels = np.arange(len(rows)).repeat(rows).tolist()
    counts = LabelCounts.from_split(split(labels, "abcdef"), WeightingConfig(**weighting))
    assert (SingleLabelProblem([]).epoch_metric(counts), counts.rare) == (metric, list(rare))


def test_a_tie_goes_to_the_lower_loss():
    args = SimpleNamespace(metric_for_best_model="accuracy", greater_is_better=True, save_strategy="epoch")
    trainer = SimpleNamespace(args=args, state=TrainerState())
    best = []
    for step, (accuracy, loss) in enumerate([(0.5, 0.1), (0.9, 0.6), (0.9, 0.4), (0.9, 0.5), (0.8, 0.2), (0.9, 0.3)]):
        metrics = {"eval_accuracy": accuracy, "eval_loss": loss}
        trainer.state.global_step = step
        trainer.state.log_history.append(metrics | {"step": step})
        LowerLossBreaksTies().on_evaluate(args, trainer.state, metrics=metrics)
        Trainer._determine_best_metric(trainer, metrics, None)
        best.append(trainer.state.best_global_step)
    assert (best, trainer.state.best_metric) == ([0, 1, 2, 2, 2, 5], 0.9)


def test_an_epochs_score_is_higher_the_better_and_comes_with_its_loss():
    problem = SingleLabelProblem("ab")
    epoch = Predictions(np.array([0, 1, 1]), np.log([[0.8, 0.2], [0.4, 0.6], [0.9, 0.1]]))
    loss = -np.log([0.8, 0.6, 0.1]).mean()
    assert epoch_score(problem, "accuracy", epoch) == pytest.approx((2 / 3, loss))
    assert epoch_score(problem, "loss", epoch) == pytest.approx((-loss, loss))
    assert epoch_score(problem, "worst_group_accuracy", epoch, np.array(list("xxx"))) == pytest.approx((0.5, loss))


# The summary


def summary(counts, true, predicted, **options):
    problem = SingleLabelProblem("ab")
    test = Predictions(np.array(true), np.eye(2)[predicted], options.pop("clusters", None))
    found = results.held_out_results(problem, counts, test, test, None, **options)
    found |= {"baseline_accuracy": 0.5, "baseline_macro_f1": 0.5, "baseline_train_samples": 9}
    return found, "\n".join(results.score_lines(found, problem))


def test_with_skewed_classes_the_summary_leads_with_them_and_does_not_scold():
    counts = LabelCounts({"a": 90, "b": 10})
    found, text = summary(counts, [0] * 90 + [1] * 10, [0] * 75 + [1] * 23 + [0] * 2)
    assert text.index("macro F1 is") < text.index("'b': recall 80.0% of 10 rows") < text.index("Accuracy")
    assert found["test_accuracy"] < found["test_majority_baseline"]
    assert results.why_useless(found) is None
    found, _ = summary(counts, [0] * 90 + [1] * 10, [0] * 100)
    assert "no better than always answering" in results.why_useless(found)
    assert found["test_never_predicted"] == {"b": 10}


def test_a_users_split_gets_the_figure_for_its_unseen_rows():
    unseen = np.arange(20) >= 12
    found, text = summary(LabelCounts(), [0] * 20, [0] * 14 + [1] * 6, unseen=unseen, clusters=np.arange(20) // 2)
    assert [found[f"test_{name}"] for name in ("accuracy", "accuracy_unseen", "samples_unseen")] == [0.7, 0.25, 8]
    assert "10 independent" in text and "On the 8 others, the model has an accuracy of 25.0%" in text
    assert "do not hold for new rows" in summary(LabelCounts(), [0] * 20, [0] * 20, unseen=unseen & False)[1]


@pytest.mark.parametrize(
    ("baseline_accuracy", "still_improving", "rows", "expected", "unexpected"),
    [
        (0.9, True, 600, "undertrained", "wrong labels"),
        (0.9, False, 600, "Try a larger encoder", "wrong labels"),
        (0.72, True, 600, "may be chance", "wrong labels"),
        (0.72, False, 600, "wrong labels", "undertrained"),
        (0.6, True, 600, "wrong labels", "baseline"),
        (0.72, False, 550, "may be chance", "wrong labels"),  # too few for twelve classes
    ],
)
def test_an_undertrained_model_is_told_from_wrong_labels(
    baseline_accuracy, still_improving, rows, expected, unexpected
):
    found = {"test_accuracy": 0.7, "test_accuracy_interval": [0.65, 0.75], "baseline_accuracy": baseline_accuracy}
    found |= {"still_improving": still_improving, "suspect_label_share": 0.2, "lead_metric": "accuracy"}
    found |= {"train_samples": rows}
    advice = " ".join(results.diagnosis(found, 12, word_model=False))
    assert expected in advice and unexpected not in advice
    assert results.diagnosis(found | {"baseline_accuracy": 0.6, "suspect_label_share": 0}, 12, False) == []
