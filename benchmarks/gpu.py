"""Every GPU figure in under eight minutes: python benchmarks/gpu.py REVIEWS_FOLDER OUT_FOLDER

It needs no Hub: the models have random weights. Each result goes to OUT_FOLDER/gpu.json as soon as it is there, and a
part that fails or finds no time left says so. Without a GPU the same code is rehearsed at toy sizes: the races on
the tests' stand-in device, and the commands on the CPU.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers as tf

import iwfit_hf
from iwfit_hf.jobs.encoding import PaddingCollator
from iwfit_hf.padding import planning

import models
from common import DEVICE
from racing import OURS, STOCK, Race, encoded, sample

SECONDS = 460
ROOT = Path(__file__).parent.parent
REAL = DEVICE == "cuda"
DEADLINE = time.monotonic() + SECONDS
ROWS = 960 if REAL else 16
ROUNDS = 3 if REAL else 1
BF16 = {"bf16": True}
BERT_BASE = (768, 12)  # the hidden size, and the number of layers
MINILM = (384, 6)
SMALLEST_BERT = (128, 2)


def bert(hidden_size: int, layers: int) -> tf.BertForSequenceClassification:
    if not REAL:
        hidden_size = 16
        layers = 2
    config = tf.BertConfig(
        vocab_size=50_000,
        num_labels=5,
        hidden_size=hidden_size,
        intermediate_size=4 * hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=max(2, hidden_size // 64),
    )
    return tf.BertForSequenceClassification(config)


class Plain(torch.nn.Module):
    """One of our models' parameters, run through torch's standard layers."""

    def __init__(self, model: Any, form: Callable) -> None:
        super().__init__()
        self.own, self.form = model, form

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor) -> dict:
        logits = self.form(self.own, input_ids, attention_mask)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def speeds(folder: str) -> dict[str, Callable[[], Any]]:
    texts = [row["text"] for row in sample(folder, ROWS)]
    tokenizer = iwfit_hf.train_word_tokenizer(texts)
    pad = PaddingCollator(tokenizer.pad_token_id)
    uncut = encoded(texts, tokenizer, 512 if REAL else 192)
    short = [{"input_ids": row["input_ids"][::6], "labels": row["labels"]} for row in uncut]
    even = [{"input_ids": (row["input_ids"] * 128)[:128], "labels": row["labels"]} for row in uncut]

    def transformer(sizes: tuple[int, int], rows: list[dict]) -> dict:
        race = Race(bert(*sizes), rows, pad, settings=BF16)
        return {"training": race.training(ROUNDS), "predicting": race.predicting(ROUNDS)}

    def always_skipping(sizes: tuple[int, int], rows: list[dict]) -> dict:
        """However little work that saves. These are for setting `planning.MIN_SKIPPED_WORK_ON_ACCELERATOR`."""
        with mock.patch.object(planning, "MIN_SKIPPED_WORK_ON_ACCELERATOR", 0):
            return {"training": Race(bert(*sizes), rows, pad, settings=BF16).training(ROUNDS, stock=STOCK, ours=OURS)}

    def word_model(kind: str, form: Callable) -> dict:
        config = getattr(iwfit_hf, f"{kind}Config")(num_labels=5)
        model = tf.AutoModelForSequenceClassification.from_config(config)
        race = Race(model, uncut, pad, settings=BF16)
        with mock.patch.dict(os.environ):
            if kind == "LSTM" and not REAL:  # off the CPU, torch's LSTM needs a kernel that the stand-in lacks
                del os.environ["ACCELERATE_TORCH_DEVICE"]
                race.settings = {"use_cpu": True}
            return race.training(ROUNDS, stock=STOCK | {"model": Plain(model, form)}, ours=OURS)

    def causal() -> dict:
        sizes = {"hidden_size": 896, "num_hidden_layers": 4} if REAL else {"hidden_size": 28, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 14, "num_key_value_heads": 2, "intermediate_size": 4 * sizes["hidden_size"]}
        config = tf.Qwen2Config(vocab_size=150_000 if REAL else 5000, tie_word_embeddings=True, **sizes, **heads)
        model = tf.Qwen2ForCausalLM(config)
        collator = tf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        found = {}
        for name, rows in [("uncut", uncut), ("one_length", even)]:
            race = Race(model, [{"input_ids": row["input_ids"]} for row in rows[: ROWS // 4]], collator, 8, BF16)
            found[name] = {"memory": race.memory(), "training": race.training(1, stock=STOCK, ours=OURS)}
        return found

    return {
        "bert_base_uncut": partial(transformer, BERT_BASE, uncut),
        "lstm": partial(word_model, "LSTM", models.padded_lstm),
        "cnn": partial(word_model, "TextCNN", models.conv1d),
        "causal_150k": causal,
        "smallest_bert_uncut": partial(transformer, SMALLEST_BERT, uncut),
        "smallest_bert_one_length": partial(transformer, SMALLEST_BERT, even),
        "bert_base_one_length": partial(transformer, BERT_BASE, even),
        "minilm_uncut": partial(transformer, MINILM, uncut),
        "bert_base_short_always_skipping": partial(always_skipping, BERT_BASE, short),
        "minilm_short_always_skipping": partial(always_skipping, MINILM, short),
        "smallest_bert_always_skipping": partial(always_skipping, SMALLEST_BERT, uncut),
    }


def command(*words: str) -> dict:
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    environment.pop("ACCELERATE_TORCH_DEVICE", None)  # which the stand-in sets
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *words], cwd=ROOT, env=environment, start_new_session=True, **pipes) as run:
        try:
            output = run.communicate(timeout=min(100, DEADLINE - time.monotonic()))[0]
        except subprocess.TimeoutExpired:
            os.killpg(run.pid, signal.SIGKILL)
            output = run.communicate()[0]
    return {"status": run.returncode, "output": output.splitlines()[-25:]}


def sharded() -> None:
    """Under FSDP, `uniform` must have the stock Trainer's loss. A CPU has no FSDP, and rehearses this under DDP."""
    rows = [{"input_ids": [1 + n % 9] * (4 + n % 5), "labels": n % 5} for n in range(96)]
    race = Race(
        bert(*SMALLEST_BERT), rows, PaddingCollator(0), settings=BF16 | ({"fsdp": True} if REAL else {"use_cpu": True})
    )
    with tempfile.TemporaryDirectory() as folder:
        kinds = [tf.Trainer, partial(iwfit_hf.InstanceWeightedTrainer, weighting="uniform")]
        stock, ours = (race.trainer(folder, kind).train().training_loss for kind in kinds)
        accumulated = race.trainer(folder, **OURS, gradient_accumulation_steps=2).train().training_loss
    print(f"stock {stock:.4f}, uniform {ours:.4f}, soft mixing with accumulation {accumulated:.4f}")
    assert abs(stock - ours) < 0.02


