import datasets
import numpy as np
import pandas as pd
import pytest
import torch

from iwfit_hf import (
    InputError,
    LossHistory,
    WeightingConfig,
    apply_corrections,
    report_table,
    train_word_tokenizer,
    write_report,
)
from iwfit_hf.cli import main

from tests.report.conftest import FORMULA
from tests.step.test_tasks import deberta
from tests.tiny import bert, cross_entropy, fit, make, rows


def test_the_table_has_every_row_and_points_back_to_the_file(job):
    folder, data = job
    table = report_table(folder.parent).sort_values("source_row", ignore_index=True)
    assert list(table.source_row) == list(data.index + 2)
    assert table[["text", "label", "shop"]].values.tolist() == data.values.tolist()
    for _, split in table.groupby("split"):
        assert sorted(split.error_rank) == list(range(1, len(split) + 1))
    assert (table.error_rank[:2] <= 75).all()
    assert list(table.preferred_label[:2]) == ["positive"] * 2


def test_no_cell_of_the_csv_is_a_formula(job):
    table = pd.read_csv(job[0] / "report.csv").set_index("source_row")
    assert table.text[3].startswith(f"'{FORMULA}")
    assert table.shop[3] == "'@1"
    assert table.mean_margin[3] < 0  # numbers stay numbers


def test_a_trainers_report_decodes_the_texts_and_ranks_validation_rows(tmp_path):
    tokenizer = train_word_tokenizer([" ".join(f"w{n}" for n in range(28))])
    trainer = fit(tmp_path, processing_class=tokenizer, eval_dataset=rows(7))
    assert write_report(trainer) == tmp_path / "_iwfit/report.html"
    table = pd.read_csv(tmp_path / "_iwfit/report.csv")
    assert list(table.split) == ["train"] * 20 + ["validation"] * 7
    assert table.text[0] == tokenizer.decode(rows()[0]["input_ids"], skip_special_tokens=True)
    logits = trainer.model.eval()(torch.tensor([row["input_ids"] for row in rows(7)])).logits
    final = cross_entropy(trainer.model, rows() + rows(7))[0].detach().numpy()
    np.testing.assert_allclose(table.final_loss, final, atol=1e-5)
    assert list(table.preferred_label[20:]) == [f"LABEL_{best}" for best in logits.argmax(1).tolist()]


def test_a_folder_of_another_task_takes_texts_and_ranks_by_the_history(tmp_path):
    data = [row | {"labels": row["labels"] / 3} for row in rows(extra=True)]
    trainer = fit(tmp_path, bert(num_labels=1), data, weighting=WeightingConfig(id_column="key"), learning_rate=0.01)
    assert "text 19" in write_report(tmp_path, [f"text {n}" for n in range(20)]).read_text()
    table = pd.read_csv(tmp_path / "_iwfit/report.csv")
    assert (table.id[3], table.text[3]) == ("row-é3", "text 3")
    assert list(table.error_rank) == list(table.early_loss.rank(ascending=False))
    np.testing.assert_allclose(table.mean_loss, trainer.loss_history.to_dataset()["mean_loss"])
    with pytest.raises(ValueError, match="1 texts for 20"):
        write_report(tmp_path, ["one"])


@pytest.mark.filterwarnings("ignore:A single pass has no history")
def test_without_the_model_rows_that_training_never_reached_have_no_rank(tmp_path):
    fit(tmp_path, max_steps=1)
    write_report(tmp_path)
    assert pd.read_csv(tmp_path / "_iwfit/report.csv").error_rank.isna().tolist() == [False] * 8 + [True] * 12


def test_columns_that_the_model_does_not_take_leave_the_final_loss_in_the_report(tmp_path):
    weighting = WeightingConfig(weight_column="w", id_column="key")
    trainer = fit(tmp_path, data=rows(extra=True), weighting=weighting, remove_unused_columns=False)
    final = cross_entropy(trainer.model.eval(), rows())[0].detach().numpy()
    np.testing.assert_allclose(report_table(trainer).final_loss, final, atol=1e-5)


