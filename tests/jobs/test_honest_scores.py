"""No text that is scored was trained on, wherever it came from."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from iwfit_hf import ULMFiTJob
from iwfit_hf.data.splits import FOLD
from iwfit_hf.jobs.defaults import transfer_settings
from iwfit_hf.jobs.seen_texts import FILE, SeenTexts
from iwfit_hf.jobs.target import read_target
from iwfit_hf.utils.messages import InputError

from tests.commands import run
from tests.evaluation.test_evaluation import evaluate

CNN = "train --model_name_or_path cnn --max_seq_length 9 --rule uniform"
FURTHER = "train --model_name_or_path first --rule uniform --max_steps 1"


def random_rows(count, seed=0):
    """No model can do better than chance on these, except by having seen them."""
    rng = np.random.default_rng(seed)
    texts = [" ".join(f"w{word}" for word in row) for row in rng.integers(300, size=(count, 6))]
    return pd.DataFrame({"text": texts, "label": rng.choice(["a", "b"], count)})


def splits(folder):
    rows = pd.read_parquet(f"{folder}/_iwfit/rows.parquet")
    return {name: set(part.text) for name, part in rows.groupby("iwfit:split")}


def test_held_out_texts_are_left_out_of_training_and_of_the_source():
    rows = random_rows(400)
    rows.assign(text=rows.text.str.upper()).to_csv("target/train.csv", index=False)
    rows[:100].to_csv("target/test.csv", index=False)
    rows[100:150].to_csv("target/validation.csv", index=False)
    rows.to_csv("source.csv", index=False)
    line = f"{CNN} --target target --source source.csv --learning_rate 0.005 --num_train_epochs 8"
    found = run(line)
    assert (found["train_samples"], found["left_out_train_samples"]) == (250, 150)
    assert 110 <= found["left_out_source_samples"] <= 150  # the others are among its own validation rows
    assert max(found["test_accuracy"], found["baseline_accuracy"]) < 0.65
    with pytest.warns(UserWarning, match="also appear in the validation or test rows"):
        assert run(f"{line} --no_drop_overlap", "flattered")["test_accuracy"] > 0.9


def target_of(source, **flags):
    return read_target(source, transfer_settings({"target": "rows", **flags}, {}), None, folds_by_default=True)


@pytest.mark.parametrize("folds", [0, None])
@pytest.mark.parametrize("flag", [None, "Ticket", "none"])
def test_a_tickets_rows_stay_in_one_split_or_fold(flag, folds):
    tickets = np.arange(200) // 4
    target = target_of(random_rows(200).assign(ticket=tickets, label=tickets % 2), keep_together=flag, folds=folds)
    rows = pd.concat(split.to_pandas().assign(split=name) for name, split in target.splits.items())
    parts = rows.groupby("ticket")["split" if folds == 0 else FOLD].nunique()
    assert (target.folds, parts.max() == 1) == (0 if folds == 0 else 5, flag != "none")


def test_given_splits_stay_as_they_are_and_their_near_copies_are_marked():
    train, test = pd.read_csv("target/train.csv"), pd.read_csv("target/test.csv")[:20]
    copies = train[:5].assign(text="Hi Anna, " + train.text[:5])
    target = target_of({"train": train, "validation": test[10:], "test": pd.concat([copies, test[:10]])})
    assert target.splits.num_rows == {"train": 200, "validation": 10, "test": 15}
    assert target.unseen_test.tolist() == [False] * 5 + [True] * 10


@pytest.mark.parametrize("labels", [["a"] * 40, [["a", "b"]] * 40])
def test_no_job_trains_on_one_class(labels):
    with pytest.raises(InputError, match="has one class only"):
        target_of({"train": random_rows(40).assign(label=labels), "test": random_rows(10, seed=1)})


def test_a_text_on_both_sides_of_a_date_is_not_trained_on():
    rows = random_rows(100)
    rows = pd.concat([rows, rows[:7]]).assign(day=pd.date_range("2024-01-01", periods=107))
    rows.to_csv("dated.csv", index=False)
    assert run(f"{CNN} --target dated.csv --date_column day --max_steps 1")["left_out_train_samples"] == 7
    found = splits("out")
    assert not found["train"] & (found["validation"] | found["test"])


@pytest.mark.parametrize("start", ["first", "first/checkpoint-1", "first/_stages/source", "released"])
def test_rows_keep_their_split_when_a_model_is_trained_further(start):
    random_rows(200).to_csv("rows.csv", index=False)
    random_rows(50, seed=2).to_csv("source.csv", index=False)
    run(f"{CNN} --target rows.csv --source source.csv --source_epochs 1 --max_steps 1 --save_total_limit 1", "first")
    shutil.copytree("first", "released", ignore=shutil.ignore_patterns(Path(FILE).name))
    pd.concat([random_rows(100, seed=1), random_rows(200)]).to_csv("rows.csv", index=False)
    run(f"{FURTHER} --target rows.csv --data_seed 5 --model_name_or_path {start}")
    before, after = splits("first"), splits("out")
    assert all(before[name] < after[name] for name in before)
    assert [len(after[name]) for name in ("train", "validation", "test")] == [240, 30, 30]


@pytest.mark.filterwarnings("ignore:.*unknown to the tokenizer")
def test_given_test_rows_that_an_earlier_job_trained_on_are_not_scored():
    test = pd.read_csv("target/test.csv")
    pd.concat([random_rows(80).assign(label=["neutral", "positive"] * 40), test[:20]]).to_csv("old.csv", index=False)
    run(f"{CNN} --target old.csv --max_steps 1", "oldest")
    run(f"{FURTHER} --model_name_or_path oldest --target source.csv", "first")
    found = run(f"{FURTHER} --target target")
    seen = len(splits("oldest")["train"] & set(test.text))
    assert (found["left_out_test_samples"], found["test_samples"]) == (seen, 60 - seen)
    assert seen > 10
    with pytest.warns(UserWarning) as caught:
        assert evaluate("out target/test.csv")["unseen"]["accuracy"] == found["test_accuracy"]
    assert any(f"{seen} scored texts also appear in the training rows of out" in str(one.message) for one in caught)


def test_a_job_without_any_unseen_test_row_is_refused():
    run(f"{CNN} --target target --max_steps 1", "first")
    pd.read_csv("target/train.csv").to_csv("trained.csv", index=False)
    with pytest.raises(SystemExit, match="too few to cut out a validation split.*starting model was trained on"):
        run(f"{FURTHER} --target trained.csv")
    shutil.copy("trained.csv", "target/test.csv")
    with pytest.raises(SystemExit, match="Every test text also appears in the starting model's training rows"):
        run(f"{FURTHER} --target target")


def test_a_language_model_never_reads_a_held_out_text():
    test = pd.read_csv("target/test.csv")
    pd.concat([pd.read_csv("target/train.csv"), test.assign(label="")]).to_csv("target/train.csv", index=False)
    Path("corpus.txt").write_text("\n".join([*test.text, *pd.read_csv("source.csv").text]))
    job = ULMFiTJob.from_command_line(["--target", "target", "--general", "corpus.txt", "--use_cpu"])
    assert len(job._texts) == 200
    assert not set(test.text) & {*job._texts, *job._corpus}
    Path("corpus.txt").write_text("\n".join(test.text))
    with pytest.raises(SystemExit, match="Every text of corpus.txt also appears in the validation or test rows"):
        ULMFiTJob.from_command_line(["--target", "target", "--general", "corpus.txt", "--use_cpu"])


def test_the_stored_hashes_of_version_1_open():
    seen = SeenTexts.from_model(str(Path(__file__).parents[1] / "fixtures/v3/job"))
    rows = pd.read_csv(Path(__file__).parents[1] / "fixtures/v2/job/rows.csv")
    assert len(seen.train) + len(seen.validation) + len(seen.test) == rows.text.nunique()
    assert list(seen.trained) == list(seen.train)
