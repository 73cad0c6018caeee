"""After a resume, and after loading the best epoch, every parameter is the checkpoint's, or the load has failed."""

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from iwfit_hf import FineTuningConfig

from tests.padding.support import tiny_config
from tests.tiny import assert_same_parameters, assert_same_run, bert, fit, make, rows

Auto = tf.AutoModelForSequenceClassification
CONTRARY = [row | {"labels": (row["labels"] + 1) % 3} for row in rows()]  # so that the first epoch is the best
EACH_EPOCH = {"save_strategy": "epoch", "eval_strategy": "epoch", "eval_dataset": CONTRARY, "epochs": 3}


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def with_old_names(weights):
    """As in bert-base-uncased."""
    return {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in weights.items()
    }


def opener(kind, folder):
    """Save a model whose weights `from_pretrained` renames, splits or merges, and return a function that opens it."""
    torch.manual_seed(0)
    if kind == "gamma":
        bert().save_pretrained(folder)
        rewrite(folder, with_old_names)
    else:
        Auto.from_config(tiny_config(kind)).save_pretrained(folder)
    assert load_file(folder / "model.safetensors").keys() != Auto.from_pretrained(folder).state_dict().keys()
    return lambda: Auto.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "averaged"), [("gamma", False), ("gamma", True), ("nomic_bert", True), ("mixtral", False)]
)
def test_converted_weights_are_loaded(kind, averaged, tmp_path):
    start = opener(kind, tmp_path / "start")
    options = EACH_EPOCH | {"finetuning": FineTuningConfig(average_parameters=averaged), "learning_rate": 0.05}
    whole = fit(tmp_path / "whole", start(), **options)
    resumed = fit(tmp_path / "resumed", start(), resume=str(tmp_path / "whole/checkpoint-3"), **options)
    assert_same_run(resumed, whole)

    first_is_best = {"metric_for_best_model": "first", "compute_metrics": lambda _: {"first": 1}}
    best = fit(tmp_path / "best", start(), load_best_model_at_end=True, **first_is_best, **options)
    assert_same_parameters(best, Auto.from_pretrained(tmp_path / "whole/checkpoint-3"), tolerance=0)


def test_a_checkpoint_with_old_names_loads_into_a_model_with_new_ones(tmp_path):
    whole = fit(tmp_path, **EACH_EPOCH)
    rewrite(tmp_path / "checkpoint-3", with_old_names)
    assert_same_run(fit(tmp_path / "resumed", resume=str(tmp_path / "checkpoint-3"), **EACH_EPOCH), whole)


def test_a_checkpoint_in_shards_is_loaded(tmp_path):
    start = opener("gamma", tmp_path / "start")
    whole = fit(tmp_path, start(), **EACH_EPOCH)
    checkpoint = tmp_path / "checkpoint-3"
    saved = Auto.from_pretrained(checkpoint)
    saved.save_pretrained(checkpoint, max_shard_size="2KB")
    (checkpoint / "model.safetensors").unlink(missing_ok=True)
    assert_same_run(fit(tmp_path / "resumed", start(), resume=str(checkpoint), **EACH_EPOCH), whole)


@pytest.mark.parametrize("kind", ["gamma", "nomic_bert"])
def test_a_missing_weight_is_refused_by_name(kind, tmp_path):
    start = opener(kind, tmp_path / "start")
    fit(tmp_path, start(), weighting="loss", epochs=1, save_strategy="epoch")
    rewrite(tmp_path / "checkpoint-3", lambda weights: {k: v for k, v in weights.items() if k != "classifier.bias"})
    with pytest.raises(ValueError, match="checkpoint-3 lacks the weights classifier.bias"):
        fit(tmp_path, start(), resume=True)


def lora(start):
    torch.manual_seed(0)
    return peft.get_peft_model(start(), peft.LoraConfig(task_type="SEQ_CLS", r=2))


@pytest.mark.parametrize("averaged", [False, True])
def test_lora_on_renamed_weights(averaged, tmp_path):
    start = opener("gamma", tmp_path / "start")
    options = EACH_EPOCH | {
        "finetuning": FineTuningConfig(average_parameters=averaged),
        "load_best_model_at_end": True,
    }
    whole = fit(tmp_path / "whole", lora(start), **options)
    assert whole.state.best_global_step < whole.state.global_step
    saved = peft.PeftModel.from_pretrained(start(), whole.state.best_model_checkpoint)
    assert_same_parameters(whole, saved, tolerance=0)
    assert_same_run(
        fit(tmp_path / "again", lora(start), resume=str(tmp_path / "whole/checkpoint-3"), **options), whole
    )


ADAPTERS = {
    "dora": lambda: peft.LoraConfig(task_type="SEQ_CLS", use_dora=True, bias="all", trainable_token_indices=[1, 2]),
    "saved_modules": lambda: peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=["word_embeddings", "pooler"]),
    "ia3": lambda: peft.IA3Config(task_type="SEQ_CLS"),
    "prompt": lambda: peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_other_adapters_resume_and_load_their_best_epoch(name, tmp_path):
    options = EACH_EPOCH | {"load_best_model_at_end": True, "learning_rate": 0.05}
    whole = fit(tmp_path, peft.get_peft_model(bert(), ADAPTERS[name]()), **options)
    resumed = peft.get_peft_model(bert(), ADAPTERS[name]())
    assert_same_run(fit(tmp_path / "again", resumed, resume=str(tmp_path / "checkpoint-3"), **options), whole)


def test_a_trained_weight_that_peft_does_not_save_is_refused(tmp_path):
    def model():
        adapted = lora(bert)
        adapted.bert.pooler.requires_grad_(True)
        return adapted

    fit(tmp_path, model(), **EACH_EPOCH)
    with pytest.raises(ValueError, match="lacks the trained weights .*pooler.dense.weight.*modules_to_save"):
        make(tmp_path, model()).train(True)


@pytest.mark.parametrize("step", [4, 5, 12])
def test_train_loss_covers_the_steps_before_a_resume(step, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1, "logging_steps": 2}
    whole = make(tmp_path / "whole", **options).train()
    trainer = make(tmp_path / "resumed", **options)
    resumed = trainer.train(str(tmp_path / f"whole/checkpoint-{step}"))
    losses = [resumed.training_loss, resumed.metrics["train_loss"], trainer.state.log_history[-1]["train_loss"]]
    assert losses == pytest.approx([whole.training_loss] * 3)
    if step < 12:
        twice = make(tmp_path / "twice", **options).train(str(tmp_path / "resumed/checkpoint-8"))
        assert twice.training_loss == pytest.approx(whole.training_loss)
