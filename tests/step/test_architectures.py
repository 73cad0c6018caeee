"""On any architecture and with padding on either side, skipping padding trains and predicts as whole batches do."""

import copy
import warnings
from functools import partial

import pytest
import torch
import transformers as tf

from iwfit_hf import FineTuningConfig

from tests.step.test_padding import Cells
from tests.tiny import VOCAB, assert_same_parameters, make, pad, ragged

SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "intermediate_size", "d_ff", "d_inner"], 16),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim", "hidden_dim", "word_embed_proj_dim"], 16),
    **dict.fromkeys(["pooler_hidden_size", "moe_intermediate_size", "intra_bottleneck_size", "true_hidden_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "decoder_layers", "num_attention_heads"], 2),
    **dict.fromkeys(["num_key_value_heads", "decoder_attention_heads", "num_local_experts", "num_experts"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "d_head", "rotary_dim"], 8),
    **dict.fromkeys(["pad_token_id", "pad_index", "decoder_start_token_id"], 0),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1),
    **dict.fromkeys(["initializer_range", "init_std"], 0.2),  # or a slight dependence on padding would not show
    "vocab_size": VOCAB,
    "max_position_embeddings": 64,
}
ROWS, TOKENS, CAUSAL = (
    tf.AutoModelForSequenceClassification,
    tf.AutoModelForTokenClassification,
    tf.AutoModelForCausalLM,
)
SEQ2SEQ = tf.AutoModelForSeq2SeqLM
# model type: (head, the sides on which its batches are cut, settings)
MODELS = {
    "albert": (ROWS, "right", {}),
    "bart": (SEQ2SEQ, "right", {}),
    "bert": (ROWS, "right", {}),
    "big_bird": (ROWS, "", {"block_size": 2, "num_random_blocks": 1}),
    "bloom": (CAUSAL, "right left", {}),
    "camembert": (TOKENS, "right left", {}),
    "convbert": (ROWS, "", {}),
    "deberta": (ROWS, "right", {}),
    "deberta-v2": (TOKENS, "right", {}),
    "distilbert": (ROWS, "right", {}),
    "electra": (ROWS, "right", {}),
    "ernie": (ROWS, "right", {}),
    "falcon": (CAUSAL, "right left", {}),
    "fnet": (ROWS, "", {}),
    "funnel": (ROWS, "", {"block_sizes": [1, 2], "block_repeats": [1, 1]}),
    "gemma": (CAUSAL, "right left", {}),
    "gemma2": (CAUSAL, "right left", {"sliding_window": 8}),
    "gpt2": (CAUSAL, "right", {}),
    "gpt_neox": (CAUSAL, "right left", {}),
    "gptj": (ROWS, "right left", {}),
    "llama": (ROWS, "right left", {}),
    "longformer": (TOKENS, "right left", {"attention_window": 4}),
    "m2m_100": (SEQ2SEQ, "right", {}),
    "mamba": (CAUSAL, "right left", {}),
    "mistral": (CAUSAL, "right left", {"sliding_window": 8}),
    "mixtral": (CAUSAL, "right left", {}),
    "mobilebert": (ROWS, "", {}),
    "modernbert": (ROWS, "right left", {"classifier_pooling": "mean", "local_attention": 8}),
    "mpnet": (ROWS, "right", {}),
    "mt5": (SEQ2SEQ, "right", {}),
    "nystromformer": (ROWS, "", {}),
    "olmo": (CAUSAL, "right left", {}),
    "opt": (CAUSAL, "right left", {}),
    "pegasus": (SEQ2SEQ, "right", {}),
    "phi": (CAUSAL, "right left", {}),
    "qwen2": (CAUSAL, "right left", {}),
    "qwen3": (ROWS, "right left", {}),
    "roberta": (ROWS, "right", {}),
    "roformer": (TOKENS, "right left", {}),
    "squeezebert": (ROWS, "right", {}),
    "t5": (SEQ2SEQ, "right", {}),
    "xlm": (ROWS, "right", {}),
    "xlm-roberta": (ROWS, "right", {}),
    "xlnet": (ROWS, "left", {}),
}


def build(kind):
    head, _, settings = MODELS[kind]
    usual = tf.AutoConfig.for_model(kind)
    known = {name: usual.attribute_map.get(name, name) for name in SIZES}
    fields = {own: SIZES[name] for name, own in known.items() if own in vars(usual)} | {"pad_token_id": 0}
    fields |= {name: 0.0 for name, value in vars(usual).items() if "drop" in name and isinstance(value, float)}
    fields |= {"decoder_start_token_id": 0} if head is SEQ2SEQ else {}
    model = head.from_config(tf.AutoConfig.for_model(kind, num_labels=3, **fields | settings))
    torch.nn.init.normal_(model.get_input_embeddings().weight[0].data, std=0.2)  # as in a trained model
    return model


def examples(head):
    labels = {
        ROWS: lambda ids: ids[0] % 3,
        TOKENS: lambda ids: [token % 3 for token in ids],
        SEQ2SEQ: lambda ids: ids[:12],
    }
    labels[CAUSAL] = lambda ids: [-100, *ids[1:]]
    data = [row["input_ids"] + [2, 3, 4] for row in ragged(16, 45)]
    return [{"input_ids": ids, "labels": labels[head](ids)} for ids in data]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", MODELS)
def test_pieces_equal_whole_batches_or_are_not_used(kind, side, keen, tmp_path):
    start, data = build(kind), examples(MODELS[kind][0])
    options = {"data_collator": partial(pad, side=side), "weighting": "loss", "epochs": 1, "learning_rate": 0.02}

    def run(skip):
        cells = Cells(model := copy.deepcopy(start))
        trainer = make(tmp_path, model, data, finetuning=FineTuningConfig(skip_padding=skip), **options)
        trainer.train()
        return trainer, cells.count, trainer.evaluate(data)["eval_loss"]

    whole, all_cells, expected = run(False)
    with warnings.catch_warnings(record=True) as said:
        warnings.filterwarnings("always", "Padding is not skipped")
        trainer, cells, loss = run(True)
    assert_same_parameters(trainer.model, whole.model)
    assert loss == pytest.approx(expected, abs=1e-5)
    reasons = [str(one.message) for one in said if "Padding" in str(one.message)]
    assert (cells < all_cells) == (side in MODELS[kind][1]), reasons
    assert cells < all_cells or len(reasons) == 1
