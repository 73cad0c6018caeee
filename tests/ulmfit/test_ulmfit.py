import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, BertModel, BertTokenizer

from iwfit_hf import AWDLSTMConfig, AWDLSTMForCausalLM, ULMFiTJob, train_word_tokenizer
from iwfit_hf.ulmfit.language_model import StreamWindows, train_language_model

from tests.commands import run, served_accuracy
from tests.step.test_tasks import gpt2
from tests.tiny import arguments, bert

pytestmark = pytest.mark.slow


@pytest.fixture
def corpus(sample):
    Path("corpus.txt").write_text("\n".join(sample[0].text))


@pytest.mark.filterwarnings("ignore:A single pass has no history")
def test_three_stages_in_both_directions_and_a_start_from_each(corpus):
    results = run(
        "ulmfit --general corpus.txt --target target --bidirectional --general_epochs 3 --lm_epochs 0.2 "
        "--num_train_epochs 1 --max_train_samples 96"
    )
    assert served_accuracy() == pytest.approx(results["test_accuracy"])
    assert results["general_lm_perplexity"] < results["general_lm_unigram_perplexity"]
    assert results["general_backward_lm_perplexity"] < results["general_backward_lm_unigram_perplexity"]

    again = run(
        "ulmfit --model_name_or_path out/_stages/target --target target --lm_epochs 0 --num_train_epochs 1 "
        "--max_train_samples 96",
        "again",
    )
    assert again["test_accuracy"] == results["forward_test_accuracy"]
    further = run("train --model_name_or_path out --target target --max_steps 1 --gradual_unfreezing", "further")
    assert further["test_accuracy_before"] == results["test_accuracy"]


def test_the_vocabulary_carries_over_and_unlabelled_rows_count(corpus):
    run("ulmfit --general corpus.txt --target target --lm_epochs 0 --max_steps 1")
    with open("target/train.csv", "a") as file:
        file.write("Quokka quokka.,\n")
    with open("target/test.csv", "a") as file:
        file.write("Wombat wombat.,neutral\n")
    flags = "--general out/_stages/general --target target --lm_epochs 0 --output_dir next"
    job = ULMFiTJob.from_command_line(flags.split())
    job.pretrain()
    old_words, words = AutoTokenizer.from_pretrained("out/_stages/general").get_vocab(), job.tokenizer.get_vocab()
    old, new = (
        model.get_input_embeddings().weight
        for model in (AutoModelForCausalLM.from_pretrained("out/_stages/general"), job.model)
    )
    assert torch.equal(new[words["battery"]], old[old_words["battery"]])
    torch.testing.assert_close(new[words["quokka"]], old.mean(0))
    assert "wombat" not in words


def test_a_transformer_stands_in_for_stage_one():
    gpt2().save_pretrained("lm")
    train_word_tokenizer(pd.read_csv("target/train.csv").text, 30, mark_boundaries=True).save_pretrained("lm")
    results = run("ulmfit --model_name_or_path lm --target target --num_train_epochs 3 --rule soft_mixing")
    assert served_accuracy() == pytest.approx(results["test_accuracy"])
    with pytest.raises(SystemExit, match="needs a backward model"):
        run("ulmfit --model_name_or_path lm --target target --bidirectional", "other")


def test_an_encoder_learns_by_masking_and_keeps_its_pooler():
    words = train_word_tokenizer(pd.read_csv("target/train.csv").text, 25).get_vocab()
    tokenizer = BertTokenizer(
        {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    )
    tokenizer.save_pretrained("lm")
    (start := bert(BertModel, max_position_embeddings=160, vocab_size=len(tokenizer))).save_pretrained("lm")
    job = ULMFiTJob.from_command_line(["--model_name_or_path", "lm", "--target", "target", "--output_dir", "out"])
    job.pretrain()
    tuned = AutoModelForMaskedLM.from_pretrained("out/_stages/target")
    assert tuned.config.architectures == ["BertForMaskedLM"]
    ours, theirs, first = (one.get_input_embeddings().weight for one in (job.model, tuned, start))
    assert torch.equal(ours, theirs)
    assert not torch.equal(ours, first)
    assert torch.equal(job.model.bert.pooler.dense.weight, start.pooler.dense.weight)


def test_windows_with_carried_state_give_the_perplexity_of_whole_lanes(tmp_path):
    model = AWDLSTMForCausalLM(AWDLSTMConfig(vocab_size=9, embedding_size=4, hidden_size=4))
    for parameter in model.parameters():
        parameter.data.normal_()
    stream = np.random.default_rng(0).integers(1, 9, 421)
    assert len(StreamWindows(stream, 2, True)) == 6  # two lanes of three windows
    tokenizer = train_word_tokenizer(["a b c d e f g"])
    _, metrics = train_language_model(
        model, tokenizer, stream, stream, arguments(tmp_path, batch=2, epochs=1, learning_rate=0.01), None
    )
    ids = torch.tensor(stream)
    whole = model.eval()(ids[:-1].view(2, -1), shift_labels=ids[1:].view(2, -1))
    assert metrics["perplexity"] == pytest.approx(math.exp(whole.loss.item()), rel=1e-5)


def test_a_job_from_the_general_stage_scores_no_text_of_its_corpus(sample):
    rows = sample[1]
    Path("corpus.txt").write_text("\n".join(rows.text[:150]))
    rows.to_csv("second.csv", index=False)
    quick = "ulmfit --max_steps 1 --lm_epochs 0"
    run(f"{quick} --general corpus.txt --target source.csv", "first")
    run(f"{quick} --model_name_or_path first/_stages/general --target second.csv")
    saved = pd.read_parquet("out/_iwfit/rows.parquet")
    trained = rows.text[:142]  # the last twentieth is held out
    assert (saved["iwfit:split"] != "train").sum() > 20
    assert not saved.text[saved["iwfit:split"] != "train"].isin(trained).any()


def test_batches_too_small_for_the_heads_batch_norm_are_refused_before_any_stage():
    with pytest.raises(SystemExit, match="batch norm.*batches of 2 rows.*to 8 or more"):
        run("ulmfit --target target --per_device_train_batch_size 2 --gradient_accumulation_steps 16")
    assert not Path("out").exists()
