"""The main job's rows a second beside bare training steps: python benchmarks/job_speed.py REVIEWS_FOLDER"""

import copy
import sys
import tempfile
from typing import Any

import torch
from transformers import TrainerCallback

from iwfit_hf import InstanceWeightedTrainer, TransferJob

from common import now, save, training_step


class BareSteps(TrainerCallback):
    """Repeats the job's batches on a copy of its model, in turns, so that both meet the same machine."""

    def __init__(self, model: Any) -> None:
        twin = copy.deepcopy(model)
        self.step, self.seconds, self.batches = training_step(twin, lambda batch: twin(**batch).loss), 0.0, []
        model.register_forward_pre_hook(self.remember, with_kwargs=True)

    def remember(self, model: Any, _: tuple, batch: dict) -> None:
        if model.training:
            self.batches.append(batch)

    def on_step_end(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:
        if len(self.batches) == 20 or state.global_step == state.max_steps:
            start = now()
            while self.batches:
                self.step(self.batches.pop())
            self.seconds += now() - start


def measure(model: str, folder: str, flags: str) -> dict:
    with tempfile.TemporaryDirectory() as out:
        start = now()
        job = TransferJob.from_command_line(
            f"--model_name_or_path {model} --target {folder} --output_dir {out} {flags}".split()
        )
        trainer = InstanceWeightedTrainer(**job.trainer_arguments())
        trainer.add_callback(bare := BareSteps(trainer.model))
        before = job.test_accuracy(trainer)
        trainer.train()
        results = job.finish(trainer, before)
        everything = now() - start - bare.seconds
    rows = results["train_samples"] * job.args.num_train_epochs
    fitting = results["train_runtime"] - bare.seconds
    validating = sum(entry.get("eval_runtime", 0) for entry in trainer.state.log_history)
    spans = {"training": fitting - validating, "with_validation": fitting, "start_to_end": everything}
    return {
        "bare_rows_per_second": rows / bare.seconds,
        **{f"{name}_share": bare.seconds / span for name, span in spans.items()},
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    # The LSTM gets a tenth of each split and two epochs, to save time.
    tenth = "--max_train_samples 1000 --max_eval_samples 200 --max_predict_samples 1000 --num_train_epochs 2"
    save("job_speed", {"cnn": measure("cnn", sys.argv[1], ""), "lstm": measure("lstm", sys.argv[1], tenth)})
