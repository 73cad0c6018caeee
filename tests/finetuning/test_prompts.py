"""PEFT's prompts, whose parameters and tokens lie outside the model that PEFT wraps."""

import peft
import pytest
import torch
from transformers import Trainer

from iwfit_hf import FineTuningConfig

from tests.finetuning.test_averaging import Recorder, assert_holds
from tests.step.test_tasks import llama
from tests.tiny import assert_same_parameters, bert, fit, make, pad, ragged

KINDS = {
    "prompt": peft.PromptTuningConfig,
    "prefix": peft.PrefixTuningConfig,
    "encoder": lambda **fields: peft.PromptEncoderConfig(encoder_hidden_size=4, **fields),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompted_causal_model_has_the_stock_loss(kind, tmp_path):
    def run(**options):
        model = peft.get_peft_model(llama(), KINDS[kind](task_type="CAUSAL_LM", num_virtual_tokens=3))
        data = [row | {"labels": row["input_ids"]} for row in ragged()]
        trainer = make(tmp_path, model, data, data_collator=pad, **options)
        trainer.model_accepts_loss_kwargs = False  # or stock leaves each row's first target out of its count
        return trainer, trainer.train().training_loss

    (ours, loss) = run(weighting="uniform", batch=4, accumulate=2)
    (stock, expected) = run(cls=Trainer)
    assert loss == pytest.approx(expected)
    assert_same_parameters(ours.model, stock.model)


def prompted():
    return peft.get_peft_model(bert(), peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3))


def test_a_prompt_learns_with_the_bottom_group(tmp_path):
    def movement(finetuning):
        trainer = fit(
            tmp_path, prompted(), ragged(8), data_collator=pad, weighting="loss", epochs=1, finetuning=finetuning
        )
        return [new - old for new, old in zip(*(parts(model) for model in (trainer.model, prompted())))]

    def parts(model):
        return model.prompt_encoder.default.embedding.weight, model.base_model.classifier.weight

    (prompt, head) = movement(None)
    decayed = movement(FineTuningConfig(layerwise_lr_decay=0.5))
    assert prompt.abs().max() > 1e-4
    torch.testing.assert_close(decayed, [prompt / 2, head])


def test_a_prompt_is_averaged(tmp_path):
    shared = {"data": ragged(), "data_collator": pad}
    recorder = Recorder()
    fit(tmp_path, prompted(), callbacks=[recorder], **shared)
    averaged = fit(tmp_path, prompted(), finetuning=FineTuningConfig(average_parameters=True), **shared)
    assert_holds(averaged.model, recorder.average(12))
