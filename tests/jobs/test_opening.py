"""Models as users save them: each opens as it was trained, or is refused with the cause."""

from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
import transformers as tf
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from iwfit_hf import AWDLSTMConfig, InstanceWeightedTrainer, TransferJob, train_word_tokenizer
from iwfit_hf.cli import main
from iwfit_hf.padding.eligibility import ARCHITECTURES

from tests.commands import run
from tests.evaluation.test_evaluation import evaluate
from tests.tiny import bert, fit

WORDS = [["cold", "late", "broken"], ["warm", "early", "sturdy"]]
ROWS = pd.DataFrame([(f"parcel {n} came {WORDS[n % 2][n % 3]}", n % 2) for n in range(60)], columns=["text", "label"])
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
CLASSIFIERS = [kind for kind in ARCHITECTURES if kind in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES]
TRAIN = "train --model_name_or_path base --target rows.csv --max_steps 2 --rule uniform"


@pytest.fixture
def tokenizer():
    ROWS.to_csv("rows.csv", index=False)
    return train_word_tokenizer(ROWS.text, mark_boundaries=True)


def train_and_save(model, tokenizer):
    """Return the probabilities that the trained model gives."""
    rows = [dict(tokenizer(text), labels=label) for text, label in ROWS.itertuples(index=False)]
    trainer = fit("out", model, rows, processing_class=tokenizer, weighting="uniform", epochs=2)
    trainer.save_model()
    return torch.tensor(trainer.predict(rows).predictions).softmax(1)


def test_a_head_that_does_not_load_is_refused(tokenizer):
    model = bert(vocab_size=len(tokenizer), num_labels=2)
    model.classifier = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 2))
    train_and_save(model, tokenizer)
    for command in ("predict", "evaluate"):
        with pytest.raises(SystemExit, match="out lacks the weights classifier.bias, classifier.weight"):
            main([command, "out", "rows.csv"])


def test_an_adapters_folder_predicts_as_the_trainers_model(tokenizer):
    bert(vocab_size=len(tokenizer)).bert.save_pretrained("base")
    model = tf.AutoModelForSequenceClassification.from_pretrained(
        "base", id2label=dict(enumerate("0123")), num_labels=4
    )
    expected = train_and_save(peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")), tokenizer)
    main(["predict", "out", "rows.csv"])
    assert list(pd.read_csv("rows.predictions.csv").probability_1) == pytest.approx(expected[:, 1].tolist(), abs=1e-5)


def test_an_adapter_without_peft_names_what_to_install(tokenizer, monkeypatch):
    peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained("out")
    monkeypatch.setattr("iwfit_hf.jobs.backbones.is_peft_available", lambda: False)
    with pytest.raises(SystemExit, match="pip install peft"):
        main(["predict", "out", "rows.csv"])


def test_outputs_without_names_are_matched_by_their_numbers(tokenizer):
    expected = train_and_save(bert(vocab_size=len(tokenizer), num_labels=2), tokenizer)
    assert evaluate("out rows.csv")["accuracy"] == (expected.argmax(1).numpy() == ROWS.label).mean()


def test_an_unfinished_job_says_to_resume(tokenizer):
    TransferJob.from_command_line(
        ["--model_name_or_path", "cnn", "--target", "rows.csv", "--output_dir", "out", "--use_cpu"]
    )
    with pytest.raises(SystemExit, match="has not finished.*--resume_from_checkpoint true"):
        main(["predict", "out", "rows.csv"])


def test_a_config_that_nests_its_text_config_trains(tokenizer):
    text = SIZES | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 8}
    vision = SIZES | {"image_size": 28, "patch_size": 14}
    config = tf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    tf.Gemma3ForSequenceClassification(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    assert run(TRAIN)["test_accuracy"] == evaluate("out")["accuracy"]


def test_a_tokenizer_without_a_pad_or_an_end_token_trains(tokenizer):
    words = train_word_tokenizer(ROWS.text).backend_tokenizer
    tf.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>").save_pretrained("base")
    tf.OpenAIGPTModel(tf.OpenAIGPTConfig(vocab_size=99, n_embd=16, n_layer=1, n_head=2)).save_pretrained("base")
    assert run(TRAIN)["test_accuracy"] == evaluate("out")["accuracy"]


def test_a_text_that_spells_the_end_token_stays_text(tokenizer):
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **special).save_pretrained("base")
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    tf.BartModel(tf.BartConfig(vocab_size=99, pad_token_id=0, eos_token_id=3, **sizes)).save_pretrained("base")
    ROWS.replace("parcel 7 came early", "parcel came <s>late</s> early").to_csv("rows.csv", index=False)
    assert "</s>" in Path("rows.csv").read_text()
    run(TRAIN)
    assert tf.AutoTokenizer.from_pretrained("out")("late</s> early")["input_ids"].count(3) == 1


def tiny_config(kind, vocab_size):
    """Its pad id is not the tokenizer's, and it has every size under the name that some architecture gives it."""
    sizes = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "embedding_size": 16, "pooler_hidden_size": 16}
    sizes |= {"hidden_dim": 16, "ffn_dim": 16, "word_embed_proj_dim": 16, "d_kv": 8, "d_ff": 16, "d_inner": 16}
    ids = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
    if kind == "xlnet":
        return tf.XLNetConfig(vocab_size=vocab_size, d_model=16, n_layer=1, n_head=2, d_inner=16, **ids)
    ids |= {"decoder_start_token_id": 0}
    return tf.AutoConfig.for_model(kind, vocab_size=vocab_size, initializer_range=0.3, **sizes, **ids)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Padding is not skipped")
@pytest.mark.parametrize("kind", [*CLASSIFIERS, "t5", "xlnet", "lstm", "cnn", "iwfit_awd_lstm"])
def test_the_saved_model_gives_the_trained_models_logits(kind, tokenizer):
    name = kind if kind in ("lstm", "cnn") else "base"
    if name == "base":
        sizes = {"vocab_size": len(tokenizer), "embedding_size": 8, "hidden_size": 8}
        config = AWDLSTMConfig(**sizes) if kind == "iwfit_awd_lstm" else tiny_config(kind, len(tokenizer))
        tf.AutoModelForSequenceClassification.from_config(config).save_pretrained(name)
        tokenizer.save_pretrained(name)
    flags = "--target rows.csv --output_dir out --max_steps 1 --eval_strategy no --save_strategy no --use_cpu"
    job = TransferJob.from_command_line(["--model_name_or_path", name, *flags.split()])
    trainer = InstanceWeightedTrainer(**job.trainer_arguments(), weighting="uniform")
    trainer.train()
    trainer.save_model()
    reloaded = tf.AutoModelForSequenceClassification.from_pretrained("out")
    texts = ["parcel 3 came cold", "late", "an unknown parcel came warm and early"]
    inputs = [tf.AutoTokenizer.from_pretrained("out")(text, return_tensors="pt") for text in texts]
    batch = trainer.data_collator([{"input_ids": job.tokenizer(text).input_ids} for text in texts])
    served = torch.cat([reloaded(**row).logits for row in inputs])
    torch.testing.assert_close(served, job.model.eval()(**batch).logits, atol=1e-4, rtol=1e-4)
