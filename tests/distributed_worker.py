"""The runs that test_distributed.py compares. One launch does many, since starting torch takes longer than they do."""

import os
import signal
import sys
from pathlib import Path

import torch
from transformers import TrainerCallback

from iwfit_hf import FineTuningConfig, InstanceWeightedTrainer, WeightingConfig

from tests.tiny import bert, fit, rows
from tests.weighting.test_rows import Stream
from tests.weighting.test_tasks import gpt2, task_rows

SHUFFLED = {"train_sampling_strategy": "random", "max_grad_norm": 0.5, "epochs": 3}
SAVING = {"save_strategy": "steps", "save_steps": 2}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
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
    return {
        "plain": {"data": data, "batch": own, "eval_dataset": rows(16), **SHUFFLED, **SAVING},
        "accumulated": {"data": data, **cut, **SHUFFLED},
        "split_batches": {"data": data, "batch": 32, "accelerator_config": {"split_batches": True}, **SHUFFLED},
        "sampler": {"data": data, "cls": Oversampling, **cut},
        "tokens": {"model": gpt2(), "data": task_rows("causal") * 2, "learning_rate": 0.05, **cut},
        "dispatched_stream": {"batch": own, **streamed},
        "sharded_stream": {"batch": own, "accelerator_config": {"dispatch_batches": False}, **streamed},
        "averaged": {"data": data, "batch": own, "eval_dataset": rows(16), **ROBUST, **SHUFFLED, **SAVING, **BEST},
        "finetuning": {
            "data": data,
            "finetuning": FineTuningConfig(0.5, True, True),
            "lr_scheduler_type": "linear",
            **cut,
        },
    }


def outcome(trainer):
    found = {"parameters": trainer.model.state_dict(), "history": trainer.loss_history.to_dataset().to_dict()}
    found["ids"] = found["history"].pop("id")
    found["loss"] = trainer.state.log_history[-1]["train_loss"]
    return found | ({"eval_loss": trainer.evaluate()["eval_loss"]} if trainer.eval_dataset else {})


def with_dropout(folder, **options):
    return fit(folder, bert(dropout=0.2), rows(77), batch=8, accumulate=2, **SHUFFLED, **SAVING, **options)


class KillWhileSaving(TrainerCallback):
    def on_step_end(self, args, state, control, optimizer, **_):
        if state.global_step == 6:  # the model and the history are written before the optimizer is
            optimizer.state_dict = lambda: os.kill(os.getpid(), signal.SIGKILL)


def main(folder, names):
    if names == ["killed"]:
        with_dropout(folder, callbacks=[KillWhileSaving()])
    assert int(os.environ["WORLD_SIZE"]) == 2
    results = {name: outcome(fit(folder / name, **options)) for name, options in cases(2).items() if name in names}
    assert torch.distributed.get_world_size() == 2
    if "resumed" in names:
        for name, options in [("plain", {}), ("robust", ROBUST)]:
            whole = folder / f"unbroken {name}"
            results[whole.name] = outcome(with_dropout(whole, **options))
            again = with_dropout(folder / f"resumed {name}", resume=str(whole / "checkpoint-4"), **options)
            results[f"resumed {name}"] = outcome(again)
    torch.save(results, folder / f"rank-{os.environ['RANK']}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
