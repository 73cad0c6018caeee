import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

from iwfit_hf import train_word_tokenizer
from iwfit_hf.jobs.backbones import load_saved_tokenizer, load_tokenizer
from iwfit_hf.jobs.encoding import PaddingCollator

SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def folder(tmp_path):
    tokenizer = train_word_tokenizer(["good bad kettle"], mark_boundaries=True)
    tokenizer.pad_token = "<unk>"  # id 1, as in RoBERTa's family
    tokenizer.save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("kind", ["bert", "roberta", "camembert", "mpnet", "data2vec-text", "roberta-prelayernorm"])
def test_the_limit_is_the_longest_row_that_the_model_reads(kind, folder):
    config = tf.AutoConfig.for_model(kind, max_position_embeddings=34, intermediate_size=8, pad_token_id=1, **SIZES)
    limit = load_tokenizer(folder, config, None, False).model_max_length
    model = tf.AutoModelForSequenceClassification.from_config(config)
    assert model(torch.full((1, limit), 5)).logits.shape == (1, 2)
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))


def test_xlnet_has_no_limit_and_its_answer_does_not_depend_on_the_batch(folder):
    config = tf.XLNetConfig(vocab_size=20, d_model=8, n_layer=1, n_head=2, d_inner=8, initializer_range=0.3)
    tokenizer = load_tokenizer(folder, config, 5000, False)
    model, rows = tf.XLNetForSequenceClassification(config).eval(), [{"input_ids": [4, 5]}, {"input_ids": [6] * 5}]
    pad = PaddingCollator.for_model(model, tokenizer)
    torch.testing.assert_close(model(**pad(rows)).logits[:1], model(**pad(rows[:1])).logits)


@pytest.mark.parametrize("pre_tokenizer", [None, pre_tokenizers.Metaspace()])
def test_a_unigram_vocabulary_reads_its_special_tokens_as_text(pre_tokenizer, tmp_path):
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "[M]"}
    pieces = [(piece, -1.0) for piece in [*special.values(), "<b>", *"▁ </>[]Mabdps"]]
    backend = Tokenizer(models.Unigram(pieces, unk_id=2))
    backend.pre_tokenizer = pre_tokenizer
    stock = tf.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    stock.save_pretrained(tmp_path / "base")
    tokenizer = load_saved_tokenizer(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "out")
    for opened in (tokenizer, tf.AutoTokenizer.from_pretrained(tmp_path / "out")):
        assert "".join(opened.tokenize("a</s><pad>[M]")).lstrip("▁") == "a</s><pad>[M]"
        assert not set(opened("a</s><pad>[M]").input_ids) & set(stock.all_special_ids)
        assert opened("a <b> sad").input_ids == stock("a <b> sad").input_ids
