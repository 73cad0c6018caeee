"""Tiny models of each architecture, batches for them, and a comparison with whole batches."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode

from iwfit_hf.padding import planning, skipping, skipping_padding
from iwfit_hf.padding.planning import PackedBatch

VOCAB = 40
LENGTHS = [44, 5, 9, 3, 21, 9, 20, 4]  # several pass the sliding windows of 8
SIZES = {
    **dict.fromkeys(["hidden_size", "embedding_size", "intermediate_size", "ffn_dim", "hidden_dim"], 16),
    **dict.fromkeys(["word_embed_proj_dim", "pooler_hidden_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads"], 2),
    **dict.fromkeys(["head_dim", "sliding_window", "local_attention"], 8),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "num_key_value_heads"], 1),
    **dict.fromkeys(["initializer_range", "init_std"], 0.2),  # or a slight dependence on padding would not show
    "vocab_size": VOCAB,
    "max_position_embeddings": 256,
}
MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_relative_positions": 16}
SETTINGS = {
    "deberta": RELATIVE,
    "deberta-v2": RELATIVE | {"position_buckets": 8, "conv_kernel_size": 3},
    "gemma2": {"attn_logit_softcapping": None},
    "gemma3_text": MIXED_LAYERS,
    "qwen2": MIXED_LAYERS | {"use_sliding_window": True},
    "qwen3": MIXED_LAYERS | {"use_sliding_window": True},
}
AUTO_CLASSES = {
    "rows": tf.AutoModelForSequenceClassification,
    "tokens": tf.AutoModelForTokenClassification,
    "choices": tf.AutoModelForMultipleChoice,
    "masked": tf.AutoModelForMaskedLM,
    "causal": tf.AutoModelForCausalLM,
    "spans": tf.AutoModelForQuestionAnswering,
    "backbone": tf.AutoModel,
}


def tiny_config(model_type, **settings):
    usual = tf.AutoConfig.for_model(model_type)
    names = {usual.attribute_map.get(name, name): size for name, size in SIZES.items()}
    fields = {name: size for name, size in names.items() if name in vars(usual)}
    fields |= {name: 0.0 for name, value in vars(usual).items() if "drop" in name and isinstance(value, float)}
    fields |= {"pad_token_id": 0, "num_labels": 3} | SETTINGS.get(model_type, {}) | settings
    return tf.AutoConfig.for_model(model_type, **fields)


def build(model_type, task, attention=None, **settings):
    model = AUTO_CLASSES[task].from_config(tiny_config(model_type, **settings), attn_implementation=attention)
    torch.nn.init.normal_(model.get_input_embeddings().weight.data[0], std=0.2)  # as in a trained model
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):  # some heads' rates are not in the config
            module.p = 0.0
    return model.train()


def make_batch(task, side="right", lengths=LENGTHS, width=48):
    generator = torch.Generator().manual_seed(1)
    real = torch.arange(width) < torch.tensor(lengths)[:, None]
    if side == "left":
        real = real.flip(1)
    input_ids = torch.randint(2, VOCAB, real.shape, generator=generator) * real
    batch = {"input_ids": input_ids, "attention_mask": real.long()}
    if task == "choices":
        batch = {name: values.view(-1, 2, width) for name, values in batch.items()}
        return batch | {"labels": torch.arange(len(lengths) // 2) % 2}
    if task == "rows":
        return batch | {"labels": torch.arange(len(lengths)) % 3}
    labelled = real.clone()
    if task == "causal":
        labelled[:, 1:] &= real[:, :-1]
    return batch | {"labels": (input_ids % 3 if task == "tokens" else input_ids).where(labelled, -100)}


class Work(TorchDispatchMode):
    """Counts operations, those of them that are no mere views, and the multiply-adds of dense layers."""

    operations = kernels = multiply_adds = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.operations += 1
        self.kernels += not op.is_view
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.multiply_adds += args[-2].numel() * args[-1].shape[1]
        return op(*args, **kwargs or {})


def forward_and_backward(model, batch):
    """The outputs, the gradients, and the multiply-adds of the forward pass."""
    model.zero_grad()
    with Work() as work:
        outputs = model(**batch)
    outputs["loss"].backward()
    gradients = {name: one.grad.clone() for name, one in model.named_parameters() if one.grad is not None}
    return outputs, gradients, work.multiply_adds


def share_of_work(model, batch, **options):
    """Asserts that skipping padding gives what the whole batch gives, and returns its share of the multiply-adds."""
    expected, expected_gradients, whole_work = forward_and_backward(copy.deepcopy(model), batch)
    with skipping_padding(model, **options):
        outputs, gradients, work = forward_and_backward(model, batch)
    torch.testing.assert_close(outputs["loss"], expected["loss"], atol=1e-5, rtol=0)
    assert outputs["logits"].shape == expected["logits"].shape
    compared = batch["attention_mask"].bool() if outputs["logits"].ndim == 3 else ...
    torch.testing.assert_close(outputs["logits"][compared], expected["logits"][compared], atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-5, rtol=0)
    assert any(gradient.any() for gradient in gradients.values())
    return work / whole_work


@contextmanager
def planning_for_an_accelerator(active=True):
    """Meanwhile, batches on the CPU are packed as a very wide model's would be on a GPU."""

    def plan(real, hidden_size, device, by_groups, *options):
        if by_groups or not active:
            return planning.plan(real, hidden_size, device, by_groups, *options)
        with mock.patch.object(planning, "PackedBatch", lambda *args: PackedBatch(*args[:-1], device)):
            return planning.plan(real, 100_000, torch.device("cuda"), by_groups, *options)

    with mock.patch.object(skipping, "plan", plan):
        yield
