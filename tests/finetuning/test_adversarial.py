"""The adversarial pass against its definition, written out for one row at a time."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers as tf

import iwfit_hf
from iwfit_hf import FineTuningConfig, InstanceWeightedTrainer, WeightingConfig
from iwfit_hf.finetuning.adversarial import AdversarialPass
from iwfit_hf.step.tasks import LossInputs, RowScores

from tests.step.test_skipping_padding import CASES, bert, labelled
from tests.step.test_tasks import llama
from tests.tiny import (
    VOCAB,
    assert_same_parameters,
    assert_same_run,
    fit,
    make,
    pad,
    penalty,
    ragged,
    reference,
    rows,
    skipping_as_for_a_wide_model,
)

RADIUS = 0.1
ON = FineTuningConfig(adversarial=RADIUS)
SIZES = {"vocab_size": VOCAB, "num_labels": 3, "embedding_size": 6, "classifier_size": 5}


def built(config):
    torch.manual_seed(0)
    return tf.AutoModelForSequenceClassification.from_config(config)


def cnn():
    return built(iwfit_hf.TextCNNConfig(num_filters=4, kernel_sizes=[2, 3], dropout=0.0, **SIZES))


def lstm():
    return built(iwfit_hf.LSTMConfig(hidden_size=5, dropout=0.0, **SIZES))


def xlnet():
    return built(
        tf.XLNetConfig(
            vocab_size=VOCAB,
            d_model=8,
            n_layer=1,
            n_head=2,
            d_inner=8,
            num_labels=3,
            dropout=0.0,
            summary_last_dropout=0.0,
            initializer_range=0.3,
        )
    )


def from_vectors(model, vectors, labels):
    """One unpadded row's loss. The word models are spelt out in torch's own layers."""
    if isinstance(model, iwfit_hf.TextCNNForSequenceClassification):
        ends = (torch.nn.functional.pad(vectors.mT, (0, conv.kernel_size[0] - 1)) for conv in model.model.convs)
        features = torch.cat([conv(end).amax(2) for conv, end in zip(model.model.convs, ends)], 1).relu()
    elif isinstance(model, iwfit_hf.LSTMForSequenceClassification):
        features = model.model.lstm(vectors)[0].mean(1)
    else:
        return model(inputs_embeds=vectors, labels=labels).loss
    return torch.nn.functional.cross_entropy(model.classifier(features), labels)


def both_losses(model, batch, first_target=0, easing=0):
    """Each has the clean loss's value, which is weighed and recorded, and the gradient of the two losses' mean."""
    losses = []
    counts = []
    for row in batch:
        vectors = model.get_input_embeddings()(torch.tensor([row["input_ids"]]))
        labels = torch.tensor([row["labels"]])
        zeros = torch.zeros_like(vectors, requires_grad=True)
        clean = from_vectors(model, vectors + zeros, labels)
        [slope] = torch.autograd.grad(clean, zeros, retain_graph=True)
        shift = (
            RADIUS * (-easing * clean.detach()).exp() * vectors.detach().norm() * slope / slope.norm().clamp(min=1e-30)
        )
        mean = (clean + from_vectors(model, vectors + shift, labels)) / 2
        losses.append(mean - mean.detach() + clean.detach())
        counts.append(labels[..., first_target:].numel())
    return torch.stack(losses), counts


def lora():
    return peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS", r=2))


def frozen_embedding():
    model = bert()
    model.bert.embeddings.requires_grad_(False)
    return model


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("build", [bert, cnn, lstm, xlnet, lora, frozen_embedding])
def test_classifiers_follow_the_definition(build, accumulate, tmp_path):
    model = build()
    data = ragged(20, 12)
    expected, history = reference(model, data, epochs=3, row_losses=both_losses)
    plain = reference(model, data, epochs=3, row_losses=clean_losses)[0]
    options = {"batch": 8 // accumulate, "accumulate": accumulate, "epochs": 3}
    collator = partial(pad, side="left" if build is xlnet else "right")
    trainer = fit(tmp_path, model, data, data_collator=collator, finetuning=ON, **options)
    assert_same_parameters(trainer, expected)
    means = [sum(losses) / len(losses) for losses in history.values()]
    assert list(trainer.loss_history.to_dataset()["mean_loss"]) == pytest.approx(means, abs=1e-5)
    with pytest.raises(AssertionError):
        assert_same_parameters(trainer, plain)


@pytest.mark.parametrize("build", [bert, cnn])
def test_easing_moves_a_badly_fitted_row_less(build, tmp_path):
    model = build()
    data = ragged(20, 12)
    expected = reference(model, data, epochs=3, row_losses=partial(both_losses, easing=2))[0]
    eased = FineTuningConfig(adversarial=RADIUS, adversarial_easing=2)
    trainer = fit(tmp_path, model, data, data_collator=pad, finetuning=eased, batch=4, accumulate=2, epochs=3)
    assert_same_parameters(trainer, expected)


def clean_losses(model, batch):
    return torch.stack([model(**pad([row])).loss for row in batch]), [1] * len(batch)


@pytest.mark.parametrize("joined", [False, True])
def test_a_causal_model_follows_it_padded_or_joined(joined, tmp_path):
    model = llama()
    data = [row | {"labels": row["input_ids"]} for row in ragged(40, 12) if len(row["input_ids"]) > 1]
    model.config.use_cache = False
    losses = partial(both_losses, first_target=1)
    expected = reference(model, data, epochs=3, row_losses=losses)[0]
    collator = tf.DataCollatorWithFlattening() if joined else pad
    assert_same_parameters(fit(tmp_path, model, data, data_collator=collator, finetuning=ON, epochs=3), expected, 1e-4)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:Padding is not skipped")
def test_skipping_padding_and_accumulation_change_nothing_on_any_task(case, tmp_path):
    build, label, collator = CASES[case]
    options = {"data": labelled(label, 16), "data_collator": collator, "learning_rate": 0.02, "epochs": 3}
    cut = {} if case == "multiple_choice" else {"batch": 4, "accumulate": 2}
    with skipping_as_for_a_wide_model():
        ours = fit(tmp_path, build(), finetuning=ON, **options, **cut)
    whole = fit(tmp_path, build(), finetuning=FineTuningConfig(skip_padding=False, adversarial=RADIUS), **options)
    assert_same_run(ours, whole)
    with pytest.raises(AssertionError):
        assert_same_parameters(ours, fit(tmp_path, build(), **options))


def test_the_log_has_the_unperturbed_loss(tmp_path):
    first, second = (fit(tmp_path, finetuning=one, logging_steps=1, batch=4, accumulate=2) for one in (ON, None))
    assert first.state.log_history[0]["loss"] == pytest.approx(second.state.log_history[0]["loss"], abs=1e-5)


def test_a_subclass_term_counts_once(tmp_path):
    class Penalising(InstanceWeightedTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs) + penalty(model)

    expected = reference(bert(), rows(), row_losses=both_losses, penalty=penalty)[0]
    assert_same_parameters(fit(tmp_path, bert(), cls=Penalising, finetuning=ON), expected)


def test_a_row_of_weight_zero_is_as_good_as_left_out(tmp_path):
    data = rows(8, extra=True)
    options = {"weighting": WeightingConfig("uniform", weight_column="w"), "finetuning": ON}
    kept = [row for row in data if row["w"]]
    assert_same_parameters(fit(tmp_path, data=data, **options), fit(tmp_path, data=kept, **options))


@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"gradient_checkpointing": True}])
def test_a_resume_is_exact_with_dropout(options, tmp_path):
    options = options | {
        "finetuning": ON,
        "data": ragged(),
        "data_collator": pad,
        "save_strategy": "steps",
        "save_steps": 4,
    }
    whole = fit(tmp_path / "whole", bert(dropout=0.2), **options)
    assert_same_run(fit(tmp_path, bert(dropout=0.2), resume=str(tmp_path / "whole/checkpoint-4"), **options), whole)


def test_the_awd_classifier_is_perturbed_in_the_chunk_that_has_a_gradient(tmp_path):
    config = iwfit_hf.AWDLSTMConfig(
        hidden_size=4, chunk_length=4, dropout_multiplier=0.0, classifier_dropout=0.0, **SIZES
    )
    options = {"data": ragged(16, 12), "data_collator": pad, "epochs": 3}
    moved, plain = (fit(tmp_path, built(config), finetuning=one, **options).model for one in (ON, None))
    assert 1e-4 < (moved.classifier.dense.weight - plain.classifier.dense.weight).abs().max() < 1


def test_the_optimizer_and_a_users_hook_see_dense_gradients(tmp_path):
    class Watch(tf.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            layouts.update(parameter.grad.layout for parameter in model.parameters())

    layouts = set()
    hooked = bert()
    hooked.get_input_embeddings().weight.register_hook(lambda grad: layouts.add(grad.layout))
    for model in (bert(), hooked):
        fit(tmp_path, model, finetuning=ON, callbacks=[Watch()])
        assert not model.get_input_embeddings().sparse
    assert layouts == {torch.strided}


@pytest.mark.parametrize("scale", [1e-36, 1e-20, 1e30])
def test_the_move_does_not_depend_on_the_gradients_length_in_fp32(scale):
    """A well-fitted row's gradient cannot be squared in fp32, and MPS has no wider type."""
    adversary = AdversarialPass(bert(), RADIUS, 0.0)
    adversary.on_scored(LossInputs(torch.zeros(2, 3), torch.zeros(2), 2), RowScores(*torch.ones(3, 2)))
    vectors, gradient = torch.randn(2, 2, 5, 8)
    norms = vectors.norm(dim=(1, 2), keepdim=True) / gradient.norm(dim=(1, 2), keepdim=True)
    scaled = gradient * torch.tensor([scale, 1.0])[:, None, None]
    torch.testing.assert_close(adversary._compute_perturbation(vectors, scaled, None), RADIUS * norms * gradient)


def test_the_model_is_left_as_it_was(tmp_path):
    model = fit(tmp_path, cnn(), finetuning=ON).model
    assert vars(copy.deepcopy(model).model.embedding).keys() == vars(cnn().model.embedding).keys()
    assert not model.model.embedding._forward_hooks


@pytest.mark.parametrize("radius", [-0.1, 1, float("nan"), True, "0.1", None])
def test_a_wrong_radius_is_refused(radius):
    with pytest.raises(ValueError, match="must be a radius"):
        FineTuningConfig(adversarial=radius)


def test_what_cannot_have_a_second_pass_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"second pass.*torch\.compile"):
        make(tmp_path, torch.compile(bert(), backend="eager"), finetuning=ON)
    vectors = [{"inputs_embeds": torch.ones(3, 8), "labels": 1}] * 8
    with pytest.raises(ValueError, match="does not depend on what its input embedding returns"):
        fit(tmp_path, data=vectors, finetuning=ON)
