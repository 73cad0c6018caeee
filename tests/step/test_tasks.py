"""On every task, `uniform` equals stock and soft mixing under accumulation equals the plain loop."""

import pytest
import torch
import transformers as tf

from iwfit_hf import InstanceWeightedSeq2SeqTrainer, InstanceWeightedTrainer, WeightingConfig

from tests.tiny import (
    LENGTH,
    VOCAB,
    arguments,
    assert_same_parameters,
    assert_same_run,
    bert,
    fit,
    make,
    reference,
    rows,
)


def gpt2(cls=tf.GPT2LMHeadModel):
    torch.manual_seed(0)
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return cls(tf.GPT2Config(vocab_size=VOCAB, n_embd=8, n_layer=1, n_head=2, initializer_range=0.3, **drops, **ids))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=VOCAB, initializer_range=0.3, **sizes))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return tf.T5ForConditionalGeneration(
        tf.T5Config(vocab_size=VOCAB, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    )


def vit():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return tf.ViTForImageClassification(
        tf.ViTConfig(image_size=2, patch_size=1, num_channels=1, num_labels=3, **sizes)
    )


def deberta():
    """Its loss takes label probabilities, and class ids that are stored as floats."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    rest = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
    config = tf.DebertaV2Config(vocab_size=VOCAB, pooler_hidden_size=8, num_labels=3, **sizes, **rest)
    return tf.DebertaV2ForSequenceClassification(config)


def some_tokens(row, classes=VOCAB):
    """From none to five targets. Position 0 is never one, since stock would count it for GPT-2."""
    ids = row["input_ids"]
    return {"labels": [-100] + [token % classes if n < ids[0] % LENGTH else -100 for n, token in enumerate(ids[1:])]}


def pixels(row):
    return {"pixel_values": torch.tensor(row.pop("input_ids")[:4]).view(1, 2, 2) / 15 - 1}


TASKS = {
    "regression": (lambda: bert(num_labels=1), lambda row: {"labels": row["labels"] / 9}),
    "multi_label": (bert, lambda row: {"labels": [float(token % 2) for token in row["input_ids"][:3]]}),
    "tokens": (lambda: bert(tf.BertForTokenClassification), lambda row: some_tokens(row, 3)),
    "masked": (lambda: bert(tf.BertForMaskedLM), some_tokens),
    "causal": (gpt2, some_tokens),
    "seq2seq": (t5, some_tokens),
    "image": (vit, pixels),
    "soft_labels": (deberta, lambda row: {"labels": [0.8 if row["labels"] == n else 0.1 for n in range(3)]}),
    "float_class_ids": (deberta, lambda row: {"labels": float(row["labels"])}),
}


def task_rows(task):
    data = rows()
    for row in data:
        row.update(TASKS[task][1](row))
        if task == "regression":
            row["labels"] /= 3
    return data


def one_row_at_a_time(model, batch):
    """The model's own loss for each row alone."""
    losses = []
    counts = []
    for row in batch:
        inputs = tf.default_data_collator([row])
        counts.append(1 if inputs["labels"].is_floating_point() else int((inputs["labels"] != -100).sum()))
        losses.append(model(**inputs).loss if counts[-1] else torch.tensor(0.0))
    return torch.stack(losses), counts


@pytest.mark.parametrize("task", TASKS)
def test_uniform_equals_stock(task, tmp_path):
    build = TASKS[task][0]
    gentle = {"learning_rate": 0.05, "epochs": 2}
    ours = fit(tmp_path, build(), task_rows(task), weighting="uniform", **gentle)
    assert_same_parameters(ours, fit(tmp_path, build(), task_rows(task), cls=tf.Trainer, **gentle), 1e-6)


@pytest.mark.parametrize("task", TASKS)
def test_soft_mixing_equals_the_plain_loop(task, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.tiny.RATE", 0.03)
    build = TASKS[task][0]
    data = task_rows(task)
    expected, losses = reference(build(), data, row_losses=one_row_at_a_time)
    trainer = fit(tmp_path, build(), data, weighting="soft_mixing", batch=2, accumulate=4)
    assert_same_parameters(trainer, expected)
    assert list(trainer.loss_history.to_dataset()["visits"]) == [len(losses[row]) for row in range(len(data))]


def test_label_smoothing_of_a_language_model_equals_stock(tmp_path):
    shared = {"data": task_rows("causal"), "label_smoothing_factor": 0.1, "learning_rate": 0.05}
    assert_same_parameters(
        fit(tmp_path, gpt2(), weighting="uniform", **shared), fit(tmp_path, gpt2(), cls=tf.Trainer, **shared)
    )


def test_a_collator_that_joins_rows_equals_separate_rows(tmp_path):
    shared = {"data": [row | {"labels": row["input_ids"]} for row in rows()], "learning_rate": 0.05}
    joined = fit(tmp_path, llama(), data_collator=tf.DataCollatorWithFlattening(), **shared)
    assert_same_run(joined, fit(tmp_path, llama(), **shared))


def test_seq2seq_generates_as_stock_does(tmp_path):
    outputs = []
    for cls, options in [(tf.Seq2SeqTrainer, {}), (InstanceWeightedSeq2SeqTrainer, {"weighting": "uniform"})]:
        args = arguments(
            tmp_path, tf.Seq2SeqTrainingArguments, epochs=1, predict_with_generate=True, generation_max_length=5
        )
        trainer = cls(t5(), args, train_dataset=task_rows("seq2seq"), **options)
        trainer.train()
        outputs.append(trainer.predict(task_rows("seq2seq")))
    assert outputs[1].predictions.tolist() == outputs[0].predictions.tolist()
    assert outputs[1].metrics["test_loss"] == pytest.approx(outputs[0].metrics["test_loss"])


@pytest.mark.parametrize(
    ("task", "config"),
    [
        *((task, WeightingConfig("focal")) for task in ["regression", "multi_label", "tokens", "causal"]),
        *((task, WeightingConfig(class_weights=[1, 2, 3])) for task in ["regression", "tokens", "causal"]),
    ],
)
def test_settings_for_classes_are_refused_elsewhere(task, config, tmp_path):
    with pytest.raises(ValueError, match="needs a single-label"):
        fit(tmp_path, TASKS[task][0](), task_rows(task), weighting=config)


def test_an_unsupported_task_is_refused(tmp_path):
    class Contrastive(torch.nn.Embedding):
        def forward(self, input_ids, labels=None):
            vectors = super().forward(input_ids)
            return {"loss": vectors.var(), "logits": vectors}

    for data, message in [(rows(), "belong to no task"), ([{"input_ids": [1, 2]}] * 8, 'no "labels" tensor')]:
        with pytest.raises(ValueError, match=f"{message}.*one loss a row"):
            fit(tmp_path, Contrastive(VOCAB, 3), data)


@pytest.mark.parametrize("library", ["sentence_transformers", "setfit"])
def test_a_library_whose_loss_compares_rows_is_refused(library, tmp_path):
    theirs = {"__module__": f"{library}.trainer"}
    both = type("Both", (InstanceWeightedTrainer, type("Theirs", (tf.Trainer,), theirs)), {})
    for options in [{"cls": both}, {"model": type("Theirs", (torch.nn.Module,), theirs)()}]:
        with pytest.raises(ValueError, match="Theirs trains on a loss .* not a sum over rows"):
            make(tmp_path, **options)


def answering():
    return bert(tf.BertForQuestionAnswering, num_labels=2)


def test_extractive_question_answering(tmp_path):
    def alone(model, batch):
        return torch.stack([model(**tf.default_data_collator([row])).loss for row in batch]), [2] * len(batch)

    data = [{"input_ids": one["input_ids"], "start_positions": one["labels"], "end_positions": 4} for one in rows()]
    expected = reference(answering(), data, row_losses=alone)[0]
    assert_same_parameters(fit(tmp_path, answering(), data, batch=4, accumulate=2), expected)


def test_an_answer_is_chosen_among_the_padding_too_and_may_lie_beyond_the_row(tmp_path):
    data = [
        {"input_ids": row["input_ids"] + [0] * 10, "attention_mask": [1] * 6 + [0] * 10}
        | dict.fromkeys(["start_positions", "end_positions"], row["labels"] or 99)
        for row in rows()
    ]
    ours = fit(tmp_path, answering(), data, weighting=lambda seen: torch.ones_like(seen.losses))
    assert_same_parameters(ours, fit(tmp_path, answering(), data, cls=tf.Trainer))


def test_an_answer_whose_end_was_cut_off_is_no_loss_of_the_models_own(tmp_path):
    data = [
        {"input_ids": row["input_ids"], "start_positions": 1, "end_positions": row["labels"] * 4} for row in rows()
    ]
    history = fit(tmp_path, answering(), data).loss_history
    assert (history.notes.task, set(history.to_dataset()["visits"])) == ("spans", {4})
