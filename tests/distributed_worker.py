"""The runs that test_distributed.py compares. One launch does many, since starting torch takes longer than they do."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from transformers import TrainerCallback

from iwfit_hf import FineTuningConfig, InstanceWeightedTrainer, WeightingConfig

from tests.history.test_rows import Indexed, Stream
from tests.step.test_losses import CRF, Declaring, Penalising, tagged_rows
from tests.step.test_tasks import gpt2, task_rows
from tests.tiny import bert, fit, multi_label_rows, pad, ragged, rows, skipping_as_for_a_wide_model

SHUFFLED = {"train_sampling_strategy": "random", "max_grad_norm": 0.5, "epochs": 3}
SAVING = {"save_strategy": "steps", "save_steps": 2}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
GROUPED = {"train_sampling_strategy": "group_by_length"}
ROBUST = {
    "weighting": WeightingConfig("noise_robust", prediction_pull=0.5),
    "finetuning": FineTuningConfig(average_parameters=True),
}


class Oversampling(InstanceWeightedTrainer):
    def _get_train_sampler(self, train_dataset=None):
        return [row % 77 for row in range(0, 200, 2)]


def cases(processes):
    """Each is 32 rows a step, and 77 rows do not divide evenly."""
    own, data = 32 // processes, rows(77, extra=True)
    cut = {"batch": 32} if processes == 1 else {"batch": 4, "accumulate": 4}
    streamed = {"data": Stream(data), "weighting": WeightingConfig(id_column="key", weight_column="w"), "max_steps": 9}
    streamed["warns"] = "Unless the stream repeats"
    # One process, which the others are compared with, runs whole batches.
    uneven = {"data": ragged(77, 48), "data_collator": pad, "eval_dataset": ragged(16, 48), **SHUFFLED}
    uneven["finetuning"] = FineTuningConfig(skip_padding=processes > 1)
    return {
        "plain": {"data": data, "batch": own, "eval_dataset": rows(16), **SHUFFLED, **SAVING},
        "accumulated": {"data": data, **cut, **SHUFFLED},
        "split_batches": {"data": data, "batch": 32, "accelerator_config": {"split_batches": True}, **SHUFFLED},
        "groups": {
            "data": [row | {"site": number % 5 == 0} for number, row in enumerate(data)],
            "eval_dataset": [row | {"site": number % 2 == 0} for number, row in enumerate(rows(101))],
            "weighting": WeightingConfig(group_column="site"),
            **cut,
        },
        "trust": {"data": data, "weighting": "noise_robust", "learning_rate": 0.003, **cut}
        | {"finetuning": FineTuningConfig(fit_head_first=True)},
        "positive_weights": {
            "data": multi_label_rows(77),
            "weighting": WeightingConfig(class_weights="balanced"),
            **cut,
        },
        "class_shares": {"data": [row | {"labels": int(n % 6 == 0)} for n, row in enumerate(data)], **cut},
        "sampler": {"data": data, "cls": Oversampling, **cut},
        "tokens": {"model": gpt2(), "data": task_rows("causal") * 2, "learning_rate": 0.05, **cut},
        "aux_loss": {"model": bert(Declaring), "data": data, **cut},
        "aux_loss_uniform": {"model": bert(Declaring), "data": data, "weighting": "uniform", **cut},
        "subclass": {"cls": Penalising, "data": data, **cut},
        "per_row": {"model": CRF(), "data": tagged_rows(77), "eval_dataset": tagged_rows(16), **cut},
        "dispatched_stream": {"batch": own, **streamed},
        "sharded_stream": {"batch": own, "accelerator_config": {"dispatch_batches": False}, **streamed},
        "averaged": {"data": data, "batch": own, "eval_dataset": rows(16), **ROBUST, **SHUFFLED, **SAVING, **BEST},
        "padded": {"model": bert(max_position_embeddings=64), "batch": own, **uneven},
        "accumulated_padded": {"model": bert(max_position_embeddings=64), **cut, **uneven},
        "adversarial": {"model": bert(max_position_embeddings=64), **cut, **uneven}
        | {"finetuning": FineTuningConfig(skip_padding=processes > 1, adversarial=0.05), "learning_rate": 0.05},
        "finetuning": {
            "data": data,
            "finetuning": FineTuningConfig(layerwise_lr_decay=0.5, slanted_triangular=True, gradual_unfreezing=True),
            "lr_scheduler_type": "linear",
            **cut,
        },
    }


class Shuffling(Stream):
    """Accelerate seeds its `generator`, so that every process shuffles alike."""

    def __init__(self, data):
        super().__init__(data)
        self.generator = torch.Generator().manual_seed(int(os.environ.get("RANK", 0)))

    def __iter__(self):
        return (self.data[n] for n in torch.randperm(len(self.data), generator=self.generator))


class SlowToEnd(Indexed):
    def __getitem__(self, index):
        time.sleep(0.05 * (40 <= index < 64))  # so that the last batch, with the fillers, overtakes the one before
        return self.data[index]


def counted_cases():
    """Their batches are not those of one process, but each row must get one visit an epoch."""
    padded = {"model": bert(dropout=0.2), "data": ragged(77), "data_collator": pad, "batch": 4, "epochs": 3}
    rebalanced = {"train_sampling_strategy": "batch_rebalance", "data": ragged(49), "accumulate": 2}
    workers = {"dataloader_num_workers": 2, "dataloader_in_order": False}
    return {
        "group_by_length": padded | {"train_sampling_strategy": "group_by_length"},
        "batch_rebalance": padded | rebalanced,
        "out_of_order": {"data": SlowToEnd(rows(77)), "batch": 16, "epochs": 3, **workers},
        "stream_with_a_generator": {
            "data": Shuffling(rows(64, extra=True)),
            "weighting": WeightingConfig("loss", id_column="key"),
            "accelerator_config": {"dispatch_batches": False},
            "batch": 16,
            "max_steps": 6,
        },
    }


def outcome(trainer):
    found = {"parameters": trainer.model.state_dict(), "history": trainer.loss_history.to_dataset().to_dict()}
    found["ids"] = found["history"].pop("id")
    found["loss"] = trainer.state.log_history[-1]["train_loss"]
    metrics = trainer.evaluate() if trainer.eval_dataset else {}
    # The groups' rows do not fill their last batch, and Trainer's own eval_loss then depends on the batches.
    name = "eval_worst_group_accuracy" if "eval_worst_group_accuracy" in metrics else "eval_loss"
    return found | ({name: metrics[name]} if metrics else {})


def with_dropout(folder, **options):
    return fit(
        folder,
        bert(dropout=0.2),
        ragged(77, 16),
        data_collator=pad,
        batch=8,
        accumulate=2,
        **SHUFFLED | SAVING | options,
    )


class KillWhileSaving(TrainerCallback):
    def on_step_end(self, args, state, control, optimizer, **_):
        if state.global_step == 6:  # the model and the history are written before the optimizer is
            optimizer.state_dict = lambda: os.kill(os.getpid(), signal.SIGKILL)


def main(folder, names):
    if names == ["killed"]:
        with_dropout(folder, callbacks=[KillWhileSaving()])
    assert int(os.environ["WORLD_SIZE"]) == 2
    known = cases(2) | counted_cases()
    results = {name: outcome(fit(folder / name, **options)) for name, options in known.items() if name in names}
    assert torch.distributed.get_world_size() == 2
    if "resumed" in names:
        for name, options in [("plain", {}), ("robust", ROBUST), ("grouped", GROUPED)]:
            whole = folder / f"unbroken {name}"
            results[whole.name] = outcome(with_dropout(whole, **options))
            again = with_dropout(folder / f"resumed {name}", resume=str(whole / "checkpoint-4"), **options)
            results[f"resumed {name}"] = outcome(again)
    torch.save(results, folder / f"rank-{os.environ['RANK']}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with skipping_as_for_a_wide_model():
        main(Path(sys.argv[1]), sys.argv[2:])
