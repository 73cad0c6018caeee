import re
import shutil

import pandas as pd
import pytest
import torch
from huggingface_hub import ModelCard
from transformers import BertForSequenceClassification, EarlyStoppingCallback, T5Config, T5ForConditionalGeneration

from iwfit_hf import FineTuningConfig, WeightingConfig

from tests.commands import run
from tests.tiny import bert, fit, make, rows

MARKUP = "`<img src=x>|[a](b)"
SCORED = {"eval_dataset": rows(6), "eval_strategy": "epoch", "epochs": 3}


def card(trainer, **options):
    trainer.create_model_card(**options)
    return ModelCard.load(f"{trainer.args.output_dir}/README.md")


@pytest.mark.parametrize("best", [True, False])
def test_the_results_are_those_of_the_model_that_is_kept(best, tmp_path):
    choice = {"load_best_model_at_end": best, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = fit(tmp_path, save_strategy="epoch", **SCORED, **choice)
    assert trainer.state.best_global_step < trainer.state.global_step
    stated = float(re.search(r"- Loss: (\S+)", card(trainer).text)[1])
    assert stated == pytest.approx(trainer.predict(rows(6)).metrics["test_loss"], abs=1e-4)


def test_the_card_names_the_start_the_optimizer_and_the_schedule_that_were_used(tmp_path):
    options = {"optimizer_cls_and_kwargs": (torch.optim.Adam, {"lr": 0.01}), "lr_scheduler_type": "linear"}
    trainer = fit(tmp_path / "a", finetuning=FineTuningConfig(slanted_triangular=True), weight_decay=0.5, **options)
    text = card(trainer).text
    assert "- optimizer: Adam with betas=(0.9, 0.999), eps=1e-08, weight_decay=0.5\n" in text
    assert "- lr_scheduler_type: slanted_triangular" in text
    assert "trained from scratch" in text and "huggingface.co/)" not in text
    assert card(trainer, finetuned_from="some/base", license="mit").data.base_model == "some/base"
    trainer.save_model()
    assert "from a local model" in card(fit(tmp_path / "b", type(trainer.model).from_pretrained(tmp_path / "a"))).text


def test_lists_are_left_out_and_labels_stay_text(tmp_path):
    def metrics(_):
        return {"f1": [0.5, 1.0], f"recall_{MARKUP}": 0.25}

    model = bert(id2label={0: MARKUP, 1: "b", 2: "c"})
    weighting = WeightingConfig(class_weights={MARKUP: 2})
    trainer = fit(tmp_path / "<b>", model, weighting=weighting, compute_metrics=metrics, **SCORED)
    trainer.log(trainer.predict(rows(6)).metrics)
    text = card(trainer).text
    assert not re.search(r"<img|<b>|\[a\]", text)
    assert "- test_recall_&#96;&#60;img src=x&#62;&#124;&#91;a&#93;(b): 0.2500" in text


def test_the_tables_columns_keep_their_places_after_a_resume(tmp_path):
    options = SCORED | {"save_strategy": "epoch", "compute_metrics": lambda _: {"accuracy": 0.25}}
    fit(tmp_path, **options)
    text = card(fit(tmp_path, resume=str(tmp_path / "checkpoint-3"), **options)).text
    header, _, *lines = (re.findall(r"[^|]+", line) for line in text.splitlines() if line.startswith("|"))
    assert [line[[cell.strip() for cell in header].index("Accuracy")].strip() for line in lines] == ["0.25"] * 3


def test_an_encoder_decoder_gets_no_tag_that_would_load_its_decoder_alone(tmp_path):
    config = T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    assert card(make(tmp_path, T5ForConditionalGeneration(config))).data.pipeline_tag is None


def test_the_epochs_are_those_that_ran(tmp_path):
    choice = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_strategy": "epoch"}
    scores = iter([1, 3, 2, 2])
    options = SCORED | choice | {"epochs": 50, "compute_metrics": lambda _: {"score": next(scores)}}
    text = card(fit(tmp_path, weighting="uniform", callbacks=[EarlyStoppingCallback(2)], **options)).text
    assert "Training ran for 4 epochs. This is the model of epoch 2" in text
    assert "- num_epochs: 4, of at most 50" in text


def test_the_path_of_a_starting_model_that_is_gone_stays_out(tmp_path):
    bert().save_pretrained(tmp_path / "secret")
    model = BertForSequenceClassification.from_pretrained(tmp_path / "secret")
    shutil.rmtree(tmp_path / "secret")
    written = card(make(tmp_path / "out", model))
    assert "secret" not in str(written) and "from a local model" in written.text


def test_a_jobs_card_says_what_the_model_is(tmp_path):
    for name in ("source", "target"):
        texts = [(f"{word} {word} {name}word{n}", word) for n in range(40) for word in ("good", "bad")]
        pd.DataFrame(texts, columns=["text", "label"]).to_csv(tmp_path / f"secret-{name}.csv", index=False)
    data = f"--source {tmp_path}/secret-source.csv --target {tmp_path}/secret-target.csv --source_epochs 1"
    results = run(f"train --model_name_or_path lstm {data} --num_train_epochs 3 --folds 2", str(tmp_path / "out"))
    written = ModelCard.load(tmp_path / "out/README.md")
    low, high = results["test_accuracy_interval"]
    for fact in [
        "`LSTMForSequenceClassification`",
        "The labels are: bad, good.",
        "- Pre-trained",
        "- rule: `soft_mixing`",
        f"Training ran for {results['epochs_trained']:g} epoch",
        "2-fold cross-validation: each of 80 rows",
        f"| this model | {results['test_accuracy']:.4f} (95% interval: {low:.4f} to {high:.4f}) |",
    ]:
        assert fact in written.text
    assert not re.search(rf"secret|word\d|{tmp_path}|scratch|unknown|More information", str(written))
    stated = {result.metric_type: result.metric_value for result in written.data.eval_results}
    assert stated == {name: results[f"test_{name}"] for name in {*stated, "accuracy", "macro_f1"}}
    assert (written.data.pipeline_tag, written.data.base_model) == ("text-classification", None)
