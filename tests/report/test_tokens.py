from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import transformers as tf
from scipy import stats
from torch.nn import functional as F

from iwfit_hf import FineTuningConfig, InstanceWeightedTrainer, train_word_tokenizer, write_report
from iwfit_hf.report.sections import TaggingSection

from tests.step.test_tasks import llama
from tests.tiny import bert, fit, pad, ragged, rows

TOKENIZER = train_word_tokenizer([" ".join(f"w{n}" for n in range(28))])
TAGS = ["O", "B-<i>", "I-x"]


def reported(folder, model, data, **options):
    trainer = fit(folder, model, data, processing_class=TOKENIZER, learning_rate=0.05, **options)
    assert "<mark>" in write_report(trainer).read_text("utf-8") or "start_positions" in data[0]
    return trainer.model.eval(), pd.read_csv(folder / "_iwfit/report.csv", keep_default_na=False)


def long_enough():
    return [[token % 27 + 3 for token in row["input_ids"]] for row in ragged(40, 12) if len(row["input_ids"]) > 2]


@pytest.mark.parametrize("side", ["left", "right"])
def test_tagging_marks_the_worst_word_and_suggests_a_tag(side, tmp_path):
    data = [
        {"input_ids": ids, "labels": [-100 if n == 1 else one % 3 for n, one in enumerate(ids)]}
        for ids in long_enough()
    ]
    model, collate = (
        bert(tf.BertForTokenClassification, id2label=dict(enumerate(TAGS))),
        partial(pad, side=side, width=12),
    )
    options = {
        "data_collator": collate,
        "eval_dataset": data[:3],
        "finetuning": FineTuningConfig(skip_padding=side == "right"),
    }
    model, table = reported(tmp_path, model, data, **options)
    assert list(table.split) == ["train"] * len(data) + ["validation"] * 3
    for row, found in zip(data, table.itertuples()):
        batch, labels = collate([row]), torch.tensor(row["labels"])
        logits = model(**batch).logits[batch["attention_mask"] == 1]
        worst = F.cross_entropy(logits, labels, reduction="none").argmax().item()
        rival = next(one for one in logits[worst].argsort(descending=True) if one != labels[worst])
        assert (found.suspect_position, found.label, found.suggestion) == (worst, TAGS[labels[worst]], TAGS[rival])
        word = TOKENIZER.decode(row["input_ids"][worst : 2 if worst == 0 else worst + 1])
        assert f"⟦{word}/{found.label}⟧" in found.marked_text


def test_a_long_row_does_not_rank_high_for_its_length():
    rng = np.random.default_rng(0)
    losses = [rng.exponential(size=length) for length in rng.integers(1, 100, 2000)]
    lengths, score = list(map(len, losses)), TaggingSection().error_scores(pa.table({"iwfit:losses": losses}))
    assert abs(stats.spearmanr(lengths, score)[0]) < 0.05 < 0.4 < stats.spearmanr(lengths, list(map(max, losses)))[0]


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return tf.T5ForConditionalGeneration(tf.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes))


@pytest.mark.parametrize("kind", ["answer", "plain", "t5"])
def test_a_language_models_report_has_the_prompt_and_the_surprising_tokens(kind, tmp_path):
    labels = {"answer": lambda ids: [-100, -100, *ids[2:]], "plain": list, "t5": lambda ids: ids[:1:-1]}[kind]
    data = [{"input_ids": ids, "labels": labels(ids)} for ids in long_enough()]
    given = [{"input_ids": row["input_ids"]} for row in data] if kind == "plain" else data
    collator = tf.DataCollatorForLanguageModeling(TOKENIZER, mlm=False) if kind == "plain" else pad
    model, table = reported(tmp_path, t5() if kind == "t5" else llama(), given, data_collator=collator)
    for row, found in zip(data, table.itertuples()):
        output, shift = model(**pad([row])), kind != "t5"
        logits = output.logits[0, : len(row["labels"]) - shift]
        losses = F.cross_entropy(logits, torch.tensor(row["labels"][shift:]), reduction="none")
        assert (found.suspect_position, found.final_loss) == pytest.approx(
            (losses.argmax().item() + shift, output.loss.item()), abs=1e-4
        )
        assert found.prompt == TOKENIZER.decode(row["input_ids"][: {"answer": 2, "plain": 0, "t5": None}[kind]])
        assert found.marked_text.replace("⟦", "").replace("⟧", "") == TOKENIZER.decode(
            [n for n in row["labels"] if n > 0]
        )
        assert f"{TOKENIZER.decode([row['labels'][found.suspect_position]])}⟧" in found.marked_text


def test_question_answering_shows_both_answers(tmp_path):
    data = [{"input_ids": row["input_ids"], "start_positions": row["labels"], "end_positions": 3} for row in rows()]
    scripts = type("Scripts", (InstanceWeightedTrainer,), {"predict": lambda self, dataset, examples: None})
    model, table = reported(tmp_path, bert(tf.BertForQuestionAnswering, num_labels=2), data, cls=scripts)
    for row, found in zip(data, table.itertuples()):
        output, decode = model(**tf.default_data_collator([row])), partial(TOKENIZER.decode, skip_special_tokens=True)
        spans = [(start, end) for end in range(6) for start in range(end + 1)]
        start, end = max(spans, key=lambda span: output.start_logits[0, span[0]] + output.end_logits[0, span[1]])
        assert found.label == decode(row["input_ids"][row["start_positions"] : 4])
        assert found.suggestion == decode(row["input_ids"][start : end + 1])
        assert found.final_loss == pytest.approx(output.loss.item(), abs=1e-5)
