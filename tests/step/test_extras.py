"""Terms beyond the rows' losses: another parent class's, and a model's own."""

import datasets
import pytest
import transformers as tf
from torch.nn import functional as F

from iwfit_hf import InstanceWeightedTrainer, train_word_tokenizer

from tests.tiny import arguments, assert_same_parameters, bert, cross_entropy, fit, penalty, reference, rows
from tests.weighting.test_tasks import llama


def both(loss_of):
    class Other(tf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = loss_of(model, inputs, lambda: super(Other, self).compute_loss(model, inputs, True))
            return (loss, outputs) if return_outputs else loss

    return type("Both", (InstanceWeightedTrainer, Other), {})


def adding(model, inputs, stock):
    loss, outputs = stock()
    return loss + penalty(model), outputs


def test_another_parents_term_is_kept(tmp_path):
    assert_same_parameters(fit(tmp_path, cls=both(adding)), reference(bert(), rows(), penalty=penalty)[0])


def test_under_accumulation_it_warns_and_uniform_stays_exact(tmp_path):
    options = {"weighting": "uniform", "batch": 4, "accumulate": 2, "warns": "other parent's term shares"}
    expected, _ = reference(bert(), rows(), "uniform", penalty=penalty)
    assert_same_parameters(fit(tmp_path, cls=both(adding), **options), expected)


def test_a_parent_that_scales_the_loss_scales_the_weighted_one(tmp_path):
    def halving(model, inputs, stock):
        loss, outputs = stock()
        return loss / 2, outputs

    halved = fit(tmp_path, cls=both(halving), batch=4, accumulate=2, learning_rate=0.6)
    assert_same_parameters(halved, reference(bert(), rows())[0])


@pytest.mark.parametrize("divides", [False, True])
def test_a_parent_may_say_that_its_loss_is_scaled_for_accumulation(divides, tmp_path):
    if not hasattr(tf.Trainer, "loss_is_scaled_for_ga"):
        pytest.skip("this transformers has no such setting")

    def scaled(model, inputs, stock):
        loss, outputs = stock()
        return loss / 2 if divides else loss, outputs

    cls = type("Scaled", (both(scaled),), {"loss_is_scaled_for_ga": True})
    assert_same_parameters(
        fit(tmp_path, data=rows(16), cls=cls, batch=4, accumulate=2), reference(bert(), rows(16))[0]
    )


def test_smoothing_is_applied_once(tmp_path):
    class Smoothing(InstanceWeightedTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return super().compute_loss(model, inputs, *args, **kwargs) + penalty(model)

    expected = fit(tmp_path, cls=Smoothing, label_smoothing_factor=0.2)
    assert_same_parameters(fit(tmp_path, cls=both(adding), label_smoothing_factor=0.2), expected)


def test_a_parents_preparation_runs(tmp_path):
    def relabelling(model, inputs, stock):
        inputs["labels"] = (inputs["labels"] + 1) % 3
        return stock()

    expected, _ = reference(bert(), [row | {"labels": (row["labels"] + 1) % 3} for row in rows()])
    assert_same_parameters(fit(tmp_path, cls=both(relabelling), batch=4, accumulate=2), expected)


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_a_parent_that_takes_its_loss_from_the_logits(scale, tmp_path):
    def own(model, inputs, _):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        return scale * F.cross_entropy(outputs.logits, labels), outputs

    if scale == 1:
        assert_same_parameters(fit(tmp_path, cls=both(own)), reference(bert(), rows())[0])
    else:
        with pytest.raises(ValueError, match="other parent class's loss differs.*of its own"):
            fit(tmp_path, cls=both(own))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("loss_type", ["nll", "dft"])
def test_trl_keeps_its_loss_or_is_refused(loss_type, tmp_path):
    trl = pytest.importorskip("trl")

    def build(cls, **options):
        args = arguments(tmp_path, trl.SFTConfig, bf16=False, loss_type=loss_type, learning_rate=0.05)
        data = datasets.Dataset.from_dict({"text": ["red green blue", "blue blue red green"] * 4})
        tokenizer = train_word_tokenizer(["red green blue"], mark_boundaries=True)
        return cls(model=llama(), args=args, train_dataset=data, processing_class=tokenizer, **options)

    ours = build(type("Both", (InstanceWeightedTrainer, trl.SFTTrainer), {}), weighting="uniform")
    if loss_type == "dft":
        with pytest.raises(ValueError, match="its loss is not the model's own"):
            ours.train()
        assert ours.state.global_step == 0
    else:
        with pytest.warns(UserWarning, match="weighted in its place"):
            loss = ours.train().training_loss
        assert loss == pytest.approx(build(trl.SFTTrainer).train().training_loss, abs=1e-4)


def nodes(loss):
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.name() for node in seen]


def test_a_declared_auxiliary_loss_does_not_lead_back_through_the_logits(tmp_path):
    class Declaring(tf.BertForSequenceClassification):
        def forward(self, input_ids, labels):
            output, term = super().forward(input_ids, labels=labels), 4 * penalty(self)
            return {"loss": output.loss + term / 4, "logits": output.logits, "aux_loss": term}

    class Watching(InstanceWeightedTrainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            assert nodes(loss).count("LogSoftmaxBackward0") == 1
            return loss

    assert_same_parameters(fit(tmp_path, bert(Declaring), cls=Watching), reference(bert(), rows(), penalty=penalty)[0])


def test_a_term_that_appears_late_is_kept_from_its_first_step(tmp_path):
    def late(model):
        model.calls = getattr(model, "calls", 0) + 1
        return penalty(model) * (model.calls > 5)

    class Late(tf.BertForSequenceClassification):
        def forward(self, input_ids, labels=None):
            output = super().forward(input_ids, labels=labels)
            return output if labels is None else (output.loss + late(self), output.logits)

    trainer = fit(tmp_path, bert(Late), warns="added unweighted")
    assert_same_parameters(trainer, reference(bert(), rows(), penalty=late, row_losses=cross_entropy)[0])


def test_a_model_may_return_logits_alone(tmp_path):
    class Bare(tf.BertForSequenceClassification):
        def forward(self, input_ids, labels=None):
            return {"logits": super().forward(input_ids).logits}

    assert_same_parameters(fit(tmp_path, bert(Bare)), reference(bert(), rows())[0])
