"""Each upload checks the repository as it is then. The real client talks to a stand-in, in this process."""

import shutil
import threading
from pathlib import Path

import pandas as pd
import pytest
from huggingface_hub import close_session, constants
from transformers import TrainerCallback
from transformers.utils import hf_api

from iwfit_hf import InputError, TransferJob, train_word_tokenizer, write_report
from iwfit_hf.cli import main

from tests.commands import run
from tests.hub_server import TOKEN, Hub
from tests.tiny import fit, make, warning

pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # in the Hub's client
REPO = "tester/model"
WORDS = {"processing_class": train_word_tokenizer([" ".join(f"name{n}" for n in range(28))])}
JOB = "train --target rows.csv --model_name_or_path cnn --num_train_epochs 3 --learning_rate 0.01 --rule uniform"
FOREIGN_MODELS = [
    {"adapter_config.json": b"{}", "adapter_model.safetensors": b"theirs"},
    {"config.json": b"{}", "model.safetensors": b"theirs"},
    {"onnx/model.onnx": b"theirs"},
]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = Hub()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name, value in {"ENDPOINT": server.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api(), "endpoint", server.url)
    for name, value in {"HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    close_session()
    monkeypatch.chdir(tmp_path)
    rows = [(f"{word} {word} item {n}", word) for n in range(50) for word in ("good", "bad")]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("rows.csv", index=False)
    yield server
    server.shutdown()
    server.server_close()
    close_session()


@pytest.mark.parametrize("blocking", [True, False])
def test_a_refused_push_is_refused_again_until_its_cause_is_gone(hub, blocking):
    hub.private[REPO] = False
    trainer = make("model", **WORDS)
    for _ in range(2):
        with pytest.raises(InputError, match="tester/model is public"):
            trainer.push_to_hub(blocking=blocking)
    assert not hub.repos[REPO]
    trainer.args.hub_model_id = "other"
    trainer.push_to_hub()
    assert hub.private["tester/other"] and "tokenizer.json" in hub.repos["tester/other"]


@pytest.mark.parametrize("blocking", [True, False])
def test_private_holds_on_a_later_call(hub, blocking):
    trainer = make("model")
    trainer.push_to_hub()
    for options in ({"private": True}, {}):
        with pytest.raises(InputError, match="is public"):
            trainer.push_to_hub(blocking=blocking, **options)
    assert len(hub.commits[REPO]) == 1
    trainer.push_to_hub(private=False)
    assert len(hub.commits[REPO]) == 2


def test_checkpoints_stop_going_to_a_repository_that_has_become_public(hub):
    class Publish(TrainerCallback):
        def on_save(self, *args, **kwargs):
            trainer.push_in_progress.wait_until_done()
            hub.private[REPO] = False

    options = {"push_to_hub": True, "hub_strategy": "checkpoint", "save_strategy": "epoch", "epochs": 2}
    trainer = make("model", weighting="uniform", callbacks=[Publish()], **options, **WORDS)
    with warning("uploads whole checkpoints"), warning("Nothing was uploaded. tester/model is public"):
        trainer.train()
    assert (trainer.state.epoch, len(hub.commits[REPO])) == (2, 2)  # the first epoch's model, and its checkpoint


def test_a_report_is_hidden_from_an_upload_by_hand_and_the_users_patterns_stay(hub):
    Path("model").mkdir()
    Path("model/.gitignore").write_text("notes.txt")
    Path("model/notes.txt").write_text("private")
    trainer = fit("model", **WORDS)
    write_report(trainer)
    trainer.push_to_hub()
    hf_api().upload_folder(repo_id="tester/by_hand", folder_path="model")
    assert set(hub.repos["tester/by_hand"]) == set(hub.repos[REPO])
    assert [name for name in hub.repos[REPO] if "/" in name or name == "notes.txt"] == []


def test_our_gitignore_does_not_block_the_checkpoints_that_are_asked_for(hub):
    write_report(fit("model"))
    options = {"hub_strategy": "all_checkpoints", "save_strategy": "epoch", "warns": "uploads whole checkpoints"}
    fit("model", push_to_hub=True, **options)
    assert "checkpoint-3/_iwfit/loss_history.safetensors" in hub.repos[REPO]


@pytest.mark.parametrize("files", FOREIGN_MODELS)
@pytest.mark.parametrize("flags", ["", "--resume_from_checkpoint true"])
def test_a_job_replaces_no_model_that_it_was_not_pointed_to(hub, files, flags):
    hub.repos[REPO] |= files
    with pytest.raises(SystemExit, match="already holds a model"):
        run(f"{JOB} --push_to_hub {flags}", "model")
    assert hub.repos[REPO] == files


@pytest.mark.filterwarnings("ignore:Nothing was uploaded")
def test_a_model_that_arrives_during_training_stays_unless_its_repository_is_named(hub):
    flags = f"{JOB} --push_to_hub --hub_strategy every_save --output_dir model --use_cpu"
    job = TransferJob.from_command_line(flags.split()[1:])
    hub.repos[REPO] |= FOREIGN_MODELS[0]
    with pytest.raises(InputError, match="already holds a model"):
        job.run()
    assert hub.repos[REPO] == FOREIGN_MODELS[0]
    run(f"{JOB} --push_to_hub --resume_from_checkpoint true --hub_model_id model", "model")
    assert "model.safetensors" in hub.repos[REPO] and "adapter_config.json" not in hub.repos[REPO]


def test_a_resumed_job_completes_its_own_upload_and_a_finished_one_replaces_nothing(hub):
    hub.rejected_file = "all_results.json"
    with pytest.raises(SystemExit, match="The upload to tester/model failed"):
        run(f"{JOB} --push_to_hub", "model")
    assert "model.safetensors" in hub.repos[REPO]
    hub.rejected_file = None
    run(f"{JOB} --push_to_hub --resume_from_checkpoint true", "model")
    assert hub.repos[REPO]["all_results.json"] == Path("model/all_results.json").read_bytes()
    shutil.copytree("model", "copy/model")
    with pytest.raises(SystemExit, match="already holds a model"):
        main(["push", "copy/model"])
