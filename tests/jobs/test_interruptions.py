"""Jobs that are killed, stopped, resumed, or started twice."""

import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from iwfit_hf import InstanceWeightedTrainer, LossHistory, TransferJob, ULMFiTJob
from iwfit_hf.jobs import transfer
from iwfit_hf.ulmfit import job as ulmfit

from tests.commands import forked, holding, run, snapshot
from tests.tiny import assert_same_history

SMALL = "--target target --num_train_epochs 3 --max_train_samples 70 --max_seq_length 9"
# By these the first epoch is the best, so the last checkpoint is deleted at the end.
TUNING = f"--model_name_or_path cnn {SMALL} --metric_for_best_model loss --greater_is_better true"
BOTH = f"{TUNING} --source source.csv --source_epochs 1 --max_source_samples 70"
RESUME = "--resume_from_checkpoint true"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*was not written to its end")]


def assert_same_end(first, second):
    """The history shows the epochs after the best one."""
    assert_same_history(LossHistory.load(first), LossHistory.load(second))
    torch.testing.assert_close(*(load_file(f"{one}/model.safetensors") for one in (first, second)), atol=0, rtol=0)
    results = [json.loads(Path(one, "all_results.json").read_text()) for one in (first, second)]
    for key in ("best_epoch", "test_accuracy", "test_accuracy_before", "suspect_label_share"):
        assert results[0][key] == results[1][key]


def stepwise(flags, callback, kind=TransferJob):
    job = kind.from_command_line(f"{flags} --output_dir out --use_cpu".split())
    job.pretrain()
    configs = {"weighting": job.weighting, "finetuning": job.finetuning}
    trainer = InstanceWeightedTrainer(**job.trainer_arguments(), **configs, callbacks=[callback])
    before = job.test_accuracy(trainer)
    trainer.train(job.checkpoint)
    job.finish(trainer, before)


def interrupt(flags, kind=TransferJob):
    class Interrupt(TrainerCallback):
        def on_save(self, *_, **__):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stepwise(flags, Interrupt(), kind)


def run_and_die(line, out, moment):
    """Die at that change to the file system, counted from 0. A run that survives lists its changes."""
    changes = []

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and out in str(arguments[0])
        if writes or event in ("os.remove", "os.rename", "os.rmdir"):
            if len(changes) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            changes.append(f"{event} {arguments[0]}")

    sys.addaudithook(hook)
    run(line, out)
    Path("changes.json").write_text(json.dumps(changes))


def test_a_job_killed_at_any_moment_resumes_to_the_same_end():
    forked(run_and_die, f"train {BOTH}", "unbroken", None).join()
    changes = json.loads(Path("changes.json").read_text())
    changes = changes[: changes.index(next(change for change in changes if "unbroken/.all_results" in change))]
    deleting = max(n for n, change in enumerate(changes) if change == "os.remove optimizer.pt")
    for moment in [*random.Random(0).sample(range(len(changes)), 1), deleting + 1, len(changes)]:
        (process := forked(run_and_die, f"train {BOTH}", out := f"killed-{moment}", moment)).join()
        assert process.exitcode == -signal.SIGKILL
        assert not Path(out, "all_results.json").exists()
        run(f"train {BOTH} {RESUME}", out)
        assert_same_end(out, "unbroken")


def test_sigterm_saves_exits_without_results_and_resumes(capsys):
    class Terminate(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, *_, **__):
            if state.global_step + 1 in (2, 3, 9):  # within an epoch, at its end, and at the run's
                signal.raise_signal(signal.SIGTERM)

    run(f"train {TUNING}", "unbroken")
    for step in (2, 3, 9):
        with pytest.raises(SystemExit) as stop:
            stepwise(f"{TUNING} --enable_jit_checkpoint {RESUME}", Terminate())
        assert (stop.value.code, signal.getsignal(signal.SIGTERM)) == (143, signal.SIG_DFL)
        assert f"Stopped at step {step}" in capsys.readouterr().err
        assert Path(f"out/checkpoint-{step}/optimizer.pt").exists() and not Path("out/all_results.json").exists()
    run(f"train {TUNING} {RESUME}")
    assert_same_end("out", "unbroken")


def rename_labels():
    for path in Path("target").iterdir():
        path.write_text(path.read_text().replace(",negative", ",unhappy"))


def test_a_resume_names_what_has_changed():
    interrupt(BOTH)
    before = snapshot("out")
    for flags, message in [
        ("--learning_rate 0.01", "--learning_rate was 0.001 and is now 0.01"),
        ("--rule loss", '--rule was "soft_mixing" and is now "loss"'),
        ("--source target/test.csv", "the file test.csv of --source differs"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(f"train {BOTH} {RESUME} {flags}")
    with pytest.raises(SystemExit, match="--seed was"):
        run(f"train {BOTH} --resume_from_checkpoint out/checkpoint-3 --seed 1", "elsewhere")
    shutil.copytree("target", "moved")
    rename_labels()
    with pytest.raises(SystemExit, match="the file train.csv of --target differs"):
        run(f"train {BOTH} {RESUME}")
    assert snapshot("out") == before
    run(f"train {BOTH} {RESUME} --target moved --per_device_eval_batch_size 7 --log_level error")


@pytest.mark.parametrize("command", ["train", "ulmfit"])
def test_a_folder_without_a_record_resumes_with_its_own_vocabulary_and_labels(command, monkeypatch, sample):
    Path("corpus.txt").write_text("\n".join(sample[0].text[:60]))
    flags = TUNING if command == "train" else f"{SMALL} --general corpus.txt --lm_epochs 1 --lm_batch_size 64"
    run(f"{command} {flags} --no_calibrate", "unbroken")  # a default that such a folder does not have
    interrupt(flags, TransferJob if command == "train" else ULMFiTJob)
    Path("out/_iwfit/job.json").unlink()  # as the first release left it
    shutil.copytree("out", "copy")
    for module in (transfer, ulmfit):
        monkeypatch.delattr(module, "train_word_tokenizer")
    run(f"{command} {flags} {RESUME}")
    assert_same_end("out", "unbroken")
    rename_labels()
    with pytest.raises(SystemExit, match="has the labels negative, neutral, positive, and the data now gives"):
        run(f"{command} {flags} {RESUME}", "copy")
    assert not Path("copy/_iwfit/job.json").exists()


def test_a_folder_is_one_jobs_until_that_ends_or_is_killed():
    def start(*flags):
        return TransferJob.from_command_line([*TUNING.split(), "--use_cpu", *flags])

    with holding(start):
        assert start().args.output_dir == "outputs/run-2"
        for flags in ("", RESUME):
            with pytest.raises(SystemExit, match="Another job is using outputs/run-1"):
                run(f"train {TUNING} {flags}", "outputs/run-1")
    assert run(f"train {TUNING}", "outputs/run-1")["train_samples"] == 70


def test_a_resume_does_not_read_its_own_files_as_data():
    Path("target/out/checkpoint-3").mkdir(parents=True)
    with pytest.raises(SystemExit, match="is inside target, and would be read as data"):
        run(f"train {TUNING} {RESUME}", "target/out")