def main(folder: str, out: str) -> None:
    folder = os.path.abspath(folder)
    path = Path(out, "gpu.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not REAL:
        sys.path.append(str(ROOT))
        importlib.import_module("tests.devices.standin")
    results: dict[str, Any] = {"device": torch.cuda.get_device_name() if REAL else "a rehearsal on a stand-in"}
    results |= {"torch": torch.__version__, "transformers": tf.__version__}
    with tempfile.TemporaryDirectory() as scratch:
        job = ["examples/run_iwfit.py", "--model_name_or_path=cnn", f"--target={folder}", f"--output_dir={scratch}"]
        job += ["--disable_tqdm=true", "--num_train_epochs=3", f"--max_train_samples={max(3 * ROWS, 200)}"]
        launcher = ["-m", "torch.distributed.run", "--master_addr=127.0.0.1", "--nproc_per_node=1"]
        timed = list(speeds(folder).items())
        checks = {
            "tests": partial(command, "-m", "pytest", "-q", "--tb=line", "tests/test_gpu.py"),
            "job": partial(command, "-m", "accelerate.commands.launch", "--num_processes=1", *job),
            "fsdp": partial(command, *launcher, "benchmarks/gpu.py", "sharded"),
        }
        for name, part in [*timed[:4], *checks.items(), *timed[4:]]:  # the most wanted first
            start = time.monotonic()
            try:
                results[name] = part() if start < DEADLINE - 30 else {"failed": "no time was left"}
            except Exception:
                results[name] = {"failed": traceback.format_exc().splitlines()[-12:]}
            results[name]["took_seconds"] = round(time.monotonic() - start)
            path.write_text(json.dumps(results, indent=1) + "\n")
            print(name, results[name], flush=True)
    sys.exit(any(isinstance(one, dict) and (one.get("failed") or one.get("status")) for one in results.values()))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "A single pass")
    if sys.argv[1:] == ["sharded"]:
        sharded()
    else:
        main(*sys.argv[1:])