def test_a_model_with_a_second_label_argument_is_reported_on_its_labels(tmp_path):
    class TwoHeads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = bert()

        def forward(self, input_ids, labels=None, topic_labels=None):
            output = self.inner(input_ids, labels=labels)
            extra = torch.nn.functional.cross_entropy(output.logits[:, :2], topic_labels)
            return {"loss": output.loss + extra, "logits": output.logits}

    data = [row | {"topic_labels": 1} for row in rows()]
    trainer = fit(tmp_path, TwoHeads(), data, weighting="uniform", warns="The loss differs")
    table = report_table(trainer)
    assert list(table.label) == [str(row["labels"]) for row in data]
    final = cross_entropy(trainer.model.inner.eval(), rows())[0].detach().numpy()
    np.testing.assert_allclose(table.final_loss, final, atol=1e-5)


def test_there_must_be_a_history(tmp_path):
    with pytest.raises(ValueError, match="Call train"):
        write_report(make(tmp_path))
    with pytest.raises(SystemExit, match="no loss history at"):
        main(["report", str(tmp_path)])


def with_ids(ids, column="id"):
    return datasets.Dataset.from_list(rows(len(ids))).add_column(column, ids)


@pytest.mark.parametrize("column", ["id", "key"])
def test_ids_are_the_users_own_in_every_split_and_corrections_follow_them(column, tmp_path):
    ids = np.random.default_rng(0).permutation(27)  # which could pass for positions
    data = datasets.DatasetDict(train=with_ids(ids[:20], column), validation=with_ids(ids[20:], column))
    named = {"id_column": column} if column != "id" else {}
    trainer = fit(tmp_path, data=data["train"], eval_dataset=data["validation"], weighting=WeightingConfig(**named))
    table = report_table(trainer)
    assert list(table.id) == list(ids) and "id_2" not in table
    assert list(report_table(tmp_path).id) == list(ids[:20])
    table.loc[[3, 22], "correction"] = "(drop)"
    table.to_csv(tmp_path / "c.csv", index=False)
    corrected = apply_corrections(data.shuffle(0), tmp_path / "c.csv", **named)
    assert {*corrected["train"][column], *corrected["validation"][column]} == set(np.delete(ids, [3, 22]))


def test_positions_are_not_taken_for_the_ids_that_the_data_had_before_tokenizing(tmp_path):
    table = report_table(fit(tmp_path))
    table.loc[3, "correction"] = "(drop)"
    assert 16 not in list(apply_corrections(with_ids(np.arange(20)[::-1]), table)["id"])


def test_a_reordered_training_set_is_joined_by_id_or_refused(tmp_path):
    hashes = pd.util.hash_array(np.arange(20))
    trainer = fit(tmp_path, data=with_ids(hashes))
    before = report_table(trainer).set_index("id")
    trainer.train_dataset = trainer.train_dataset.shuffle(0)
    after = report_table(trainer).set_index("id")
    assert list(before.index) == list(hashes) != list(after.index)
    pd.testing.assert_frame_equal(after.loc[hashes], before, atol=1e-5)

    trainer = fit(tmp_path, data=datasets.Dataset.from_list(rows()))
    trainer.train_dataset = trainer.train_dataset.shuffle(0)
    with pytest.raises(InputError, match="reordered"):
        report_table(trainer)


def test_a_new_trainer_with_the_saved_model_and_history_gives_the_same_report(tmp_path):
    first = fit(tmp_path, eval_dataset=rows(7))
    first.save_model()
    later = make(tmp_path, type(first.model).from_pretrained(tmp_path), eval_dataset=rows(7))
    later.loss_history = LossHistory.load(tmp_path)
    pd.testing.assert_frame_equal(report_table(later), report_table(first))
    assert write_report(later).read_text("utf-8") == write_report(first).read_text("utf-8")
    later.train_dataset = None
    with pytest.raises(InputError, match="no train_dataset"):
        report_table(later)


def test_soft_labels_have_the_final_loss_and_the_models_probabilities(tmp_path):
    data = [row | {"labels": [0.8 if row["labels"] == n else 0.1 for n in range(3)]} for row in rows()]
    trainer = fit(tmp_path, deberta(), data)
    write_report(trainer)
    table = report_table(trainer)
    log_probs = torch.tensor(trainer.predict(data).predictions).log_softmax(1).numpy()
    np.testing.assert_allclose(table.final_loss, -(log_probs * [row["labels"] for row in data]).sum(1), atol=1e-5)
    np.testing.assert_allclose(np.stack(table.prediction), np.exp(log_probs), atol=1e-5)
