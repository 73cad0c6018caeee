"""Every listed architecture gives whole batches' loss, logits and gradients within 1e-5, for less work."""

import peft
import pytest
import torch
import transformers as tf

from iwfit_hf.padding.eligibility import ARCHITECTURES

from tests.padding.support import AUTO_CLASSES, build, make_batch, planning_for_an_accelerator, share_of_work

PACKED = [name for name, architecture in ARCHITECTURES.items() if not architecture.by_groups]


def main_task(model_type):
    return "causal" if ARCHITECTURES[model_type].causal else "rows"


def tasks(model_type):
    causal = ARCHITECTURES[model_type].causal
    candidates = ["rows", "tokens", "causal"] if causal else ["rows", "tokens", "masked", "choices"]
    return [task for task in candidates if tf.CONFIG_MAPPING[model_type] in AUTO_CLASSES[task]._model_mapping]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_each_head(model_type):
    for task in tasks(model_type):
        assert share_of_work(build(model_type, task), make_batch(task)) < 0.7, task


@pytest.mark.parametrize("model_type", PACKED)
def test_eager_attention_with_padding_on_the_left(model_type):
    task = "causal" if ARCHITECTURES[model_type].causal else "tokens"
    assert share_of_work(build(model_type, task, attention="eager"), make_batch(task, side="left")) < 0.7


@pytest.mark.parametrize("model_type", PACKED)
def test_one_call_of_attention_as_on_an_accelerator(model_type):
    task = main_task(model_type)
    with planning_for_an_accelerator():
        assert share_of_work(build(model_type, task), make_batch(task)) < 0.35


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_gradient_checkpointing(model_type, reentrant):
    task = main_task(model_type)
    model = build(model_type, task)
    if not model.supports_gradient_checkpointing:
        pytest.skip("transformers cannot checkpoint it")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert share_of_work(model, make_batch(task)) < 0.7


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_lora(model_type):
    task = main_task(model_type)
    task_type = "CAUSAL_LM" if task == "causal" else "SEQ_CLS"
    config = peft.LoraConfig(
        task_type=task_type, r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
    )
    assert share_of_work(peft.get_peft_model(build(model_type, task), config), make_batch(task)) < 0.7


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(task_type="SEQ_CLS"),
        peft.AdaLoraConfig(task_type="SEQ_CLS", total_step=10, target_modules=["query"]),
        peft.LoraConfig(task_type="SEQ_CLS", use_dora=True),
    ],
    ids=["ia3", "adalora", "dora"],
)
def test_other_adapters(config):
    model = peft.get_peft_model(build("bert", "rows"), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    assert share_of_work(model, make_batch("rows")) < 0.7
