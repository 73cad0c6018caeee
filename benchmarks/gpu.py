"""Every GPU figure in under eight minutes: python benchmarks/gpu.py REVIEWS_FOLDER OUT_FOLDER

It needs no Hub: the models have random weights. Each result goes to OUT_FOLDER/gpu.json as soon as it is there, and a
part that fails or finds no time left says so. Without a GPU the same code runs at toy sizes, as a rehearsal.
"""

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
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers as tf

import iwfit_hf
from iwfit_hf.jobs.encoding import Padder
from iwfit_hf.step.padding import planning

import models
from common import DEVICE
from racing import OURS, STOCK, Race, encoded, sample

SECONDS, ROOT, REAL = 460, Path(__file__).parent.parent, DEVICE == "cuda"
DEADLINE = time.monotonic() + SECONDS
ROWS, ROUNDS, BF16 = (960, 3, {"bf16": True}) if REAL else (64, 1, {})


def bert(base: bool) -> Any:
    small = {"hidden_size": 128 if REAL else 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes = {} if base and REAL else small | {"intermediate_size": 4 * small["hidden_size"]}
    return tf.BertForSequenceClassification(tf.BertConfig(vocab_size=50_000, num_labels=5, **sizes))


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
    uncut, pad = encoded(texts, tokenizer, 512 if REAL else 160), Padder(tokenizer.pad_token_id)
    even = [{"input_ids": (row["input_ids"] * 128)[:128], "labels": row["labels"]} for row in uncut]

    def transformer(base: bool, rows: list[dict]) -> dict:
        race = Race(bert(base), rows, pad, settings=BF16)
        return {"training": race.training(ROUNDS), "predicting": race.predicting(ROUNDS)}

    def keener(share: float) -> dict:
        """With a pass taken to cost that share of what is assumed. This is for setting `planning.ACCELERATOR`."""
        with mock.patch.object(
            planning, "ACCELERATOR", replace(own := planning.ACCELERATOR, module=own.module * share)
        ):
            return Race(bert(True), uncut, pad, settings=BF16).training(ROUNDS, stock=STOCK, ours=OURS)

    def word_model(kind: str, form: Callable) -> dict:
        config = getattr(iwfit_hf, f"{kind}Config")(num_labels=5)
        model = tf.AutoModelForSequenceClassification.from_config(config)
        return Race(model, uncut, pad, settings=BF16).training(
            ROUNDS, stock=STOCK | {"model": Plain(model, form)}, ours=OURS
        )

    def causal() -> dict:
        sizes = {"hidden_size": 896, "num_hidden_layers": 4} if REAL else {"hidden_size": 28, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 14, "num_key_value_heads": 2, "intermediate_size": 4 * sizes["hidden_size"]}
        config = tf.Qwen2Config(vocab_size=150_000 if REAL else 5000, tie_word_embeddings=True, **sizes, **heads)
        model, collator = tf.Qwen2ForCausalLM(config), tf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        found = {}
        for name, rows in [("uncut", uncut), ("one_length", even)]:
            race = Race(model, [{"input_ids": row["input_ids"]} for row in rows[: ROWS // 4]], collator, 8, BF16)
            found[name] = {"memory": race.memory(), "training": race.training(1, stock=STOCK, ours=OURS)}
        return found

    return {
        "bert_base_uncut": partial(transformer, True, uncut),
        "lstm": partial(word_model, "LSTM", models.padded_lstm),
        "cnn": partial(word_model, "TextCNN", models.conv1d),
        "causal_150k": causal,
        "smallest_bert_uncut": partial(transformer, False, uncut),
        "smallest_bert_one_length": partial(transformer, False, even),
        "bert_base_one_length": partial(transformer, True, even),
        "bert_base_pass_at_a_tenth": partial(keener, 0.1),
        "bert_base_pass_at_a_fiftieth": partial(keener, 0.02),
    }


def command(*words: str) -> dict:
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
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
    race = Race(bert(False), rows, Padder(0), settings=BF16 | ({"fsdp": True} if REAL else {"use_cpu": True}))
    with tempfile.TemporaryDirectory() as folder:
        kinds = [tf.Trainer, partial(iwfit_hf.InstanceWeightedTrainer, weighting="uniform")]
        stock, ours = (race.trainer(folder, kind).train().training_loss for kind in kinds)
        accumulated = race.trainer(folder, **OURS, gradient_accumulation_steps=2).train().training_loss
    print(f"stock {stock:.4f}, uniform {ours:.4f}, soft mixing with accumulation {accumulated:.4f}")
    assert abs(stock - ours) < 0.02


def main(folder: str, out: str) -> None:
    folder, path = os.path.abspath(folder), Path(out, "gpu.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"device": torch.cuda.get_device_name() if REAL else "a rehearsal on a CPU"}
    results |= {"torch": torch.__version__, "transformers": tf.__version__}
    with tempfile.TemporaryDirectory() as scratch:
        job = ["examples/run_iwfit.py", "--model_name_or_path=cnn", f"--target={folder}", f"--output_dir={scratch}"]
        job += ["--disable_tqdm=true", "--num_train_epochs=3", f"--max_train_samples={3 * ROWS}"]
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
    sharded() if sys.argv[1:] == ["sharded"] else main(*sys.argv[1:])
