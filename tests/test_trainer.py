"""The rest of Trainer's features, and subclassing."""

import copy
import inspect

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import BertForSequenceClassification, EarlyStoppingCallback, Trainer, default_data_collator

from iwfit_hf import InstanceWeightedTrainer, LSTMConfig, LSTMForSequenceClassification, WeightingConfig
from iwfit_hf.evaluation.passes import predict_batches

from tests.tiny import (
    assert_same_parameters,
    assert_same_run,
    bert,
    cross_entropy,
    fit,
    make,
    penalty,
    reference,
    rows,
)

OVERRIDDEN = [
    name
    for name, member in vars(InstanceWeightedTrainer).items()
    if inspect.isfunction(member) and hasattr(Trainer, name)
]


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_each_override_takes_what_trainer_passes(name):  # transformers 36331, 47688
    ours = inspect.signature(getattr(InstanceWeightedTrainer, name), follow_wrapped=False)
    stock = inspect.signature(getattr(Trainer, name))
    named = [p.name for p in ours.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert named == list(stock.parameters)[: len(named)]
    ours.bind(**dict.fromkeys(stock.parameters))


def test_few_private_methods_are_overridden():
    assert {name for name in OVERRIDDEN if name.startswith("_")} == {
        "__init__",
        "_get_dataloader",
        "_save_checkpoint",
        "_load_from_checkpoint",
        "_load_best_model",
    }


def test_every_method_that_calls_super_still_overrides_one():
    methods = {name: member for name, member in vars(InstanceWeightedTrainer).items() if inspect.isfunction(member)}
    assert {
        name for name, member in methods.items() if f"super().{name}" in inspect.getsource(member.__code__)
    } == set(OVERRIDDEN)


@pytest.mark.parametrize(
    "options",
    [{"gradient_checkpointing": True}, {"torch_compile": True, "torch_compile_backend": "aot_eager"}],
    ids=["checkpointing", "compile"],
)
def test_features_that_change_no_result(options, tmp_path):
    trainer = fit(tmp_path, data=rows(16), batch=4, accumulate=2, **options)
    assert_same_parameters(trainer, reference(bert(), rows(16))[0])


def test_our_models_compile(tmp_path):
    model = LSTMForSequenceClassification(LSTMConfig(vocab_size=30, hidden_size=4, dropout=0.0, num_labels=3))
    expected, _ = reference(model, rows(16))
    assert_same_parameters(fit(tmp_path, model, rows(16), torch_compile=True, torch_compile_backend="eager"), expected)


def test_bf16_equals_the_plain_loop_under_autocast(tmp_path):
    def autocast(model, batch):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return cross_entropy(model, batch)

    expected, _ = reference(bert(), rows(8), epochs=3, row_losses=autocast)
    assert_same_parameters(fit(tmp_path, data=rows(8), epochs=3, bf16=True), expected, 1e-4)


def test_a_gradient_scaler_changes_nothing(tmp_path):
    """fp16's loss scaling, which Accelerate turns on for GPUs only."""
    trainer = make(tmp_path, batch=2, accumulate=4, max_grad_norm=0.5)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    trainer.train()
    assert_same_run(trainer, fit(tmp_path, max_grad_norm=0.5))


def test_data_parallel_outputs_hold_no_auxiliary_loss(tmp_path):  # transformers 30445
    class Replicated(BertForSequenceClassification):
        def forward(self, input_ids, labels):
            run = super().forward
            replicas = [
                run(ids, labels=replica_labels) for ids, replica_labels in zip(input_ids.chunk(2), labels.chunk(2))
            ]
            return torch.stack([one.loss for one in replicas]), torch.cat([one.logits for one in replicas])

    trainer = make(tmp_path, bert(Replicated), rows(17), batch=3)
    trainer.args._n_gpu, trainer._train_batch_size = 2, 5  # without a GPU, DataParallel calls the model as it is
    trainer.train()
    assert_same_parameters(trainer, reference(bert(), rows(17), batch=5)[0])


def test_data_parallel_runs_in_mixed_precision(tmp_path):
    def dtypes(n_gpu):
        trainer = make(tmp_path, bf16=True, weighting="loss", max_steps=1)
        trainer.args._n_gpu = n_gpu
        seen = []
        trainer.model.classifier.register_forward_hook(lambda *call: seen.append(call[2].dtype))
        trainer.train()
        return seen[0], trainer.predict(rows(4)).predictions.dtype, seen[-1]

    assert dtypes(2) == dtypes(0) == (torch.bfloat16, np.float32, torch.bfloat16)


def lora():
    return get_peft_model(bert(), LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"]))


def test_lora_equals_the_plain_loop(tmp_path):
    assert_same_parameters(fit(tmp_path, lora(), batch=4, accumulate=2), reference(lora(), rows())[0])


def test_early_stopping_loads_the_best_lora_model(tmp_path):  # transformers 38130
    contrary = [row | {"labels": (row["labels"] + 1) % 3} for row in rows()]
    best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = fit(tmp_path, lora(), eval_dataset=contrary, callbacks=[EarlyStoppingCallback(2)], epochs=30, **best)
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(min(losses))
    assert set(trainer.loss_history.to_dataset()["visits"]) == {len(losses)} != {30}


def test_each_trial_of_a_search_starts_afresh(tmp_path):
    trainer = make(tmp_path, model_init=lambda: bert(), eval_dataset=rows(4))
    space = lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.1)}  # noqa: E731
    best = trainer.hyperparameter_search(space, n_trials=2, backend="optuna")
    alone = fit(tmp_path / "alone", **best.hyperparameters)
    assert best.objective == pytest.approx(alone.evaluate(rows(4))["eval_loss"], abs=1e-5)
    assert (tmp_path / f"run-{best.run_id}/_iwfit").is_dir()


