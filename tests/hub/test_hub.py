"""Push with the real client to a stand-in for the Hub, and load from it in fresh processes."""

import json
import os
import re
import subprocess
import sys
import threading

import pytest
import torch
from huggingface_hub import ModelCard

from tests import hub_worker
from tests.hub_server import TOKEN, Hub
from tests.launching import ENVIRONMENT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    server = Hub()
    server.folder = folder = tmp_path_factory.mktemp("hub")
    words = {"negative": "cold bland", "neutral": "rather plain", "positive": "great fresh"}
    for name in ("reviews", "gadgets"):
        rows = [f"{name[0]}{n} {label[2]}{n % 10} {words[label]},{label}\n" for n in range(50) for label in words]
        (folder / f"{name}.csv").write_text("".join(["text,label\n", *rows]))

    def run(step):
        variables = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(folder / step),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
        }
        variables |= {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        subprocess.run(
            [sys.executable, hub_worker.__file__, step],
            cwd=folder,
            env=os.environ | ENVIRONMENT | variables,
            check=True,
        )
        return json.loads((folder / f"{step}.json").read_text())

    threading.Thread(target=server.serve_forever, daemon=True).start()
    server.run, server.local_outputs = run, run("push")
    yield server
    server.shutdown()


@pytest.mark.parametrize("step", ["with_package", "without_package"])
def test_pushed_models_give_the_same_outputs(step, hub):  # transformers 46620
    assert hub.run(step) == hub.local_outputs
    if step == "without_package":  # which has also run the snippet of a card
        assert re.fullmatch(r"\[\{'label': '\w+', 'score': [\d.]+\}\]\n", (hub.folder / "snippet.txt").read_text())


@pytest.mark.parametrize("name", hub_worker.CLASSIFIERS)
def test_nothing_about_single_rows_goes_up_unasked(name, hub):
    expected = {
        "README.md",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "training_args.bin",
    }
    uploaded = {file for file in hub.repos[f"tester/{name}"] if not file.endswith(".py")}
    assert uploaded == expected | (set() if name == "bert" else {"all_results.json"})
    assert (hub.folder / name / "_iwfit/loss_history.safetensors").exists()


def test_no_file_holds_the_token(hub):
    assert "last-checkpoint/training_args.bin" in hub.repos["tester/resumable"]
    files = [content for repo in hub.repos.values() for content in repo.values()]
    files += [path.read_bytes() for path in hub.folder.rglob("training_args.bin")]
    assert not any(TOKEN.encode() in content for content in files)
    assert torch.load(hub.folder / "bert/training_args.bin", weights_only=False).hub_token is None


def test_a_searchs_trials_keep_their_histories_here(hub):
    assert (hub.folder / "searched/run-0/_iwfit/loss_history.safetensors").exists()
    assert [name for name in hub.repos["tester/searched"] if "/" in name] == []
    assert "model.safetensors" in hub.repos["tester/searched"]


def test_the_card_names_the_hub_model_behind_a_folder(hub):
    assert ModelCard.load(hub.folder / "grandchild/README.md").data.base_model == "tester/bert"


def test_a_checkpoint_that_is_asked_for_has_its_history(hub):
    assert "last-checkpoint/_iwfit/loss_history.safetensors" in hub.repos["tester/resumable"]


def test_a_push_during_training_has_the_models_code(hub):
    first, *_, last = hub.commits["tester/cnn"]
    assert "private/rows.csv" not in first
    assert last - first == {"README.md", "all_results.json"}


def test_the_card_states_the_weighting_the_metrics_and_the_pipeline(hub):
    bert, lstm, lm = (ModelCard(hub.repos[f"tester/{name}"]["README.md"].decode()) for name in ("bert", "lstm", "lm"))
    assert [card.data.pipeline_tag for card in (bert, lstm, lm)] == ["text-classification"] * 2 + ["text-generation"]
    assert "- rule: `loss`\n- epsilon: `0.5`" in bert.text
    assert "Validation Loss" in bert.text
    accuracy = json.loads(hub.repos["tester/lstm"]["all_results.json"])["test_accuracy"]
    assert f"test_accuracy: {accuracy:.4f}" in lstm.text
    assert hub.repos["tester/lstm"]["all_results.json"] == (hub.folder / "lstm/all_results.json").read_bytes()


def test_the_login_and_write_access_are_checked_before_training(hub):
    expired, *reading = json.loads((hub.folder / "refusals.json").read_text())
    assert "hf auth login" in expired
    assert ["may not write to tester/lstm" in message for message in reading] == [True, True]
    assert not (hub.folder / "refused").exists()


def test_a_vocabulary_of_the_users_words_is_private_unless_a_public_one_is_asked_for(hub):
    assert [hub.private[f"tester/{name}"] for name in ("lstm", "ulmfit", "bert", "lm", "later")] == [True] * 5
    assert hub.private["tester/shared"] is False


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("public by default", "error: tester/open is public"),
        ("public, but asked for private", "error: tester/open is public"),
        ("taken", "error: tester/cnn already holds a model"),
        ("bad name", "error: 'my model' cannot name a repository. Choose one with --hub_model_id"),
        ("useless", "error: The model is no better than always answering the majority class.*not pushed"),
        ("useless again", "error: The model is no better.*not pushed"),
        ("unfinished", "error: nowhere holds no finished job"),
        ("private", "went to http.*/tester/later, which is private"),
        ("public", "went to http.*/tester/shared, which is public"),
    ],
)
def test_a_push_says_where_the_model_went_or_why_it_did_not(case, message, hub):
    assert re.search(message, json.loads((hub.folder / "said.json").read_text())[case])


def test_what_is_refused_is_neither_uploaded_nor_lost(hub):
    assert not hub.repos["tester/open"] and not (hub.folder / "open").exists()
    assert not hub.repos["tester/useless"] and (hub.folder / "useless/all_results.json").exists()


def test_a_finished_folder_goes_up_without_its_rows_by_command_and_by_hand(hub):
    assert set(hub.repos["tester/later"]) == set(hub.repos["tester/lstm"])
    assert set(hub.repos["tester/by_hand"]) == {".gitignore", *hub.repos["tester/cnn"]}


def test_the_card_is_enough_for_a_stranger(hub):
    card = hub.repos["tester/lstm"]["README.md"].decode()
    results = json.loads(hub.repos["tester/lstm"]["all_results.json"])
    for fact in [
        "The labels are: negative, neutral, positive.",
        f"fine-tuned on {results['train_samples']} rows",
        f"| n-grams with a linear model | {results['baseline_accuracy']:.4f} |",
        f"- Loss: {results['eval_loss']:.4f}",
        'MODEL = "tester/lstm"',
    ]:
        assert fact in card
    assert "More information needed" not in card
