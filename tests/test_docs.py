"""Runs the first snippet of each guide, and checks the links, the API's names and the generated tables."""

import os
import re
import runpy
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
from markdown.extensions.toc import slugify
from transformers import BertModel, BertTokenizer, GPT2Config, GPT2LMHeadModel

import iwfit_hf
from iwfit_hf import train_word_tokenizer
from iwfit_hf.cli import main
from iwfit_hf.data.synthetic import write_sample

from tests.hub_server import TOKEN, Hub
from tests.launching import ENVIRONMENT, ROOT, on_loopback, python
from tests.tiny import bert

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))


def write_data():
    """Write the files that the guides name. In nine of ten reviews, the source gives the label away."""
    old_reviews, reviews = (pd.read_csv(path)[:120] for path in write_sample(Path()))
    is_typical = reviews.index % 10 != 0
    reviews["source"] = np.where((reviews.label == "positive") == is_typical, "shop", "forum")
    reviews.to_csv("reviews.csv", index=False)
    reviews[["text"]].to_csv("new_reviews.csv", index=False)
    old_reviews.to_csv("old_reviews.csv", index=False)
    Path("corpus.txt").write_text("\n".join(old_reviews.text))
    instructions = pd.DataFrame({"prompt": reviews.text, "completion": " " + reviews.label, "quality": is_typical + 1})
    instructions[:24].to_json("instructions.jsonl", orient="records", lines=True)
    return [*reviews.text, *reviews.label]


def write_models(texts):
    """Save tiny models in folders that are named like the guides' Hub models, which transformers then prefers."""
    words = sorted(set(re.findall(r"\w+|[.,]", " ".join(texts).lower())))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    folder = "sentence-transformers/all-MiniLM-L6-v2"
    BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    bert(BertModel, vocab_size=len(tokens), hidden_size=32, max_position_embeddings=64).save_pretrained(folder)

    folder = "distilbert/distilgpt2"
    tokenizer = train_word_tokenizer(texts)
    tokenizer.eos_token = "."
    tokenizer.save_pretrained(folder)
    special_ids = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=2, **special_ids)
    GPT2LMHeadModel(config).save_pretrained(folder)


def run_with_local_hub(arguments):
    """Run `iwfit` in a new process, since the Hub's client reads its address on import."""
    hub = Hub()
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": os.path.abspath("hf_home"),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": TOKEN,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    try:
        command = [sys.executable, "-m", "iwfit_hf", *arguments]
        subprocess.run(command, env=os.environ | ENVIRONMENT | environment, check=True, timeout=600)
    finally:
        hub.shutdown()
    assert any("model.safetensors" in files for files in hub.repos.values())


def run_commands(script):
    # Three epochs show that a command works. Only a model that has learnt something may be pushed.
    brief = [] if "iwfit push" in script else ["--num_train_epochs", "3"]
    for line in script.replace("\\\n", " ").splitlines():
        match shlex.split(line, comments=True):
            case []:
                pass
            case ["iwfit", "push", *arguments]:
                run_with_local_hub(["push", *arguments])
            case ["iwfit", "train", *arguments]:
                main(["train", *arguments, *brief])
            case ["iwfit", "ulmfit", *arguments]:
                main(["ulmfit", *arguments, *brief, "--general_epochs", "1", "--lm_epochs", "1"])
            case ["iwfit", *arguments]:
                main(arguments)
            case ["accelerate", "launch", *arguments]:  # with the real torchrun
                python("-m", "accelerate.commands.launch", *on_loopback(), *arguments, *brief)
            case _:
                pytest.fail(f"This test cannot run {line!r}.")


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_the_first_snippet_of_a_guide_runs(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    Path("examples").symlink_to(ROOT / "examples")
    write_models(write_data())

    language, snippet = re.search(r"```(\w*)\n(.*?)```", guide.read_text("utf-8"), re.DOTALL).groups()
    if language == "python":
        exec(compile(snippet, guide.name, "exec"), {"__name__": "__main__"})
    else:
        run_commands(snippet)


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_docs_lead_somewhere(page):
    """`make docs` checks the links within docs/."""
    for path, anchor in re.findall(r"\]\(([\w/.]+)#?([\w-]*)\)", (ROOT / page).read_text("utf-8")):
        assert (ROOT / path).is_file(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (ROOT / path).read_text("utf-8"))
            assert anchor in [slugify(heading, "-") for heading in headings], path


def test_the_api_reference_has_every_public_name():
    documented = re.findall(r"(?m)^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"))
    assert sorted(documented) == sorted([*iwfit_hf.__all__, "InstanceWeightedSFTTrainer"])


def test_the_generated_tables_are_those_of_the_committed_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    filled = runpy.run_path(str(ROOT / "benchmarks/write_tables.py"))["filled"]
    paths = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    pages = [text for path in paths if "<!-- table" in (text := path.read_text("utf-8"))]
    assert pages
    assert [filled(text) for text in pages] == pages, "Run benchmarks/write_tables.py"


def test_keeping_a_restored_comparison_changes_nothing(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import kept_runs

    study, before = tmp_path / "recipe.json", (kept_runs.RESULTS / "recipe.json").read_text()
    study.write_text(before)
    monkeypatch.setattr(kept_runs, "RESULTS", tmp_path)
    kept_runs.restore("recipe/imdb-cnn", tmp_path / "folder")
    kept_runs.keep("recipe/imdb-cnn", tmp_path / "folder")
    assert study.read_text() == before
