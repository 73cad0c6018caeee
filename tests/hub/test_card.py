import re

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import T5Config, T5ForConditionalGeneration

from iwfit_hf import FineTuningConfig, WeightingConfig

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