def test_a_second_train_starts_a_new_history(tmp_path):
    trainer = fit(tmp_path)
    expected = fit(tmp_path, copy.deepcopy(trainer.model))
    trainer.train()
    assert_same_run(trainer, expected)


def test_a_retry_at_a_smaller_batch_starts_afresh(tmp_path):
    def cramped(batch):
        if len(batch) > 7:
            raise RuntimeError("CUDA out of memory.")
        return default_data_collator(batch)

    assert_same_run(fit(tmp_path, data_collator=cramped, auto_find_batch_size=True), fit(tmp_path, batch=7))


def test_a_subclass_may_run_the_model_twice(tmp_path):
    class Twice(InstanceWeightedTrainer):
        def compute_loss(self, *args, **kwargs):
            return (super().compute_loss(*args, **kwargs) + super().compute_loss(*args, **kwargs)) / 2

    assert_same_run(fit(tmp_path, cls=Twice, batch=4, accumulate=2), fit(tmp_path))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"compute_loss": lambda self, model, inputs, **_: model(**inputs).loss}, "must call super"),
        ({"get_train_dataloader": lambda self: DataLoader(rows(), 8, collate_fn=default_data_collator)}, "which rows"),
        ({"get_cp_size": lambda self: 2}, "needs whole rows"),
    ],
)
def test_a_set_up_that_would_train_unweighted_is_refused(override, message, tmp_path):
    model = bert()
    with pytest.raises((ValueError, RuntimeError), match=message):
        fit(tmp_path, model, cls=type("Custom", (InstanceWeightedTrainer,), override))
    assert_same_parameters(model, bert(), 0)


def test_a_subclass_may_replace_training_step(tmp_path):
    class Own(InstanceWeightedTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model.train(), inputs) / self.current_gradient_accumulation_steps
            self.accelerator.backward(loss)
            return loss.detach()

    assert_same_parameters(fit(tmp_path, cls=Own, batch=4, accumulate=2), reference(bert(), rows())[0])


def test_it_says_once_which_rule_it_weights_by(tmp_path, capsys):
    fit(tmp_path).train()
    assert capsys.readouterr().out.count('Weighting rows by the rule "soft_mixing"') == 1


def test_the_report_takes_the_logits_and_the_labels_by_name(tmp_path):
    class TwoLabels(BertForSequenceClassification):
        def forward(self, input_ids, labels, topic_labels):
            output = super().forward(input_ids, labels=labels)
            term = penalty(self)
            return {"loss": output.loss + term, "aux_loss": term, "logits": output.logits}

    data = [row | {"topic_labels": 1} for row in rows(extra=True)]
    weighting = WeightingConfig(weight_column="w", id_column="key")
    trainer = fit(tmp_path, bert(TwoLabels), data, weighting=weighting, remove_unused_columns=False)
    output = predict_batches(trainer, data, lambda logits, labels: F.cross_entropy(logits, labels, reduction="none"))
    with torch.no_grad():
        logits = trainer.model(**default_data_collator([row | {"topic_labels": 1} for row in rows()]))["logits"]
    expected = F.cross_entropy(logits, torch.tensor([row["labels"] for row in data]), reduction="none")
    assert np.concatenate(output.predictions) == pytest.approx(expected.numpy(), abs=1e-5)
    assert "prediction_step" not in vars(trainer)
