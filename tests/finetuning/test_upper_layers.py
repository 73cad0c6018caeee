"""Reading by the mean, frozen lower layers with stored states, and bfloat16 steps."""

import copy
import pickle

import peft
import pytest
import torch
import transformers as tf
from torch.nn import functional as F

from iwfit_hf import FineTuningConfig
from iwfit_hf.finetuning import upper_layers as module
from iwfit_hf.finetuning.layer_groups import frozen
from iwfit_hf.finetuning.mean_pooling import POOLERS, add_mean_layer
from iwfit_hf.finetuning.upper_layers import stored_states, upper_layers
from iwfit_hf.utils.messages import InputError

from tests.tiny import VOCAB, assert_same_parameters, bert, fit, pad, ragged, skipping_as_for_a_wide_model

UPPER = FineTuningConfig(freeze=2)


def encoder(kind="bert", **fields):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
    config = tf.AutoConfig.for_model(
        kind, vocab_size=VOCAB, num_labels=3, pad_token_id=0, initializer_range=0.3, **sizes, **fields
    )
    return tf.AutoModelForSequenceClassification.from_config(config).eval()


def count_rows(model):
    """Return a list that gets the number of rows in each pass through the lowest layer."""
    counts = []
    model.base_model.encoder.layer[0].intermediate.register_forward_hook(lambda *call: counts.append(len(call[2])))
    return counts


@pytest.mark.parametrize("kind", POOLERS)
def test_a_stock_class_reads_the_mean_of_the_real_tokens(kind, tmp_path):
    model, batch = encoder(kind), pad(ragged())
    mask = batch["attention_mask"][..., None]
    states = model.base_model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    features = torch.tanh(0.2 * F.layer_norm(30 * (states * mask).sum(1) / mask.sum(1) + states[:, 0], [8]))
    expected = getattr(model.classifier, "out_proj", model.classifier)(features)
    add_mean_layer(model)
    model.save_pretrained(tmp_path)
    for opened in (model, tf.AutoModelForSequenceClassification.from_pretrained(tmp_path)):
        torch.testing.assert_close(opened(**batch).logits, expected)


def test_training_leaves_the_mean_alone(tmp_path):
    model = bert(dropout=0.1)
    add_mean_layer(model)
    before = copy.deepcopy(model.state_dict())
    after = fit(tmp_path, model, ragged(), data_collator=pad, weighting="uniform").model.state_dict()
    unchanged = {name for name in before if torch.equal(before[name], after[name]) and "key.bias" not in name}
    assert unchanged == {name for name in before if ("layer.1" in name or "pooler" in name) and "key.bias" not in name}


def test_dora_can_adapt_a_model_that_reads_the_mean():
    model, batch = encoder(), pad(ragged())
    add_mean_layer(model)
    expected = model(**batch).logits
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", use_dora=True)
    torch.testing.assert_close(peft.get_peft_model(model, config).merge_and_unload()(**batch).logits, expected)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("kind", "attention"), [("bert", "sdpa"), ("bert", "eager"), ("roberta", "sdpa")])
def test_stored_states_give_the_stock_logits_in_any_batch(kind, attention, side):
    model, rows = encoder(kind, attn_implementation=attention), ragged(30)
    batches = [pad(part, side) for part in (rows[:20], rows[10:], rows[::-3])]
    for batch in batches:
        batch["attention_mask"][:, 0] = 1  # the head reads this token
    batches.append(batches[0] | {"token_type_ids": batches[0]["input_ids"] % 2})
    expected = [model(**batch).logits for batch in batches]
    with upper_layers(model, UPPER):
        torch.testing.assert_close([model(**batch).logits for batch in batches], expected)


@pytest.mark.parametrize("limit", [0, 1000, 2**30])
@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True}])
def test_training_on_stored_states_equals_the_stock_trainer_with_frozen_layers(limit, options, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_STORED_BYTES", limit)
    stock = bert(num_hidden_layers=3)
    stock.bert.embeddings.requires_grad_(False)
    stock.bert.encoder.layer[:2].requires_grad_(False)
    fit(tmp_path, stock, ragged(), cls=tf.Trainer, data_collator=pad)
    model = bert(num_hidden_layers=3)
    with skipping_as_for_a_wide_model():
        fit(tmp_path, model, ragged(), data_collator=pad, weighting="uniform", finetuning=UPPER, **options)
    assert_same_parameters(model, stock)
    assert sum(states.nbytes for states in stored_states(model).by_tokens.values()) <= limit


def test_a_store_that_is_full_changes_nothing_under_dropout(tmp_path, monkeypatch):
    def train():
        return fit(tmp_path, bert(dropout=0.3, num_hidden_layers=3), ragged(), data_collator=pad, finetuning=UPPER)

    stored = train()
    monkeypatch.setattr(module, "MAX_STORED_BYTES", 0)
    assert_same_parameters(train(), stored)


def test_the_lower_layers_read_each_row_once_for_all_epochs_and_copies(tmp_path):
    model, rows = bert(num_hidden_layers=3), ragged()
    counts = count_rows(model)
    stored_states(model)
    for part in (rows[:15], rows[:4:-1]):
        trainer = fit(tmp_path, copy.deepcopy(model), part, data_collator=pad, finetuning=UPPER)
    trainer.predict(rows)
    assert len({tuple(row["input_ids"]) for row in rows}) <= sum(counts) <= len(rows)
    assert not pickle.loads(pickle.dumps(stored_states(model))).by_tokens


def test_states_are_not_reused_once_the_lower_layers_have_changed(tmp_path):
    model, batch = bert(num_hidden_layers=3), pad(ragged())
    fit(tmp_path, model, ragged(), data_collator=pad, finetuning=UPPER)
    fit(tmp_path, model, ragged(), data_collator=pad)
    expected = model.eval()(**batch, output_hidden_states=True)
    with upper_layers(model, UPPER):
        torch.testing.assert_close(model(**batch).logits, expected.logits)
        torch.testing.assert_close(model(**batch, output_hidden_states=True).hidden_states, expected.hidden_states)


def test_bf16_is_for_training_steps_alone(tmp_path):
    model, dtypes = bert(), set()
    layer = model.bert.encoder.layer[0].attention.self.value
    layer.register_forward_hook(lambda layer, _, output: dtypes.add((layer.training, output.dtype)))
    finetuning = FineTuningConfig(bf16_steps=True)
    trainer = fit(tmp_path, model, finetuning=finetuning, epochs=3)
    trainer.predict(trainer.train_dataset)
    assert dtypes == {(True, torch.bfloat16), (False, torch.float32)}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert_same_parameters(model, fit(tmp_path, epochs=3), tolerance=0.03)


def test_a_number_freezes_the_embeddings_and_that_many_layers():
    model = tf.GPT2ForSequenceClassification(tf.GPT2Config(vocab_size=VOCAB, n_embd=8, n_layer=3, n_head=2))
    with frozen(model, FineTuningConfig(freeze="2").freeze):
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert {name.removeprefix("transformer.")[:3] for name in trained} == {"h.2", "ln_", "sco"}
    with pytest.raises(InputError, match="more than the model's 3 layers"), frozen(model, 4):
        pass
    with pytest.raises(InputError, match="a number of layers"):
        FineTuningConfig(freeze=-1)
