"""The runs on the stand-in device that test_standin.py checks."""

import gc
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers as tf
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

from iwfit_hf import report_table
from iwfit_hf.padding import planning
from iwfit_hf.utils import tensors

from tests.devices import cases
from tests.devices.support import copied_parameters, outcome, run_cases
from tests.step.test_losses import OwnLoss, ordinal
from tests.step.test_skipping_padding import count_tokens
from tests.tiny import VOCAB, bert, fit, make, pad, rows

STEP = {"batch": 4, "accumulate": 2}
ON_DEVICE = {"use_cpu": False, **STEP}
IN_FP32 = ["classifier", "every_technique", "custom_rule", "word_model", "fixed_weights", "joined_rows", "experts"]
IN_FP32 += ["sequence_to_sequence", "spans", "one_loss_a_row", "trl_packed"]
WITHOUT_FLOAT64 = ["classifier", "every_technique", "experts"]
IN_HALF_PRECISION = ["classifier", "every_technique", "lora", "experts"]


class OwnCausalModel(nn.Module):
    """Its class does not say that it shifts its labels. At first, bf16 rounds away the difference that this makes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(VOCAB, 16), nn.LayerNorm(16), nn.Linear(16, VOCAB, bias=False))
        nn.init.normal_(self.layers[2].weight, std=0.002)

    def forward(self, input_ids, labels):
        logits = self.layers(input_ids)
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), "logits": logits}


def bart():
    """Its class says causal, but it takes labels that are shifted already."""
    torch.manual_seed(0)
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    return tf.BartForCausalLM(tf.BartConfig(vocab_size=VOCAB, dropout=0.0, init_std=0.005, **sizes))


def learn_to_count(folder, name, **options):
    build, shift = {"own": (OwnCausalModel, 0), "bart": (bart, 1)}[name]
    sequences = [[3 + (start + n) % 27 for n in range(13)] for start in range(16)]
    data = [{"input_ids": ids[:12], "labels": ids[shift : 12 + shift]} for ids in sequences]
    settings = {"optim": "adamw_torch", "learning_rate": 0.02, "epochs": 6, "dataloader_pin_memory": False}
    trainer = fit(folder, build(), data, weighting="loss", **settings, **options)
    return trainer.loss_history.notes.task, trainer.evaluate(data)["eval_loss"]


def run(name, folder, **options):
    trainer = getattr(cases, name)(folder, **ON_DEVICE, **options)
    assert next(trainer.model.parameters()).device == standin.DEVICE
    return outcome(trainer)


def run_without_float64(name, folder):
    with (
        mock.patch.object(standin.state, "has_float64", False),
        mock.patch.object(tensors, "DEVICES_WITHOUT_FLOAT64", {standin.NAME}),
    ):
        return run(name, folder)


def resume(folder, **options):
    options |= {"save_strategy": "steps", "save_steps": 4, **ON_DEVICE}
    whole = cases.every_technique(folder / "whole", **options)
    again = cases.every_technique(folder / "again", resume=str(folder / "whole/checkpoint-4"), **options)
    return copied_parameters(whole.model), copied_parameters(again.model)


def overflow(folder):
    """The scale starts so high that fp16 skips the first steps."""
    trainer = make(folder, data=cases.reviews(), data_collator=pad, fp16=True, **cases.USUAL, **ON_DEVICE)
    trainer.accelerator.scaler._init_scale = 2.0**20
    trainer.train()
    return {"scale": trainer.accelerator.scaler.get_scale(), **outcome(trainer)}


def own_loss(folder):
    try:
        fit(folder, OwnLoss(ordinal), bf16=True, **cases.USUAL, **ON_DEVICE)
    except ValueError as error:
        return {"error": str(error)}
    return {"error": ""}


def full_evaluation(folder, start):
    trainer = make(folder, eval_dataset=rows(4), bf16_full_eval=True, **cases.USUAL, **ON_DEVICE)
    before = copied_parameters(trainer.model.to(start))
    storage, seen = StorageWeakRef(trainer.model.classifier.weight.untyped_storage()), []

    def look(model, *_):
        gc.collect()
        seen.append((model.dtype, storage.expired()))

    trainer.model.register_forward_hook(look)
    trainer.evaluate()
    return {
        "during": seen,
        "before": before,
        "after": copied_parameters(trainer.model),
        "end": trainer.model.device.type,
    }


def unlabelled_rows(folder):
    trainer = fit(folder, eval_dataset=[{"input_ids": [1, 2]}] * 4, **cases.USUAL, **ON_DEVICE)
    gathered, gather = set(), trainer.accelerator.gather

    def watched(tensor):
        gathered.add((tensor.device.type, tensor.numel() > 0))
        return gather(tensor)

    trainer.accelerator.gather = watched
    return {"splits": set(report_table(trainer).split), "gathered": gathered}


class ReadCounter(tf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            self.first = standin.state.reads
        if state.global_step == 8:
            self.reads = standin.state.reads - self.first


def work(folder):
    found = {}
    for name, options in {"stock": {"cls": tf.Trainer}, "ours": {}}.items():
        model, counter = bert(), ReadCounter()
        tokens = count_tokens(model)
        settings = cases.USUAL | ON_DEVICE | {"logging_steps": 100, "callbacks": [counter], "data_collator": pad}
        fit(folder, model, cases.reviews(72), **settings, **options)
        found[name] = {"reads": counter.reads, "tokens": sum(tokens)}
    return found


CASES = {
    **{f"fp32 {name}": partial(run, name) for name in IN_FP32},
    **{f"no float64 {name}": partial(run_without_float64, name) for name in WITHOUT_FLOAT64},
    **{f"bf16 {name}": partial(run, name, bf16=True) for name in IN_HALF_PRECISION},
    **{f"fp16 {name}": partial(run, name, fp16=True) for name in IN_HALF_PRECISION},
    **{f"count {name}": partial(learn_to_count, name=name, bf16=True, use_cpu=False) for name in ("own", "bart")},
    **{f"full evaluation from {start}": partial(full_evaluation, start=start) for start in ("cpu", "standin")},
    "resume fp32": resume,
    "resume fp16": partial(resume, fp16=True),
    **{case.__name__: case for case in (overflow, own_loss, unlabelled_rows, work)},
}

if __name__ == "__main__":
    from tests.devices import standin

    planning.MIN_SKIPPED_WORK_ON_ACCELERATOR = 0  # these models are too small for it to pay
    chosen = {name: CASES[name] for name in sys.argv[2:] or CASES}
    run_cases(chosen, Path(sys.argv[1]), "results.pt")
